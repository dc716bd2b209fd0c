"""Functions whose results have sizes that depend on the elements of their operands.

On symbols, each counts first, makes a dimension of that count, and then fills results of that size.
"""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from nnc import cmd
from nnc.core import dims, recording, shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, format_shape
from nnc.core.tensor import Tensor
from nnc.expressions.dimensions import counted
from nnc.expressions.dispatch import apply, traced_graph
from nnc.expressions.manipulation import concat, moveaxis, ravel, reshape, stack
from nnc.expressions.promotion import promote, scalar
from nnc.expressions.signatures import Input, R, axis_in, operand, public
from nnc.ir.bodies import add_loop

_INDEX = DType.INT64


class UniqueAll(NamedTuple):
    values: Any
    indices: Any
    inverse_indices: Any
    counts: Any


class UniqueCounts(NamedTuple):
    values: Any
    counts: Any


class UniqueInverse(NamedTuple):
    values: Any
    inverse_indices: Any


@public
def flatnonzero(x: Input[R], /, *, name: str | None = None) -> R:
    """The int64 positions of the elements that are not zero, counted in row-major order.

    For a symbol, the number of them is a new dimension, which is called `name` if that is given.
    Calls on the same symbol share it, so that `x[mask]` and `y[mask]` have the same shape.
    """
    value = _traced(x)

    def positions() -> Any:
        return _true_positions(ravel(value).astype(DType.BOOL, copy=False), "nonzero", name)

    if isinstance(value, Tensor) or name is not None:
        return positions()
    return value.graph.reuse(("nonzero", value.graph.symbol(value)), positions)


@public
def nonzero(x: Input[R], /, *, name: str | None = None) -> tuple[R, ...]:
    """The indices of the elements that are not zero, as one int64 vector for each axis."""
    value = operand(x)
    if not value.ndim:
        raise ShapeError("nonzero needs an axis to give indices on: use flatnonzero for rank 0")
    rest: Any = flatnonzero(value, name=name)
    indices = []
    for size in value.shape[:0:-1]:
        length = scalar(dims.larger(size, 1), _INDEX, rest)
        indices.append(apply(cmd.mod(), rest, length))
        rest = apply(cmd.trunc_div(), rest, length)
    return rest, *indices[::-1]


@public
def argwhere(x: Input[R], /, *, name: str | None = None) -> R:
    """The indices of the elements that are not zero, as an int64 matrix with a row for each."""
    value = operand(x)
    if not value.ndim:
        return flatnonzero(value, name=name)[:, None][:, :0]
    return stack(nonzero(value, name=name), axis=1)


@public
def compress(
    condition: Input[R], x: Input[R], /, axis: int | None = None, *, name: str | None = None
) -> R:
    """The slices along `axis` for which the vector `condition` is true. It may end early."""
    chosen, value = operand(condition, x), operand(x, condition)
    if chosen.ndim != 1:
        raise ShapeError(f"condition must be a vector, found shape {format_shape(chosen.shape)}")
    value, along = (ravel(value), 0) if axis is None else (value, axis_in(axis, value.ndim))
    return apply(cmd.index_select(along), value, flatnonzero(chosen, name=name))


@public
def unique(
    x: Input[R],
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,  # noqa: A002
    name: str | None = None,
) -> Any:
    """The distinct elements, or slices along `axis`, in rising order or else as they first occur.

    On request it also returns where each first occurs, the indices that rebuild `x` from them, and
    how often each occurs.
    """
    value = _traced(x)
    source, along = (ravel(value), 0) if axis is None else (value, axis_in(axis, value.ndim))
    length, others = source.shape[along], shapes.with_size(source.shape, along, 1)
    rows = reshape(moveaxis(source, along, 0), (length, dims.product(others)))
    order = _lexicographic_order(rows)
    is_first = _differs_from_previous(_take(rows, order), equal_nan)
    starts = _true_positions(is_first, "unique", name)
    firsts = _take(order, starts)
    arrangement = None if sorted else _sorting_order(firsts)

    def arranged(vector: Any) -> Any:
        return vector if arrangement is None else _take(vector, arrangement)

    firsts = arranged(firsts)
    results = [apply(cmd.index_select(along), source, firsts), *[firsts] * bool(return_index)]
    if return_inverse:
        groups = _take(_running_count(is_first) - 1, _inverted(order))
        groups = groups if arrangement is None else _take(_inverted(arrangement), groups)
        results.append(reshape(groups, value.shape) if axis is None else groups)
    if return_counts:
        ends = concat([starts, scalar(length, _INDEX, starts)[None]])[1:]
        results.append(arranged(ends - starts))
    return tuple(results) if results[1:] else results[0]


