"""Products of two quantised operands, and networks that stay in 8 bits between their layers."""

import itertools

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.graph.helpers import results, same
from tests.graph.quantized import (
    assert_agrees,
    coded_input,
    entries,
    float_input,
    kernels_of,
    on_every_kernel,
    random_codes,
    weight,
)
from tests.graph.test_quantized_weights import FORMS

BYTES = ("int8", "uint8")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def quantized(g, name, x, dtype="uint8", scale=2.0**-3, zero=101):
    """Returns the codes of `x`, and the numbers that they stand for."""
    pair = [
        g.constant(f"{name}.scale", np.float32(scale)),
        g.constant(f"{name}.zero", np.array(zero, dtype)),
    ]
    codes = g.add(cmd.quantize(dtype=dtype), [x, *pair])
    return codes, g.add(cmd.dequantize(), [codes, *pair])


@on_every_kernel
@pytest.mark.parametrize("dtypes", list(itertools.product(BYTES, BYTES)), ids="-".join)
def test_sums_are_exact_at_the_extreme_codes(dtypes, backend, rng, monkeypatch):
    kernels, depth = kernels_of(monkeypatch), 4099
    a, b = random_codes(rng, (8, depth), dtypes[0]), random_codes(rng, (depth, 70), dtypes[1])
    ends = [np.array([np.iinfo(each).min, np.iinfo(each).max], each) for each in dtypes]
    a[:2], b[:, :2] = ends[0][:, None], ends[1]
    for zeros in [(), (ends[0][1], ends[1][0]), (a[::-1, 5:6], b[7, ::-1])]:
        operands = [a, b, *map(np.array, zeros)]
        (found,) = nnc.cmd_exec(
            cmd.gemm_integer(), list(map(nnc.tensor, operands)), backend=backend
        )
        left, right = (
            x.astype(np.float64) - z for x, z in zip((a, b), zeros or (0, 0), strict=True)
        )
        np.testing.assert_array_equal(found.numpy(), left @ right)
    assert kernels.count("dots") == 3


