"""The end of a training step: accumulation, clipping, the optimisers and the moving average.

Each update is an ordinary node whose results alias a parameter or the optimiser's state. Nothing
is overwritten before the first of them, which is what makes a step all or nothing.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnc import cmd
from nnc.commands.framework import parameters
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import between, checked
from nnc.commands.optimizers import Optimizer, clipped, scheduled
from nnc.compiler.training.data_parallel import Exchange, Gradients
from nnc.compiler.training.sparse_gradients import RowGradient, row_gradients
from nnc.core.creation import tensor, zeros
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError
from nnc.core.shapes import Spec, concrete
from nnc.ir.emitter import Emitter, NameSupply
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value
from nnc.ir.variables import Variable
from nnc.ir.views import Slice

STEP, ACCUMULATED = "step", "accumulated"
MASTER, AVERAGE = "/master", "/ema"
_COUNT = Spec((), DType.INT64)
# With these parameters, the update of SGD is the interpolation `x -= rate·(x - g)`.
_INTERPOLATION = scheduled(cmd.sgd(rate=1, scale=-1, decay=1))


class UpdateRule(NamedTuple):
    """What happens to the gradients of all parameters, whatever their optimisers."""

    clip_norm: float | None
    accumulate: int
    ema: float | None

    @staticmethod
    def of(clip_norm: object, accumulate: object, ema: object) -> UpdateRule:
        rule = UpdateRule(
            checked("clip_norm", clip_norm, parameters.optional(between(0, float("inf")))),
            checked("accumulate", accumulate, parameters.count),
            checked("ema", ema, parameters.optional(between(0, 1))),
        )
        if rule.clip_norm == 0:
            raise ParameterError("clip_norm must be above 0, or None", "clip_norm")
        if rule.ema == 1:
            raise ParameterError("ema must be a decay below 1, such as 0.999, or None", "ema")
        return rule


class RunOperands(NamedTuple):
    """Captured tensors, which the runtime sets before each run."""

    hyperparameters: Value
    """The step count after this run, the schedule's factor, and a factor on the gradients."""
    key: Value
    """The seed and the number of the run, from which random nodes derive their numbers."""
    accumulated: Value
    """How many gradients wait for an update after this run."""
    averaging: Value
    """Hyperparameters whose rate is the weight of the new value in a moving average."""


class StepOperands(NamedTuple):
    """The variables that a training step reads and writes, apart from the model's own."""

    run: RunOperands
    rule: UpdateRule
    optimizers: Mapping[Value, Optimizer]
    """The optimiser of each trained parameter."""
    state: Mapping[str, Value]
    """The counts, the optimisers' slots, master weights, sums of gradients and averages."""
    masters: Mapping[Value, Value]
    """Maps each 16-bit parameter to its float32 master copy."""
    exchange: Exchange | None


def accumulating(step: Function) -> Function:
    """The variant of `step` that stores the sums of the gradients instead of applying them.

    It keeps the updates that come before the first `set`, each of which clears a sum.
    """
    clears = [node for node in step.updates if isinstance(node.operation, cmd.set)]
    updates = list(step.updates[: step.updates.index(clears[0])])
    aliases = {new: step.aliases[new] for node in updates for new in node.results}
    totals = {step.aliases[new]: new for node in clears for new in node.results}
    body = []
    for node in step.body:
        if (total := next(iter(node.operands), None)) in totals:
            aliases[totals[total]] = total
            updates.append(node._replace(outputs=(totals[total],)))
        else:
            body.append(node)
    return dataclasses.replace(step, nodes=[*body, *updates], aliases=aliases)


