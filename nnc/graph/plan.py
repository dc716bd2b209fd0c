"""The public plan: a compiled graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn

from nnc.backends.streams import Stream
from nnc.compiler.executable import Executable
from nnc.core.collector import collector_paused
from nnc.core.errors import GraphError
from nnc.core.tensor import Tensor
from nnc.graph.session import Session
from nnc.ir.builder import Builder
from nnc.ir.nodes import Node
from nnc.ir.symbols import Symbol
from nnc.runtime.executor import Arguments, DryRun, Executor, Options, StepRunner
from nnc.runtime.store import ParameterStore


class Plan:
    """Runs a graph as one native call. It may be used from several threads at once."""

    @collector_paused()
    def __init__(
        self,
        graph: Builder,
        outputs: Mapping[str, Symbol],
        store: ParameterStore,
        options: Options,
        step: StepRunner | None = None,
    ) -> None:
        self.executor = Executor(graph.function(outputs), store, options)
        self.graph, self.device = graph, self.executor.device
        self.dimensions = MappingProxyType(dict(graph.dimensions))
        self.nodes = self.executor.function.body
        """What each run computes, after optimisation."""
        self.replacements = self.executor.replacements
        self._inputs, self._outputs = dict(graph.inputs), dict(outputs)
        self._store, self._step = store, step

    @property
    def inputs(self) -> Mapping[str, Symbol]:
        """The inputs that the graph had when it was compiled."""
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, Symbol]:
        """The symbols whose values a run returns, by name."""
        return MappingProxyType(self._outputs)

    @property
    def updates(self) -> Sequence[Node]:
        """The nodes with which a training step overwrites parameters and optimiser state."""
        return self.executor.function.updates

    @property
    def arena_bytes(self) -> int | None:
        """The working memory of the latest run, or None while its sizes are still unknown."""
        return self.executor.latest.arena_bytes if self.executor.latest else None

    def run(
        self, inputs: Mapping[str, Any] | None = None, *, stream: Stream | None = None
    ) -> dict[str, Tensor]:
        """Compute the outputs, as new row-major tensors on the plan's device.

        Inputs are tensors or NumPy arrays. A GPU's plan uploads those that are on the host.
        A graph with state runs as it would in a new session.
        """
        if self.executor.states:
            return self.session().run(inputs, stream=stream)
        results = self._execute(lambda: self.executor.arguments(inputs, stream), stream)
        return dict(zip(self._outputs, results, strict=False))

    def session(self) -> Session:
        """A session with the initial state. A plan serves any number of them at once."""
        return Session(self.executor, self._execute)

    def schedule_for(self, sizes: Mapping[str, int]) -> Executable:
        """The executable for row-major inputs whose named dimensions have these sizes."""
        return self._store.read(self.executor.executable_for, sizes)

    def rehearsal(
        self, inputs: Mapping[str, Any], sizes: Mapping[str, int] | None = None
    ) -> DryRun:
        """A run on `inputs` that has not started, and that would update only copies.

        `sizes` lets states start with other sizes than they would in a new session.
        """
        arguments = self.executor.arguments(inputs)
        arguments |= self.executor.initial_state(arguments, sizes)

        def prepare() -> DryRun:
            if self._step:
                self._step.prepare_dry_run()
            return self.executor.dry_run(arguments)

        return self._store.hold(prepare)

    def _execute(self, feed: Callable[[], Arguments], stream: Stream | None) -> list[Tensor]:
        """A step calls `feed` itself, so that all its ranks learn of a refused input."""
        if self._step:
            return self._step.run(self.executor, feed)
        arguments = feed()
        if self.executor.overwrites_state:  # so the store must not repeat the run
            return self._store.hold(lambda: self.executor.run(arguments, stream))
        return self._store.read(self.executor.run, arguments, stream)

    def __reduce__(self) -> NoReturn:
        raise GraphError("a plan belongs to its process: pickle its graph, and compile that")

    def __repr__(self) -> str:
        return f"<plan of {len(self.nodes)} nodes on {self.device}: {', '.join(self._outputs)}>"
