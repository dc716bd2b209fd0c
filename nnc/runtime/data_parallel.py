"""Runs data-parallel steps: every rank holds a replica of the model, and all step together."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from nnc.backends.distributed.buckets import Buckets
from nnc.backends.distributed.mpi import mpi_group
from nnc.commands.framework import rules
from nnc.commands.random import keyed
from nnc.compiler.training.data_parallel import Exchange
from nnc.core import dims, shapes
from nnc.core.creation import tensor, zeros
from nnc.core.devices import as_device, driver_of
from nnc.core.dims import Dim
from nnc.core.dtypes import Array, DType
from nnc.core.errors import GraphError, ShapeError
from nnc.core.interrupts import ctrl_c_deferred
from nnc.core.layout import Layout
from nnc.core.storage import host_array
from nnc.core.tensor import Tensor
from nnc.ir import fingerprint
from nnc.ir.function import Function
from nnc.ir.values import Kind, Value, variable_of
from nnc.ir.views import Reshape
from nnc.runtime.executor import Arguments, Executor, Options
from nnc.runtime.store import ParameterStore
from nnc.runtime.training import TrainingState

# A rank without samples runs on this many rows of zeros, with a weight of zero. Some commands,
# such as batch norm, refuse fewer.
_PADDING_ROWS = 2
_PARAMETERS = (Kind.PARAMETER, Kind.UPDATED)


class Replica:
    """Keeps one rank's trainer equal to those of the others."""

    def __init__(
        self, step: Function, exchange: Exchange, state: TrainingState, store: ParameterStore
    ) -> None:
        self.exchange, self.state, self.store = exchange, state, store
        self._parameters = [variable_of(v) for v in step.variables if v.kind in _PARAMETERS]
        facts = ["minimize", *_facts(step)]
        self._name = f"trainer {fingerprint.digest(facts)[:8]}"
        mpi_group().checked_barrier(*facts)
        self.synchronise()

    def synchronise(self) -> None:
        self.store.write((), self._broadcast)

    def runner_for(self, options: Options) -> tuple[Options, ReplicaRunner]:
        """Spreads the ranks of a host over its GPUs, and allocates the buckets of a new plan."""
        if options.device == "cuda":
            index = mpi_group().local_rank % driver_of("cuda").device_count()
            options = options._replace(device=f"cuda:{index}")
        return options, ReplicaRunner(self, as_device(options.device))

    def begin_step(self, rows: int) -> None:
        """Exchanges batch sizes, and restores rank 0's state wherever a rank has diverged."""
        is_changed = self._replacements != self.store.root.replacements
        reports = mpi_group().all_gather(
            f"a step of {self._name}", (rows, self.state.runs, is_changed)
        )
        counts, steps, changes = zip(*reports, strict=True)
        if not any(counts):
            raise ShapeError("every rank's batch is empty")
        if any(changes) or len(set(steps)) > 1:
            self._broadcast()
        weights = [1 / np.count_nonzero(counts), rows / sum(counts)]
        variable_of(self.exchange.weights).tensor = tensor(weights, DType.FLOAT64)

    def _broadcast(self) -> None:
        variables = [*self._parameters, *self.state.variables]
        self.store.mark(variables)
        with mpi_group().lock, ctrl_c_deferred():
            mpi_group().checked_barrier(f"the start of {self._name}")
            for variable in variables:
                mpi_group().broadcast(_bytes(copy := variable.tensor.copy("cpu")))
                if mpi_group().rank:
                    variable.tensor = copy.read_only()
            self._replacements = self.store.root.replacements
            self.state.forget_masters()


