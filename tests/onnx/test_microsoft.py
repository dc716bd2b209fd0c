"""The operators of the domain com.microsoft agree with ONNX Runtime, which defines them."""

import numpy as np
import pytest

import nnc
from tests.onnx.models import assert_close, check_node, commands, noise, peer, write, write_node

ATTENTION = "scaled_dot_product_attention"


def int32(values):
    return np.array(values, np.int32)


def bits(*shape):
    """A mask whose first key is visible."""
    return int32((noise(*shape) > -0.3) | (np.arange(shape[-1]) == 0))


def fused(node):
    outputs, _, call = node.partition(" = ")
    return f"{outputs} = com.microsoft.{call}"


X, VECTOR = noise(2, 3, 8), noise(8)
IMAGE = {"x": noise(1, 2, 5, 4), "W": noise(3, 2, 3, 3), "B": noise(3)}
MATRICES = {"x": noise(3, 4), "W": noise(5, 4), "B": noise(5)}
NORM = {"x": X, "s": noise(2, 3, 8, seed=1), "G": VECTOR, "C": noise(8, seed=2)}
EMBEDDING = {
    "ids": int32([[1, 4, 2], [0, 3, 3]]),
    "W": noise(5, 8),
    "P": noise(6, 8),
    "G": VECTOR,
    "B": noise(8, seed=1),
}
TABLES = {"COS": np.cos(noise(12, 2)), "SIN": np.sin(noise(12, 2))}


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("y = Gelu(x)", {"x": X}),
        ("y = FastGelu(x)", {"x": X}),
        ("y = FastGelu(x, B)", {"x": X, "B": VECTOR}),
        ("y = BiasGelu(x, B)", {"x": X, "B": VECTOR}),
        ("y = QuickGelu(x)", {"x": X}),
        ("y = QuickGelu<alpha=1.0>(x)", {"x": X}),
        ("y = FusedMatMul<alpha=0.5, transB=1>(x, x)", {"x": X}),
        ("y = FusedMatMul<transA=1>(x, W)", {"x": X, "W": noise(3, 5)}),
        ("y = FusedMatMul<transA=1>(W, x)", {"x": X, "W": noise(3)}),
        ("y = FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, x)", {"x": noise(2, 3, 4, 5)}),
        ("y = TransposeMatMul<transA=1>(x, x)", {"x": X}),
        ('y = FusedGemm<transB=1, activation="Relu">(x, W, B)', MATRICES),
        ('y = FusedGemm<transB=1, activation="Softsign", alpha=2.0>(x, W, B)', MATRICES),
        ('y = FusedGemm<transB=1, activation="Elu", activation_alpha=0.5>(x, W, B)', MATRICES),
        (
            'y = FusedGemm<transB=1, activation="Selu", activation_alpha=1.5, '
            "activation_gamma=2.0>(x, W, B)",
            MATRICES,
        ),
        (
            'y = FusedGemm<transB=1, activation="ThresholdedRelu", activation_alpha=0.5>(x, W, B)',
            MATRICES,
        ),
        ('y = FusedConv<activation="Clip", activation_params=[0.0, 2.0]>(x, W, B)', IMAGE),
        ('y = FusedConv<activation="LeakyRelu", activation_params=[0.1]>(x, W, B)', IMAGE),
        ('y = FusedConv<activation="HardSigmoid", activation_params=[0.2, 0.4]>(x, W, B)', IMAGE),
        ('y = FusedConv<activation="Tanh">(x, W, B, z)', IMAGE | {"z": noise(1, 3, 3, 2)}),
        ("y, , , t = SkipLayerNormalization(x, s, G, B, C)", NORM | {"B": noise(8, seed=3)}),
        ("y = SkipLayerNormalization<epsilon=0.5>(x, s, G, , C)", NORM | {"s": noise(3, 8)}),
        ("y, m, i = SkipLayerNormalization(x, s, G, C)", NORM),
        ("y, , i, t = SkipSimplifiedLayerNormalization(x, s, G, C)", NORM),
        ("y, L = EmbedLayerNormalization(ids, , W, P, , G, B)", EMBEDDING),
        (
            "y, L, t = EmbedLayerNormalization(ids, kinds, W, P, S, G, B, mask, places)",
            EMBEDDING
            | {"kinds": bits(2, 3), "S": noise(2, 8), "mask": int32([[1, 1, 0], [1, 1, 1]])}
            | {"places": int32([[2, 3, 5]])},
        ),
        ("y = RotaryEmbedding(x, p, COS, SIN)", {"x": X, "p": [[3, 1, 7], [0, 2, 11]], **TABLES}),
        ("y = RotaryEmbedding<interleaved=1>(x, p, COS, SIN)", {"x": X, "p": [4], **TABLES}),
        (
            "y = RotaryEmbedding<num_heads=1, rotary_embedding_dim=4>(x, p, COS, SIN)",
            {"x": X, "p": [2], **TABLES},
        ),
        ("y = RotaryEmbedding(x, p, COS, SIN)", {"x": noise(2, 2, 3, 4), "p": [1], **TABLES}),
    ],
)
def test_layers(node, inputs, tmp_path):
    graph = check_node(tmp_path, fused(node), **inputs)
    trained = {name for name in inputs if name.isupper() and graph[name].trainable}
    assert trained == set(filter(str.isupper, inputs)) - set(TABLES)


