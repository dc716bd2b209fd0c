"""Plans contractions whose B is a packed matrix of codes, for the GEMM driver.

The weights always play B, and their output channels are the columns, so one pack serves any number
of rows. A float A meets codes that are decoded on the way (native/cpu/decoding.c). Codes or
bfloat16 on both sides go to dot-product instructions (native/cpu/dot_products.c).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nnc.backends.axes import (
    DTYPE_CODES,
    Axis,
    axes_of,
    ceil_div,
    coalesce,
    count,
    even_step,
    loop_nest,
    single,
)
from nnc.backends.cpu import blocking
from nnc.backends.cpu.activations import activation_fields
from nnc.backends.cpu.code_matrices import GROUP_MULTIPLE, REAL, CodeMatrix, whole_group
from nnc.backends.cpu.loop_mapping import A
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.lowering.primitives import Activation, Epilogue
from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.native import lib

# The most rows for which codes are decoded in registers. The sums of more rows would leave too few
# registers for that, and it is faster to decode a block into the cache.
FEW_ROWS = 4


class Coding(NamedTuple):
    """What the 8-bit codes of a whole tensor stand for."""

    dtype: DType
    scale: Region | None = None
    zero: Region | None = None

    def operands(self, builder: CpuPrimitives) -> list[Region | None]:
        return [self.scale and builder.converted(self.scale, REAL), self.zero]


class CodeEpilogue(NamedTuple):
    """What follows a product of codes, in the order of these fields."""

    addends: tuple[Region, ...] = ()
    """At most two, or one if there is a `residual`."""
    rounding: Coding | None = None
    residual: tuple[Region, Coding] | None = None
    activation: Activation | None = None
    limits: tuple[float, float] | None = None
    result: Coding | None = None

    @property
    def clamp_fields(self) -> dict[str, Any]:
        low, high = self.limits or (0, 0)
        return {"clamps": bool(self.limits), "low": low, "high": high}


class Roles(NamedTuple):
    """The axes of a contraction's operands by their roles, outermost first."""

    batch: list[int]
    rows: list[int]
    depth: list[int]
    columns: int

    @staticmethod
    def of(c: Region, b: Region, columns: int, depth: Sequence[int]) -> Roles:
        kept = [axis for axis, size in enumerate(c.shape) if size > 1 and axis != columns]
        batch = [axis for axis in kept if b.shape[axis] > 1 and b.strides[axis]]
        rows = [axis for axis in kept if axis not in batch]
        return Roles(batch, rows, [axis for axis in depth if b.shape[axis] > 1], columns)

    def matrix(self, b: Region) -> Region:
        """Views `b` as [*batch, *depth, column]."""
        axes = [*self.batch, *self.depth, self.columns]
        return b.strided([b.shape[axis] for axis in axes], [b.strides[axis] for axis in axes])

    def order(self, rank: int) -> list[int]:
        """An order of the axes in which the columns are adjacent."""
        return sorted(range(rank), key=lambda axis: axis == self.columns)

    def spread(self, pack: Region | None, rank: int) -> Region | None:
        """Views the start of each of a pack's matrices on the contraction's axes."""
        if not pack:
            return None
        shape, strides = [1] * rank, [0] * rank
        for axis, size, stride in zip(self.batch, pack.shape, pack.strides, strict=False):
            shape[axis], strides[axis] = size, stride
        return pack.strided(shape, strides)

    def loops(self, shape: Sequence[int], operands: Sequence[Region | None]) -> dict[str, Any]:
        """Returns the fields of an `nnc_contract` for its loops."""
        long = [axis for axis, size in enumerate(shape) if size > 1]
        axes = dict(zip(long, axes_of(shape, operands), strict=True))
        batch, rows, depth = (coalesce(axes[axis] for axis in role[::-1]) for role in self[:3])
        lone = single(len(operands))
        return {
            "batch": loop_nest(batch),
            "rows": loop_nest(rows),
            "depth": loop_nest(depth or [lone]),
            "columns": axes.get(self.columns, lone),
            "b_source": lib.NNC_B_CODES,
            "b_dtype": DTYPE_CODES[REAL],
        }


