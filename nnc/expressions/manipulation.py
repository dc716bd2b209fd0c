"""Functions that reshape, reorder, join, split and pad. On tensors, many return a view."""

# mypy: disable-error-code="no-any-return, overload-overlap"

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal, cast, overload

import numpy as np

from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import Array
from nnc.core.errors import OperandError, ParameterError, ShapeError, brief, suggestion
from nnc.core.shapes import ShapeLike, Spec, format_shape
from nnc.core.tensor import Tensor
from nnc.expressions.dispatch import apply, placed
from nnc.expressions.promotion import promote
from nnc.expressions.signatures import Axes, Input, R, axes_in, axis_in, operand, public
from nnc.ir.symbols import Symbol
from nnc.ir.views import Expand, Reshape

_PAD_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "wrap"}


def _along(x: Any, axis: int, entry: int | slice) -> Any:
    return x[(*[shapes.WHOLE_AXIS] * axis, entry)]


def _parts(arrays: Any) -> list[Any]:
    """Returns the operands of a join, in one dtype."""
    if isinstance(arrays, Tensor | np.ndarray) and arrays.ndim:
        arrays = unstack(arrays)
    if not isinstance(arrays, list | tuple) or not arrays:
        raise OperandError(f"expected a list of at least one tensor, found {brief(arrays)}")
    return promote(*arrays)


@public
def reshape(x: Input[R], /, shape: ShapeLike) -> R:
    """`x` in another shape, in which one size may be -1. It copies if the strides allow no view."""
    value = operand(x)
    if (
        isinstance(value, Tensor)
        and value.is_contiguous
        and not dims.mentioned(shapes.listed(shape))
    ):
        return cast("Any", value).reshape(shape)
    return apply(Reshape(shape), placed(value, shapes.listed(shape)))


@public
def ravel(x: Input[R], /) -> R:
    """The elements as a vector, in row-major order. It is a view if the strides allow one."""
    value = operand(x)
    return reshape(value, [dims.product(value.shape)])


@public
def flatten(x: Input[R], /, start_axis: int = 0, end_axis: int = -1) -> R:
    """A copy in which the axes from `start_axis` to `end_axis`, by default all, are merged."""
    value = operand(x)
    shape = value.shape
    first, last = (axis_in(axis, max(value.ndim, 1)) for axis in (start_axis, end_axis))
    if first > last:
        raise ShapeError(f"start_axis {start_axis} lies after end_axis {end_axis}")
    merged = (*shape[:first], dims.product(shape[first : last + 1]), *shape[last + 1 :])
    return reshape(value.astype(value.dtype), merged)


@public
def squeeze(x: Input[R], /, axis: Axes = None) -> R:
    """A view without the given axes, which must have size 1, or by default without all such."""
    value = operand(x)
    ones = (each for each, size in enumerate(value.shape) if dims.equal(size, 1))
    dropped = list(ones if axis is None else axes_in(axis, value.ndim))
    for each in dropped:
        if dims.differ(value.shape[each], 1):
            raise ShapeError(f"axis {each} of {format_shape(value.shape)} does not have size 1")
    return reshape(value, [size for each, size in enumerate(value.shape) if each not in dropped])


@public
def expand_dims(x: Input[R], /, axis: int | Sequence[int] = 0) -> R:
    """A view with a new axis of size 1 at each given position of the result."""
    value, listed = operand(x), shapes.listed(axis)
    rank, sizes = value.ndim + len(listed), iter(value.shape)
    new = axes_in(listed, rank)
    return reshape(value, [1 if each in new else next(sizes) for each in range(rank)])


@public
def permute_dims(x: Input[R], /, axes: Sequence[int] | None = None) -> R:
    """A view with its axes in the given order, or by default reversed."""
    value = operand(x)
    order = range(value.ndim)[::-1] if axes is None else shapes.listed(axes)
    if len(order) == 2 < value.ndim:
        raise ShapeError(
            f"expected an order of all {value.ndim} axes, found {format_shape(order)}: "
            f"swapaxes({order[0]}, {order[1]}) swaps two"
        )
    return value.permute(order)


