import numpy as np

from nnc import cmd
from tests.samples.elementwise import routine, unary
from tests.samples.record import (
    NUMBERS,
    Case,
    Operand,
    exact,
    few_values,
    relative,
    samples,
    scaled,
)


def saturating(trial):
    """A slope such as 1 - y² cancels, so it is accurate only beside 1."""
    return [abs(trial.named["dy"])] if trial.command.is_backward else relative(trial)


def gated(trial):
    """Below 0, rounding the gate's exponent is an error in proportion to it. Slopes cross 0."""
    if trial.command.is_backward:
        return saturating(trial)
    x, (y,) = trial.named["x"], trial.expected
    return [abs(y) * (1 + np.minimum(-np.log(y / x), 1000))]


def spread(command, *factors):
    return [Case(command, Operand((67,), scaled(factor))) for factor in factors]


unary(cmd.relu(), Case(cmd.relu(), Operand((21,), few_values), smooth=False), magnitudes=exact)
unary(cmd.tanh(), *spread(cmd.tanh(), 1e-4, 0.2, 5, 100), magnitudes=saturating)
routine(
    cmd.leaky_relu(),
    Case(cmd.leaky_relu(2.5), Operand((21,), few_values), smooth=False),
    magnitudes=relative,
)
routine(cmd.sigmoid(), *spread(cmd.sigmoid(), 100), magnitudes=saturating)
routine(cmd.swish(), *spread(cmd.swish(), 20), magnitudes=gated)
routine(cmd.gelu(), *spread(cmd.gelu(), 5), *spread(cmd.gelu("tanh"), 1, 20), magnitudes=gated)


def beside_one(trial):
    return saturating(trial) if trial.command.is_backward else [1]


def rectified_terms(trial):
    """The slope's gradient sums products of `dy` with the `x` below 0."""
    return [y if y is None else abs(y) for y in trial.absolute("dy").expected]


routine(
    cmd.hard_sigmoid(),
    *spread(cmd.hard_sigmoid(-0.5, 0.25), 2),
    draw=scaled(3),
    magnitudes=beside_one,
)
routine(cmd.hard_swish(), draw=scaled(3), magnitudes=relative)
routine(cmd.elu(), *spread(cmd.elu(0.3), 30), magnitudes=relative)
routine(cmd.softplus(), *spread(cmd.softplus(), 30), magnitudes=relative)
routine(cmd.mish(), *spread(cmd.mish(), 30), magnitudes=saturating)
samples(
    cmd.prelu,
    small=[Case(cmd.prelu(), (2, 3, 5), slope) for slope in [(3, 1), (2, 3, 5), ()]],
    edges=[Case(cmd.prelu(), (33, 34), (34,))],
    refused=[(Case(cmd.prelu(), (3,), (2, 3)), "slope .* must broadcast to x")],
    dtypes=NUMBERS,
    magnitudes=rectified_terms,
)
