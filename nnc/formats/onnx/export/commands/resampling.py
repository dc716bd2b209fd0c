"""Resizing. Where Resize would place or weigh samples differently, they are gathered instead."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from nnc import cmd
from nnc.commands.geometry import windows
from nnc.commands.geometry.sampling import TIE_OFFSETS, UPWARDS
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.shapes import Shape
from nnc.formats.onnx.export.commands.convolution import channels_first, in_layout
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue

# Positions are fractions, and one that is whole must not fall just short through rounding.
_SLACK = 1e-9


@converts(cmd.upsample)
def _upsample(op: Op, command: cmd.upsample, x: OnnxValue) -> OnnxValue:
    inputs, outputs = (windows.split(command.layout, y.shape)[2] for y in (x, op.result))
    if x.dtype is DType.FLOAT32 and _resize_agrees(command, inputs, outputs):
        image = channels_first(op, command.layout, x)
        return in_layout(op, command.layout, _resize(op, command, image, outputs))
    y, is_outside = x, None
    axes = windows.channels_first(command.layout, x.ndim)[2:]
    extents = windows.per_axis("roi", command.roi, len(axes))
    for axis, scale, extent in zip(axes, _scales(op, command, inputs), extents, strict=True):
        old, new = x.shape[axis], op.result.shape[axis]
        positions = _positions(op, command, old, new, scale, extent)
        if command.blends:
            y = _blended(op, command, y, axis, positions, scale)
        else:
            y = op("Gather", y, _nearest(op, command, positions, old), axis=axis)
        if extent:
            beyond = (positions < -_SLACK) | (positions - _SLACK > old - 1)
            beyond = op.along(beyond, axis, x.ndim)
            is_outside = is_outside | beyond if is_outside else beyond
    return op("Where", is_outside, command.extrapolation, y) if is_outside else y


def _rule(command: cmd.upsample) -> str:
    usual = "asymmetric" if command.mode == "nearest" else "half_pixel"
    return "align_corners" if command.align_corners else command.coordinates or usual


def _rounding(command: cmd.upsample) -> str:
    return "round_prefer_ceil" if command.mode == "nearest_exact" else command.rounding


def _resize_agrees(command: cmd.upsample, inputs: Shape, outputs: Shape) -> bool:
    """False where Resize may round a position differently, or ONNX Runtime has no such kernel."""
    if command.roi or command.antialias or command.exclude_outside or command.aspect != "stretch":
        return False
    if _rule(command) in ("tf_half_pixel_for_nn", "half_pixel_symmetric"):
        return False
    if command.mode == "cubic" and len(inputs) != 2:
        return False
    pairs = list(zip(inputs, outputs, strict=True))
    if command.scale is not None:
        scales = windows.per_axis("scale", command.scale, len(pairs))
        if not all(isinstance(scale, int | float) and scale % 1 == 0 for scale in scales):
            return False
    is_whole = all(new == old * (new // old) for old, new in pairs) or command.scale is not None
    return command.blends or (_rule(command) == "asymmetric" and is_whole)


def _resize(op: Op, command: cmd.upsample, image: OnnxValue, outputs: Shape) -> OnnxValue:
    target: list[Any] = [None, [*image.shape[:2], *outputs]]
    if command.scale is not None:
        scales = windows.per_axis("scale", command.scale, len(outputs))
        target = [op.tensor([1, 1, *scales], DType.FLOAT32)]
    return op(
        "Resize",
        *(image, None, *target),
        mode=command.mode.removesuffix("_exact"),
        coordinate_transformation_mode=_rule(command),
        nearest_mode=None if command.blends else _rounding(command),
        cubic_coeff_a=float(command.cubic_a) if command.mode == "cubic" else None,
    )


def _scales(op: Op, command: cmd.upsample, inputs: Shape) -> list[OnnxValue]:
    if command.size is None:
        scales = windows.per_axis("scale", command.scale, len(inputs))
        return [op.tensor(scale, DType.FLOAT64) for scale in scales]
    pairs = zip(windows.per_axis("size", command.size, len(inputs)), inputs, strict=True)
    ratios = [op.tensor(new, DType.FLOAT64) / old for new, old in pairs]
    if command.aspect == "stretch":
        return ratios
    pick = functools.partial(op, "Min" if command.aspect == "not_larger" else "Max")
    return [functools.reduce(pick, ratios)] * len(ratios)


def _positions(
    op: Op,
    command: cmd.upsample,
    old: Size,
    new: Size,
    scale: OnnxValue,
    extent: Sequence[float] | None,
) -> OnnxValue:
    """Where each output of an axis reads, as `commands.geometry.sampling` defines that."""
    inputs, outputs = (op.tensor(size, DType.FLOAT64) for size in (old, new))
    numbers, rule = op.arange(new).to(DType.FLOAT64), _rule(command)
    spanning = numbers * (inputs - 1) / op("Max", outputs - 1, 1)
    if extent:
        start, end = extent
        first = op("Where", outputs.equals(1), op.tensor((start + end) / 2, DType.FLOAT64), start)
        return spanning * (end - start) + first * (inputs - 1)
    centres = numbers if rule == "asymmetric" else numbers + 0.5
    positions = centres / scale
    if command.precision == "float32" and not command.blends and rule != "half_pixel_symmetric":
        positions = (centres.to(DType.FLOAT32) / scale).to(DType.FLOAT64)
    match rule:
        case "align_corners":
            positions = spanning
        case "half_pixel":
            positions -= 0.5
        case "pytorch_half_pixel":
            positions = op("Where", outputs.equals(1), 0, positions - 0.5)
        case "half_pixel_symmetric":
            positions += (inputs - outputs / scale - 1) / 2
    is_copied = scale.equals(1) if command.coordinates else inputs.equals(outputs)
    return op("Where", is_copied, numbers, positions)


def _nearest(op: Op, command: cmd.upsample, positions: OnnxValue, size: Size) -> OnnxValue:
    rounding = _rounding(command)
    moved = positions + float(TIE_OFFSETS.get(rounding, 0))
    whole = op("Ceil", moved - _SLACK) if rounding in UPWARDS else op("Floor", moved + _SLACK)
    return op("Clip", whole, 0, size - 1).to(DType.INT64)


def _blended(
    op: Op, command: cmd.upsample, x: OnnxValue, axis: int, positions: OnnxValue, scale: OnnxValue
) -> OnnxValue:
    """Gathers the taps of each output, and adds them up by their weights."""
    shape, radius = op.current.operands[0].shape, 2 if command.mode == "cubic" else 1
    squeeze = op("Min", scale, 1) if command.antialias else op.tensor(1, DType.FLOAT64)
    reach = op("Ceil", op("Div", radius, squeeze))
    column = op("Unsqueeze", positions, [1])
    sources = op("Floor", column) + op("Range", 1 - reach, reach + 1, 1)
    d, a = abs(sources - column) * squeeze, command.cubic_a
    near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (d - 1) * (d - 2) * (d - 2) * a
    weights = op("Where", d > 1, far, near) if command.mode == "cubic" else 1 - d
    is_read, pixels = d < radius, op("Clip", sources, 0, shape[axis] - 1)
    if command.exclude_outside:  # an output with no tap inside keeps reading the edge
        is_inside = is_read & pixels.equals(sources)
        has_none = op.reduce("ReduceSum", is_inside.to(DType.INT64), [1]).equals(0)
        is_read = is_inside | (is_read & has_none)
    weights = op("Where", is_read, weights, 0)
    weights = (weights / op.reduce("ReduceSum", weights, [1])).to(x.dtype)
    if later := len(shape) - 1 - axis:
        weights = op("Unsqueeze", weights, list(range(2, 2 + later)))
    # A tap without weight must not pass on a NaN.
    taps = op("Where", weights.equals(0), 0, op("Gather", x, pixels.to(DType.INT64), axis=axis))
    return op.reduce("ReduceSum", taps * weights, [axis + 1], False)
