"""Trainers: graphs whose plans take one step of an optimiser each time they run."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from nnc import cmd
from nnc.backends.lowering import NativeBackend
from nnc.backends.streams import Stream
from nnc.commands import rules
from nnc.commands.base import Forward
from nnc.commands.clipping import clipped
from nnc.commands.optimizers import Moments, Optimizer, scheduled
from nnc.commands.parameters import between, checked, integer
from nnc.commands.random import keyed
from nnc.core import shapes
from nnc.core.creation import as_tensor, tensor, zeros
from nnc.core.dtypes import DType
from nnc.core.errors import Error, GraphError, ParameterError, brief, suggestion
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.graph import autodiff, passes
from nnc.graph.graph import Graph, References
from nnc.graph.plan import Options, Plan, Rehearsal
from nnc.graph.store import Variable
from nnc.graph.symbols import Kind, Node, Symbol, view_roots
from nnc.schedules import Schedule

_STEP = "step"
_finite = between(0, sys.float_info.max)


class Descent(NamedTuple):
    """What the updates of a step read."""

    controls: Symbol
    gradients: Sequence[Symbol]
    statistics: Mapping[Symbol, Symbol]
    """The new value of each running statistic."""


class Trainer(Graph):
    """What `Graph.minimize` returns. It shares the parameters of the graph that it came from."""

    # Random nodes number their streams from this.
    _first_stream = 0

    def __init__(
        self,
        model: Graph,
        loss: Symbol | str,
        optimizer: Optimizer,
        wrt: References | None,
        schedule: Schedule | None,
        clip_norm: float | None,
        seed: int,
    ) -> None:
        super().__init__()
        if not isinstance(optimizer, Optimizer):
            raise ParameterError(
                f"expected an optimiser, such as cmd.adamw(), found {brief(optimizer)}"
            )
        if schedule is not None and not callable(schedule):
            raise ParameterError(
                f"schedule must be a function of the step, found {brief(schedule)}"
            )
        self._model, self._optimizer, self._schedule = model, optimizer, schedule
        self._seed = checked("seed", seed, between(-(2**63), 2**64 - 1, integer))
        self._copy_model()
        self._state: dict[str, Symbol] = {}
        self._updates: list[Node] = []
        self._masters: dict[Symbol, Symbol] = {}
        self._synchronised = -1
        self._controls = self._supplied("controls", Spec((3,), DType.FLOAT64))
        self._key = self._supplied("key", Spec((2,), DType.INT64))

        loss = self.symbol(loss)
        running = self._track_statistics([loss, *self._outputs.values()])
        trained = self._trained(loss, wrt, running)
        controls, gradients, statistics = self._descent(loss, trained, running)
        self._key_random_nodes()
        controls = self._clipped(controls, gradients, clip_norm)
        for parameter, gradient in zip(trained, gradients, strict=True):
            weights = self._master(parameter)
            state = [
                self._slot(f"{parameter.name}/{s}", weights.spec) for s in optimizer.state_slots
            ]
            self._update(
                scheduled(optimizer), (controls, gradient, weights, *state), (weights, *state)
            )
        for statistic, value in statistics.items():
            self._update(cmd.data_transfer(), (value,), (statistic,))
        for parameter, master in self._masters.items():
            self._update(cmd.datatype_conversion(parameter.dtype), (master,), (parameter,))
        # The count is an update like the others, so that it cannot disagree with them.
        count = self._slot(_STEP, Spec((), DType.INT64))
        self._update(cmd.data_transfer(), (self._key[1],), (count,))

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return int(self._store.read(lambda: variable_of(self._state[_STEP]).tensor.item()))

    @property
    def rate(self) -> float:
        """The learning rate of the next step."""
        return self._rate_at(self.step + 1)

    def state(self) -> dict[str, Tensor]:
        """Host copies of the step count, "step", and the optimiser's slots, such as "fc.bias/m".

        A 16-bit parameter also has its float32 master copy here, such as "fc.bias/master".
        """

        def copies() -> dict[str, Tensor]:
            values = {
                s: variable_of(s).tensor for s in self._state.values()
            } | self._current_masters()
            return {s.name: value.copy("cpu") for s, value in values.items()}

        return self._store.hold(copies)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from copies of what `state` returned. A refusal changes nothing."""
        if not isinstance(state, Mapping):
            raise GraphError(f"expected a mapping from names to tensors, found {brief(state)}")
        for name in state:
            if name not in self._state:
                raise GraphError(f"unknown state {brief(name)}{suggestion(name, self._state)}")
        copies = {}
        if self._masters and state.keys().isdisjoint(s.name for s in self._masters.values()):
            state = self._widened(state)
        for name, symbol in self._state.items():
            if name not in state:
                raise GraphError(f"state {name!r} is missing: expected {symbol.spec}")
            try:
                copies[name] = as_tensor(state[name]).copy("cpu")
            except Error as error:
                raise error.within(f"state {name!r}") from None
            rules.require_spec(f"state {name!r}", copies[name].layout.spec, symbol.spec)
        checked(f"state {_STEP!r}", copies[_STEP].item(), between(0, 2**53))
        self._store.replace({variable_of(self._state[name]): copies[name] for name in copies})

    def _widened(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Migrate a state from before master weights, whose slots had the parameters' 16 bits."""
        state, widen = dict(state), cmd.datatype_conversion(DType.FLOAT32)
        for parameter, master in self._masters.items():
            # Zeros do not round to the parameter, so the next step starts from the parameter.
            state[master.name] = _zeros(master.spec).tensor
            names = [f"{parameter.name}/{slot}" for slot in self._optimizer.state_slots]
            narrow = [
                n for n in names if n in state and as_tensor(state[n]).dtype is parameter.dtype
            ]
            state |= {name: widen(state[name]) for name in narrow}
            if (
                isinstance(self._optimizer, Moments)
                and parameter.dtype is DType.FLOAT16
                and narrow == names
            ):
                m, v = (as_tensor(state[name]).to("cpu").numpy() for name in names[:2])
                state[names[1]] = np.where(
                    v < 2**-14, np.maximum(v, self._optimizer.least_v * m * m), v
                )
        return state

    def _master(self, parameter: Symbol) -> Symbol:
        """What updates apply to. Sixteen bits would round most of them away."""
        if parameter.dtype.itemsize > 2:
            return parameter
        if parameter not in self._masters:
            spec = Spec(parameter.shape, DType.FLOAT32)
            self._masters[parameter] = self._slot(f"{parameter.name}/master", spec)
        return self._masters[parameter]

    def _current_masters(self) -> dict[Symbol, Tensor]:
        """The masters, corrected wherever something else has changed their parameters."""
        if self._synchronised == self._store.version:
            return {}
        current = {}
        for parameter, master in self._masters.items():
            narrow, wide = (variable_of(s).tensor.to("cpu") for s in (parameter, master))
            agree = cmd.equal()(cmd.datatype_conversion(narrow.dtype)(wide), narrow)
            current[master] = cmd.where()(agree, wide, cmd.datatype_conversion(wide.dtype)(narrow))
        return current

    def follow_first_rank(self) -> None:
        """If data-parallel, give every rank the parameters and optimiser state of rank 0."""

    def symbol(self, reference: Symbol | str) -> Symbol:
        """The model's symbols stand for the trainer's of the same names."""
        return super().symbol(
            self._twins.get(reference, reference) if isinstance(reference, Symbol) else reference
        )

    def minimize(self, *arguments: Any, **options: Any) -> Trainer:
        raise GraphError("this graph is a trainer already: call minimize on its model")

    def prune(self) -> None:
        raise GraphError("a trainer's step needs more than its outputs do: prune its model")

    def save(self, path: str | os.PathLike[str]) -> None:
        raise GraphError("a trainer is no graph file: save its model, and what state() returns")

    def _plan(self, outputs: dict[str, Symbol], options: Options) -> Plan:
        return TrainingPlan(self, outputs, options)

    def _copy_model(self) -> None:
        model = self._model
        self._twins = twins = {
            s: Symbol(self, s.name, s.spec, s.kind, s.variable) for s in model._symbols.values()
        }
        self._symbols, self._inputs, self._outputs = (
            {name: twins[symbol] for name, symbol in table.items()}
            for table in (model._symbols, model._inputs, model._outputs)
        )
        self._nodes = passes.in_mode([node.renamed(twins) for node in model._nodes], training=True)
        self._variables = {kind: dict(table) for kind, table in model._variables.items()}
        self._dimensions, self._store = dict(model._dimensions), model._store
        self._preprocessing = dict(model._preprocessing)

    def _track_statistics(self, results: list[Symbol]) -> dict[Symbol, Symbol]:
        """Has batch norms compute their running statistics. Returns each with its final value."""
        used = {s for node in passes.prune(self._nodes, results) for s in node.outputs if s}
        roots = view_roots(self._nodes)
        running: dict[Symbol, Symbol] = {}
        nodes = []
        for node in self._nodes:
            norm, inputs, outputs = node
            if not (isinstance(norm, cmd.batch_norm) and norm.training and outputs[0] in used):
                nodes.append(node)
                continue
            old, new, after = list(inputs[3:]), list(outputs[1:]), []
            for slot, statistic in enumerate(inputs[3:]):
                if (root := roots.get(statistic)) and root.kind is Kind.PARAMETER:
                    raise GraphError(
                        f"{node.title}: running statistics must be whole "
                        f"parameters to be updated, found a view of {root.name!r}"
                    )
                if statistic and statistic.kind is Kind.PARAMETER:
                    # A norm that is used twice moves its statistics twice.
                    master = self._master(statistic)
                    old[slot] = running.get(master, master)
                    asked = new[slot]
                    if not asked or master is not statistic:
                        new[slot] = self._made("new", master.spec)
                    running[master] = made = cast(Symbol, new[slot])
                    if asked and asked is not made:
                        after.append(Node(cmd.datatype_conversion(asked.dtype), (made,), (asked,)))
            nodes += [Node(norm, (*inputs[:3], *old), (outputs[0], *new)), *after]
        self._nodes = nodes
        return running

    def _trained(
        self, loss: Symbol, wrt: References | None, running: Mapping[Symbol, Symbol]
    ) -> list[Symbol]:
        names = self._variables[Kind.PARAMETER]
        chosen = self._referenced([n for n in names if self[n].trainable] if wrt is None else wrt)
        for symbol in chosen:
            if symbol.kind is not Kind.PARAMETER:
                raise GraphError(
                    f"wrt: {symbol.name!r} is no parameter, but of kind {symbol.kind.value!r}"
                )
        reached = (
            autodiff.upstream(self._nodes, loss, auxiliary=wrt is not None)
            - running.keys()
            - self._masters.keys()
        )
        # In the graph's order, since the order of sums shows in the last bits.
        wanted = reached.intersection(chosen)
        trained = [s for s in map(self.symbol, names) if s in wanted and s.dtype.is_float]
        if not trained:
            raise GraphError(
                f"there is nothing to train: no chosen parameter has a gradient of {loss.name!r}"
            )
        return trained

    def _descent(
        self, loss: Symbol, trained: Sequence[Symbol], running: Mapping[Symbol, Symbol]
    ) -> Descent:
        return Descent(self._controls, self.backward(loss, trained), running)

    def _key_random_nodes(self) -> None:
        for index, (command, inputs, outputs) in enumerate(self._nodes):
            if isinstance(command, Forward) and command.is_random:
                draw = keyed(command, self._first_stream + index)
                self._nodes[index] = Node(draw, (self._key, *inputs), outputs)

    def _clipped(
        self, controls: Symbol, gradients: Sequence[Symbol], clip_norm: float | None
    ) -> Symbol:
        if clip_norm is None:
            return controls
        if not checked("clip_norm", clip_norm, between(0, float("inf"))):
            raise ParameterError("clip_norm must be above 0, or None", "clip_norm")
        # The limit is on the gradients as the optimiser will scale them.
        scale = abs(self._optimizer.params["scale"])
        limit = min(clip_norm / scale if scale else clip_norm, sys.float_info.max)
        limited = self._made("controls", controls.spec)
        self._nodes.append(Node(clipped(limit), (controls, *gradients), (limited,)))
        return limited

    def _update(
        self, command: Forward, inputs: Sequence[Symbol], written: Sequence[Symbol]
    ) -> None:
        self._updates.append(Node(command, tuple(inputs), tuple(written)))
        for symbol in written:
            symbol.kind = Kind.UPDATED

    def _made(self, stem: str, spec: Spec) -> Symbol:
        return self._enter(Symbol(self, self._fresh_name(stem), spec))

    def _supplied(self, stem: str, spec: Spec) -> Symbol:
        """A symbol to which each step gives a new tensor."""
        return self._enter(Symbol(self, self._fresh_name(stem), spec, Kind.BOUND, _zeros(spec)))

    def _slot(self, name: str, spec: Spec) -> Symbol:
        self._state[name] = Symbol(self, name, spec, Kind.UPDATED, _zeros(spec))
        return self._state[name]

    def _rate_at(self, step: int) -> float:
        factor = 1 if self._schedule is None else self._schedule(step)
        factor = checked(f"the schedule's factor at step {step}", factor, _finite)
        return float(self._optimizer.params["rate"] * factor)

    def _supply_next_step(self) -> None:
        step = self.step + 1
        seed = self._seed - 2**64 * (self._seed >= 2**63)
        variable_of(self._controls).tensor = tensor([step, self._rate_at(step), 1], DType.FLOAT64)
        variable_of(self._key).tensor = tensor([seed, step], DType.INT64)


class TrainingPlan(Plan):
    def __init__(self, trainer: Trainer, outputs: dict[str, Symbol], options: Options) -> None:
        self._trainer = trainer
        self._written = [variable_of(s) for node in trainer._updates for s in node.outputs if s]
        super().__init__(trainer, outputs, options, trainer._updates)

    def _run(self, given: dict[Symbol, Tensor], stream: Stream | None) -> list[Tensor]:
        """Only a step that has ended is known to be whole, so it never goes on a stream."""
        return self._store.write(self._written, lambda: self._step(given))

    def _rehearsal(self, given: dict[Symbol, Tensor]) -> Rehearsal:
        self._trainer._supply_next_step()
        for master, value in self._trainer._current_masters().items():
            variable_of(master).tensor = value.read_only()
        return super()._rehearsal(given)

    def _step(self, given: dict[Symbol, Tensor]) -> list[Tensor]:
        self._trainer._supply_next_step()
        for master, value in self._trainer._current_masters().items():
            variable_of(master).tensor = value.read_only()
        self._trainer._synchronised = self._store.version + 1
        for variable in self._written:
            if variable.tensor.device != self.device:
                variable.tensor = variable.tensor.to(self.device).read_only()
        if isinstance(self._backend, NativeBackend):
            return self._execute(given, None)
        with ctrl_c_deferred():
            return self._execute(given, None)


@contextlib.contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """For steps that are partly Python code, which Ctrl-C could stop anywhere."""
    previous, caught = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    try:
        signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            previous(*caught[0])


def variable_of(symbol: Symbol) -> Variable:
    assert symbol.variable
    return symbol.variable


def _zeros(spec: Spec) -> Variable:
    return Variable(zeros(shapes.concrete(spec.shape), spec.dtype))
