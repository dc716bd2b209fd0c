"""Products, convolutions and lookups of float32 with quantised weights."""

import gc
import weakref

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.cpu.builder import CpuBuilder
from tests.graph.helpers import operations, results, total
from tests.graph.quantized import assert_agrees, float_input, kernels_of, on_every_kernel, weight

FORMS = {
    "tensor": {"dtype": "uint8", "offset": "zero"},
    "channel": {"per": 0},
    "int8 groups": {"group": 16, "scale": "float16"},
    "int8 minimum": {"group": 32, "dtype": "uint8", "offset": "minimum"},
    "int4": {"bits": 4, "group": 32, "scale": "float16"},
    "int4 zero": {"bits": 4, "group": 24, "dtype": "uint8", "offset": "zero"},
    "int4 signed zero": {"bits": 4, "per": 0, "offset": "zero"},
    "int4 minimum": {"bits": 4, "group": 8, "offset": "minimum", "scale": "float16"},
}
in_every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@on_every_kernel
@in_every_form
def test_linear_layers_at_the_edges_of_tiles(form, backend, rng, monkeypatch):
    g, feed, kernels = nnc.Graph(), {}, kernels_of(monkeypatch)
    for depth, columns, counts in [(72, 83, (1, 2, 3, 4, 13)), (37, 5, (1,)), (1064, 64, (1, 14))]:
        w = weight(g, rng, (columns, depth), f"w{depth}", **form)
        for rows in counts:
            x = float_input(g, rng, feed, f"x{depth}_{rows}", (rows, depth))
            g.output(f"y{depth}_{rows}", g.add(cmd.gemm(transpose_b=True), [x, w]))
    assert_agrees(g, backend, feed, ["quantized_product"] * 8)
    assert kernels.count("decoding") == 8


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("shape", "axis", "view", "is_fast"),
    [
        ((64, 70), 0, lambda w: w, True),
        ((70, 64), 1, lambda w: w.T, True),
        ((70, 2, 32), 2, lambda w: w.reshape(70, 64).T, True),
        ((99, 128), 1, lambda w: w[11:81, 64:].T, True),
        ((140, 64), 1, lambda w: w[1::2].T, True),
        ((3, 64, 70), 1, lambda w: w, True),
        ((70, 80), 1, lambda w: w[:, 5:69].T, False),
        ((70, 64), 1, lambda w: w[::-1].T, False),
        ((32, 140), 1, lambda w: w.reshape(64, 70), False),
    ],
)
def test_views_of_a_weight(shape, axis, view, is_fast, bits, rng, monkeypatch):
    g, feed, kernels = nnc.Graph(), {}, kernels_of(monkeypatch)
    w = view(weight(g, rng, shape, bits=bits, axis=axis, group=32, offset="zero"))
    x, bias = float_input(g, rng, feed, "x", (3, 2, 64)), float_input(g, rng, feed, "b", (70,))
    g.output("y", g.add(cmd.gelu(), [g.add(cmd.gemm(), [x, w, bias])]))
    assert_agrees(g, "cpu", feed, ["quantized_product"])
    assert ("decoding" in kernels) == is_fast


@pytest.mark.parametrize("form", [{"group": 5}, {"per": 1}, {"group": 8, "axis": 0, "bits": 4}])
@pytest.mark.parametrize("rows", [0, 1, 20])
def test_scales_that_vary_within_a_word(form, rows, rng):
    g, feed = nnc.Graph(), {}
    x, w = float_input(g, rng, feed, "x", (rows, 33)), weight(g, rng, (21, 33), **form)
    g.output("y", g.add(cmd.clamp(-1, 1), [g.add(cmd.gemm(transpose_b=True), [x, w])]))
    assert_agrees(g, "cpu", feed)


@in_every_form
@pytest.mark.parametrize("rows", [1, 4, 20])
def test_nan_and_infinity_spread_as_in_floats(form, rows, rng):
    g, feed = nnc.Graph(), {}
    x, w = float_input(g, rng, feed, "x", (rows, 64)), weight(g, rng, (70, 64), **form)
    g.output("y", g.add(cmd.relu(), [g.add(cmd.gemm(transpose_b=True), [x, w])]))
    feed["x"][0, 9], feed["x"][1:2, 3] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_agrees(g, "cpu", feed)


