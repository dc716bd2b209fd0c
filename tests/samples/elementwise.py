import numpy as np

from nnc import cmd
from tests.samples.record import (
    EVERY_DTYPE,
    NUMBERS,
    Case,
    Operand,
    around,
    exact,
    few_values,
    noise,
    positive,
    relative,
    samples,
    scaled,
    sum_of_terms,
)

SMALL_SHAPES = [(), (1,), (7,), (3, 5), (2, 1, 3, 4), (2, 1, 2, 1, 2, 2, 1, 3), (0,), (3, 0, 2)]
# Vectors, tiles of 1024 elements, tasks, and transpositions of 16 by 16.
EDGE_SHAPES = [
    *((size,) for size in around(4, 8, 16, 32, 64, 1024)),
    *[(16385,), (65537,), (15, 17), (16, 16), (33, 31), (3, 1025), (1025, 3), (5, 67, 129)],
]
LARGE_SHAPE = (3, 515, 517)

SMALL_PAIRS = [
    *((shape, shape) for shape in SMALL_SHAPES),
    *[((), (2, 3)), ((4, 1), (1, 5)), ((2, 3, 4), (3, 1)), ((0, 3), (1, 3)), ((1,), (2, 0))],
]
EDGE_PAIRS = [
    *((shape, shape) for shape in EDGE_SHAPES),
    *[((1031, 17), (17,)), ((17, 1), (17, 1031)), ((70001,), ()), ((9, 33, 8, 9), (33, 1, 1))],
]


def unary(command, *further, **fields):
    samples(
        type(command),
        small=[*(Case(command, shape) for shape in SMALL_SHAPES), *further],
        edges=[Case(command, shape) for shape in EDGE_SHAPES],
        large=[Case(command, LARGE_SHAPE)],
        **fields,
    )


def routine(command, *further, draw=noise, **fields):
    """Few shapes, for a formula on the loop that other commands try on many."""
    samples(
        type(command),
        small=[*(Case(command, Operand(shape, draw)) for shape in [(), (2, 19)]), *further],
        edges=[Case(command, Operand((3, 341), draw))],
        **fields,
    )


def binary(plain, *variants):
    commands = [plain, *variants]
    samples(
        type(plain),
        small=[
            *(Case(commands[i % len(commands)], *pair) for i, pair in enumerate(SMALL_PAIRS)),
            Case(plain.replace(alpha=-0.3), (3, 5), (5,), floats_only=True),
        ],
        edges=[Case(commands[i % len(commands)], *pair) for i, pair in enumerate(EDGE_PAIRS)],
        large=[Case(plain, LARGE_SHAPE, (515, 1))],
        refused=[
            (Case(plain, (2, 3), (2,)), "do not broadcast"),
            (Case(plain.replace(alpha=0.5), *[Operand((2,), dtype="int32")] * 2), "must be whole"),
        ],
        dtypes=NUMBERS,
        magnitudes=sum_of_terms,
    )


binary(cmd.add(), cmd.add(alpha=3, beta=-2), cmd.add(beta=-1))
binary(cmd.mul(), cmd.mul(alpha=-3))
unary(
    cmd.scalar_mul(-3),
    Case(cmd.scalar_mul(0), (5,)),
    Case(cmd.scalar_mul(0.1), (5,), floats_only=True),
    dtypes=NUMBERS,
    magnitudes=relative,
)
routine(cmd.ewexp(), Case(cmd.ewexp(), Operand((19,), scaled(2, -8))), magnitudes=relative)
for command in (cmd.ewsqrt(), cmd.ewlog()):
    routine(command, Case(command, (19,), smooth=False), draw=positive, magnitudes=relative)
routine(
    cmd.clamp(0, 1),
    Case(cmd.clamp(min=0), Operand((19,), few_values), smooth=False),
    Case(cmd.clamp(-(2**40), 1), (19,)),
    Case(cmd.clamp(max=-0.25), (19,), floats_only=True),
    refused=[
        (Case(cmd.clamp(0.5), Operand((2,), dtype="int32")), "min must be whole"),
        (Case(cmd.clamp(256), Operand((2,), dtype="uint8")), "no uint8 lies between"),
    ],
    dtypes=EVERY_DTYPE,
    magnitudes=exact,
)


def broadcasting(command, *further, draw=noise, **fields):
    def case(*shapes):
        return Case(command, *(Operand(shape, draw) for shape in shapes))

    samples(
        type(command),
        small=[case((3, 6), (3, 6)), case((3, 1, 4), (2, 4)), case((0, 2), (2,)), *further],
        edges=[case((33, 34), (34,))],
        **fields,
    )


def complex_terms(trial):
    """Each part of a complex product is summed from parts of both kinds."""
    pairs = [
        np.reshape(abs(x), (*x.shape[:-1], x.shape[-1] // 2, 2))
        for x in trial.inputs
        if x is not None
    ]
    sizes = iter((pair.sum(-1, keepdims=True) * [1, 0]).astype(np.float64) for pair in pairs)
    inputs = [None if x is None else next(sizes).reshape(x.shape) for x in trial.inputs]
    return [
        y if y is None else y[..., ::2].repeat(2, -1) for y in trial.replace(inputs=inputs).expected
    ]


def unsigned_terms(trial):
    return [None if y is None else abs(y) for y in sum_of_terms(trial)]


def shared_terms(trial):
    return trial.absolute("dy").expected if trial.command.is_backward else exact(trial)


broadcasting(
    cmd.cmul(),
    refused=[
        (Case(cmd.cmul(), *pair), "even length") for pair in [((3,), (3,)), ((2,), (1,)), ((), ())]
    ],
    magnitudes=complex_terms,
)
for command in (cmd.ewsum(), cmd.ewprod()):
    broadcasting(
        command,
        Case(command, (5,)),
        Case(command, (), (2, 1), Operand((5,), few_values), Operand((2, 5), few_values)),
        refused=[(Case(command, (2,), (), (3,)), "do not broadcast")],
        dtypes=NUMBERS,
        magnitudes=sum_of_terms,
    )
broadcasting(
    cmd.ewdiv(),
    Case(cmd.ewdiv(), None, Operand((7,), positive)),
    draw=positive,
    magnitudes=unsigned_terms,
)
for command in (cmd.min(), cmd.max()):
    broadcasting(
        command,
        Case(command, Operand((3, 7), few_values), Operand((7,), few_values), smooth=False),
        dtypes=EVERY_DTYPE,
        magnitudes=shared_terms,
    )


def filled(shape, mask_shape, mask_dtype, floats_only=False, **params):
    mask = Operand(mask_shape, few_values, mask_dtype)
    return Case(cmd.masked_fill(**params), shape, mask, floats_only=floats_only)


samples(
    cmd.masked_fill,
    small=[
        filled((3, 7), (3, 7), "bool"),
        filled((2, 3, 7), (3, 1), "float32", value=5),
        filled((19,), (19,), "int64", value=1, equals=-1),
        filled((19,), (19,), "float16", value=-0.5, equals=0, floats_only=True),
        filled((7,), (7,), "int8", equals=0.5),
        *(filled((7,), (7,), dtype) for dtype in ("bfloat16", "float64", "uint8", "int32")),
    ],
    edges=[filled((3, 33, 33), (33, 33), "bool", value=9)],
    refused=[
        (filled((3,), (2, 3), "bool"), "must broadcast to x"),
        (Case(cmd.masked_fill(-1), *[Operand((2,), dtype="uint8")] * 2), "out of range"),
    ],
    dtypes=EVERY_DTYPE,
    magnitudes=exact,
)
