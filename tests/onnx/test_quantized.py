"""Quantised models, as ONNX Runtime's own tools write them, give ONNX Runtime's results."""

import logging

import ml_dtypes
import numpy as np
import onnx
import onnx.reference
import onnxruntime
import pytest
from onnxruntime import quantization

import nnc
from nnc import cmd
from tests.onnx.models import check, commands, noise, peer, write

f32 = np.float32


def codes(*shape, dtype="uint8", seed=0):
    """Signed ones stay within ±63, since ONNX Runtime's sums saturate on some processors."""
    low, high = {"uint8": (0, 256), "int8": (-63, 64)}[dtype]
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return np.asarray(0.01 + abs(noise(*shape, seed=1)) / 50, f32)


def write_both(folder, text, opset=21, **initializers):
    path = write(folder, text, opset, **initializers)
    model = onnx.load(path)
    if all(each.domain != "com.microsoft" for each in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)
    return path


def check_roughly(path, feed, error):
    """For results that a tie may round either way. Few differ, and none by more than `error`."""
    graph = nnc.load(path)
    graph.save(path.with_suffix(".yaml"))
    plans = [graph.compile(), nnc.load(path.with_suffix(".yaml")).compile(backend="reference")]
    for plan in plans:
        for result, expected in zip(
            plan.run(feed).values(), peer(path).run(None, feed), strict=True
        ):
            found = result.numpy()
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            differences = abs(found.astype(float) - expected)
            assert len(np.unique(expected)) > 4
            assert differences.max() <= error
            assert np.mean(differences > error / 4) <= 0.1
    return graph


IN = "(uint8[2,4,5,6] x, uint8[2,4,5,6] v, bool[6] c) => (uint8[] y)"
ON_CODES = [
    "QLinearAdd(x, s, z, v, t, z, wide, z)",
    "QLinearMul(x, s, z, v, t, z, wide, z)",
    "QLinearSigmoid(x, s, z, fine, zero)",
    "QLinearLeakyRelu<alpha=0.2>(x, s, z, t, z)",
    "QLinearConcat<axis=1>(s, z, x, s, z, v, t, zero)",
    "QLinearAveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x, s, z, t, z)",
    "QLinearAveragePool<kernel_shape=[3,3], channels_last=1>(x, s, z, t, z)",
    "QLinearGlobalAveragePool(x, s, z, t, z)",
    "QLinearGlobalAveragePool<channels_last=1>(x, s, z, t, z)",
    "QLinearSoftmax<axis=2, opset=13>(x, s, z, fine, zero)",
    "QLinearSoftmax<axis=3, opset=11>(x, s, z, fine, zero)",
    "QLinearWhere(c, x, s, z, v, t, zero, wide, z)",
    "QLinearConv<channels_last=1, pads=[1,0,1,0]>(x, s, z, w, ws, wz, wide, z, bias)",
]


@pytest.mark.parametrize("call", ON_CODES)
def test_operators_on_codes(call, tmp_path):
    numbers = {"s": f32(0.031), "t": f32(0.017), "wide": f32(0.073), "fine": f32(1 / 256)}
    numbers |= {"z": np.uint8(121), "zero": np.uint8(0), "bias": np.int32([900, -7, 0])}
    numbers |= {"w": codes(3, 6, 2, 2, dtype="int8"), "ws": scales(3) / 4, "wz": np.int8([0] * 3)}
    path = write_both(tmp_path, f"{IN} {{ y = com.microsoft.{call} }}", **numbers)
    feed = {"x": codes(2, 4, 5, 6), "v": codes(2, 4, 5, 6, seed=1), "c": noise(6) > 0}
    check_roughly(path, feed, 1)


@pytest.mark.parametrize("zero", ["", "z"])
@pytest.mark.parametrize("columns", [(), (7,)])
def test_products_that_give_floats(columns, zero, tmp_path):
    text = f"""(float[n,3,20] x, uint8[n,20] a) => (float[] p, float[] q, float[] r) {{
        p = com.microsoft.DynamicQuantizeMatMul(x, w, s, {zero}, bias)
        q = com.microsoft.MatMulIntegerToFloat(a, w, t, s, az, {zero}, bias)
        r = com.microsoft.QGemm<alpha=0.5>(a, t, az, w, s, z, c)
    }}"""
    numbers = {"w": codes(20, 7, dtype="int8"), "s": scales(*columns), "bias": noise(7)}
    numbers |= {"z": np.full(columns, 3, "int8"), "t": f32(0.02), "az": np.uint8(100)}
    numbers |= {"c": np.arange(7, dtype="int32") * 500}
    check(write_both(tmp_path, text, **numbers), {"x": noise(2, 3, 20), "a": codes(2, 20)})


