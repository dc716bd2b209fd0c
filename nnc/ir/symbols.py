"""Symbols: the handles on values with which a graph is built."""

from __future__ import annotations

from typing import Any

from nnc.core import shapes
from nnc.core.shapes import Index, ShapeLike
from nnc.ir.values import Value
from nnc.ir.views import Expand, Permute, Reshape, Slice, Strided, View


class Symbol(Value):
    """A tensor of a graph. It is written once, and its sizes may be named.

    Passes never see symbols: `Builder.function` turns them into plain values.
    """

    __slots__ = ("graph",)

    def __init__(self, graph: Any, value: Value) -> None:
        super().__init__(value.name, value.spec, value.kind, value.variable, value.origin)
        self.graph = graph
        """The graph that this symbol belongs to."""

    @shapes.warns_of_separate_sizes
    def view(
        self, shape: ShapeLike, offset: ShapeLike = 0, strides: ShapeLike | None = None
    ) -> Symbol:
        """Works as `Tensor.view` does, over this symbol's elements in row-major order."""
        return self._add(Strided(shape, offset, strides))

    def reshape(self, *shape: ShapeLike) -> Symbol:
        """The same elements under another shape, in which one size may be -1."""
        return self._add(Reshape(shapes.unpacked(shape)))

    def permute(self, *axes: ShapeLike) -> Symbol:
        return self._add(Permute(shapes.unpacked(axes)))

    def expand(self, *shape: ShapeLike) -> Symbol:
        """This symbol broadcast with `shape`, without a copy."""
        return self._add(Expand(shapes.unpacked(shape)))

    def __getitem__(self, key: Index) -> Symbol:
        return self._add(Slice(key))

    # Otherwise Python would iterate by indexing, which never ends along a named dimension.
    __iter__: Any = None

    def _add(self, view: View) -> Symbol:
        result: Symbol = self.graph.add(view, [self])
        return result