class Rows(NamedTuple):
    """The A of a product of codes or of bfloat16. Its entries have one for each `group`."""

    elements: Region
    scale: Region | None = None
    zero: Region | None = None
    group: int | None = None


def _with_adjacent_columns(
    builder: CpuPrimitives, x: Region, roles: Roles, dtype: DType, may_broadcast: bool = True
) -> Region:
    stride = x.strides[roles.columns] if x.shape[roles.columns] > 1 else 1
    if x.dtype is dtype and (stride == 1 or (stride == 0 and may_broadcast)):
        return x
    own = x.strided([n if s else 1 for n, s in zip(x.shape, x.strides, strict=True)], x.strides)
    copy = builder.converted(own if may_broadcast else x, dtype, roles.order(x.rank))
    return copy.broadcast_to(x.shape)


def _target(builder: CpuPrimitives, c: Region, roles: Roles) -> Region:
    """Returns `c` if its columns are adjacent, and else scratch to copy to it."""
    is_direct = c.shape[roles.columns] == 1 or c.strides[roles.columns] == 1
    return c if is_direct else builder.scratch(c.shape, c.dtype, roles.order(c.rank))


def emit_decoding(
    builder: CpuPrimitives, c: Region, a: Region, b: CodeMatrix, roles: Roles, epilogue: Epilogue
) -> None:
    """Emits `c = epilogue(Σ a·b)` for a float32 `a` and `c`."""
    target, packs = _target(builder, c, roles), b.packs(builder)
    addends = [_with_adjacent_columns(builder, x, roles, REAL) for x in epilogue.addends]
    codes, scale, offset = (roles.spread(pack, c.rank) for pack in packs)
    operands = [target, a, codes, *[*addends, None, None][:2], scale, offset]
    loops = roles.loops(list(map(max, c.shape, a.shape)), operands)
    rows, depth, columns = loops["rows"]["count"], count(b.depth), count(b.columns)
    panel, inner = builder.library.panel_columns(REAL), loops["depth"]["axes"][0]
    has_whole_words = depth * b.bits % 32 == 0
    if rows <= FEW_ROWS and has_whole_words and (inner.size, inner.strides[A]) == (depth, 4):
        block_depth = even_step(depth, lib.NNC_MAX_BLOCK_DEPTH, GROUP_MULTIPLE)
        blocks = {"kind": lib.NNC_FEW_ROWS, "block_columns": ceil_div(columns, panel) * panel}
    else:
        block_depth = even_step(depth, blocking.BLOCK_DEPTH, GROUP_MULTIPLE)
        panels = blocking.block_bytes(builder) // (block_depth * REAL.itemsize * panel)
        blocks = {"kind": lib.NNC_OUTER, "block_columns": max(panels, 1) * panel}
    product = {
        **loops,
        **blocks,
        "block_depth": block_depth,
        "block_rows": blocking.block_rows(builder, min(blocks["block_columns"], columns), REAL),
        "prefetches_b": blocks["kind"] == lib.NNC_OUTER,
        "activation": activation_fields(builder, epilogue.activation, REAL),
    }
    fields = {"product": product, "b": b.fields}
    builder.launch("contract", REAL, "nnc_quantized_contract", fields, *operands)
    builder.copy(c, target)


def _shared_group(a: Rows, b: CodeMatrix) -> int:
    """Returns the depth over which neither operand's scale changes."""
    depth = count(b.depth)
    if b.bits == 16:
        return blocking.BLOCK_DEPTH
    groups = [group for group in (a.group, b.group) if group and group < depth]
    return math.gcd(*groups) or whole_group(depth)