@pytest.mark.parametrize(
    "node",
    [
        "y = SimplifiedLayerNormalization<epsilon=0.1>(x, G)",
        "y, i = SimplifiedLayerNormalization(x, G)",
        "y = LayerNormalization(x, G, G)",
    ],
)
def test_norms_that_the_opset_lacks(node, tmp_path):
    assert commands(check_node(tmp_path, node, 11, x=X, G=VECTOR))[0].endswith("norm")


def test_operators_without_a_kernel_for_the_cpu_follow_their_formulas(tmp_path):
    def run(node, **inputs):
        path, feed = write_node(tmp_path, fused(node), **inputs)
        return nnc.load(path).compile().run(feed)["y"].numpy()

    total, w = X + VECTOR, noise(8, 8)
    gate = run("y = Gelu(x)", x=total[..., 4:].copy())
    assert_close(run("y = BiasSplitGelu(x, B)", x=X, B=VECTOR), total[..., :4] * gate)
    assert_close(run("y = BiasAdd(x, B, x)", x=X, B=VECTOR), total + X)
    expected = run("y = FastGelu(x, B)", x=X @ w, B=VECTOR)
    assert_close(run("y = GemmFastGelu(x, W, B)", x=X, W=w, B=VECTOR), expected)


PROJECTION = {"x": X, "W": noise(8, 24) / 3, "B": noise(24)}


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize(
    ("mask", "sizes"),
    [
        (int32([5, 2]), "b"),
        (int32([5, 4]), "entries"),
        (int32([5, 4, 1, 0]), "entries"),
        (bits(2, 5), "b, total"),
        (bits(2, 3, 5), "b, s, total"),
    ],
)
def test_attention_with_each_mask(mask, sizes, unidirectional, tmp_path):
    node = f"y, now = Attention<num_heads=2, unidirectional={unidirectional}>(x, W, B, m, past)"
    named = {"x": "b, s, 8", "m": sizes, "past": "2, b, 2, p, 4"}
    inputs = PROJECTION | {"m": mask, "past": noise(2, 2, 2, 2, 4)}
    assert ATTENTION in commands(check_node(tmp_path, fused(node), named=named, **inputs))


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("y = Attention<num_heads=2, scale=0.2>(x, W, B)", {}),
        ("y, now = Attention<num_heads=4, unidirectional=1>(x, W, B)", {}),
        ("y = Attention<num_heads=2, qkv_hidden_sizes=[6, 6, 12]>(x, W, B)", {}),
        ("y = Attention<num_heads=2, mask_filter_value=-1.5>(x, W, B, m)", {"m": int32([0, 2])}),
        (
            "y = Attention<num_heads=2>(x, W, B, m, , a)",
            {"m": bits(2, 3), "a": noise(1, 2, 3, 3)},
        ),
        ("y = Attention<num_heads=2, unidirectional=1>(x, W, B, , , A)", {"A": noise(2, 1, 3, 3)}),
    ],
)
def test_attention(node, inputs, tmp_path):
    check_node(tmp_path, fused(node), **PROJECTION, **inputs)


