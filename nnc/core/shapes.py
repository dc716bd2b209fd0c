"""Shapes and the rules that tensors, symbols and commands share. Sizes may be named."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, ParamSpec, SupportsIndex, TypeAlias, TypeVar, cast

import numpy as np

from nnc.core import dims
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import DType
from nnc.core.errors import BoundsError, ShapeError, brief
from nnc.core.traced import Traced

MAX_RANK = 8
# Leaves room to add two extents in bytes without overflowing 64 bits.
MAX_ELEMENTS = 2**58
WHOLE_AXIS = slice(None)
_LISTS = (list, tuple, range)
_BASIC = frozenset([int, slice, EllipsisType, type(None)])

Shape: TypeAlias = tuple[Size, ...]
ShapeLike: TypeAlias = "SupportsIndex | str | Dim | Sequence[SupportsIndex | str | Dim]"
IndexEntry: TypeAlias = "int | slice | EllipsisType | None"
Index: TypeAlias = "IndexEntry | tuple[IndexEntry, ...]"
P = ParamSpec("P")
T = TypeVar("T")


class Spec(NamedTuple):
    """An operand's shape and dtype, which are all that a command checks and infers."""

    shape: Shape
    dtype: DType

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements. All sizes must be numbers."""
        return math.prod(concrete(self.shape))

    def __str__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"


def format_shape(shape: Iterable[object]) -> str:
    """Formats a shape, strides or axes for a message, as in "[2, batch]"."""
    return f"[{', '.join(map(str, shape))}]"


def whole(value: Any, what: str) -> int:
    """Converts `value` to an integer of at most 64 bits. An error calls it `what`."""
    if type(value) is Traced and type(value.value) is int:
        return cast(int, value)
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise ShapeError(f"{what} must be a whole number, found {brief(value)}") from None
    if number.bit_length() > 64:
        raise ShapeError(f"{what} must fit in 64 bits, found {brief(value)}")
    return number


def is_list(value: object) -> bool:
    return value.ndim > 0 if isinstance(value, np.ndarray) else isinstance(value, _LISTS)


def listed(value: Any) -> tuple[Any, ...]:
    """Converts a list to a tuple, and wraps any other value in one."""
    try:
        return tuple(value) if is_list(value) else (value,)
    except (OverflowError, MemoryError):
        raise ShapeError(f"{brief(value)} has too many entries") from None


def unpacked(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the numbers of a call that is written either as `f(2, 3)` or as `f((2, 3))`."""
    return listed(arguments[0]) if len(arguments) == 1 else arguments


def warns_of_separate_sizes(view: Callable[P, T]) -> Callable[P, T]:
    """Decorates a `view` method, so that a call written as for PyTorch gets a warning.

    The method itself cannot tell `view(2, 2)` from `view(2, offset=2)`, which is unambiguous.
    """

    @functools.wraps(view)
    def checking(*positional: P.args, **named: P.kwargs) -> T:
        sizes = positional[1:]
        if len(sizes) > 1 and all(isinstance(size, int | np.integer | str | Dim) for size in sizes):
            written = ", ".join(
                repr(size) if isinstance(size, str) else str(size) for size in sizes
            )
            warnings.warn(
                f"view({written}) means shape "
                f"{format_shape(sizes[:1])} at an offset of {sizes[1]}, "
                f"unlike in PyTorch: for that meaning call reshape({written}), and for this one "
                "pass the offset by name",
                stacklevel=2,
            )
        return view(*positional, **named)

    return checking


def as_size(value: object, what: str = "a size") -> Size:
    size: Any = dims.parse(value) if isinstance(value, str) else value
    if type(size) is not int and hasattr(size, "as_size"):  # a symbol, which this layer cannot name
        size = size.as_size()
    if isinstance(size, Dim) and dims.is_float(size):
        raise ShapeError(f"{what} must be a whole number, found the float {brief(size)}")
    return size if isinstance(size, Dim) else whole(size, what)


def as_shape(value: object) -> Shape:
    return checked(tuple(map(as_size, listed(value))))


def checked(shape: Shape) -> Shape:
    if len(shape) > MAX_RANK:
        raise ShapeError(f"the rank is at most {MAX_RANK}, found {len(shape)}")
    if any(size < 0 for size in shape):
        raise ShapeError(f"sizes must not be negative, found {format_shape(shape)}")
    if dims.product(size for size in shape if isinstance(size, int) and size) > MAX_ELEMENTS:
        raise ShapeError(f"shape {format_shape(shape)} has too many elements to address")
    return shape


def concrete(shape: Iterable[Size]) -> tuple[int, ...]:
    return tuple(whole(size, "a tensor's size") for size in shape)


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def differ(a: Shape, b: Shape) -> bool:
    """Returns True if two shapes are provably unequal, which named sizes may leave open."""
    return a != b and (len(a) != len(b) or any(map(dims.differ, a, b)))