@on_every_kernel
def test_4_bit_sums_are_exact_at_the_extreme_codes(backend):
    g, depth = nnc.Graph(), 4096
    one = g.constant("one", np.float32(1))
    codes = g.constant("w", np.repeat(np.uint8([[255], [0], [240]]), depth // 2, 1))
    x = g.add(cmd.dequantize(), [g.input("x", (7, depth), "int8"), one])
    g.output("y", x @ g.add(cmd.dequantize(bits=4), [codes, one]).T)
    feed = {"x": np.repeat(np.int8([[-128], [127], [-127], [1], [0], [-1], [126]]), depth, 1)}
    assert_agrees(g, backend, feed, ["quantized_product"], rtol=0)


@on_every_kernel
def test_every_edge_of_a_tile(backend, rng):
    a, b = random_codes(rng, (2, 13, 21), "uint8"), random_codes(rng, (2, 21, 129), "int8")
    for rows, columns, depth in zip(
        range(1, 14),
        (1, 5, 8, 15, 16, 17, 31, 33, 48, 63, 64, 65, 129),
        itertools.cycle((1, 3, 4, 16, 21)),
    ):
        left, right = a[:, :rows, :depth], b[:, :depth, :columns]
        (found,) = nnc.cmd_exec(
            cmd.gemm_integer(), [nnc.tensor(left), nnc.tensor(right)], backend=backend
        )
        np.testing.assert_array_equal(found.numpy(), left.astype(np.int32) @ right)


def test_a_depth_beyond_the_workspace_is_exact_too():
    a, b = np.full((2, 33000), 255, np.uint8), np.full((33000, 3), 255, np.uint8)
    assert (cmd.gemm_integer()(nnc.tensor(a), nnc.tensor(b)).numpy() == 33000 * 255 * 255).all()


@on_every_kernel
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_dynamic_activations(form, backend, rng, monkeypatch):
    g, feed, kernels = nnc.Graph(), {}, kernels_of(monkeypatch)
    w = weight(g, rng, (83, 104), **form)
    ranges = [
        ("uint8", None, None, 7),
        ("int8", -1, None, 1),
        ("int8", -1, 32, 15),
        ("uint8", -1, 16, 3),
    ]
    for i, (dtype, axis, group, rows) in enumerate(ranges):
        x = g.input(f"x{i}", ("batch", rows, 104))
        feed[f"x{i}"] = rng.standard_normal((2, rows, 104), np.float32)
        parts = g.add(cmd.dynamic_quantize(dtype, axis, group), [x])
        decoded = g.add(cmd.dequantize(group=group), parts[: 2 + (dtype == "uint8")])
        addends = [
            float_input(g, rng, feed, f"{name}{i}", shape)
            for name, shape in [("b", (83,)), ("r", (rows, 83))]
        ]
        g.output(f"y{i}", g.add(cmd.gelu(), [decoded @ w.T + addends[0] + addends[1]]))
    assert_agrees(g, backend, feed, ["dynamic_quantize", "quantized_product"] * 4)
    assert kernels.count("dots") == kernels.count("dynamic_quantize") == 4


@on_every_kernel
def test_batches_of_two_activations_through_views(backend, rng):
    g, feed = nnc.Graph(), {}
    q, k = (
        coded_input(g, rng, feed, name, (2, 9, 3, 20), dtype)
        for name, dtype in zip("qk", BYTES, strict=True)
    )
    g.output(
        "y", quantized(g, "y", q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1), "int8", zero=-3)[0]
    )
    assert_agrees(g, backend, feed, ["quantized_product"])


@on_every_kernel
@pytest.mark.parametrize("dtype", BYTES)
def test_convolutions_pad_with_the_zero_point(dtype, backend, rng, monkeypatch):
    g, feed, kernels = nnc.Graph(), {}, kernels_of(monkeypatch)
    cases = [
        ((2, 3, 11, 10), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((1, 70, 5, 6), (65, 70, 3, 3), {"padding": [[0, 2], [1, 0]], "dilation": 2}),
        ((1, 6, 6, 8), (16, 1, 1, 8), {"layout": "nhwc", "stride": 2}),
        ((1, 6, 9), (9, 2, 3), {"groups": 3, "padding": 1}),
        ((1, 3, 5, 5), (6, 1, 2, 2), {"groups": 3}),
        ((1, 4, 3, 4, 4), (5, 4, 2, 2, 2), {"padding": 1}),
        ((2, 37, 7, 7), (37, 1, 3, 3), {"groups": 37, "padding": 1, "stride": 2}),
        ((1, 32, 4, 9), (32, 1, 3, 3), {"groups": 32, "padding": [[3, 0], [1, 4]]}),
        ((1, 16, 6, 1), (16, 1, 3, 3), {"groups": 16, "padding": 1, "stride": [3, 1]}),
        ((1, 16, 6, 6), (16, 1, 5, 5), {"groups": 16, "padding": 2}),
    ]
    for i, (image, filters, parameters) in enumerate(cases):
        x = coded_input(g, rng, feed, f"x{i}", image, dtype)
        w = weight(g, rng, filters, f"w{i}", per=0, offset="zero")
        y = g.add(
            cmd.convolution(**parameters), [x, w, float_input(g, rng, feed, f"b{i}", filters[:1])]
        )
        g.output(f"y{i}", quantized(g, f"y{i}", g.add(cmd.clamp(-3, 6), [y]), dtype, 2.0**-4)[0])
    assert_agrees(g, backend, feed, ["quantized_product"] * len(cases))
    assert (kernels.count("dots"), kernels.count("depthwise")) == (6, 4)


def residual_network(rng, feed, size=9, width=72):
    g = nnc.Graph()

    def layer(name, x, filters, **parameters):
        codes = g.constant(f"{name}.bias", rng.integers(-999, 999, filters[:1], np.int32))
        bias = g.add(cmd.dequantize(), [codes, *entries(g, rng, f"{name}.bias", (), "int32", None)])
        w = weight(g, rng, filters, name, per=0)
        return g.add(cmd.convolution(**parameters), [x, w, bias])

    x = quantized(g, "x", float_input(g, rng, feed, "x", (2, 3, size, size)))[1]
    x = quantized(g, "a", g.add(cmd.relu(), [layer("w1", x, (width, 3, 3, 3), padding=1)]))[1]
    x = quantized(g, "b", g.add(cmd.max_pool(3, 2, 1), [x]))[1]
    y = quantized(g, "c", layer("w2", x, (width, width, 1, 1)), "int8", 1, 3)[1]
    y = quantized(g, "d", g.add(cmd.relu(), [y + x]), scale=1, zero=0)[1]
    y = quantized(g, "e", layer("w3", y, (width, 1, 3, 3), groups=width, padding=1), scale=4)[1]
    y = quantized(g, "f", g.add(cmd.relu(), [y + x]), scale=4)[1]
    g.output("average", g.add(cmd.average_pool(2, padding=1), [y]))
    y = quantized(g, "g", g.add(cmd.reduce_mean([2, 3], keepdims=False), [y]), scale=2)[1]
    g.output("y", y @ weight(g, rng, (width, 10), "w4", per=1))
    return g


@on_every_kernel
def test_a_static_network_stays_in_8_bits(backend, rng):
    feed, product, pool = {}, "quantized_product", "quantized_pool"
    nodes = ["quantize", product, pool, product, product, pool, pool, product]
    assert_agrees(residual_network(rng, feed), backend, feed, nodes)


@pytest.mark.parametrize("dtype", BYTES)
def test_a_maximum_of_bytes_makes_no_floats(dtype, rng):
    g, feed = nnc.Graph(), {"x": random_codes(rng, (2, 70, 5, 6), dtype)}
    x = g.add(cmd.datatype_conversion("float32"), [g.input("x", feed["x"].shape, dtype)])
    codes = g.add(cmd.datatype_conversion(dtype), [g.add(cmd.max_pool(3, 2, 1), [x])])
    g.output("y", g.add(cmd.dequantize(), [codes, g.constant("scale", np.float32(-0.5))]))
    assert_agrees(g, "cpu", feed, ["quantized_pool", "dequantize"])


@pytest.mark.parametrize("side", [0, 600])
def test_a_mean_of_no_codes_or_of_very_many(side, rng):
    g, feed = nnc.Graph(), {}
    x = coded_input(g, rng, feed, "x", (1, 2, side, side), offset=None)
    feed["x"][...] = 255
    g.output("y", g.add(cmd.reduce_mean([2, 3]), [x]))
    assert_agrees(g, "cpu", feed, ["quantized_pool"], rtol=0)


def test_threads_change_no_bit(rng, set_threads):
    feed = {}
    g = residual_network(rng, feed, 40, 200)
    x = g.input("z", (300, 200))
    feed["z"] = rng.standard_normal((300, 200), np.float32)
    w = weight(g, rng, (330, 200), "wide", bits=4, group=32)
    codes = g.add(cmd.dynamic_quantize("int8", -1, 32), [x])
    for name, a in {
        "floats": x,
        "one": x[:1],
        "codes": g.add(cmd.dequantize(group=32), codes[:2]),
    }.items():
        g.output(name, a @ w.T)
    plan, found = assert_agrees(g, "cpu", feed), []
    for threads in (1, 2, 7):
        set_threads(threads)
        found.append(results(plan, **feed))
    assert same(found[0], found[1])
    assert same(found[0], found[2])


@on_every_kernel
def test_sums_of_codes_take_one_pass(backend, rng):
    g, feed = nnc.Graph(), {}
    a, b = (coded_input(g, rng, feed, dtype, (3, 5, 67), dtype) for dtype in BYTES)
    g.output("y", quantized(g, "y", g.add(cmd.relu(), [a + b]), scale=2.0**-6)[0])
    assert_agrees(g, backend, feed, ["dequantize+dequantize+add+relu+quantize"])


@on_every_kernel
def test_nan_in_an_addend_becomes_the_code_0(backend, rng):
    g, feed = nnc.Graph(), {}
    x, bias = coded_input(g, rng, feed, "x", (7, 8)), float_input(g, rng, feed, "b", (70,))
    feed["b"][[0, 1, 2, 69]] = np.nan, np.inf, -np.inf, np.nan
    g.output("y", quantized(g, "y", g.add(cmd.relu(), [x @ weight(g, rng, (8, 70)) + bias]))[0])
    assert_agrees(g, backend, feed, ["quantized_product"])