def test_a_row_of_only_padding_still_attends_in_float16(tmp_path):
    halves = {name: x.astype(np.float16) for name, x in PROJECTION.items()}
    node = """y = Cast<to=1>(a)
        a = com.microsoft.Attention<num_heads=2, mask_filter_value=-3.4e38>(x, W, B, m)"""
    path, feed = write_node(tmp_path, node, **halves, m=int32([0, 2]))
    y = nnc.load(path).compile().run(feed)["y"].numpy()
    assert np.isfinite(y).all()
    assert y[0].all()


def test_attention_around_a_fused_product_is_recognised(tmp_path):
    node = """y = MatMul(p, x) p = Softmax<axis=-1>(s)
        s = com.microsoft.FusedMatMul<alpha=0.3, transB=1>(x, x)"""
    assert commands(check_node(tmp_path, node, x=X)) == [ATTENTION]


def test_attention_in_the_forms_that_onnx_runtime_runs_only_on_a_gpu(tmp_path):
    def run(call, runner, **inputs):
        path, feed = write_node(tmp_path, fused(f"y = {call}"), **inputs)
        return runner(path, feed)

    def ours(path, feed):
        return nnc.load(path).compile().run(feed)["y"].numpy()

    def theirs(path, feed):
        return peer(path).run(None, feed)[0]

    call, table = "Attention<num_heads=2>(x, W, B, m)", bits(2, 1, 6, 6)
    for mask, equal in ((table, table[:, 0, :3, :3]), (int32([3, 2, *[0, 3, 6] * 2]), [3, 2])):
        expected = run(call, theirs, **PROJECTION, m=int32(equal))
        assert_close(run(call, ours, **PROJECTION, m=mask), expected)

    q, k, v = np.split(X @ PROJECTION["W"] + PROJECTION["B"], 3, -1)
    angles = np.arange(3, dtype=np.float32)[:, None] * np.float32([1, 0.01])
    tables = {"p": [0], "COS": np.cos(angles), "SIN": np.sin(angles)}
    q, k = (run("RotaryEmbedding(x, p, COS, SIN)", theirs, x=x, **tables) for x in (q, k))
    expected = run("MultiHeadAttention<num_heads=2>(q, k, v)", theirs, q=q, k=k, v=v)
    assert_close(run("Attention<num_heads=2, do_rotary=1>(x, W, B)", ours, **PROJECTION), expected)

    packed = np.stack([each.reshape(2, 3, 2, 4) for each in (q, k, v)], 3)
    assert_close(run("MultiHeadAttention<num_heads=2>(x)", ours, x=packed), expected)
    pair = packed[:, :, :, 1:].copy()
    assert_close(run("MultiHeadAttention<num_heads=2>(q, x)", ours, q=q, x=pair), expected)


CROSS = {"q": X, "k": noise(2, 5, 8), "v": noise(2, 5, 6)}
PAST = {"pk": noise(2, 2, 4, 4), "pv": noise(2, 2, 4, 4, seed=1)}


