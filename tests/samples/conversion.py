"""Commands whose outputs do not have the dtype of their inputs."""

from nnc import DType, cmd
from tests.samples.record import EVERY_DTYPE, Case, Operand, around, exact, noise, samples


def convertible(rng, shape, dtype):
    """Within the range of every dtype."""
    return rng.uniform(0, 127, shape) * rng.integers(2, size=shape)


def converted(shape, dtype):
    return Case(
        cmd.datatype_conversion(dtype), Operand(shape, convertible), smooth=dtype == "float64"
    )


samples(
    cmd.datatype_conversion,
    small=[
        *(converted(shape, "float64") for shape in [(), (0, 3), (2, 3, 4)]),
        *(converted((3, 7), dtype) for dtype in EVERY_DTYPE),
    ],
    edges=[
        converted((3, size), dtype)
        for size, dtype in zip([1, *around(16, 32, 64, 1024)], EVERY_DTYPE, strict=True)
    ],
    large=[converted((1031, 1033), "bfloat16")],
    refused=[(Case(cmd.datatype_conversion(), (3,), outputs=[(2,)]), "must have shape")],
    dtypes=EVERY_DTYPE,
    converts=True,
    magnitudes=exact,
)


def reinterpreted(shape, source, target):
    # The highest bit of a float's exponent stays clear, so that no result is NaN.
    def draw(rng, shape, dtype):
        values = noise(rng, shape, dtype)
        return values >> 2 if "uint" in dtype else values

    return Case(cmd.bitcast(target), Operand(shape, draw, source), smooth=False)


samples(
    cmd.bitcast,
    small=[
        reinterpreted((2, 3, 4), "int64", "uint64"),
        reinterpreted((), "float32", "int32"),
        reinterpreted((0, 3), "float64", "int64"),
        reinterpreted((3, 7), "float16", "uint16"),
        reinterpreted((19,), "bool", "int8"),
        *(reinterpreted((19,), f"uint{8 * DType(y).itemsize}", y) for y in EVERY_DTYPE),
    ],
    edges=[reinterpreted((3, 341), "bfloat16", "int16")],
    refused=[(reinterpreted((3,), "int32", "int64"), "as wide as int32")],
    dtypes=EVERY_DTYPE,
    converts=True,
    magnitudes=exact,
)

samples(
    cmd.compression_lssc,
    small=[Case(cmd.compression_lssc(), shape) for shape in [(1, 1), (0, 5), (4, 8), (2, 3, 5, 7)]],
    edges=[Case(cmd.compression_lssc(), (70, size)) for size in around(64)],
    dtypes=["float16"],
    converts=True,
    magnitudes=exact,
)

samples(
    cmd.detach,
    small=[Case(cmd.detach(), shape) for shape in [(), (0, 3), (2, 3, 4)]],
    edges=[Case(cmd.detach(), (3, size)) for size in around(64)],
    dtypes=EVERY_DTYPE,
    magnitudes=exact,
)

samples(
    cmd.noop,
    small=[Case(cmd.noop())],
    edges=[Case(cmd.noop())],
    dtypes=EVERY_DTYPE,
    magnitudes=exact,
)
