"""Commands whose outputs do not have the dtype of their inputs."""

from nnc import cmd
from tests.samples.record import EVERY_DTYPE, Case, Operand, around, exact, samples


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
        for size, dtype in zip(around(16, 64, 1024), EVERY_DTYPE, strict=True)
    ],
    large=[converted((1031, 1033), "bfloat16")],
    refused=[(Case(cmd.datatype_conversion(), (3,), outputs=[(2,)]), "must have shape")],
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
