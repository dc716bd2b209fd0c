import numpy as np

from nnc import cmd
from tests.samples.elementwise import EDGE_SHAPES, LARGE_SHAPE, SMALL_SHAPES
from tests.samples.record import (
    EVERY_DTYPE,
    Case,
    Operand,
    around,
    exact,
    samples,
    sum_of_terms,
)


def selection(shape, axis, picks, dtype="int64"):
    size, blends = shape[axis], "float" in dtype

    def draw(rng, shape, dtype):
        # Eighths are exact in every float, so no index is rounded up to the size.
        return rng.integers(0, 8 * size, shape) / 8 if blends else rng.integers(-size, size, shape)

    return Case(cmd.index_select(axis), shape, Operand(picks, draw, dtype), floats_only=blends)


def with_index(value, dtype):
    """A selection from 5 rows whose last index is `value`."""
    indices = Operand((3,), lambda *_: np.array([0, 1, value]), dtype)
    return Case(cmd.index_select(), (5, 2), indices, outputs=[(3, 2)])


def blended_or_summed(trial):
    moves = not trial.command.is_backward and trial.named["indices"].dtype.kind == "i"
    return exact(trial) if moves else sum_of_terms(trial)


BAD_INDICES = [
    *[(5, "int32"), (-6, "int32"), (2**32, "int64"), (-(2**63), "int64")],
    *[(5, "float16"), (-0.5, "bfloat16"), (np.nan, "float32"), (np.inf, "float64")],
]

samples(
    cmd.index_select,
    small=[
        selection((5,), 0, ()),
        selection((5,), 0, (5,), "int32"),
        selection((4, 3), 0, (9,)),
        selection((2, 4, 3), 1, (2, 3), "int32"),
        selection((2, 3, 4), -1, (5,)),
        selection((2, 1, 3, 2, 1, 2), 2, (2, 1, 2)),
        selection((4, 3), 0, (0,)),
        selection((0, 3), 1, (2,)),
        selection((1, 3), 0, (4,), "float16"),
        selection((3, 4), -1, (2, 3), "bfloat16"),
        selection((5, 3), 0, (9,), "float32"),
        selection((2, 5, 3), 1, (), "float64"),
    ],
    edges=[
        *(selection((11, width), 0, (13,)) for width in around(4, 8, 16, 32, 64, 1024)),
        *(selection((11, width), 0, (13,), "float32") for width in around(8, 16, 1024)),
        *(selection((3, 50), 1, (count,), "int32") for count in around(8, 16, 1024)),
        selection((1000,), 0, (70001,)),
        selection((3, 33), 0, (2003,)),
        selection((5, 67), 0, (3001,)),
        selection((9001, 2), 0, (50,)),
        selection((50021, 3), 0, (101,)),
        selection((3001, 37), 0, (9001,)),
        selection((67, 29, 5), 1, (17, 13), "float64"),
    ],
    large=[selection((5003, 259), 0, (64, 67)), selection((259, 1031), 1, (4099,), "float32")],
    refused=[
        *((with_index(*bad), "ind(ex|ices)") for bad in BAD_INDICES),
        (with_index(0, "uint8"), "indices must be int32 or int64"),
        (Case(cmd.index_select(), Operand((5,), dtype="int32"), (2,)), "x must be a float"),
        (Case(cmd.index_select(), (), Operand((2,), dtype="int32")), "out of range"),
    ],
    dtypes=EVERY_DTYPE,
    magnitudes=blended_or_summed,
)

samples(
    cmd.set,
    small=[
        *(Case(cmd.set(index), outputs=[shape]) for index, shape in enumerate(SMALL_SHAPES)),
        Case(cmd.set(127), outputs=[(2, 3), (), (2, 3)]),
        *(Case(cmd.set(v), outputs=[(5,)], floats_only=True) for v in (-0.1, 1e9, -np.inf, np.nan)),
    ],
    edges=[Case(cmd.set(3), outputs=[shape]) for shape in EDGE_SHAPES],
    large=[Case(cmd.set(3), outputs=[LARGE_SHAPE])],
    dtypes=EVERY_DTYPE,
    magnitudes=exact,
)

samples(
    cmd.transpose,
    small=[
        Case(cmd.transpose(), (3, 4)),
        Case(cmd.transpose(0, -1), (2, 3, 4)),
        Case(cmd.transpose(0, 0), (5,)),
        Case(cmd.transpose(2, 0), (2, 0, 3, 1)),
    ],
    edges=[Case(cmd.transpose(), (2, size, 67)) for size in (7, 16, 65)],
    refused=[(Case(cmd.transpose(), (4,)), "axis -2 is out of range")],
    dtypes=EVERY_DTYPE,
    magnitudes=exact,
)

samples(
    cmd.format_transform,
    small=[
        Case(cmd.format_transform(), (2, 3, 4, 5)),
        Case(cmd.format_transform("nhwc", "chwn"), (2, 3, 4)),
        Case(cmd.format_transform("chwn", "nchw"), (2, 3, 1, 2, 4)),
        Case(cmd.format_transform("nhwc", "nhwc"), (2, 0, 3)),
    ],
    edges=[Case(cmd.format_transform(), (2, channels, 9, 7)) for channels in (3, 16, 65)],
    refused=[(Case(cmd.format_transform(), (2, 2)), "rank 3 to 5")],
    dtypes=EVERY_DTYPE,
    magnitudes=exact,
)

samples(
    cmd.pad,
    small=[
        Case(cmd.pad([[1, 0], [2, 3]], value=7), (3, 4)),
        Case(cmd.pad([[0, 2]], value=-1.5), (3,), floats_only=True),
        Case(cmd.pad([[1, 1], [0, 0]]), (0, 2)),
        Case(cmd.pad([], "reflect"), ()),
        Case(cmd.pad([[2, 1], [3, 4], [0, 1]], "replicate"), (2, 1, 3)),
        Case(cmd.pad([[2, 2], [0, 0], [1, 3]], "reflect"), (3, 1, 4)),
        Case(cmd.pad([[0, 0], [1, 1]], "reflect"), (0, 2)),
        Case(cmd.pad([[1, 0], [7, 11]], "wrap"), (3, 2)),
    ],
    edges=[
        Case(cmd.pad([[0, 0], [3, 17], [16, 1]], mode), (2, 19, 65))
        for mode in ("constant", "replicate", "reflect", "wrap")
    ],
    refused=[
        (Case(cmd.pad([[1, 1]]), (2, 2)), "a pair for each of 2 axes"),
        (Case(cmd.pad([[0, 2]], "reflect"), (2,)), "at least 3 to reflect by 2"),
        (Case(cmd.pad([[1, 0]], "replicate"), (0,)), "at least 1 to replicate"),
        (Case(cmd.pad([[1, 0]], value=300), Operand((2,), dtype="uint8")), "out of range"),
    ],
    dtypes=EVERY_DTYPE,
    magnitudes=lambda trial: sum_of_terms(trial) if trial.command.is_backward else exact(trial),
)
