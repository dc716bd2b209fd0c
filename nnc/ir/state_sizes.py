"""Finds the sizes of carried states that must equal other sizes, whatever their names are.

An exporter may leave the batch of each cache tensor unnamed, or name it differently from that of
the tokens. As a size that no input has, it would start at 0, and no run could append to the cache.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from nnc.commands.movement import concat
from nnc.core import dims
from nnc.core.dims import Dim, Size
from nnc.ir.nodes import Node
from nnc.ir.values import Value


def implied_sizes(
    updates: Mapping[Value, Value],
    nodes: Iterable[Node],
    others: Sequence[Value],
    dimensions: Mapping[str, Dim],
) -> dict[str, Size]:
    """Returns what each of `dimensions` stands for, which is mostly itself.

    `updates` has the new states, which start empty. `others` has the inputs and earlier states,
    whose sizes keep their names.
    """
    sizes: dict[str, Size] = dict(dimensions)
    fixed = [size for value in others for size in value.shape if isinstance(size, Dim)]
    axes = [
        (old, new)
        for state, update in updates.items()
        for old, new in zip(state.shape, update.shape, strict=True)
        if isinstance(old, Dim) and old not in fixed
    ]
    free: set[Size] = {old for old, _ in axes}

    def settle(name: Size, size: Size) -> None:
        if name in free and (plain := _plain(dims.evaluate(size, sizes), fixed)) is not None:
            sizes[str(name)] = plain
            free.remove(name)

    for name, size in _equated(nodes):
        settle(name, size)
    for name, size in axes:
        if str(name) in dims.names(size):  # else the state merely follows its update
            settle(name, size)
    # A first size that never changes would stay 0, so it is taken to be the inputs' batch.
    batch = next((value.shape[0] for value in others if value.ndim), None)
    for state, update in updates.items():
        if batch and state.ndim and dims.evaluate(update.shape[0], sizes) == state.shape[0]:
            settle(state.shape[0], batch)
    # States that grow alike stay equally long. With one name, their layers share their lowerings.
    by_growth: dict[Size, Size] = {}
    for name, size in axes:
        if name in free:
            sizes[str(name)] = by_growth.setdefault(dims.evaluate(size - name, sizes), name)
            free.remove(name)
    return sizes


def _equated(nodes: Iterable[Node]) -> Iterator[tuple[Size, Size]]:
    """Yields pairs of sizes that a `concat` requires to be equal."""
    for node in nodes:
        if isinstance(node.operation, concat):
            first, *others = node.operands
            joined = node.operation.axis % first.ndim
            for other in others:
                for axis, (a, b) in enumerate(zip(first.shape, other.shape, strict=True)):
                    yield from ((a, b), (b, a)) if axis != joined else ()


def _plain(size: Size, fixed: Sequence[Dim]) -> Size | None:
    """Returns a number, or the first of `fixed` that `size` is or is a broadcast of."""
    if isinstance(size, int):
        return size
    names = dims.names(size)
    for name in (each for each in fixed if str(each) in names):
        trials = (dict.fromkeys(names, other) | {str(name): name} for other in (1, name))
        if all(dims.evaluate(size, trial) == name for trial in trials):
            return name
    return None
