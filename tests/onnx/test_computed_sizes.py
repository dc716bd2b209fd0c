"""Sizes that a model computes through floats, reductions and ranges are ONNX Runtime's."""

import numpy as np
import onnx
import pytest

import nnc
from nnc import cmd
from tests.onnx.models import check, commands, noise, peer, write

NUMBERS = {"tenth": 0.1, "share": 0.6, "half": 0.5, "unit": 1.0, "twice": 2.0, "seven": 7.0}
PRELUDE = f"""
    {" ".join(f"{name} = Constant<value_float={value}>()" for name, value in NUMBERS.items())}
    zero = Constant<value_ints=[0]>()
    one = Constant<value_ints=[1]>()
    two = Constant<value_ints=[2]>()
    rest = Constant<value_ints=[-1]>()
    s = Shape(x)  n = Shape<end=1>(x)  m = Shape<start=1>(x)
    fs = Cast<to=1>(s)  fn = Cast<to=1>(n)  fm = Cast<to=1>(m)
"""
SHAPES = [(n, 1 + n % 7) for n in (*range(1, 18), 25, 45, 49, 64, 90, 125, 170, 256, 1000)]
FEEDS = [{"x": noise(*shape)} for shape in SHAPES]


def model(folder, body, output="float", **initializers):
    text = f"(float[n, m] x) => ({output}[] y) {{ {PRELUDE} {body} }}"
    return write(folder, text, 18, **initializers)


@pytest.mark.parametrize(
    "body",
    [
        "r = Mul(fn, share)",
        "p = Mul(share, fn) r = Ceil(p)",
        "p = Mul(fn, tenth) r = Round(p)",
        "p = Mul(fn, half) r = Round(p)",
        "p = Div(fn, share) r = Floor(p)",
        "p = Div(fn, seven) c = Ceil(p) r = Mul(c, seven)",
        "p = Div(fn, fm) q = Mul(p, fm) r = Floor(q)",
        "p = Sub(fn, seven) q = Div(p, twice) t = Add(q, half) r = Abs(t)",
        "p = Neg(fn) q = Div(p, seven) f = Floor(q) r = Neg(f)",
        "p = Reciprocal(fn) r = Div(seven, p)",
        "r = Sqrt(fn)",
        "r = Pow(fn, half)",
        "p = Pow(n, half) r = Cast<to=1>(p)",
        "p = Pow(m, two) r = Cast<to=1>(p)",
        "p = Pow(two, m) r = Cast<to=1>(p)",
        "a = Log(fn) b = Log(twice) q = Div(a, b) c = Ceil(q) r = Pow(twice, c)",
        "r = Exp(fm)",
        "p = Mul(fn, share) r = Mod<fmod=1>(p, seven)",
        "p = Mul(fn, share) r = Clip(p, twice, seven)",
        "p = Mul(fn, tenth) q = Sub(p, unit) r = Relu(q)",
        "p = Mul(fn, tenth) q = Sub(p, unit) g = Sign(q) r = Add(g, unit)",
        "p = Mul(fn, share) r = Min(p, fm, seven)",
        "p = Mul(fn, share) c = LessOrEqual(p, fm) r = Where(c, p, fm)",
        "p = Mul(fn, share) f = Floor(p) c = Equal(p, f) r = Cast<to=1>(c)",
        "r = Mean(fn, fm, share)",
        "d = Cast<to=11>(n) e = Cast<to=11>(share) p = Mul(d, e) k = Cast<to=7>(p)"
        " r = Cast<to=1>(k)",
        "b = Cast<to=2>(n) r = Cast<to=1>(b)",
        "p = ReduceProd(fs) r = Sqrt(p)",
        "p = ReduceProd(fs) q = Mul(p, p) t = Mul(q, q) u = Add(t, unit) r = Mod<fmod=1>(u, seven)",
        "r = ReduceMean(fs)",
        "r = ReduceL2(fs)",
        "q = Div(seven, fs) p = ReduceMin(q) r = Mul(p, fn)",
        *(
            f"k = Reduce{kind}(s) r = Cast<to=1>(k)"
            for kind in ("Prod", "Sum", "Min", "Max", "Mean", "L1", "L2", "SumSquare")
        ),
        "c = CumSum<reverse=1>(fs, zero) r = Gather(c, zero)",
        "c = CumSum<exclusive=1>(fs, zero) r = Gather(c, one)",
        "t = Tile(fs, two) r = Gather(t, two)",
        "p = Concat<axis=0>(one, one) t = Pad(fs, p, seven) r = ReduceSum(t)",
        "t = ScatterElements(fs, zero, fm) r = ReduceProd(t)",
        "a = Squeeze(n) e = Add(n, two) b = Squeeze(e) d = Squeeze(one) t = Range(a, b, d)"
        " k = ReduceSum(t) r = Cast<to=1>(k)",
    ],
)
def test_a_computed_length(body, tmp_path):
    path = model(tmp_path, f"{body} length = Cast<to=7>(r) y = Expand(unit, length)")
    assert commands(check(path, *FEEDS)) == []


