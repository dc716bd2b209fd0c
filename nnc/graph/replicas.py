"""Data-parallel trainers: every rank holds the whole model, and they take each step together."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnc import cmd
from nnc.backends.lowering.backend import channels_last
from nnc.backends.ranks.buckets import Buckets
from nnc.backends.ranks.job import job
from nnc.backends.streams import Stream
from nnc.commands import rules
from nnc.commands.convolution import Filtering
from nnc.commands.random import keyed
from nnc.commands.replication import collected, contributed
from nnc.core import dims, shapes
from nnc.core.creation import tensor, zeros
from nnc.core.devices import as_device, driver_of
from nnc.core.dims import Dim
from nnc.core.dtypes import Array, DType
from nnc.core.errors import GraphError, ShapeError
from nnc.core.layout import Layout
from nnc.core.shapes import Spec
from nnc.core.storage import host_array
from nnc.core.tensor import Tensor
from nnc.graph.combined_batch import Batch, combine
from nnc.graph.plan import Options, Plan, Rehearsal
from nnc.graph.store import Variable
from nnc.graph.symbols import Kind, Node, Symbol
from nnc.graph.training import Descent, Trainer, TrainingPlan, ctrl_c_deferred, variable_of
from nnc.graph.views import Reshape, View

# A rank without samples runs on this many rows of zeros, which count for nothing. Some commands,
# such as batch norm, refuse fewer.
_STAND_IN_ROWS = 2


class ReplicaTrainer(Trainer):
    """What `minimize(data_parallel=True)` returns in each of several ranks."""

    def __init__(self, *arguments: Any) -> None:
        with job().sharing_failures():
            self._first_stream = job().rank << 32
            super().__init__(*arguments)
            facts = ["minimize", *self._facts()]
            self._fingerprint = zlib.crc32(repr(facts).encode())
            job().meet(*facts)
            self.follow_first_rank()

    def follow_first_rank(self) -> None:
        self._store.write((), self._broadcast)

    def _broadcast(self) -> None:
        variables = [
            *self._variables[Kind.PARAMETER].values(),
            *map(variable_of, self._state.values()),
        ]
        self._store.mark(variables)
        with job().lock, ctrl_c_deferred():
            job().meet(f"the start of trainer {self._fingerprint:08x}")
            for variable in variables:
                job().broadcast(_bytes(copy := variable.tensor.copy("cpu")))
                if job().rank:
                    variable.tensor = copy.read_only()
            self._replacements, self._synchronised = self._store.replacements, -1

    def _descent(
        self, loss: Symbol, trained: Sequence[Symbol], running: Mapping[Symbol, Symbol]
    ) -> Descent:
        if loss.ndim:
            loss = self.add(cmd.reduce_sum(keepdims=False), [loss])
        self._batch = Batch(self._nodes, loss, self._dimensions)
        self._nodes = combine(self._nodes, loss, self._batch, self._made)
        self._shares = self._supplied("shares", Spec((2,), DType.FLOAT64))
        statistics = {s: self._weighted(new, self._shares[1]) for s, new in running.items()}
        gradients = self.backward(self._weighted(loss, self._shares[0]), trained)
        # What each slot's sum is for.
        targets = dict(zip((*statistics.values(), *gradients), (*running, *trained), strict=True))
        self._slots: dict[Symbol, Symbol] = {}
        controls = self.add(collected(), [self._fill_slots(targets), loss])
        sums = {targets[s]: slot for s, slot in self._slots.items()}
        return Descent(controls, [sums[s] for s in trained], {s: sums[s] for s in running})

    def _weighted(self, x: Symbol, share: Symbol) -> Symbol:
        wide = self.add(cmd.datatype_conversion(share.dtype), [x])
        product: Symbol = self.add(cmd.mul(), [wide, share])
        return product

    def _fill_slots(self, targets: Mapping[Symbol, Symbol]) -> Symbol:
        """Contributes each of `targets` as soon as it is made. Returns the controls after that."""
        read = {symbol for node in self._nodes for symbol in node.inputs}
        nodes, self._nodes, controls = self._nodes, [], self._controls
        for node in nodes:
            position = len(self._nodes)
            self._nodes.append(node)
            for made in (s for s in node.outputs if s and s in targets):
                slot = self._slots[made] = self._slot_for(made, targets[made].dtype, node)
                # Written straight into its slot, a gradient costs no pass over memory of its own.
                is_own_memory = made not in read and not isinstance(node.operation, View)
                if is_own_memory and slot.dtype is made.dtype:
                    self._nodes[position] = self._nodes[position].renamed({made: slot})
                else:
                    self._nodes.append(Node(cmd.datatype_conversion(slot.dtype), (made,), (slot,)))
                controls = self.add(contributed(len(self._slots) - 1), [controls, slot])
        return controls

    def _slot_for(self, made: Symbol, dtype: DType, maker: Node) -> Symbol:
        """A symbol that plans bind to their buckets. Its first tensor only shows the layout."""
        # MPI's sums overflow in float16, and are wrong in bfloat16.
        spec = Spec(made.shape, DType.FLOAT64 if dtype is DType.FLOAT64 else DType.FLOAT32)
        # The graph alone decides the order in memory, since all ranks must agree on it.
        forward = None if isinstance(maker.operation, View) else maker.operation.forward
        is_filter = isinstance(forward, Filtering) and forward.params["layout"] == "nchw"
        order = channels_last(made.ndim) if is_filter and made.ndim > 2 else None
        model = Tensor.allocate(Layout.dense(shapes.concrete(made.shape), spec.dtype, order), "cpu")
        name = self._fresh_name(made.name)
        return self._enter(Symbol(self, name, spec, Kind.BOUND, Variable(model)))

    def _facts(self) -> Iterator[str]:
        """What ranks must agree on. Batches may differ in size, also where that has no name."""
        for name, variable in self._variables[Kind.PARAMETER].items():
            yield f"parameter {name!r} {variable.tensor.layout.spec}"
        for name, variable in self._variables[Kind.CONSTANT].items():
            checksum = zlib.crc32(_bytes(variable.tensor.copy("cpu")).data)
            yield f"constant {name!r} {variable.tensor.layout.spec} with checksum {checksum:08x}"
        # Computed symbols go by position, since the names that a graph makes up are no promise.
        names: dict[Symbol | None, str] = {None: "None"}
        for position, (operation, inputs, outputs) in enumerate([*self._nodes, *self._updates]):
            operation = operation.command if isinstance(operation, keyed) else operation
            what = operation.name if isinstance(operation, Reshape) else repr(operation)
            operands = (names.get(s) or (s and s.name.partition("#")[0]) for s in inputs)
            yield f"node {position}: {what} of {', '.join(map(str, operands))}"
            for index, symbol in enumerate(outputs):
                names.setdefault(symbol, f"node {position}" + f".{index}" * bool(index))

    def _plan(self, outputs: dict[str, Symbol], options: Options) -> Plan:
        if options.device == "cuda":
            index = job().seat % driver_of("cuda").device_count()
            options = options._replace(device=f"cuda:{index}")
        return _ReplicaPlan(self, outputs, options)


class _ReplicaPlan(TrainingPlan):
    _trainer: ReplicaTrainer

    def __init__(
        self, trainer: ReplicaTrainer, outputs: dict[str, Symbol], options: Options
    ) -> None:
        self._slots = list(map(variable_of, trainer._slots.values()))
        layouts = [slot.tensor.layout for slot in self._slots]
        self._buckets = Buckets(job(), layouts, as_device(options.device))
        trainer._store.hold(self._bind_slots)
        super().__init__(trainer, outputs, options)

    def _bind_slots(self) -> None:
        for position, slot in enumerate(self._slots):
            slot.tensor = self._buckets.slots[position]

    def run(
        self, inputs: Mapping[str, Any] | None = None, *, stream: Stream | None = None
    ) -> dict[str, Tensor]:
        # Ctrl-C must not let one rank miss a step that the others take.
        with ctrl_c_deferred(), job().sharing_failures():
            return super().run(inputs, stream=stream)

    def _rehearsal(self, given: dict[Symbol, Tensor]) -> Rehearsal:
        raise GraphError("all ranks take a step together: look at a trainer without data_parallel")

    def _step(self, given: dict[Symbol, Tensor]) -> list[Tensor]:
        trainer, batch = self._trainer, self._trainer._batch
        rows = 1
        if batch.input:
            rules.require_spec(
                f"input {batch.input.name!r}", given[batch.input].layout.spec, batch.input.spec
            )
            rows = given[batch.input].shape[batch.axis]
        with job().lock:
            variable_of(trainer._shares).tensor = self._open_step(rows)
            self._bind_slots()
            with self._buckets.step(is_idle=not rows):
                job().meet(f"step {trainer.step + 1} at rate {trainer.rate:.6g}")
                if rows or not isinstance(batch.size, Dim):
                    return super()._step(given)
                return self._stand_in(given, str(batch.size))

    def _open_step(self, rows: int) -> Tensor:
        """Returns the weights of this rank's gradients and of its running statistics."""
        trainer = self._trainer
        is_changed = trainer._replacements != self._store.replacements
        purpose = f"a step of trainer {trainer._fingerprint:08x}"
        counts, steps, changes = zip(
            *job().gather(purpose, (rows, trainer.step, is_changed)), strict=True
        )
        if not any(counts):
            raise ShapeError("every rank's batch is empty")
        if any(changes) or len(set(steps)) > 1:
            trainer._broadcast()
        return tensor([1 / np.count_nonzero(counts), rows / sum(counts)], DType.FLOAT64)

    def _stand_in(self, given: dict[Symbol, Tensor], batch: str) -> list[Tensor]:
        declared = (zip(s.shape, value.shape, strict=False) for s, value in given.items())
        sizes = {str(name): n for pairs in declared for name, n in pairs if isinstance(name, Dim)}

        def blank(symbol: Symbol, rows: int, device: str) -> Tensor | None:
            if not any(map(self._trainer._batch.is_in, symbol.shape)):
                return None
            shape = (dims.evaluate(size, {**sizes, batch: rows}) for size in symbol.shape)
            return zeros([max(n, 0) for n in shapes.concrete(tuple(shape))], symbol.dtype, device)

        blanks = {s: found for s in given if (found := blank(s, _STAND_IN_ROWS, "cpu")) is not None}
        results = zip(self._outputs.values(), super()._step(given | blanks), strict=True)
        return [t if (found := blank(s, 0, self.device)) is None else found for s, t in results]


def _bytes(dense: Tensor) -> Array:
    layout = Layout.dense((dense.layout.nbytes,), DType.UINT8)
    return host_array(dense.address, layout, writable=True, owner=dense)
