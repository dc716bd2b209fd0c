"""Flattens nested lists, tuples and dicts (pytrees) into their leaves, and rebuilds them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple


class Structure(NamedTuple):
    """A container without its leaves, for which None stands. It is hashable."""

    kind: type
    keys: tuple[Any, ...] | None
    children: tuple[Structure | None, ...]


def flatten(tree: Any) -> tuple[list[Any], Structure | None]:
    leaves: list[Any] = []
    return leaves, _collect(tree, leaves)


def unflatten(structure: Structure | None, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def in_order_of(structure: Structure | None, tree: Any) -> Any:
    """Gives the dicts in `tree` the order of keys that `structure` has, where the two agree."""
    if structure is None:
        return tree
    _, keys, children = structure
    if keys is not None and isinstance(tree, dict) and tree.keys() == set(keys):
        return {key: in_order_of(each, tree[key]) for key, each in zip(keys, children, strict=True)}
    if keys is None and isinstance(tree, tuple | list) and len(tree) == len(children):
        return tuple(map(in_order_of, children, tree))
    return tree


def _collect(tree: Any, leaves: list[Any]) -> Structure | None:
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        return Structure(kind, None, tuple([_collect(child, leaves) for child in tree]))
    if kind is dict or kind is OrderedDict:
        return Structure(kind, (*tree,), tuple([_collect(x, leaves) for x in tree.values()]))
    leaves.append(tree)
    return None


def _build(structure: Structure | None, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    built = [_build(child, leaves) for child in children]
    if keys is not None:
        return kind(zip(keys, built, strict=True))
    return getattr(kind, "_make", kind)(built)
