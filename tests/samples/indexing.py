import numpy as np

from nnc import cmd
from tests.samples.record import EVERY_DTYPE, Case, Operand, exact, few_values, noise, samples


def indices(shape, sizes, dtype="int64"):
    """`sizes` has the length of the indexed axis, or that of each in a tuple."""
    sizes = np.array(sizes)
    # A tuple that repeats one of its entries could leave the range of another.
    return Operand(shape, lambda rng, *_: rng.integers(-sizes, sizes, shape), dtype, sizes.ndim > 0)


def listed(*values):
    return Operand(np.shape(values), lambda *_: np.array(values), "int64")


def summed_picks(trial):
    """The command itself on absolute values, where it sums or multiplies."""
    reduction = trial.command.params.get("reduction")
    if reduction in ("add", "mul"):
        return [y if y is None else abs(y) for y in trial.absolute().expected]
    return trial.absolute("dy").expected if trial.command.is_backward else exact(trial)


# The shape of x, the axis or the batch axes, and the indices.
ELEMENTS = [
    ((5,), 0, indices((9,), 5, "int32")),
    ((3, 4), 0, indices((6, 4), 3)),
    ((3, 4, 5), -1, indices((2, 3, 7), 5)),
    ((3, 4, 2), 1, indices((3, 0, 2), 4)),
    ((37, 35), 0, indices((41, 33), 37)),
    ((130, 70), 1, indices((129, 67), 70)),
]
TUPLES = [
    ((3, 4), 0, indices((7, 2), (3, 4), "int32")),
    ((3, 2, 5), 0, indices((2, 3, 1), (3,))),
    ((3, 4), 0, indices((2,), (3, 4))),
    ((2, 3), 0, indices((2, 0), 1)),
    ((3, 2), 0, indices((0, 1), (3,))),
    ((9, 7, 35), 0, indices((5, 29, 2), (9, 7))),
]
BAD_ELEMENTS = [
    ((3, 2), listed([0, 3]), r"indices must lie in \[-3, 3\)", (1, 2)),
    ((3, 2), listed([-4, 0]), r"indices must lie in \[-3, 3\)", (1, 2)),
    ((3, 2), listed([0, 0, 0]), "must fit within x", (1, 3)),
    ((3, 2), Operand((1, 2)), "indices must be int32 or int64", (1, 2)),
]
BAD_TUPLES = [
    ((3, 2), listed([2, 2]), r"indices must lie in \[-2, 2\)", (1,)),
    ((3, 0), listed([3]), r"indices must lie in \[-3, 3\)", (1, 0)),
    ((3, 2), listed([0, 0, 0]), "at most 2", (1,)),
]


def gathers(declaration, rows, bad, *further):
    cases = [Case(declaration(axis), shape, picks) for shape, axis, picks in rows]
    samples(
        declaration,
        small=[*cases[:-2], *further],
        edges=cases[-2:],
        refused=[(Case(declaration(), x, i, outputs=[y]), text) for x, i, text, y in bad],
        dtypes=EVERY_DTYPE,
        magnitudes=summed_picks,
    )


def scatters(declaration, gather, rows, bad):
    def case(row, reduction, draw=noise):
        shape, axis, picks = row
        placed = {"axis": axis} if "axis" in declaration.parameters else {}
        updates = Operand(gather(axis).picked_shape(shape, picks.shape), draw)
        command = declaration(reduction=reduction, **placed)
        is_smooth = draw is noise or reduction == "mul"
        return Case(command, Operand(shape, draw), picks, updates, smooth=is_smooth)

    samples(
        declaration,
        small=[
            *(case(row, ("none", "add")[index % 2]) for index, row in enumerate(rows[:-1])),
            *(case(rows[1], reduction) for reduction in ("mul", "min")),
            *(case(rows[0], reduction, few_values) for reduction in ("mul", "max")),
        ],
        edges=[case(rows[-1], "none"), case(rows[-1], "add")],
        refused=[
            *((Case(declaration(), x, i, y, outputs=[x]), text) for x, i, text, y in bad),
            (Case(declaration(), (3, 1), listed([0]), (2,)), "updates must have shape"),
        ],
        dtypes=EVERY_DTYPE,
        magnitudes=summed_picks,
    )


gathers(cmd.gather_elements, ELEMENTS, BAD_ELEMENTS)
gathers(
    cmd.gather_nd, TUPLES, BAD_TUPLES, Case(cmd.gather_nd(1), (2, 3, 4), indices((2, 5, 1), (3,)))
)
scatters(cmd.scatter_elements, cmd.gather_elements, ELEMENTS[:-1], BAD_ELEMENTS)
scatters(cmd.scatter_nd, cmd.gather_nd, TUPLES, BAD_TUPLES)

samples(
    cmd.top_k,
    small=[
        Case(cmd.top_k(3), (2, 7)),
        Case(cmd.top_k(5, 0, largest=False), (5, 3)),
        Case(cmd.top_k(4, 1), Operand((2, 9, 2), few_values), smooth=False),
        Case(cmd.top_k(2, largest=False), Operand((9,), few_values), smooth=False),
        Case(cmd.top_k(0), (2, 3)),
    ],
    edges=[
        Case(cmd.top_k(7), (2, 33001)),
        Case(cmd.top_k(5, largest=False), Operand((33001,), few_values)),
        Case(cmd.top_k(67, 0), (131, 3)),
        Case(cmd.top_k(2501), (2501,)),
    ],
    refused=[(Case(cmd.top_k(4), (2, 3)), "fewer than 4 values")],
    dtypes=EVERY_DTYPE,
    magnitudes=exact,
)
