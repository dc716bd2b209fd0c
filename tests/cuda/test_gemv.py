"""Products of a few rows, which read their weights as they are stored."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.cuda.counting import assert_close, launches, outputs
from tests.graph import quantized

FORMATS = {
    "int8 for the tensor": {},
    "int8 by channel": {"per": 0},
    "uint8 with zero points": {"dtype": "uint8", "group": 32, "offset": "zero"},
    "int8 with a zero point": {"offset": "zero"},
    "Q4_0": {"bits": 4, "group": 32, "scale": "float16"},
    "Q4_1": {"dtype": "uint8", "bits": 4, "group": 32, "offset": "minimum", "scale": "float16"},
    "int4 with zero points": {"bits": 4, "group": 16, "offset": "zero"},
}


def check(graph, feed):
    expected = outputs(graph.compile(backend="reference", optimize=False), feed)
    for name, found in outputs(graph.compile("cuda:0"), feed).items():
        assert_close(found, expected[name], 2e-6)
    return launches(graph)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("rows", "depth"), [(1, 1064), (3, 40)])
def test_quantised_weights_are_decoded_in_the_kernel(name, rows, depth):
    graph, rng, feed = nnc.Graph(), np.random.default_rng(0), {}
    x = quantized.float_input(graph, rng, feed, "x", (rows, depth))
    w = quantized.weight(graph, rng, (19, depth), **FORMATS[name])
    bias = quantized.float_input(graph, rng, feed, "bias", (19,))
    graph.output("y", cmd.swish()(cmd.gemm(transpose_b=True)(x, w, bias)))
    assert check(graph, feed) == {f"gemv_{FORMATS[name].get('bits', 8)}": 1}


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({"per": 1}, "gemv_8"),
        ({"bits": 4, "axis": 0, "group": 16}, "gemv_4"),
        ({"per": 0}, "gemm"),
        ({"bits": 4, "axis": 1}, "gemm"),
        ({"axis": 0, "group": 12}, "gemm"),
    ],
)
def test_weights_whose_depth_comes_first(options, kernel):
    graph, rng, feed = nnc.Graph(), np.random.default_rng(0), {}
    x = quantized.float_input(graph, rng, feed, "x", (2, 48))
    graph.output("y", cmd.mish()(cmd.gemm()(x, quantized.weight(graph, rng, (48, 48), **options))))
    assert kernel in check(graph, feed)


@pytest.mark.parametrize("name", FORMATS)
def test_a_lookup_decodes_its_rows_and_a_prompt_the_whole_weight(name):
    graph, rng = nnc.Graph(), np.random.default_rng(0)
    table = quantized.weight(graph, rng, (21, 40), **FORMATS[name])
    rows = cmd.index_select()(table, graph.input("ids", (2, 3), "int32"))
    graph.output("rows", rows)
    graph.output("y", cmd.clamp(-1, 9)(cmd.gemm(transpose_b=True)(rows, table)))
    ids = np.array([[0, -1, 5], [20, 5, -21]], np.int32)
    check(graph, {"ids": ids})
    with pytest.raises(nnc.BoundsError, match=r"index_select: .* found 21"):
        graph.compile("cuda:0").run({"ids": ids + 1})


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_products_of_one_value_share_launches(dtype):
    graph, rng, feed = nnc.Graph(), np.random.default_rng(0), {}
    x = quantized.float_input(graph, rng, feed, "x", (2, 24))
    for number in range(5):
        stored = nnc.tensor(rng.standard_normal((16 + number, 25)), dtype)
        w = cmd.datatype_conversion("float32")(graph.parameter(f"w{number}", stored))
        graph.output(f"y{number}", cmd.gemm(transpose_b=True)(x, w[:, 1:]))
    assert check(graph, feed) == {f"gemv_{8 * stored.dtype.itemsize}": 2}
