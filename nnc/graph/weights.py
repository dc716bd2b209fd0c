"""The fixed tensors that a plan's programs read: parameters, folded values and packed copies."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from nnc.backends.base import find_backend
from nnc.backends.builder import Pack
from nnc.backends.program import Program
from nnc.core.collector import collector_paused
from nnc.core.errors import Error
from nnc.core.layout import Layout
from nnc.core.shapes import concrete
from nnc.core.storage import Storage
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec
from nnc.graph import passes
from nnc.graph.symbols import Node, Symbol
from nnc.graph.views import View


class Need(NamedTuple):
    """A fixed symbol in row-major order, or a pack of the view that starts `offset` bytes in."""

    symbol: Symbol
    offset: int = 0
    pack: Pack | None = None

    @property
    def key(self) -> tuple[Symbol, int, Hashable]:
        return self.symbol, self.offset, self.pack and self.pack.key


class Snapshot(NamedTuple):
    """What has been derived from the variables, as they were at one version of their store."""

    version: int
    # Programs hold what they use, so a pack goes when the last program that needs it does.
    derived: weakref.WeakValueDictionary[tuple[Symbol, int, Hashable], Tensor]


class Weights:
    """Shared by all of a plan's programs.

    Nothing is locked: at worst two threads derive the same tensor, and one of them is dropped.
    What is derived while a write is under way belongs to the version before, and goes with it.
    """

    def __init__(
        self, folded: Sequence[Node], variables: Iterable[Symbol], device: str, backend: str | None
    ) -> None:
        self._folded = folded
        self._variables = {symbol: symbol.variable for symbol in variables if symbol.variable}
        self._device = device
        self._backend = backend
        self._snapshot = Snapshot(0, weakref.WeakValueDictionary())

    def current(self, version: int) -> Snapshot:
        old = self._snapshot
        if old.version == version:
            return old
        stale = {s for s, variable in self._variables.items() if variable.written > old.version}
        derived = old.derived
        if stale:
            for node in self._folded:
                if not stale.isdisjoint(node.inputs):
                    stale.update(filter(None, node.outputs))
            derived = weakref.WeakValueDictionary(
                {k: v for k, v in derived.copy().items() if k[0] not in stale}
            )
        self._snapshot = snapshot = Snapshot(version, derived)
        return snapshot

    @collector_paused()
    def fetch(self, snapshot: Snapshot, needs: Sequence[Need]) -> list[Tensor]:
        found = {need.key: snapshot.derived.get(need.key) for need in needs}
        missing = defaultdict(list)
        for need in needs:
            if found[need.key] is None:
                missing[need.symbol].append(need)

        def deliver(symbol: Symbol, value: Tensor) -> None:
            for need in missing.get(symbol, ()):
                made = _packed(value, need.offset, need.pack) if need.pack else value
                found[need.key] = snapshot.derived.setdefault(need.key, made)

        only_packed = {s for s, each in missing.items() if all(need.pack for need in each)}
        self._evaluate(list(missing), only_packed, deliver)
        return [tensor for need in needs if (tensor := found[need.key]) is not None]

    def _evaluate(
        self, symbols: list[Symbol], passing: set[Symbol], deliver: Callable[[Symbol, Tensor], None]
    ) -> None:
        """Each value is handed over as soon as it exists, so that few exist at a time.

        `deliver` keeps none of `passing`, so those share memory: fresh pages are slow to touch.
        """
        for symbol in symbols:
            if symbol.variable:
                deliver(symbol, symbol.variable.tensor.to(self._device))
        nodes = passes.prune(self._folded, symbols)
        readers = Counter(symbol for node in nodes for symbol in node.inputs)
        values: dict[Symbol, Tensor] = {}
        firsts = (node.outputs[0] for node in nodes if not isinstance(node.operation, View))
        sharers = {s: _dense(s) for s in firsts if s and s in passing and not readers[s]}
        shared = Storage.allocate(
            max((s.nbytes for s in sharers.values()), default=0), self._device
        )

        def allocate(symbol: Symbol) -> Tensor:
            if symbol in sharers:
                return Tensor(shared, sharers[symbol], 0, True)
            return Tensor.allocate(_dense(symbol), self._device)

        def read(symbol: Symbol) -> Tensor:
            if symbol.variable:
                return symbol.variable.tensor.to(self._device)
            readers[symbol] -= 1
            return values[symbol] if readers[symbol] else values.pop(symbol)

        for node in nodes:
            try:
                inputs = [symbol and read(symbol) for symbol in node.inputs]
                results = self._results(node, inputs, allocate)
            except Error as error:
                raise error.within(node.title) from None
            for result, value in zip(node.outputs, results, strict=True):
                if result and value is not None:
                    deliver(result, value)
                    if readers[result]:
                        values[result] = value

    def _results(
        self, node: Node, inputs: list[Tensor | None], allocate: Callable[[Symbol], Tensor]
    ) -> Sequence[Tensor | None]:
        if isinstance(node.operation, View):
            (source,) = inputs
            assert source is not None
            source = source if node.operation.apply(source.layout, {}) else source.copy()
            layout, start = node.operation.apply(source.layout, {}) or (source.layout, 0)
            return [source.view(layout.shape, start, layout.strides)]
        outputs = [symbol and allocate(symbol) for symbol in node.outputs]
        return cmd_exec(node.operation, inputs, outputs, backend=self._backend)


def _dense(symbol: Symbol) -> Layout:
    return Layout.dense(concrete(symbol.shape), symbol.dtype)


def _packed(source: Tensor, offset: int, pack: Pack) -> Tensor:
    routine, target = pack.plan(), Tensor.allocate(pack.layout, source.device)
    scratch = Storage.allocate(routine.scratch_bytes, source.device)
    addresses = [scratch.address, source.address + offset, target.address]
    queue = find_backend(None, source.device).queue(source.device)
    Program.of("packing", routine, 3).run(addresses, queue)
    return target
