"""The discrete Fourier transform."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import Axis, Flag, count, optional, or_size
from nnc.commands.framework.registry import register
from nnc.core import shapes
from nnc.core.dims import Size
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, format_shape

__all__ = ["dft"]


@register
class dft(Forward):
    """The discrete Fourier transform along `axis`, as in `numpy.fft`.

    The last axis of `x` holds a real part alone, or a real and an imaginary part. That of `y` holds
    both. `x` is first cut, or padded with zeros, to `length`, which may use named dimensions in a
    graph. `inverse` changes the sign of the exponent and divides by the length.

    `onesided` keeps the first `length // 2 + 1` frequencies, which determine the spectrum of a real
    signal. With `inverse`, it takes those frequencies and gives the real part alone. The default
    length for `n` frequencies is then `2·(n - 1)`.

    Any length takes O(n log n) operations, in float64. A NaN spreads over its whole signal.
    """

    axis: Axis = -2
    length: Annotated[Any, optional(or_size(count))] = None
    inverse: Flag = False
    onesided: Flag = False
    backward_reads = "dy"

    @property
    def gives_real(self) -> bool:
        return self.inverse and self.onesided

    def length_for(self, size: Any) -> Any:
        """The length of the transform, where `x` has `size` entries on `axis`."""
        if self.length is not None:
            return self.length
        return 2 * (size - 1) if self.gives_real else size

    def infer(self, x: Spec) -> Spec:
        dtype = rules.common_dtype(x=x)
        if x.rank < 2 or (isinstance(x.shape[-1], int) and x.shape[-1] not in (1, 2)):
            found = format_shape(x.shape)
            raise ShapeError(f"x must be [..., length, 1] or [..., length, 2], found {found}")
        if (axis := shapes.axis_of(self.axis, x.rank)) == x.rank - 1:
            raise ShapeError("axis must not be the last one, which holds the parts of a number")
        shape: list[Size] = [*x.shape[:-1], 1 if self.gives_real else 2]
        if (length := self.length_for(x.shape[axis])) < 1:
            found = format_shape(x.shape)
            raise ShapeError(f"x {found} is too short to be transformed on axis {axis}")
        shape[axis] = length // 2 + 1 if self.onesided and not self.inverse else length
        return Spec(tuple(shape), dtype)

    def count_flops(self, known: Mapping[str, Any]) -> int:
        """Counts the 5·n·log₂n operations of a radix-2 transform, as is the custom."""
        x = known["x"]
        size = x.shape[self.axis]
        length = int(self.length_for(size))
        return int(5 * x.size // max(size * x.shape[-1], 1) * length * (length - 1).bit_length())

    def count_backward_passes(self, known: Mapping[str, Any]) -> int:
        return 1
