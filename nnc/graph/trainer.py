"""The public trainer: a graph whose plans take one step of an optimiser each time they run."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from nnc.backends import distributed
from nnc.backends.distributed.group import ProcessGroup
from nnc.commands.framework.parameters import between, checked, flag, integer
from nnc.compiler.training.mixed_precision import product_dtype_name
from nnc.compiler.training.parameter_groups import Optimizers, checked_optimizers
from nnc.compiler.training.step import Choice, training_step
from nnc.compiler.training.updates import UpdateRule
from nnc.core import shapes
from nnc.core.dtypes import DTypeLike, as_dtype
from nnc.core.errors import GraphError
from nnc.core.tensor import Tensor
from nnc.graph.graph import Graph, References, resolve
from nnc.graph.plan import Plan
from nnc.ir.symbols import Symbol
from nnc.runtime.executor import Options, StepRunner
from nnc.runtime.training import TrainingState, check_schedule
from nnc.schedules import Schedule


class Trainer(Graph):
    """What `Graph.minimize` returns. It shares the parameters of the graph that it came from."""

    def __init__(
        self,
        model: Graph,
        loss: Symbol | str,
        optimizer: Optimizers,
        wrt: References | None,
        schedule: Schedule | None,
        clip_norm: float | None,
        seed: int,
        data_parallel: bool = False,
        *,
        accumulate: int = 1,
        recompute: bool = False,
        freeze: Sequence[str] | str = (),
        ema: float | None = None,
        product_dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        self.store = model.store
        world = distributed.default_group() if data_parallel else ProcessGroup()
        rank = world.rank if world.size > 1 else None
        with world.propagating_errors():
            optimizer, rule = (
                checked_optimizers(optimizer),
                UpdateRule.of(clip_norm, accumulate, ema),
            )
            check_schedule(schedule)
            self._recompute = checked("recompute", recompute, flag)
            narrow = checked("product_dtype", product_dtype, product_dtype_name)
            seed = checked("seed", seed, between(-(2**63), 2**64 - 1, integer))
            function = model.function()
            self.store.adopt(function.parameters)
            chosen = None if wrt is None else [function[s.name] for s in resolve(model, wrt)]
            patterns = shapes.listed(freeze)
            frozen = model.select_parameters(*patterns, buffers=True) if patterns else ()
            choice = Choice(optimizer, chosen, [function[symbol.name] for symbol in frozen])
            objective = function[model.symbol(loss).name]
            function, operands = training_step(
                function, objective, choice, rule, narrow and as_dtype(narrow), rank
            )
            self._adopt(function)
            self._twins: dict[Symbol | str, Symbol] = {
                symbol: self[symbol.name] for symbol in model.symbols.values()
            }
            self._state = TrainingState(operands, self.store, optimizer, schedule, seed)
            self._replica = None
            if operands.exchange:
                from nnc.runtime.data_parallel import Replica

                self._replica = Replica(function, operands.exchange, self._state, self.store)

    @property
    def step(self) -> int:
        """How many steps have been taken. A run that only accumulates is none."""
        return self._state.step

    @property
    def rate(self) -> float:
        """The learning rate of the next step. Of several optimisers, it is the first one's."""
        return self._state.rate

    def state(self) -> dict[str, Tensor]:
        """Host copies of the step count, "step", and the optimiser's slots, such as "fc.bias/m".

        A 16-bit parameter also has its float32 master copy here, such as "fc.bias/master".
        """
        return self._state.snapshot()

    def averages(self) -> dict[str, Tensor]:
        """Host copies of the moving averages of the trained parameters, which `ema` asks for."""
        return self._state.averages()

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue from copies of what `state` returned. An error changes nothing."""
        self._state.restore(state)

    def follow_first_rank(self) -> None:
        """If data-parallel, give every rank the parameters and optimiser state of rank 0."""
        if self._replica:
            self._replica.synchronise()

    def symbol(self, reference: Symbol | str) -> Symbol:
        """Also accepts a symbol of the model, in place of the trainer's copy of it."""
        is_symbol = isinstance(reference, Symbol)
        return super().symbol(self._twins.get(reference, reference) if is_symbol else reference)

    def minimize(self, *arguments: Any, **options: Any) -> Trainer:
        raise GraphError("this graph is a trainer already: call minimize on its model")

    @property
    def caller(self) -> NoReturn:
        raise GraphError("a trainer takes a step in each run of its plan: call its model instead")

    def prune(self) -> None:
        raise GraphError("a trainer's step needs more than its outputs do: prune its model")

    def save(self, path: str | os.PathLike[str]) -> None:
        raise GraphError("a trainer is no graph file: save its model, and what state() returns")

    def _plan(self, outputs: Mapping[str, Symbol], options: Options) -> Plan:
        runner: StepRunner = self._state
        options = options._replace(recompute=self._recompute)
        if self._replica:
            options, runner = self._replica.runner_for(options)
        return Plan(self, outputs, self.store, options, runner)
