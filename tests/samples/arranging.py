import numpy as np

from nnc import cmd
from tests.samples.record import EVERY_DTYPE, NUMBERS, Case, Operand, exact, samples, sum_of_terms

samples(
    cmd.concat,
    small=[
        Case(cmd.concat(), (5,)),
        Case(cmd.concat(1), (2, 3, 4), (2, 0, 4), (2, 1, 4)),
        Case(cmd.concat(-1), (3, 2), (3, 5)),
    ],
    edges=[Case(cmd.concat(1), (33, 17), (33, 64))],
    refused=[
        (Case(cmd.concat(), (2, 3), (2, 4)), "must match"),
        (Case(cmd.concat(1), (2, 3), (2,)), "must match"),
        (Case(cmd.concat(), (), ()), "out of range"),
        (Case(cmd.concat(), (2,), Operand((2,), dtype="int32")), "must be float32"),
    ],
    dtypes=EVERY_DTYPE,
    magnitudes=exact,
)


def moves(*small, edge, refused, magnitudes=exact, dtypes=EVERY_DTYPE):
    declaration = type(edge.command)
    samples(
        declaration,
        small=small,
        edges=[edge],
        refused=refused,
        dtypes=dtypes,
        magnitudes=magnitudes,
    )


moves(
    Case(cmd.permute([]), ()),
    Case(cmd.permute([1, 0]), (0, 3)),
    Case(cmd.permute([-1, 0, 1]), (2, 3, 4)),
    edge=Case(cmd.permute([2, 0, 1]), (3, 17, 33)),
    refused=[
        (Case(cmd.permute([0]), (2, 3)), "all 2 axes"),
        (Case(cmd.permute([0, 0]), (2, 3)), "twice"),
    ],
)
moves(
    Case(cmd.tile([]), ()),
    Case(cmd.tile([0, 2]), (2, 3)),
    Case(cmd.tile([2, 1, 3]), (2, 3, 2)),
    Case(cmd.tile([2, 1, 1, 2, 1, 1, 1, 2]), (2, 1, 2, 1, 2, 1, 1, 2)),
    edge=Case(cmd.tile([3, 17]), (33, 5)),
    refused=[(Case(cmd.tile([2]), (2, 3)), "a count for each of 2 axes")],
    magnitudes=lambda trial: sum_of_terms(trial) if trial.command.is_backward else exact(trial),
)
moves(
    Case(cmd.flip(0), (5,)),
    Case(cmd.flip(1), (2, 0)),
    Case(cmd.flip([-1, 0]), (2, 3, 4)),
    edge=Case(cmd.flip(1), (33, 35)),
    refused=[(Case(cmd.flip(2), (2, 3)), "out of range")],
)
moves(
    Case(cmd.trilu(), (4, 4)),
    Case(cmd.trilu(), (0, 3)),
    Case(cmd.trilu(False, -1), (2, 5, 3)),
    *(Case(cmd.trilu(upper, k), (3, 4)) for upper, k in [(True, 2), (True, -9), (False, 2**62)]),
    edge=Case(cmd.trilu(False, 1), (2, 33, 35)),
    refused=[(Case(cmd.trilu(), (3,)), "at least 2 axes")],
)
moves(
    Case(cmd.arange(), outputs=[(0,)]),
    Case(cmd.arange(9, -1), outputs=[(7,)]),
    Case(cmd.arange(-0.3, 0.1), outputs=[(19,)], floats_only=True),
    edge=Case(cmd.arange(2**53 + 1, 3), outputs=[(1025,)]),
    refused=[
        (Case(cmd.arange(), outputs=[(2, 2)]), "must be a vector"),
        (Case(cmd.arange(0.5), outputs=[Operand((2,), dtype="int32")]), "start must be whole"),
    ],
    dtypes=NUMBERS,
    magnitudes=lambda trial: [np.abs(trial.expected[0])],
)


def classes(shape, dtype="int64"):
    """Some lie outside a depth of 4."""
    return Operand(shape, lambda rng, *_: rng.integers(-6, 6, shape), dtype)


moves(
    Case(cmd.one_hot(4), classes((9,)), (2,)),
    Case(cmd.one_hot(0), classes((3,)), (2,)),
    Case(cmd.one_hot(4, 1), classes((5, 3), "int32"), (2,)),
    Case(cmd.one_hot(4), classes(()), (2,)),
    edge=Case(cmd.one_hot(37, 0), classes((67,)), (2,)),
    refused=[
        (Case(cmd.one_hot(4), (3,)), "int32 or int64"),
        (Case(cmd.one_hot(4), classes((3,)), (3,)), "values must have shape"),
    ],
)
