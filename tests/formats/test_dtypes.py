"""Asking for another dtype than the weights have."""

import ml_dtypes
import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.formats.describe import describe

W = np.float32([[1, 2], [3, 0.5]])
X = {"x": np.float32([[1, 1 + 2**-20]])}
FILE = """nnc: 1
{}
inputs: {{x: {{shape: [n, 2]}}}}
nodes: {{cmd: gemm, in: [x, w], out: y}}
outputs: y
"""
KEEPING = ["compute_dtype: float32", "parameters: {w: {compute_dtype: f32}}"]


@pytest.mark.parametrize("stored", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("line", [*KEEPING, "parameters: {w: {dtype: float32}}"])
def test_nodes_read_float32_whatever_is_stored(load, stored, line):
    graph = load(FILE.format(line), weights={"w": W.astype(stored)})
    assert graph.parameters["w"].dtype.numpy == (stored if line in KEEPING else np.float32)
    assert len(graph.nodes) == 1 + (line in KEEPING and stored is not np.float32)
    np.testing.assert_allclose(graph.compile().run(X)["y"], X["x"] @ W, rtol=1e-7)


def test_assign_save_and_training_see_the_stored_dtype(load):
    graph = load(FILE.format(KEEPING[0]), weights={"w": W.astype(ml_dtypes.bfloat16)})
    plan, ones = graph.compile(), {"x": np.ones((1, 2), np.float32)}
    graph.assign("w", (2 * W).tolist())
    assert plan.run(ones)["y"].numpy().tolist() == [[8, 5]]
    graph.save("saved.yaml")
    assert describe(nnc.load("saved.yaml")) == describe(graph)
    trainer = graph.minimize(graph.add(cmd.reduce_sum(), ["y"]), cmd.sgd(rate=0.5))
    trainer.compile().run(ones)
    assert plan.run(ones)["y"].numpy().tolist() == [[7, 4]]
    assert trainer.state()["w/master"].dtype.value == "float32"


def test_an_entry_overrides_the_file_and_integers_stay_integers(load):
    text = """
        nnc: 1
        compute_dtype: float32
        constants: {exact: {compute_dtype: float64}}
        nodes:
          - {cmd: index_select, in: [w, rows]}
          - {cmd: gemm, in: [^, w], out: y}
          - {cmd: neg, in: exact, out: z}
        outputs: [y, z, w]
    """
    graph = load(text, weights={"w": np.float16(W), "exact": np.float16(1), "rows": np.array([1])})
    assert [s.dtype.value for s in graph.outputs.values()] == ["float32", "float64", "float16"]
    assert [node.operation.name for node in graph.nodes].count("datatype_conversion") == 2


def test_running_statistics_of_16_bits_are_still_updated(load):
    text = """
        nnc: 1
        compute_dtype: float32
        inputs: {x: {shape: [n, 2]}}
        nodes: {cmd: batch_norm, in: [x, scale, bias, mean, var], out: y}
        outputs: y
    """
    weights = dict.fromkeys(["scale", "bias", "mean", "var"], np.float16([1, 1]))
    graph = load(text, weights=weights)
    trainer = graph.minimize(graph.add(cmd.reduce_sum(), ["y"]), cmd.sgd(rate=0.1))
    trainer.compile().run({"x": np.float32([[11, 21], [11, 21]])})
    assert graph.parameters["mean"].numpy().tolist() == [2, 3]


def test_frozen_statistics_of_16_bits_are_used_as_they_are(load):
    text = """
        nnc: 1
        compute_dtype: float32
        inputs: {x: {shape: [n, 1]}}
        nodes:
          - {cmd: batch_norm, in: [x, scale, null, mean, var], out: y}
          - {cmd: reduce_sum, out: z}
        outputs: y
    """
    graph = load(text, weights=dict.fromkeys(["scale", "mean", "var"], np.float16([1])))
    data = {"x": np.float32([[2], [4]])}
    recipe = nnc.Recipe(graph, "z", cmd.sgd(rate=0.25), data, freeze=["mean", "var"])
    assert nnc.train(recipe, "out", quiet=True).model.parameters["scale"].item() == pytest.approx(
        0, abs=1e-4
    )


@pytest.mark.parametrize(
    ("line", "w", "message"),
    [
        ("parameters: {w: {dtype: f16}}", W * 1e6, "2:17: 'w' of the weights: float16 cannot hold"),
        ("parameters: {w: {dtype: f32}}", W.astype(np.int8), "must be float32, found int8"),
        ("constants: {w: {compute_dtype: f32}}", W.astype(np.int8), "only floats have"),
        ("compute_dtype: int32", W, "2:16: compute_dtype must be a float dtype"),
        ("", W.astype(np.float16), "must be float32 like a, found float16"),
    ],
)
def test_refusals(load, line, w, message):
    with pytest.raises(nnc.DTypeError, match=message):
        load(FILE.format(line), weights={"w": w})
