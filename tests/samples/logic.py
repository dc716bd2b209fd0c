import numpy as np

from nnc import cmd
from tests.samples.elementwise import broadcasting, routine, shared_terms
from tests.samples.record import EVERY_DTYPE, Case, Operand, exact, few_values, samples


def not_all_finite(rng, shape, dtype):
    return rng.choice([0, -1, 3e4, np.inf, -np.inf, np.nan], shape)


def neighbours(rng, shape, dtype):
    """Integers that a float could not tell apart."""
    return few_values(rng, shape, dtype) + (2**60 if dtype == "int64" else 0)


routine(cmd.isnan(), draw=not_all_finite, magnitudes=exact)
routine(
    cmd.isinf(),
    *(Case(cmd.isinf(sign, not sign), Operand((19,), not_all_finite)) for sign in (True, False)),
    draw=not_all_finite,
    magnitudes=exact,
)
for declaration in (
    cmd.equal,
    cmd.not_equal,
    cmd.less,
    cmd.less_equal,
    cmd.greater,
    cmd.greater_equal,
):
    broadcasting(declaration(), draw=neighbours, dtypes=EVERY_DTYPE, magnitudes=exact)
for declaration in (cmd.logical_and, cmd.logical_or, cmd.logical_xor):
    broadcasting(declaration(), dtypes=("bool",), magnitudes=exact)
routine(cmd.logical_not(), dtypes=("bool",), magnitudes=exact)


def choice(condition, *shapes):
    return Case(cmd.where(), Operand(condition, dtype="bool"), *shapes)


samples(
    cmd.where,
    small=[choice((3, 7), (3, 7), (3, 7)), choice((2, 1, 5), (3, 1), ()), choice((), (0, 2), (2,))],
    edges=[choice((33, 1), (33, 34), (34,))],
    refused=[
        (Case(cmd.where(), (2,), (2,), (2,)), "condition must be bool"),
        (choice((3,), (2,), (2,)), "do not broadcast"),
    ],
    dtypes=EVERY_DTYPE,
    magnitudes=shared_terms,
)
