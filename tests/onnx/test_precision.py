"""An imported norm narrows none of its operands, and its epsilon does not vanish in float16."""

import numpy as np
import pytest

import nnc
from tests.onnx.models import commands, noise, write

TYPES = {"float16": "float16", "bfloat16": "bfloat16", "float32": "float", "float64": "double"}


def typed(values, dtype):
    return np.asarray(values).astype(nnc.DType(dtype).numpy)


def run(path, x):
    return [y.numpy() for y in nnc.load(path).compile().run({"x": x}).values()]


@pytest.mark.parametrize(
    ("data", "affine", "statistics", "deviation"),
    [
        ("float16", "float32", "float32", 400),
        ("float16", "float16", "float32", 1e-4),
        ("float16", "float16", "bfloat16", 400),
        ("float16", "float64", "float64", 400),
        ("bfloat16", "float16", "float32", 400),
        ("float32", "float16", "float64", 1e30),
        ("float64", "float32", "float16", 3),
    ],
)
@pytest.mark.parametrize("training", [0, 1])
def test_batch_norm(data, affine, statistics, deviation, training, tmp_path):
    x, scale, bias = typed(deviation * noise(50, 3), data), *typed(noise(2, 3), affine)
    mean, var = typed([[0.1 * deviation] * 3, [deviation**2] * 3], statistics)
    running = f", {TYPES[statistics]}[3] m, {TYPES[statistics]}[3] v" * training
    text = f"""({TYPES[data]}[n, 3] x) => ({TYPES[data]}[n, 3] y{running}) {{
        y{", m, v" * training} = BatchNormalization<epsilon=1e-12, training_mode={training}>(
            x, scale, bias, mean, var)
    }}"""
    y, *new = run(write(tmp_path, text, scale=scale, bias=bias, mean=mean, var=var), x)
    x, scale, bias, mean, var = (each.astype(float) for each in (x, scale, bias, mean, var))
    centre, spread = (x.mean(0), x.var(0)) if training else (mean, var)
    assert y.dtype.name == data
    exact = (x - centre) / np.sqrt(spread + 1e-12) * scale + bias
    tolerance = {"float16": 2**-10, "bfloat16": 2**-7}.get(data, 2**-20)
    np.testing.assert_allclose(y.astype(float), exact, atol=tolerance * abs(exact).max())
    for found, old, batch in zip(new, (mean, var), (centre, spread), strict=False):
        assert found.dtype.name == statistics
        np.testing.assert_allclose(found.astype(float), 0.9 * old + 0.1 * batch, rtol=2**-7)


def test_float32_statistics_stay_parameters_of_the_norm_after_a_convolution(tmp_path):
    text = """(float16[n, 1, 4] x) => (float16[n, 1, 4] y) {
        h = Conv(x, w) y = BatchNormalization(h, scale, bias, mean, var)
    }"""
    wide = dict(
        zip(
            ("scale", "bias", "mean", "var"),
            typed([[2], [1], [300], [9e4]], "float32"),
            strict=True,
        )
    )
    path = write(tmp_path, text, w=typed([[[300]]], "float16"), **wide)
    assert commands(nnc.load(path)) == ["convolution", "batch_norm"]
    assert run(path, typed([[[0, 1, 2, 3]]], "float16"))[0].tolist() == [[[-1, 1, 3, 5]]]


def test_rms_norm_with_a_float64_scale(tmp_path):
    text = "(float[n, 2] x) => (double[n, 2] y) { y = RMSNormalization<epsilon=0.0>(x, scale) }"
    path = write(tmp_path, text, 23, scale=np.array([1e60, 1e-60]))
    assert run(path, typed([[3, -3]], "float32"))[0].tolist() == [[1e60, -1e-60]]


@pytest.mark.parametrize(
    "node",
    [
        "BatchNormalization<epsilon=1e-12>(x, ones, zeros, zeros, zeros)",
        "InstanceNormalization<epsilon=1e-12>(x, ones, zeros)",
        "GroupNormalization<epsilon=1e-12, num_groups=1>(x, ones, zeros)",
        "LayerNormalization<epsilon=1e-12>(x, ones, zeros)",
        "RMSNormalization<epsilon=1e-12>(x, ones)",
        "LRN<size=1, bias=1e-12>(x)",
    ],
)
@pytest.mark.parametrize("length", [2, 64])
def test_zeros_in_float16_stay_zeros(node, length, tmp_path):
    text = (
        f"(float16[n, {length}, {length}] x) => (float16[n, {length}, {length}] y) {{ y = {node} }}"
    )
    ones, x = np.ones(length, np.float16), np.zeros((1, length, length), np.float16)
    (y,) = run(write(tmp_path, text, 23, ones=ones, zeros=0 * ones), x)
    np.testing.assert_array_equal(y, x)
