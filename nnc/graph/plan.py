"""A compiled graph."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from nnc.backends.base import find_backend, on_new_implementation
from nnc.backends.queues import Queue
from nnc.backends.scratch import ScratchPool
from nnc.backends.streams import Stream, require_stream
from nnc.core import dims
from nnc.core.collector import collector_paused
from nnc.core.devices import as_device
from nnc.core.dtypes import DType
from nnc.core.errors import DeviceError, GraphError, brief
from nnc.core.layout import Layout
from nnc.core.shapes import concrete
from nnc.core.tensor import Tensor
from nnc.graph import passes
from nnc.graph.feeding import InputSizes, input_tensors
from nnc.graph.schedule import Agenda, Schedule
from nnc.graph.symbols import Kind, Node, Symbol
from nnc.graph.weights import Weights

if TYPE_CHECKING:
    from nnc.graph.graph import Graph

# Programs kept for different input shapes. The one that was used longest ago goes first.
MOST_SPECIALISATIONS = 32


class Options(NamedTuple):
    """As `Graph.compile` takes them."""

    device: str
    backend: str | None
    optimize: bool


@dataclass(slots=True)
class _Specialisation:
    schedule: Schedule
    used: int = 0
    # The snapshot's table of derived tensors, those that the program needs, and their addresses.
    bound: tuple[object, list[Tensor], list[int]] = (None, [], [])


class Rehearsal(NamedTuple):
    """A program with all its buffers, which can be run in parts and changes nothing else."""

    schedule: Schedule
    buffers: list[Tensor]
    queue: Queue


class Plan:
    """Runs a graph as one native call. It may be used from several threads at once."""

    @collector_paused()
    def __init__(
        self,
        graph: Graph,
        outputs: Mapping[str, Symbol],
        options: Options,
        updates: Sequence[Node] = (),
    ) -> None:
        device, backend, optimize = options
        if not isinstance(optimize, bool | int):
            raise GraphError(f"optimize must be true or false, found {brief(optimize)}")
        self.device = as_device(device)
        self._backend = find_backend(backend, self.device)
        self._queue = self._backend.queue(self.device)
        self.graph = graph
        self.dimensions = MappingProxyType(dict(graph.dimensions))
        self._store = graph._store
        self._inputs, self._outputs, self._updates = dict(graph.inputs), dict(outputs), updates
        nodes = passes.in_mode(passes.prune(graph.nodes, self._results()), training=False)
        self.replacements: dict[Symbol, Symbol] = {}
        """For each symbol that is not computed since another has its value, that one."""
        folded, nodes = self._optimised(nodes) if optimize else ([], nodes)
        self.nodes = tuple(nodes)
        """What each run computes, after optimisation."""

        operands = (symbol for node in (*folded, *nodes) for symbol in node.inputs if symbol)
        read = dict.fromkeys([*operands, *self._results()])
        self._required = [symbol.name for symbol in read if symbol.kind is Kind.INPUT]
        self._afresh = {
            s: s.variable for s in read if s.variable and s.kind in (Kind.BOUND, Kind.UPDATED)
        }
        self._weights = Weights(folded, read.keys() - self._afresh.keys(), self.device, backend)
        self._agenda = Agenda(self.nodes, list(self._outputs.values()), self._updates)
        self._arenas = ScratchPool()
        self._specialisations: dict[Hashable, _Specialisation] = {}
        self._uses = itertools.count()
        self._latest: _Specialisation | None = None
        on_new_implementation(self._forget_programs)
        if all(isinstance(size, int) for symbol in self._inputs.values() for size in symbol.shape):
            self._store.read(self._prepare_likeliest)

    @property
    def arena_bytes(self) -> int | None:
        """The working memory of the latest run, or None while its sizes are still unknown."""
        return self._latest.schedule.arena_bytes if self._latest else None

    def run(
        self, inputs: Mapping[str, Any] | None = None, *, stream: Stream | None = None
    ) -> dict[str, Tensor]:
        """Compute the outputs, as new row-major tensors on the plan's device.

        Inputs are tensors or NumPy arrays. A GPU's plan uploads those that are on the host.
        """
        if stream is not None:
            require_stream(stream, self.device)
        given = input_tensors({} if inputs is None else inputs, self._inputs, self._required)
        return dict(zip(self._outputs, self._run(given, stream), strict=False))

    @property
    def inputs(self) -> Mapping[str, Symbol]:
        """Those that the graph had when it was compiled."""
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, Symbol]:
        return MappingProxyType(self._outputs)

    @property
    def updates(self) -> Sequence[Node]:
        """The nodes with which a trainer's step ends."""
        return self._updates

    def schedule_for(self, sizes: Mapping[str, int]) -> Schedule:
        """The program for row-major inputs whose named dimensions have these sizes."""
        return self._store.read(lambda: self._row_major(sizes).schedule)

    def rehearsal(self, inputs: Mapping[str, Any]) -> Rehearsal:
        """The run on `inputs`, not yet started, with copies of whatever it would update."""
        given = input_tensors(inputs, self._inputs, self._required)
        return self._store.hold(lambda: self._rehearsal(given))

    def _rehearsal(self, given: dict[Symbol, Tensor]) -> Rehearsal:
        for symbol, variable in self._afresh.items():
            value = variable.tensor
            given[symbol] = value.copy(self.device) if symbol.kind is Kind.UPDATED else value
        tensors = {symbol: self._on_device(symbol, value) for symbol, value in given.items()}
        chosen = self._specialised({symbol: value.layout for symbol, value in tensors.items()})
        layouts = (
            Layout.dense((chosen.schedule.arena_bytes,), DType.UINT8),
            *chosen.schedule.outputs,
        )
        arena, *results = (Tensor.allocate(layout, self.device) for layout in layouts)
        buffers = [arena, *tensors.values(), *results, *self._bind(chosen)[1]]
        return Rehearsal(chosen.schedule, buffers, self._queue)

    def _results(self) -> list[Symbol]:
        """What must outlast the nodes."""
        operands = (s for node in self._updates for s in (*node.inputs, *node.outputs) if s)
        return [*self._outputs.values(), *operands]

    def _optimised(self, nodes: list[Node]) -> tuple[list[Node], list[Node]]:
        """The nodes to evaluate ahead of all runs, and those that remain."""
        folded, nodes, self.replacements = passes.optimise(nodes, self._results(), self._backend)
        self._outputs = {name: self.replacements.get(s, s) for name, s in self._outputs.items()}
        self._updates = [node.renamed(self.replacements) for node in self._updates]
        return folded, nodes

    def _forget_programs(self) -> None:
        self._specialisations, self._latest = {}, None

    def _prepare_likeliest(self) -> None:
        """Row-major inputs are the likeliest, so the first run will find its program ready."""
        self._bind(self._row_major({}))

    def _row_major(self, sizes: Mapping[str, int]) -> _Specialisation:
        layouts = {
            s: Layout.dense(concrete(tuple(dims.evaluate(n, sizes) for n in s.shape)), s.dtype)
            for s in (*self._inputs.values(), *self._afresh)
        }
        for symbol, variable in self._afresh.items():
            if symbol.kind is Kind.BOUND:
                layouts[symbol] = self._on_device(symbol, variable.tensor).layout
        return self._specialised(layouts)

    def _run(self, given: dict[Symbol, Tensor], stream: Stream | None) -> list[Tensor]:
        return self._store.read(self._execute, given, stream)

    def _execute(self, given: dict[Symbol, Tensor], stream: Stream | None) -> list[Tensor]:
        """Written flat, since small runs spend most of their time here."""
        tensors, device = dict(given), self.device
        for symbol, variable in self._afresh.items():
            tensors[symbol] = variable.tensor
        layouts, addresses = {}, [0]
        for symbol, value in tensors.items():
            if value._storage.device != device:
                tensors[symbol] = self._on_device(symbol, value)
            layouts[symbol] = tensors[symbol]._layout
            addresses.append(tensors[symbol]._address)
        chosen = self._specialised(layouts)
        _, fixed, weights = self._bind(chosen)
        program, arena_bytes = chosen.schedule.program, chosen.schedule.arena_bytes
        results = [Tensor.allocate(layout, device) for layout in chosen.schedule.outputs]
        addresses += [result._address for result in results]
        addresses += weights
        if stream is None:
            arena, needed = self._arenas.take(arena_bytes, self.device)
            addresses[0] = arena.address
            program.run(addresses, self._queue)
            self._arenas.give_back(arena, needed)
        elif status := stream.submit(
            program.handle, addresses, arena_bytes, (tensors, results, fixed)
        ):
            raise program.failure(status)
        return results

    def _on_device(self, symbol: Symbol, value: Tensor) -> Tensor:
        if value.device not in ("cpu", self.device):
            raise DeviceError(
                f"{symbol.name!r} is on {value.device}, but the plan is on {self.device}"
            )
        return value if value.device == self.device else value.copy(self.device)

    def __reduce__(self) -> NoReturn:
        raise GraphError("a plan belongs to its process: pickle its graph, and compile that")

    def __repr__(self) -> str:
        return f"<plan of {len(self.nodes)} nodes on {self.device}: {', '.join(self._outputs)}>"

    def _specialised(self, layouts: dict[Symbol, Layout]) -> _Specialisation:
        key = tuple(layouts.items())
        found = self._specialisations.get(key)
        if found is None:
            sizes = InputSizes(self._inputs.values(), layouts)
            found = _Specialisation(self._agenda.schedule(layouts, sizes, self._backend))
            by_age = sorted(self._specialisations.copy().items(), key=lambda item: item[1].used)
            for oldest, _ in by_age[: 1 - MOST_SPECIALISATIONS]:
                self._specialisations.pop(oldest, None)
            self._specialisations[key] = found
        found.used, self._latest = next(self._uses), found
        return found

    def _bind(self, chosen: _Specialisation) -> tuple[object, list[Tensor], list[int]]:
        snapshot, bound = self._weights.current(self._store.version), chosen.bound
        if bound[0] is not snapshot.derived:
            tensors = self._weights.fetch(snapshot, chosen.schedule.needs)
            chosen.bound = bound = (snapshot.derived, tensors, [t.address for t in tensors])
        return bound
