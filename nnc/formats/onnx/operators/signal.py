"""Fourier transforms, window functions and the mel filter bank."""

from __future__ import annotations

import math

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError, ShapeError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.model_file import dtype_of
from nnc.ir.symbols import Symbol

# A window is the sum of these multiples of cos(0), cos(x), cos(2x) and so on.
_WINDOWS = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),
    "BlackmanWindow": (0.42, -0.5, 0.08),
}
# The mel scale is proportional to log(1 + hertz / 700).
_MEL_CORNER_HERTZ = 700
_WIDE = DType.FLOAT64


@operator("DFT")
def _dft(op: Op, x: Symbol, length: Symbol | None = None, axis: Symbol | None = None) -> Symbol:
    command = cmd.dft(
        op.number(axis, "the axis") if axis else op.attribute("axis", -2),
        op.number_or_size(length, "dft_length") if length else None,
        bool(op.attribute("inverse")),
        bool(op.attribute("onesided")),
    )
    return op.apply(command, x)


@operator("STFT")
def _stft(
    op: Op,
    signal: Symbol,
    frame_step: Symbol,
    window: Symbol | None = None,
    frame_length: Symbol | None = None,
) -> Symbol:
    # PyTorch's exporters leave out the last axis of a real signal, and ONNX Runtime accepts that.
    signal = signal[..., None] if signal.ndim == 2 else signal
    if signal.ndim != 3 or (window and window.ndim != 1):
        raise ShapeError("the signal must be [batch, length, 1 or 2], and the window a vector")
    batch, samples, parts = signal.shape
    step = op.number_or_size(frame_step, "frame_step")
    length = window.shape[0] if window else samples
    length = op.number_or_size(frame_length, "frame_length") if frame_length else length
    if step < 1 or length < 1:
        raise ParameterError(
            f"frame_step and frame_length must be positive, found {step}, {length}"
        )
    if length > samples:
        raise ShapeError(f"a signal of {samples} samples is shorter than a frame of {length}")
    # A signal that turns out to be too short still gets one frame, which the view then refuses.
    shape = (batch, dims.larger((samples - length) // step, 0) + 1, length, parts)
    frames = signal.view(shape, 0, (samples * parts, step * parts, parts, 1))
    if window:
        rules.require_shape("the window", window.spec, (length,))
        frames = op.apply(cmd.mul(), frames, window[:, None])
    return op.apply(cmd.dft(onesided=bool(op.attribute("onesided"))), frames)


@operator(*_WINDOWS)
def _window(op: Op, size: Symbol) -> Symbol:
    count = op.number_or_size(size, "the size")
    period = op.constant(count if op.attribute("periodic") else count - 1, _WIDE)
    turns = op.apply(cmd.ewdiv(), op.make(cmd.arange(), (count,), _WIDE), period)
    first, *others = _WINDOWS[op.type]
    if op.type == "HammingWindow" and op.version >= 29:
        first, others = op.attribute("alpha"), [-op.attribute("beta")]
    y = op.constant(first, _WIDE)
    for multiple, factor in enumerate(others, 1):
        wave = op.apply(cmd.cos(), op.scaled(turns, 2 * math.pi * multiple))
        y = op.apply(cmd.add(1, factor), y, wave)
    return op.cast(y, dtype_of(op.attribute("output_datatype")))


@operator("MelWeightMatrix")
def _mel_weight_matrix(
    op: Op, mel_bins: Symbol, dft_length: Symbol, sample_rate: Symbol, *hertz: Symbol
) -> Symbol:
    """Each column is a triangle. Its three corners are spaced evenly in mels, and rounded down."""
    count = op.number_or_size(mel_bins, "num_mel_bins")
    length = op.number_or_size(dft_length, "dft_length")
    apply, one = op.apply, op.constant(1, _WIDE)
    rate, *edges = (op.cast(each, _WIDE).reshape(()) for each in (sample_rate, *hertz))
    low, high = (apply(cmd.add(1 / _MEL_CORNER_HERTZ), each, one) for each in edges)
    shares = op.make(cmd.arange(), (count + 2,), _WIDE)
    shares = apply(cmd.ewdiv(), shares, op.constant(count + 2, _WIDE))
    spaced = apply(cmd.mul(), low, apply(cmd.pow(), apply(cmd.ewdiv(), high, low), shares))
    scaled = apply(
        cmd.mul(_MEL_CORNER_HERTZ), apply(cmd.sub(), spaced, one), op.constant(length + 1, _WIDE)
    )
    corners = apply(cmd.floor(), apply(cmd.ewdiv(), scaled, rate))
    bins, peaks = op.make(cmd.arange(), (length // 2 + 1,), _WIDE)[:, None], corners[1:-1]
    rising, falling = (
        apply(cmd.ewdiv(), apply(cmd.sub(), *above), apply(cmd.sub(), *width))
        for above, width in (
            ((bins, corners[:-2]), (peaks, corners[:-2])),
            ((corners[2:], bins), (corners[2:], peaks)),
        )
    )
    triangles = apply(cmd.relu(), apply(cmd.min(), rising, falling))
    # A side without width gives 0 / 0 at the peak.
    y = apply(cmd.where(), apply(cmd.equal(), bins, peaks), one, triangles)
    return op.cast(y, dtype_of(op.attribute("output_datatype")))
