"""Resize, and Upsample, which it replaced in opset 10."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from nnc import cmd
from nnc.commands.elementwise import range_of
from nnc.commands.resampling import COORDINATES, ROUNDINGS
from nnc.core import dims, shapes
from nnc.core.dtypes import DType
from nnc.core.errors import DTypeError, ParameterError, ShapeError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.float_arithmetic import is_self_quotient
from nnc.formats.onnx.operators.reshaping import reshaped, sliced
from nnc.formats.onnx.operators.windows import compact
from nnc.ir.symbols import Symbol

_FULL_EXTENT = (0, 1)
_MAX_AXES = 3


class _AxisResize(NamedTuple):
    """The resizing of one axis."""

    amount: Any
    """A size or a scale."""
    extent: tuple[float, float] = _FULL_EXTENT


@operator("Resize", "Upsample", since=7)
def _resize(
    op: Op,
    x: Symbol,
    roi: Symbol | None = None,
    scales: Symbol | None = None,
    sizes: Symbol | None = None,
) -> Symbol:
    if op.version < 11:  # the scales are the second input, and at first were an attribute
        roi, scales = None, roi or op.constant(op.attribute("scales"), DType.FLOAT32)
    # Opset 11 leaves an input out by making it empty.
    roi, scales, sizes = (s if s and 0 not in s.shape else None for s in (roi, scales, sizes))
    if (scales is None) == (sizes is None):
        raise ParameterError("give exactly one of scales and sizes")
    if x.dtype in (DType.INT64, DType.UINT64):
        raise DTypeError(f"{x.dtype} is not supported")
    options, kind = _options(op, has_sizes=bool(sizes)), "size" if sizes else "scale"
    axes = shapes.axes_of(op.attribute("axes", range(x.ndim)), x.ndim)
    amounts = op.sizes(sizes, "sizes") if sizes else _scales(op, scales)
    is_cropped = "extrapolation" in options
    ends = _region(op, roi) if is_cropped else [0.0] * len(axes) + [1.0] * len(axes)
    if len(amounts) != len(axes) or len(ends) != 2 * len(axes):
        raise ShapeError(f"{kind}s and roi must describe {len(axes)} axes")
    changes = {
        a: _AxisResize(amounts[i], (ends[i], ends[i + len(axes)])) for i, a in enumerate(axes)
    }
    kept = [_AxisResize(size if sizes else 1) for size in x.shape]
    if options["aspect"] == "stretch":
        changes = {axis: change for axis, change in changes.items() if change != kept[axis]}
        if changes and min(changes) >= 2 and x.ndim <= 2 + _MAX_AXES:  # NCHW needs no transpose
            changes = {axis: changes.get(axis, kept[axis]) for axis in range(2, x.ndim)}
    elif len(changes) > _MAX_AXES:
        raise ParameterError(f"keeping the aspect of more than {_MAX_AXES} axes is not supported")

    y, order = x if x.dtype.is_float else op.widened(x), sorted(changes)
    groups = [order[first : first + _MAX_AXES] for first in range(0, len(order), _MAX_AXES)]
    # Before opset 11, "nearest" rounded up on the axes that shrink.
    rounds_up = op.version < 11 and options["mode"] == "nearest"
    shrinking = {axis for axis in order if rounds_up and changes[axis].amount < 1}
    for members in [[axis] for axis in order] if shrinking else groups:
        group = {axis: changes[axis] for axis in members}
        if shrinking:
            options["rounding"] = "ceil" if members[0] in shrinking else "floor"
        options["roi"] = (
            [sorted(change.extent) for change in group.values()] if is_cropped else None
        )
        options[kind] = compact([change.amount for change in group.values()])
        is_rounded = not sizes and not all(_is_exact(change.amount) for change in group.values())
        options["precision"] = "float32" if is_rounded else "float64"
        y = _resize_axes(op, cmd.upsample(**options), y, list(group))
    for axis, (_, (start, end)) in changes.items():
        y = sliced(y, axis, slice(None, None, -1)) if start > end else y
    if not x.dtype.is_float and x.dtype is not DType.BOOL:
        y = op.apply(cmd.clamp(*range_of(x.dtype)), op.apply(cmd.round(), y))
    return op.cast(y, x.dtype)


def _options(op: Op, has_sizes: bool) -> dict[str, Any]:
    """Returns the parameters of `upsample`. ONNX ignores attributes that a mode does not use."""
    if op.version < 11:
        mode = op.choice("mode", "nearest", "linear", "bilinear").removeprefix("bi")
        return {"mode": mode, "aspect": "stretch", "coordinates": "asymmetric"}
    mode = op.choice("mode", "nearest", "linear", "cubic")
    rule = op.choice("coordinate_transformation_mode", *COORDINATES, "tf_crop_and_resize")
    rounding, cubic_a = op.choice("nearest_mode", *ROUNDINGS), op.attribute("cubic_coeff_a")
    edges = {name: bool(op.attribute(name)) for name in ("antialias", "exclude_outside")}
    aspect, value = op.attribute("keep_aspect_ratio_policy"), op.attribute("extrapolation_value")
    return {
        "mode": mode,
        "aspect": aspect if aspect and has_sizes else "stretch",
        **({"rounding": rounding} if mode == "nearest" else edges),
        **({"cubic_a": cubic_a} if mode == "cubic" else {}),
        **({"coordinates": rule} if rule in COORDINATES else {"extrapolation": value}),
    }


def _scales(op: Op, scales: Symbol | None) -> list[Any]:
    assert scales, "there are scales where there are no sizes"
    return [
        (1.0 if is_self_quotient(scale) else scale)
        if isinstance(scale, dims.Dim)
        else _decimal(scale, scales.dtype, "scales")
        for scale in op.reals(scales, "scales")
    ]


def _is_exact(scale: Any) -> bool:
    """Returns True if a scale, such as 2 or 0.75, has so few bits that products do not round."""
    return not isinstance(scale, dims.Dim) and float(scale * 16).is_integer()


def _region(op: Op, roi: Symbol | None) -> list[float]:
    if not roi:
        raise ParameterError("roi is required")
    return [_decimal(end, roi.dtype, "roi") for end in op.array(roi, "roi").flat]


def _decimal(entry: Any, dtype: DType, what: str) -> float:
    """Recovers the simple fraction, such as 0.7, that was rounded to `entry`, if there is one."""
    if not math.isfinite(number := float(entry)):
        raise ParameterError(f"{what} must be finite, found {number}")
    simple = float(Fraction(number).limit_denominator(1000))
    return simple if float(np.array(simple, dtype.numpy)) == number else number


def _resize_axes(op: Op, command: cmd.upsample, x: Symbol, axes: list[int]) -> Symbol:
    """Applies `command` with `axes` as the spatial axes, transposing if necessary."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    if others == [0, 1]:
        return op.apply(command, x)
    if others == [0, x.ndim - 1]:
        return op.apply(command.replace(layout="nhwc"), x)
    order = [*others, *axes]
    outer, inner = [x.shape[axis] for axis in others], [x.shape[axis] for axis in axes]
    y = op.apply(command, reshaped(x.permute(order), (1, dims.product(outer), *inner)))
    return reshaped(y, (*outer, *y.shape[2:])).permute(list(map(order.index, range(x.ndim))))
