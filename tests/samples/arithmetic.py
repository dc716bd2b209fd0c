import numpy as np

from nnc import cmd
from nnc.backends.reference.common.sums import sum_into
from tests.samples.activations import saturating
from tests.samples.elementwise import broadcasting, routine
from tests.samples.record import (
    INTEGERS,
    NUMBERS,
    Case,
    Operand,
    exact,
    few_values,
    positive,
    relative,
    scaled,
)


def small_whole(rng, shape, dtype):
    return rng.integers(-4, 5, shape)


def halves(rng, shape, dtype):
    return rng.integers(-9, 10, shape) / 2


def uniform(low, high):
    return lambda rng, shape, dtype: rng.uniform(low, high, shape)


def shifts(rng, shape, dtype):
    """Up to every dtype's width, and beyond it on either side."""
    return rng.integers(-3, 68, shape)


def lowest(rng, shape, dtype):
    return np.full(shape, -1000 if "float" in dtype else np.iinfo(dtype).min)


def troublesome_quotients(command):
    """Divisors of 0, and the lowest integer over -1."""
    return Case(command, Operand((19,), lowest), Operand((19,), few_values), smooth=False)


def broadcast_terms(trial):
    """A gradient sums terms of either sign, so each is sized before the inputs are broadcast."""
    if not trial.command.is_backward:
        return relative(trial)
    shape = trial.inputs[0].shape
    inputs = [x if x is None else np.broadcast_to(x, shape) for x in trial.inputs]
    outputs = [y and y._replace(shape=shape) for y in trial.outputs]
    terms = relative(trial.replace(inputs=inputs, outputs=outputs))
    sums = [y and np.empty(y.shape) for y in trial.outputs]
    for total, term in zip(sums, terms, strict=True):
        sum_into(total, term)
    return sums


for command in (cmd.abs(), cmd.neg(), cmd.sign()):
    zeros = Case(command, Operand((19,), few_values), smooth=False)
    routine(command, zeros, dtypes=NUMBERS, magnitudes=exact)
for command in (cmd.floor(), cmd.ceil(), cmd.round()):
    ties = Case(command, Operand((19,), halves), smooth=False)
    routine(command, ties, draw=scaled(5), magnitudes=exact)
for command in (cmd.sin(), cmd.cos(), cmd.atan()):
    routine(command, draw=scaled(10), magnitudes=relative)
routine(cmd.tan(), draw=scaled(0.4), magnitudes=relative)
for command in (cmd.sinh(), cmd.cosh(), cmd.asinh(), cmd.expm1()):
    routine(command, draw=scaled(2), magnitudes=relative)
for command in (cmd.asin(), cmd.acos(), cmd.atanh(), cmd.log1p()):
    routine(command, draw=uniform(-0.9, 0.9), magnitudes=relative)
routine(cmd.acosh(), draw=uniform(1.1, 9), magnitudes=relative)
routine(cmd.bitwise_not(), dtypes=INTEGERS, magnitudes=exact)
routine(cmd.erf(), magnitudes=saturating)
routine(cmd.reciprocal(), draw=positive, magnitudes=relative)

broadcasting(cmd.sub(), dtypes=NUMBERS, magnitudes=broadcast_terms)
broadcasting(
    cmd.pow(),
    Case(cmd.pow(), *[Operand((67,), small_whole)] * 2, smooth=False),
    Case(cmd.pow(), (19,), Operand((), lambda *_: 7), smooth=False),
    draw=positive,
    dtypes=NUMBERS,
    magnitudes=broadcast_terms,
)
broadcasting(
    cmd.mod(),
    Case(cmd.mod(fmod=True), (19,), (19,)),
    troublesome_quotients(cmd.mod()),
    dtypes=NUMBERS,
    magnitudes=broadcast_terms,
)
broadcasting(
    cmd.trunc_div(),
    Case(cmd.trunc_div(), (19,), Operand((19,), small_whole)),
    troublesome_quotients(cmd.trunc_div()),
    dtypes=INTEGERS,
    magnitudes=exact,
)
broadcasting(cmd.atan2(), magnitudes=broadcast_terms)
for command in (cmd.bitwise_and(), cmd.bitwise_or(), cmd.bitwise_xor()):
    broadcasting(command, dtypes=INTEGERS, magnitudes=exact)
for command in (cmd.left_shift(), cmd.right_shift()):
    within = Case(command, (201,), Operand((201,), shifts))
    broadcasting(command, within, dtypes=INTEGERS, magnitudes=exact)