def transpose_method(x: Any, /, *axes: Any) -> Any:
    """A view with its axes in the given order, or by default reversed."""
    return permute_dims(x, shapes.unpacked(axes) if axes and axes[0] is not None else None)


@public
def matrix_transpose(x: Input[R], /) -> R:
    """A view with the last two axes swapped."""
    return operand(x).mT


@public
def swapaxes(x: Input[R], /, axis1: int, axis2: int) -> R:
    """A view with two axes swapped."""
    value = operand(x)
    return value.permute(cmd.transpose(axis1, axis2).order(value.ndim))


@public
def moveaxis(x: Input[R], /, source: int | Sequence[int], destination: int | Sequence[int]) -> R:
    """A view with the `source` axes at the `destination` positions. The others keep their order."""
    value = operand(x)
    moved, places = (axes_in(shapes.listed(axes), value.ndim) for axes in (source, destination))
    if len(moved) != len(places):
        raise ShapeError(f"cannot move {len(moved)} axes to {len(places)} positions")
    order = [axis for axis in range(value.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return value.permute(order)


@public
def broadcast_to(x: Input[R], /, shape: ShapeLike) -> R:
    """A view that repeats `x` to fill `shape`."""
    value, target = operand(x), shapes.as_shape(shape)
    if not shapes.broadcasts_to(value.shape, target):
        raise ShapeError(f"cannot broadcast {format_shape(value.shape)} to {format_shape(target)}")
    return apply(Expand(target), placed(value, target))


@overload
def concat(arrays: Sequence[Input[Tensor]] | Tensor | Array, /, axis: int | None = 0) -> Tensor: ...
@overload
def concat(arrays: Sequence[Input[Symbol]], /, axis: int | None = 0) -> Symbol: ...
@public
def concat(arrays: Any, /, axis: int | None = 0) -> Any:
    """Joins tensors along an existing axis. With `axis=None`, each is flattened first."""
    parts = _parts(arrays)
    if axis is None:
        return apply(cmd.concat(0), *map(ravel, parts))
    return apply(cmd.concat(axis), *parts)


@overload
def stack(arrays: Sequence[Input[Tensor]] | Tensor | Array, /, axis: int = 0) -> Tensor: ...
@overload
def stack(arrays: Sequence[Input[Symbol]], /, axis: int = 0) -> Symbol: ...
@public
def stack(arrays: Any, /, axis: int = 0) -> Any:
    """Joins tensors of one shape along a new axis."""
    first, *_ = parts = _parts(arrays)
    for part in parts:
        if shapes.differ(part.shape, first.shape):
            found = f"{format_shape(first.shape)} and {format_shape(part.shape)}"
            raise ShapeError(f"the tensors to stack must have one shape, found {found}")
    along = axis_in(axis, first.ndim + 1)
    return apply(cmd.concat(along), *(expand_dims(part, along) for part in parts))


@public
def unstack(x: Input[R], /, axis: int = 0) -> tuple[R, ...]:
    """Views of the slices along `axis`, without that axis."""
    value = operand(x)
    along = axis_in(axis, value.ndim)
    if isinstance(count := value.shape[along], Dim):
        raise ShapeError(f"cannot unstack axis {along}, since its size {count} is not yet known")
    return tuple(_along(value, along, index) for index in range(count))


@public
def split(x: Input[R], /, indices_or_sections: int | Sequence[Size], axis: int = 0) -> list[R]:
    """Views of a number of equal parts, or of the parts between the listed positions."""
    value = operand(x)
    along = axis_in(axis, value.ndim)
    if shapes.is_list(indices_or_sections):
        ends = [None, *shapes.listed(indices_or_sections), None]
        return [_along(value, along, slice(*pair)) for pair in itertools.pairwise(ends)]
    count, size = shapes.whole(indices_or_sections, "the number of parts"), value.shape[along]
    if count < 1 or dims.differ(size // count * count, size):
        raise ShapeError(
            f"an axis of size {size} does not split into {count} equal parts: "
            "give the number of parts, or a list of the positions at which to cut"
        )
    if isinstance(size, Dim):  # a reshape makes each run check that the parts are equal
        shape = (*value.shape[:along], count, size // count, *value.shape[along + 1 :])
        return list(unstack(reshape(value, shape), along))
    return split(value, [size // count * index for index in range(1, count)], along)


@public
def flip(x: Input[R], /, axis: Axes = None) -> R:
    """A copy with the elements reversed along the given axes, or by default along all."""
    value = operand(x)
    return apply(cmd.flip(axes_in(axis, value.ndim)), value)


@public
def roll(x: Input[R], /, shift: Size | Sequence[Size], axis: Axes = None) -> R:
    """Shifts elements cyclically along the given axes, or by default in row-major order."""
    value = operand(x)
    if axis is None:
        return reshape(roll(ravel(value), shift, 0), value.shape)
    shifts, axes = shapes.listed(shift), shapes.listed(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"found {len(shifts)} shifts for {len(axes)} axes")
    count = max(len(shifts), len(axes))
    for distance, each in zip((shifts * count)[:count], (axes * count)[:count], strict=False):
        along, steps = axis_in(each, value.ndim), -shapes.as_size(distance, "a shift")
        period = dims.larger(value.shape[along], 1)
        head, tail = split(value, [steps - steps // period * period], along)
        value = apply(cmd.concat(along), tail, head, out=Spec(value.shape, value.dtype))
    return value


@public
def tile(x: Input[R], /, reps: ShapeLike) -> R:
    """Repeats the whole of `x`, as often along each of its last axes as `reps` says."""
    value, counts = operand(x), shapes.as_shape(reps)
    value = placed(expand_dims(value, range(len(counts) - value.ndim)), counts)
    return apply(cmd.tile((1,) * (value.ndim - len(counts)) + counts), value)


@public
def repeat(x: Input[R], /, repeats: Size | Sequence[int] | Tensor, axis: int | None = None) -> R:
    """Repeats each slice along `axis`, or by default each element, by one count or by its own."""
    value = ravel(operand(x)) if axis is None else operand(x)
    along = axis_in(axis or 0, value.ndim)
    if isinstance(repeats, Symbol):
        raise OperandError("repeats cannot be a symbol, since the shape would depend on its values")
    given = shapes.listed(repeats.tolist() if isinstance(repeats, Tensor) else repeats)
    counts, size = [shapes.as_shape([count])[0] for count in given], value.shape[along]
    if len(counts) == 1:
        factors = shapes.with_size((1,) * (value.ndim + 1), along + 1, counts[0])
        shape = shapes.with_size(value.shape, along, size * counts[0])
        return reshape(tile(expand_dims(value, along + 1), factors), shape)
    if size != len(counts):
        raise ShapeError(f"found {len(counts)} counts for an axis of size {size}")
    indices = np.repeat(np.arange(size), np.array(shapes.concrete(counts), np.int64))
    return apply(cmd.index_select(along), value, operand(indices, value))


@public
def pad(
    x: Input[R],
    /,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    *,
    constant_values: float = 0,
) -> R:
    """Pads by one width, by one `(before, after)` pair, or by a pair for each axis."""
    value = operand(x)
    if not isinstance(mode, str) or mode not in _PAD_MODES:
        raise ParameterError(f"unknown mode {brief(mode)}{suggestion(mode, _PAD_MODES)}", "mode")
    try:
        pairs = np.broadcast_to(np.array(pad_width, object), (value.ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(
            f"pad_width must be a number, a pair, or a pair for each of {value.ndim} axes, "
            f"found {brief(pad_width)}"
        ) from None
    return apply(cmd.pad(pairs, _PAD_MODES[mode], constant_values), value)


@public
def tril(x: Input[R], /, k: Size = 0) -> R:
    """A copy of each matrix with zeros above diagonal `k`."""
    return apply(cmd.trilu(upper=False, k=k), placed(operand(x), [k]))


@public
def triu(x: Input[R], /, k: Size = 0) -> R:
    """A copy of each matrix with zeros below diagonal `k`."""
    return apply(cmd.trilu(upper=True, k=k), placed(operand(x), [k]))


concatenate, transpose = concat, permute_dims
