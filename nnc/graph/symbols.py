"""Symbols, and the nodes that write them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, final

from nnc.commands.base import Call, Command
from nnc.core import shapes
from nnc.core.dtypes import DType
from nnc.core.shapes import Index, Shape, ShapeLike, Spec
from nnc.graph.store import Variable
from nnc.graph.views import Expand, Permute, Reshape, Slice, Strided, View

if TYPE_CHECKING:
    from nnc.graph.graph import Graph


class Kind(enum.StrEnum):
    INPUT = "input"
    PARAMETER = "parameter"
    CONSTANT = "constant"
    BOUND = "bound"
    """A concrete tensor, read afresh by every run."""
    UPDATED = "updated"
    """In a trainer, a parameter or optimiser state that each step changes in place."""
    COMPUTED = "computed"


class Origin(NamedTuple):
    """Which value of an imported model a symbol is. Checkpoints go by this, and not by nodes."""

    model: str
    """A digest of what the model's file says."""
    name: str
    """For a variable, that of the initialiser which it starts from."""
    is_plain: bool
    """Whether every release has translated the model into the same nodes."""


@final
class Symbol:
    """A tensor of a graph. It is written once, and its sizes may be named."""

    __slots__ = ("graph", "kind", "name", "origin", "spec", "variable")

    def __init__(
        self,
        graph: Graph,
        name: str,
        spec: Spec,
        kind: Kind = Kind.COMPUTED,
        variable: Variable | None = None,
    ) -> None:
        self.graph = graph
        self.name = name
        self.spec = spec
        self.kind = kind
        self.variable = variable
        self.origin: Origin | None = None

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return self.spec.rank

    @property
    def trainable(self) -> bool:
        """Whether this is a parameter that `minimize` trains without being told to."""
        return self.variable is not None and self.variable.trainable

    @shapes.warns_of_separate_sizes
    def view(
        self, shape: ShapeLike, offset: ShapeLike = 0, strides: ShapeLike | None = None
    ) -> Symbol:
        """As `Tensor.view`, over this symbol's elements in row-major order."""
        return self._viewed(Strided(shape, offset, strides))

    def reshape(self, *shape: ShapeLike) -> Symbol:
        """The same elements under another shape, in which one size may be -1."""
        return self._viewed(Reshape(shapes.unpacked(shape)))

    def permute(self, *axes: ShapeLike) -> Symbol:
        return self._viewed(Permute(shapes.unpacked(axes)))

    def expand(self, *shape: ShapeLike) -> Symbol:
        """This symbol broadcast with `shape`, without a copy."""
        return self._viewed(Expand(shapes.unpacked(shape)))

    def __getitem__(self, key: Index) -> Symbol:
        return self._viewed(Slice(key))

    # Or Python would iterate by indexing, and never stop on a named dimension.
    __iter__: Any = None

    def __repr__(self) -> str:
        return f"<symbol {self.name!r} {self.spec}>"

    def _viewed(self, view: View) -> Symbol:
        result: Symbol = self.graph.add(view, [self])
        return result


class Node(NamedTuple):
    """One use of a command or view. Empty slots, and those a backward ignores, hold None."""

    operation: Command | View
    inputs: tuple[Symbol | None, ...]
    outputs: tuple[Symbol | None, ...]

    @property
    def title(self) -> str:
        """What messages call this node: it goes by the name of its first output."""
        return f"node {next((symbol.name for symbol in self.outputs if symbol), '')!r}"

    def call(self) -> Call:
        """The checked call, for a node that is no view."""
        inputs, outputs = (
            tuple(s and s.spec for s in side) for side in (self.inputs, self.outputs)
        )
        return _resolve(self.operation, inputs, outputs)

    def renamed(self, replacements: Mapping[Symbol, Symbol]) -> Node:
        inputs, outputs = (
            tuple(s and replacements.get(s, s) for s in side)
            for side in (self.inputs, self.outputs)
        )
        return Node(self.operation, inputs, outputs)


def view_roots(nodes: Iterable[Node]) -> dict[Symbol | None, Symbol | None]:
    """For the result of each view, the symbol whose elements it shows."""
    roots: dict[Symbol | None, Symbol | None] = {}
    for operation, inputs, outputs in nodes:
        if isinstance(operation, View):
            roots[outputs[0]] = roots.get(inputs[0], inputs[0])
    return roots


# Networks repeat their layers.
_resolve = functools.lru_cache(maxsize=4096)(Command.resolve)
