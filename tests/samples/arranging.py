from nnc import cmd
from tests.samples.record import EVERY_DTYPE, Case, Operand, exact, samples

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
