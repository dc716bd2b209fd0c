"""Plans contractions as batched GEMMs for cuBLAS.

An operand that is not a strided matrix, such as a convolution's windows, is first copied into one
(im2col), a bounded piece at a time. Contractions whose results share almost no data, such as
depthwise convolutions, have kernels of their own, as have products of a few rows with a weight.

cuBLAS adds in the compute type, so its error grows with the depth. Long sums are therefore split
along the depth (split-K), and a float64 reduction adds up the partial sums.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from nnc.backends.axes import (
    Axis,
    axes_of,
    ceil_div,
    coalesce,
    count,
    even_step,
    loop_nest,
    region_over,
    restrided,
    single,
)
from nnc.backends.cuda import gemv, installation
from nnc.backends.lowering.primitives import NO_EPILOGUE, Epilogue, compute_dtype
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.native import lib

if TYPE_CHECKING:
    from nnc.backends.cuda.builder import CudaBuilder

C, A, B = range(3)
WORKSPACE_BYTES = 512 << 20
# One thread sums at most this many products. Longer sums go to a parallel reduction.
DIRECT_DEPTH = 512
# The longest sum that cuBLAS gets. Beyond this, storing a partial sum costs little beside computing
# it. Rounding the result to 16 bits hides the error of a longer sum.
MAX_SPLIT_DEPTH, MAX_SPLIT_DEPTH_16_BITS = 4096, 65536
# Small results have shorter runs, which are more accurate and give more of the GPU work.
MIN_SPLIT_DEPTH = 256
# Up to this many calls of cuBLAS are preferred to a copy of the operands.
_FEW_CALLS = 16
_TYPES = {
    DType.FLOAT16: lib.NNC_CUDA_R_16F,
    DType.BFLOAT16: lib.NNC_CUDA_R_16BF,
    DType.FLOAT32: lib.NNC_CUDA_R_32F,
    DType.FLOAT64: lib.NNC_CUDA_R_64F,
}


class Roles(NamedTuple):
    """C[batch, m, n] = Σ A[batch, m, k]·B[batch, k, n]. Each field lists axes, innermost first."""

    batch: list[Axis]
    m: list[Axis]
    n: list[Axis]
    k: list[Axis]

    @staticmethod
    def of(c: Region, a: Region, b: Region) -> Roles:
        operands, roles = (c, a, b), Roles([], [], [], [])
        for axis in axes_of(_extent(operands), operands):
            roles[_role(axis)].append(axis)
        ordered = (sorted(axes, key=lambda axis: _stride_order(axis, operands)) for axes in roles)
        return Roles(*map(coalesce, ordered))

    def of_operand(self, operand: int) -> list[list[Axis]]:
        """An operand's rows, columns and batch."""
        return [
            *{C: (self.m, self.n), A: (self.m, self.k), B: (self.k, self.n)}[operand],
            self.batch,
        ]


BATCH, M, N, K = range(4)
_OWNERS = {BATCH: (C, A, B), M: (C, A), N: (C, B), K: (A, B)}


def _extent(operands: Sequence[Region]) -> list[int]:
    return list(map(max, *(region.shape for region in operands)))


def _role(axis: Axis) -> int:
    in_c, in_a, in_b = axis.strides
    return K if not in_c else M if not in_b else BATCH if in_a else N


def _stride_order(axis: Axis, operands: Sequence[Region]) -> tuple[float, int]:
    """Order a role's axes as the largest operand has them, since it costs the most to copy."""
    largest = max(_OWNERS[_role(axis)], key=lambda index: operands[index].size)
    return abs(axis.strides[largest]) or math.inf, abs(axis.strides[C])


class Matrix(NamedTuple):
    """Mirrors `nnc_cuda_matrix`."""

    operation: int
    type: int
    leading: int
    batch_stride: int

    def transposed(self) -> Matrix:
        return self._replace(operation=1 - self.operation)