class ReplicaRunner:
    """Takes the steps of one plan, which has gradient buckets of its own."""

    def __init__(self, replica: Replica, device: str) -> None:
        self._replica, self._batch = replica, replica.exchange.batch
        self._slots = list(map(variable_of, replica.exchange.slots))
        self._buckets = Buckets(mpi_group(), [slot.tensor.layout for slot in self._slots], device)
        replica.store.hold(self._bind_slots)

    def run(self, executor: Executor, arguments: Callable[[], Arguments]) -> list[Tensor]:
        # Ctrl-C must not let one rank miss a step that the others take.
        with ctrl_c_deferred(), mpi_group().propagating_errors():
            given = arguments()
            return self._replica.store.write((), lambda: self._step(executor, given))

    def prepare_dry_run(self) -> None:
        raise GraphError("all ranks take a step together: look at a trainer without data_parallel")

    def _bind_slots(self) -> None:
        for position, slot in enumerate(self._slots):
            slot.tensor = self._buckets.gradients[position]

    def _step(self, executor: Executor, given: Arguments) -> list[Tensor]:
        state, batch, rows = self._replica.state, self._batch, 1
        if batch.input:
            counted = given[executor.function.inputs[batch.input.name]]
            rules.require_spec(f"input {batch.input.name!r}", counted.layout.spec, batch.input.spec)
            rows = counted.shape[batch.axis]
        with mpi_group().lock:
            self._replica.begin_step(rows)
            self._bind_slots()
            with self._buckets.step(is_idle=not rows):
                mpi_group().checked_barrier(f"step {state.step + 1} at rate {state.rate:.6g}")
                if rows or not isinstance(batch.size, Dim):
                    return state.take_step(executor, given)
                return self._padded_step(executor, given)

    def _padded_step(self, executor: Executor, given: Arguments) -> list[Tensor]:
        """Takes the step of a rank that has no samples, and returns outputs without rows."""
        declared = (zip(v.shape, each.shape, strict=False) for v, each in given.items())
        sizes = {str(name): n for pairs in declared for name, n in pairs if isinstance(name, Dim)}

        def resized(value: Value, original: Tensor, rows: int, device: str) -> Tensor:
            if not any(map(self._batch.is_in, value.shape)):
                return original
            shape = (dims.evaluate(n, {**sizes, str(self._batch.size): rows}) for n in value.shape)
            return zeros([max(n, 0) for n in shapes.concrete(tuple(shape))], value.dtype, device)

        padded = {v: resized(v, each, _PADDING_ROWS, "cpu") for v, each in given.items()}
        results = self._replica.state.take_step(executor, padded)
        outputs = zip(executor.function.outputs.values(), results, strict=True)
        return [resized(value, each, 0, executor.device) for value, each in outputs]


def _facts(step: Function) -> Iterator[str]:
    """What the ranks must agree on, as lines from which an error can quote the difference."""
    for value in step.variables:
        if value.kind in _PARAMETERS:
            yield f"parameter {value.name!r} {value.spec}"
        elif value.kind is Kind.CONSTANT:
            checksum = fingerprint.digest([_bytes(variable_of(value).tensor.copy("cpu"))])
            yield f"constant {value.name!r} {value.spec} with checksum {checksum[:8]}"
    # Ranks differ in their random streams, and a reshape may spell out a rank's own batch size.
    nodes = [
        node._replace(operation=operation.command if isinstance(operation, keyed) else Reshape(()))
        if isinstance(operation := node.operation, keyed | Reshape)
        else node
        for node in step.nodes
    ]
    described = fingerprint.describe(nodes, None, _declared_name)
    for position, ((title, params), inputs, _) in enumerate(zip(*[described] * 3, strict=True)):
        arguments = ", ".join(f"{name}={value!r}" for name, value in params.items())
        yield f"node {position}: {title}({arguments}) of {list(inputs.values())}"


def _declared_name(value: Value) -> str | None:
    return None if value.kind in (Kind.COMPUTED, Kind.BOUND) else value.name


def _bytes(dense: Tensor) -> Array:
    layout = Layout.dense((dense.layout.nbytes,), DType.UINT8)
    return host_array(dense.address, layout, writable=True, owner=dense)