@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("y = MultiHeadAttention<num_heads=2>(q, k, v, B)", CROSS | {"B": noise(22)}),
        ("y = MultiHeadAttention<num_heads=2>(q, k, v, , m)", CROSS | {"m": int32([5, 2])}),
        (
            "y = MultiHeadAttention<num_heads=2, scale=0.3>(q, k, v, , m, a)",
            CROSS | {"m": bits(2, 5), "a": noise(2, 2, 3, 5)},
        ),
        ("y = MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v)", CROSS),
        ("y = MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v)", CROSS | {"q": X[:, :1]}),
        ("y = MultiHeadAttention<num_heads=2>(q, pk, pv, B)", PAST | {"q": X, "B": noise(24)}),
        (
            "y, c, d = MultiHeadAttention<num_heads=2, unidirectional=1>(q, q, q, B, m, , pk, pv)",
            PAST | {"q": X, "B": noise(24), "m": bits(2, 3, 7)},
        ),
        ("y, nk, nv, s = MultiHeadAttention<num_heads=2>(q, q, q, , , , pk, pv)", PAST | {"q": X}),
    ],
)
def test_multi_head_attention(node, inputs, tmp_path):
    check_node(tmp_path, fused(node), **inputs)


def grouped(lengths, queries, past):
    """The inputs of GroupQueryAttention, for rows that have `lengths` tokens after the step."""
    batch, angles = len(lengths), noise(12, 8)
    is_kept = np.arange(past)[:, None] < int32(lengths)[:, None, None, None] - queries
    return {
        "q": noise(batch, queries, 64),
        **{name: noise(batch, queries, 32, seed=ord(name)) for name in "kv"},
        **{f"p{name}": noise(batch, 2, past, 16, seed=ord(name)) * is_kept for name in "kv"},
        "last": int32(lengths) - 1,
        "TOTAL": int32(max(lengths)),
        "COS": np.cos(angles),
        "SIN": np.sin(angles),
    }


@pytest.mark.parametrize(
    "step", [([4, 4], 4, 0), ([6, 3], 1, 5), ([7], 3, 4), ([5, 2], 1, 9)], ids=str
)
@pytest.mark.parametrize(
    "attributes",
    [
        "do_rotary=1",
        "do_rotary=1, rotary_interleaved=1, local_window_size=2, scale=0.4",
        "do_rotary=1, softcap=1.5",
        "do_rotary=1, smooth_softmax=1",
    ],
)
def test_group_query_attention(attributes, step, tmp_path):
    call = f"<num_heads=4, kv_num_heads=2, {attributes}>(q, k, v, pk, pv, last, TOTAL, COS, SIN)"
    check_node(tmp_path, fused(f"y, nk, nv = GroupQueryAttention{call}"), **grouped(*step))


@pytest.mark.parametrize(
    ("attributes", "arguments", "extra"),
    [
        ("do_rotary=1", "q, , , pk, pv, last, TOTAL, COS, SIN", {"q": noise(1, 3, 128)}),
        ("do_rotary=1", "q, k, v, pk, pv, last, TOTAL, COS, SIN, ids", {"ids": [[9, 2, 5]]}),
        ("causal=0", "q, k, v, pk, pv, last, TOTAL", {}),
        ("scale=0.0", "q, k, v, pk, pv, last, TOTAL, , , , a", {"a": noise(1, 4, 3, 7)}),
        ("scale=0.1", "q, k, v, pk, pv, last, TOTAL, , , , , SINKS", {"SINKS": noise(4)}),
    ],
)
def test_group_query_attention_with_optional_inputs(attributes, arguments, extra, tmp_path):
    call = f"GroupQueryAttention<num_heads=4, kv_num_heads=2, {attributes}>({arguments})"
    inputs = {k: x for k, x in (grouped([7], 3, 4) | extra).items() if k in arguments.split(", ")}
    check_node(tmp_path, fused(f"y, nk, nv = {call}"), **inputs)


