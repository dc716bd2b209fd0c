import numpy as np

from nnc import cmd
from tests.samples.record import (
    FLOATS,
    INTEGERS,
    Case,
    Operand,
    around,
    exact,
    positive,
    samples,
    scaled,
)


def any_code(rng, shape, dtype):
    """Often one of the two extremes."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.integers(low + low // 4 - 32, high + high // 4, shape).clip(low, high)


def codes(shape, dtype="int8"):
    return Operand(shape, any_code, dtype)


def zero_points(shape, dtype="int8"):
    return Operand(shape, lambda rng, shape, dtype: rng.integers(0, 8, shape), dtype)


def scales(shape, dtype=None):
    return Operand(shape, positive, dtype)


def numbers(shape, spread=100):
    return Operand(shape, scaled(spread))


def halves(top):
    """Ties, in ranges whose scale is exactly 1, so that float32 and float64 round them alike."""

    def draw(rng, shape, dtype):
        x = rng.integers(-254, 255, shape) / 2
        x[..., ::32], x[..., 1] = -127, top
        return x

    return draw


def decoded_terms(trial):
    """In the forward only a minimum can cancel. The backward sums gradients times codes."""
    if trial.command.is_backward:
        dy, reach = np.nan_to_num(trial.named["dy"]), float(np.iinfo(trial.inputs[1].dtype).max)
        return [None, *(factor * np.abs(dy).sum() for factor in (reach, 1))]
    offset = np.abs(np.nan_to_num(trial.named.get("offset", 0), posinf=0, neginf=0))
    return [np.abs(trial.expected[0]) + 2 * np.max(offset, initial=0)]


samples(
    cmd.quantize,
    small=[
        Case(cmd.quantize(), numbers(()), scales(())),
        Case(cmd.quantize(), numbers((0, 3)), scales((3,))),
        *(
            Case(cmd.quantize(dtype=dtype), numbers((3, 5)), scales(()), zero_points((), dtype))
            for dtype in INTEGERS
            if np.dtype(dtype).itemsize <= 2
        ),
        Case(cmd.quantize(), numbers((2, 3, 4)), scales((3, 1)), zero_points((3, 1))),
        Case(cmd.quantize(group=3), numbers((2, 7)), scales((2, 3)), (2, 3)),
        Case(cmd.quantize(4, 0, 2), numbers((5, 3), 6), scales((3, 3)), zero_points(())),
        Case(cmd.quantize(4, dtype="uint8"), numbers((3, 6), 9), scales((3, 1))),
        Case(cmd.quantize(4, group=8), numbers((2, 1), 6), scales((1,))),
    ],
    edges=[
        Case(cmd.quantize(bits, group=32), numbers((3, size), 3**bits / 50), scales((3, 1)))
        for bits in (4, 8)
        for size in around(64, 1024)
    ],
    refused=[
        (Case(cmd.quantize(group=2), (2, 5), (2, 2)), r"scale must broadcast to \[2, 3\]"),
        (Case(cmd.quantize(), (2,), (), zero_points((), "uint8")), "offset must be int8"),
    ],
    converts=True,
    magnitudes=exact,
)

samples(
    cmd.dequantize,
    small=[
        Case(cmd.dequantize(), codes(()), scales(())),
        Case(cmd.dequantize(), codes((0, 3)), scales((3,))),
        Case(cmd.dequantize(), codes((3, 5), "uint8"), scales(()), codes((), "uint8")),
        Case(cmd.dequantize(), codes((2, 3, 4)), scales((3, 1)), codes((3, 1))),
        *(
            Case(cmd.dequantize(dtype=y), codes((5,), "int32"), scales((5,)), smooth=y == "float64")
            for y in FLOATS
        ),
        Case(cmd.dequantize(group=3), codes((2, 7)), scales((2, 3)), (2, 3)),
        Case(cmd.dequantize(4, 0, 2, 5), codes((3, 3)), scales((3, 3)), zero_points(())),
        Case(cmd.dequantize(4), codes((3, 3), "uint8"), scales((3, 1))),
        Case(cmd.dequantize(4, group=8, length=1), codes((2, 1)), scales((1,))),
    ],
    edges=[
        Case(
            cmd.dequantize(bits, group=32, dtype="float32"),
            codes((3, size), dtype),
            scales((3, -(-size * 8 // bits // 32)), "float16"),
            zero_points((), dtype),
        )
        for bits, dtype in [(4, "uint8"), (8, "int8")]
        for size in around(64, 1024)
    ],
    refused=[
        (Case(cmd.dequantize(), (2,), ()), "codes must be int8"),
        (Case(cmd.dequantize(4, length=3), codes((3,)), ()), "3 codes take 2 bytes"),
        (Case(cmd.dequantize(4), codes((3,), "int32"), ()), "4-bit codes must lie in"),
    ],
    converts=True,
    magnitudes=decoded_terms,
)

samples(
    cmd.dynamic_quantize,
    small=[
        *(Case(cmd.dynamic_quantize(), shape) for shape in [(), (0, 3), (2, 3, 4)]),
        Case(cmd.dynamic_quantize(), Operand((5,), positive)),
        Case(cmd.dynamic_quantize(), numbers((5,), 0)),
        Case(cmd.dynamic_quantize("int8", -1), (3, 7)),
        Case(cmd.dynamic_quantize("int8", -1), (3, 0)),
        Case(cmd.dynamic_quantize("int8", -1, 3), (2, 7)),
        Case(cmd.dynamic_quantize("uint8", 0, 2), (5, 3)),
    ],
    edges=[
        Case(command, Operand((3, size), halves(top), steady=True))
        for command, top in [
            (cmd.dynamic_quantize(), 128),
            (cmd.dynamic_quantize("int8", -1, 32), 0),
        ]
        for size in around(64, 1024)
    ],
    converts=True,
    magnitudes=exact,
)


def integer_product(command, left, right, left_offset=None, right_offset=None, first="uint8"):
    offsets = [(left_offset, first), (right_offset, "int8")]
    offsets = [None if shape is None else codes(shape, dtype) for shape, dtype in offsets]
    return Case(command, codes(left, first), codes(right), *offsets)


samples(
    cmd.gemm_integer,
    small=[
        integer_product(cmd.gemm_integer(), (3, 4), (4, 5)),
        integer_product(cmd.gemm_integer(), (2, 3, 4), (4, 5), (3, 1), (5,)),
        integer_product(cmd.gemm_integer(), (4,), (4,), (), (), "int8"),
        integer_product(cmd.gemm_integer(), (3, 0), (0, 2), ()),
    ],
    edges=[
        integer_product(cmd.gemm_integer(), (7, depth), (depth, 19), (), (19,))
        for depth in around(4, 2048)
    ],
    refused=[(Case(cmd.gemm_integer(), (2, 2), (2, 2)), "a must be int8 or uint8")],
    dtypes=["uint8", "int8"],
    converts=True,
    magnitudes=exact,
)

samples(
    cmd.convolution_integer,
    small=[
        integer_product(cmd.convolution_integer(), (2, 3, 5), (4, 3, 2)),
        integer_product(
            cmd.convolution_integer(2, 1, groups=2), (1, 4, 5, 6), (6, 2, 3, 3), (), (6, 1, 1, 1)
        ),
        integer_product(
            cmd.convolution_integer(1, "same", 2, layout="nhwc"), (1, 5, 5, 2), (3, 2, 2, 2), ()
        ),
    ],
    edges=[integer_product(cmd.convolution_integer(1, 1), (1, 65, 14, 14), (33, 65, 3, 3), (), ())],
    dtypes=["uint8", "int8"],
    converts=True,
    magnitudes=exact,
)
