"""Resizing, regions of interest, and sampling at the points of a grid."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnc import cmd
from nnc.backends.reference.resampling import taps_of
from nnc.commands.geometry import windows
from nnc.commands.geometry.sampling import Sampling, samplings_of
from nnc.core import dims, shapes
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError
from nnc.core.shapes import Shape
from nnc.formats.onnx.export.commands.convolution import channels_first, in_layout
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


@converts(cmd.upsample)
def _upsample(op: Op, command: cmd.upsample, x: OnnxValue) -> OnnxValue:
    image = channels_first(op, command.layout, x)
    inputs, outputs = image.shape[2:], windows.split(command.layout, op.result.shape)[2]
    is_fixed = not dims.mentioned((*inputs, *outputs, *command.params.values()))
    if not is_fixed or (x.dtype is DType.FLOAT32 and _resize_agrees(command, inputs, outputs)):
        return in_layout(op, command.layout, _resize(op, command, image, outputs))
    old, new = (shapes.concrete(windows.join(command.layout, 1, 1, s)) for s in (inputs, outputs))
    y, is_inside = x, np.ones((), bool)
    for axis, sampling in samplings_of(command, old, new).items():
        y = _resample(op, y, axis, x.ndim, sampling, new[axis])
        along = np.isin(np.arange(new[axis]), sampling.outputs)
        is_inside = is_inside & along.reshape(-1, *[1] * (x.ndim - 1 - axis))
    return (
        y
        if is_inside.all()
        else op("Where", op.tensor(is_inside, DType.BOOL), y, command.extrapolation)
    )


def _resize_agrees(command: cmd.upsample, inputs: Shape, outputs: Shape) -> bool:
    """False where Resize may round a position differently, or ONNX Runtime has no such kernel."""
    is_special = command.roi or command.antialias or command.aspect != "stretch"
    if is_special or command.coordinates == "tf_half_pixel_for_nn":
        return False
    if command.mode == "cubic" and len(inputs) != 2:
        return False
    pairs = list(zip(shapes.concrete(inputs), shapes.concrete(outputs), strict=True))
    if command.scale is not None:
        scales = windows.per_axis("scale", command.scale, len(pairs))
        if any(old * scale != new for (old, new), scale in zip(pairs, scales, strict=True)):
            return False
    if command.blends:
        return min(outputs) > 1 and not command.exclude_outside
    return command.coordinates in (None, "asymmetric") and all(new % old == 0 for old, new in pairs)


def _resample(
    op: Op, x: OnnxValue, axis: int, rank: int, sampling: Sampling, size: int
) -> OnnxValue:
    """Gathers the taps of each output, and adds them up by their weights."""
    targets, sources, weights = taps_of(sampling)
    order = np.argsort(targets, kind="stable")
    targets, sources, weights = targets[order], sources[order], weights[order]
    places = np.arange(targets.size) - np.searchsorted(targets, targets)
    indices = np.zeros((size, places.max(initial=0) + 1), np.int64)
    factors = np.zeros(indices.shape)
    indices[targets] = sources[:, None]  # an unused tap reads what a used one does, with weight 0
    indices[targets, places], factors[targets, places] = sources, weights
    if not sampling.filter:
        return op("Gather", x, indices[:, 0], axis=axis)
    factors = factors.reshape(*factors.shape, *[1] * (rank - 1 - axis))
    return op.reduce(
        "ReduceSum",
        op("Gather", x, indices, axis=axis) * op.tensor(factors, x.dtype),
        [axis + 1],
        False,
    )


def _resize(op: Op, command: cmd.upsample, image: OnnxValue, outputs: Shape) -> OnnxValue:
    count, mode = len(outputs), command.mode
    if mode == "cubic" and count != 2:
        raise ParameterError(f"mode 'cubic' on {count} axes of named sizes")
    if command.coordinates == "tf_half_pixel_for_nn":
        raise ParameterError("coordinates 'tf_half_pixel_for_nn' on named sizes")
    usual = "asymmetric" if mode == "nearest" else "half_pixel"
    rule = "align_corners" if command.align_corners else command.coordinates or usual
    attributes: dict[str, Any] = {"mode": mode.removesuffix("_exact")}
    if not command.blends:
        attributes["nearest_mode"] = (
            "round_prefer_ceil" if mode == "nearest_exact" else command.rounding
        )
    if mode == "cubic":
        attributes["cubic_coeff_a"] = float(command.cubic_a)
    if command.exclude_outside and (mode == "cubic" or command.antialias):
        attributes["exclude_outside"] = 1
    if command.antialias:
        attributes["antialias"] = 1
    roi = None
    if command.roi:
        starts, ends = zip(*command.roi, strict=True)
        roi, rule = op.tensor([0, 0, *starts, 1, 1, *ends], DType.FLOAT32), "tf_crop_and_resize"
        attributes["extrapolation_value"] = float(command.extrapolation)
    attributes["coordinate_transformation_mode"] = rule
    if command.aspect != "stretch":
        attributes |= {
            "axes": list(range(2, 2 + count)),
            "keep_aspect_ratio_policy": command.aspect,
        }
        return op(
            "Resize", image, None, None, windows.per_axis("size", command.size, count), **attributes
        )
    if command.scale is None:
        return op("Resize", image, roi, None, [*image.shape[:2], *outputs], **attributes)
    scales = windows.per_axis("scale", command.scale, count)
    is_exact = all(not isinstance(s, dims.Dim) and float(np.float32(s)) == s for s in scales)
    if command.precision == "float32" or is_exact:
        return op("Resize", image, roi, op.tensor([1, 1, *scales], DType.FLOAT32), **attributes)
    # Resize computes sizes in float32, which may fall just short of a whole number, or reach one.
    # The next greater float32 never falls short, and what is too much is cut off.
    greater = op.tensor([1, 1, *(s if s == 1 else s * (1 + 2**-23) for s in scales)], DType.FLOAT32)
    y = op("Resize", image, roi, greater, **attributes)
    return op("Slice", y, [0] * count, outputs, list(range(2, 2 + count)))


@converts(cmd.roi_align, cmd.roi_pool)
def _regions(
    op: Op, command: cmd.roi_align | cmd.roi_pool, x: OnnxValue, rois: OnnxValue
) -> OnnxValue:
    layout, scale = command.params.get("layout", "nchw"), float(command.spatial_scale)
    height, width = windows.per_axis("size", command.size, 2)
    if 0 in op.result.shape:
        return op.full(op.result.shape, 0, x.dtype)
    if command.sampling_ratio is None:
        return op("MaxRoiPool", x, rois, pooled_shape=[height, width], spatial_scale=scale)
    y = op(
        "RoiAlign",
        channels_first(op, layout, x),
        op.slice(rois, 1, 1, 5),
        op("Gather", rois, 0, axis=1).to(DType.INT64),
        coordinate_transformation_mode="half_pixel" if command.aligned else "output_half_pixel",
        mode="avg" if isinstance(command, cmd.roi_align) else "max",
        output_height=height,
        output_width=width,
        sampling_ratio=command.sampling_ratio,
        spatial_scale=scale,
    )
    return in_layout(op, layout, y)


@converts(cmd.grid_sample)
def _grid_sample(op: Op, command: cmd.grid_sample, x: OnnxValue, grid: OnnxValue) -> OnnxValue:
    count, mode, aligns = x.ndim - 2, command.mode, command.align_corners
    if count > 3 or (count == 3 and mode == "cubic"):
        raise ParameterError(f"mode {mode!r} on {count} spatial axes")
    if 0 in op.result.shape:
        return op.full(op.result.shape, 0, x.dtype)
    batch, *points, _ = grid.shape
    if not command.normalized:
        sizes, aligns = (
            op.tensor(x.shape[:1:-1], x.dtype),
            aligns and command.padding == "reflection",
        )
        grid = op("Round", grid) if mode == "nearest" else grid
        grid = (grid * 2 / op("Max", sizes - 1, 1) if aligns else (grid * 2 + 1) / sizes) - 1
    if count == 1:  # a line is the middle of an image of one row
        x, grid = op("Unsqueeze", x, [2]), op.pad(grid, [*[(0, 0)] * (len(points) + 1), (0, 1)])
    rank = max(count, 2)
    if len(points) != rank:
        grid = op.reshape(grid, (batch, *[1] * (rank - 1), dims.product(points), rank))
    name = mode if op.opset >= 20 or mode == "nearest" else f"bi{mode}"
    y = op("GridSample", x, grid, mode=name, padding_mode=command.padding, align_corners=aligns)
    return y if len(points) == rank else op.reshape(y, op.result.shape)
