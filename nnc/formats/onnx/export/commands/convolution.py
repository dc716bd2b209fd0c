"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnc import cmd
from nnc.commands.convolution import ConvolutionBase
from nnc.commands.geometry import windows
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.errors import ParameterError
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


def channels_first(op: Op, layout: str, x: OnnxValue) -> OnnxValue:
    return op.permute(x, windows.channels_first(layout, x.ndim))


def in_layout(op: Op, layout: str, y: OnnxValue) -> OnnxValue:
    """Undoes `channels_first` on the node's result."""
    return y if layout == "nchw" else op.permute(y, windows.channels_last(op.result.rank))


def window_attributes(sweeps: Sequence[windows.Sweep]) -> dict[str, Any]:
    """The attributes of a window. Padding that has named sizes is left for a Pad."""
    pads = [*(each.before for each in sweeps), *(each.after for each in sweeps)]
    dilations = [each.dilation for each in sweeps]
    return {
        "strides": [each.stride for each in sweeps],
        "dilations": dilations if max(dilations) > 1 else None,
        "pads": None if dims.mentioned(tuple(pads)) else pads,
    }


def padding_of(sweeps: Sequence[windows.Sweep]) -> list[tuple[Size, Size]]:
    return [(0, 0), (0, 0), *((each.before, each.after) for each in sweeps)]


def window_operands(
    op: Op, command: cmd.convolution, x: OnnxValue, w: OnnxValue
) -> tuple[OnnxValue, OnnxValue, dict[str, Any]]:
    """Returns the image, the filter and the attributes for Conv or ConvInteger."""
    sweeps = command.sweeps(x.shape, w.shape)
    attributes = window_attributes(sweeps) | {"group": command.groups}
    x, w = (channels_first(op, command.layout, each) for each in (x, w))
    return x if attributes["pads"] else op.pad(x, padding_of(sweeps)), w, attributes


@converts(cmd.convolution)
def _convolution(
    op: Op, command: cmd.convolution, x: OnnxValue, w: OnnxValue, bias: OnnxValue | None
) -> OnnxValue:
    if 0 in (*x.shape, *w.shape):
        return _bias_alone(op, command, bias)
    x, w, attributes = window_operands(op, command, x, w)
    return in_layout(op, command.layout, op("Conv", x, w, bias, **attributes))


@converts(cmd.convolution_transpose)
def _convolution_transpose(
    op: Op, command: cmd.convolution_transpose, x: OnnxValue, w: OnnxValue, bias: OnnxValue | None
) -> OnnxValue:
    if 0 in (*x.shape, *w.shape):
        return _bias_alone(op, command, bias)
    sweeps = command.sweeps(x.shape, w.shape)
    if not window_attributes(sweeps)["pads"]:
        raise ParameterError("'same' padding for a kernel of a named size")
    extra = list(windows.per_axis("output_padding", command.output_padding, x.ndim - 2))
    x, w = (channels_first(op, command.layout, each) for each in (x, w))
    if all(more < each.stride for more, each in zip(extra, sweeps, strict=True)):
        attributes = window_attributes(sweeps) | {"output_padding": extra}
        y = op("ConvTranspose", x, w, bias, group=command.groups, **attributes)
        return in_layout(op, command.layout, y)
    # ONNX Runtime takes no output padding of a stride or more, so Pad and Slice do its work.
    y = op(
        "ConvTranspose", x, w, group=command.groups, **window_attributes(sweeps) | {"pads": None}
    )
    sides = [(0, more) for more in (0, 0, *extra)]
    starts = [each.before for each in sweeps]
    stops = [each.before + each.outputs for each in sweeps]
    y = op("Slice", op.pad(y, sides), starts, stops, list(range(2, x.ndim)))
    return in_layout(op, command.layout, y + op.along(bias, 1, x.ndim) if bias else y)


def _bias_alone(op: Op, command: ConvolutionBase, bias: OnnxValue | None) -> OnnxValue:
    """The result of a convolution with an empty operand, which runtimes refuse."""
    shape, dtype = op.result
    axis = 1 if command.params["layout"] == "nchw" else -1
    return op.expand(op.along(bias, axis, len(shape)), shape) if bias else op.full(shape, 0, dtype)
