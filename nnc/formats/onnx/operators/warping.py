"""Operators that read an image at computed positions: grids, regions and deformable filters."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework import rules
from nnc.commands.warping import PADDINGS
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import Spec, format_shape
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators.convolution import kernel_shape
from nnc.formats.onnx.operators.reshaping import reshaped
from nnc.formats.onnx.operators.windows import compact, per_axis
from nnc.ir.symbols import Symbol

# This far before the first pixel, all samples of a region are 0.
_OUTSIDE_PIXELS = 8


@operator("GridSample", "com.microsoft.GridSample")
def _grid_sample(op: Op, x: Symbol, grid: Symbol) -> Symbol:
    mode = op.choice("mode", "nearest", "linear", "cubic", "bilinear", "bicubic")
    padding, corners = op.choice("padding_mode", *PADDINGS), bool(op.attribute("align_corners"))
    command = cmd.grid_sample(mode.removeprefix("bi"), padding, corners)
    if x.dtype is grid.dtype:
        return op.apply(command, x, grid)
    is_double = DType.FLOAT64 in (op.widened(x).dtype, grid.dtype)
    wide = DType.FLOAT64 if is_double else DType.FLOAT32
    return op.cast(op.apply(command, op.cast(x, wide), op.cast(grid, wide)), x.dtype)


@operator("AffineGrid")
def _affine_grid(op: Op, theta: Symbol, size: Symbol) -> Symbol:
    sizes, corners = op.sizes(size, "the size"), bool(op.attribute("align_corners"))
    if len(sizes) not in (4, 5):
        raise ShapeError(f"the size must have 4 or 5 entries, found {format_shape(sizes)}")
    batch, _, *spatial = sizes
    rank, wide = len(spatial), op.widened(theta)
    rules.require_shape("theta", theta.spec, (batch, rank, rank + 1))
    columns = wide[(slice(None), *[None] * rank)]
    grid = columns[..., rank]
    for axis, count in enumerate(spatial):
        # The centres of the pixels, in half pixels from the middle of the image.
        centres = op.make(cmd.arange(1 - count, 2), (count,), wide.dtype)
        if corners:  # a single pixel lies at -1
            centres = op.make(cmd.arange(-dims.larger(count - 1, 1), 2), (count,), wide.dtype)
        extent = op.constant(dims.larger(count - 1, 1) if corners else count, wide.dtype)
        line = op.apply(cmd.ewdiv(), centres, extent)[(slice(None), *[None] * (rank - axis))]
        grid = op.apply(cmd.add(), grid, op.apply(cmd.mul(), line, columns[..., rank - 1 - axis]))
    return op.cast(grid, theta.dtype)


@operator("RoiAlign")
def _roi_align(op: Op, x: Symbol, rois: Symbol, batch_indices: Symbol) -> Symbol:
    rule = op.choice(
        "coordinate_transformation_mode",
        "half_pixel",
        "output_half_pixel",
        default="output_half_pixel",
    )
    size = compact([op.attribute("output_height"), op.attribute("output_width")])
    scale, ratio = op.attribute("spatial_scale"), op.attribute("sampling_ratio")
    declaration = cmd.roi_align if op.choice("mode", "avg", "max") == "avg" else cmd.roi_pool
    command = declaration(size, scale, max(ratio, 0), rule == "half_pixel")
    count = rois.shape[0] if rois.ndim else 1
    rules.require_shape("rois", rois.spec, (count, 4))
    rules.require_shape("batch_indices", batch_indices.spec, (count,))
    boxes = op.widened(rois)  # 16 bits would not hold every batch index
    if command.aligned and not command.sampling_ratio:
        # ONNX gives a region without area no samples, whereas nnc's commands take at least one.
        is_flat = op.apply(cmd.less_equal(), boxes[:, 2:], boxes[:, :2])
        is_empty = op.apply(cmd.logical_or(), is_flat[:, :1], is_flat[:, 1:])
        boxes = op.apply(cmd.masked_fill(-_OUTSIDE_PIXELS / scale), boxes, is_empty)
    listed = op.apply(cmd.concat(1), op.cast(batch_indices, boxes.dtype)[:, None], boxes)
    return op.cast(op.apply(command, op.widened(x), listed), x.dtype)


@operator("MaxRoiPool")
def _max_roi_pool(op: Op, x: Symbol, rois: Symbol) -> Symbol:
    command = cmd.roi_pool(op.attribute("pooled_shape"), op.attribute("spatial_scale"))
    return op.apply(command, x, rois)


@operator("DeformConv")
def _deform_conv(
    op: Op,
    x: Symbol,
    w: Symbol,
    offset: Symbol,
    bias: Symbol | None = None,
    mask: Symbol | None = None,
) -> Symbol:
    """Samples each tap of each window, which is im2col, and multiplies by the filters."""
    strides, dilations = per_axis(op, "strides", x), per_axis(op, "dilations", x)
    rank, kernel = x.ndim - 2, kernel_shape(op, x, w)
    pads = op.attribute("pads") or [0] * 2 * rank
    groups, offset_groups = op.attribute("group"), op.attribute("offset_group")
    (batch, channels), filters, taps = x.shape[:2], w.shape[0], dims.product(kernel)
    if len(pads) != 2 * rank:
        raise ParameterError(f"pads must have {2 * rank} entries, found {len(pads)}")
    if offset_groups < 1 or dims.differ(channels // offset_groups * offset_groups, channels):
        raise ShapeError(f"offset_group {offset_groups} must divide the {channels} channels")
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    plain = cmd.convolution(strides, padding, dilations, groups)
    (result,) = plain.resolve([x.spec, w.spec, bias and bias.spec]).outputs
    assert isinstance(result, Spec)
    outputs = result.shape[2:]
    rules.require_shape("offset", offset.spec, (batch, offset_groups * taps * rank, *outputs))

    planes, windows = batch * offset_groups, dims.product(outputs)
    moves = op.widened(reshaped(offset, (planes, taps, rank, windows)))
    coordinates = []
    for axis in reversed(range(rank)):
        starts = _line(op, -pads[axis], strides[axis], outputs, axis, moves.dtype)
        within = _line(op, 0, dilations[axis], kernel, axis, moves.dtype)
        regular = op.apply(cmd.add(), within[:, None], starts)
        coordinates.append(op.apply(cmd.add(), regular, moves[:, :, axis])[..., None])
    images = op.widened(reshaped(x, (planes, channels // offset_groups, *x.shape[2:])))
    grid = op.apply(cmd.concat(-1), *coordinates)
    columns = op.cast(op.apply(cmd.grid_sample(normalized=False), images, grid), x.dtype)
    if mask:
        rules.require_shape("mask", mask.spec, (batch, offset_groups * taps, *outputs))
        columns = op.apply(cmd.mul(), columns, reshaped(mask, (planes, 1, taps, windows)))
    depth = channels // groups * taps
    y = op.apply(
        cmd.gemm(),
        reshaped(w, (groups, filters // groups, depth)),
        reshaped(columns, (batch, groups, depth, windows)),
        bias and reshaped(bias, (groups, filters // groups, 1)),
    )
    return reshaped(y, result.shape)


def _line(
    op: Op, start: int, step: int, shape: tuple[Size, ...], axis: int, dtype: DType
) -> Symbol:
    """Returns `start + step·index[axis]` for each index of `shape`, as a vector."""
    line = op.make(cmd.arange(start, step), (shape[axis],), dtype)
    spread = line[(slice(None), *[None] * (len(shape) - 1 - axis))].expand(shape)
    return reshaped(spread, (dims.product(shape),))
