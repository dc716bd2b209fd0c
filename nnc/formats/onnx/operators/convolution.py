"""Convolutions."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import shapes
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import Shape, format_shape
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators import windows
from nnc.formats.onnx.operators.windows import compact, per_axis
from nnc.ir.symbols import Symbol


@operator("Conv")
def _conv(op: Op, x: Symbol, w: Symbol, bias: Symbol | None = None) -> Symbol:
    return op.apply(convolution_of(op, x, w), x, w, bias)


def convolution_of(op: Op, x: Symbol, w: Symbol) -> cmd.convolution:
    strides, dilations = per_axis(op, "strides", x), per_axis(op, "dilations", x)
    padding = windows.padding(op, x, kernel_shape(op, x, w), strides, dilations)
    return cmd.convolution(compact(strides), padding, compact(dilations), op.attribute("group"))


@operator("ConvTranspose")
def _conv_transpose(op: Op, x: Symbol, w: Symbol, bias: Symbol | None = None) -> Symbol:
    strides, dilations = per_axis(op, "strides", x), per_axis(op, "dilations", x)
    extras = per_axis(op, "output_padding", x, default=0)
    pads, mode, sizes = windows.explicit_pads(op, x), windows.auto_pad(op), x.shape[2:]
    unpadded = [
        (size - 1) * stride + (k - 1) * step + 1 + extra
        for size, k, stride, step, extra in zip(
            sizes, kernel_shape(op, x, w), strides, dilations, extras, strict=True
        )
    ]
    wanted = op.attribute("output_shape")
    if wanted is None and mode.startswith("SAME"):
        wanted = [size * stride for size, stride in zip(sizes, strides, strict=True)]
    if wanted is not None:
        if len(wanted) < len(sizes):
            raise ParameterError(f"output_shape must have {len(sizes)} sizes, found {wanted}")
        totals = [full - size for full, size in zip(unpadded, wanted[-len(sizes) :], strict=True)]
        # If the wanted output is longer than the filter reaches, output padding makes up the rest.
        extras = [
            e - t if isinstance(t, int) and t < 0 else e
            for e, t in zip(extras, totals, strict=True)
        ]
        pads = [windows.halves(0 if total < 0 else total, mode != "SAME_UPPER") for total in totals]
    command = cmd.convolution_transpose(
        compact(strides), compact(pads), compact(extras), compact(dilations), op.attribute("group")
    )
    return op.apply(command, x, w, bias)


def kernel_shape(op: Op, x: Symbol, w: Symbol) -> Shape:
    kernel = tuple(op.attribute("kernel_shape", w.shape[2:]))
    if w.ndim != x.ndim or shapes.differ(kernel, w.shape[2:]):
        raise ShapeError(
            f"W {format_shape(w.shape)} does not fit X "
            f"{format_shape(x.shape)} and {format_shape(kernel)}"
        )
    return kernel


@operator("CausalConvWithState")
def _causal_convolution(
    op: Op, x: Symbol, w: Symbol, bias: Symbol | None = None, past: Symbol | None = None
) -> tuple[Symbol, Symbol]:
    if x.ndim != 3 or w.ndim != 3:
        raise ShapeError(f"expected [B, C, L] and [C, 1, K], found {x.spec} and {w.spec}")
    channels = x.shape[1] if isinstance(x.shape[1], int) else w.shape[0]
    if not isinstance(channels, int):
        raise ShapeError("a named number of channels is not supported")
    command = cmd.convolution(dilation=op.attribute("dilation", 1), groups=channels)
    is_gated = op.choice("activation", "none", "silu", "swish") != "none"
    history = (*x.shape[:2], (w.shape[2] - 1) * op.attribute("dilation", 1))
    rules.require_shape("past_state", past and past.spec, history)
    whole = op.apply(cmd.concat(2), past or op.constant(0, x.dtype).expand(history), x)
    if x.shape[2] == 0:
        return x, whole
    y = op.apply(command, *(each and op.widened(each) for each in (whole, w, bias)))
    return op.cast(op.apply(cmd.swish(), y) if is_gated else y, x.dtype), whole[..., x.shape[2] :]
