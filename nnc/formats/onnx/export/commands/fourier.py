"""The discrete Fourier transform."""

from __future__ import annotations

from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


@converts(cmd.dft)
def _dft(op: Op, command: cmd.dft, x: OnnxValue) -> OnnxValue:
    axis, shape = shapes.axis_of(command.axis, x.ndim), op.result.shape
    if 0 in (*x.shape, *shape):
        return op.full(shape, 0, x.dtype)
    length = command.length_for(x.shape[axis])
    read = length // 2 + 1 if command.gives_real else length
    sides: list[tuple[Size, Size]] = [(0, 0)] * (x.ndim - 1)
    signal = x.to(DType.FLOAT64)
    signal = signal if dims.at_most(x.shape[axis], read) else op.slice(signal, axis, 0, read)
    sides[axis] = (0, length - dims.smaller(x.shape[axis], read))
    signal = op.pad(signal, [*sides, (0, 2 - x.shape[-1])])
    if command.gives_real:
        # Each frequency between the two ends also stands for its mirror image. That doubles its
        # share of the real part, which is all that is kept.
        frequency = op.arange(length, x.ndim - 1 - axis)
        signal *= 2 - (frequency.equals(0) | (frequency * 2).equals(length)).to(DType.FLOAT64)
    if command.inverse and x.dtype is DType.FLOAT64:
        # ONNX Runtime rounds 1/length to float32. Exchanging the two parts inverts a transform too.
        y = op.flip(_transform(op, op.flip(signal, -1), axis, inverse=False), -1) / length
    else:
        y = _transform(op, signal, axis, command.inverse)
    if command.gives_real:
        return op.slice(y, -1, 0, 1)
    return op.slice(y, axis, 0, shape[axis]) if command.onesided else y


def _transform(op: Op, signal: OnnxValue, axis: int, inverse: bool) -> OnnxValue:
    batched = op("Unsqueeze", signal, [0])  # DFT cannot transform the first axis
    if op.opset >= 20:
        return op("Squeeze", op("DFT", batched, None, axis + 1, inverse=inverse), [0])
    return op("Squeeze", op("DFT", batched, axis=axis + 1, inverse=inverse), [0])
