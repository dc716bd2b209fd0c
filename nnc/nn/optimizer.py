"""The optimiser for gradients that were computed eagerly."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from nnc.commands.framework.rules import require_spec
from nnc.compiler.training.parameter_groups import Optimizers, assigned, checked_optimizers
from nnc.compiler.training.step import update_step
from nnc.compiler.training.updates import UpdateRule
from nnc.core import recording
from nnc.core.creation import as_tensor, zeros
from nnc.core.errors import (
    DeviceError,
    GraphError,
    ParameterError,
    brief,
    error_context,
    suggestion,
)
from nnc.core.tensor import Tensor
from nnc.graph.graph import Graph
from nnc.ir.values import Kind, Value
from nnc.nn.module import Module
from nnc.runtime.executor import Executor, Options
from nnc.runtime.parameters import Parameter
from nnc.runtime.store import ParameterStore
from nnc.runtime.training import TrainingState, check_schedule
from nnc.schedules import Schedule

# A step needs an executor for its device and its choice of parameters. Most programs need one.
_MOST_EXECUTORS = 16
_PICKLED = (
    "_parameters",
    "_trained",
    "_optimizer",
    "_groups",
    "_untrainable",
    "_schedule",
    "_rule",
)


class Optimizer:
    """Updates a module's parameters in place, with the arithmetic of `Graph.minimize`.

    `model` is a module, a graph, or parameters by name. `schedule` gives a factor on the rate for
    each step, counted from 1, and `clip_norm` limits the norm of all gradients together.
    `optimizer` may map patterns to optimisers, and `accumulate` and `ema` are as in `minimize`.
    """

    def __init__(
        self,
        model: Module | Graph | Mapping[str, Parameter] | Iterable[tuple[str, Parameter]],
        optimizer: Optimizers,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        *,
        accumulate: int = 1,
        ema: float | None = None,
    ) -> None:
        self._optimizer, self._schedule = checked_optimizers(optimizer), schedule
        check_schedule(schedule)
        self._rule = UpdateRule.of(clip_norm, accumulate, ema)
        self._parameters = _by_name(model)
        self._untrainable = {name for name, p in self._parameters.items() if not p.trainable}
        values = [
            Value(name, parameter.layout.spec, Kind.PARAMETER, parameter.variable)
            for name, parameter in self._parameters.items()
        ]
        groups = assigned(self._optimizer, values)
        self._groups = {v: each for v in values if v.trainable and (each := groups.get(v))}
        self._trained = {value.name: value for value in self._groups}
        if not self._trained:
            raise GraphError("there is nothing to train: the model has no trainable parameter")
        self._start()

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return self._state.step

    @property
    def rate(self) -> float:
        """The learning rate of the next step."""
        return self._state.rate

    def step(self, gradients: Mapping[str, Any]) -> None:
        """Update every trainable parameter by its entry in `gradients`, or on an error none.

        A parameter that is frozen now, or whose entry is None, keeps its value and its state.
        Under `accumulate`, None counts as zeros instead.
        """
        if recorder := recording.current():
            recorder.before_run(())  # a trace refuses, and says why
        given = self._chosen(gradients)
        devices = {self._parameters[name].device for name in given}
        if len(devices) > 1:
            raise DeviceError(f"the parameters must be on one device, found {sorted(devices)}")
        executor = self._executor(*devices, *given)
        arguments = {
            value: _checked(value, given[name]) for name, value in executor.source.inputs.items()
        }
        self._state.run(executor, lambda: arguments)

    def state(self) -> dict[str, Tensor]:
        """Host copies of the step count and the optimiser's slots, as in `Trainer.state`."""
        return self._state.snapshot()

    def averages(self) -> dict[str, Tensor]:
        """Host copies of the moving averages of the trained parameters, which `ema` asks for."""
        return self._state.averages()

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from copies of what `state` returned. An error changes nothing."""
        self._state.restore(state)

    state_dict, load_state_dict = state, restore

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: each for name, each in vars(self).items() if name in _PICKLED}
        return {**kept, "state": self.state()}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update({name: fields[name] for name in _PICKLED})
        self._start()
        self.restore(fields["state"])

    def __repr__(self) -> str:
        return f"<optimiser {self._optimizer!r} of {len(self._trained)} parameters>"

    def _start(self) -> None:
        function, self._operands = update_step(self._groups, self._rule, self._trained)
        self._store = ParameterStore()
        self._store.adopt(function.parameters)
        self._state = TrainingState(
            self._operands, self._store, self._optimizer, self._schedule, seed=0
        )
        self._executors: dict[tuple[str, ...], Executor] = {}

    def _chosen(self, gradients: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the gradients that this step uses, in the order of the parameters."""
        if not isinstance(gradients, Mapping):
            raise GraphError(f"expected gradients by parameter name, found {brief(gradients)}")
        if gradients.keys() != self._trained.keys():
            for name in gradients:
                if name not in self._parameters:
                    known = suggestion(name, self._parameters)
                    raise GraphError(f"there is no parameter for the gradient {brief(name)}{known}")
                if self._parameters[name].trainable and name in self._untrainable:
                    raise GraphError(
                        f"{name!r} was frozen when this optimiser was made: make a new one"
                    )
        trainable = [name for name in self._trained if self._parameters[name].trainable]
        for name in trainable:
            if name not in gradients:
                raise GraphError(f"the gradient of {name!r} is missing: pass None to leave it out")
        chosen = {name: gradients[name] for name in trainable if gradients[name] is not None}
        if not chosen:
            raise GraphError("there is nothing to train: no trainable parameter has a gradient")
        if self._rule.accumulate > 1:
            # Earlier gradients may be waiting, which the next update must apply and clear.
            absent = ((name, self._parameters[name]) for name in trainable if name not in chosen)
            chosen |= {name: zeros(p.shape, p.dtype, p.device) for name, p in absent}
            return {name: chosen[name] for name in trainable}
        return chosen

    def _executor(self, device: str, *names: str) -> Executor:
        key = device, *names
        if key not in self._executors:
            function, _ = update_step(self._groups, self._rule, set(names), self._operands)
            if len(self._executors) >= _MOST_EXECUTORS:
                self._executors.clear()
            self._executors[key] = Executor(function, self._store, Options(device, None, True))
        return self._executors[key]


def _checked(value: Value, given: object) -> Tensor:
    if type(given) is Tensor and given.writable and given.layout.spec == value.spec:
        return given
    with error_context(f"the gradient of {value.name!r}"):
        gradient = as_tensor(given)
    require_spec(f"the gradient of {value.name!r}", gradient.layout.spec, value.spec)
    # A read-only gradient may be a parameter, which the step overwrites.
    return gradient if gradient.writable else gradient.copy()


def _by_name(model: Any) -> dict[str, Parameter]:
    if isinstance(model, Module | Graph):
        return dict(model.named_parameters())
    entries = model.items() if isinstance(model, Mapping) else model
    pairs = list(entries) if isinstance(entries, Iterable) else [entries]
    for pair in pairs:
        match pair:
            case (str(), Parameter()):
                pass
            case _:
                raise ParameterError(
                    "expected a module, or its named_parameters(), since gradients come by name: "
                    f"found {type(pair).__name__}"
                )
    if len({parameter.variable for _, parameter in pairs}) < len(pairs):
        raise ParameterError("a parameter is given under two names, and would be updated twice")
    return dict(pairs)
