import math

import numpy as np

from nnc import cmd
from tests.samples.record import (
    EVERY_DTYPE,
    FLOATS,
    NUMBERS,
    Case,
    Operand,
    exact,
    few_values,
    noise,
    relative,
    samples,
    sum_of_terms,
)

# Shape and axes.
SMALL = [
    ((), None),
    ((7,), 0),
    ((3, 5), -1),
    ((3, 5), 0),
    ((3, 1, 4), 1),
    ((2, 3), []),
    ((3, 4, 5), None),
    ((3, 4, 5), [-1, 0]),
    ((2, 2, 1, 2, 2, 2, 1, 3), [0, 2, 3, 5]),
    ((0, 3), 1),
]
OF_NOTHING = [((0,), 0), ((3, 0, 2), 1)]
EDGES = [
    # Along memory, and across it.
    *(((3, size), 1) for size in (7, 8, 9, 16, 17, 63, 65, 1023, 1024, 1025)),
    *(((5, size), 0) for size in (7, 8, 9, 16, 17, 65, 1023, 1025)),
    *[((1025, 3), 0), ((1025, 3), 1), ((2049, 17), 0), ((7, 33, 19), 1)],
    # More than one task, with few results and with many.
    *[((65537,), 0), ((33001, 2), 0), ((2, 33001), 0), ((259, 257), 1)],
    *[((9, 17, 11, 41), [0, 2, 3]), ((9, 17, 11, 41), [1, 3])],
]
LARGE = [((1031, 1033), 0), ((3, 400009), 1)]


def near_one(rng, shape, dtype):
    """Factors whose product neither vanishes nor overflows. Odd ones never wrap to zero."""
    values = noise(rng, shape, dtype)
    if dtype not in FLOATS:
        return values | 1
    return np.sign(values) * np.exp(rng.standard_normal(shape) / math.sqrt(1 + math.prod(shape)))


def rarely_nan(rng, shape, dtype):
    return np.where(rng.random(shape) < 2 / (1 + math.prod(shape)), np.nan, np.inf)


def cases(declaration, rows, draw, smooth=True):
    return [
        Case(declaration(axis, keepdims=index % 2 == 0), Operand(shape, draw), smooth=smooth)
        for index, (shape, axis) in enumerate(rows)
        if isinstance(axis, int) or declaration not in (cmd.argmax, cmd.argmin)
    ]


def family(declaration, magnitudes, *further, draw=noise, dtypes=FLOATS, picks=False):
    small = cases(declaration, SMALL if picks else SMALL + OF_NOTHING, draw)
    refused = [(Case(declaration(axis), (2, 3)), "out of range") for axis in (2, -3)]
    if declaration not in (cmd.argmax, cmd.argmin):
        refused.append((Case(declaration([1, -1]), (2, 3)), "name an axis twice"))
    if picks:
        refused += [(case, "nothing to choose") for case in cases(declaration, OF_NOTHING, draw)]
    samples(
        declaration,
        small=[*small, *cases(declaration, SMALL[1:4], few_values, smooth=False), *further],
        edges=cases(declaration, EDGES, draw)
        + cases(declaration, EDGES[-6:-4] * picks, few_values),
        large=cases(declaration, LARGE, draw),
        refused=refused,
        dtypes=dtypes,
        magnitudes=magnitudes,
    )


def picked_then_shared(trial):
    return relative(trial) if trial.command.is_backward else exact(trial)


def one_rounding_per_factor(trial):
    x = trial.named["x"]
    factors = math.prod(x.shape[axis] for axis in trial.command.forward.axes(x.ndim))
    return [math.sqrt(1 + factors) * relative(trial)[0]]


def about_the_mean(trial):
    """A deviation is a difference, and so is accurate beside |x| + |mean|."""
    command, named = trial.command.forward, trial.named
    x, axes = abs(named["x"]), command.axes(named["x"].ndim)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = np.float64(max(count - command.correction, 0))
    root = isinstance(command, cmd.reduce_std)
    if not trial.command.is_backward:
        squares = np.square(x).sum(axes, keepdims=command.keepdims) / freedom
        return [np.sqrt(squares) if root else squares]
    mean = x.sum(axes, keepdims=True) / count
    slope = np.reshape(abs(named["dy"]) / (named["y"] if root else 0.5), np.shape(mean))
    return [slope * (x + mean) / freedom]


family(cmd.reduce_sum, sum_of_terms, dtypes=NUMBERS)
family(cmd.reduce_mean, sum_of_terms)
family(cmd.reduce_norm1, relative)
family(cmd.reduce_norm2, relative)
family(cmd.reduce_prod, one_rounding_per_factor, draw=near_one, dtypes=NUMBERS)
family(cmd.reduce_isnan, exact, draw=rarely_nan)
for spread in (cmd.reduce_var, cmd.reduce_std):
    corrected = [Case(spread(1, correction=correction), (3, 5)) for correction in (0, 1.5, 7)]
    family(spread, about_the_mean, *corrected)
for extreme in (cmd.reduce_max, cmd.reduce_min, cmd.argmax, cmd.argmin):
    family(extreme, picked_then_shared, dtypes=EVERY_DTYPE, picks=True)

samples(
    cmd.cumsum,
    small=[
        Case(cmd.cumsum(0), (7,)),
        Case(cmd.cumsum(1), (2, 0)),
        Case(cmd.cumsum(-1, exclusive=True), (3, 5)),
        Case(cmd.cumsum(1, reverse=True), (2, 3, 4)),
        Case(cmd.cumsum(0, True, True), (4, 3)),
    ],
    edges=[Case(cmd.cumsum(0), (20001,)), Case(cmd.cumsum(1), (5, 67, 35))],
    refused=[(Case(cmd.cumsum(0), ()), "out of range")],
    dtypes=NUMBERS,
    magnitudes=sum_of_terms,
)


def scans(declaration, draw, *further, **fields):
    def case(shape, *parameters):
        return Case(declaration(*parameters), Operand(shape, draw))

    small = [case((7,), 0), case((2, 0), 1), case((3, 5), -1, True), case((4, 1, 3), 0, True, True)]
    samples(declaration, small=[*small, *further], edges=[case((3, 67, 35), 1)], **fields)


def about_the_exponents(trial):
    """A logarithm near 0 is accurate beside 1, and beside the exponents that it comes from."""
    if trial.command.is_backward:
        return [4 * trial.absolute("dy").expected[0]]
    return [abs(trial.expected[0]) + 4]


scans(
    cmd.cumprod,
    near_one,
    Case(cmd.cumprod(1, reverse=True), Operand((5, 4), few_values)),
    dtypes=NUMBERS,
    magnitudes=sum_of_terms,
)
scans(cmd.logcumsumexp, noise, magnitudes=about_the_exponents)
