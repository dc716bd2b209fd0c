"""Recipes that fine-tune small ONNX models, which nnc has since come to import differently.

With a release's package, `python imports.py FOLDER` stores each model, the checkpoint after its
first epoch, the outputs that this checkpoint gives, and the log of the whole run.
"""

import dataclasses
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import nnc
from nnc import cmd

KIND = "pkg.torch.export.graph_signature.InputSpec.kind"


def wave(*shape, phase=0.0):
    """Numbers without a pattern that matters here, which no version of NumPy draws otherwise."""
    return np.sin(phase + 1.7 * np.arange(np.prod(shape)) ** 1.3).reshape(shape).astype(np.float32)


def numbers(**values):
    return {name: np.float32(value) for name, value in values.items()}


LAYERS = {"w": wave(4, 4), "v": wave(4, 4, phase=1)}
ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)
NORM = """
    h = MatMul(x, w) n = BatchNormalization(h, scale, shift, mean, variance)
    a = Tanh(n) y = MatMul(a, v)"""
ATTENTION = """
    centre = ReduceMean<axes=[-1]>(x) d = Sub(x, centre) squares = Pow(d, two)
    spread = ReduceMean<axes=[-1]>(squares) padded = Add(spread, epsilon) root = Sqrt(padded)
    unit = Div(d, root) n = Mul(unit, gamma)
    q = MatMul(n, w) k = MatMul(n, v) kt = Transpose<perm=[0, 2, 1]>(k)
    products = MatMul(q, kt) scores = Div(products, two) masked = Add(scores, mask)
    shares = Softmax<axis=-1>(masked) mixed = MatMul(shares, n)
    size = Shape(x) y = Reshape(mixed, size)"""
ATTENTION_WEIGHTS = {
    **LAYERS,
    **numbers(two=2, epsilon=1e-5),
    "gamma": ONES,
    "mask": np.triu(np.full((3, 3), -1e9, np.float32), 1),
}

# The nodes of each model, its initialisers, and the marks that PyTorch's exporter gives them.
MODELS = {
    "plain": (
        "p = MatMul(x, w) h = Add(p, b) a = Relu(h) y = MatMul(a, v)",
        {**LAYERS, "b": wave(4)},
        {},
    ),
    "biases": (
        "c = Identity(b) p = MatMul(x, w) h = Add(p, b) a = Tanh(h) q = MatMul(a, v) y = Add(q, c)",
        {**LAYERS, "b": ZEROS},
        {},
    ),
    "norm": (
        "variance = Identity(scale) mean = Identity(shift)" + NORM,
        {**LAYERS, "scale": ONES, "shift": ZEROS},
        {},
    ),
    "literals": (
        """h = MatMul(x, w) a = Sigmoid(h) p = Pow(a, two) total = ReduceSum(p, last)
        padded = Add(total, epsilon) share = Div(p, padded) y = MatMul(share, v)""",
        {**LAYERS, **numbers(two=2, epsilon=1e-3), "last": np.array([-1], np.int64)},
        {},
    ),
    "buffers": (
        "d = Sub(x, mean) z = Div(d, std) h = MatMul(z, w) s = Mul(h, half) y = MatMul(s, v)",
        {**LAYERS, "mean": wave(4), "std": 2 + wave(4), **numbers(half=0.5)},
        {"w": "PARAMETER", "v": "PARAMETER", "mean": "BUFFER", "std": "BUFFER"},
    ),
    "attention": (ATTENTION, ATTENTION_WEIGHTS, {}),
    "frozen": (ATTENTION, ATTENTION_WEIGHTS, {}),
    "float16": (
        NORM,
        {
            name: value.astype(np.float16)
            for name, value in dict(
                LAYERS, scale=ONES, shift=ZEROS, mean=ZEROS, variance=ONES
            ).items()
        },
        {},
    ),
}


def write_model(name, path):
    nodes, stored, kinds = MODELS[name]
    value = f"{'float16' if name == 'float16' else 'float'}[batch, {'3, ' * ('mask' in stored)}4]"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 17]> model ({value} x) => ({value} y) {{ {nodes} }}'
    )
    for key, array in stored.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), key))
    for key, kind in kinds.items():
        model.graph.value_info.add(name=key).metadata_props.add(key=KIND, value=kind)
    onnx.save(model, path)


def recipe(path, weights=None):
    g = nnc.load(path, weights=weights)
    x = g.inputs["x"]
    head = g.parameter("head", wave(4).astype(x.dtype.numpy))
    scaled = g.add(cmd.mul(), [g.outputs["y"], head])
    loss = g.add(cmd.mse(), [scaled, g.input("target", x.shape, x.dtype)])
    data = {"x": wave(16, *x.shape[1:], phase=2), "target": wave(16, *x.shape[1:], phase=3)}
    # The release's Adam was unusable in float16.
    optimizer = cmd.sgd(0.05, momentum=0.5) if path.stem == "float16" else cmd.adam(rate=0.01)
    freeze = ["w", "gamma"] if path.stem == "frozen" else []
    return nnc.Recipe(g, loss, optimizer, data, epochs=3, batch_size=8, freeze=freeze)


def outputs(model):
    x = model.inputs["x"]
    return model.compile().run({"x": wave(2, *x.shape[1:]).astype(x.dtype.numpy)})["y"].numpy()


if __name__ == "__main__":
    for name in MODELS:
        write_model(name, path := Path(sys.argv[1], f"{name}.onnx"))
        with tempfile.TemporaryDirectory() as folder:
            model, _ = nnc.train(dataclasses.replace(recipe(path), epochs=1), folder)
            np.save(path.with_suffix(".npy"), outputs(model))
            shutil.copy(f"{folder}/checkpoint.safetensors", path.with_suffix(".safetensors"))
            nnc.train(recipe(path), folder)
            shutil.copy(f"{folder}/log.csv", path.with_suffix(".csv"))
