"""Commands on more operands than their samples have."""

import math
from fractions import Fraction

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends import overlap
from nnc.backends.region import Region
from nnc.core.layout import Layout
from tests.targets import read


def exact_product(factors):
    """Rounded once, so that no partial product overflows."""
    if not all(math.isfinite(factor) and factor for factor in factors):
        return math.prod(math.copysign(1, f) if f and math.isfinite(f) else f for f in factors)
    product = math.prod(map(Fraction, factors))
    return float(product) if abs(product) < 2**1023 else math.inf * (1 if product > 0 else -1)


@pytest.mark.parametrize(("dtype", "large"), [("float16", 12), ("float32", 120), ("float64", 1000)])
def test_gradient_of_a_product_with_zeros_infinities_and_extreme_factors(dtype, large, target):
    big, nan, inf = 2.0**large, np.nan, np.inf
    columns = [
        *([], [0], [-0.0], [0, 0], [inf], [-inf, inf], [0, inf], [0, 0, inf], [nan], [nan, 0]),
        [0, *[big] * 10],
        [*[big] * 5, *[1 / big] * 5],
        [*[1 / big] * 5, *[big] * 5],
        [big] * 12,
        [inf, *[1 / big] * 10],
    ]
    x = np.random.default_rng(0).uniform(0.5, 2, (13, len(columns))) * [[1], [-1], *[[1]] * 11]
    for index, column in enumerate(columns):
        x[1 : 1 + len(column), index] = column
    # The first row is dy. Rolling the rows gives it each special value too.
    for rows in (x.astype(dtype), np.roll(x, -1, 0).astype(dtype)):
        gradients = target.execute(cmd.ewprod().backward, list(map(target.tensor, rows)))
        for index, gradient in enumerate(gradients, 1):
            with np.errstate(over="ignore"):
                exact = np.array([*map(exact_product, np.delete(rows, index, 0).T.tolist())], dtype)
            np.testing.assert_allclose(read(gradient), exact, rtol=4 * np.finfo(dtype).eps)
            numbers = ~np.isnan(exact)
            assert (np.signbit(read(gradient)) == np.signbit(exact))[numbers].all()


def test_gradient_of_a_product_of_factors_that_broadcast(target):
    rng, shapes = np.random.default_rng(0), [(), (3,), (2, 1), (2, 3)] * 3
    x, dy = [np.array(rng.uniform(0.5, 2, shape)) for shape in shapes], rng.random((2, 3))
    dx = [nnc.empty(shape, "float64", target.device) for shape in shapes[:-1]]
    target.execute(cmd.ewprod().backward, list(map(target.tensor, [dy, *x])), [*dx, None])
    for factor, gradient in zip(x, dx, strict=False):
        terms = dy * math.prod(x) / factor
        axes = tuple(a for a in (-2, -1) if factor.ndim < -a or factor.shape[a] == 1)
        np.testing.assert_allclose(read(gradient).ravel(), terms.sum(axes).ravel(), rtol=1e-14)


@pytest.mark.one_isa
def test_many_outputs_over_their_inputs_and_each_other(target):
    values = np.arange(80.0).reshape(2, 40)
    for whole in (target.tensor(values), target.tensor(values.T.copy()).permute(1, 0)):
        columns = [whole[:, index] for index in range(40)]
        target.execute(cmd.data_transfer(), columns, columns[::-1])
        assert whole.tolist() == values[:, ::-1].tolist()
        with pytest.raises(nnc.OperandError, match="must not share memory"):
            target.execute(cmd.set(0), [], [*columns, whole[1, 17:19]])
        assert whole.tolist() == values[:, ::-1].tolist()


def test_every_overlap_is_among_the_suspects():
    rng, overlaps = np.random.default_rng(0), 0
    for _ in range(300):
        operands, rows = [], int(rng.integers(4, 30))
        for buffer in range(8):
            strides = (rows * int(rng.choice([1, 1, -1, 2])), int(rng.choice([1, 1, -1, 0, 3])))
            dtype = nnc.DType(rng.choice(["float32", "float32", "uint8"]))
            region = Region(
                buffer, 0, Layout(tuple(rng.integers(1, 4, 2).tolist()), strides, dtype)
            )
            address = 10000 + 4 * int(rng.integers(4 * rows))
            operands.append(overlap.Operand(region, address, buffer < 4))
        found = set(overlap.candidate_pairs(operands))
        for index, a in enumerate(operands[:4]):
            for b in operands[index + 1 :]:
                if a.region.layout.overlaps(b.region.layout, b.address - a.address):
                    assert (a, b) in found or (b.is_written and (b, a) in found)
                    overlaps += 1
    assert overlaps > 300
