"""The discrete Fourier transform."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.core.dtypes import Array


def _numbers(parts: Array, axis: int) -> Array:
    """Returns complex numbers, with `axis` last."""
    parts = np.moveaxis(parts, axis, -2)
    numbers = parts[..., 0].astype(complex)
    numbers.imag = parts[..., 1] if parts.shape[-1] == 2 else 0
    return numbers


def _store(parts: Array, axis: int, numbers: Array) -> None:
    """Writes as many of `numbers` as fit, followed by zeros."""
    parts = np.moveaxis(parts, axis, -2)
    numbers = numbers[..., : parts.shape[-2]]
    both = np.stack([numbers.real, numbers.imag], -1)
    parts[...] = 0
    parts[..., : numbers.shape[-1], :] = both[..., : parts.shape[-1]]


def _spread_nan(numbers: Array) -> Array:
    """Makes both parts of a whole signal NaN if one number is, which NumPy does only mostly."""
    return np.where(np.isnan(numbers).any(-1, keepdims=True), complex(np.nan, np.nan), numbers)


@forward(cmd.dft)
def _dft(command: cmd.dft, x: Array, y: Array) -> None:
    transform = np.fft.ifft if command.inverse else np.fft.fft
    numbers, length = _numbers(x, command.axis), command.length_for(x.shape[command.axis])
    numbers = np.pad(numbers, [(0, 0)] * (x.ndim - 2) + [(0, length)])
    numbers = _spread_nan(numbers[..., : length // 2 + 1 if command.gives_real else length])
    _store(y, command.axis, (np.fft.irfft if command.gives_real else transform)(numbers, length))


@backward(cmd.dft)
def _dft_backward(command: cmd.dft, dy: Array, dx: Array) -> None:
    numbers, length = _numbers(dy, command.axis), command.length_for(dx.shape[command.axis])
    transform = np.fft.fft if command.inverse else np.fft.ifft
    numbers = transform(_spread_nan(numbers), length, norm="forward")
    if command.gives_real:  # each frequency between the two ends also stood for its mirror image
        numbers = numbers[..., : length // 2 + 1]
        numbers[..., 1 : (length + 1) // 2] *= 2
    _store(dx, command.axis, numbers)
