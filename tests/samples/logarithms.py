import numpy as np

from nnc import cmd
from tests.samples.normalization import masked
from tests.samples.record import Case, Operand, samples, scaled


def log_softmax_terms(trial):
    if not trial.command.is_backward:
        (y,) = trial.expected
        # Near 0, y is the sum of the other powers, whose exponents are about log |y|.
        return [abs(y) * (2 + np.clip(-np.log(abs(y)), 0, 1000))]
    dy, y = abs(trial.named["dy"]), trial.named["y"]
    return [dy + np.exp(y) * dy.sum(trial.command.forward.axis, keepdims=True)]


def logsumexp_terms(trial):
    """A rounding of an exponent is a relative error of the power, in proportion to its size."""
    (y,), x = trial.expected, trial.named["x"]
    if not trial.command.is_backward:
        return [abs(y) + np.log(2 + x.size)]
    top = x.max(trial.command.forward.axes(x.ndim), keepdims=True, initial=-np.inf)
    return [abs(y) * np.minimum(np.log(2 + x.size) + top - x, 1000)]


for declaration, magnitudes, further in [
    (cmd.log_softmax, log_softmax_terms, []),
    (cmd.reduce_logsumexp, logsumexp_terms, [Case(cmd.reduce_logsumexp([0, 2], False), (2, 3, 4))]),
]:
    samples(
        declaration,
        small=[
            *(Case(declaration(-1), shape) for shape in [(7,), (0, 3), (3, 0)]),
            Case(declaration(1), (3, 4, 5)),
            Case(declaration(1), Operand((3, 37), scaled(60, -1000))),
            Case(declaration(1), Operand((3, 37), masked), smooth=False),
            *further,
        ],
        edges=[Case(declaration(axis), (33, 1025)) for axis in (0, 1)],
        refused=[(Case(declaration(2), (2, 3)), "axis 2")],
        magnitudes=magnitudes,
    )