CONVOLUTIONS = [
    ((2, 16, 7, 6), (20, 16, 3, 3), {"padding": 1}, {"per": 0}),
    ((1, 3, 9, 9), (8, 3, 5, 5), {"stride": 2, "padding": 2}, {"per": 0, "bits": 4, "axis": 0}),
    ((1, 32, 5), (6, 16, 2), {"groups": 2, "dilation": 2}, {"group": 8, "axis": 1, "bits": 4}),
    ((1, 5, 5, 16), (9, 3, 3, 16), {"layout": "nhwc"}, {"group": 8, "offset": "minimum"}),
    ((2, 20, 6, 5), (20, 1, 3, 3), {"groups": 20, "padding": 1}, {"per": 0, "offset": "zero"}),
    ((1, 20, 6, 5), (20, 1, 3, 3), {"groups": 20}, {"per": 0, "bits": 4}),
    ((1, 4, 3, 3), (4, 4, 2, 2), {"padding": 60, "stride": 50}, {}),
]


@on_every_kernel
def test_convolutions(backend, rng):
    g, feed = nnc.Graph(), {}
    for i, (image, filters, parameters, form) in enumerate(CONVOLUTIONS):
        x, w = float_input(g, rng, feed, f"x{i}", image), weight(g, rng, filters, f"w{i}", **form)
        bias = float_input(g, rng, feed, f"b{i}", filters[:1])
        g.output(f"y{i}", g.add(cmd.relu(), [g.add(cmd.convolution(**parameters), [x, w, bias])]))
    assert_agrees(g, backend, feed, ["quantized_product"] * len(CONVOLUTIONS))


def with_input_gradient(g, x, y):
    g.output("y", y)
    g.output("dx", g.backward(total(y * y), [x])[0])


@pytest.mark.parametrize(("image", "filters", "parameters", "form"), CONVOLUTIONS)
def test_gradients_of_convolutions(image, filters, parameters, form, rng):
    g, feed = nnc.Graph(), {}
    x, w = float_input(g, rng, feed, "x", image), weight(g, rng, filters, **form)
    with_input_gradient(g, x, g.add(cmd.convolution(**parameters), [x, w]))
    assert "quantized_gradient" in operations(assert_agrees(g, "cpu", feed, rtol=2e-5))


@in_every_form
def test_a_tied_weight_is_resident_once_for_lookups_products_and_gradients(form, rng, monkeypatch):
    monkeypatch.setattr(CpuBuilder, "slab_bytes", 1)
    g, feed = nnc.Graph(), {"ids": np.arange(-150, 150, 7).reshape(-1, 1)}
    w = weight(g, rng, (150, 72), **form)
    codes, original = g.parameters["w"].numpy().copy(), weakref.ref(g.parameters["w"].storage)
    rows = g.add(cmd.index_select(), [w, g.input("ids", ("n", 1), "int64")])
    x = float_input(g, rng, feed, "x", (5, 72))
    g.output("rows", rows)
    with_input_gradient(g, x, x @ w.T)
    plan = g.compile()
    found = results(plan, **feed)
    gc.collect()
    assert original() is None
    assert "dequantize" not in operations(plan)
    assert np.array_equal(g.parameters["w"].numpy(), codes)
    wanted = results(g.compile(backend="reference", optimize=False), **feed)
    assert found["rows"].tobytes() == wanted["rows"].tobytes()
    assert_agrees(g, "cpu", feed, rtol=1e-5)
    with pytest.raises(nnc.BoundsError, match="indices"):
        plan.run({**feed, "ids": np.array([[150]])})


def test_a_loop_reads_a_weight_from_outside_as_codes(rng, monkeypatch):
    g, feed, kernels = nnc.Graph(), {}, kernels_of(monkeypatch)
    x, w = float_input(g, rng, feed, "x", (2, 32)), weight(g, rng, (32, 32), bits=4, group=16)
    g.output("y", nnc.scan(lambda h, _: (nnc.tanh(h @ w.T), h), x, length=3)[0])
    plan = assert_agrees(g, "cpu", feed, rtol=1e-5)
    assert "dequantize" not in operations(plan)
    assert "decoding" in kernels


def test_assigned_codes_are_packed_again(rng):
    g, feed = nnc.Graph(), {}
    x = float_input(g, rng, feed, "x", (2, 32))
    g.output("y", x @ weight(g, rng, (32, 70), bits=4, axis=0, group=16))
    plan = assert_agrees(g, "cpu", feed)
    g.assign("w", np.zeros((16, 70), np.int8))
    assert not results(plan, **feed)["y"].any()


@pytest.mark.one_isa
def test_other_readers_decode_a_weight_just_before_they_run(target, rng):
    g, feed = nnc.Graph(), {}
    weights = [weight(g, rng, (8, 8), f"w{i}", per=0) for i in range(3)]
    y = float_input(g, rng, feed, "x", (8, 2))
    for w in weights:
        y = w @ y
    g.output("y", y)
    plan = target.compile(g)
    assert operations(plan) == ["dequantize", "gemm"] * 3
    wanted = results(g.compile(backend="reference", optimize=False), **feed)["y"]
    np.testing.assert_allclose(results(plan, **feed)["y"], wanted, 1e-4, 1e-4)
