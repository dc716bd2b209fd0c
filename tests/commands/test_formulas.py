"""The error bounds of the elementary functions, through the formulas that show them bare."""

import math
import statistics
from typing import Annotated

import numpy as np
import pytest

from nnc import cmd
from nnc.backends.lowering.registry import lowerings
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import unchecked
from tests.targets import native_targets

pytestmark = [pytest.mark.native, pytest.mark.parametrize("dtype", ["float32", "float64"])]


class formula(Forward):  # noqa: N801
    """Reaches a formula that no public command applies to its input as it is."""

    called: Annotated[str, unchecked]
    scalars: Annotated[tuple, unchecked] = ()

    def infer(self, x):
        return x


@lowerings.forward(formula)
def _formula(builder, command, x, y):
    builder.map(command.called, y, [x], *command.scalars)


def positives(dtype):
    """Numbers of every exponent, the subnormal ones too, and many close to 1."""
    rng, facts = np.random.default_rng(0), np.finfo(dtype)
    bits = rng.integers(1, facts.max.view(f"i{facts.bits // 8}"), 50_000, f"i{facts.bits // 8}")
    near_one = 1 + rng.uniform(-0.5, 1, 50_000) * 0.5 ** rng.integers(0, facts.nmant, 50_000)
    ends = [facts.smallest_subnormal, facts.tiny, 1, facts.max]
    return np.concatenate(
        [bits.view(dtype), near_one, rng.uniform(0, 2, 50_000), ends], dtype=dtype
    )


def assert_within(units, found, exact):
    assert (abs(found - exact) / np.spacing(abs(exact).astype(found.dtype)) / units).max() <= 1


def both_signs(dtype, reach):
    """Numbers of every size up to `reach`, and many spread evenly."""
    sizes = np.concatenate([np.geomspace(1e-30, reach, 5000), np.linspace(0, reach, 10_000)])
    return np.concatenate([sizes, -sizes], dtype=dtype)


def from_libm(function, x):
    """The C library's values, and the units in the last place of `x`'s dtype that they are off."""
    return np.array(list(map(function, x.tolist()))), 2 * (x.dtype == np.float64)


def test_exponential(dtype, target):
    facts = np.finfo(dtype)
    x = both_signs(dtype, -np.log(facts.smallest_subnormal))
    x = x[x < np.log(facts.max)]
    assert_within(2, target.compute(cmd.ewexp(), x), np.exp(x.astype(np.longdouble)))
    special = np.array([-np.inf, facts.min, -1000, 1000, facts.max, np.inf, np.nan], dtype)
    expected = [0, 0, 0, np.inf, np.inf, np.inf, np.nan]
    np.testing.assert_array_equal(target.compute(cmd.ewexp(), special), expected)


def test_tanh_and_sigmoid(dtype, target):
    x = both_signs(dtype, 80)
    wide = x.astype(np.longdouble)
    assert_within(4, target.compute(cmd.tanh(), x), np.tanh(wide))
    assert_within(4, target.compute(cmd.sigmoid(), x), 1 / (1 + np.exp(-wide)))


def test_error_function(dtype, target):
    x = np.append(both_signs(dtype, 6), np.array([1e30, -np.inf], dtype))
    exact, doubt = from_libm(math.erf, x)
    assert_within(3 + doubt, target.compute(cmd.erf(), x), exact)


def test_gelu_keeps_its_digits_far_below_zero(dtype, target):
    """Its product adds a unit to those of the normal distribution."""
    x = both_signs(dtype, 13.1 if dtype == "float32" else 37.6)
    exact, doubt = from_libm(lambda x: x * math.erfc(-x / math.sqrt(2)) / 2, x)
    units = 7 + doubt + np.minimum(x, 0) ** 2 * (1 + doubt)
    assert_within(units, target.compute(cmd.gelu(), x), exact)


@pytest.mark.parametrize("cpu", native_targets(every_isa=True), ids=lambda cpu: cpu.backend)
def test_gelu_and_its_slope_are_never_subnormal_on_the_cpu(dtype, cpu):
    """Subnormal factors would slow the matrix product that follows."""
    x = np.linspace(-40, -10, 30_001, dtype=dtype)
    for y in cpu.compute(cmd.gelu(), x), cpu.compute(cmd.gelu().backward, x**0, x):
        assert y[0] == 0
        assert abs(y[y != 0]).min() >= np.finfo(dtype).tiny


@pytest.mark.parametrize(
    "command",
    [cmd.gelu(), cmd.gelu("tanh"), cmd.swish(), cmd.mish(), cmd.hard_swish(), cmd.softplus()],
    ids=repr,
)
def test_gates_settle_at_the_ends_of_the_range(command, dtype, target):
    x = np.array([np.finfo(dtype).min, -1e4, 1e4, np.finfo(dtype).max], dtype)
    np.testing.assert_array_equal(target.compute(command, x), np.maximum(x, 0))
    np.testing.assert_array_equal(target.compute(command.backward, x**0, x), x > 0)


def test_logarithm(dtype, target):
    x = positives(dtype)
    assert_within(2, target.compute(cmd.ewlog(), x), np.log(x.astype(np.longdouble)))
    special = np.array([0, -0.0, np.inf, -1, -np.inf, np.nan], dtype)
    expected = [-np.inf, -np.inf, np.inf, np.nan, np.nan, np.nan]
    np.testing.assert_array_equal(target.compute(cmd.ewlog(), special), expected)


