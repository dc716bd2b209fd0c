import itertools

from nnc import cmd
from tests.samples.record import Case, around, samples, sum_of_terms

FLAGS = list(itertools.product([False, True], repeat=2))


def product(rows, depth, columns, variant=0):
    """`variant` picks among the transpositions and the shapes of bias."""
    flip_a, flip_b = FLAGS[variant % 4]
    a, b = (rows, depth)[:: -1 if flip_a else 1], (depth, columns)[:: -1 if flip_b else 1]
    bias = [None, (columns,), (rows, 1), (rows, columns), ()][variant % 5]
    return Case(cmd.gemm(flip_a, flip_b), a, b, bias)


EDGES = [
    # Register tiles of 6 rows by 1 to 4 vectors.
    *zip(itertools.cycle(around(6, 12)), itertools.cycle([1, 3, 9, 17]), around(8, 16, 32, 48, 64)),
    # Blocks of depth and of columns.
    *((13, depth, 19) for depth in around(128, 256, 512)),
    *((7, 5, columns) for columns in around(128, 256, 512)),
    *[(97, 300, 131), (259, 33, 70), (1025, 7, 17)],
    # Skinny products, in every transposition.
    *((rows, 259, 67) for rows in (1, 1, 1, 1, 2, 3, 4, 5)),
    *((67, 259, columns) for columns in (1, 1, 1, 1, 2, 3, 4, 5)),
    *[(1, 300, 1031), (1031, 300, 1), (1, 1, 100), (100, 1, 1)],
    # One row against more columns than its sums have room for, in every transposition.
    *((1, 19, columns) for columns in (4099, 4096, 8207, 1029)),
    # Depth that is split among tasks.
    *[(7, 8191, 9), (7, 8192, 9), (7, 8193, 17), (1, 40001, 1), (2, 20011, 3), (13, 16385, 5)],
]

samples(
    cmd.gemm,
    small=[
        *(product(3, 4, 5, variant) for variant in range(5)),
        *(product(*sizes, 1) for sizes in [(1, 1, 1), (0, 3, 2), (2, 0, 3), (2, 3, 0), (7, 9, 18)]),
        Case(cmd.gemm(), (4,), (4,), ()),
        Case(cmd.gemm(transpose_a=True), (4,), (2, 4, 3), (3,)),
        Case(cmd.gemm(transpose_b=True), (2, 3, 4), (4,), (2, 1)),
        Case(cmd.gemm(), (4, 4), (4, 4), (4, 4)),
        Case(cmd.gemm(), (2, 3, 4), (4, 5), (2, 1, 5)),
        Case(cmd.gemm(transpose_a=True), (4, 3), (2, 4, 5)),
        Case(cmd.gemm(transpose_b=True), (2, 1, 3, 4), (3, 5, 4), (3, 1, 1)),
        Case(cmd.gemm(), (0, 3, 4), (1, 4, 5), (5,)),
        Case(cmd.gemm(), (2, 1, 2, 1, 2, 1, 2, 3), (2, 1, 2, 1, 2, 3, 2)),
    ],
    edges=[
        *(product(*sizes, variant) for variant, sizes in enumerate(EDGES)),
        Case(cmd.gemm(), (5, 3, 13, 33), (5, 3, 33, 17)),
        Case(cmd.gemm(transpose_b=True), (9, 31, 65), (67, 65), (67,)),
        Case(cmd.gemm(), (31, 65), (9, 65, 19), (31, 1)),
        Case(cmd.gemm(), (300, 2, 3), (300, 3, 2)),
    ],
    large=[product(523, 771, 1031, 1), product(1, 2051, 2053, 1), product(67, 70001, 35, 2)],
    refused=[
        (Case(cmd.gemm(), (2, 3), (4, 2)), "inner sizes"),
        (Case(cmd.gemm(), (), (1,)), "an axis each"),
        (Case(cmd.gemm(), (2, 3, 4), (3, 4, 5)), "batch axes"),
        (Case(cmd.gemm(), (2, 3), (3, 4), (1, 2, 4)), "bias must broadcast"),
    ],
    magnitudes=sum_of_terms,
)
