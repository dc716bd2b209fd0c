"""The inference runtimes that whole models are compared with."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

import nnc
from benchmarks.harness import Case, Contender
from nnc.backends.cpu.library import available_isas, chosen_isa

Feed: TypeAlias = Mapping[str, np.typing.NDArray[Any]]
Runner: TypeAlias = Callable[[Feed], Any]


def onnx_runtime(path: Path, optimises: bool = True) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = nnc.get_num_threads()
    if not optimises:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return functools.partial(session.run, None)


def open_vino(path: Path, feed: Feed | None) -> Runner:
    """OpenVINO is faster with static shapes, so it is given those of `feed`, if there is one."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if feed:
        model.reshape({name: list(value.shape) for name, value in feed.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": nnc.get_num_threads()}
    compiled = core.compile_model(model, "CPU", settings)
    return lambda feed: compiled(feed).to_tuple()


def model_case(name: str, plan: nnc.Plan, path: Path, *feeds: Feed, target: float) -> Case:
    """Compares `plan` with the runtimes on an ONNX file. Calls cycle through `feeds`."""

    def contender(run: Runner) -> Contender:
        turns = itertools.cycle(feeds)
        return lambda: run(next(turns))

    has_fixed_shapes = len({tuple(x.shape for x in feed.values()) for feed in feeds}) == 1
    peers = {"OpenVINO": contender(open_vino(path, feeds[0] if has_fixed_shapes else None))}
    # ONNX Runtime always uses the best instruction set, so it only competes when nnc does too.
    if chosen_isa() == available_isas()[-1]:
        peers["ONNX Runtime"] = contender(onnx_runtime(path))
    flops = has_fixed_shapes and nnc.describe(plan, feeds[0]).flops
    return Case(name, contender(plan.run), peers, flops or 0, target=target)