@pytest.mark.parametrize("capacity", [3, 5])
def test_a_sliding_cache_evicts_the_same_tokens(capacity, tmp_path):
    options = "num_heads=4, kv_num_heads=2, local_window_size=3, sliding_window_cache=1"
    node = fused(f"y, nk, nv = GroupQueryAttention<{options}>(q, k, v, pk, pv, last, total)")
    named = {"q": "1, s, 64", "k": "1, s, 32", "v": "1, s, 32"}
    named |= dict.fromkeys(("pk", "pv"), "1, 2, c, 16")
    cache, length, plan = dict.fromkeys(("pk", "pv"), noise(1, 2, capacity, 16)), 0, None
    for step, count in enumerate((2, 1, 1, 1, 1, 6, 1, 2, 1)):
        length += count
        feed = {"q": noise(1, count, 64), "last": int32([length - 1]), "total": int32(length)}
        feed |= cache | {name: noise(1, count, 32, seed=ord(name) * step) for name in "kv"}
        if not plan:
            path, _ = write_node(tmp_path, node, named=named, **feed)
            plan, session = nnc.load(path).compile(), peer(path)
        found = {name: each.numpy() for name, each in plan.run(feed).items()}
        expected, keys, _ = session.run(None, feed)
        assert_close(found["y"], expected)
        assert_close(found["nk"][:, :, : min(length, 3)], keys[:, :, : min(length, 3)])
        cache = {"pk": found["nk"], "pv": found["nv"]}


def write_decoder(folder, layers=2):
    """A Llama in the form that ONNX Runtime's model builder gives it."""
    angles = np.arange(32, dtype=np.float32)[:, None] * 0.3 ** np.arange(8, dtype=np.float32)
    stored = {"words": noise(50, 64), "head": noise(64, 50), "norm": 1 + noise(64) / 4}
    stored |= {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
    stored |= {"axes": np.array([1]), "one": np.array([1]), "second": np.array(1)}
    nodes = """
        count = ReduceSum(attention_mask, axes) less = Sub(count, one) last = Cast<to=6>(less)
        sizes = Shape(attention_mask) length = Gather(sizes, second) total = Cast<to=6>(length)
        x0 = Gather(words, input_ids) h0 = SimplifiedLayerNormalization(x0, norm)"""
    shapes = {"qkv": (64, 128), "out": (64, 64), "gate": (64, 32), "up": (64, 32), "down": (32, 64)}
    for i in range(layers):
        stored |= {f"{k}{i}": noise(*s, seed=len(k) + 9 * i) / 6 for k, s in shapes.items()}
        stored |= {f"norm{k}{i}": 1 + noise(64, seed=ord(k) + i) / 4 for k in "ab"}
        nodes += f"""
            packed{i} = MatMul(h{i}, qkv{i})
            a{i}, present_k{i}, present_v{i} = com.microsoft.GroupQueryAttention
                <num_heads=4, kv_num_heads=2, do_rotary=1>
                (packed{i}, , , past_k{i}, past_v{i}, last, total, cos_cache, sin_cache)
            o{i} = MatMul(a{i}, out{i})
            n{i}, , , r{i} = com.microsoft.SkipSimplifiedLayerNormalization(x{i}, o{i}, norma{i})
            g{i} = MatMul(n{i}, gate{i}) s{i} = Sigmoid(g{i}) w{i} = Mul(g{i}, s{i})
            u{i} = MatMul(n{i}, up{i}) m{i} = Mul(w{i}, u{i}) d{i} = MatMul(m{i}, down{i})
            h{i + 1}, , , x{i + 1} =
                com.microsoft.SkipSimplifiedLayerNormalization(r{i}, d{i}, normb{i})"""
    caches = [f"{kind}{i}" for i in range(layers) for kind in "kv"]
    pasts = ", ".join(f"float[batch, 2, past, 16] past_{name}" for name in caches)
    presents = ", ".join(f"float[] present_{name}" for name in caches)
    text = f"""(int64[batch, new] input_ids, int64[batch, all] attention_mask, {pasts})
        => (float[] logits, {presents}) {{ {nodes} logits = MatMul(h{layers}, head) }}"""
    return write(folder, text, 14, **stored), caches


@pytest.mark.native
@pytest.mark.one_isa
def test_a_decoder_continues_prompts_of_two_lengths_in_place(tmp_path, target):
    path, caches = write_decoder(tmp_path)
    graph, theirs = nnc.load(path), peer(path)
    graph.carry({f"past_{name}": f"present_{name}" for name in caches})
    graph.save(tmp_path / "model.yaml")
    plan = target.compile(nnc.load(tmp_path / "model.yaml"))
    assert [slot.growing_axis for slot in plan.executor.states] == [2] * len(caches)
    session, cache = plan.session(), [np.zeros((2, 2, 0, 16), np.float32)] * len(caches)
    ids, mask = np.array([[7, 3, 41, 9], [5, 20, 0, 0]]), np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    newest = [0, 1], [3, 1]
    for _ in range(6):
        feed = {"input_ids": ids, "attention_mask": mask}
        pasts = {f"past_{name}": each for name, each in zip(caches, cache, strict=True)}
        expected, *cache = theirs.run(None, feed | pasts)
        found = session.run({name: target.tensor(x) for name, x in feed.items()})["logits"]
        assert_close(found.to("cpu").numpy()[newest], expected[newest])
        ids, newest = expected[newest].argmax(-1)[:, None], ([0, 1], [0, 0])
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)


