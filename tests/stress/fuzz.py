"""Feeds damaged files to the loaders. Anything but a result or an `nnc.Error` is a finding.

Each finding's file is kept. After a crash, the culprit is the newest `case.*` in the same folder.
"""

import argparse
import collections
import contextlib
import faulthandler
import io
import random
import resource
import shutil
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from PIL import Image

import nnc
from nnc.core import dims
from tests.formats.test_csv import FORMS
from tests.stress import mutations

ROOT = Path(__file__).parents[2]
TRAINING = ROOT / "tests" / "training" / "fixtures"
MEMORY_BYTES, PATIENCE_SECONDS = 4 << 30, 5
# A valid file may ask for any amount of work, so larger graphs are loaded but not run.
MOST_ELEMENTS = 2**18
EVERY_KEY = b"""\
nnc: 1
seed: 1
inputs:
  x: {shape: [n, 3, 4, 4], image: {resize: 4, crop: [4, 4], mean: [0, 1, 2], range: [0, 2]}}
  t: &t {shape: [n, 2], dtype: f32, columns: {except: [id]}}
  u: {<<: *t, columns: [a, b]}
constants: {c: {data: [[1, 0], [0, 1]], shape: [4], dtype: int32}}
blocks:
  b:
    arguments: [size, act: relu]
    parameters: {w: {shape: [$size, $size], init: normal, std: 2}}
    nodes: [{cmd: gemm, in: [x, w]}, {cmd: $act}]
nodes:
  - {cmd: max_pool, in: x, kernel: [2, 2], stride: 2, padding: [[0, 1], 1]}
  - {view: permute, axes: [0, 2, 3, 1]}
  - {view: slice, index: "..., 1:, None, ::-1"}
  - {view: reshape, shape: [2*n, -1]}
  - {view: strided, shape: [n, 2], offset: 1, strides: [4, 1]}
  - {block: b, name: p, size: 2, repeat: 2, from: 1, if: true, out: h}
  - {cmd: add, backward: true, in: [h], out: [null, {name: d, like: t}]}
  - {cmd: index_select, in: [h, c], out: y}
outputs: [y, e: d]
"""
WITH_STATE = b"""\
nnc: 1
arguments: {width: 4, half: $width // 2, type: f16}
compute_dtype: f32
inputs: {x: {shape: [n, $half]}}
states: {count: {shape: [], dtype: i64, data: 3, update: next}}
blocks:
  b:
    arguments: [size: $half]
    parameters: {w: {shape: [$size, $size], dtype: $type, init: "div(1, $width)"}}
    states: {seen: {shape: [past, $size], init: ones, update: all}}
    nodes:
      - {cmd: concat, in: [seen, x], out: all}
      - {cmd: gemm, in: [x, w]}
      - {cmd: mul, in: [^, $index + 1]}
    collect: [all]
nodes:
  - {cmd: add, in: [count, 1], out: next}
  - {block: b, name: p, in: x, repeat: $half + 1, out: [y, every]}
outputs: [y, every]
"""
ONNX_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
model (float[n, 2, 4, 4] x) => (float[n, 2] y)
<float[2, 2, 1, 1] w = {1, 2, 3, 4}, float[2] b = {1, 2}, int64[1] first = {0},
 int64[1] rest = {-1}, int64[1] two = {2}> {
    c = Conv <strides = [2, 2], pads = [0, 0, 1, 1], group = 1, dilations = [1, 1]> (x, w, b)
    normal = BatchNormalization <epsilon = 0.1> (c, b, b, b, b)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1> (normal)
    turned = Transpose <perm = [0, 2, 3, 1]> (pooled)
    sizes = Shape (turned)
    batch = Gather <axis = 0> (sizes, first)
    shape = Concat <axis = 0> (batch, rest)
    flat = Reshape (turned, shape)
    part = Slice (flat, first, two, rest)
    product = Gemm <transA = 1, alpha = 2.0> (part, part, b)
    mean = ReduceMean <axes = [0], keepdims = 0> (product)
    whole = Cast <to = 1> (mean)
    sum = Add (part, whole)
    y = Softmax <axis = -1> (sum)
}
"""


class Loader(NamedTuple):
    suffix: str
    seeds: list[bytes]
    mutate: Callable
    read: Callable


def run(graph):
    sizes = dict.fromkeys(graph.dimensions, 2)
    shapes = {s: [dims.evaluate(n, sizes) for n in s.shape] for s in graph.symbols.values()}
    if all(np.prod(np.maximum(np.float64(shape), 1)) <= MOST_ELEMENTS for shape in shapes.values()):
        graph.compile().run({k: nnc.zeros(shapes[s], s.dtype) for k, s in graph.inputs.items()})


def read_graph(path):
    graph = nnc.load(path)
    graph.save(path.with_name("saved.yaml"))
    run(graph)


def as_input(shape, **preprocessing):
    graph = nnc.Graph()
    for name, dtype in (("x", "float32"), ("label", "int32")):
        graph.input(name, shape, dtype)
        graph.preprocess(name, **preprocessing)

    def read(path):
        with contextlib.suppress(nnc.Error):  # most seeds hold fractions
            nnc.read_input(graph, "label", path)
        nnc.read_input(graph, "x", path)

    return read


def resume(path):
    folder = path.with_name("run")
    folder.mkdir(exist_ok=True)
    shutil.copy(path, folder / "checkpoint.safetensors")
    nnc.train(nnc.load_recipe(TRAINING / "g.yaml"), folder, quiet=True)


def encoded(save):
    save(file := io.BytesIO())
    return file.getvalue()


def loaders():
    pixels = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(4, 4, 3))
    pictures = [encoded(lambda f, k=k: pixels.save(f, k)) for k in ("PNG", "JPEG", "TIFF", "GIF")]
    graphs = [(ROOT / "examples" / f"{name}.yaml").read_bytes() for name in ("edges", "digits")]
    tables = [form if isinstance(form, bytes) else form.encode() for form in FORMS.values()]
    arrays = [encoded(lambda f, k=k: np.save(f, np.ones((2, 3), k))) for k in ("<f8", ">i4")]
    stored = {path.name: [path.read_bytes()] for path in TRAINING.rglob("*.*")}

    def as_weights(path):
        run(nnc.load(TRAINING / "g.yaml", weights=path))

    model = onnx.parser.parse_model(ONNX_MODEL).SerializeToString()
    text, tensors = mutations.in_text, mutations.in_safetensors
    return {
        "yaml": Loader(".yaml", [*graphs, *[EVERY_KEY, WITH_STATE] * 4], text, read_graph),
        "recipe": Loader(".yaml", stored["g.yaml"], text, nnc.load_recipe),
        "npy": Loader(".npy", arrays, mutations.in_npy, as_input(("n", 3))),
        "npz": Loader(".npz", stored["start.npz"], mutations.in_npz, as_weights),
        "safetensors": Loader(".safetensors", stored["model.safetensors"], tensors, as_weights),
        "checkpoint": Loader(".safetensors", stored["checkpoint.safetensors"], tensors, resume),
        "onnx": Loader(".onnx", [model], mutations.in_onnx, read_graph),
        "csv": Loader(".csv", tables, text, as_input(("n", "m"))),
        "image": Loader(".png", pictures, mutations.in_bytes, as_input((1, 3, 4, 4), image={})),
    }


class Timeout(BaseException):
    """Not an Exception, which a loader would report as the file's fault."""


