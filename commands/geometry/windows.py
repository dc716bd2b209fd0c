"""The geometry of a window that slides over 1 to 3 spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import Shape, Spec, format_shape
from nnc.core.traced import cached_unless_traced

T = TypeVar("T")


class Slide(NamedTuple):
    """A sliding window's geometry on one spatial axis.

    At each tap of the kernel, output `o` reads input `o·stride + tap·dilation - before`. `before`
    and `after` are the padding.

    For a transposed convolution, input and output change places in that formula.
    """

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int


class Sweep(NamedTuple):
    """A `Slide` with its number of outputs, for shape rules: its sizes may be named dimensions."""

    outputs: Size
    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size

    def slide(self) -> Slide:
        return Slide(*shapes.concrete(self[1:]))


def channels_first(layout: str, rank: int) -> tuple[int, ...]:
    """Returns the permutation that views an image, or a filter, as [N, C, *spatial]."""
    return tuple(range(rank)) if layout == "nchw" else (0, rank - 1, *range(1, rank - 1))


def channels_last(rank: int) -> tuple[int, ...]:
    """Returns the NHWC memory order of the axes [N, C, *spatial], which suits windows best."""
    return (0, *range(2, rank), 1)


def split(layout: str, shape: Sequence[T]) -> tuple[T, T, tuple[T, ...]]:
    """Splits a shape into its batch size, its channels and its spatial sizes."""
    batch, channels, *spatial = (shape[axis] for axis in channels_first(layout, len(shape)))
    return batch, channels, tuple(spatial)


def join(layout: str, batch: T, channels: T, spatial: Sequence[T]) -> tuple[T, ...]:
    return (batch, channels, *spatial) if layout == "nchw" else (batch, *spatial, channels)


def require_image(name: str, spec: Spec) -> None:
    if not 3 <= spec.rank <= 5:
        raise ShapeError(
            f"{name} must have a batch axis, channels and 1 to 3 spatial axes, "
            f"found shape {format_shape(spec.shape)}"
        )


def split_nonempty(layout: str, x: Spec) -> tuple[Size, Size, Shape]:
    """Splits the shape of `x` like `split`, and refuses an empty spatial axis."""
    require_image("x", x)
    batch, channels, spatial = split(layout, x.shape)
    if 0 in spatial:
        raise ShapeError(f"x {format_shape(x.shape)} must not have an empty spatial axis")
    return batch, channels, spatial


def per_axis(name: str, value: Any, count: int) -> tuple[Any, ...]:
    """Expands a parameter to one value for each of `count` spatial axes."""
    if not isinstance(value, tuple):
        return (value,) * count
    if len(value) != count:
        raise ParameterError(
            f"{name} must have one entry for each of {count} spatial axes, found {len(value)}", name
        )
    return value


def sides(padding: Any, total_if_same: Size) -> tuple[Size, Size]:
    """Returns the padding before and after an axis."""
    if padding == "same":
        return total_if_same // 2, total_if_same - total_if_same // 2
    return padding if isinstance(padding, tuple) else (padding, padding)


@cached_unless_traced(256)  # named sizes make this slow, and layers repeat
def sweep(
    size: Size, kernel: Size, stride: int, dilation: int, padding: Any, ceil_mode: bool = False
) -> Sweep:
    """Computes the padding and the output size of one spatial axis."""
    span = dilation * (kernel - 1) + 1
    covering = (size + stride - 1) // stride if padding == "same" else 0
    before, after = sides(
        padding, covering and dims.larger((covering - 1) * stride + span - size, 0)
    )
    room = size + before + after - span
    if padding == "same":
        outputs = covering
    elif ceil_mode:
        outputs = (room + stride - 1) // stride + 1
        # A last window must start inside the input or the padding before it.
        outputs = dims.smaller(outputs, (size + before + stride - 1) // stride)
    else:
        outputs = room // stride + 1
    if outputs < 1:
        raise ShapeError(
            f"a window of {span} does not fit an axis of x of size {size}, "
            f"padded by {before} and {after}"
        )
    return Sweep(outputs, kernel, stride, dilation, before, after)
