"""What ONNX's node tests leave out: older opsets, named sizes, other dtypes, and bad nodes."""

from pathlib import Path

import numpy as np
import pytest

import nnc
from nnc.formats.onnx.translator import OPERATORS
from tests.onnx.models import check, commands, noise, write


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


# The opset, the output's type, and the nodes, for `x` of shape [n, 4, h, w].
ON_IMAGES = [
    (6, "float", "y = Clip<min=-0.5>(x)"),
    (10, "float", "y = Clip<min=-0.5, max=0.25>(x)"),
    (13, "float", "low = ReduceMean<keepdims=0>(x) y = Clip(x, low, half)"),
    (10, "float", "y = Pad<pads=[0, 0, 1, -1, 0, 0, 2, 3], value=1.5>(x)"),
    (11, "float", "s = Shape(x) p = Concat<axis=0>(s, s) y = Pad(x, p, half)"),
    (11, "float", "y = LogSoftmax<axis=2>(x)"),
    (9, "float", "y, i = TopK<k=2, axis=1>(x)"),
    (11, "int64", "s = Shape(x) k = Slice(s, two, three) v, y = TopK<axis=2, largest=0>(x, k)"),
    (11, "float", "y = ReduceLogSumExp<axes=[0, -1], keepdims=0>(x)"),
    (11, "float", "y = ReduceSum<axes=[2]>(x)"),
    (13, "int32", "a = Mul(x, ten) b = Cast<to=6>(a) y = ReduceMean<axes=[2, 3]>(b)"),
    (13, "int32", "a = Mul(x, ten) b = Cast<to=6>(a) y = ReduceL2<axes=[1]>(b)"),
    (14, "int32", "a = Mul(x, ten) b = Cast<to=6>(a) y = Relu(b)"),
    (
        13,
        "int64",
        "a = Mul(x, ten) b = Cast<to=7>(a) c = Transpose<perm=[0, 1, 3, 2]>(b) y = MatMul(b, c)",
    ),
    (13, "int64", "a = Round(x) y = ArgMax<axis=2, select_last_index=1>(a)"),
    (12, "int64", "v, y = MaxPool<kernel_shape=[2, 3], dilations=[2, 1], pads=[1, 1, 0, 2]>(x)"),
    (12, "int64", "v, y = MaxPool<kernel_shape=[2, 2], storage_order=1>(x)"),
    (11, "float", "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(x)"),
    (
        19,
        "float",
        "y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1>(x)",
    ),
    (11, "float", 'a = DepthToSpace<blocksize=2, mode="CRD">(x) y = SpaceToDepth<blocksize=2>(a)'),
    (13, "float", "s = Shape(x) y = Tile(x, s)"),
    (14, "float", "s = Shape(x) k = Gather(s, zero) y = Trilu(x, k)"),
    (12, "float", "y = Celu<alpha=-2.0>(x)"),
    (16, "float", "y = LeakyRelu<alpha=-2.0>(x)"),
    (13, "float", "y = LRN<size=3, alpha=0.5>(x)"),
    (12, "float", 'y = Einsum<equation="nchw, nchv, ndhv -> wdn">(x, x, x)'),
    (12, "float", 'a = ReduceMax<axes=[0]>(x) y = Einsum<equation="...hw,...aw">(a, x)'),
    (
        12,
        "float",
        'a = Einsum<equation="nchw,ncHw->nhcH">(x, x) y = Einsum<equation="nhch->hc">(a)',
    ),
    (13, "float", 's = Shape(x) m = Mul(s, doubling) y = Resize<mode="cubic">(x, , , m)'),
    (
        13,
        "float",
        "i = ArgMax<axis=1, keepdims=0>(x) y = SoftmaxCrossEntropyLoss<ignore_index=2>(x, i)",
    ),
    (23, "float", "y = Attention<is_causal=1>(x, x, x)"),
    (23, "float", "y = Attention<softcap=2.0, scale=0.3>(x, x, x)"),
]
CONSTANTS = {
    "half": np.float32(0.5),
    "ten": np.float32(10),
    "zero": np.int64(0),
    "two": ints(2),
    "three": ints(3),
    "doubling": ints(1, 1, 2, 3),
}


def write_on_images(folder, opset, dtype, nodes, **constants):
    used = {name: value for name, value in (CONSTANTS | constants).items() if name in nodes}
    return write(folder, f"(float[n, 4, h, w] x) => ({dtype}[] y) {{ {nodes} }}", opset, **used)


@pytest.mark.parametrize(("opset", "dtype", "nodes"), ON_IMAGES)
def test_on_images_of_named_sizes(opset, dtype, nodes, tmp_path):
    path = write_on_images(tmp_path, opset, dtype, nodes)
    check(path, {"x": noise(1, 4, 6, 5)}, {"x": noise(2, 4, 3, 8)})


RULES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
FILTERS = [
    *(
        f'nearest_mode="{mode}"'
        for mode in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    ),
    'mode="linear"',
    'mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1',
]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("taps", FILTERS)
def test_resize(rule, taps, tmp_path):
    nodes = f'y = Resize<coordinate_transformation_mode="{rule}", {taps}>(x, , scales)'
    path = write_on_images(tmp_path, 19, "float", nodes, scales=floats(1, 1, 0.25, 2))
    check(path, {"x": noise(1, 4, 9, 5)}, {"x": noise(2, 4, 4, 1)})


