"""Statistics along rows are taken about the mean, and do not drift."""

import numpy as np
import pytest

import nnc
from nnc import cmd

pytestmark = [pytest.mark.native, pytest.mark.parametrize("dtype", ["float32", "float64"])]


def test_layer_norm_far_from_zero(dtype, target):
    """The spread is a few units in the last place, and the mean is not representable."""
    steps = np.random.default_rng(0).integers(-3, 4, (2, 1001))
    x = (1 / np.finfo(dtype).eps + 8 + steps).astype(dtype)
    expected = (steps - steps.mean(1, keepdims=True)) / steps.std(1, keepdims=True)
    found = target.compute(cmd.layer_norm(epsilon=0), x)
    np.testing.assert_allclose(found, expected, rtol=0, atol=32 * np.finfo(dtype).eps)


def test_long_rows_of_equal_terms(dtype, target):
    x, tolerance = np.full((4, 60_001), 0.1, dtype), 8 * np.finfo(dtype).eps
    np.testing.assert_allclose(target.compute(cmd.rmsnorm(epsilon=0), x), 1, rtol=tolerance)
    x[:, 0] = 1
    powers = np.exp(x.astype(np.longdouble))
    expected = powers / powers.sum(1, keepdims=True)
    np.testing.assert_allclose(target.compute(cmd.softmax(), x), expected, rtol=tolerance)


def test_softmax_of_infinities(dtype, target):
    x = np.full((3, 37), -np.inf, dtype)
    x[1, 36], x[2, 5] = np.finfo(dtype).min, np.inf
    expected = np.full(x.shape, np.nan)
    expected[1] = np.arange(37) == 36
    np.testing.assert_array_equal(target.compute(cmd.softmax(), x), expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_log_softmax_of_infinities(axis, dtype, target):
    x = np.full((3, 370), -np.inf, dtype)
    x[1, 36], x[2, 4:6] = np.finfo(dtype).min, (1, np.inf)
    expected = np.full(x.shape, np.nan)
    expected[1] = np.where(np.arange(370) == 36, 0, -np.inf)
    found = target.compute(cmd.log_softmax(axis), np.moveaxis(x, 1, axis).copy())
    np.testing.assert_array_equal(np.moveaxis(found, axis, 1), expected)


@pytest.mark.parametrize("command", [cmd.layer_norm(epsilon=0), cmd.rmsnorm(epsilon=0)], ids=repr)
@pytest.mark.parametrize("reach", [-0.9, -0.55, 0.55, 0.97])
@pytest.mark.parametrize("length", [32, 333])
def test_norms_whose_squares_are_out_of_range(command, reach, length, dtype, target):
    x, dy = np.random.default_rng(0).standard_normal((2, 3, length)).astype(dtype)
    exponent, tolerance = int(reach * np.finfo(dtype).maxexp), 16 * np.finfo(dtype).eps
    far = np.ldexp(x, exponent)
    expected = nnc.cmd_exec(command, [x], backend="reference")[0].numpy()
    np.testing.assert_allclose(target.compute(command, far), expected, rtol=0, atol=tolerance)
    (expected, *_) = nnc.cmd_exec(command.backward, [dy, x], backend="reference")
    found = np.ldexp(target.compute(command.backward, dy, far), exponent)
    np.testing.assert_allclose(found, expected.numpy(), rtol=0, atol=tolerance)


def test_layer_norm_of_the_largest_constant(dtype, target):
    x = np.full((2, 100), np.finfo(dtype).max, dtype)
    assert not target.compute(cmd.layer_norm(), x).any()


def test_layer_norm_of_a_row_that_opens_with_outliers(dtype, target):
    x = np.random.default_rng(0).standard_normal((2, 16000)).astype(dtype)
    x[:, :16] += 1e6
    wide = x.astype(np.longdouble)
    expected = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    found = target.compute(cmd.layer_norm(epsilon=0), x)
    np.testing.assert_allclose(found, expected, rtol=8 * np.finfo(dtype).eps)
