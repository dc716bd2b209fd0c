"""Sampling in regions of interest, and at the points of a grid."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.geometry import windows
from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError
from nnc.formats.onnx.export.commands.convolution import channels_first, in_layout
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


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
