"""Finds the matrix that a product sees in a quantised tensor, and packs it.

A product reads some view of what `dequantize` would write. Each axis of that view is traced back to
the axes of the codes and of the scales. native/cpu/codes.h describes the packed form.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnc.backends.axes import DTYPE_CODES, Axis, ceil_div, coalesce, count, loop_nest
from nnc.backends.cpu.panels import packed_panels
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.region import Region
from nnc.commands.quantization import dequantize, grouped_shape
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.core.shapes import concrete
from nnc.native import lib

REAL = DType.FLOAT32
# The buffer of regions that only describe a view of decoded numbers, and have no memory.
IMAGINARY = -1
# Groups start at whole words, which hold up to this many codes.
GROUP_MULTIPLE = 8


class Coded(NamedTuple):
    """The operands of a `dequantize`. Without a scale, the codes count as they are."""

    decoder: dequantize
    codes: Region
    scale: Region | None = None
    offset: Region | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the decoded numbers."""
        shape = list(self.codes.shape)
        if self.decoder.bits == 4:
            shape[self.decoder.axis] = self.decoder.length or 2 * shape[self.decoder.axis]
        return tuple(shape)

    @property
    def numbers(self) -> Region:
        return Region(IMAGINARY, 0, Layout.dense(self.shape, REAL))

    def spread(self, entries: Region) -> Region:
        """Broadcasts scales or offsets to one for each group."""
        shape = grouped_shape(self.shape, self.decoder.axis, self.decoder.group)
        return entries.broadcast_to(concrete(shape))


class _Walk(NamedTuple):
    """A loop that takes `size` steps of length `step` along one axis of the decoded numbers."""

    size: int
    axis: int
    step: int


@dataclasses.dataclass(frozen=True)
class _Packer:
    """Fills a pack, or with `kernel="unpack_codes"` its source. Equal packers share their packs."""

    kernel: str
    matrix: tuple[int, ...]
    loops: tuple[tuple[Axis, ...], ...]
    first: int

    def __call__(self, builder: CpuPrimitives, source: Region, target: Region) -> None:
        fields = (self.matrix, *map(loop_nest, self.loops), self.first)
        builder.launch(self.kernel, REAL, "nnc_code_packing", fields, target, source)


