from nnc import cmd
from tests.samples.record import EVERY_DTYPE, Case, around, exact, samples, sum_of_terms


def window(source, shape, strides, offset=0):
    return Case(cmd.strided_copy(shape, strides, offset), source)


samples(
    cmd.strided_copy,
    small=[
        window((), (), ()),
        window((3, 4), (), (), 7),
        window((3, 4), (2, 2), (4, 2), 1),
        window((3, 4), (4, 3), (-1, -4), 11),
        window((7,), (5, 3), (1, 1)),
        window((2, 3), (4, 3, 2), (0, 1, 0), 2),
        window((4, 4), (2, 3, 2, 2), (4, 1, 4, -1), 1),
        window((3, 4), (3, 3), (2, 3)),
        window((3, 4), (0, 5), (9, 9), -1),
    ],
    edges=[window((size + 4,), (size, 5), (1, 1)) for size in around(8, 16, 1024)],
    large=[window((515, 517), (513, 515, 3, 3), (517, 1, 517, 1))],
    refused=[
        (window((3, 4), (2, 2), (4, 1), 7), "reaches elements 7 to 12"),
        (window((3, 4), (2,), (-1,)), "reaches elements -1 to 0"),
    ],
    dtypes=EVERY_DTYPE,
    magnitudes=lambda trial: sum_of_terms(trial) if trial.command.is_backward else exact(trial),
)


def terms(shape, *windows):
    shapes, strides, offsets = zip(*windows, strict=True)
    return Case(cmd.strided_sum(shape, strides, offsets), *shapes)


samples(
    cmd.strided_sum,
    small=[
        terms((), ((), (), 0)),
        terms((3, 4), ((4,), (1,), 8), ((4,), (1,), 0)),
        terms((3, 4), ((3,), (4,), 1), ((2, 4), (4, -1), 7), ((), (), 5)),
        terms((7,), ((5, 3), (1, 1), 0), ((2, 7), (0, 1), 0), ((0, 2), (1, 1), 0)),
    ],
    edges=[terms((size + 1,), ((size,), (1,), 0), ((size,), (1,), 1)) for size in around(8, 1024)],
    large=[terms((515, 517), ((514, 517), (517, 1), 517), ((515, 258), (517, 2), 1))],
    refused=[
        (terms((3, 4), ((2,), (1,), 0), ((2, 2), (4, 1), 7)), "reaches elements 7 to 12"),
        (Case(cmd.strided_sum((4,), [(1,)], [0]), (2,), (2,)), "one x for each of 1 offsets"),
    ],
    magnitudes=sum_of_terms,
)
