"""What ONNX's node tests leave out of the operators that are composed from other commands."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import nnc
from tests.onnx.models import assert_close, check, noise, write

CONSTANTS = {
    "ten": np.float32(10),
    "one": np.int64(1),
    "block": np.int64([2, 2]),
    "crop": np.int64([4, 7]),
    "sixteen": np.uint32(16),
}
# The opset and the nodes, for `x` of shape [n, 4, h, w].
ON_IMAGES = [
    (11, "y = Hardmax<axis=2>(x)"),
    (13, "a = Round(x) y = Hardmax<axis=1>(a)"),
    (18, "y = LpPool<kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, pads=[1, 0, 0, 1]>(x)"),
    (18, "y = LpPool<kernel_shape=[2, 2], dilations=[2, 1], p=3>(x)"),
    (11, 'y = LpPool<kernel_shape=[3, 3], auto_pad="SAME_UPPER", p=1>(x)'),
    (13, "y = GlobalLpPool<p=4>(x)"),
    (13, "a = Relu(x) y = LpNormalization<axis=1>(a)"),
    (13, "y = MeanVarianceNormalization(x)"),
    (13, "a = ThresholdedRelu<alpha=0.2>(x) y = Shrink<bias=0.25>(a)"),
    (13, "a = Mul(x, ten) b = Cast<to=5>(a) c = Shrink<bias=2., lambd=3.5>(b) y = Cast<to=1>(c)"),
    (18, "y = CenterCropPad<axes=[-1, 2]>(x, crop)"),
    (13, "a = Flatten(x) y = EyeLike<k=-1>(a)"),
    (13, "a = Transpose<perm=[0, 1, 3, 2]>(x) b = MatMul(x, a) y = Det(b)"),
    (
        13,
        "s = Shape(x) a, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x) "
        "y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(a, i, s)",
    ),
    (
        18,
        "s = Shape<start=2>(x) i = Add(s, one) f = Constant<value_ints=[0, 0, -1]>() "
        "a = Reshape(x, f) y = Col2Im<dilations=[2, 1], pads=[0, 0, 1, 0]>(a, i, block)",
    ),
    (
        18,
        'a = Cast<to=12>(ten) b = BitShift<direction="LEFT">(a, sixteen) '
        "c = BitwiseNot(b) d = BitwiseXor(c, a) y = Cast<to=1>(d)",
    ),
]


@pytest.mark.parametrize(("opset", "nodes"), ON_IMAGES)
def test_with_named_sizes(opset, nodes, tmp_path):
    path = write(
        tmp_path, f"(float[n, 4, h, w] x) => (float[] y) {{ {nodes} }}", opset, **CONSTANTS
    )
    check(path, {"x": noise(2, 4, 4, 9)}, {"x": noise(3, 4, 5, 8)})


@pytest.mark.parametrize(
    "node", ["LpPool<kernel_shape=[2]>", "GlobalLpPool<p=3>", "LpNormalization"]
)
def test_norms_of_zeros_have_a_finite_gradient(node, tmp_path):
    graph = nnc.load(write(tmp_path, f"(float[1, 2, 3] x) => (float[] y) {{ y = {node}(x) }}"))
    gradient = nnc.grad(lambda x: graph(x).sum())(nnc.tensor([[[0.0, 0, 0], [0, 3, 4]]])).numpy()
    assert np.isfinite(gradient).all()
    assert gradient[0, 1, 1] > 0


@pytest.mark.parametrize("dtype", ["int16", "uint16", "uint32", "uint64"])
def test_integers_stored_as_lists(dtype, tmp_path):
    values = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    stored = f"{dtype}[2] c = {{{values[0]}, {values[1]}}}"
    path = write(tmp_path, f"({dtype}[2] x) => ({dtype}[2] y) <{stored}> {{ y = Sub(c, x) }}")
    assert_close(nnc.load(path)(np.zeros(2, dtype)).numpy(), values)


def test_large_unsigned_integers_are_exact(tmp_path):
    text = """(uint64[3] x, int32[1] e) => (uint64[] mean, uint64[] power) {
        mean = ReduceMean(x)
        power = Pow(x, e)
    }"""
    values = [2**64 - 1, 2**64 - 2, 2**63 + 6]
    feed = {"x": np.uint64(values), "e": np.int32([1])}
    found = nnc.load(write(tmp_path, text)).compile().run(feed)
    assert [y.tolist() for y in found.values()] == [[sum(values) // 3], values]


@pytest.mark.parametrize("start", [-1, 3])
def test_a_write_outside_the_cache_is_an_error(start, tmp_path):
    text = "(float[1, 4, 2] c, float[1, 2, 2] u, int64[1] i) => (y) { y = TensorScatter(c, u, i) }"
    graph = nnc.load(write(tmp_path, text, 24))
    with pytest.raises(nnc.BoundsError):
        graph(noise(1, 4, 2), noise(1, 2, 2), np.int64([start]))


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        (
            {"q": "b, t, 12", "k": "b, t, 6", "v": "b, t, 4", "g": "b, t, 6", "r": "b, t, 1"},
            'd = Neg(g) y, s = LinearAttention<q_num_heads=4, kv_num_heads=2>(q, k, v, "", d, r)',
        ),
        (
            {"x": "b, 3, t", "w": "3, 1, 3"},
            'y, s = CausalConvWithState<dilation=2, activation="silu">(x, w)',
        ),
        (
            {"x": "t, 4", "w": "3, 4, 2", "c": "3, 2", "r": "t, 3"},
            "k = Constant<value_ints=[2]>() s, i = TopK(r, k) y = GroupedMatMul(x, w, i, c)",
        ),
    ],
)
def test_layers_that_onnx_runtime_lacks_with_named_sizes(inputs, nodes, tmp_path):
    declared = ", ".join(f"float[{shape}] {name}" for name, shape in inputs.items())
    path = write(tmp_path, f"({declared}) => (float[] y, float[] s) {{ {nodes} }}", 29)
    plan, reference = nnc.load(path).compile(), ReferenceEvaluator(onnx.load(path))
    for sizes in ({"b": 2, "t": 5}, {"b": 1, "t": 1}):
        feed = {
            name: noise(*(int(sizes.get(s, s)) for s in shape.split(", ")), seed=seed) / 2
            for seed, (name, shape) in enumerate(inputs.items())
        }
        for found, expected in zip(plan.run(feed).values(), reference.run(None, feed), strict=True):
            assert_close(found.numpy(), expected)


def drawn(folder, node, x):
    """The results of two runs."""
    plan = nnc.load(write(folder, f"(float[n, m] x) => (y) {{ y = {node} }}")).compile()
    return [plan.run({"x": np.float32(x)})["y"].numpy() for _ in range(2)]


@pytest.mark.parametrize(
    ("node", "dtype", "mean", "std"),
    [
        ("RandomNormal<shape=[200, 100], mean=3., scale=2.%s>()", "float32", 3, 2),
        ("RandomNormalLike<dtype=11%s>(x)", "float64", 0, 1),
        ("RandomUniform<shape=[200, 100], dtype=10%s>()", "float16", 0.5, 12**-0.5),
        ("RandomUniformLike<low=-4., high=2.%s>(x)", "float32", -1, 3**0.5),
        ("Bernoulli<dtype=4%s>(x)", "uint16", 0.2, 0.4),
        ("Multinomial<sample_size=100%s>(x)", "int32", 49.5, 28.87),
    ],
)
def test_random_numbers_have_their_distribution_and_follow_a_seed(node, dtype, mean, std, tmp_path):
    nnc.seed(0)
    for seed in ("", ", seed=1.5"):
        first, second = drawn(tmp_path, node % seed, np.full((200, 100), 0.2))
        assert (first.shape, first.dtype) == ((200, 100), dtype)
        assert np.array_equal(first, second) == bool(seed)
        moments = first.mean(dtype=float), first.std(dtype=float)
        assert moments == pytest.approx((mean, std), abs=4 * std / first.size**0.5)


def test_outcomes_come_as_often_as_they_should(tmp_path):
    logits = [[1000, -np.inf, 1000 + np.log(3), -np.inf]]
    classes, _ = drawn(tmp_path, "Multinomial<sample_size=8000, seed=0.>(x)", logits)
    assert set(classes.flat) == {0, 2}
    assert (classes == 2).mean() == pytest.approx(0.75, abs=0.02)
    assert (drawn(tmp_path, "Bernoulli(x)", [[0, 1]] * 500)[0] == [0, 1]).all()


def test_an_unsigned_size_below_zero_wraps_around(tmp_path):
    text = """(float[n] x) => (bool[1] y) <uint32[1] four = {4}> {
        s = Shape(x) u = Cast<to=12>(s) d = Sub(u, four) y = Less(d, four)
    }"""
    check(write(tmp_path, text), {"x": noise(3)}, {"x": noise(5)})


@pytest.mark.parametrize(("codes", "radix"), [("bits=5", 32), ("radix=3, group_size=39", 3)])
def test_unpack_undoes_pack_on_a_named_axis(codes, radix, tmp_path):
    text = f"""(uint8[n, 2] x) => (uint8[] y) <int64 zero = {{0}}> {{
        s = Shape(x) n = Gather(s, zero)
        words = Pack<{codes}, axis=0, output_type=12>(x)
        y = Unpack<{codes}, axis=0>(words, n)
    }}"""
    plan = nnc.load(write(tmp_path, text, 29)).compile()
    for count in (0, 7, 100):
        x = np.random.default_rng(count).integers(0, radix, (count, 2), np.uint8)
        assert_close(plan.run({"x": x})["y"].numpy(), x)


def test_linear_attention_has_a_gradient_also_after_conversion(tmp_path):
    text = """(float[1, t, 2] q, float[1, t, 2] k, float[1, t, 3] v) => (float[] y) {
        y, s = LinearAttention<q_num_heads=1, kv_num_heads=1, update_rule="linear", scale=1.>
            (q, k, v)
    }"""
    nnc.load(write(tmp_path, text, 29)).save(tmp_path / "model.yaml")
    graph, (q, k) = nnc.load(tmp_path / "model.yaml"), noise(2, 1, 4, 2)
    found = nnc.grad(lambda v: graph(q, k, v).sum())(nnc.tensor(noise(1, 4, 3)))
    assert_close(found.numpy(), np.tril(q @ k.mT).sum(1)[..., None].repeat(3, -1))