def emit(builder: CudaBuilder, c: Region, a: Region, b: Region, epilogue: Epilogue) -> None:
    if gemv.emit_floats(builder, c, a, b, epilogue):
        return
    real, roles = compute_dtype(c.dtype), Roles.of(c, a, b)
    thin = count(roles.batch) > 1 and min(count(roles.m), count(roles.n)) <= 2
    direct = thin and bool(_copy_bytes(roles, a, b))
    if direct or a.dtype is not b.dtype:
        a, b = builder.converted(a, real), builder.converted(b, real)
        roles = Roles.of(c, a, b)

    max_depth = MAX_SPLIT_DEPTH_16_BITS if c.dtype.itemsize == 2 else MAX_SPLIT_DEPTH
    plain = not direct and count(roles.k) <= max_depth
    if plain and _emit_in_place(builder, roles, (c, a, b), epilogue):
        return

    # A sum in pieces must not be rounded in between, and an addend may be C itself.
    whole = plain and _copy_bytes(roles, a, b) <= WORKSPACE_BYTES
    writable = c.dtype is real or (whole and c.dtype is a.dtype)
    fits = writable and (not plain or _matrix(roles, C, c.dtype))
    accumulates = bool(plain and fits and _preload(builder, c, epilogue))
    if accumulates or (fits and epilogue == NO_EPILOGUE):
        product = c
    else:
        product = _dense_result(builder, (c, a, b), real) if plain else builder.like(c, real)
    operands = product, a, b
    if direct:
        _emit_direct(builder, *operands)
    elif not plain:
        _emit_split_k(builder, *operands, max_depth)
    elif product is c or not _emit_in_place(builder, Roles.of(*operands), operands, NO_EPILOGUE):
        _emit_in_pieces(builder, Roles.of(*operands), operands, accumulates)
    if product is not c:
        builder.apply_epilogue(c, product, epilogue)


def _preload(builder: CudaBuilder, c: Region, epilogue: Epilogue) -> bool:
    """Copies an epilogue that is one addend into C, or returns False.

    cuBLAS then adds its product before it rounds, so that needs no scratch memory.
    """
    addends, activation = epilogue
    if activation or len(addends) != 1 or c.dtype not in (addends[0].dtype, compute_dtype(c.dtype)):
        return False
    if addends[0] != c.broadcast_to(c.shape):
        builder.copy(c, addends[0])
    return True


def _emit_in_place(
    builder: CudaBuilder, roles: Roles, operands: Sequence[Region], epilogue: Epilogue
) -> bool:
    """Emits a batch that has several axes through a table of addresses, or returns False.

    That saves the copies which would bring such a batch, as of attention's heads, to one stride.
    """
    c, a, _ = operands
    single_product = roles._replace(batch=[])
    result, left, right = (_matrix(single_product, i, x.dtype) for i, x in enumerate(operands))
    if not (len(roles.batch) > 1 and result and left and right):
        return False
    is_aligned = all(stride % 16 == 0 for axis in roles.batch for stride in axis.strides)
    if not is_aligned or any(x.offset % 16 for x in operands):
        return False
    if c.dtype not in (a.dtype, compute_dtype(a.dtype)):
        return False
    if epilogue != NO_EPILOGUE and not _preload(builder, c, epilogue):
        return False
    fields, order = _gemm_fields(builder, roles, (result, left, right), epilogue != NO_EPILOGUE)
    batches = [Axis(size, tuple(strides[i] for i in order)) for size, strides in roles.batch]
    table = builder.scratch((3, count(batches)), DType.INT64)
    regions = (*(operands[i] for i in order), table)
    builder.launch(
        "batched_gemm", None, "nnc_cuda_batched_gemm", (fields, loop_nest(batches)), *regions
    )
    return True


def _dense_result(builder: CudaBuilder, operands: Sequence[Region], real: DType) -> Region:
    """Allocate scratch of C's shape that is a strided matrix, with a layout close to C's."""
    shape = operands[C].shape
    strides = [x.layout.broadcast_to(_extent(operands)).strides for x in operands]
    axes = [Axis(size, tuple(steps)) for size, *steps in zip(shape, *strides, strict=True)]
    sides = [axis for axis in axes if _role(axis) in (M, N)]
    innermost = _role(min(sides, key=lambda axis: abs(axis.strides[C]))) if sides else M

    def depth(index: int) -> tuple[object, ...]:
        role = _role(axes[index])
        return role != innermost, role in (BATCH, K), _stride_order(axes[index], operands)

    return builder.scratch(shape, real, sorted(range(len(shape)), key=depth)[::-1])


def _emit_direct(builder: CudaBuilder, c: Region, a: Region, b: Region) -> None:
    roles = Roles.of(c, a, b)
    if count(roles.k) > DIRECT_DEPTH:
        builder.reduce("products", c, a.broadcast_to(_extent((c, a, b))), y=b)
        return
    inner, *outer = roles.k or [single(3)]
    kept = coalesce([*roles.batch, *roles.m, *roles.n], by=C)
    fields = {"kept": loop_nest(kept), "outer_depth": loop_nest(outer), "inner_depth": inner}
    builder.launch("product", c.dtype, "nnc_cuda_product", fields, c, a, b)


