"""Functions: the immutable form of a graph, which every pass takes and returns."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType

from nnc.core.dims import Dim, terms
from nnc.ir.dimensions import definitions
from nnc.ir.nodes import Node
from nnc.ir.preprocessing import Preprocessing
from nnc.ir.states import State
from nnc.ir.values import Kind, Value
from nnc.ir.variables import Variable


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Function:
    """Nodes in topological order, from inputs and variables to outputs."""

    inputs: Mapping[str, Value]
    variables: Sequence[Value]
    """The named parameters, constants and captured tensors, whether or not a node reads them."""
    nodes: Sequence[Node]
    outputs: Mapping[str, Value]
    aliases: Mapping[Value, Value]
    """Maps a result to the variable or state in whose memory it is written.

    The nodes that overwrite variables come last.
    """
    preprocessing: Mapping[str, Preprocessing]
    """How files become inputs."""
    states: Mapping[str, State]

    def __post_init__(self) -> None:
        for name, field in vars(self).items():
            frozen = MappingProxyType(dict(field)) if isinstance(field, Mapping) else tuple(field)
            object.__setattr__(self, name, frozen)

    def __reduce__(self) -> tuple[object, ...]:
        fields = (getattr(self, field.name) for field in dataclasses.fields(self))
        return Function, tuple(dict(each) if isinstance(each, Mapping) else each for each in fields)

    def __getitem__(self, name: str) -> Value:
        return self.values[name]

    @functools.cached_property
    def values(self) -> Mapping[str, Value]:
        """The arguments, variables, results of the body, and outputs, by name."""
        results = (value for node in self.body for value in node.results)
        named = {value.name: value for value in (*self.arguments, *self.variables, *results)}
        return {**named, **self.outputs}

    @property
    def arguments(self) -> list[Value]:
        """The values that each run is given: the inputs, and then the states."""
        return [*self.inputs.values(), *(state.value for state in self.states.values())]

    @property
    def parameters(self) -> list[Variable]:
        """The variables that `assign` and training may change."""
        kinds = (Kind.PARAMETER, Kind.UPDATED)
        return [
            value.variable for value in self.variables if value.variable and value.kind in kinds
        ]

    @property
    def dimensions(self) -> dict[str, Dim]:
        """The sizes to which the inputs, the states and `dimension` nodes give names."""
        sizes = (size for value in self.arguments for size in value.shape)
        given = {str(size): size for size in sizes if isinstance(size, Dim)}
        return given | {name: terms.named(name) for name in definitions(self.nodes)}

    @property
    def results(self) -> list[Value]:
        """The values that outlive a run: outputs, and the new values of variables and states."""
        updates = (state.update for state in self.states.values() if state.update)
        return [*self.outputs.values(), *self.aliases, *updates]

    @functools.cached_property
    def body(self) -> Sequence[Node]:
        """The nodes before the first one that overwrites a variable."""
        count, written = len(self.nodes), {v for v in self.aliases if v.kind is Kind.UPDATED}
        while count and not written.isdisjoint(self.nodes[count - 1].outputs):
            count -= 1
        return self.nodes[:count]

    @property
    def updates(self) -> Sequence[Node]:
        """The nodes that overwrite variables."""
        return self.nodes[len(self.body) :]

    def with_nodes(self, nodes: Iterable[Node]) -> Function:
        return dataclasses.replace(self, nodes=tuple(nodes))

    def returning(self, *outputs: Value) -> Function:
        """This function with other outputs, and without effects on variables or states."""
        named = {value.name: value for value in outputs}
        states = {name: state._replace(update=None) for name, state in self.states.items()}
        return dataclasses.replace(self, nodes=self.body, outputs=named, aliases={}, states=states)

    def clone(self, copy_value: Callable[[Value], Value]) -> Function:
        """Copies this function, calling `copy_value` once for each value."""
        copy = functools.cache(copy_value)

        def copies(values: Iterable[Value | None]) -> tuple[Value | None, ...]:
            return tuple([None if value is None else copy(value) for value in values])

        return Function(
            {name: copy(value) for name, value in self.inputs.items()},
            list(map(copy, self.variables)),
            [Node(each, copies(inputs), copies(outputs)) for each, inputs, outputs in self.nodes],
            {name: copy(value) for name, value in self.outputs.items()},
            {copy(new): copy(old) for new, old in self.aliases.items()},
            self.preprocessing,
            {
                name: State(copy(value), initial, None if update is None else copy(update))
                for name, (value, initial, update) in self.states.items()
            },
        )