@pytest.mark.parametrize(
    ("options", "roi", "scales"),
    [
        ("", floats(), floats(1, 1, 0.7, 1)),
        ("", floats(), floats(2, 0.5, 2, 2)),
        ('<mode="linear">', floats(), floats(1, 1.5, 2, 1)),
        (
            '<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">',
            floats(),
            floats(1, 1, 0.5, 2),
        ),
        (
            '<coordinate_transformation_mode="tf_crop_and_resize", mode="linear", '
            "extrapolation_value=9.0>",
            floats(0, 0, 1.25, -0.25, 1, 1, 0.25, 0.5),
            floats(1, 1, 2, 2),
        ),
    ],
)
def test_resize_at_opset_11(options, roi, scales, tmp_path):
    nodes = f"y = Resize{options}(x, roi, scales)"
    check(
        write_on_images(tmp_path, 11, "float", nodes, roi=roi, scales=scales),
        {"x": noise(2, 4, 10, 3)},
    )


def test_group_normalization_had_a_scale_for_each_group(tmp_path):
    nodes = "y = GroupNormalization<num_groups=2>(x, gain, gain)"
    older = nnc.load(write_on_images(tmp_path, 18, "float", nodes, gain=floats(2, 3)))
    newer = check(
        write_on_images(tmp_path, 21, "float", nodes, gain=floats(2, 2, 3, 3)),
        feed := {"x": noise(2, 4, 3, 3)},
    )
    assert older.compile().run(feed)["y"].tolist() == newer.compile().run(feed)["y"].tolist()


def test_settings_stored_as_initializers_are_not_trained(tmp_path):
    graph = nnc.load(write_on_images(tmp_path, 13, "float", "y = Clip(x, half, ten)"))
    assert (commands(graph), list(graph.parameters)) == (["clamp"], [])


def test_attention_gives_a_learned_bias_its_gradient(tmp_path):
    nodes, feed = "y = Attention<scale=0.5>(x, x, x, bias)", {"x": noise(1, 4, 3, 2)}
    graph = check(write_on_images(tmp_path, 23, "float", nodes, bias=noise(3, 3)), feed)
    (gradient,) = graph.backward(graph["y"], [graph["bias"]])
    assert graph.compile(outputs=[gradient]).run(feed)[gradient.name].numpy().all()


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[2] / "docs" / "onnx-operators.md").read_text(encoding="utf-8")
    rows = manual.partition("| Family | Operators |")[2].split("\n\n")[0].splitlines()[2:]
    assert {name for row in rows for name in row.split("|")[2].strip().split(", ")} == set(
        OPERATORS
    )


def test_nonzero_of_a_constant(tmp_path):
    path = write_on_images(tmp_path, 13, "int64", "y = NonZero(flags)", flags=ints([0, 3], [1, 0]))
    check(path, {"x": noise(1, 4, 1, 1)})


def test_random_normal_like(tmp_path):
    nodes = "y = RandomNormalLike<mean=3.0, scale=0.5, seed=1.5, dtype=11>(x)"
    plan = nnc.load(write_on_images(tmp_path, 13, "double", nodes)).compile()
    y = plan.run({"x": noise(1, 4, 50, 50)})["y"].numpy()
    assert (y.shape, y.dtype) == ((1, 4, 50, 50), np.float64)
    assert (y.mean(), y.std()) == pytest.approx((3, 0.5), abs=0.03)


@pytest.mark.parametrize(
    ("opset", "nodes", "message"),
    [
        (9, "y = Resize(x, doubling)", "not supported at opset 9"),
        (13, "y = Resize(x)", "exactly one of scales and sizes"),
        (13, "y = Resize(x, , , two)", "must describe 4 axes"),
        (13, 'y = Resize<mode="area">(x, , , doubling)', "mode='area' is not supported"),
        (13, "y = Pad(x, two)", "pads must have 8 entries"),
        (13, "y = Tile(x, two)", "a count for each of 4 axes"),
        (13, "y = DepthToSpace<blocksize=0>(x)", "blocks of 0 by 0"),
        (13, "y = DepthToSpace<blocksize=3>(x)", "cannot take blocks"),
        (13, 'y = Einsum<equation="ab->c">(x)', "does not fit"),
        (13, 'y = Einsum<equation="abcd->aa">(x)', "each once"),
        (13, 'y = Einsum<equation="a,b">(x)', "no equation for 1 inputs"),
        (13, 'y = Einsum<equation="abcc">(x)', "equally long"),
        (13, "y = NegativeLogLikelihoodLoss(x, two)", "the labels must have shape"),
        (23, "y = Attention(x, x, x, , x)", "go together"),
        (23, "y = RotaryEmbedding<rotary_embedding_dim=3>(x, x, x)", "must be even"),
    ],
)
def test_diagnostics(opset, nodes, message, tmp_path):
    with pytest.raises(nnc.Error, match=message):
        nnc.load(write_on_images(tmp_path, opset, "float", nodes))


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_tf_idf_on_rows_of_any_length(mode, tmp_path):
    text = f"""(int32[n, m] x) => (float[n, 5] y) {{
        y = TfIdfVectorizer<mode="{mode}", min_gram_length=1, max_gram_length=3, max_skip_count=2,
            pool_int64s=[0, 2, 1, 1, 0, 2, 1, 0, 2], ngram_counts=[0, 2, 6],
            ngram_indexes=[3, 0, 4, 1, 2], weights=[0.5, 2.0, 3.0, 4.0, 5.0]>(x)
    }}"""
    rng = np.random.default_rng(0)
    check(write(tmp_path, text), *({"x": rng.integers(0, 3, (2, m), "i4")} for m in (30, 4, 1)))
