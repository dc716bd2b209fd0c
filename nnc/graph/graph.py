"""The public graph: a builder that can also be differentiated, trained, compiled and saved."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence, Set
from typing import TYPE_CHECKING, Any, TypeAlias

from nnc import formats
from nnc.commands.framework import rules
from nnc.commands.framework.base import Command
from nnc.commands.logic import Predicate
from nnc.compiler.passes.dead_code import remove_unused
from nnc.compiler.training.parameter_groups import matches, matching, with_aliases
from nnc.core import shapes
from nnc.core.creation import tensor
from nnc.core.deferred import deferred
from nnc.core.errors import Error, GraphError
from nnc.graph.plan import Plan
from nnc.ir.builder import Builder
from nnc.ir.function import Function
from nnc.ir.shared import current_trace
from nnc.ir.symbols import Condition, Symbol
from nnc.ir.values import Value
from nnc.ir.views import View
from nnc.runtime.executor import Options
from nnc.runtime.store import ParameterStore
from nnc.schedules import Schedule

if TYPE_CHECKING:
    from nnc.compiler.training.parameter_groups import Optimizers
    from nnc.core.dtypes import DTypeLike
    from nnc.graph.calling import Caller
    from nnc.graph.trainer import Trainer
    from nnc.runtime.parameters import Parameter

References: TypeAlias = "Iterable[Symbol | str] | Symbol | str"


class Graph(Builder):
    """Inputs, parameters and nodes, which `compile` turns into a plan that runs."""

    def __init__(self) -> None:
        super().__init__()
        self.store = ParameterStore()

    @staticmethod
    def from_function(function: Function) -> Graph:
        """A graph that takes over the variables of `function`."""
        graph = Graph()
        graph._adopt(function)
        return graph

    @functools.cached_property
    def caller(self) -> Caller:
        from nnc.graph.calling import Caller

        return Caller(self, self.compile)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Compute the output, or a tuple of several, from inputs given in order or by name.

        On symbols, this copies the nodes into their graph, which then shares the parameters.
        """
        trace = current_trace()
        return self.caller.call(inputs, named, False if trace and trace.follows_modes else None)

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """The trainable parameters as a module gives them, for `nnc.grad` and `nnc.Optimizer`."""
        return (pair for pair in self.caller.parameters().items() if pair[1].trainable)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the plans of calls, which belong to their process."""
        return {name: field for name, field in vars(self).items() if name != "caller"}

    def assign(self, name: str, value: object) -> None:
        """Give a parameter a copy of `value`. Every plan sees it from its next run on."""
        symbol = self.symbol(name)
        if symbol.name not in self.parameters or symbol.variable is None:
            raise GraphError(f"{symbol.name!r} is no parameter, but of kind {symbol.kind.value!r}")
        copy = tensor(value, None if hasattr(value, "dtype") else symbol.dtype)
        rules.require_spec(f"parameter {symbol.name!r}", copy.layout.spec, symbol.spec)
        self.store.replace({symbol.variable: copy})

    def select_parameters(
        self, *patterns: str, exclude: Sequence[str] | str = (), buffers: bool = False
    ) -> list[Symbol]:
        """The parameters that match a pattern such as "fc.*", and none in `exclude`.

        Without patterns, all are candidates. A pattern that matches nothing is an error. Unless
        `buffers` is set, a pattern that matches trainable parameters passes over the others.
        A pattern that matches no name may match those of the nodes that read an imported weight.
        """
        symbols = [self._symbols[name] for name in self.parameters]
        own: dict[Value, list[str]] = {symbol: [symbol.name] for symbol in symbols}

        def selected(patterns: Sequence[object], buffers: bool) -> set[Value]:
            found: set[Value] = set()
            for pattern in patterns:
                is_named = isinstance(pattern, str) and matches(pattern, self.parameters)
                values = matching(pattern, own if is_named else with_aliases(symbols))
                trainable = [value for value in values if value.trainable or value.name == pattern]
                found.update(values if buffers else trainable or values)
            return found

        chosen = selected(patterns or ["*"] * bool(symbols), buffers)
        chosen -= selected(shapes.listed(exclude), buffers=True)
        return [symbol for symbol in symbols if symbol in chosen]

    def prune(self) -> None:
        """Remove the nodes, parameters and constants that no output depends on."""
        self._adopt(remove_unused(self.function()))

    def backward(self, loss: Symbol | str, wrt: References) -> tuple[Symbol, ...]:
        """Add the nodes that compute the gradient of `loss` for each of `wrt`, and return those.

        A loss of several elements counts as their sum. What it does not depend on gets zeros.
        """
        return self.backward_from(0, loss, wrt)

    def backward_from(self, start: int, loss: Symbol | str, wrt: References) -> tuple[Symbol, ...]:
        """Works as `backward`, but takes the results of the nodes before `start` for constants."""
        from nnc.compiler.gradients.autodiff import differentiate

        whole = self.function()
        targets = [whole[symbol.name] for symbol in resolve(self, wrt)]
        tail, result = whole.with_nodes(whole.nodes[start:]), whole[self.symbol(loss).name]
        tail, gradients = differentiate(tail, result, targets, self._names)
        function = whole.with_nodes([*whole.nodes[:start], *tail.nodes])
        self._adopt(function)
        return tuple(self[gradient.name] for gradient in gradients)

    def minimize(
        self,
        loss: Symbol | str,
        optimizer: Optimizers,
        wrt: References | None = None,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        seed: int = 0,
        data_parallel: bool = False,
        *,
        accumulate: int = 1,
        recompute: bool = False,
        freeze: Sequence[str] | str = (),
        ema: float | None = None,
        product_dtype: DTypeLike | None = None,
    ) -> Trainer:
        """A graph whose every run takes a step of `optimizer` on this one's parameters.

        Of `wrt`, or else of all parameters, those that have a gradient are trained. `schedule`
        gives a factor on the rate for each step, counted from 1, and `clip_norm` limits the norm
        of all gradients together. `seed` decides what random nodes draw. With `data_parallel`,
        the ranks of an MPI job take each step together, as one process would on all their samples.

        `optimizer` may map patterns to optimisers: the first that matches a parameter decides, and
        one that none matches is frozen. `freeze` has patterns for parameters and running statistics
        that must not change. Every `accumulate`-th run updates, by the mean of the gradients since
        the last update. `recompute` saves memory by computing activations twice. `ema` is the decay
        of a moving average of the weights. With `product_dtype="bfloat16"`, matrix products round
        their operands.
        """
        from nnc.graph.trainer import Trainer

        try:
            return Trainer(
                *(self, loss, optimizer, wrt, schedule, clip_norm, seed, data_parallel),
                accumulate=accumulate,
                recompute=recompute,
                freeze=freeze,
                ema=ema,
                product_dtype=product_dtype,
            )
        except Error as error:
            raise error.within("minimize") from None

    def compile(
        self,
        device: str = "cpu",
        outputs: References | None = None,
        optimize: bool = True,
        *,
        backend: str | None = None,
    ) -> Plan:
        """A plan that computes the graph's outputs, or any other symbols, as the graph is now."""
        chosen = self.outputs
        if outputs is not None:
            chosen = {getattr(each, "name", each): self.symbol(each) for each in _listed(outputs)}
        return self._plan(chosen, Options(device, backend, optimize))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this graph as YAML with a safetensors file beside it, or as ONNX for ".onnx"."""
        self.store.adopt(self._parameters.values())
        self.store.hold(lambda: Graph.writer(self, path))

    @staticmethod
    def writer(graph: Graph, path: str | os.PathLike[str]) -> None:
        """Does what `save` does, without waiting for a training step in another thread."""
        formats.write(graph.function(), path)

    @deferred("inspection.notebook.graph_html")
    def _repr_html_(self) -> Any: ...

    def _plan(self, outputs: Mapping[str, Symbol], options: Options) -> Plan:
        if not outputs and not self._states:
            raise GraphError("there is nothing to compute: name an output with Graph.output")
        return Plan(self, outputs, self.store, options)

    def _symbol_type(self, operation: Command | View | None = None) -> type[Symbol]:
        return Condition if isinstance(operation, Predicate) else Symbol


def resolve(graph: Graph, references: References) -> list[Symbol]:
    return list(map(graph.symbol, _listed(references)))


def _listed(references: Any) -> list[Any]:
    """Accepts one name or symbol, or any collection of them, such as a mapping's keys."""
    several = isinstance(references, Mapping | MappingView | Set | Iterator)
    return list(references if several else shapes.listed(references))
