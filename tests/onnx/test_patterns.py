"""Decomposed commands are recognised, and what only resembles one is left alone."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.onnx.models import check, commands, noise, write

NUMBERS = {
    "zero": 0,
    "half": 0.5,
    "minus_half": -0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "root2": 2**0.5,
    "slope": (2 / np.pi) ** 0.5,
    "cubic": 0.044715,
    "tiny": 1e-3,
    "lowest": np.finfo(np.float32).min,
    "large": -1e4,
}
LITERALS = " ".join(f"{k} = Constant<value_float={float(v):.9e}>()" for k, v in NUMBERS.items())
ERF = "u = Div(x, root2) g = Erf(u) p = Add(g, one)"
CENTRED = "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m)"
ROOT = "s = Pow(d, two) v = ReduceMean<axes=[-1]>(s) e = Add(v, tiny) r = Sqrt(e)"


def rows_model(folder, body, outputs="float[] y"):
    text = f"(float[n, 6, 6] x) => ({outputs}) {{ {LITERALS} {body} }}"
    weights = {"w": noise(6), "b": noise(6, seed=1), "column": noise(6, 1), "square": noise(6, 6)}
    return check(write(folder, text, **weights), {"x": noise(3, 6, 6)}, {"x": noise(1, 6, 6)})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{ERF} t = Mul(x, p) y = Mul(t, half)", ["gelu"]),
        (f"{ERF} t = Mul(half, p) y = Mul(x, t)", ["gelu"]),
        (f"{ERF} t = Div(x, two) y = Mul(p, t)", ["gelu"]),
        (
            """c = Pow(x, three) k = Mul(c, cubic) s = Add(x, k) u = Mul(s, slope) g = Tanh(u)
               p = Add(g, one) h = Mul(x, half) y = Mul(h, p)""",
            ["gelu"],
        ),
        (
            """k = Mul(x, cubic) c = Mul(k, x) s = Add(one, c) l = Mul(x, slope) u = Mul(l, s)
               g = Tanh(u) p = Add(g, one) h = Mul(x, half) y = Mul(h, p)""",
            ["gelu"],
        ),
        ("g = Sigmoid(x) y = Mul(g, x)", ["swish"]),
        (f"{CENTRED} {ROOT} q = Div(d, r) t = Mul(q, w) y = Add(b, t)", ["layer_norm"]),
        (f"{CENTRED} {ROOT} again = Sub(x, m) q = Div(again, r) y = Add(q, b)", ["layer_norm"]),
        (f"{CENTRED} {ROOT} q = Div(d, r) t = Add(q, b) y = Mul(t, w)", ["layer_norm", "mul"]),
        (f"{CENTRED} {ROOT} q = Div(d, r) y = Mul(q, column)", ["layer_norm", "mul"]),
        (f"d = Identity(x) {ROOT} i = Div(one, r) q = Mul(x, i) y = Mul(w, q)", ["rmsnorm"]),
        (
            f"d = Identity(x) {ROOT} i = Pow(e, minus_half) q = Mul(i, x) y = Add(q, b)",
            ["rmsnorm", "add"],
        ),
        (
            f"m = ReduceMean<axes=[1]>(x) d = Sub(x, m) {ROOT} y = Div(d, r)",
            ["reduce_mean", "sub", "rmsnorm"],
        ),
        (
            f"{CENTRED} {ROOT} q = Div(d, r) y = Mul(q, w)".replace("[-1]", "[1]"),
            ["layer_norm", "mul"],
        ),
        (
            """r = Flatten<axis=2>(x) p = Gemm<transB=1>(r, square, b) s = Shape(x)
               y = Reshape(p, s)""",
            ["gemm"],
        ),
        ("p = MatMul(x, square) y = Add(b, p)", ["gemm"]),
        ("p = MatMul(x, square) t = Add(p, b) y = Add(t, p)", ["gemm", "add", "add"]),
    ],
)
def test_recognised(body, expected, tmp_path):
    assert commands(rows_model(tmp_path, body)) == expected


@pytest.mark.parametrize(
    "body",
    [
        f"{ERF} y = Mul(x, p)",
        f"{ERF} t = Mul(x, p) y = Mul(t, half)".replace("root2", "two"),
        f"{ERF} o = Neg(x) t = Mul(o, p) y = Mul(t, half)",
        f"{CENTRED} {ROOT} y = Div(x, r)",
        f"{CENTRED} {ROOT} o = Add(r, tiny) y = Div(d, o)",
        f"{CENTRED} {ROOT} i = Div(two, r) y = Mul(d, i)",
        f"{CENTRED} {ROOT} y = Div(d, r)".replace("Pow(d, two)", "Pow(d, zero)"),
    ],
)
def test_lookalikes(body, tmp_path):
    assert not {"gelu", "layer_norm", "rmsnorm"} & set(commands(rows_model(tmp_path, body)))


def test_a_piece_that_is_an_output_stays(tmp_path):
    graph = rows_model(tmp_path, f"{CENTRED} {ROOT} y = Div(d, r)", "float[] y, float[] d")
    assert commands(graph) == ["reduce_mean", "sub", "layer_norm"]


ATTENTION = "scaled_dot_product_attention"


def attention_model(folder, scores, mix="y = MatMul(p, v)", key_heads=2):
    text = f"""(float[b, 2, l, 8] q, float[b, {key_heads}, s, 8] k, float[b, 2, s, 4] v,
                bool[b, 1, l, s] keep, float[b, 1, l, s] bias) => (float[] y) {{
        {LITERALS} never = Div(minus_half, zero)
        kt = Transpose<perm=[0, 1, 3, 2]>(k) qk = MatMul(q, kt)
        {scores} p = Softmax<axis=3>(z) {mix} }}"""
    feeds = []
    for batch, queries, keys in ((2, 40, 37), (1, 1, 5)):
        keep = noise(batch, 1, queries, keys) > 0
        keep[0, 0, 0] = False  # a query that sees no key
        feeds.append(
            {
                "q": noise(batch, 2, queries, 8),
                "k": noise(batch, key_heads, keys, 8, seed=1),
                "v": noise(batch, 2, keys, 4),
                "keep": keep,
                "bias": np.where(keep, noise(*keep.shape, seed=2), np.float32("-inf")),
            }
        )
    weights = {"heat": np.float32(0.7), "learned": noise(2, 1, 1)}
    return check(write(folder, text, **weights), *feeds), feeds[0]


@pytest.mark.parametrize(
    "scores",
    [
        "z = Identity(qk)",
        "z = Div(qk, three)",
        "hq = Mul(q, half) hk = Mul(kt, half) z = MatMul(hq, hk)",
        "z = Mul(qk, heat)",
        "t = Div(qk, two) z = Add(bias, t)",
        "z = Where(keep, qk, lowest)",
        "t = Mul(qk, half) z = Where(keep, t, never)",
        "hide = Not(keep) t = Where(hide, lowest, qk) m = Where(keep, zero, large) z = Add(t, m)",
        "f = Cast<to=1>(keep) o = Sub(one, f) m = Mul(o, lowest) z = Add(qk, m)",
    ],
)
def test_attention_with_every_kind_of_mask(scores, tmp_path):
    found = commands(attention_model(tmp_path, scores)[0])
    assert ATTENTION in found
    assert "softmax" not in found


@pytest.mark.parametrize(
    ("scores", "key_heads"),
    [
        ("z = Where(keep, qk, large)", 2),
        ("t = Add(qk, bias) z = Mul(t, half)", 2),
        ("z = Identity(qk)", 1),
    ],
)
def test_attention_that_stays_decomposed(scores, key_heads, tmp_path):
    assert ATTENTION not in commands(attention_model(tmp_path, scores, key_heads=key_heads)[0])


def test_a_learned_temperature_keeps_its_gradient(tmp_path):
    graph, feed = attention_model(tmp_path, "z = Div(qk, heat)")
    (gradient,) = graph.backward("y", ["heat"])
    found = graph.compile(outputs=[gradient]).run(feed)[gradient.name].numpy()

    def total(heat):
        powers = np.exp(feed["q"].astype(float) @ feed["k"].swapaxes(2, 3) / heat)
        return np.sum(powers / powers.sum(-1, keepdims=True) @ feed["v"])

    assert found == pytest.approx((total(0.7001) - total(0.6999)) / 2e-4, rel=1e-3)


def test_attention_that_guards_against_empty_rows(tmp_path):
    mix = "bad = IsNaN(p) w = Where(bad, zero, p) y = MatMul(w, v)"
    assert commands(attention_model(tmp_path, "z = Add(qk, bias)", mix)[0]) == [ATTENTION]


def test_a_causal_table_cut_to_the_lengths(tmp_path):
    """As older exports of GPT-2 have it."""
    text = f"""(float[b, 2, l, 8] q, float[b, 2, l, 8] new, float[b, 2, p, 8] old) => (float[] y) {{
        {LITERALS} k = Concat<axis=2>(old, new) kt = Transpose<perm=[0, 1, 3, 2]>(k)
        keys = Shape<start=2, end=3>(k) queries = Shape<start=2, end=3>(q)
        first = Sub(keys, queries)
        starts = Concat<axis=0>(first, origin) ends = Concat<axis=0>(keys, keys)
        keep = Slice(table, starts, ends) qk = MatMul(q, kt) z = Where(keep, qk, lowest)
        w = Softmax(z) y = MatMul(w, k) }}"""
    feeds = [
        {"q": noise(1, 2, n, 8), "new": noise(1, 2, n, 8, seed=1), "old": noise(1, 2, past, 8)}
        for past, n in ((0, 5), (5, 1), (37, 3))
    ]
    graph = check(write(tmp_path, text, table=np.tri(40, dtype=bool), origin=[0]), *feeds)
    assert commands(graph) == ["concat", ATTENTION]
    assert graph["y"].shape == ("b", 2, "l", 8)


def fused(folder, inputs, body, *feeds):
    """A graph with one attention, once it has agreed with the peer."""
    text = f"({inputs}) => (float[] y) {{ {LITERALS} never = Div(minus_half, zero) {body} }}"
    graph = check(write(folder, text, 18), *feeds)
    assert commands(graph).count(ATTENTION) == 1
    return graph


OPERANDS = "float[1, l, 4] q, float[1, 4, s] kt, float[1, s, 3] v"


def operands(queries, keys):
    return {"q": noise(1, queries, 4), "kt": noise(1, 4, keys), "v": noise(1, keys, 3)}


def gradients(graph, feed, *names):
    symbols = graph.backward("y", names)
    return [d.numpy() for d in graph.compile(outputs=symbols).run(feed).values()]


@pytest.mark.parametrize("queries", [2, 5, 40])
@pytest.mark.parametrize("fill", ["never", "lowest"])
def test_a_masked_key_may_hold_anything(fill, queries, tmp_path):
    feed = operands(queries, 6) | {"keep": np.arange(6) < 3}
    feed["kt"][..., 3:] = np.nan, np.inf, -np.inf
    body = f"s = MatMul(q, kt) z = Where(keep, s, {fill}) p = Softmax(z) y = MatMul(p, v)"
    graph = fused(tmp_path, f"{OPERANDS}, bool[s] keep", body, feed)
    assert all(np.isfinite(d).all() for d in gradients(graph, feed, "q", "kt", "v"))


@pytest.mark.parametrize("queries", [2, 5, 40])
def test_a_guard_zeroes_the_weights_of_a_missing_query(queries, tmp_path):
    feed = operands(queries, 6)
    feed["q"][0, 1] = np.nan
    body = "s = MatMul(q, kt) p = Softmax(s) n = IsNaN(p) w = Where(n, zero, p) y = MatMul(w, v)"
    assert not fused(tmp_path, OPERANDS, body, feed).compile().run(feed)["y"].numpy()[0, 1].any()


@pytest.mark.parametrize("queries", [2, 40])
def test_scores_that_are_filled_in_pass_on_no_gradient(queries, tmp_path):
    feed = operands(queries, 6) | {"keep": np.arange(queries)[:, None] > 0}
    body = "s = MatMul(q, kt) z = Where(keep, s, lowest) p = Softmax(z) y = MatMul(p, v)"
    (dq,) = gradients(fused(tmp_path, f"{OPERANDS}, bool[l, 1] keep", body, feed), feed, "q")
    assert not dq[0, 0].any()
    assert dq[0, 1:].all()


def test_a_term_made_from_the_keys_keeps_its_gradient(tmp_path):
    """With `-k²/2`, the scores are squared distances, so moving all of q and k changes nothing."""
    body = """axis = Constant<value_ints=[1]>() n = ReduceSumSquare(kt, axis) t = Mul(n, minus_half)
              s = MatMul(q, kt) z = Add(s, t) p = Softmax(z) y = MatMul(p, v)"""
    feed = operands(20, 6)
    dq, dkt = gradients(fused(tmp_path, OPERANDS, body, feed), feed, "q", "kt")
    np.testing.assert_allclose(dkt.sum(2), -dq.sum(1), atol=1e-4)


def test_attention_broadcasts_named_sizes_that_turn_out_to_be_one(tmp_path):
    inputs = (
        "float[a, b, l, 4] q, float[c, d, 4, s] kt, float[e, f, t, 3] v, float[g, h, m, t] bias"
    )
    body = "s = MatMul(q, kt) z = Add(s, bias) p = Softmax(z) y = MatMul(p, v)"
    full = {"q": (2, 3, 5, 4), "kt": (2, 3, 4, 6), "v": (2, 3, 6, 3), "bias": (2, 3, 5, 6)}
    whole = {name: noise(*shape) for name, shape in full.items()}
    places = [(name, axis) for name in full for axis in (0, 1)] + [("q", 2), ("kt", 3), ("bias", 2)]
    feeds = [whole | {name: whole[name].take([0], axis)} for name, axis in places]
    fused(tmp_path, inputs, body, whole, *feeds)


@pytest.mark.parametrize(
    "weights",
    [
        "w = Identity(p)",
        "n = IsNaN(p) w = Where(n, zero, p)",
        """axis = Constant<value_ints=[-1]>() m = ReduceMax(bias, axis) n = Equal(m, never)
           w = Where(n, zero, p)""",
    ],
    ids=["plain", "isnan", "max"],
)
def test_attention_without_keys_gives_zeros(weights, tmp_path):
    body = f"s = MatMul(q, kt) z = Add(s, bias) p = Softmax(z) {weights} y = MatMul(w, v)"
    hidden = operands(2, 3) | {"bias": np.float32([[0, 1, -np.inf], [-np.inf] * 3])}
    plan = fused(tmp_path, f"{OPERANDS}, float[l, s] bias", body, hidden).compile()
    assert plan.run(operands(2, 0) | {"bias": noise(2, 0)})["y"].tolist() == [[[0] * 3] * 2]


def test_a_learned_bias_trains_without_being_named(tmp_path):
    body = "s = MatMul(q, kt) z = Add(s, bias) p = Softmax(z) y = MatMul(p, v)"
    graph = nnc.load(write(tmp_path, f"({OPERANDS}) => (float[] y) {{ {body} }}", bias=noise(2, 6)))
    assert ATTENTION in commands(graph)
    loss = graph.add(cmd.reduce_sum(keepdims=False), ["y"])
    graph.minimize(loss, cmd.sgd(rate=1)).compile(outputs=[loss]).run(operands(2, 6))
    assert (graph.parameters["bias"].numpy() != noise(2, 6)).all()


@pytest.mark.parametrize("split", [(2, 3), (1, 6)])
def test_attention_with_a_mask_for_each_window(split, tmp_path):
    """As in Swin, whose windows have joined the batch axis."""
    inputs = "float[6, 2, 5, 4] q, float[6, 2, 4, 5] kt, float[6, 2, 5, 4] v"
    body = """s = MatMul(q, kt) b = Add(s, bias) w = Reshape(b, split) m = Add(w, mask)
        z = Reshape(m, merged) p = Softmax(z) y = MatMul(p, v)"""
    weights = {
        "bias": noise(2, 5, 5),
        "mask": np.where(noise(split[1], 1, 5, 5) > 0, -100, 0).astype(np.float32),
        "split": np.array([*split, 2, 5, 5]),
        "merged": np.array([6, 2, 5, 5]),
    }
    feed = {"q": noise(6, 2, 5, 4), "kt": noise(6, 2, 4, 5), "v": -noise(6, 2, 5, 4)}
    path = write(tmp_path, f"({inputs}) => (float[] y) {{ {body} }}", **weights)
    assert "softmax" not in commands(check(path, feed))


def test_an_epsilon_that_is_computed_from_a_weight_stays_a_weight(tmp_path):
    """As in filter response normalisation."""
    body = f"{LITERALS} a = Abs(epsilon) d = Identity(x) {ROOT.replace('tiny', 'a')} y = Div(x, r)"
    path = write(tmp_path, f"(float[3, 6] x) => (float[] y) {{ {body} }}", epsilon=np.float32(0.1))
    (found,) = gradients(check(path, feed := {"x": noise(3, 6)}), feed, "epsilon")
    radicands = np.mean(feed["x"] ** 2, 1, keepdims=True) + 0.1
    assert found == pytest.approx(np.sum(-feed["x"] / radicands**1.5 / 2), rel=1e-5)


def test_an_exported_atan2_is_0_at_the_origin(tmp_path):
    text = """(float[n] y, float[n] x) => (float[n] angle) {
        quotient = Div(y, x)
        plain = Atan(quotient)
        above = Greater(y, zero)
        left = Less(x, zero)
        more = Add(plain, pi)
        less = Sub(plain, pi)
        turned = Where(above, more, less)
        angle = Where(left, turned, plain)
    }"""
    path = write(tmp_path, text, zero=np.float32(0), pi=np.float32(np.pi))
    graph = check(
        path, {"y": np.float32([1, -2, 0, 3, np.nan]), "x": np.float32([-1, -1, -1, 0, 0])}
    )
    assert graph(np.float32([0]), np.float32([0])).tolist() == [0]


def test_the_phase_of_a_negative_real_bin_is_pi(tmp_path):
    text = """(float[1, 4, 1] signal) => (float[1, 3] angle) {
        spectrum = DFT<onesided = 1>(signal)
        x = Gather<axis = 2>(spectrum, first)
        y = Gather<axis = 2>(spectrum, second)
        quotient = Div(y, x)
        plain = Atan(quotient)
        above = Greater(y, zero)
        left = Less(x, zero)
        more = Add(plain, pi)
        less = Sub(plain, pi)
        turned = Where(above, more, less)
        angle = Where(left, turned, plain)
    }"""
    path = write(tmp_path, text, zero=np.float32(0), pi=np.float32(np.pi), first=0, second=1)
    found = nnc.load(path)(np.float32([-3, 1, -2, 0]).reshape(1, 4, 1)).numpy()
    np.testing.assert_allclose(found, [np.angle([-4, -1 - 1j, -6])], 1e-6)
