"""What the samples cannot show of attention: its memory, and what hidden keys may hold."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends import cpu
from nnc.backends.base import find_backend
from nnc.core.layout import Layout

attention = cmd.scaled_dot_product_attention


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape) for shape in shapes]


@pytest.mark.native
@pytest.mark.one_isa
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("shortest", "features"), [(256, 64), (1024, 320)], ids=["fused", "wide"])
def test_memory_is_linear_in_the_length(backward, shortest, features, target):
    command, backend = attention(is_causal=True), find_backend(target.backend, target.device)

    def scratch_bytes(length):
        # So many heads fill a GPU's slab at both lengths. Until then, blocks grow to fill it.
        x = Layout.dense((64, 16, length, features), nnc.DType.FLOAT16)
        call = (command.backward if backward else command).resolve([x.spec] * (3 + backward))
        layouts = ([spec and x for spec in side] for side in (call.inputs, call.outputs))
        return backend.prepare(call, *layouts).scratch_bytes

    # Keeping all the scores would take 16 times as much.
    assert scratch_bytes(4 * shortest) <= 4 * scratch_bytes(shortest)


@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("hidden_by", ["mask", "order"])
def test_hidden_keys_may_hold_anything(queries, hidden_by, target):
    q, k, v = normal((1, queries, 4), (1, queries, 4), (1, queries, 4))
    command = attention(is_causal=hidden_by == "order")
    mask = [np.tri(queries, dtype=bool)] * (hidden_by == "mask")
    clean = target.compute(command, q, k, v, *mask)
    k[:, -1] = np.nan
    spoiled = target.compute(command, q, k, v, *mask)
    np.testing.assert_array_equal(spoiled[:, :-1], clean[:, :-1])
    assert np.isnan(spoiled[:, -1]).all()


@pytest.mark.parametrize("queries", [1, 20])
def test_a_peak_far_above_the_keys_around_it(queries, target):
    q, k = np.ones((1, queries, 1), np.float32), np.full((1, 300, 1), -1e30, np.float32)
    k[0, :130], k[0, 200] = -np.inf, 1e30
    v = np.arange(300, dtype=np.float32).reshape(k.shape)
    assert set(target.compute(attention(), q, k, v).flat) == {200}


@pytest.mark.one_isa
@pytest.mark.parametrize("hidden_by", ["nothing", "order", "bool", "float"])
def test_against_pytorch(hidden_by, target):
    torch = pytest.importorskip("torch")
    q, k, v, dy, noise = normal((2, 4, 9, 5), (2, 2, 7, 5), (2, 2, 7, 3), (2, 4, 9, 3), (4, 9, 7))
    mask, causal = {"bool": noise > 0.5, "float": noise}.get(hidden_by), hidden_by == "order"
    leaves = [torch.tensor(x, requires_grad=True) for x in (q, k, v)]
    y = torch.nn.functional.scaled_dot_product_attention(
        *leaves, None if mask is None else torch.tensor(mask), is_causal=causal, enable_gqa=True
    )
    expected = [y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(dy))]

    command = attention(is_causal=causal)
    dy, *inputs = (None if x is None else target.tensor(x) for x in (dy, q, k, v, mask))
    found = [*target.execute(command, inputs), *target.execute(command.backward, [dy, *inputs])]
    for ours, theirs in zip(found, expected, strict=False):
        np.testing.assert_allclose(ours.to("cpu").numpy(), theirs, rtol=0, atol=1e-13)


@pytest.mark.native
@pytest.mark.parametrize("queries", [1, 20])
def test_weights_are_never_subnormal(queries, target):
    q, k = np.ones((1, queries, 1), np.float32), -np.arange(120, dtype=np.float32)[None, :, None]
    weights = target.compute(attention(), q, k, np.eye(120, dtype=np.float32)[None])
    assert weights[..., :60].all()
    assert not weights[..., 61:].any()


def gradients(target, command, dy, *inputs):
    operands = [None if x is None else target.tensor(x) for x in (dy, *inputs)]
    return [d.to("cpu").numpy() for d in target.execute(command.backward, operands)[:3]]


# These reach the kernel for lone queries, the products and the panels, and several blocks of keys.
SIZES = pytest.mark.parametrize(("queries", "keys"), [(2, 1030), (5, 7), (20, 7), (70, 140)])


@SIZES
@pytest.mark.parametrize("hidden_by", ["mask", "order", "fill"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_hidden_keys_and_queries_leave_the_gradients_alone(value, hidden_by, queries, keys, target):
    dy, q, k, v = normal((1, queries, 3), (1, queries, 4), (1, keys, 4), (1, keys, 3))
    keep = np.outer(np.arange(queries) > 0, np.arange(keys) < keys - 1)
    command, *masks = {
        "mask": (attention(), keep),
        "fill": (attention(fill=-1e38), None, keep),
        "order": (attention(is_causal=True),),
    }[hidden_by]
    clean = gradients(target, command, dy, q, k, v, *masks)
    # In causal order, only the queries after the first see the second key.
    k[0, -1 if masks else 1], q[0, 0] = value, value if masks else q[0, 0]
    spoiled = gradients(target, command, dy, q, k, v, *masks)
    if not masks:
        clean, spoiled = ([each[0][:, 0]] for each in (clean, spoiled))
    for found, expected in zip(spoiled, clean, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-13)


@SIZES
def test_a_nan_softmax_does_not_reach_the_gradient_of_a_hidden_key(queries, keys, target):
    dy, q, k, v = normal((1, queries, 3), (1, queries, 4), (1, keys, 4), (1, keys, 3))
    k[0, 0] = np.nan
    _, dk, _ = gradients(target, attention(), dy, q, k, v, np.arange(keys) < 5)
    assert np.isnan(dk[0, :5]).all()
    assert not dk[0, 5:].any()


@SIZES
@pytest.mark.parametrize("guard", ["hidden", "nan", "none"])
@pytest.mark.parametrize("score", [np.nan, np.inf, -np.inf])
def test_each_guard_zeroes_its_own_kind_of_query(score, guard, queries, keys, target):
    dy, q, k, v = normal((1, queries, 3), (1, queries, 4), (1, keys, 4), (1, keys, 3))
    mask, command = np.zeros((queries, keys)), attention(guard=guard)
    others = target.compute(command, q, k, v, mask)[:, 1:]
    mask[0, -1 if score != -np.inf else slice(None)] = score
    is_zeroed = guard == "nan" or (guard == "hidden" and score == -np.inf)
    y = target.compute(command, q, k, v, mask)
    np.testing.assert_array_equal(y[0, 0], [0 if is_zeroed else np.nan] * 3)
    np.testing.assert_array_equal(y[:, 1:], others)
    for found in gradients(target, command, dy, q, k, v, mask):
        assert np.isfinite(found).all() == is_zeroed


@SIZES
def test_zeroed_nan_weights_do_not_hide_a_nan_value(queries, keys, target):
    q, k, v = normal((1, queries, 4), (1, keys, 4), (1, keys, 2))
    q[0, 0], v[0, 3, 1] = np.nan, np.nan
    np.testing.assert_array_equal(
        target.compute(attention(guard="nan"), q, k, v)[0, 0], [0, np.nan]
    )


def cache(rng, batch, heads, keys, features):
    """Keys or values as a session holds them, with the position outermost in memory."""
    return rng.standard_normal((keys, batch, heads, features), np.float32).transpose(1, 2, 0, 3)


@pytest.mark.parametrize("isa", cpu.available_isas())
@pytest.mark.parametrize("mask", [None, "bool", "float32"])
@pytest.mark.parametrize(
    ("batch", "key_heads", "group", "queries", "keys", "features"),
    [
        (1, 3, 3, 1, 1100, 64),
        (2, 2, 4, 3, 131, 19),
        (3, 1, 35, 1, 17, 8),
        (1, 1, 12, 3, 300, 40),
        (2, 3, 2, 7, 5, 33),
        (1, 2, 1, 1, 1, 1),
    ],
)
def test_grouped_queries_against_a_strided_cache(
    batch, key_heads, group, queries, keys, features, mask, isa, set_threads
):
    rng, heads = np.random.default_rng(0), key_heads * group
    q = rng.standard_normal((batch, queries, heads, features), np.float32).transpose(0, 2, 1, 3)
    inputs = [q, *(cache(rng, batch, key_heads, keys, size) for size in (features, features + 1))]
    if mask:
        scores = rng.standard_normal((heads, queries, keys), np.float32)
        inputs.append(scores > -0.5 if mask == "bool" else scores[:1])
    command = attention(is_causal=True, causal_align="bottom_right")

    def compute(backend, threads):
        set_threads(threads)
        return nnc.cmd_exec(command, inputs, backend=backend)[0].numpy()

    found = compute(f"cpu:{isa}", 1)
    np.testing.assert_allclose(found, compute("reference", 1), rtol=0, atol=3e-6)
    np.testing.assert_array_equal(compute(f"cpu:{isa}", 3), found)


@pytest.mark.parametrize("queries", [1, 3, 512])
def test_grouped_queries_take_one_kernel_that_reads_the_cache_in_place(queries):
    q = Layout.dense((1, 9, queries, 64), nnc.DType.FLOAT32, (0, 2, 1, 3))
    k = Layout.dense((1, 3, 1000, 64), nnc.DType.FLOAT32, (2, 0, 1, 3))
    call = attention(is_causal=True, causal_align="bottom_right").resolve([q.spec, k.spec, k.spec])
    inputs = [q, k, k, None, None][: len(call.inputs)]
    assert len(find_backend("cpu", "cpu").prepare(call, inputs, [q]).steps) == 1


def test_a_cache_whose_rows_conflict_gives_the_bits_of_a_dense_one():
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, 4, 70, 8), np.float32)
    k, v = (cache(rng, 1, 256, 300, 8)[:, :2] for _ in "kv")  # 8,192 bytes from key to key
    command = attention(is_causal=True, causal_align="bottom_right")
    found, expected = (nnc.cmd_exec(command, [q, *kv])[0] for kv in [(k, v), (k.copy(), v.copy())])
    np.testing.assert_array_equal(found.numpy(), expected.numpy())
