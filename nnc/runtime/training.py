"""The state that a trainer keeps between steps, and the work around each step."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnc import cmd
from nnc.backends.lowering import NativeBackend
from nnc.commands.framework import rules
from nnc.commands.framework.parameters import between, checked
from nnc.commands.optimizers import AdamBase
from nnc.compiler.training.parameter_groups import Optimizers, first_optimizer
from nnc.compiler.training.updates import ACCUMULATED, AVERAGE, STEP, StepOperands, accumulating
from nnc.core.creation import as_tensor, tensor, zeros
from nnc.core.dtypes import DType
from nnc.core.errors import Error, GraphError, ParameterError, brief, suggestion
from nnc.core.interrupts import ctrl_c_deferred
from nnc.core.shapes import concrete
from nnc.core.tensor import Tensor
from nnc.ir.values import Value, variable_of
from nnc.ir.variables import Variable
from nnc.runtime.executor import Arguments, Executor
from nnc.runtime.store import ParameterStore
from nnc.schedules import Schedule

_finite = between(0, sys.float_info.max)
_SMALLEST_NORMAL_FLOAT16 = 2**-14


class TrainingState:
    def __init__(
        self,
        operands: StepOperands,
        store: ParameterStore,
        optimizers: Optimizers,
        schedule: Schedule | None,
        seed: int,
    ) -> None:
        self._operands, self._state, self._store = operands, operands.state, store
        self._rate, self._schedule = first_optimizer(optimizers).params["rate"], schedule
        self._seed = seed - 2**64 * (seed >= 2**63)  # the key is signed
        # The version of the store at which the master weights last matched their parameters.
        self._synchronised = -1
        self._accumulating = weakref.WeakKeyDictionary[Executor, Executor]()

    @property
    def variables(self) -> list[Variable]:
        return list(map(variable_of, self._state.values()))

    @property
    def step(self) -> int:
        return self._store.read(self._count, STEP)

    @property
    def runs(self) -> int:
        """The number of runs so far, including those that have only accumulated."""
        period = self._operands.rule.accumulate
        return self._store.read(lambda: self._count(STEP) * period + self._count(ACCUMULATED))

    @property
    def rate(self) -> float:
        return float(self._rate * self._factor_at(self.step + 1))

    def run(self, executor: Executor, arguments: Callable[[], Arguments]) -> list[Tensor]:
        """Takes a step. It never goes on a stream, since the store must know when it has ended."""
        given = arguments()
        return self._store.write((), lambda: self.take_step(executor, given))

    def take_step(self, executor: Executor, arguments: Arguments) -> list[Tensor]:
        """The body of `run`, for a caller that is inside a write of the store."""
        chosen = self._accumulating_variant(executor) if self._set_operands() else executor
        self._store.mark(chosen.updated)
        self._synchronised = self._store.root.begun
        for variable in chosen.updated:
            if variable.tensor.device != executor.device:
                variable.tensor = variable.tensor.to(executor.device).read_only()
        # Native code holds signals back once the updates begin. Python code cannot.
        is_native = isinstance(executor.backend, NativeBackend)
        with contextlib.nullcontext() if is_native else ctrl_c_deferred():
            results = chosen.run(arguments)
        executor.latest = chosen.latest  # which the plan reports on
        return results

    def prepare_dry_run(self) -> None:
        """Sets the operands of the next step."""
        self._set_operands()

    def forget_masters(self) -> None:
        """Has the next step check the master weights against their parameters."""
        self._synchronised = -1

    def snapshot(self) -> dict[str, Tensor]:
        def copies() -> dict[str, Tensor]:
            stored = {value: variable_of(value).tensor for value in self._state.values()}
            current = stored | self._corrected_masters()
            return {value.name: each.copy("cpu") for value, each in current.items()}

        return self._store.hold(copies)

    def averages(self) -> dict[str, Tensor]:
        if self._operands.rule.ema is None:
            raise GraphError("there is no moving average: ask for one, as with ema=0.999")

        def average(parameter: Value) -> Tensor:
            source = self._state[parameter.name + AVERAGE] if self._count(STEP) else parameter
            return cmd.datatype_conversion(parameter.dtype)(variable_of(source).tensor.to("cpu"))

        return self._store.hold(lambda: {p.name: average(p) for p in self._operands.optimizers})

    def restore(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping):
            raise GraphError(f"expected a mapping from names to tensors, found {brief(state)}")
        for name in state:
            if name not in self._state:
                raise GraphError(f"unknown state {brief(name)}{suggestion(name, self._state)}")
        masters = self._operands.masters.values()
        if masters and state.keys().isdisjoint(master.name for master in masters):
            state = self._migrated(state)
        copies = {}
        for name, value in self._state.items():
            if name not in state:
                raise GraphError(f"state {name!r} is missing: expected {value.spec}")
            try:
                copies[name] = as_tensor(state[name]).copy("cpu")
            except Error as error:
                raise error.within(f"state {name!r}") from None
            rules.require_spec(f"state {name!r}", copies[name].layout.spec, value.spec)
        period = self._operands.rule.accumulate
        for name, most in ((STEP, 2**53 // period), (ACCUMULATED, period - 1)):
            if name in copies:
                checked(f"state {name!r}", copies[name].item(), between(0, most))
        self._store.replace({variable_of(self._state[name]): copies[name] for name in copies})

    def _count(self, name: str) -> int:
        return int(variable_of(self._state[name]).tensor.item()) if name in self._state else 0

    def _set_operands(self) -> int:
        """Prepares the next run, and returns how many gradients will then wait for an update."""
        operands, rule, run = self._operands.run, self._operands.rule, self.runs + 1
        step, waiting = divmod(run, rule.accumulate)
        hyperparameters = [step, 0 if waiting else self._factor_at(step), 1]
        variable_of(operands.hyperparameters).tensor = tensor(hyperparameters, DType.FLOAT64)
        variable_of(operands.key).tensor = tensor([self._seed, run], DType.INT64)
        if rule.accumulate > 1:
            variable_of(operands.accumulated).tensor = tensor(waiting, DType.INT64)
        if rule.ema is not None:
            # The average starts as the weights after the first step, as in PyTorch.
            weight = 1 if step == 1 else 1 - rule.ema
            variable_of(operands.averaging).tensor = tensor([step, weight, 1], DType.FLOAT64)
        for master, value in self._corrected_masters().items():
            variable_of(master).tensor = value.read_only()
        return waiting

    def _accumulating_variant(self, executor: Executor) -> Executor:
        if executor not in self._accumulating:
            self._accumulating[executor] = executor.variant(accumulating(executor.source))
        return self._accumulating[executor]

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the executors, which belong to their process."""
        return {name: field for name, field in vars(self).items() if name != "_accumulating"}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _accumulating=weakref.WeakKeyDictionary())

    def _migrated(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Converts a state of version 0.1, which had 16-bit slots and no master weights."""
        state = dict(state)
        widen = cmd.datatype_conversion(DType.FLOAT32)
        for parameter, master in self._operands.masters.items():
            # A master that does not round to its parameter is replaced by it in the next step.
            state[master.name] = zeros(concrete(master.shape))
            optimizer = self._operands.optimizers.get(parameter)
            names = (
                [f"{parameter.name}/{slot}" for slot in optimizer.state_slots] if optimizer else []
            )
            narrow = [
                n for n in names if n in state and as_tensor(state[n]).dtype is parameter.dtype
            ]
            state |= {name: widen(state[name]) for name in narrow}
            is_float16 = parameter.dtype is DType.FLOAT16 and narrow == names
            if is_float16 and isinstance(optimizer, AdamBase):
                # A second moment that has underflowed is raised to the least that the first allows.
                m, v = (as_tensor(state[name]).to("cpu").numpy() for name in names[:2])
                floor = np.where(v < _SMALLEST_NORMAL_FLOAT16, optimizer.least_v * m * m, v)
                state[names[1]] = np.maximum(v, floor)
        return state

    def _corrected_masters(self) -> dict[Value, Tensor]:
        """The master weights, with the elements replaced that `assign` or another trainer wrote."""
        corrected = {}
        for parameter, master in self._operands.masters.items():
            pair = variable_of(parameter), variable_of(master)
            if max(pair[0].written, pair[1].written) <= self._synchronised:
                continue
            narrow, wide = (variable.tensor.to("cpu") for variable in pair)
            agree = cmd.equal()(cmd.datatype_conversion(narrow.dtype)(wide), narrow)
            widened = cmd.datatype_conversion(wide.dtype)(narrow)
            corrected[master] = cmd.where()(agree, wide, widened)
        return corrected

    def _factor_at(self, step: int) -> float:
        factor = 1 if self._schedule is None else self._schedule(step)
        return float(checked(f"the schedule's factor at step {step}", factor, _finite))


def check_schedule(schedule: object) -> None:
    if schedule is not None and not callable(schedule):
        raise ParameterError(f"schedule must be a function of the step, found {brief(schedule)}")