def test_a_refused_step_leaves_the_cache_as_it_was(tmp_path):
    path, caches = write_decoder(tmp_path)
    graph = nnc.load(path)
    graph.carry({f"past_{name}": f"present_{name}" for name in caches})
    session = graph.compile().session()
    session.run({"input_ids": [[7, 3]], "attention_mask": [[1, 1]]})
    twin, step = session.copy(), {"input_ids": [[4]], "attention_mask": [[1, 1, 1]]}
    for ids, mask in (([[50]], [[1, 0, 0]]), ([[4]], [[1, 1, 5]])):
        with pytest.raises(nnc.BoundsError):
            session.run({"input_ids": ids, "attention_mask": mask})
    found, expected = (each.run(step)["logits"].numpy() for each in (session, twin))
    np.testing.assert_array_equal(found, expected)


def test_a_decoder_trains_all_but_its_tables(tmp_path):
    path, caches = write_decoder(tmp_path, layers=1)
    graph = nnc.load(path)
    frozen = {name for name in graph.parameters if not graph[name].trainable}
    assert frozen == {"cos_cache", "sin_cache"}
    ids = np.array([[7, 3, 41, 9]])
    labels = graph.constant("labels", ids[0, 1:])
    loss = graph.add(nnc.cmd.softmax_crossentropy(), [graph["logits"][0, :-1], labels])
    step = graph.minimize(loss, nnc.cmd.adam(rate=1e-2), wrt=["qkv0"]).compile(outputs=[loss])
    feed = {f"past_{name}": np.zeros((1, 2, 0, 16), np.float32) for name in caches}
    feed |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    first, *_, last = (step.run(feed)[loss.name].numpy().mean() for _ in range(10))
    assert last < first / 2


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("y = Attention<num_heads=2, past_present_share_buffer=1>(x, W)", "share_buffer=1 is not"),
        ("y = Attention<num_heads=2, qkv_hidden_sizes=[8, 8]>(x, W)", "cannot split"),
        ("y = Attention<num_heads=0>(x, W)", "rank 3 and num_heads"),
        ("y = Attention<num_heads=2>(x, W, , B)", "does not fit a batch of 2"),
        ("y = MultiHeadAttention<num_heads=2>(x, x)", "either apart or packed"),
        ('y = FusedGemm<transB=1, activation="Erf">(W, W)', "activation 'Erf'"),
        ("y = BeamSearch(x)", "operator com.microsoft.BeamSearch is not supported"),
    ],
)
def test_refusals(node, reason, tmp_path):
    with pytest.raises(nnc.FileError, match=reason):
        nnc.load(write_node(tmp_path, fused(node), **PROJECTION)[0])
