"""Kokoro, a speech model whose waveform magnifies rounding errors, compared stage by stage.

`python -m benchmarks.kokoro` prints how far each runtime is from ONNX Runtime without
optimisations, and fails if a stage of nnc's differs when it starts from the same values.
"""

from __future__ import annotations

import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import nnc
from benchmarks.harness import Case, Contender, LazyCase, random
from benchmarks.runtimes import Feed, Runner, onnx_runtime

_GENERATOR = "/decoder/decoder/generator/"
# The results of the stages before the waveform, with their shapes.
CUTS: dict[str, tuple[str, list[int | str]]] = {
    "pitch": (f"{_GENERATOR}Transpose_output_0", [1, "pitches", 1]),
    "phase": (f"{_GENERATOR}m_source/l_sin_gen/Transpose_3_output_0", [1, "pitches", 9]),
    "spectrum": (f"{_GENERATOR}STFT_output_0", [1, "frames", 11, 2]),
    "angles": (f"{_GENERATOR}Where_1_output_0", [1, 11, "frames"]),
}
TOLERANCE = 1e-4
# "Hello, world." in the tokens of the model's tokenizer.json, between two marks for the ends.
HELLO = [0, 50, 83, 54, 156, 57, 135, 3, 16, 65, 156, 87, 158, 54, 46, 4, 0]


def download(name: str = "model") -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{name}.onnx"))


def feed_of(tokens: list[int]) -> Feed:
    """Noise stands in for a voice's style vector. Many seeds make the model screech instead."""
    style = 0.2 * random(1, 256, seed=4)
    return {"input_ids": np.array([tokens]), "style": style, "speed": np.ones(1, np.float32)}


def kokoro() -> Iterator[LazyCase]:
    name = "Kokoro, first-seen lengths from 40 tokens"

    def contender(run: Runner) -> Contender:
        lengths = itertools.count(40)
        return lambda: run(feed_of([0, *np.resize(HELLO[1:-1], next(lengths)), 0]))

    def make() -> Case:
        ours, peer = nnc.load(download()).compile().run, onnx_runtime(download())
        peers = {"ONNX Runtime": contender(peer)}
        # `main` compares the values.
        return Case(name, contender(ours), peers, target=0.9, rounds=2, tolerance=None)

    yield LazyCase(name, make)


def _write_variants(whole: Path, cut: Path) -> None:
    """Both return every stage's result. In the second, the next stage reads an input instead."""
    import onnx

    model = onnx.load(download())
    graph, declare = model.graph, onnx.helper.make_tensor_value_info
    graph.output.extend(declare(name, onnx.TensorProto.FLOAT, None) for name, _ in CUTS.values())
    onnx.save(model, whole, save_as_external_data=True)
    for stage, (name, shape) in CUTS.items():
        graph.input.append(declare(stage, onnx.TensorProto.FLOAT, shape))
        for node in graph.node:
            node.input[:] = [stage if each == name else each for each in node.input]
    onnx.save(model, cut)


def _distance(found: Any, expected: Any) -> float:
    found = np.asarray(found)
    if found.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def main() -> None:
    import onnxruntime

    feed, stages, worst = feed_of(HELLO), [*CUTS, "waveform"], 0.0
    with tempfile.TemporaryDirectory() as folder:
        whole, cut, converted = (Path(folder, x) for x in ("whole.onnx", "cut.onnx", "cut.yaml"))
        _write_variants(whole, cut)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = nnc.get_num_threads()
        expected = onnxruntime.InferenceSession(whole, options).run(None, feed)
        given = {**feed, **dict(zip(CUTS, expected[1:], strict=True))}
        nnc.load(cut).save(converted)
        print(f"{'':44}", *(f"{stage:>9}" for stage in stages))
        for title, path, inputs in (
            ("ONNX Runtime, optimised, whole", whole, feed),
            ("nnc, whole", whole, feed),
            ("ONNX Runtime, optimised, each stage alone", cut, given),
            ("nnc, each stage alone", cut, given),
            ("nnc after conversion, each stage alone", converted, given),
        ):
            is_ours = title.startswith("nnc")
            found = nnc.load(path)(**inputs) if is_ours else onnx_runtime(path)(inputs)
            waveform, *others = map(_distance, found, expected)
            print(f"{title:44}", *(f"{each:9.1e}" for each in (*others, waveform)), flush=True)
            if is_ours and inputs is given:
                worst = np.max([worst, waveform, *others])
    if not worst <= TOLERANCE:
        sys.exit(f"a stage differs by {worst:.1e}")


if __name__ == "__main__":
    main()