def test_logarithm_1p(dtype, target):
    """The cross-entropy of -x against 0 is -log(1 + x)."""
    x = -positives(dtype)
    x = x[x > -1]
    found = -target.compute(cmd.binary_crossentropy(reduction="none"), -x, 0 * x)
    assert_within(2, found, np.log1p(x.astype(np.longdouble)))
    # Positive arguments are those of a logit's term. Its exponential adds 2 units of its own.
    logits = np.linspace(0, 80, 50_000, dtype=dtype)
    found = target.compute(cmd.sigmoid_binary_crossentropy(reduction="none"), logits, logits**0)
    assert_within(4, found, np.log1p(np.exp(-logits.astype(np.longdouble))))


@pytest.mark.parametrize("command", [cmd.sin(), cmd.cos()], ids=repr)
def test_waves_at_any_size_and_near_their_zeros(command, dtype, target):
    zeros = np.pi / 2 * np.append(np.arange(20_000), np.geomspace(2e4, 1e7, 20_000).round())
    x = np.concatenate([both_signs(dtype, 100), positives(dtype)[:5000], zeros], dtype=dtype)
    exact = getattr(np, command.name)(x.astype(np.longdouble))
    assert_within(1 if target.device == "cpu" else 2, target.compute(command, x), exact)
    assert np.isnan(target.compute(command, np.array([np.inf, -np.inf, np.nan], dtype))).all()


def test_power(dtype, target):
    a, rng = positives(dtype)[::4], np.random.default_rng(1)
    a = a[a != 1]
    b = (rng.uniform(-1, 0.99, a.size) * np.log(np.finfo(dtype).max) / np.log(a)).astype(dtype)
    units = 1 if target.device == "cpu" else 4
    assert_within(units, target.compute(cmd.pow(), a, b), a.astype(np.longdouble) ** b)
    if target.device == "cpu":
        a, b = np.arange(-60, 61, dtype=dtype), np.arange(5, dtype=dtype)[:, None]
        np.testing.assert_array_equal(target.compute(cmd.pow(), a, b), a.astype(int) ** b)


SPECIAL = [0, 0.5, 1, 2, 3, 2.5, 2**23 + 1, 2**40, 1e-40, np.inf, np.nan]


@pytest.mark.parametrize(
    ("command", "function"),
    [
        *[(cmd.pow(), np.float_power), (cmd.mod(), np.mod), (cmd.mod(fmod=True), np.fmod)],
        *[(cmd.floor(), np.floor), (cmd.ceil(), np.ceil), (cmd.round(), np.rint)],
        *[(cmd.abs(), np.abs), (cmd.neg(), np.negative), (cmd.sin(), np.sin)],
    ],
    ids=lambda value: getattr(value, "title", ""),
)
def test_special_values_and_the_signs_of_zeros(command, function, dtype, target):
    values = np.multiply.outer([1, -1], SPECIAL).astype(dtype).ravel()
    inputs = [values, values[:, None]][: function.nin]
    with np.errstate(all="ignore"):
        expected = function(*inputs).astype(dtype)
    found, facts = target.compute(command, *inputs), np.finfo(dtype)
    np.testing.assert_allclose(found, expected, rtol=4 * facts.eps, atol=facts.smallest_subnormal)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def test_smooth_rectifiers(dtype, target):
    x = both_signs(dtype, 80)
    wide = x.astype(np.longdouble)
    softplus = np.logaddexp(wide, 0)
    assert_within(3, target.compute(cmd.elu(), x), np.where(x > 0, x, np.expm1(wide)))
    assert_within(4, target.compute(cmd.softplus(), x), softplus)
    assert_within(6, target.compute(cmd.mish(), x), wide * np.tanh(softplus))


def test_normal_quantiles_out_to_the_furthest_tail(dtype, target):
    tails = np.geomspace(2.0**-56, 0.5, 5000).astype(dtype)
    exact = np.array([statistics.NormalDist().inv_cdf(tail) for tail in tails.tolist()])
    tolerance = 8 * np.finfo(dtype).eps
    for sign in (1, -1):
        found = target.compute(formula("normal_of_offset", (0, 1)), sign * tails)
        np.testing.assert_allclose(found, -sign * exact, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "name", ["sinh", "cosh", "asinh", "acosh", "atanh", "asin", "acos", "expm1", "log1p"]
)
def test_hyperbolic_and_inverse_functions_over_the_whole_range(name, dtype, target):
    # Around `edge`, sinh and cosh are finite although the exponential is not.
    edge = np.log(np.finfo(dtype).max) + np.linspace(-2, 1, 300)
    sizes = np.concatenate([positives(dtype)[::15], both_signs(dtype, 40), edge], dtype=dtype)
    x = np.concatenate([sizes, -sizes, [0, -0.0, 1, -1, np.inf, -np.inf, np.nan]], dtype=dtype)
    with np.errstate(all="ignore"):
        exact = getattr(np, name.replace("a", "arc", name[0] == "a"))(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
    found, is_plain = target.compute(getattr(cmd, name)(), x), np.isfinite(rounded) & (exact != 0)
    assert_within(5, found[is_plain], exact[is_plain])
    np.testing.assert_array_equal(found[~is_plain], rounded[~is_plain])
    np.testing.assert_array_equal(np.signbit(found[exact == 0]), np.signbit(rounded[exact == 0]))
