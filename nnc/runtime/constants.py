"""The constant buffers of a plan's executables: weights, folded values and packed weights."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias

from nnc.backends.base import find_backend
from nnc.backends.builder import Pack
from nnc.backends.program import Program
from nnc.compiler.executable import Constant
from nnc.compiler.passes.dead_code import live_nodes
from nnc.core.collector import collector_paused
from nnc.core.errors import Error
from nnc.core.storage import Storage
from nnc.core.tensor import Tensor
from nnc.ir.interpreter import dense_layout, evaluate
from nnc.ir.nodes import Node
from nnc.ir.values import Value

# The references are weak, so a packed weight is freed with the last executable that uses it.
Table: TypeAlias = weakref.WeakValueDictionary[tuple[Value, int, Hashable], Tensor]


class ConstantPool:
    """Derives constants from variables on demand, and again after those have changed.

    No lock is needed. At worst two threads derive the same tensor, and one copy is dropped. A
    tensor that is derived during a write belongs to the earlier version, and is dropped with it.
    """

    def __init__(
        self, folded: Sequence[Node], values: Iterable[Value], device: str, backend: str | None
    ) -> None:
        self._folded = folded
        self._variables = {value: value.variable for value in values if value.variable}
        self._device, self._backend = device, backend
        self._latest: tuple[int, Table] = 0, weakref.WeakValueDictionary()

    def table(self, version: int) -> Table:
        """The constants derived so far. It is a new object whenever any have become stale."""
        known, table = self._latest
        if known == version:
            return table
        stale = {value for value, variable in self._variables.items() if variable.written > known}
        if stale:
            for node in self._folded:
                if not stale.isdisjoint(node.inputs):
                    stale.update(node.results)
            fresh = {key: tensor for key, tensor in table.copy().items() if key[0] not in stale}
            table = weakref.WeakValueDictionary(fresh)
        self._latest = version, table
        return table

    @collector_paused()
    def fetch(self, table: Table, constants: Sequence[Constant]) -> list[Tensor]:
        """Returns the tensors of `constants`, after adding the missing ones to `table`."""
        found = {constant.key: table.get(constant.key) for constant in constants}
        missing = defaultdict(list)
        for constant in constants:
            if found[constant.key] is None:
                missing[constant.symbol].append(constant)
        only_packed = {value for value, uses in missing.items() if all(use.pack for use in uses)}
        for value, tensor in self._evaluate(list(missing), only_packed):
            for constant in missing.get(value, ()):
                made = _pack(tensor, constant.offset, constant.pack) if constant.pack else tensor
                found[constant.key] = table.setdefault(constant.key, made)
        return [each for constant in constants if (each := found[constant.key]) is not None]

    def _evaluate(
        self, wanted: list[Value], temporary: set[Value]
    ) -> Iterator[tuple[Value, Tensor]]:
        """Yields each value as soon as it exists, so that few are in memory at a time.

        The caller is done with a `temporary` value before it asks for the next. Those values
        therefore share one allocation, which avoids the cost of touching fresh pages.
        """
        yield from ((v, v.variable.tensor.to(self._device)) for v in wanted if v.variable)
        nodes = live_nodes(self._folded, wanted)
        readers = Counter(value for node in nodes for value in node.inputs)
        firsts = (node.outputs[0] for node in nodes if not node.operation.is_view)
        sharing = {v: dense_layout(v) for v in firsts if v and v in temporary and not readers[v]}
        largest = max((layout.nbytes for layout in sharing.values()), default=0)
        shared = Storage.allocate(largest, self._device)
        tensors: dict[Value, Tensor] = {}

        def allocate(value: Value) -> Tensor:
            if value in sharing:
                return Tensor(shared, sharing[value], 0, True)
            return Tensor.allocate(dense_layout(value), self._device)

        def read(value: Value) -> Tensor:
            if value.variable:
                return value.variable.tensor.to(self._device)
            readers[value] -= 1
            return tensors[value] if readers[value] else tensors.pop(value)

        for node in nodes:
            try:
                inputs = [value and read(value) for value in node.inputs]
                results = evaluate(node, inputs, allocate, self._backend)
            except Error as error:
                raise error.within(node.title) from None
            for value, tensor in zip(node.outputs, results, strict=True):
                if value and tensor is not None:
                    yield value, tensor
                    if readers[value]:
                        tensors[value] = tensor


def _pack(source: Tensor, offset: int, pack: Pack) -> Tensor:
    subprogram, target = pack.plan(), Tensor.allocate(pack.layout, source.device)
    scratch = Storage.allocate(subprogram.scratch_bytes, source.device)
    addresses = [scratch.address, source.address + offset, target.address]
    queue = find_backend(None, source.device).queue(source.device)
    Program.of("packing", subprogram).run(addresses, queue)
    return target
