"""Indexing by arrays of integers and by masks, which NumPy calls advanced indexing.

The integers, slices and new axes of an index give a view. A gather then picks from the axes that
the arrays index, and an assignment scatters to them.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from nnc.commands.indexing import gather_nd, index_select
from nnc.commands.movement import concat
from nnc.core import shapes
from nnc.core.dims import Dim
from nnc.core.dtypes import INDICES, Array, DType
from nnc.core.errors import BoundsError, DTypeError, ShapeError, brief
from nnc.core.shapes import WHOLE_AXIS, Shape, format_shape
from nnc.core.tensor import Tensor
from nnc.expressions.dispatch import Operand, apply, placed
from nnc.expressions.promotion import as_indices, as_operand, promote
from nnc.expressions.searching import nonzero
from nnc.ir.symbols import Symbol
from nnc.ir.views import Expand

_gather_nd, _along = gather_nd(), functools.cache(index_select)
_side_by_side = concat(axis=-1)


class Selection(NamedTuple):
    """An index, split into the view that its basic entries give and the arrays that remain."""

    view: Any
    indices: list[Any]
    axes: list[int]
    """For each of `indices`, the axis of `view` that it picks from."""
    place: int
    """The axis of the result at which the broadcast shape of `indices` begins."""

    @property
    def other_axes(self) -> list[int]:
        return [axis for axis in range(self.view.ndim) if axis not in self.axes]

    @property
    def index_shape(self) -> Shape:
        shape: Shape | None = ()
        for index in self.indices:
            if (shape := shapes.broadcast(shape or (), index.shape)) is None:
                found = " and ".join(format_shape(each.shape) for each in self.indices)
                raise ShapeError(f"indices of shapes {found} do not broadcast together")
        return shape or ()

    def as_tuples(self) -> tuple[Any, Any]:
        """Returns the operands of `gather_nd`, whose result has the axes of the indices first."""
        whole = Expand(self.index_shape)
        indices = (placed(index, self.index_shape) for index in promote(*self.indices))
        columns = [apply(whole, index)[..., None] for index in indices]
        tuples = apply(_side_by_side, *columns) if columns[1:] else columns[0]
        return permuted(self.view, [*self.axes, *self.other_axes]), tuples


def select(x: Any, key: Any) -> Any:
    """Computes `x[key]` for any index. The result is a copy if the index holds an array."""
    if isinstance(key, Tensor) and key.dtype in INDICES and x.ndim:  # as an embedding looks up
        is_beside = isinstance(x, Symbol) or key.device == x.device
        return apply(_along(0), x, key if is_beside else _entry(key, x))
    chosen = split(placed(x, key if isinstance(key, tuple) else [key]), key)
    if not chosen.indices:
        return chosen.view
    if len(chosen.indices) == 1:
        (index,), (start,) = chosen.indices, chosen.axes
        picked = apply(_along(start), chosen.view, index)
    else:
        picked, start = apply(_gather_nd, *chosen.as_tuples()), 0
    return moved(picked, start, len(chosen.index_shape), chosen.place)


def split(x: Any, key: Any) -> Selection:
    entries = [_entry(entry, x) for entry in (key if isinstance(key, tuple) else (key,))]
    spare = x.ndim - sum(map(_axes_used, entries))
    if spare < 0:
        raise BoundsError(f"{x.ndim - spare} indices are too many for rank {x.ndim}")
    basic: list[Any] = []
    indices: list[Any] = []
    axes: list[int] = []
    source_axis = view_axis = 0
    for entry in entries:
        used = spare if entry is ... else _axes_used(entry)
        if not isinstance(entry, Tensor | Symbol):
            basic.append(entry)
            view_axis += 1 if entry is None else 0 if isinstance(entry, int) else used
        else:
            arrays = [entry]
            if entry.dtype is DType.BOOL:
                arrays = _positions(entry, x.shape[source_axis : source_axis + used])
            basic += [WHOLE_AXIS] * used or [None]  # a mask of rank 0 indexes a new axis
            indices += arrays
            axes += range(view_axis, view_axis + len(arrays))
            view_axis += len(arrays)
        source_axis += used
    # As in NumPy, the indices' axes come first if anything but an integer separates two arrays, or
    # an array from an integer.
    runs = itertools.groupby(isinstance(entry, int | Tensor | Symbol) for entry in entries)
    is_one_run = sum(picks for picks, _ in runs) == 1
    view = x if indices and all(entry is WHOLE_AXIS for entry in basic) else x[tuple(basic)]
    return Selection(view, indices, axes, axes[0] if axes and is_one_run else 0)


def moved(x: Any, start: int, count: int, place: int) -> Any:
    """A view in which the `count` axes that begin at `start` begin at `place` instead."""
    others = [*range(start), *range(start + count, x.ndim)]
    return permuted(x, [*others[:place], *range(start, start + count), *others[place:]])


def permuted(x: Any, order: list[int]) -> Any:
    return x if order == sorted(order) else x.permute(order)


def _entry(entry: Any, x: Operand) -> Any:
    """Converts one entry of an index to a basic one, or to a tensor or symbol of indices."""
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if isinstance(entry, list | tuple | range):
        entry = _listed_indices(entry)
    elif isinstance(entry, np.ndarray) and entry.dtype.kind in "iu":
        entry = entry if entry.ndim else int(entry)
    if not isinstance(entry, Tensor | Symbol | np.ndarray | Dim):
        return shapes.whole(entry, "an index that is no slice, list or array")
    index = as_operand(entry, x)
    if index.dtype.is_float:
        raise DTypeError(f"indices must be integers or bools, found {index.dtype}")
    if isinstance(index, Tensor) and isinstance(x, Tensor) and index.device == "cpu":
        index = index.to(x.device)
    return index if index.dtype is DType.BOOL else as_indices(index)


def _listed_indices(entries: Any) -> Array:
    try:
        array = np.asarray(entries)
    except (ValueError, TypeError):
        array = None
    if array is None or (array.size and array.dtype.kind not in "iub"):
        raise DTypeError(f"a list of indices must hold integers or bools, found {brief(entries)}")
    return array if array.size or array.dtype == bool else array.astype(np.int64)


def _axes_used(entry: Any) -> int:
    if isinstance(entry, Tensor | Symbol) and entry.dtype is DType.BOOL:
        return entry.ndim
    return int(entry is not None and entry is not ...)


def require_mask_shape(mask: Operand, shape: Shape) -> None:
    if shapes.differ(mask.shape, shape):
        raise BoundsError(
            f"a mask of shape {format_shape(mask.shape)} does not fit axes of sizes "
            f"{format_shape(shape)}"
        )


def _positions(mask: Operand, shape: Shape) -> list[Any]:
    """Returns the indices of a mask's true elements, with one vector for each of its axes."""
    require_mask_shape(mask, shape)
    checked: Any = mask
    if mask.shape != shape:
        # Only a run can compare named sizes. The first reshape refuses a mask that was broadcast.
        checked = placed(mask, shape).expand(shape).reshape(mask.shape).reshape(shape)
    return list(nonzero(checked if shape else checked[None]))