def test_exact_floats_leave_plain_sizes(tmp_path):
    body = """p = Div(fs, seven) c = Ceil(p) r = Mul(c, seven) k = Cast<to=7>(r)
              y = Expand(unit, k)"""
    assert nnc.load(model(tmp_path, body))["y"].shape == ("7*((n + 6)//7)", "7*((m + 6)//7)")


@pytest.mark.parametrize(
    "body", ["y = Div(fn, fm)", "q = Div(fn, fm) y = Floor(q)", "p = Neg(fm) y = Reciprocal(p)"]
)
def test_as_data_a_float_may_be_infinite(body, tmp_path):
    check(model(tmp_path, body), {"x": noise(3, 0)}, {"x": noise(0, 0)}, {"x": noise(3, 2)})


@pytest.mark.parametrize(
    ("start", "limit", "step"),
    [
        ("nought", "a", "unit"),
        ("half", "a", "unit"),
        ("nought", "a", "half"),
        ("tenth", "a", "share"),
        ("a", "nought", "down"),
        ("b", "a", "twice"),
        ("nought", "unit", "inverse"),
        ("inverse", "root", "inverse"),
        ("nought", "a", "b"),
    ],
)
def test_float_ranges(start, limit, step, tmp_path):
    body = f"""a = Squeeze(fn) b = Squeeze(fm) nought = Sub(unit, unit) down = Neg(share)
               inverse = Reciprocal(b) root = Sqrt(a) y = Range({start}, {limit}, {step})"""
    check(model(tmp_path, body), {"x": noise(0, 1)}, *FEEDS[:20])


def test_a_range_of_integers_with_a_named_step(tmp_path):
    body = "a = Squeeze(n) b = Squeeze(m) c = Neg(b) y = Range(a, b, c)"
    check(model(tmp_path, body, "int64"), *FEEDS)