def fits_dots(a: Rows, b: CodeMatrix, roles: Roles) -> bool:
    """Returns True if a task's workspace has room for the depth of this product."""
    x, depth, group = a.elements, count(b.depth), _shared_group(a, b)
    inner = coalesce(Axis(x.shape[axis], (x.strides[axis],)) for axis in roles.depth[::-1])[:1]
    run = inner[0].size if inner and inner[0].strides == (1,) else 1
    return bool(
        depth * x.dtype.itemsize <= lib.NNC_MAX_DOT_DEPTH
        and depth // run <= lib.NNC_MAX_BLOCK_DEPTH
        and group % GROUP_MULTIPLE == 0
        and ceil_div(depth, group) <= lib.NNC_MAX_DOT_GROUPS
    )


def emit_dots(
    builder: CpuPrimitives, c: Region, a: Rows, b: CodeMatrix, roles: Roles, epilogue: CodeEpilogue
) -> None:
    """Emits a product of codes or of bfloat16. `c` is float32, int32, or the epilogue's codes."""
    x, group, target = a.elements, _shared_group(a, b), _target(builder, c, roles)
    addends: list[Region | None] = [
        _with_adjacent_columns(builder, each, roles, REAL) for each in epilogue.addends
    ]
    addends, residual = [*addends, None, None][:2], None
    if epilogue.residual:
        addend, residual = epilogue.residual
        addends[1] = _with_adjacent_columns(builder, addend, roles, addend.dtype, False)
    needs_sums = a.zero or x.dtype is DType.UINT8
    packs = [*b.packs(builder), b.sums(builder, group) if needs_sums else None]
    codes, *columns = (roles.spread(pack, c.rank) for pack in packs)
    entries = [a.scale, a.zero]
    steps = [
        each.strides[-1] * each.dtype.itemsize if each and each.shape[-1] > 1 else 0
        for each in entries
    ]
    operands = [target, x, codes, *addends, *columns, *(each and each[..., :1] for each in entries)]
    loops = roles.loops(list(map(max, c.shape, x.shape)), operands)
    # A task copies runs of adjacent elements, which may be single ones.
    if loops["depth"]["axes"][0].strides[A] != x.dtype.itemsize:
        loops["depth"] = loop_nest([single(len(operands)), *loops["depth"]["axes"]])

    panel = builder.library.panel_columns(REAL)
    product = {
        **loops,
        "kind": lib.NNC_DOT,
        "block_rows": _staged_rows(builder, count(b.depth), x.dtype, group),
        "block_columns": ceil_div(count(b.columns), panel) * panel,
        "activation": activation_fields(builder, epilogue.activation, REAL),
    }
    fields = {
        "product": product,
        "b": b.fields,
        "microkernels": builder.library.dot_microkernels(b.bits),
        "group": group,
        "a_group": a.group or whole_group(count(b.depth)),
        "a_group_strides": steps,
        "a_zeros_vary": bool(a.zero and a.zero.layout.extent != (0, 1)),
        "a_dtype": DTYPE_CODES[x.dtype],
        "c_dtype": DTYPE_CODES[c.dtype],
        "addend_dtype": DTYPE_CODES[residual.dtype if residual else REAL],
        "rounding_dtype": DTYPE_CODES[epilogue.rounding.dtype if epilogue.rounding else REAL],
        **epilogue.clamp_fields,
    }
    for coding in (epilogue.result, residual, epilogue.rounding):
        operands += coding.operands(builder) if coding else [None, None]
    builder.launch("contract", REAL, "nnc_quantized_contract", fields, *operands)
    builder.copy(c, target)


def _staged_rows(builder: CpuPrimitives, depth: int, dtype: DType, group: int) -> int:
    """Returns how many rows a task takes. A last tile reads two more than it has."""
    tile_rows, row_bytes = builder.library.registers(REAL).tile_rows, depth * dtype.itemsize
    most = min(
        lib.NNC_MAX_STAGED_BYTES // (ceil_div(row_bytes, 64) * 64) - 2,
        lib.NNC_MAX_ROW_GROUPS // ceil_div(depth, group) - 2,
        lib.NNC_MAX_BLOCK_ROWS // 4,  # few enough that their results stay in the cache
    )
    return int(most // tile_rows * tile_rows)
