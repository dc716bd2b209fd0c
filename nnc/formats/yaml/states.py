"""Declares the states of a graph file, and connects their updates.

All states are declared before any node, even those inside blocks. A node that comes before the
layers, such as a slice of a table of positions, can then use a size that only they name.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from nnc.formats.yaml.blocks import BlockCall, Body, call_traceback
from nnc.formats.yaml.document import Entry
from nnc.formats.yaml.syntax import read_dtype, read_shape
from nnc.formats.yaml.weight_loader import INIT_OPTIONS, STATE_KEYS, WeightLoader
from nnc.ir.builder import Builder
from nnc.ir.emitter import NameSupply
from nnc.ir.symbols import Symbol


class StateLoader:
    def __init__(self, graph: Builder, weights: WeightLoader) -> None:
        self._graph, self._weights = graph, weights
        self._names = NameSupply(graph)
        self._pending: deque[dict[str, Symbol]] = deque()

    def declare(self, body: Body, prefix: str = "", in_block: bool = False) -> None:
        """Adds the states of `body`, and of every use of a block in it, in the reader's order."""
        if "states" in body.sections:
            pairs = body.sections["states"].as_map().pairs.values()
            own = {key.name(): self._add(key, entry, prefix, in_block) for key, entry in pairs}
            self._pending.append(own)
        for step in body.steps if body.has_states else ():
            if isinstance(step, BlockCall) and any(each.has_states for each in step.bodies):
                with call_traceback(step.node):
                    for inner, each in step.rounds():
                        self.declare(each, prefix + inner, in_block=True)

    def take(self, body: Body) -> dict[str, Symbol]:
        """Returns the states of the body that the reader is entering, by their names in it."""
        return self._pending.popleft() if "states" in body.sections else {}

    def update(
        self, body: Body, states: dict[str, Symbol], look_up: Callable[[Entry], Symbol]
    ) -> None:
        """Connects the updates, once the nodes of `body` exist."""
        for name, state in states.items():
            entry = body.sections["states"].as_map()[name].as_map().get("update")
            if not entry.is_null:
                value = look_up(entry)
                with entry.locate_errors():
                    self._graph.update(state, value)

    def _add(self, key: Entry, entry: Entry, prefix: str, in_block: bool) -> Symbol:
        name, fields = prefix + key.name(), entry.as_map().check_keys(*STATE_KEYS, *INIT_OPTIONS)
        shape, dtype = read_shape(fields["shape"]), read_dtype(fields.get("dtype", "float32"))
        first = self._weights.first_state(name, fields, prefix)
        if in_block and name in self._graph:  # Uses of one name share weights, but never state.
            name = self._names.fresh(name)
        with key.locate_errors():
            return self._graph.add_state(name, shape, dtype, first)