class CodeMatrix(NamedTuple):
    """Matrices of codes, with the axes [*batch, depth, column]."""

    bits: int
    codes: Region
    """The smallest part of the codes that has all of the matrices' elements."""
    first: int
    batch: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    """These loops run innermost first. Their strides, and `first`, count codes."""
    group: int
    scale: Region | None = None
    offset: Region | None = None
    """These two have the axes [*batch, *groups, column]."""

    @property
    def fields(self) -> dict[str, Any]:
        """The fields of an `nnc_code_matrix`."""
        entries = {"scale_dtype": self.scale, "offset_dtype": self.offset}
        dtypes = {name: DTYPE_CODES[x.dtype if x else DType.INT8] for name, x in entries.items()}
        return {**self._sizes(self.group), **dtypes}

    def packs(self, builder: CpuPrimitives) -> list[Region | None]:
        """Returns the packed codes, scales and offsets, each as [*batch, elements of a matrix]."""
        total = count(self.batch) * count(self.columns) * count(self.depth)
        is_whole = total * self.bits == 8 * self.codes.layout.nbytes and not self._repeats()
        # The groups are left out, so that they do not tell packs apart.
        pack, unpack = (self._packer(kernel, 0) for kernel in ("pack_codes", "unpack_codes"))
        words = ceil_div(count(self.depth) * self.bits, 32)
        layout = self._layout(builder, words * 4 // self.codes.dtype.itemsize, self.codes.dtype)
        return [
            builder.packed(self.codes, layout, pack, unpack if is_whole else None),
            *(x and packed_panels(builder, x, len(self.batch), x.dtype) for x in self[-2:]),
        ]

    def sums(self, builder: CpuPrimitives, group: int) -> Region:
        """Returns the sum of each column's packed codes in each `group` of the depth."""
        layout = self._layout(builder, ceil_div(count(self.depth), group), DType.INT32)
        return builder.packed(self.codes, layout, self._packer("sum_codes", group))

    def decode(self, builder: CpuPrimitives, columns: range) -> Region:
        """Returns some columns of the only matrix as floats. They start at a whole panel."""
        panel = builder.library.panel_columns(REAL)
        first, number = columns.start // panel, ceil_div(len(columns), panel)
        y = builder.scratch((count(self.depth), number * panel), REAL)
        fields = (self.fields, first, number, y.strides[0] * REAL.itemsize)
        builder.launch("decode_matrix", REAL, "nnc_code_decoding", fields, y, *self.packs(builder))
        return y[:, : len(columns)]

    def _sizes(self, group: int) -> dict[str, int]:
        zero = 1 << self.bits - 1 if self.codes.dtype is DType.INT8 else 0
        depth, columns = count(self.depth), count(self.columns)
        return {"bits": self.bits, "depth": depth, "columns": columns, "group": group, "zero": zero}

    def _packer(self, kernel: str, group: int) -> _Packer:
        loops = tuple(tuple(coalesce(axes)) for axes in (self.batch, self.columns, self.depth))
        return _Packer(kernel, tuple(self._sizes(group).values()), loops, self.first)

    def _layout(self, builder: CpuPrimitives, height: int, dtype: DType) -> Layout:
        lanes = builder.library.registers(REAL).lanes
        length = height * ceil_div(count(self.columns), lanes) * lanes
        return Layout.dense((*(axis.size for axis in self.batch[::-1]), length), dtype)

    def _repeats(self) -> bool:
        axes = (*self.batch, *self.columns, *self.depth)
        sizes, strides = (axis.size for axis in axes), (axis.strides[0] for axis in axes)
        return Layout(tuple(sizes), tuple(strides), DType.UINT8).overlaps_itself()


def whole_group(depth: int) -> int:
    return ceil_div(depth, GROUP_MULTIPLE) * GROUP_MULTIPLE


def bfloat16_matrix(view: Region, batch_rank: int) -> CodeMatrix:
    """Describes bfloat16 numbers with the axes [*batch, *depth, column] as codes of 16 bits."""
    axes = [Axis(size, (step,)) for size, step in zip(view.shape, view.strides, strict=True)]
    batch, depth = tuple(axes[:batch_rank][::-1]), tuple(axes[batch_rank:-1][::-1])
    return CodeMatrix(16, view, 0, batch, (axes[-1],), depth, whole_group(count(depth)))


def code_matrix(weight: Coded, view: Region, batch_rank: int) -> CodeMatrix | None:
    """Describes a view of `weight.numbers` that has the axes [*batch, *depth, column].

    Returns None if the kernels cannot read it, as when its groups do not run along the depth.
    """
    shape = weight.shape
    if not view.size or any(x and x.dtype is DType.FLOAT64 for x in (weight.scale, weight.offset)):
        return None
    dense = weight.numbers.strides
    start = [view.offset // REAL.itemsize // s % n for n, s in zip(shape, dense, strict=True)]
    traced = [_walks(n, s, shape, dense) for n, s in zip(view.shape, view.strides, strict=True)]
    if None in traced or any(len(walks or ()) != 1 for walks in traced[:batch_rank]):
        return None
    batch, columns, depth = (
        [walk for walks in part[::-1] for walk in walks or ()]
        for part in (traced[:batch_rank], traced[-1:], traced[batch_rank:-1])
    )
    ends = [first + 1 for first in start]
    for size, axis, step in (*batch, *columns, *depth):
        ends[axis] += (size - 1) * step
    if any(end > size for end, size in zip(ends, shape, strict=True)):
        return None
    spans = list(map(range, start, ends))
    codes = _code_loops(weight, spans, batch, columns, depth)
    entries = _entries(weight, spans, batch, columns, depth)
    if not codes or not entries:
        return None
    box, first, (batch_loops, column_loops, depth_loops) = codes
    if len(batch_loops) != batch_rank or len(depth_loops) > lib.NNC_MAX_AXES:
        return None
    bits = weight.decoder.bits
    return CodeMatrix(bits, box, first, batch_loops, column_loops, depth_loops, *entries)


def _walks(
    size: int, stride: int, shape: Sequence[int], dense: Sequence[int]
) -> list[_Walk] | None:
    """Traces one axis of a view, which a reshape may have merged from several. Innermost first."""
    walks = []
    while size > 1:
        if stride <= 0:
            return None
        axis = next(i for i, step in enumerate(dense) if step <= stride and shape[i] > 1)
        step, rest = divmod(stride, dense[axis])
        taken = min(size, ceil_div(shape[axis], step))
        if rest or (taken < size and (shape[axis] % step or size % taken or taken == 1)):
            return None
        walks.append(_Walk(taken, axis, step))
        size, stride = size // taken, stride * taken
    return walks


def _code_loops(
    weight: Coded, spans: list[range], *roles: list[_Walk]
) -> tuple[Region, int, list[tuple[Axis, ...]]] | None:
    """Returns the codes that `spans` cover, the first one's place there, and each role's loops."""
    codes, per_byte = weight.codes, 8 // weight.decoder.bits
    paired = weight.decoder.axis % codes.rank if per_byte == 2 else None
    first = 0 if paired is None else spans[paired].start % 2
    for axis, span in enumerate(spans):
        share = 2 if axis == paired else 1
        codes = codes.along(axis, span.start // share, ceil_div(span.stop, share))
    loops, halves = [], 0
    for role in roles:
        axes = []
        for size, axis, step in role:
            stride = codes.strides[axis]
            if axis != paired:
                axes.append(Axis(size, (per_byte * step * stride,)))
            elif stride == 1 or step % 2 == 0:
                axes.append(Axis(size, (step * stride,)))
            elif step == 1 and size % 2 == 0 and not first and not halves:
                # The two codes of a byte are adjacent, but the bytes are not.
                axes += [Axis(2, (1,)), Axis(size // 2, (2 * stride,))]
                halves = 1
            else:
                return None
        loops.append(tuple(axes))
    return codes, first, loops


def _entries(
    weight: Coded, spans: list[range], *roles: list[_Walk]
) -> tuple[int, Region | None, Region | None] | None:
    """Returns the depth that shares a scale, and views of the scales and of the offsets."""
    entries = [x and weight.spread(x) for x in (weight.scale, weight.offset)]
    groups = [1] * len(spans)
    if weight.decoder.group:
        groups[weight.decoder.axis] = weight.decoder.group
    for axis, (span, group) in enumerate(zip(spans, groups, strict=True)):
        first, end = span.start // group, ceil_div(span.stop, group)
        entries = [x and x.along(axis, first, end) for x in entries]
    room = [group - 1 - span.start % group for span, group in zip(spans, groups, strict=True)]
    nowhere, loops = (0, 0), []
    for role in roles:
        axes = []
        for walk in role:
            size, axis, step = walk
            strides = tuple(x.strides[axis] if x and x.shape[axis] > 1 else 0 for x in entries)
            if strides == nowhere or step % groups[axis] == 0:
                axes.append(Axis(size, tuple(step // groups[axis] * each for each in strides)))
                continue
            inside = min(size, groups[axis] // step)
            room[axis] -= (inside - 1) * step
            is_outermost = role is roles[-1] and walk is role[-1]
            if room[axis] < 0 or groups[axis] % step or (size % inside and not is_outermost):
                return None
            axes += [Axis(inside, nowhere), Axis(ceil_div(size, inside), strides)]
        loops.append([axis for axis in axes if axis.size > 1])

    batch, columns, depth = loops[0], coalesce(loops[1]) or [Axis(1, nowhere)], coalesce(loops[2])
    length = math.prod(walk.size for walk in roles[-1])
    group = depth.pop(0).size if depth and depth[0].strides == nowhere else 1
    group = group if depth else whole_group(length)
    fits = group % GROUP_MULTIPLE == 0 and count(depth) == ceil_div(length, group)
    if not fits or len(columns) > 1 or len(batch) != len(roles[0]):
        return None
    axes = [*batch[::-1], *depth[::-1], *columns]
    scale, offset = (
        x and x.strided([axis.size for axis in axes], [axis.strides[i] for axis in axes])
        for i, x in enumerate(entries)
    )
    return group, scale, offset