@pytest.mark.parametrize("rule", ["asymmetric", "half_pixel", "pytorch_half_pixel"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("scale", [0.7, 0.6, 2.3])
def test_resize_rounds_in_float32(rule, rounding, scale, tmp_path):
    options = f'coordinate_transformation_mode="{rule}", nearest_mode="{rounding}"'
    path = model(tmp_path, f"y = Resize<{options}>(x, , by)", by=np.float32([scale, 1]))
    check(path, *({"x": noise(n, 2)} for n in (2, 10, 50, 90, 170)))


def test_seven_tenths_of_ninety(tmp_path):
    path = model(tmp_path, "y = Resize(x, , by)", by=np.float32([0.7, 1]))
    assert nnc.load(path).compile().run({"x": noise(90, 2)})["y"].shape == (63, 2)


@pytest.mark.parametrize(
    "options",
    ['coordinate_transformation_mode="asymmetric", nearest_mode="floor"', 'mode="linear"'],
)
def test_resize_by_scales_from_a_shape(options, tmp_path):
    text = f"""(float[n, 2, h, w] x) => (float[] y) {{
        s = Shape(x) kept = Shape<end=2>(x) side = Constant<value_ints=[8, 8]>()
        wanted = Concat<axis=0>(kept, side) a = Cast<to=1>(wanted) b = Cast<to=1>(s)
        scales = Div(a, b) y = Resize<{options}>(x, , scales) }}"""
    feeds = [{"x": noise(1 + h % 2, 2, h, 3 + h % 11)} for h in (*range(1, 15), 41, 47, 55)]
    assert check(write(tmp_path, text, 18), *feeds)["y"].shape[:2] == ("n", 2)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resize_keeps_the_aspect_of_named_sizes(policy, tmp_path):
    body = f'y = Resize<mode="linear", keep_aspect_ratio_policy="{policy}">(x, , , box)'
    check(
        model(tmp_path, body, box=[8, 12]), *({"x": noise(*s)} for s in [(4, 3), (2, 6), (16, 8)])
    )


@pytest.mark.parametrize(
    ("parts", "shapes"),
    [
        ("k, rest", [(2, 3, 0), (2, 3, 3), (0, 3, 2)]),
        ("rest, k", [(2, 3, 0), (2, 3, 1)]),
        ("k, m", [(2, 3, 0), (2, 3, 2)]),
        ("n, fewer", [(2, 3, 1), (2, 3, 4)]),
    ],
)
def test_a_computed_zero_in_a_reshape_copies_its_axis(parts, shapes, tmp_path):
    text = f"""(float[n, m] x, float[k] other) => (float[] y) {{ {PRELUDE} k = Shape(other)
        fewer = Sub(k, one) shape = Concat<axis=0>({parts}) y = Reshape(x, shape) }}"""
    check(write(tmp_path, text), *({"x": noise(n, m), "other": noise(k)} for n, m, k in shapes))


def test_the_zero_of_an_empty_input_stays_where_a_reshape_moves_it(tmp_path):
    path = model(tmp_path, "shape = Concat<axis=0>(m, rest) y = Reshape(x, shape)")
    graph = check(path, {"x": noise(2, 3)})
    assert graph["y"].shape == ("m", "n")
    assert graph.compile().run({"x": noise(2, 0)})["y"].shape == (0, 2)


def test_with_allowzero_a_computed_zero_stays(tmp_path):
    text = f"""(float[n, m] x, float[k] other) => (float[] y) {{ {PRELUDE} k = Shape(other)
        shape = Concat<axis=0>(k, n) y = Reshape<allowzero=1>(x, shape) }}"""
    graph = check(write(tmp_path, text), {"x": noise(2, 0), "other": noise(0)})
    with pytest.raises(nnc.ShapeError, match="cannot reshape"):
        graph.compile().run({"x": noise(2, 2), "other": noise(0)})


@pytest.mark.parametrize(
    "body",
    [
        "p = Concat<axis=0>(one, zero, zero, two) y = Pad(x, p, minus)",
        "p = Concat<axis=0>(m, zero, zero, rest) y = Pad(x, p, stored)",
        "y = ConstantOfShape<value=float[1] {-0.0}>(s)",
        "y = Mul(fs, minus)",
        "plus = Constant<value_floats=[0.0]>() other = Reshape(minus, one)"
        " a = Concat<axis=0>(fn, plus) b = Concat<axis=0>(fn, other) y = Concat<axis=0>(a, b)",
        "c = Less(n, m) y = Where(c, minus, fn)",
    ],
)
def test_minus_zero_keeps_its_sign(body, tmp_path):
    body = f"minus = Constant<value_float=-0.0>() {body}"
    path, feed = model(tmp_path, body, stored=np.float32(-0.0)), {"x": noise(2, 3)}
    nnc.load(path).save(tmp_path / "model.yaml")
    (expected,) = peer(path).run(None, feed)
    expected = np.float32([-0.0]) if "Where" in body else expected  # ONNX Runtime loses this one
    assert np.signbit(expected[expected == 0]).any()
    for file in (path, tmp_path / "model.yaml"):
        assert nnc.load(file).compile().run(feed)["y"].numpy().tobytes() == expected.tobytes()


def test_an_argument_may_come_of_a_large_constant(tmp_path):
    body = "wide = Mul(table, table) r = ReduceSum(wide) k = Add(r, n) y = Expand(unit, k)"
    check(model(tmp_path, body, table=np.ones(5000, np.int64)), FEEDS[0])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("r = Sin(fn)", "through sin"),
        ("r = Gather(fs, m)", "through index_select"),
        ("ones = Expand(unit, n) r = ReduceSum(ones)", r"'ones', float32\[n\], which has a named"),
        ("r = RandomNormalLike(fn)", "random numbers"),
        ("ones = Expand(unit, n) odd = vendor.Odd(ones) r = ReduceSum(odd)", "vendor.Odd"),
    ],
)
def test_a_diagnostic_names_its_true_cause(body, cause, tmp_path):
    with pytest.raises(nnc.FileError, match=cause) as caught:
        nnc.load(model(tmp_path, f"{body} k = Cast<to=7>(r) y = ReduceSum(x, k)"))
    assert "input's data" not in str(caught.value)


