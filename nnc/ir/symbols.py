"""Symbols: the handles on values with which a graph is built."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from nnc.commands.communication import data_transfer
from nnc.core import dims, shapes
from nnc.core.deferred import deferred
from nnc.core.devices import as_device
from nnc.core.dims import Size
from nnc.core.errors import GraphError
from nnc.core.expression import Expression
from nnc.core.shapes import Shape, ShapeLike
from nnc.ir.values import Value
from nnc.ir.views import Expand, Permute, Reshape, Slice, Strided, View

if TYPE_CHECKING:
    from nnc.core.dims import Dim  # noqa: F401
    from nnc.core.dtypes import Array  # noqa: F401
    from nnc.core.tensor import Tensor  # noqa: F401


class _Recent(threading.local):
    """The graphs from which this thread has read a symbol's shape, with the latest last."""

    def __init__(self) -> None:
        self.graphs: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


_recent = _Recent()


def graphs_by_last_use() -> list[Any]:
    """The graphs that a named size may have come from, with the likeliest first."""
    return list(_recent.graphs)[::-1]


class Symbol(Value, Expression["Symbol", "Symbol | Tensor | Array | float | Dim"]):
    """A tensor of a graph. It is written once, and its sizes may be named.

    Passes never see symbols: `Builder.function` turns them into plain values.
    """

    __slots__ = ("graph",)

    def __init__(self, graph: Any, value: Value) -> None:
        super().__init__(value.name, value.spec, value.kind, value.variable, value.origin)
        self.graph = graph
        """The graph that this symbol belongs to."""

    @property
    def shape(self) -> Shape:
        """The size of each axis, as an integer or an expression in named sizes."""
        # This lets `nnc.arange(x.shape[0])` find its graph, which a named size does not know.
        _recent.graphs.pop(self.graph, None)
        _recent.graphs[self.graph] = None
        return self.spec.shape

    @property
    def size(self) -> Size:
        """The number of elements, which may be an expression in named sizes."""
        return dims.product(self.shape)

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
        """A view with its axes in the given order."""
        return self._add(Permute(shapes.unpacked(axes)))

    def expand(self, *shape: ShapeLike) -> Symbol:
        """This symbol broadcast with `shape`, without a copy."""
        return self._add(Expand(shapes.unpacked(shape)))

    def contiguous(self) -> Symbol:
        """This symbol, whose layout the compiler chooses. It lets code for tensors build graphs."""
        return self

    def copy(self) -> Symbol:
        """A new symbol of the same value."""
        result: Symbol = self.graph.add(data_transfer(), [self])
        return result

    @property
    def device(self) -> str:
        """Where tensors for use with this symbol belong. A plan moves the CPU's to its device."""
        return getattr(self.graph, "device", "cpu")

    def to(self, device: str) -> Symbol:
        if as_device(device) != self.device:
            raise GraphError(
                f"a plan runs on one device, so a symbol cannot move to {device}: "
                "move the plan's inputs or its results"
            )
        return self

    def __getitem__(self, key: Any) -> Symbol:
        key = tuple(map(_with_sizes, key)) if isinstance(key, tuple) else _with_sizes(key)
        return self._add(Slice(key)) if shapes.is_basic_index(key) else self._select(key)

    @deferred("dimensions.as_size")
    def as_size(self, may_be_negative: bool = False) -> Any: ...

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise GraphError(
            f"symbol {self.name!r} cannot be assigned to, since a symbol is written once: make a "
            "new one with nnc.where, nnc.concat or cmd.scatter_nd()"
        )

    # Otherwise Python would iterate by indexing, which never ends along a named dimension.
    __iter__: Any = None
    # Makes NumPy leave `array + symbol` to the symbol.
    __array_ufunc__ = None

    def _add(self, view: View) -> Symbol:
        result: Symbol = self.graph.add(view, [self])
        return result


def _with_sizes(entry: Any) -> Any:
    """Turns the symbols among the bounds of a slice into computed sizes."""
    if not isinstance(entry, slice):
        return entry
    start, stop = (
        x.as_size(True) if isinstance(x, Symbol) else x for x in (entry.start, entry.stop)
    )
    return slice(start, stop, entry.step)


class ReaderSymbol(Symbol):
    """A symbol that only a file reader sees. Pattern matching needs `==` to be plain identity."""

    __slots__ = ()
    __eq__: Any = object.__eq__
    __ne__: Any = object.__ne__
    __hash__ = object.__hash__
    shape = Value.shape


class Condition(Symbol):
    """The result of a comparison, which Python's `if` would otherwise always take for true."""

    __slots__ = ()

    def __bool__(self) -> NoReturn:
        raise GraphError(
            f"the condition {self.name!r} has no value until the graph runs, so Python cannot "
            "branch on it: use nnc.cond or nnc.while_loop, choose by element with nnc.where or "
            "cmd.where(), or write `is not None`"
        )


class PendingSymbol(Symbol):
    """The result of `==` or `!=`, whose node is added at any use other than asking its truth."""

    __slots__ = ("_add_node", "_added", "_truth")

    def __init__(
        self, graph: Any, add_node: Callable[[], Symbol], truth: Callable[[], bool]
    ) -> None:
        self.graph, self._add_node, self._truth = graph, add_node, truth
        self._added: Symbol | None = None

    def added(self) -> Symbol:
        """The symbol that the graph knows."""
        # The graph takes the node back if it refuses the one that first needed it.
        if self._added is None or self.graph.symbols.get(self._added.name) is not self._added:
            self._added = self._add_node()
        return self._added

    def __bool__(self) -> Any:
        return self._truth()

    def __getattr__(self, name: str) -> Any:
        if name not in Value.__slots__:
            raise AttributeError(f"a symbol has no attribute {name!r}")
        return getattr(self.added(), name)