def _emit_split_k(builder: CudaBuilder, c: Region, a: Region, b: Region, max_depth: int) -> None:
    """Split-K: runs of the depth become a batch of products, each with a partial sum of its own.

    If the workspace cannot hold a partial sum for every run, later runs add to those of earlier
    ones.
    """
    roles = Roles.of(c, a, b)
    m, n, depth = count(roles.m), count(roles.n), count(roles.k)
    # Partial sums of this run are an eighth of the size of the operands.
    run = min(max(8 * m * n // (m + n), MIN_SPLIT_DEPTH), max_depth)
    room = max(WORKSPACE_BYTES // c.layout.nbytes, 1)
    # cuBLAS has one batch axis, so adding the runs to an existing one would take a copy.
    in_place = roles.batch and not _copy_bytes(roles, a, b)
    if in_place and depth <= _FEW_CALLS * max_depth:
        run, room = max_depth, 1
    cuts = list(_cut(roles.k, run))
    sums = count(next(_cut(cuts[0].outer, room)).inner)

    # The partial sums lie densely: rows and columns in the order of C, then runs, then the batch.
    by_m = min([*roles.m, *roles.n, single(3)], key=_stride_in_c) in roles.m
    sides = [*roles.m, *roles.n] if by_m else [*roles.n, *roles.m]
    axes = [*sides, Axis(sums, (0, 0, 0)), *roles.batch]
    partial = builder.scratch([axis.size for axis in axes[::-1]], c.dtype)
    placed = restrided(axes, C, partial.strides[::-1], c.dtype)
    first_side = len(roles.m if by_m else roles.n)
    rows, columns = (placed[:first_side], placed[first_side : len(sides)])[:: 1 if by_m else -1]
    batch = placed[len(sides) + 1 :]

    accumulates = False
    for cut in cuts:
        for together, in_turn, start in _cut(cut.outer, sums):
            steps = [m * n * count(together[:index]) for index in range(len(together))]
            runs = restrided(together, C, steps, c.dtype)
            part = Roles([*runs, *batch], rows, columns, cut.inner)
            for offsets in _offsets(in_turn, tuple(map(operator.add, cut.start, start))):
                _emit_in_pieces(builder, part, _moved((partial, a, b), offsets), accumulates)
                accumulates = True
    builder.reduce("sum", region_over(c, axes[::-1], C), partial)


def _stride_in_c(axis: Axis) -> float:
    return abs(axis.strides[C]) or math.inf


class _Cut(NamedTuple):
    """Equal pieces of some axes: `inner` spans one piece, and `outer` counts the pieces."""

    inner: list[Axis]
    outer: list[Axis]
    start: tuple[int, ...] = (0, 0, 0)
    """Where the first piece lies in each operand, in bytes."""


def _cut(axes: list[Axis], most: int) -> Iterator[_Cut]:
    """Yield the pieces of at most `most` elements, and then any smaller ones left over."""
    index = next((i for i in range(len(axes)) if count(axes[: i + 1]) > most), None)
    if index is None:
        yield _Cut(axes, [])
        return
    inner, axis, outer = axes[:index], axes[index], axes[index + 1 :]
    most //= count(inner)
    # A length that leaves nothing over saves a call.
    lengths = range(most, ceil_div(most, 2) - 1, -1)
    length = next((each for each in lengths if axis.size % each == 0), most)
    whole, rest = divmod(axis.size, length)
    pieces = axis.tiles(length)._replace(size=whole)
    yield _Cut(_without_ones(*inner, axis._replace(size=length)), _without_ones(pieces, *outer))
    if rest:
        start = tuple(whole * stride for stride in pieces.strides)
        yield _Cut(_without_ones(*inner, axis._replace(size=rest)), outer, start)


def _without_ones(*axes: Axis) -> list[Axis]:
    return [axis for axis in axes if axis.size > 1]


def _offsets(axes: Sequence[Axis], start: Sequence[int]) -> Iterator[list[int]]:
    """Yield each operand's offset in bytes, for every index of `axes`."""
    for index in itertools.product(*(range(axis.size) for axis in axes)):
        yield [
            first + sum(i * axis.strides[operand] for i, axis in zip(index, axes, strict=True))
            for operand, first in enumerate(start)
        ]


def _moved(operands: Sequence[Region], offsets: Sequence[int]) -> list[Region]:
    """Return the element of each operand that lies its offset, in bytes, after the first."""
    pairs = zip(operands, offsets, strict=True)
    return [x.strided((), (), offset // x.dtype.itemsize) for x, offset in pairs]


def _matrix(roles: Roles, operand: int, dtype: DType) -> Matrix | None:
    """Describe an operand as a matrix that cuBLAS can read in place, or return None."""
    sides = []
    for axes in roles.of_operand(operand):
        own = coalesce(Axis(axis.size, (axis.strides[operand],)) for axis in axes) or [single(1)]
        if len(own) > 1 or (own[0].size > 1 and own[0].strides[0] <= 0):
            return None
        sides.append((own[0].size, own[0].strides[0] // dtype.itemsize))
    rows, columns, (_, batch_stride) = sides
    for operation, (size, step), (others, leading) in (
        (lib.NNC_CUBLAS_OP_N, rows, columns),
        (lib.NNC_CUBLAS_OP_T, columns, rows),
    ):
        # The stride of an axis of size 1 means nothing, but cuBLAS checks it all the same.
        leading = leading if others > 1 else size
        if (size == 1 or step == 1) and leading >= size:
            return Matrix(operation, _TYPES[dtype], leading, batch_stride)
    return None


def _copy_bytes(roles: Roles, a: Region, b: Region) -> int:
    return sum(
        math.prod(map(count, roles.of_operand(index))) * x.dtype.itemsize
        for index, x in ((A, a), (B, b))
        if not _matrix(roles, index, x.dtype)
    )


def _emit_in_pieces(
    builder: CudaBuilder, roles: Roles, operands: Sequence[Region], accumulates: bool
) -> None:
    """Emit GEMMs whose copies fit the workspace.

    Only the start of each operand matters here, since `roles` has the strides.
    """
    c, a, b = operands
    gathered = _copy_bytes(roles, a, b)
    if gathered <= WORKSPACE_BYTES:
        with builder.scope():
            _emit_gemm(builder, roles, c, a, b, accumulates)
        return
    # Cut the outermost axis of the longest role that a gathered operand has.
    copied = [index for index in (A, B) if not _matrix(roles, index, a.dtype)]
    longest = max((axes for index in copied for axes in roles.of_operand(index)), key=count)
    *others, cut = longest
    step = even_step(cut.size, cut.size * WORKSPACE_BYTES // gathered)
    for start in range(0, cut.size, step):
        size = min(step, cut.size - start)
        shortened = [*others, cut._replace(size=size)] if size > 1 else others
        _emit_in_pieces(
            builder,
            Roles(*(shortened if axes is longest else axes for axes in roles)),
            _moved(operands, [start * stride for stride in cut.strides]),
            accumulates or (start > 0 and longest is roles.k),
        )


def _emit_gemm(
    builder: CudaBuilder, roles: Roles, c: Region, a: Region, b: Region, accumulates: bool
) -> None:
    (a, left), (b, right) = _as_matrix(builder, roles, A, a), _as_matrix(builder, roles, B, b)
    result = _matrix(roles, C, c.dtype)
    assert result
    fields, order = _gemm_fields(builder, roles, (result, left, right), accumulates)
    builder.launch("gemm", None, "nnc_cuda_gemm", fields, *((c, a, b)[i] for i in order))


def _gemm_fields(
    builder: CudaBuilder, roles: Roles, matrices: Sequence[Matrix], accumulates: bool
) -> tuple[dict[str, object], tuple[int, int, int]]:
    """Returns the fields of an `nnc_cuda_gemm`, and the order in which it takes the operands."""
    (result, left, right), m, n, order = matrices, count(roles.m), count(roles.n), (C, A, B)
    if result.operation == lib.NNC_CUBLAS_OP_T:
        # C is row-major, so its transpose, Bᵀ·Aᵀ, is the column-major matrix that cuBLAS writes.
        m, n, order = n, m, (C, B, A)
        result, left, right = result.transposed(), right.transposed(), left.transposed()
    compute = lib.NNC_CUBLAS_COMPUTE_32F
    if left.type == lib.NNC_CUDA_R_64F:
        compute = lib.NNC_CUBLAS_COMPUTE_64F
    elif builder.tf32 and left.type == lib.NNC_CUDA_R_32F:
        compute = lib.NNC_CUBLAS_COMPUTE_32F_FAST_TF32
    fields = {
        "cublas": installation.cublas(),
        "c": result,
        "a": left,
        "b": right,
        "m": m,
        "n": n,
        "k": count(roles.k),
        "batch": count(roles.batch),
        "compute": compute,
        "accumulates": accumulates,
    }
    return fields, order


def _as_matrix(
    builder: CudaBuilder, roles: Roles, operand: int, x: Region
) -> tuple[Region, Matrix]:
    """Return an operand in place, or else a dense copy that keeps its densest role innermost."""
    if found := _matrix(roles, operand, x.dtype):
        return x, found
    rows, columns, batch = roles.of_operand(operand)

    def least_stride(axes: list[Axis]) -> float:
        return min((abs(axis.strides[operand]) or math.inf for axis in axes), default=math.inf)

    by_rows = least_stride(rows) <= least_stride(columns)
    inner, outer = (rows, columns) if by_rows else (columns, rows)
    axes = [*inner, *outer, *batch][::-1]
    copy = builder.converted(
        region_over(x, axes, operand).broadcast_to([axis.size for axis in axes]),
        x.dtype,
        range(len(axes)),
    )
    operation = lib.NNC_CUBLAS_OP_N if by_rows else lib.NNC_CUBLAS_OP_T
    return copy, Matrix(operation, _TYPES[x.dtype], count(inner), count(inner) * count(outer))
