"""Drives a branch or a loop from the host, because its shapes are known only as it runs.

Each body has an executor of its own, and so is optimised, staged and cached like any function.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, Protocol

from nnc.commands.framework import rules
from nnc.compiler.stages import host_operands
from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.core.errors import error_context
from nnc.core.layout import Layout
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.expressions.control import run_control
from nnc.ir.control import ControlFlow, Loop
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value


class Runner(Protocol):
    source: Function

    def run(self, arguments: dict[Value, Tensor]) -> list[Tensor]: ...


class BodyCall(NamedTuple):
    """One run of a body, for inspection."""

    role: str
    rounds: int
    """How many rounds a loop has finished."""
    function: Function
    inputs: Sequence[Tensor]


class _Body(NamedTuple):
    runner: Runner
    arguments: list[Value]


class HostControl:
    def __init__(self, node: Node, device: str, compile_body: Callable[[Function], Runner]) -> None:
        operation = node.operation
        assert isinstance(operation, ControlFlow)
        self._node, self._device = node, device
        self._weights = set(node.operands) - set(host_operands(node))
        # A body learns the size of an outer dimension from an empty input that has it.
        self._names = sorted(operation.size_names)
        self._sizers = [
            Value(name, Spec((dims.parse(name), 0), DType.BOOL), Kind.INPUT) for name in self._names
        ]
        self._bodies = [
            self._compiled(body, operation.captures, compile_body) for body in operation.bodies
        ]
        self._sized = functools.lru_cache(64)(lambda *sizes: operation.sized(dict(sizes)))

    def run(
        self,
        tensors: Mapping[Value, Tensor],
        sizes: MutableMapping[str, int],
        observe: Callable[[BodyCall], None] | None = None,
    ) -> list[Tensor]:
        """Returns the node's results, and adds the sizes that those show to `sizes`.

        `observe` is called before each run of a body.
        """
        operation = self._node.operation
        assert isinstance(operation, ControlFlow)
        if isinstance(operation, Loop):  # sizing copies the bodies, and a branch does not need it
            operation = self._sized(*[(name, sizes[name]) for name in self._names])
        sizers = {
            value: Tensor.allocate(Layout.dense((sizes[name], 0), DType.BOOL), self._device)
            for name, value in zip(self._names, self._sizers, strict=True)
        }

        calls = [0] * len(self._bodies)

        def call(body: Function, given: list[Any]) -> list[Tensor]:
            runner, arguments = self._bodies[index := operation.bodies.index(body)]
            pairs = zip(arguments, given, strict=True)
            bound = {v: x for v, x in pairs if v.kind is Kind.INPUT} | sizers
            if observe:
                ordered = [bound[value] for value in runner.source.inputs.values()]
                observe(BodyCall(operation.roles[index], calls[index], runner.source, ordered))
                calls[index] += 1
            return runner.run(bound)

        inputs = [None if v in self._weights else tensors[v] for v in self._node.operands]
        with error_context(f"{self._node.title}: {operation.title}"):
            results = run_control(operation, inputs, call)
            for value, result in zip(self._node.results, results, strict=True):
                for size, found in zip(value.shape, result.shape, strict=True):
                    if str(size) in operation.fresh:
                        sizes.setdefault(str(size), found)
            for value, result in zip(self._node.results, results, strict=True):
                expected = Spec(dims.substitute(value.shape, sizes), value.dtype)
                rules.require_spec(f"result {value.name!r}", result.layout.spec, expected)
        return results

    def _compiled(
        self, body: Function, captures: int, compile_body: Callable[[Function], Runner]
    ) -> _Body:
        pairs = zip(body.arguments[::-1][:captures], self._node.operands[::-1], strict=False)
        weights = {inner: outer for inner, outer in pairs if outer in self._weights}
        own = body.clone(lambda value: weights.get(value, value))
        inputs = [v for v in (*own.arguments, *self._sizers) if v.kind is Kind.INPUT]
        function = dataclasses.replace(
            own,
            inputs={str(position): value for position, value in enumerate(inputs)},
            variables=list(weights.values()),
        )
        return _Body(compile_body(function), own.arguments)
