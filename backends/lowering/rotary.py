"""Rotary position embeddings (RoPE)."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.common.maps import unbroadcast
from nnc.backends.lowering.primitives import WIDE, Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.rotary import rotary_tables, table_dtype
from nnc.core.shapes import concrete


@lowerings.forward(rotary_tables)
def _tables(
    builder: Primitives, command: rotary_tables, positions: Region, cos: Region, sin: Region
) -> None:
    """The angles are float64, since float32 would be off by 0.01 at position 100,000."""
    pairs = cos.shape[-1]
    frequencies = builder.arange(pairs, WIDE)
    builder.map("divide_by", frequencies, [frequencies], -pairs)
    builder.map("pow", frequencies, [builder.filled((), WIDE, command.base), frequencies])
    angles = builder.like(cos, WIDE)
    builder.map("ewprod", angles, [positions.reshape((*cos.shape[:-1], 1)), frequencies])
    builder.map("cos", cos, [angles])
    builder.map("sin", sin, [angles])


def _computed_tables(
    builder: Primitives, command: cmd.rotary_embedding, x: Region, positions: Region | None
) -> tuple[Region, Region]:
    if positions is None:
        positions = builder.arange(x.shape[-2], WIDE)
        builder.map("affine", positions, [positions], 1, command.offset)
    shape = concrete(command.table_shape(x.shape, positions.shape))
    cos, sin = (builder.scratch(shape, table_dtype(x.dtype)) for _ in range(2))
    _tables(builder, rotary_tables(command.base), positions, cos, sin)
    return cos, sin


def _rotate(
    builder: Primitives,
    command: cmd.rotary_embedding,
    y: Region,
    x: Region,
    tables: tuple[Region, Region],
    transposed: bool = False,
) -> None:
    width = command.width(x.shape[-1])
    ys, xs = _halves(command, y, width), _halves(command, x, width)
    cosines, sines = (
        _halves(command, table, width) if table.shape[-1] == width else [table, table]
        for table in tables
    )
    if transposed:  # the same formula, with the roles of the two features swapped
        ys, xs, cosines = ys[::-1], xs[::-1], cosines[::-1]
    builder.map("rotated_pair", ys, [*xs, *cosines, *sines])
    if width < x.shape[-1]:
        builder.copy(y[..., width:], x[..., width:])


def _halves(command: cmd.rotary_embedding, region: Region, width: int) -> list[Region]:
    return [region[..., half] for half in command.halves(width)]


@lowerings.forward(cmd.rotary_embedding)
def _rotary_embedding(
    builder: Primitives,
    command: cmd.rotary_embedding,
    x: Region,
    positions: Region | None,
    cos: Region | None,
    sin: Region | None,
    y: Region,
) -> None:
    tables = (cos, sin) if cos and sin else _computed_tables(builder, command, x, positions)
    _rotate(builder, command, y, x, tables)


@lowerings.backward(cmd.rotary_embedding)
def _rotary_embedding_backward(
    builder: Primitives,
    command: cmd.rotary_embedding,
    dy: Region,
    x: Region,
    positions: Region | None,
    cos: Region | None,
    sin: Region | None,
    dx: Region | None,
    dpositions: None,
    dcos: Region | None,
    dsin: Region | None,
) -> None:
    if cos and (dcos or dsin):  # first, since dx may overwrite dy
        with builder.scope():
            _table_gradients(builder, command, dy, x, cos.shape[-1], dcos, dsin)
    if dx:
        tables = (cos, sin) if cos and sin else _computed_tables(builder, command, x, positions)
        _rotate(builder, command, dx, dy, tables, transposed=True)


def _table_gradients(
    builder: Primitives,
    command: cmd.rotary_embedding,
    dy: Region,
    x: Region,
    columns: int,
    dcos: Region | None,
    dsin: Region | None,
) -> None:
    width = command.width(x.shape[-1])
    (dy_a, dy_b), (a, b) = _halves(command, dy, width), _halves(command, x, width)
    if columns != width:
        terms = [builder.like(a, table_dtype(x.dtype)) for _ in range(2)]
        builder.map("complex_product", terms, [dy_a, dy_b, a, b], -1)
        for gradient, each in zip((dcos, dsin), terms, strict=True):
            if gradient:
                unbroadcast(builder, gradient, each)
        return
    if dcos:
        unbroadcast(builder, dcos, dy[..., :width], other=x[..., :width])
    if dsin:
        dsin_a, dsin_b = _halves(command, dsin, width)
        unbroadcast(builder, dsin_a, dy_a, -1, b)
        unbroadcast(builder, dsin_b, dy_b, 1, a)