@public
def unique_values(x: Input[R], /) -> R:
    """The array API's form of `unique`. In these four functions, no NaN equals another."""
    return unique(x, equal_nan=False)


@public
def unique_counts(x: Input[R], /) -> UniqueCounts:
    """The distinct elements, and how often each occurs."""
    return UniqueCounts(*unique(x, return_counts=True, equal_nan=False))


@public
def unique_inverse(x: Input[R], /) -> UniqueInverse:
    """The distinct elements, and the indices that rebuild `x` from them."""
    return UniqueInverse(*unique(x, return_inverse=True, equal_nan=False))


@public
def unique_all(x: Input[R], /) -> UniqueAll:
    """All four results of `unique`."""
    return UniqueAll(*unique(x, True, True, True, equal_nan=False))


@public
def nms(
    boxes: Input[R], scores: Input[R], /, iou_threshold: float = 0.5, *, name: str | None = None
) -> R:
    """The indices of the `boxes` [N, 4] that `cmd.nms` keeps, by falling score, without padding."""
    corners, ranks = promote(_traced(boxes), _traced(scores), floating=True)
    if ranks.ndim != 1:
        raise ShapeError(f"scores must be a vector, found shape {format_shape(ranks.shape)}")
    padded = apply(cmd.nms(iou_threshold), corners, ranks)
    count = counted((padded >= 0).sum(), "kept", name)
    return reshape(padded[:count], (count,))


def _traced(x: object) -> Any:
    """Returns an operand, as a symbol if a compiled function will find other values in it."""
    value, graph = operand(x), traced_graph()
    is_followed = isinstance(value, Tensor) and graph is not None and graph is recording.current()
    return graph.capture(value) if is_followed and graph.follows(value) else value


def _true_positions(mask: Any, stem: str, name: str | None) -> Any:
    if isinstance(mask, Tensor):  # the host must see the mask anyway, to allocate the result
        return operand(np.flatnonzero(mask.to("cpu").numpy()), mask)
    count = counted(mask.sum(dtype=_INDEX), stem, name)
    # Each true element writes its position to the slot after those before it. So does each false
    # one, but the next true element then overwrites that. A spare slot takes the last false ones.
    slots = apply(cmd.min(), _running_count(mask, exclusive=True), scalar(count, _INDEX, mask))
    blank = apply(cmd.set(0), out=Spec((count + 1,), _INDEX), like=mask)
    return apply(cmd.scatter_elements(), blank, slots, _range(mask.shape[0], mask))[:count]


def _running_count(mask: Any, exclusive: bool = False) -> Any:
    return apply(cmd.cumsum(0, exclusive), mask.astype(_INDEX))


def _range(length: Size, like: Any) -> Any:
    return apply(cmd.arange(), out=Spec((length,), _INDEX), like=like)


def _take(x: Any, indices: Any) -> Any:
    return apply(cmd.index_select(0), x, indices)


def _sorting_order(vector: Any) -> Any:
    return apply(cmd.top_k(vector.shape[0], 0, largest=False), vector)[1]


def _inverted(permutation: Any) -> Any:
    positions = _range(permutation.shape[0], permutation)
    return apply(cmd.scatter_elements(), positions, permutation, positions)


def _lexicographic_order(rows: Any) -> Any:
    """Sorts by each column, from the last. Each sort is stable, and so keeps the earlier ones."""
    length, width = rows.shape
    if isinstance(width, int) and width == 1:
        return _sorting_order(rows[:, 0])

    def sort_by(order: Any, column: Any) -> Any:
        return _take(order, _sorting_order(_take(column, order)))

    order, columns = _range(length, rows), rows.T[::-1]
    if isinstance(rows, Tensor):
        return functools.reduce(sort_by, (columns[i] for i in range(width)), order)
    return add_loop(rows.graph, lambda given: [sort_by(*given)], [order], [columns])[0]


def _differs_from_previous(rows: Any, equal_nan: bool) -> Any:
    """True for the first row, and for each that is unlike the one before."""
    positions = _range(rows.shape[0], rows)
    previous = _take(rows, positions - 1)
    differs = apply(cmd.not_equal(), rows, previous)
    if equal_nan and rows.dtype.is_float:
        differs = differs & ~(apply(cmd.isnan(), rows) & apply(cmd.isnan(), previous))
    return differs.any(1) | (positions < 1)
