"""Shape arithmetic ends up in the sizes of views, and holds for every size."""

import itertools

import numpy as np
import pytest

import nnc
from tests.onnx.models import check, commands, noise, write

FEEDS = [{"x": noise(n, m)} for n, m in [(1, 1), (2, 5), (7, 3), (4, 4), (0, 3), (3, 0)]]
SIZES = """
    zero = Constant<value_ints=[0]>()
    one = Constant<value_ints=[1]>()
    two = Constant<value_ints=[2]>()
    minus = Constant<value_ints=[-1]>()
    n = Shape<end=1>(x)
    m = Shape<start=1>(x)
"""


def model(folder, body, output="float[] y"):
    return write(folder, f"(float[n, m] x) => ({output}) {{ {SIZES} {body} }}")


@pytest.mark.parametrize(
    "body",
    [
        "s = Concat<axis=0>(m, one, n) y = Reshape<allowzero=1>(x, s)",
        "k = Mul(n, m) s = Concat<axis=0>(one, k) y = Reshape<allowzero=1>(x, s)",
        "y = Flatten<axis=0>(x)",
        "k = Div(m, two) y = Slice(x, zero, k, one)",
        "k = Sub(n, m) y = Slice(x, k, m, one)",
        "k = Neg(n) y = Slice(x, k, m, one, two)",
        "k = Sub(n, m) j = Div(k, two) y = Slice(x, j, n, zero)",
        "k = Min(n, m) y = Slice(x, zero, k, zero)",
        "c = Less(n, m) k = Where(c, n, two) y = Slice(x, zero, k, one)",
        "k = Div(m, two) j = Sub(m, k) s = Concat<axis=0>(k, j) a, y = Split<axis=1>(x, s)",
        """s = Concat<axis=0>(two, n, minus) c = Equal(s, minus) t = Where(c, one, s)
           y = Expand(x, t)""",
        """f = Cast<to=1>(m) h = Constant<value_float=0.75>() p = Mul(f, h) k = Cast<to=7>(p)
           y = Slice(x, zero, k, one)""",
        "s = Shape(x) y = ConstantOfShape<value=float[1] {3}>(s)",
    ],
)
def test_shape_arithmetic_leaves_only_views(body, tmp_path):
    assert commands(check(model(tmp_path, body), *FEEDS)) == []


def test_falling_slices_between_named_ends(tmp_path):
    body = "k = Sub(n, m) j = Sub(two, m) y = Slice(x, k, j, zero, minus)"
    check(model(tmp_path, body), *FEEDS[:4])


@pytest.mark.parametrize(
    ("body", "output"),
    [
        ("y = Shape(x)", "int64[2] y"),
        ("y = Size(x)", "int64 y"),
        ("f = Cast<to=1>(m) r = Sqrt(f) y = Div(x, r)", "float[n, m] y"),
        ("f = Cast<to=1>(m) g = Cast<to=1>(two) r = Div(f, g) y = Add(x, r)", "float[n, m] y"),
        ("y = Less(n, m)", "bool[1] y"),
    ],
)
def test_sizes_as_data(body, output, tmp_path):
    check(model(tmp_path, body, output), *FEEDS)


def test_slices_of_any_constant_ends(tmp_path):
    ends = [-(2**63), -9, -2, 0, 1, 4, 2**31 - 2]
    cases = list(itertools.product(range(len(ends)), range(len(ends)), ["two", "minus"]))
    body = " ".join(f"y{i} = Slice(x, e{a}, e{b}, one, {s})" for i, (a, b, s) in enumerate(cases))
    outputs = ", ".join(f"float[] y{i}" for i in range(len(cases)))
    text = f"(float[n, m] x) => ({outputs}) {{ {SIZES} {body} }}"
    check(write(tmp_path, text, **{f"e{i}": [end] for i, end in enumerate(ends)}), *FEEDS[:3])


def test_dimensions_get_names_that_a_graph_can_use(tmp_path):
    text = """(float["batch size", "past + 1"] a, float["batch size", ?] b,
               float[?, past_plus_1] c, float["class", "2d"] d) => (float[] y)
              { y = Concat<axis=1>(a, b, c, d) }"""
    feed = {name: noise(2, size) for name, size in zip("abcd", (3, 0, 4, 1), strict=True)}
    graph = check(write(tmp_path, text), feed)
    assert [symbol.shape for symbol in graph.inputs.values()] == [
        ("batch_size", "past_plus_1_"),
        ("batch_size", "b_1"),
        ("c_0", "past_plus_1"),
        ("size_class", "size_2d"),
    ]


def test_gradients_pass_through_named_slices_and_expansions():
    graph = nnc.Graph()
    n = graph.input("x", ("n",)).shape[0]
    table = graph.parameter("table", np.arange(6, dtype=np.float32))
    rows = table[n - 2 : n].expand(n, 1)
    (gradient,) = graph.backward(graph.add(nnc.cmd.mul(), [rows, rows]), [table])
    found = graph.compile(outputs=[gradient]).run({"x": noise(4)})[gradient.name]
    np.testing.assert_array_equal(found.numpy(), [0, 0, 16, 24, 0, 0])