class Updates(Emitter):
    """The nodes of a step, and the state that its updates need."""

    def __init__(
        self, nodes: Sequence[Node], names: NameSupply, shared: StepOperands | None = None
    ) -> None:
        super().__init__(nodes, names)
        self.run = shared.run if shared else self._run_operands()
        self.state: dict[str, Value] = dict(shared.state) if shared else {}
        self.masters: dict[Value, Value] = {}
        self._new: dict[Value, Value] = {}
        """Maps each updated variable to the value that it has after the step."""
        self._updates: list[Node] = []

    def finish(
        self,
        function: Function,
        optimizers: Mapping[Value, Optimizer],
        gradients: Gradients,
        rule: UpdateRule,
    ) -> tuple[Function, StepOperands]:
        """Appends the updates, and returns `function` with all the nodes.

        A parameter of `optimizers` that has no gradient keeps its value and its optimiser's state.
        """
        self._update_in_every_run(gradients, rule)
        values = dict(gradients.values)
        for parameter in values if rule.accumulate > 1 else ():
            total = self.slot(f"{parameter.name}/gradient", self.master(parameter).spec)
            term = self._converted(values[parameter], total.dtype)
            values[parameter] = self.apply(cmd.add(1, 1 / rule.accumulate), total, term)
            self._update(cmd.set(0), (), (total,))
        sparse = row_gradients(self, values, optimizers)
        values |= {parameter: each.distinct for parameter, each in sparse.items()}
        controls = self._clipped(gradients.hyperparameters, values, optimizers, rule.clip_norm)
        with_rate = functools.cache(lambda rate: self._with_rate(controls, rate))
        for parameter, gradient in values.items():
            optimizer = optimizers[parameter]
            own = with_rate(optimizer.params["rate"])
            if parameter in sparse:
                self._descend_rows(parameter, optimizer, own, sparse[parameter])
            else:
                self._descend(parameter, optimizer, own, gradient)
        for parameter in optimizers if rule.ema is not None else ():
            weights = self.master(parameter)
            average = self.slot(parameter.name + AVERAGE, weights.spec)
            inputs = self.run.averaging, self._new.get(weights, weights), average
            self._update(_INTERPOLATION, inputs, (average,))

        def marked(value: Value) -> Value:
            if value.kind is Kind.PARAMETER and (value in self._new or value in optimizers):
                return Value(value.name, value.spec, Kind.UPDATED, value.variable, value.origin)
            return value

        aliases = {new: old for old, new in self._new.items()}
        function = dataclasses.replace(function, nodes=self.nodes + self._updates, aliases=aliases)
        return function.clone(marked), StepOperands(
            self.run, rule, optimizers, self.state, self.masters, gradients.exchange
        )

    def slot(self, name: str, spec: Spec) -> Value:
        if name not in self.state:
            variable = Variable(zeros(concrete(spec.shape), spec.dtype))
            self.state[name] = Value(name, spec, Kind.UPDATED, variable)
        return self.state[name]

    def master(self, parameter: Value) -> Value:
        """The weights to update. In 16 bits, most small steps would be rounded away."""
        if parameter.dtype.itemsize > 2:
            return parameter
        if parameter not in self.masters:
            spec = Spec(parameter.shape, DType.FLOAT32)
            self.masters[parameter] = self.slot(parameter.name + MASTER, spec)
        return self.masters[parameter]

    def _run_operands(self) -> RunOperands:
        return RunOperands(
            self.capture("controls", zeros(3, DType.FLOAT64)),
            self.capture("key", zeros(2, DType.INT64)),
            self.capture("accumulated", zeros((), DType.INT64)),
            self.capture("averaging", zeros(3, DType.FLOAT64)),
        )

    def _update_in_every_run(self, gradients: Gradients, rule: UpdateRule) -> None:
        # The counts are updates like the others, so that they cannot disagree with them. Reading
        # the hyperparameters also keeps the all-reduces alive in a run that only accumulates.
        count = self.apply(Slice(0), gradients.hyperparameters)
        self._update(cmd.datatype_conversion(DType.INT64), (count,), (self.slot(STEP, _COUNT),))
        if rule.accumulate > 1:
            waiting = self.slot(ACCUMULATED, _COUNT)
            self._update(cmd.data_transfer(), (self.run.accumulated,), (waiting,))
        for statistic, value in gradients.statistics.items():
            self._update(cmd.data_transfer(), (value,), (statistic,))
        for parameter, master in self.masters.items():
            if master in gradients.statistics:
                self._round(parameter)

    def _descend(
        self, parameter: Value, optimizer: Optimizer, controls: Value, gradient: Value
    ) -> None:
        weights, names = self.master(parameter), optimizer.state_slots
        targets = weights, *(self.slot(f"{parameter.name}/{n}", weights.spec) for n in names)
        self._update(scheduled(optimizer), (controls, gradient, *targets), targets)
        if weights is not parameter:
            self._round(parameter)

    def _descend_rows(
        self, table: Value, optimizer: Optimizer, controls: Value, gradient: RowGradient
    ) -> None:
        """Updates only the rows that were read. Repeated indices all write the same new row."""
        rows = self.apply(cmd.index_select(), table, gradient.indices)
        terms = self.apply(cmd.index_select(), gradient.distinct, gradient.positions)
        rows = self.apply(scheduled(optimizer), controls, terms, rows)
        places = self.apply(Slice((slice(None), None)), gradient.indices)
        self._update(cmd.scatter_nd(), (table, places, rows), (table,))

    def _round(self, parameter: Value) -> None:
        master = self._new[self.masters[parameter]]
        self._update(cmd.datatype_conversion(parameter.dtype), (master,), (parameter,))

    def _update(self, command: Forward, inputs: Sequence[Value], targets: Sequence[Value]) -> None:
        self._new |= {old: Value(old.name, old.spec, Kind.UPDATED) for old in targets}
        self._updates.append(Node(command, tuple(inputs), tuple(self._new[x] for x in targets)))

    def _converted(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.apply(cmd.datatype_conversion(dtype), x)

    def _with_rate(self, controls: Value, rate: float) -> Value:
        """Turns the schedule's factor among the hyperparameters into a learning rate."""
        factors = self.capture("rate", tensor([1, rate, 1], DType.FLOAT64))
        return self.apply(cmd.mul(), controls, factors)

    def _clipped(
        self,
        controls: Value,
        gradients: Mapping[Value, Value],
        optimizers: Mapping[Value, Optimizer],
        clip_norm: float | None,
    ) -> Value:
        """Returns the hyperparameters, with a factor that limits the gradients' joint norm."""
        if clip_norm is None:
            return controls
        # The limit applies to the gradients after their optimisers have scaled them.
        scales = [abs(optimizers[parameter].params["scale"]) for parameter in gradients]
        largest = max(scales)
        limit = min(clip_norm / largest if largest else clip_norm, sys.float_info.max)
        terms = [
            g if scale == largest else self.apply(cmd.scalar_mul(scale / largest), g)
            for g, scale in zip(gradients.values(), scales, strict=True)
        ]
        return self.apply(clipped(limit), controls, *terms)
