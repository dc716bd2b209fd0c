"""Pad, CenterCropPad, Tile and Trilu."""

from __future__ import annotations

from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import ShapeError
from nnc.formats.onnx.converter import Op, operator
from nnc.ir.symbols import Symbol

_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "wrap"}


@operator("Pad", since=2)
def _pad(
    op: Op,
    x: Symbol,
    pads: Symbol | None = None,
    value: Symbol | None = None,
    axes: Symbol | None = None,
) -> Symbol:
    mode = _MODES[op.choice("mode", *_MODES)]
    amounts = op.signed_sizes(pads, "pads") if pads else op.attribute("pads")
    chosen = shapes.axes_of(op.integers(axes, "axes") if axes else range(x.ndim), x.ndim)
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"pads must have {2 * len(chosen)} entries, found {len(amounts)}")
    sides: list[list[Size]] = [[0, 0] for _ in x.shape]
    for entry, axis in enumerate(chosen):
        sides[axis] = amounts[entry :: len(chosen)]
    added = [[dims.larger(amount, 0) for amount in pair] for pair in sides]
    removed = [[dims.larger(-amount, 0) for amount in pair] for pair in sides]
    if not any(map(any, added)):
        return _cropped(x, removed)
    if mode != "constant":
        return op.apply(cmd.pad(added, mode), _cropped(x, removed))

    value = value if value and 0 not in value.shape else None
    number = op.number_if_known(value, "the value") if value else op.attribute("value", 0)
    y = op.apply(cmd.pad(added, value=0 if number is None else number), x)
    if value and number is None:
        is_inside = op.apply(cmd.pad(added), op.constant(True).expand(x.shape))
        y = op.apply(cmd.where(), is_inside, y, value.reshape(()))
    return _cropped(y, removed)


def _cropped(x: Symbol, removed: list[list[Size]]) -> Symbol:
    parts = []
    for size, (before, after) in zip(x.shape, removed, strict=True):
        if before + after > size:
            raise ShapeError(f"cannot remove {before} and {after} from an axis of size {size}")
        parts.append(slice(before or None, size - after if after else None))
    return x[tuple(parts)] if any(map(any, removed)) else x


@operator("CenterCropPad")
def _center_crop_pad(op: Op, x: Symbol, shape: Symbol) -> Symbol:
    axes = shapes.axes_of(op.attribute("axes", range(x.ndim)), x.ndim)
    if len(sizes := op.sizes(shape, "the shape")) != len(axes):
        raise ShapeError(f"the shape must have {len(axes)} entries, found {len(sizes)}")
    wanted = dict(zip(axes, sizes, strict=True))
    growth = [wanted.get(axis, size) - size for axis, size in enumerate(x.shape)]
    added, removed = (
        [[total // 2, total - total // 2] for total in (dims.larger(sign * g, 0) for g in growth)]
        for sign in (1, -1)
    )
    y = _cropped(x, removed)
    return op.apply(cmd.pad(added), y) if any(map(any, added)) else y


@operator("Tile", since=6)
def _tile(op: Op, x: Symbol, repeats: Symbol) -> Symbol:
    return op.apply(cmd.tile(op.sizes(repeats, "repeats")), x)


@operator("Trilu")
def _trilu(op: Op, x: Symbol, k: Symbol | None = None) -> Symbol:
    upper, diagonal = bool(op.attribute("upper")), op.number_if_known(k, "k") if k else 0
    if not k or diagonal is not None or x.ndim < 2:
        return op.apply(cmd.trilu(upper, diagonal or 0), x)
    rows, columns = (op.make(cmd.arange(), (size,), DType.INT64) for size in x.shape[-2:])
    diagonals = op.apply(cmd.sub(), columns, rows[:, None])
    is_dropped = op.apply(cmd.less() if upper else cmd.greater(), diagonals, k.reshape(()))
    return op.apply(cmd.masked_fill(), x, is_dropped)