@pytest.mark.parametrize(
    "body", ["sine = Sin(fn) r = Abs(sine)", "ones = Expand(unit, n) r = ReduceSum(ones)"]
)
def test_a_size_that_has_no_expression_is_computed_in_the_run(body, tmp_path):
    check(model(tmp_path, f"{body} k = Cast<to=7>(r) y = Expand(unit, k)"), *FEEDS)


def test_the_declared_result_of_a_refused_node_is_not_taken_for_data(tmp_path):
    path = model(tmp_path, "ones = Expand(one, n) k = vendor.Odd(ones) y = Expand(unit, k)")
    stored = onnx.load(path)
    stored.graph.value_info.append(onnx.helper.make_tensor_value_info("k", 7, [1]))
    onnx.save(stored, path)
    with pytest.raises(nnc.FileError, match=r"vendor\.Odd") as caught:
        nnc.load(path)
    assert "input's data" not in str(caught.value)


CROP = """size{i} = Shape<end=1>(h{i}) f{i} = Cast<to=1>(size{i}) p{i} = Mul(f{i}, most)
    c{i} = Ceil(p{i}) k{i} = Cast<to=7>(c{i}) h{j} = Slice(h{i}, zero, k{i}, zero)"""


@pytest.mark.parametrize(
    "body",
    [
        "p = Mul(fn, share) k = Cast<to=7>(p) y = Slice(h0, zero, k, zero)",
        "most = Constant<value_float=0.95>()"
        + " ".join(CROP.format(i=i, j=i + 1) for i in range(24))
        + " y = Identity(h24)",
        "p = ReduceProd(fs) r = Sqrt(p) k = Cast<to=7>(r) t = Concat<axis=0>(k, rest)"
        " area = Mul(k, k) flat = Reshape(h0, rest) c = Slice(flat, zero, area) y = Reshape(c, t)",
        'by = Div(seven, fs) y = Resize<mode="linear">(h0, , by)',
        "by = Div(seven, fs) y = Resize(h0, , by)",
        "b = Squeeze(fm) i = Reciprocal(b) e = Sub(unit, i) l = Add(e, tenth) o = Sub(unit, unit)"
        " r = Range(o, l, i) y = Mul(h0, r)",
    ],
    ids=["share", "many shares", "square", "linear", "nearest", "range"],
)
def test_such_a_model_trains_after_it_is_saved_with_its_gradients(body, tmp_path):
    """The loss is quadratic in `w`, so ONNX Runtime's output gives its gradient too."""
    path = model(tmp_path, f"h0 = Mul(x, w) {body}", w=np.float32([2]))
    graph, session = nnc.load(path), peer(path)
    loss = graph.add(cmd.reduce_sum(), [graph.add(cmd.mul(), ["y", "y"])])
    graph.output("dw", graph.backward(loss, ["w"])[0])
    graph.save(tmp_path / "model.yaml")
    graph = nnc.load(tmp_path / "model.yaml")
    plan = graph.compile()
    for feed in ({"x": noise(45, 3)}, {"x": noise(10, 4)}):
        expected = np.square(session.run(None, feed)[0]).sum()
        assert plan.run(feed)["dw"].item() == pytest.approx(expected, rel=1e-5)
    graph.minimize(loss.name, cmd.sgd(1e-3)).compile(outputs=[loss.name]).run(feed)
    assert graph.parameters["w"].item() == pytest.approx(2 - 1e-3 * expected, rel=1e-5)
