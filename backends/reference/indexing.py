"""Gathers and scatters."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.ranges import within
from nnc.backends.reference.common.sums import sum_into
from nnc.commands.indexing import ByElements, Gather, Indexed, Scatter
from nnc.core.dtypes import Array

_UFUNCS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def _checked(indices: Array, size: int) -> Array:
    return within("indices", indices, -size, size)


def _flat_positions(command: Indexed, x: Array, indices: Array) -> Array:
    """Returns the position of each selected element in the flattened `x`."""
    numbers = np.arange(x.size).reshape(x.shape)
    if isinstance(command, ByElements):
        key: list[Array] = list(np.indices(indices.shape, sparse=True))
        key[command.axis] = _checked(indices, x.shape[command.axis])
        return numbers[tuple(key)]
    batch = command.params.get("batch_dims", 0)
    key = list(np.indices(indices.shape[:-1], sparse=True)[:batch])
    key += map(_checked, (indices[..., i] for i in range(indices.shape[-1])), x.shape[batch:])
    return np.broadcast_to(numbers[tuple(key)], (*indices.shape[:-1], *x.shape[len(key) :]))


def _combined(x: Array, places: Array, updates: Array | float, reduction: str) -> Array:
    y = x.copy()
    if reduction == "none":
        y.put(places, updates)
    else:
        _UFUNCS[reduction].at(y.reshape(-1), places.ravel(), np.ravel(updates))
    return y


@forward(cmd.gather_elements, cmd.gather_nd)
def _gather(command: Gather, x: Array, indices: Array, y: Array) -> None:
    y[...] = x.ravel()[_flat_positions(command, x, indices)]


@backward(cmd.gather_elements, cmd.gather_nd)
def gather_backward(command: Gather, dy: Array, indices: Array, dx: Array, dindices: None) -> None:
    dx[...] = _combined(np.zeros_like(dx), _flat_positions(command, dx, indices), dy, "add")


@forward(cmd.scatter_elements, cmd.scatter_nd)
def _scatter(command: Scatter, x: Array, indices: Array, updates: Array, y: Array) -> None:
    positions = _flat_positions(command, x, indices)
    y[...] = _combined(x, positions, updates, command.params["reduction"])


@backward(cmd.scatter_elements, cmd.scatter_nd)
def _scatter_backward(
    command: Scatter,
    dy: Array,
    x: Array,
    indices: Array,
    updates: Array,
    dx: Array | None,
    dindices: None,
    dupdates: Array | None,
) -> None:
    """Treats each element of `x` and its updates as the terms of one reduction."""
    reduction, picks = command.params["reduction"], _flat_positions(command, dy, indices)
    places = np.append(np.arange(dy.size), picks)
    slopes = dy.ravel()[places]

    def over_terms(values: Array, reduction: str) -> Array:
        return _combined(values[: dy.size], picks, values[dy.size :], reduction)[places]

    if reduction == "none":
        write_order = np.arange(places.size)
        slopes = np.where(write_order == over_terms(write_order, "max"), slopes, 0)
    elif reduction == "mul":
        is_zero = (terms := np.append(x, updates)) == 0
        factors = np.where(is_zero, 1, terms)
        other_zeros = over_terms(is_zero * 1, "add") - is_zero
        slopes = slopes * over_terms(factors, "mul") / factors * (other_zeros == 0)
    elif reduction != "add":
        terms = np.append(x, updates)
        ties = (terms == over_terms(terms, reduction)) | np.isnan(terms)
        slopes = np.where(ties, slopes / over_terms(ties * 1, "add"), 0)
    sum_into(dx, slopes[: dy.size].reshape(dy.shape))
    sum_into(dupdates, slopes[dy.size :].reshape(picks.shape))


def _sources(indices: Array, size: int) -> list[tuple[Array, Array | None]]:
    """Returns the rows that each index reads, with their weights if they are interpolated."""
    blends = indices.dtype.kind == "f"
    within("indices", indices, 0 if blends else -size, size)
    if not blends:
        return [(indices.ravel(), None)]
    fraction, whole = np.modf(indices.ravel())
    row = whole.astype(np.int64)
    return [(row, 1 - fraction), (np.minimum(row + 1, size - 1), fraction)]


def _picks_last(picked: Array, shape: tuple[int, ...], axis: int, count: int) -> Array:
    """Views the slices selected from a tensor of `shape`, with the indices as one last axis."""
    axis %= len(shape)
    return np.moveaxis(picked.reshape(*shape[:axis], count, *shape[axis + 1 :]), axis, -1)


@forward(cmd.index_select)
def _index_select(command: cmd.index_select, x: Array, indices: Array, y: Array) -> None:
    table = np.moveaxis(x, command.axis, -1)
    first, *others = (
        table[..., row] if weight is None else table[..., row] * weight
        for row, weight in _sources(indices, table.shape[-1])
    )
    _picks_last(y, x.shape, command.axis, indices.size)[...] = sum(others, first)


@backward(cmd.index_select)
def _index_select_backward(
    command: cmd.index_select, dy: Array, indices: Array, dx: Array, dindices: None
) -> None:
    table = np.moveaxis(dx, command.axis, -1)
    dy = _picks_last(dy, dx.shape, command.axis, indices.size)
    table[...] = 0
    for row, weight in _sources(indices, table.shape[-1]):
        shares = dy if weight is None else dy * weight
        np.add.at(table.T, row, shares.T)
