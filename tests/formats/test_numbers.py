"""Numbers as the inputs of nodes."""

import numpy as np
import pytest

import nnc
from tests.formats.describe import describe


def result(load, nodes, dtype="float32", more="", **options):
    head = f"nnc: 1\ninputs: {{x: {{shape: [2], dtype: {dtype}}}}}\n{more}\n"
    graph = load(
        f"{head}nodes: [{nodes}, {{view: slice, index: ..., out: y}}]\noutputs: y", **options
    )
    graph.save("saved.yaml")
    assert describe(nnc.load("saved.yaml")) == describe(graph)
    y = graph.compile().run({"x": np.array([1, 4], dtype)})["y"]
    return y.dtype.value, y.numpy().tolist()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "uint8"])
def test_a_number_takes_the_dtype_of_the_other_operand(load, dtype):
    nodes = "{cmd: mul, in: [x, 2]}, {cmd: sub, in: [10, ^]}"
    assert result(load, nodes, dtype) == (dtype, [8, 2])


@pytest.mark.parametrize(
    ("nodes", "dtype", "expected"),
    [
        ("{cmd: mul, in: [x, 0.1]}", "float64", ("float64", [0.1, 0.4])),
        ('{cmd: mul, in: [x, "div(1, sqrt(4))"]}', "float32", ("float32", [0.5, 2])),
        (
            "{cmd: less, in: [x, 2]}, {cmd: where, in: [^, x, -inf]}",
            "float16",
            ("float16", [1, -np.inf]),
        ),
        ("{cmd: less, in: [x, 2]}, {cmd: where, in: [^, 1, 0.5]}", "int32", ("float32", [1, 0.5])),
        ("{cmd: less, in: [x, 2]}, {cmd: where, in: [^, 1, 0]}", "float32", ("int64", [1, 0])),
        ("{cmd: where, in: [false, x, 7]}", "int32", ("int32", [7, 7])),
        ("{cmd: mul, in: [x, 2049]}", "float16", ("float16", [2048, 8192])),
        ("{cmd: index_select, in: [x, -1]}", "float32", ("float32", 4)),
        ("{cmd: mul, in: [x, 0.0]}, {cmd: ewdiv, in: [1, -0.0]}", "float32", ("float32", -np.inf)),
    ],
)
def test_values(load, nodes, dtype, expected):
    assert result(load, nodes, dtype) == expected


def test_blocks_take_numbers_as_inputs_and_as_arguments(load):
    block = """blocks:
      b: {arguments: k, inputs: [a, x], nodes: [{cmd: add, in: [a, x]}, {cmd: mul, in: [^, $k]}]}"""
    nodes = "{block: b, in: [0, x], k: 2, repeat: 2}"
    assert result(load, nodes, "int32", block) == ("int32", [6, 24])


def test_a_symbol_or_weight_that_looks_like_a_number_is_still_found(load):
    nodes = "{cmd: neg, out: 2}, {cmd: mul, in: [x, 2]}, {cmd: add, in: [^, 1e3]}, {block: b}"
    block = "blocks: {b: {inputs: 0, nodes: [{cmd: neg, in: 0, out: 1}, {cmd: add, in: [1, 1]}]}}"
    found = result(load, nodes, more=block, weights={"1e3": np.float32(5)})
    assert found == ("float32", [-8, 22])


@pytest.mark.parametrize(
    ("number", "dtype", "message"),
    [
        ("0.5", "int32", "4:28: int32 cannot hold the float64 value 0.5"),
        ("-1", "uint8", "uint8 cannot hold"),
        ("1e6", "float16", "float16 cannot hold"),
        ("9" * 30, "int64", "expected numbers"),
        ('"2"', "float32", "unknown symbol or weight '2'"),
        ("a1-a1", "float32", "unknown symbol or weight 'a1-a1'"),
        ("0,5", "float32", "at most 2 inputs"),
    ],
)
def test_refusals(load, number, dtype, message):
    with pytest.raises(nnc.Error, match=message):
        result(load, f"{{cmd: mul, in: [x, {number}]}}", dtype)
