"""Exports whole graphs: views, sizes, state, control flow, modules and quantised weights."""

import numpy as np
import onnx
import pytest

import nnc
from nnc import cmd, nn
from nnc.ir.bodies import add_cond, add_loop
from tests.onnx.exporting.runtimes import check, commands, exported, operators, run

pytestmark = pytest.mark.one_isa


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def graph_of(function, **shapes):
    graph = nnc.Graph()
    specs = {
        k: v if isinstance(v[-1] if v else 0, type) else (v, "float32") for k, v in shapes.items()
    }
    results = function(*(graph.input(name, *spec) for name, spec in specs.items()))
    for index, y in enumerate(results if isinstance(results, tuple | list) else [results]):
        graph.output(f"y{index}", y)
    return graph


def test_views(path):
    def views(x):
        n, m, _ = x.shape
        return (
            *(
                x[::-1],
                x[-9::-1],
                x[2:0:-1, ::-2],
                x[:, None, -1, 1::2],
                x[n // 2 :, : m - 1],
                x[...],
            ),
            *(x.permute(2, 0, 1), x.reshape(m, 2, -1), x[:, :1].expand(2, n, 5, 4)),
            x.view((n, 3), 1, (m, 2)),
            x.view((n, 2, m), 0, (1, 0, 2)),
            x.view((n, m), m),
        )

    graph = graph_of(views, x=("n", "m", 4))
    again = check(graph, path, {"x": noise(3, 2, 4)}, {"x": noise(10, 5, 4)})
    assert again["x"].shape == ("n", "m", 4)


def test_empty_named_size(path):
    graph = graph_of(
        lambda x: (x.reshape(x.shape[1], x.shape[0], 2), x.reshape(-1)), x=("n", "m", 2)
    )
    check(graph, path, {"x": noise(3, 0, 2)}, {"x": noise(0, 2, 2)})


def test_size_expressions(path):
    texts = [
        "(n - 7) // 2",
        "min(n, 4) * n + 1",
        "max(n - 5, 0) or 9",
        "n - n // 3 * 3",
        "broadcast(n, 1)",
    ]
    texts += ["int(mul(sqrt(n), 2.5))", "mod(sub(0.5, n), 3)", "float32(div(n, 3))", "less(n, 4.5)"]
    graph = nnc.Graph()
    graph.input("x", ["n"])
    for index, text in enumerate(texts):
        y = graph.add(cmd.set(nnc.core.dims.parse(text)), [], {"shape": (), "dtype": "float64"})
        graph.output(f"y{index}", y)
    check(graph, path, *({"x": noise(n)} for n in (1, 4, 10)), tolerance=0)


def test_windows_on_named_sizes(path):
    def layers(x, w):
        return (
            cmd.convolution(stride=2, padding="same")(x, w),
            cmd.convolution_transpose(stride=2, padding="same")(x, w),
            cmd.max_pool(3, 2, "same")(x),
            cmd.max_pool(2, 3, 1, ceil_mode=True)(x),
            cmd.average_pool(3, 2, 1, ceil_mode=True)(x),
            cmd.average_pool(3, 2, "same", count_include_pad=False)(x),
            cmd.argmax_pool(2)(x),
            cmd.upsample(scale=2)(x),
            cmd.upsample(scale=0.7, mode="linear")(x),
            cmd.upsample(size=(5, 9), mode="cubic")(x),
            cmd.upsample(scale=(0.4, 1.1))(x),
            cmd.upsample(scale=(1.7, 1.1), mode="linear")(x),
            cmd.upsample(size=6, mode="linear", roi=[[-0.3, 0.8], [0, 1.5]], extrapolation=7)(x),
            cmd.upsample(size=3, mode="cubic", antialias=True, aspect="not_smaller")(x),
            cmd.group_norm(2)(x),
            cmd.reduce_var((2, 3))(x),
        )

    graph = graph_of(layers, x=("n", 2, "h", "w"), w=(2, 2, 3, 3))
    sizes = [(1, 2, 10, 7), (2, 2, 6, 8)]
    check(graph, path, *({"x": noise(*size), "w": noise(2, 2, 3, 3)} for size in sizes))


def test_computed_dimensions(path):
    def search(x):
        count = nnc.dimension((x > 0).sum().astype("int64"))
        return x[x > 0], *nnc.nonzero(x > 1), nnc.unique(x.round()), x[:count] * 2

    check(graph_of(search, x=("n",)), path, {"x": noise(9)}, {"x": -np.ones(3, np.float32)})


def test_outputs_that_are_not_computed(path):
    graph = nnc.Graph()
    x, w = graph.input("x", ["n"]), graph.parameter("w", noise(2))
    graph.input("unread", [1])
    y = graph.add(cmd.relu(), [x], out="Relu_1")
    for name, symbol in {"copy": x, "x": x, "w": w, "weight": w, "a": y, "b": y}.items():
        graph.output(name, symbol)
    check(graph, path, {"x": noise(3), "unread": noise(1)})


def test_state_continues_in_both_runtimes(path):
    graph = nnc.Graph()
    x = graph.input("x", ["n", 2])
    states = [("sum", [2], [1, 2]), ("each", ["n", 2], 3), ("all", ["past", 2], None)]
    total, each, seen = (graph.add_state(name, shape, value=value) for name, shape, value in states)
    graph.update(total, total + x.sum(0))
    graph.update(each, each * x)
    graph.update(seen, nnc.concat([seen, x]))
    graph.output("y", total + each + seen.sum(0))
    session, again = exported(graph, path), nnc.load(path)
    again.carry({name: f"{name}.next" for name in graph.states})
    sessions = graph.compile().session(), again.compile().session()
    state = {"each": np.full((3, 2), 3, np.float32), "all": noise(0, 2)}  # "sum" has a default
    for step in range(3):
        feed = {"x": noise(3, 2) + step}
        expected, second = (each.run(feed)["y"].numpy() for each in sessions)
        found = run(session, feed | state)
        state = {name: found[f"{name}.next"] for name in graph.states}
        np.testing.assert_allclose([found["y"], second], [expected] * 2, 1e-5)


def test_carried_model_gets_its_names_back(path):
    graph_of(lambda x, past: (x + past, x * past), x=(2,), past=(2,)).save(path)
    (graph := nnc.load(path)).carry({"past": "y1"})
    assert [y.name for y in exported(graph, path).get_outputs()] == ["y0", "y1"]


def test_branches(path):
    def branches(x, i):
        def inner(x):
            return nnc.cond(x.sum() > 0, lambda: x * x.shape[0], lambda: x)

        return nnc.case(i, [nnc.exp, inner, lambda x: -x], x)

    graph = graph_of(branches, x=("n",), i=((), np.int64))
    cases = [(i, shift) for i in (-1, 0, 1, 2) for shift in (-9, 9)]
    check(graph, path, *({"x": noise(3) + shift, "i": np.array(i)} for i, shift in cases))
    with pytest.raises(Exception, match="out of data bounds"):
        run(exported(graph, path), {"x": noise(3), "i": np.array(3)})


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("has_limit", [False, True])
def test_scan(path, is_reversed, has_limit):
    graph = nnc.Graph()
    xs, limit = graph.input("xs", ["t", "n", 2]), graph.input("limit", [], "int64")
    w, start = graph.parameter("w", noise(2, 2)), graph.input("start", ["n", 2])

    def body(values):
        h = nnc.tanh(values[0] @ w + values[1])
        return [h, h * 2]

    options = {"limit": limit if has_limit else None, "is_reversed": is_reversed}
    for name, y in zip(("h", "ys"), add_loop(graph, body, [start], [xs], **options), strict=True):
        graph.output(name, y)
    cases = [(4, 2), (3, 9), (0, 1), (2, -1)]
    feeds = [{"xs": noise(t, 3, 2), "start": noise(3, 2), "limit": np.array(n)} for t, n in cases]
    assert list(check(graph, path, *feeds).parameters) == ["w"]


@pytest.mark.parametrize("options", [{"length": 6}, {"rounds": "rounds"}])
def test_loop_with_a_test_around_a_branch(path, options):
    graph = nnc.Graph()

    def body(values):
        (x,) = values
        (y,) = add_cond(graph, x % 2 == 0, lambda _: [x // 2], lambda _: [3 * x + 1])
        return [y, x]

    x = graph.input("x", [], "int64")
    results = add_loop(graph, body, [x], test=lambda values: [values[0] > 1], **options)
    for name, y in zip(("last", "steps"), results, strict=True):
        graph.output(name, y)
    check(graph, path, *({"x": np.array(x)} for x in (1, 4, 7)))


def test_shapes_that_vary(path):
    graph = nnc.Graph()
    x = graph.input("x", ["n"])
    (grown,) = add_loop(
        graph,
        lambda values: [nnc.concat([values[0], values[0][values[0] > 0] / values[0].shape[0]])],
        [x],
        limit=graph.input("limit", [], "int64"),
        varying=True,
    )
    (cut,) = add_cond(graph, x[0] > 0, lambda _: [grown[:1]], lambda _: [grown], varying=True)
    graph.output("y", cut * cut.shape[0])
    cases = [([1, -1], 2), ([-1, 2, 3], 2), ([-1, 1], 0)]
    check(graph, path, *({"x": np.float32(x), "limit": np.array(n)} for x, n in cases))


def test_random_numbers(path):
    def draws(x):
        make = lambda command: x.graph.add(command, [], {"shape": x.shape, "dtype": "float32"})  # noqa: E731
        uniform = [make(cmd.random_uniform(1, 3)) for _ in range(2)]
        return *uniform, make(cmd.random_normal(2, 3)), cmd.dropout(0.25, training=True)(x)

    session = exported(graph_of(draws, x=("n",)), path)
    first, second, normal, dropped = run(session, {"x": np.ones(20000, np.float32)}).values()
    assert 1 <= first.min() < 1.01 < 2.99 < first.max() < 3
    assert (first != second).mean() > 0.99
    np.testing.assert_allclose([normal.mean(), normal.std()], [2, 3], atol=0.15)
    np.testing.assert_allclose([(dropped == 0).mean(), dropped.max()], [0.25, 4 / 3], atol=0.02)


def test_trained_module_keeps_its_parameters(path):
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.5)
    net = nn.Sequential(*layers, nn.Linear(16, 3))
    graph, feed = graph_of(net, x=("batch", 2, 4, 4)), {"x": noise(5, 2, 4, 4)}
    graph.minimize((graph["y0"] ** 2).mean(), cmd.sgd(0.1)).compile().run(feed)
    again = check(graph, path, feed)
    assert onnx.load(path).opset_import[0].version == 14
    assert {name: again[name].trainable for name in again.parameters} == {
        name: graph[name].trainable for name in graph.parameters if "num_batches" not in name
    }


def test_preprocessing_is_kept(path):
    graph = graph_of(nnc.exp, x=("n", 3, 4, 4))
    graph.preprocess("x", image={"mean": [0.1, 0.2, 0.3], "std": [1, 2, 3]})
    graph.save(path)
    assert nnc.load(path).preprocessing == graph.preprocessing


def test_recurrent_module(path):
    graph = graph_of(lambda x: nn.LSTM(3, 4, 2, bidirectional=True)(x)[0], x=("t", "n", 3))
    again = check(graph, path, {"x": noise(5, 2, 3)})
    assert again.parameters.keys() == graph.parameters.keys()
    assert commands(again).count("recurrent") == operators(path).count("LSTM") == 2


@pytest.mark.parametrize("mask_dtype", [None, np.bool_, np.float32])
@pytest.mark.parametrize("is_causal", [False, True])
def test_transformer_is_fused_again(path, mask_dtype, is_causal):
    def layer(q, k, scale, mask=None):
        q = cmd.rotary_embedding(offset=3)(cmd.layer_norm()(q))
        k = cmd.rotary_embedding(interleaved=True, rotary_dim=4)(cmd.rmsnorm()(k))
        y = cmd.scaled_dot_product_attention(is_causal=is_causal)(q, k, k, mask)
        return cmd.gelu()(y), cmd.gelu("tanh")(y), cmd.swish()(y)

    masks = {"mask": (("l", "s"), mask_dtype)} if mask_dtype else {}
    graph = graph_of(layer, q=("b", 4, "l", 8), k=("b", 2, "s", 8), scale=(8,), **masks)
    feed = {"q": noise(2, 4, 3, 8), "k": noise(2, 2, 5, 8), "scale": noise(8)}
    is_seen = np.arange(15).reshape(3, 5) > 6  # the first query sees no key
    if mask_dtype:
        feed["mask"] = (
            is_seen if mask_dtype is np.bool_ else np.where(is_seen, noise(3, 5), -np.inf)
        )
    again = check(graph, path, feed)
    assert [name for name in commands(again) if name in commands(graph)] == commands(graph)
    assert not {"softmax", "erf", "reduce_mean"} & set(commands(again))


def language_model():
    graph = nnc.Graph()
    table, w = graph.parameter("table", noise(160, 96)), graph.parameter("w", noise(96, 96) / 10)
    hidden = cmd.index_select()(table, graph.input("ids", ["n", "t"], "int64")) @ w
    graph.output("logits", cmd.gemm(transpose_b=True)(hidden, table))
    return graph, {"ids": np.array([[3, 159, 0], [7, 7, -1]])}


def test_norm_takes_its_narrow_scale_again(path):
    graph = nnc.Graph()
    scale = graph.parameter("scale", noise(8).astype("float16")).astype("float32")
    graph.output("y", cmd.rmsnorm()(graph.input("x", ["n", 8]), scale))
    assert commands(check(graph, path, {"x": noise(2, 8)})) == commands(graph)


def test_lora(path):
    graph, feed = language_model()
    tuned = nnc.lora(graph, ["w"], rank=2, dropout=0.5)
    tuned.assign("w.lora_B.weight", noise(96, 2))
    again = check(tuned, path, feed, tolerance=1e-3)
    assert [name for name, _ in again.named_parameters()] == [
        n for n, _ in tuned.named_parameters()
    ]
    assert check(nnc.merge_lora(tuned), path, feed, tolerance=1e-3).parameters.keys() == {
        "table",
        "w",
    }


@pytest.mark.parametrize(
    ("options", "share", "operator"),
    [
        ({"weights": "int4"}, 0.3, "MatMulNBits"),
        ({"weights": "int8"}, 0.35, "MatMulNBits"),
        ({"weights": "int8", "group": 10**9}, 0.35, "MatMulNBits"),
        ({"weights": "int4", "group": 24}, 0.35, "DequantizeLinear"),
        ({"weights": "bfloat16"}, 0.55, "MatMul"),
    ],
)
def test_quantized_weights_stay_small(path, options, share, operator):
    graph, feed = language_model()
    graph.save(path)
    size = path.stat().st_size
    check(nnc.quantize(graph, **options), path, feed, tolerance=1e-3)
    assert path.stat().st_size < share * size
    assert operator in operators(path)
    assert onnx.load(path).opset_import[0].version == (21 if operator == "DequantizeLinear" else 14)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_decoder_splits_its_bytes_and_joins_them_again(path, dtype):
    graph, rng = nnc.Graph(), np.random.default_rng(0)
    codes, zero = (rng.integers(0, 256, shape).astype(dtype) for shape in ((5, 41), (5, 3)))
    arrays = {"codes": codes, "scale": noise(5, 3) / 256, "zero": zero}
    table = cmd.dequantize(group=16)(*(graph.constant(*each) for each in arrays.items()))
    x = cmd.index_select()(table, graph.input("ids", ["n"], "int64")) + graph.add_state("s", [41])
    graph.output("y", cmd.gemm(transpose_b=True)(x, table))
    feed, state = {"ids": np.array([4, 1])}, {"s": np.zeros(41, np.float32)}
    session, again = exported(graph, path), nnc.load(path)
    expected = graph.compile().session().run(feed)["y"].numpy()
    for found in (run(session, feed | state), again.compile().run(feed | state)):
        np.testing.assert_allclose(np.asarray(found["y"]), expected, 1e-5, 1e-5)
    assert (operators(path).count("MatMulNBits"), commands(again).count("gemm")) == (2, 1)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("offset_kind", [None, "zero point", "minimum"])
def test_stored_codes(path, bits, dtype, offset_kind):
    """A depth of 41 ends in a part of a group, and with 4 bits in half of a byte."""
    graph, rng = nnc.Graph(), np.random.default_rng(0)
    x, ids = graph.input("x", ["n", 41]), graph.input("ids", ["m"], "int64")
    for axis, group in [(1, 16), (0, 16), (1, 10), (0, 64)]:
        arrays = [rng.integers(0, 256, (5, 21 if bits == 4 else 41)).astype(dtype)]
        arrays += [noise(5, -(-41 // group)).astype("float16") / 2**bits]
        if offset_kind:
            points = rng.integers(0, 8, arrays[1].shape)
            arrays += [points.astype("float16" if offset_kind == "minimum" else dtype)]
        names = (f"{axis}.{group}.{slot}" for slot in ("codes", "scale", "offset"))
        parts = [graph.constant(n, a if axis else a.T) for n, a in zip(names, arrays, strict=False)]
        w = cmd.dequantize(bits, axis, group, 41 if bits == 4 else None, "float32")(*parts)
        graph.output(f"product {axis} {group}", cmd.gemm(transpose_b=bool(axis))(x, w))
        graph.output(f"rows {axis} {group}", cmd.index_select()(w, ids))
    check(graph, path, {"x": noise(3, 41), "ids": np.array([4, 0])}, tolerance=1e-4)


@pytest.mark.parametrize("is_static", [False, True])
def test_quantized_activations(path, is_static):
    """Runtimes round at other points, so they agree only within the error of quantising at all."""
    net = nn.Sequential(nn.Conv2d(4, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 64))
    graph, feed = graph_of(net, x=("n", 4, 4, 4)), {"x": noise(8, 4, 4, 4)}
    small = nnc.quantize(
        graph, "int8", activations="int8", calibration=[feed] if is_static else None
    )
    exact, rounded = (each.compile().run(feed)["y0"].numpy() for each in (graph, small))
    check(small, path, feed, tolerance=np.abs(exact - rounded).max())
    assert ("QuantizeLinear" if is_static else "MatMulNBits") in operators(path)


def test_dynamic_quantization_has_an_integer_product(path):
    graph = nnc.Graph()
    x = cmd.dequantize()(*cmd.dynamic_quantize()(graph.input("x", ["n", 8])))
    codes = graph.constant("codes", (noise(3, 8) * 20).astype("int8"))
    w = cmd.dequantize()(codes, graph.constant("scale", noise(3, 1) / 20))
    graph.output("y", cmd.gemm(transpose_b=True)(x, w))
    check(graph, path, {"x": noise(2, 8)})
    assert "MatMulInteger" in operators(path)
