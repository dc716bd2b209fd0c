"""Functions that select elements by index or by rank."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

from typing import Any

from nnc import cmd
from nnc.core import shapes
from nnc.core.creation import tensor
from nnc.core.dims import Size
from nnc.core.dtypes import INTEGERS, DTypeLike
from nnc.core.errors import DTypeError, ShapeError
from nnc.core.shapes import format_shape
from nnc.expressions.dispatch import apply, device_of, placed
from nnc.expressions.manipulation import broadcast_to, ravel
from nnc.expressions.promotion import as_indices
from nnc.expressions.signatures import Input, R, axis_in, operand, public
from nnc.ir.symbols import Symbol


def _indices(indices: object, *peers: object) -> Any:
    value = operand(indices, *peers)
    is_empty_list = isinstance(indices, list | tuple) and not value.size
    if value.dtype not in INTEGERS and not is_empty_list:
        raise DTypeError(f"indices must be integers, found {value.dtype}")
    return as_indices(value)


def _along(x: object, axis: int | None, *peers: object) -> tuple[Any, int]:
    """Returns an operand and a checked axis. None stands for all elements as one vector."""
    value = operand(x, *peers)
    return (ravel(value), 0) if axis is None else (value, axis_in(axis, value.ndim))


def _sorted(x: object, axis: int | None, descending: bool) -> Any:
    value, along = _along(x, axis)
    return apply(cmd.top_k(value.shape[along], along, largest=descending), value)


@public
def take(x: Input[R], indices: Input[R], /, axis: int | None = None) -> R:
    """The slices along `axis` at `indices`, or without an axis the elements in row-major order."""
    value, along = _along(x, axis, indices)
    return apply(cmd.index_select(along), value, _indices(indices, value))


@public
def take_along_axis(x: Input[R], indices: Input[R], /, axis: int | None = -1) -> R:
    """For each index, one element along `axis`. On the other axes, the operands broadcast."""
    value, along = _along(x, axis, indices)
    chosen = _indices(indices, value)
    others = [shapes.with_size(each.shape, along, 1) for each in (value, chosen)]
    if chosen.ndim != value.ndim or (common := shapes.broadcast(*others)) is None:
        raise ShapeError(
            f"indices must have the rank of x {format_shape(value.shape)}, and broadcast with it "
            f"but on axis {along}, found {format_shape(chosen.shape)}"
        )
    value, chosen = (
        each
        if shape == common
        else broadcast_to(each, shapes.with_size(common, along, each.shape[along]))
        for each, shape in zip((value, chosen), others, strict=True)
    )
    return apply(cmd.gather_elements(along), value, chosen)


@public
def sort(
    x: Input[R], /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> R:
    """A sorted copy, in which NaN counts as the largest value. The sort is always stable."""
    return _sorted(x, axis, descending)[0]


@public
def argsort(
    x: Input[R], /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> R:
    """The int64 indices that sort `x`. Equal values always keep their order."""
    return _sorted(x, axis, descending)[1]


@public
def top_k(x: Input[R], /, k: Size | Symbol, axis: int = -1, *, largest: bool = True) -> tuple[R, R]:
    """The `k` largest or smallest values along `axis`, in order, and their int64 indices."""
    count = k.as_size() if isinstance(k, Symbol) else k
    return apply(cmd.top_k(count, axis, largest), placed(operand(x), [k]))


@public
def one_hot(indices: Input[R], /, depth: Size, axis: int = -1, dtype: DTypeLike = "float32") -> R:
    """1 at each index along a new axis of size `depth`, and 0 elsewhere."""
    chosen = placed(_indices(indices), [depth])
    return apply(cmd.one_hot(depth, axis), chosen, tensor([0, 1], dtype, device_of([chosen])))
