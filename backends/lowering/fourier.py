"""The fast Fourier transform, as a few matrix products.

The length is split into small factors, and each factor is one stage of Stockham's algorithm: a
product with that factor's DFT matrix, then a multiplication by twiddle factors. A length with a
large prime factor becomes a convolution whose length is a power of 2 (Bluestein's algorithm).

Signals are dense float64 [part, position, signal], where the parts are real and imaginary.
"""

from __future__ import annotations

import math

from nnc import cmd
from nnc.backends.lowering.primitives import WIDE, Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region

# A stage of this radix spends about as long on its product as on its passes over memory.
_LARGEST_RADIX = 32
# Beyond this, one product takes longer than the three longer transforms of Bluestein's algorithm.
_LARGEST_PRIME = 256


def _radices(length: int) -> list[int] | None:
    """Splits `length` into factors, or returns None if a prime factor is too large."""
    radices = []
    while length > 1:
        choices = (*range(_LARGEST_RADIX, 1, -1), *range(_LARGEST_RADIX + 1, _LARGEST_PRIME))
        if not (radix := next((each for each in choices if length % each == 0), None)):
            return None
        radices.append(radix)
        length //= radix
    return radices or [1]


def _roots(
    builder: Primitives, rows: int, columns: int, order: int, sign: int, is_chirp: bool = False
) -> Region:
    """Returns the planes -sin, cos and sin of the angles `sign·2π·row·column / order`."""
    planes = builder.scratch((3, rows, columns), WIDE)
    fields = {"columns": columns, "order": order, "sign": sign, "is_chirp": is_chirp}
    builder.for_each("roots_of_unity", WIDE, "nnc_roots", fields, rows * columns, 32, planes)
    return planes


def _multiply(builder: Primitives, y: Region, a: Region, b: Region) -> None:
    builder.map("complex_product", [y[0], y[1]], [a[0], a[1], b[0], b[1]], 1)


def _stockham(builder: Primitives, x: Region, radices: list[int], sign: int) -> Region:
    _, length, signals = x.shape
    buffers = [builder.scratch((2, length, signals), WIDE) for _ in radices[:2]]
    done = 1
    for stage, radix in enumerate(radices):
        parts, rest, y = x.shape[0], length // (done * radix), buffers[stage % 2]
        with builder.scope():
            roots = _roots(builder, radix, radix, radix, sign)
            # Complex multiplication is the real matrix [[cos, -sin], [sin, cos]].
            matrix = builder.scratch((2, radix, parts, radix), WIDE)
            for part in range(parts):
                builder.copy(matrix[:, :, part], roots[1 - part : 3 - part])
            terms = x.reshape((parts, done, radix, rest * signals)).permute((0, 2, 1, 3))
            sums = y.reshape((2, radix, 1, 1, done, rest * signals))
            builder.contract(sums, matrix[..., None, None], terms[None, None])
            if rest > 1:
                twiddles = _roots(builder, radix, rest, radix * rest, sign)[1:, :, None, :, None]
                sums = y.reshape((2, radix, done, rest, signals))
                _multiply(builder, sums, sums, twiddles)
        x, done = y, done * radix
    return x


def _bluestein(builder: Primitives, x: Region, sign: int) -> Region:
    """Uses `j·k = (j² + k² - (k - j)²) / 2`, which makes the transform a convolution."""
    parts, length, signals = x.shape
    padded = 1 << (2 * length - 2).bit_length()
    radices = _radices(padded)
    assert radices
    chirp = _roots(builder, 1, length, 2 * length, sign, is_chirp=True)[:, 0, :, None]
    kernel, signal = (builder.filled((2, padded, count), WIDE, 0) for count in (1, signals))
    conjugate = chirp[1::-1]
    builder.map("scale", kernel[:, :length], [conjugate], 1 / padded)
    builder.map("scale", kernel[:, :-length:-1], [conjugate[:, 1:]], 1 / padded)
    builder.copy(signal[:parts, :length], x)
    _multiply(builder, signal[:, :length], signal[:, :length], chirp[1:])
    spectrum = _stockham(builder, signal, radices, -1)
    _multiply(builder, spectrum, spectrum, _stockham(builder, kernel, radices, -1))
    y = _stockham(builder, spectrum, radices, 1)[:, :length]
    _multiply(builder, y, y, chirp[1:])
    return y


def _transform(
    builder: Primitives, command: cmd.dft, target: Region, source: Region, adjoint: bool
) -> None:
    """The adjoint is the transform with the other sign, and cuts where the forward pads."""
    if not target.size:
        return
    axis, last = command.axis % source.rank, source.rank - 1
    order = (last, axis, *(other for other in range(last) if other != axis))
    target, source = target.permute(order), source.permute(order)
    length = command.length_for((target if adjoint else source).shape[1])
    spectrum = length // 2 + 1 if command.gives_real else length
    read = min(source.shape[1], length if adjoint else spectrum)
    written = min(target.shape[1], spectrum if adjoint else length)
    # In a one-sided spectrum, each frequency between the two ends also stands for its mirror image.
    mirrored = slice(1, (length + 1) // 2 if command.gives_real else 1)

    padded = builder.scratch((source.shape[0], length, *source.shape[2:]), WIDE)
    builder.copy(padded[:, :read], source[:, :read])
    builder.fill(padded[:, read:], 0)
    x = padded.reshape((*padded.shape[:2], math.prod(padded.shape[2:])))
    if not adjoint:
        builder.map("scale", x[:, mirrored], [x[:, mirrored]], 2)
    sign, radices = 1 if command.inverse != adjoint else -1, _radices(length)
    y = _stockham(builder, x, radices, sign) if radices else _bluestein(builder, x, sign)
    if adjoint:
        builder.map("scale", y[:, mirrored], [y[:, mirrored]], 2)
    y = y.reshape((2, length, *source.shape[2:]))[: target.shape[0], :written]
    builder.map("scale", target[:, :written], [y], 1 / length if command.inverse else 1)
    builder.fill(target[:, written:], 0)


@lowerings.forward(cmd.dft)
def _dft(builder: Primitives, command: cmd.dft, x: Region, y: Region) -> None:
    _transform(builder, command, y, x, adjoint=False)


@lowerings.backward(cmd.dft)
def _dft_backward(builder: Primitives, command: cmd.dft, dy: Region, dx: Region) -> None:
    _transform(builder, command, dx, dy, adjoint=True)