def time_out(*unused):
    raise Timeout


def fuzz(loader, folder, rng, seconds, findings):
    outcomes, path = collections.Counter(), folder / f"case{loader.suffix}"
    path.write_bytes(loader.seeds[0])
    loader.read(path)  # damage to a file that is refused anyway would prove little
    deadline = time.process_time() + seconds
    while time.process_time() < deadline:
        data = rng.choice(loader.seeds)
        data = (loader.mutate if rng.random() < 0.85 else mutations.in_bytes)(rng, data)
        if loader.mutate is mutations.in_text and rng.random() < 0.3:
            data = loader.mutate(rng, data)
        path.write_bytes(data)
        signal.setitimer(signal.ITIMER_PROF, PATIENCE_SECONDS)
        try:
            loader.read(path)
            outcomes["read"] += 1
        except nnc.Error:
            outcomes["refused"] += 1
        except (Exception, Timeout) as error:
            outcomes["failed"] += 1
            frames = traceback.extract_tb(error.__traceback__)
            own = [f for f in frames if Path(f.filename).is_relative_to(ROOT)][-1]
            if (place := f"{type(error).__name__} at {own.filename}:{own.lineno}") not in findings:
                findings.append(place)
                kept = shutil.copy(path, folder / f"finding-{len(findings)}{loader.suffix}")
                print(f"{kept}: {place}: {str(error)[:200]}", flush=True)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    return outcomes


def main():
    known = loaders()
    parser = argparse.ArgumentParser("python -m tests.stress.fuzz", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=list(known))
    parser.add_argument("--seconds", type=float, default=15, help="of processor time, a loader")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "fuzz")
    arguments = parser.parse_args()

    shutil.copytree(TRAINING, arguments.folder, dirs_exist_ok=True)
    faulthandler.enable()
    warnings.simplefilter("error")
    nnc.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, time_out)
    findings = []
    for name in arguments.only:
        rng = random.Random(arguments.seed)
        outcomes = fuzz(known[name], arguments.folder, rng, arguments.seconds, findings)
        print(f"{name}: {dict(outcomes)}", flush=True)
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main())
