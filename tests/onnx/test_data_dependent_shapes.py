"""Operators whose shapes depend on data agree with ONNX Runtime, also after conversion."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper

import nnc
from nnc import onnx_backend
from tests.onnx.models import check, noise, write

LARGEST, SMALLEST = 2**63 - 1, -(2**63)


def feeds(x, **choices):
    rows = itertools.product(*choices.values())
    return [{"x": x, **dict(zip(choices, map(np.array, row), strict=True))} for row in rows]


@pytest.mark.parametrize("step", ["s", "one", "back"])
def test_slices_with_computed_bounds(step, tmp_path):
    text = f"""(float[n, 2] x, int64[1] a, int64[1] b, int64[1] s) => (float[?, 2] y) {{
        axis = Constant<value_ints=[0]>()
        one = Constant<value_ints=[1]>()
        back = Constant<value_ints=[-2]>()
        y = Slice(x, a, b, axis, {step})
    }}"""
    starts, ends = [[0], [2], [-2], [9], [-9]], [[0], [4], [-1], [9], [SMALLEST]]
    steps = [[2], [-1]] if step == "s" else [[1]]
    others = feeds(noise(5, 2), a=[[1]], b=[[LARGEST]], s=[[1]]) if step != "back" else []
    check(write(tmp_path, text), *feeds(noise(5, 2), a=starts, b=ends, s=steps), *others)


@pytest.mark.parametrize(
    ("given", "body", "values"),
    [
        ("int64[2]", "y = Reshape(x, k)", [[6, 4], [0, -1], [-1, 3], [24, 1], [0, 0]]),
        ("int64[2]", "y = Expand(x, k)", [[1, 1], [4, 6]]),
        ("int64[2]", "y = Tile(x, k)", [[2, 1], [0, 3]]),
        ("int64[2]", "y = ConstantOfShape(k)", [[2, 5], [0, 1]]),
        ("int64[4]", "y = Pad(x, k)", [[1, 0, 2, 3], [-1, 2, 0, -3], [0, 0, 0, 0]]),
        ("int64[4]", 'y = Pad<mode="edge">(x, k)', [[1, 0, 2, 3], [-1, 2, 0, -3]]),
        ("int64[2]", "a, y = Split(x, k)", [[1, 3], [4, 0]]),
        ("int64[1]", "y, i = TopK(x, k)", [[1], [6], [0]]),
        ("int64[2]", 'y = Resize<mode="linear">(x, , , k)', [[8, 9], [4, 6], [3, 2]]),
        ("float[2]", "y = Resize(x, , k)", np.float32([[2, 1.5], [0.7, 3.1], [1, 1]])),
        ("bool[4]", "z = Compress<axis=0>(x, k) y = ReduceMax(z)", [[True] * 4, [False] * 4]),
        ("bool[4]", "y = Compress<axis=0>(x, k)", [[True, False, True, True], [False] * 4]),
    ],
)
def test_shape_inputs_may_be_data(given, body, values, tmp_path):
    path = write(tmp_path, f"(float[n, 6] x, {given} k) => (float[?, ?] y) {{ {body} }}")
    check(path, *feeds(noise(4, 6), k=values))


@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("int32", "i4")])
def test_ranges_with_computed_ends_and_steps(name, dtype, tmp_path):
    text = f"({name} x, {name} b, {name} s) => ({name}[?] y) {{ y = Range(x, b, s) }}"
    ends, steps = np.array([7.5, -4, 1], dtype), np.array([1, 2.5, -3], dtype)
    check(write(tmp_path, text), *feeds(np.array(1, dtype), b=ends, s=steps))


def test_lengths_that_do_not_add_up_are_refused(tmp_path):
    text = "(float[4] x, int64[2] k) => (float[?] y) { a, y = Split(x, k) }"
    with pytest.raises(nnc.ShapeError, match=r"\[4\] to \[3\]"):
        nnc.load(write(tmp_path, text))(noise(4), [1, 2])


def test_known_entries_stay_known_and_one_number_is_one_dimension(tmp_path):
    text = """(float[batch, 3] x, int64[batch] lengths) => (float[?, ?, ?] y, int64[3] shape) {
        zero = Constant<value_int=0>()
        one = Constant<value_int=1>()
        last = Constant<value_ints=[2]>()
        longest = ReduceMax<keepdims=0>(lengths)
        steps = Range(zero, longest, one)
        times = Cast<to=1>(steps)
        axis = Constant<value_ints=[0]>()
        frames = Unsqueeze(longest, axis)
        front = Shape(x)
        wanted = Concat<axis=0>(front, frames)
        column = Unsqueeze(x, last)
        spread = Expand(column, wanted)
        y = Mul(spread, times)
        shape = Shape(y)
    }"""
    graph = check(write(tmp_path, text), *feeds(noise(2, 3), lengths=[[4, 2], [0, 0], [1, 1]]))
    assert graph["y"].shape == ("batch", 3, "size_1")
    assert len(graph.compile().executor.stages) == 2


@pytest.mark.parametrize("attributes", ["", "<sorted=0>", "<axis=1>", "<axis=0, sorted=0>"])
def test_unique(attributes, tmp_path):
    shape = "?, ?" if "axis" in attributes else "?"
    text = f"""(float[9, 3] x) => (float[{shape}] y, int64[?] i, int64[?] j, int64[?] n) {{
        y, i, j, n = Unique{attributes}(x)
    }}"""
    check(write(tmp_path, text), {"x": np.float32(noise(9, 3) > 0)}, {"x": np.ones((9, 3), "f4")})


@pytest.mark.parametrize(("centred", "limit"), [(0, ", least"), (1, ", least"), (0, "")])
def test_non_max_suppression(centred, limit, tmp_path):
    text = f"""(float[b, n, 4] x, float[b, 3, n] scores,
        int64[1] most, float[1] iou, float[1] least) => (int64[?, 3] y) {{
        y = NonMaxSuppression<center_point_box={centred}>(x, scores, most, iou{limit})
    }}"""
    path, limits = write(tmp_path, text), np.float32([[0.1], [0.4], [9]])
    choices = {"most": [[3], [LARGEST], [0]], "iou": limits[:2], "least": limits[::2]}
    check(path, *feeds(abs(noise(2, 70, 4)), scores=[noise(2, 3, 70)], **choices))


def test_the_backend_imports_again_only_for_a_new_rank_or_attribute(tmp_path):
    text = """(float[n, 6] x, int64[2] shape, int64[1] axes) => (float[?] y) {
        z = Reshape(x, shape)
        y = ReduceSum<keepdims=0>(z, axes)
    }"""
    model, x = onnx_backend.prepare(onnx.load(write(tmp_path, text))), noise(4, 6)
    for shape, axis in itertools.product([(3, 8), (2, -1)], [0, 1]):
        results = model.run([x, np.array(shape), np.array([axis])])
        np.testing.assert_allclose(results["y"], x.reshape(shape).sum(axis), atol=1e-5)
    assert model._plan.cache_info().currsize == 2
    with pytest.raises(nnc.GraphError, match="input 'axes' is missing"):
        model.run({"x": x})


def test_the_rest_of_the_backends_interface(tmp_path):
    node = helper.make_node("Unsqueeze", ["x", "axes"], ["y"])
    assert onnx_backend.run_node(node, [noise(3), np.array([1])])[0].shape == (3, 1)
    model = onnx.load(write(tmp_path, "(float[2] x) => (float[2] y) { y = Neg(x) }"))
    assert onnx_backend.run_model(model, [np.float32([1, -2])]).y.tolist() == [-1, 2]
    assert onnx_backend.is_compatible(model)
    model.graph.node[0].op_type = "Unheard"
    assert not onnx_backend.is_compatible(model)
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:99")
    assert not onnx_backend.supports_device("abacus")
