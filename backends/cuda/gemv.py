"""Plans products of a few rows with a weight matrix, which the kernel reads as it is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nnc.backends.axes import DTYPE_CODES, Axis, axes_of, coalesce, single
from nnc.backends.cuda.maps import REAL, opcode
from nnc.backends.lowering.primitives import Epilogue, compute_dtype
from nnc.backends.region import Region
from nnc.native import lib

if TYPE_CHECKING:
    from nnc.backends.cuda.builder import CudaBuilder

Y, X, W = range(3)
GROUP = lib.NNC_CUDA_GEMV_GROUP
# Each of a warp's lanes then adds no more terms in a row than cuBLAS is given.
_DEEPEST = 32 * 4096
# A column occupies a warp, so with fewer the card would be nearly idle during a long sum.
_FEWEST_COLUMNS = 16


class Shape(NamedTuple):
    """The axes of a product. Their strides are those of y, x, w and the addends."""

    rows: Axis
    columns: Axis
    depth: Axis

    @staticmethod
    def of(c: Region, a: Region, b: Region, epilogue: Epilogue) -> Shape | None:
        """Returns None unless the kernel suits this contraction, in which `b` is the weight."""
        operands = [c, a, b, *epilogue.addends]
        rows, columns, depth = roles = list[Axis](), list[Axis](), list[Axis]()
        for axis in axes_of(list(map(max, c.shape, a.shape, b.shape)), operands):
            in_y, in_x, in_w = axis.strides[:3]
            if in_y and in_x and in_w:
                return None
            (depth if not in_y else columns if in_w else rows).append(axis)
        merged = [coalesce(axes, by=by) for axes, by in zip(roles, (Y, Y, X), strict=True)]
        if any(len(axes) > 1 for axes in merged) or compute_dtype(c.dtype) is not REAL:
            return None
        shape = Shape(*(axes[0] if axes else single(len(operands)) for axes in merged))
        suits = (
            shape.rows.size <= lib.NNC_CUDA_GEMV_ROWS
            and _FEWEST_COLUMNS <= shape.columns.size < 2**31
            and shape.depth.size % GROUP == 0
            and shape.depth.size <= _DEEPEST
            and shape.depth.strides[X] == a.dtype.itemsize
        )
        return shape if suits else None


class Weight(NamedTuple):
    """Matrices of [column, depth]. The scale and the offset have one entry for each `group`."""

    bits: int
    numbers: Region
    scale: Region | None = None
    offset: Region | None = None
    group: int = GROUP


def emit_floats(builder: CudaBuilder, c: Region, a: Region, b: Region, epilogue: Epilogue) -> bool:
    """Emits a product with a constant weight, or returns False if cuBLAS suits it better."""
    shape = Shape.of(c, a, b, epilogue) if builder.is_constant(b) else None
    if not shape or shape.depth.strides[W] != b.dtype.itemsize:
        return False
    strides = (shape.columns.strides[W] // b.dtype.itemsize, 1)
    weight = Weight(
        8 * b.dtype.itemsize, b.strided((shape.columns.size, shape.depth.size), strides)
    )
    emit(builder, shape, c, a, weight, epilogue)
    return True


def emit(
    builder: CudaBuilder, shape: Shape, y: Region, x: Region, weight: Weight, epilogue: Epilogue
) -> None:
    addends, activation = epilogue
    rows, columns, depth = shape
    result = y
    # The kernel applies only formulas without scalars.
    code = opcode(activation.formula) if activation and not activation.scalars else None
    if activation and not code:
        result = builder.scratch((rows.size, columns.size), REAL)
    matrices = [weight.numbers, weight.scale, weight.offset]

    def strides(axis: Axis, side: int, of_result: int) -> Sequence[int]:
        first = axis.strides[Y] if result is y else of_result * REAL.itemsize
        own = [each.strides[side] * each.dtype.itemsize if each else 0 for each in matrices]
        return [first, axis.strides[X], *own, *axis.strides[W + 1 :]]

    operands = [result, x, *matrices, *addends]
    fields: dict[str, object] = {
        "rows": rows.size,
        "columns": columns.size,
        "depth": depth.size,
        "group": weight.group,
        "row_strides": strides(rows, 1, columns.size),
        "column_strides": strides(columns, 0, 1),
        "dtypes": [DTYPE_CODES[region.dtype if region else REAL] for region in operands],
        "activation": code or lib.NNC_CUDA_OP_none,
    }
    kernel = f"gemv_{weight.bits}"
    builder.launch_joinable(kernel, "nnc_cuda_gemv", fields, operands, lib.NNC_CUDA_GEMVS)
    if activation and result is not y:
        steps = [axis.strides[Y] // y.dtype.itemsize for axis in (rows, columns)]
        builder.map(
            activation.formula, y.strided(result.shape, steps), [result], *activation.scalars
        )