@pytest.mark.parametrize("zero", ["none", "packed", "float"])
@pytest.mark.parametrize(("bits", "depth"), [(4, 64), (4, 37), (8, 40), (2, 64)])
def test_matmul_of_blocks(bits, depth, zero, tmp_path):
    zero = "packed" if zero == "float" and bits != 4 else zero  # ONNX Runtime has no such kernel
    blocks = -(-depth // 16)
    numbers = {"b": codes(5, blocks, 2 * bits), "s": scales(5 * blocks), "bias": noise(5)}
    if zero != "none":
        packed = codes(5 * -(-blocks * bits // 8), seed=2)
        numbers["z"] = packed if zero == "packed" else 8 + noise(5 * blocks)
    text = f"""(float[n,{depth}] x) => (float[] y) {{
        y = com.microsoft.MatMulNBits<K={depth}, N=5, bits={bits}, block_size=16>(
            x, b, s, {"z" * (zero != "none")}, , bias)
    }}"""
    graph = check(write_both(tmp_path, text, **numbers), {"x": noise(3, depth)})
    assert commands(graph) == ["dequantize", "gemm"]


def test_matmul_of_blocks_out_of_order(tmp_path):
    text = """(float[n,32] x) => (float[] y) {
        y = com.microsoft.MatMulNBits<K=32, N=5, block_size=16>(x, b, s, , g)
    }"""
    order = np.random.default_rng(0).permutation(np.arange(32, dtype="int32") // 16)
    path = write_both(tmp_path, text, b=codes(5, 2, 8), s=scales(10), g=order)
    check(path, {"x": noise(3, 32)})


@pytest.mark.parametrize("zero", ["", ", z"])
@pytest.mark.parametrize("kind", ["int4", "uint4", "4", "8"])
def test_gather_of_blocks(kind, zero, tmp_path):
    if kind.isdigit():
        data, z = codes(9, 6 * int(kind)), codes(9, 2 if kind == "4" else 3)
    else:
        data, z = (codes(9, size).astype(getattr(ml_dtypes, kind)) for size in (41, 3))
    text = f"""(int64[n,2] i) => (float[] y) {{
        y = com.microsoft.GatherBlockQuantized<block_size=16, bits={kind[-1]}>(d, i, s{zero})
    }}"""
    check(
        write_both(tmp_path, text, d=data, s=scales(9, 3), z=z), {"i": np.array([[8, 0], [-2, 3]])}
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_four_bits_stay_packed_and_saturate_at_four_bits(dtype, tmp_path):
    text = """(float[n,37] x) => (float[] y) {
        w = DequantizeLinear<axis=0, block_size=16>(c, s, z)
        same = Identity(one)
        q = QuantizeLinear(x, step, same)
        a = DequantizeLinear(q, step, one)
        y = MatMul(a, w)
    }"""
    numbers = {
        "c": codes(37, 45).astype(dtype),
        "s": scales(3, 45),
        "z": codes(3, 45).astype(dtype),
    }
    path = write(tmp_path, text, 21, step=f32(0.1), one=np.array(1, dtype), **numbers)
    graph, x = nnc.load(path), noise(4, 37)
    (expected,) = onnx.reference.ReferenceEvaluator(str(path)).run(None, {"x": x})
    np.testing.assert_allclose(graph(x), expected, atol=1e-5)
    assert max(each.nbytes for each in graph.constants.values()) == 19 * 45


@pytest.mark.parametrize("columns", [(2,), (2, 24)])
def test_lstm(columns, tmp_path):
    """ONNX Runtime rounds the inputs too, so the peer is the float layer with the same weights."""
    text = """(float[5,n,4] x) => (float[] y, float[] h, float[] c) {{
        y, h, c = {}<hidden_size=6, direction="bidirectional">(x, w, r, b{})
    }}"""
    w, r, s = codes(2, 4, 24), codes(2, 6, 24), scales(*columns) / 8
    z, b, feed = np.full(columns, 120, "uint8"), noise(2, 48), {"x": noise(5, 3, 4)}
    call = text.format("com.microsoft.DynamicQuantizeLSTM", ", , , , , s, z, s, z")
    path = write_both(tmp_path, call, w=w, r=r, b=b, s=s, z=z)
    found, rounded = nnc.load(path).compile().run(feed).values(), peer(path).run(None, feed)
    w, r = (((x - f32(z).reshape(2, 1, -1)) * s.reshape(2, 1, -1)).mT for x in (w, r))
    exact = peer(write(tmp_path, text.format("LSTM", ""), w=w, r=r, b=b)).run(None, feed)
    for each, expected, near in zip(found, exact, rounded, strict=True):
        np.testing.assert_allclose(each, expected, atol=1e-5)
        np.testing.assert_allclose(each, near, atol=0.05)


def test_attention(tmp_path):
    text = """(uint8[2,5,8] x, int32[2,5] mask) => (float[] y) {
        y = com.microsoft.QAttention<num_heads=2>(x, w, bias, t, s, mask, z)
    }"""
    numbers = {"w": codes(8, 24, dtype="int8"), "bias": noise(24), "s": scales(24), "t": f32(0.01)}
    path = write_both(tmp_path, text, z=np.uint8(120), **numbers)
    check(path, {"x": codes(2, 5, 8), "mask": np.int32([[1] * 5, [1, 1, 1, 0, 0]])})


def test_embedding_with_a_norm(tmp_path):
    text = """(int32[2,3] i) => (float[] y, int32[] m) {
        y, m = com.microsoft.QEmbedLayerNormalization(
            i, i, a, b, b, gamma, gamma, i, s, t, s, t, s, z, z, z, z, z)
    }"""
    numbers = {"a": codes(5, 8), "b": codes(4, 8), "gamma": codes(8), "z": np.uint8(99)}
    path = write_both(tmp_path, text, s=f32(0.01), t=f32(0.02), **numbers)
    check(path, {"i": np.int32([[1, 1, 0], [1, 0, 0]])})


NETWORK = """(float[n,3,8,8] x) => (float[n,10] y) {
    c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)
    r1 = Relu(c1)
    p1 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r1)
    c2 = Conv<pads=[1,1,1,1], group=8>(p1, w2, b1)
    sum = Add(c2, p1)
    gate = Sigmoid(sum)
    gated = Mul(sum, gate)
    mean = GlobalAveragePool(gated)
    flat = Flatten(mean)
    hidden = MatMul(flat, w3)
    y = Gemm<transB=1>(hidden, w4, b4)
}"""
SHAPES = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 1, 3, 3), "w3": (8, 12), "w4": (10, 12)}


@pytest.fixture
def network(tmp_path, caplog):
    caplog.set_level(logging.ERROR)
    numbers = {name: noise(*shape) / 3 for name, shape in SHAPES.items()}
    model = onnx.load(path := write(tmp_path, NETWORK, b4=noise(10), **numbers))
    del model.opset_import[1:]
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    onnx.save(model, path)
    return path


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(result := path.with_stem("optimised"))
    onnxruntime.InferenceSession(path, options)
    return result


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_statically_quantised_network(form, per_channel, network):
    class Feeds(quantization.CalibrationDataReader):
        feeds = iter([{"x": noise(16, 3, 8, 8)}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(
        network,
        path := network.with_stem("static"),
        Feeds(),
        quant_format=quantization.QuantFormat[form],
        per_channel=per_channel,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    feed = {"x": noise(32, 3, 8, 8)}
    step = np.diff(np.unique(peer(path).run(None, feed))).min()
    for each in (path, optimised(path)):
        graph = check_roughly(each, feed, 2.1 * step)
        assert not graph.parameters
        for node in graph.nodes:
            if isinstance(node.operation, cmd.convolution | cmd.gemm):
                assert {graph.producer(x).operation.name for x in node.operands[:2]} == {
                    "dequantize"
                }


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_network_takes_the_qdq_form_and_trains(per_channel, network):
    path, feed = network.with_stem("dynamic"), {"x": noise(4, 3, 8, 8)}
    kind = quantization.QuantType.QUInt8
    quantization.quantize_dynamic(network, path, per_channel=per_channel, weight_type=kind)
    for each in (optimised(path), path):
        graph = check_roughly(each, feed, 0.02)
        assert not {"gemm_integer", "convolution_integer"} & {*commands(graph)}
    assert set(graph.parameters) == {"b1", "b4"}
    graph.output("loss", (graph["y"] * graph["y"]).mean())
    plan = graph.minimize("loss", cmd.sgd(0.05)).compile()
    first, *_, last = (plan.run(feed)["loss"].item() for _ in range(20))
    assert last < 0.8 * first
    assert not np.array_equal(graph.parameters["b1"], noise(8) / 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("com.microsoft.MatMulNBits<K=32, N=4, block_size=16>(x, b, s)", "B must have 64 elements"),
        ("com.microsoft.MatMulNBits<K=32, N=5, block_size=16, bits=3>(x, b, s)", "bits=3"),
        ("QuantizeLinear<output_dtype=17>(x, s)", "float8e4m3fn is not supported"),
        ("QuantizeLinear(x, s)", r"scale must broadcast to \[2, 32\], found \[10\]"),
    ],
)
def test_refusals(call, message, tmp_path):
    text = f"(float[2,32] x) => (float[] y) {{ y = {call} }}"
    with pytest.raises(nnc.Error, match=message):
        nnc.load(write_both(tmp_path, text, b=codes(5, 2, 8), s=scales(10)))


def test_attention_is_recognised_after_the_conversion_that_4_bits_need(tmp_path):
    text = """(float[n,2,5,4] q, float[n,2,4,5] k, float[n,2,5,4] v) => (float[n,2,5,4] y) {
        scores = MatMul(q, k)
        weights = Softmax<axis=3>(scores)
        y = MatMul(weights, v)
    }"""
    model = onnx.load(path := write(tmp_path, text, 11))
    model.graph.input[0].type.tensor_type.ClearField("shape")  # so that it cannot tell the rank
    model = onnx.version_converter.convert_version(model, 21)
    assert "Flatten" in [node.op_type for node in model.graph.node]
    model.graph.input[0].type.CopyFrom(model.graph.input[2].type)
    onnx.save(model, path)
    graph = check(path, {"q": noise(3, 2, 5, 4), "k": noise(3, 2, 4, 5), "v": noise(3, 2, 5, 4)})
    assert commands(graph) == ["scaled_dot_product_attention"]


def test_a_bias_that_is_added_to_the_integer_sums(tmp_path):
    text = """(float[n,3,9] x) => (float[] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = ConvInteger<pads=[1,1]>(q, w, zero, z)
        unit = Mul(s, scale)
        steps = Div(bias, unit)
        whole = Cast<to=6>(steps)
        total = Add(sums, whole)
        floats = Cast<to=1>(total)
        y = Mul(floats, unit)
    }"""
    path = write(tmp_path, text, w=codes(4, 3, 3), z=np.uint8(130), s=f32(0.01), bias=noise(4, 1))
    assert "convolution" in commands(check(path, {"x": noise(2, 3, 9)}))


def test_an_embedding_that_is_tied_to_a_matmul_of_blocks_is_stored_once(tmp_path):
    text = """(int64[n] i) => (float[] y) {
        table = Reshape(b, shape)
        x = com.microsoft.GatherBlockQuantized<block_size=16>(table, i, s)
        y = com.microsoft.MatMulNBits<K=64, N=50, block_size=16>(x, b, s)
    }"""
    path = write_both(tmp_path, text, b=codes(50, 4, 8), s=scales(50, 4), shape=np.int64([50, 32]))
    graph = check(path, {"i": np.int64([49, 3])})
    assert sorted(each.size for each in graph.constants.values()) == [1, 200, 1600]


def test_an_omitted_zero_point_is_0(tmp_path):
    """ONNX Runtime's schemas allow this, but it cannot load such a model."""
    text = "(uint8[9] x) => (uint8[] y) { y = com.microsoft.QLinearAdd(x, s, , x, s, , t) }"
    graph = nnc.load(write_both(tmp_path, text, s=f32(0.25), t=f32(0.5)))
    np.testing.assert_array_equal(graph(codes(9)), codes(9))


def test_scales_along_a_named_dimension(tmp_path):
    text = "(uint8[n,4] x, float[n] s) => (float[] y) { y = DequantizeLinear<axis=0>(x, s) }"
    check(write(tmp_path, text), {"x": codes(3, 4), "s": scales(3)})