def broadcast(a: Shape, b: Shape) -> Shape | None:
    """Broadcasts two shapes as NumPy does. Returns None if they are incompatible."""
    if a == b:
        return a
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    if any(dims.differ(p, q) and p != 1 and q != 1 for p, q in zip(a, b, strict=True)):
        return None
    return tuple(map(dims.broadcast, a, b))


def expanded(shape: Shape, target: Shape) -> Shape:
    """Checks that `shape` broadcasts with `target`, and returns the result."""
    if (result := broadcast(shape, checked(target))) is None:
        raise ShapeError(f"cannot expand {format_shape(shape)} to {format_shape(target)}")
    return checked(result)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and not any(
        size != 1 and dims.differ(size, full)
        for size, full in zip(reversed(shape), reversed(target), strict=False)
    )


def axis_of(axis: int, rank: int) -> int:
    """Checks `axis` against `rank`, and makes it non-negative."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    given = tuple(axes)
    found = tuple(axis_of(axis, rank) for axis in given)
    if len(set(found)) < len(found):
        raise ShapeError(f"axes {format_shape(given)} name an axis twice at rank {rank}")
    return found


def permutation(axes: Iterable[object], rank: int) -> tuple[int, ...]:
    order = axes_of((whole(axis, "an axis") for axis in axes), rank)
    if len(order) != rank:
        raise ShapeError(f"permute: expected all {rank} axes, found {format_shape(order)}")
    return order


def reshaped(shape: Shape, target: Shape) -> Shape:
    """Checks a reshape to `target`, and returns that shape with any -1 resolved."""
    if [size for size in shape if size != 1] == [size for size in target if size != 1]:
        return checked(target)
    count = dims.product(shape)
    rest = dims.product(size for size in target if size != -1)
    result = target
    if target.count(-1) == 1 and rest != 0:
        result = tuple(count // rest if size == -1 else size for size in target)
    if any(size < 0 for size in result) or dims.differ(dims.product(result), count):
        raise ShapeError(f"cannot reshape {format_shape(shape)} to {format_shape(target)}")
    return checked(result)


def is_basic_index(key: object) -> bool:
    """True for an index of Python's integers, slices, `...` and None, which gives a view."""
    return _BASIC.issuperset(map(type, key)) if isinstance(key, tuple) else type(key) in _BASIC


def index_entries(key: object, rank: int) -> tuple[int | slice | None, ...]:
    """Expands the ellipsis of an index, giving an int or slice per axis, and None for new axes."""
    entries: list[int | slice | None] = []
    used, ellipsis = 0, None
    for entry in key if isinstance(key, tuple) else (key,):
        if entry is None:
            entries.append(None)
        elif entry is not Ellipsis:
            entries.append(_index_entry(entry))
            used += 1
        elif ellipsis is None:
            ellipsis = len(entries)
        else:
            raise ShapeError("an index may hold only one ellipsis")
    if used > rank:
        raise BoundsError(f"{used} indices are too many for rank {rank}")
    position = len(entries) if ellipsis is None else ellipsis
    entries[position:position] = [WHOLE_AXIS] * (rank - used)
    return tuple(entries)


def position_in(index: int, size: Size) -> Size:
    """Checks `index` against the size of its axis, and makes it non-negative."""
    if index >= size or index < -size:
        raise BoundsError(f"index {index} is out of range for an axis of size {size}")
    return index + size if index < 0 else index


def slice_ends(part: slice, size: Size) -> tuple[Size, Size]:
    """The start and stop of `part.indices(size)`, where any number but the step may be named."""
    is_rising = (part.step or 1) > 0
    low, high = (0, size) if is_rising else (-1, size - 1)

    def end(index: Size | None, default: Size) -> Size:
        if index is None:
            return default
        # Sizes are never negative, so an index of known sign needs clamping on one side only.
        if dims.at_most(0, index):
            return dims.smaller(index, high)
        if dims.at_most(index, -1):
            return dims.larger(index + size, low)
        return dims.smaller(dims.larger(index + size * dims.below(index, 0), low), high)

    first, last = (low, high) if is_rising else (high, low)
    return end(part.start, first), end(part.stop, last)


def slice_length(part: slice, size: Size) -> Size:
    step: int = part.step or 1
    start, stop = slice_ends(part, size)
    span = stop - start if step > 0 else start - stop
    if part.start is not None and part.stop is not None:
        span = dims.larger(span, 0)
    return (span + abs(step) - 1) // abs(step)


def _index_entry(entry: object) -> int | slice:
    if not isinstance(entry, slice):
        return whole(entry, "an index that is no slice")
    if entry.start is entry.stop is entry.step is None:
        return WHOLE_AXIS
    start, stop = (
        end if end is None or isinstance(end, Dim) else whole(end, "a slice's bound")
        for end in (entry.start, entry.stop)
    )
    step = None if entry.step is None else whole(entry.step, "a slice's bound")
    if step == 0:
        raise ShapeError("a slice's step must not be 0")
    return slice(start, stop, step)
