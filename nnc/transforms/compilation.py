"""`nnc.compile`: traces a function into a graph, and runs that as a plan."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from nnc.core import dims, recording
from nnc.core.creation import as_tensor
from nnc.core.dims import Dim
from nnc.core.dtypes import DType
from nnc.core.errors import GraphError, OperandError, ParameterError, ShapeError, brief
from nnc.core.interrupts import ctrl_c_deferred
from nnc.core.tensor import Tensor
from nnc.expressions.dispatch import graph_of
from nnc.expressions.promotion import scalar
from nnc.ir.shared import current_trace
from nnc.ir.symbols import Symbol
from nnc.nn.module import Module
from nnc.runtime.parameters import Parameter
from nnc.transforms import trees
from nnc.transforms.trace import Trace

# How many signatures a compiled function remembers, and how many traces for each of those.
_MOST_SIGNATURES, _MOST_TRACES = 64, 32
_PLAIN = (type(None), bool, int, float, str, bytes, np.generic, np.ndarray)


def compile(function: Callable[..., Any]) -> Callable[..., Any]:  # noqa: A001
    """Returns a function that traces `function`, or a module, and then runs it as a plan.

    One trace serves all tensors of the same ranks and dtypes, unless the function needs the value
    of a size. Other arguments are fixed in the trace, and each new value is traced again.
    """
    if not callable(function):
        raise ParameterError(f"expected a function or module, found {brief(function)}", "function")

    @functools.lru_cache(_MOST_SIGNATURES)
    def traces_for(*signature: Hashable) -> _Traces:
        return _Traces()

    @functools.wraps(function, updated=())
    def compiled(*arguments: Any, **named: Any) -> Any:
        leaves, structure = trees.flatten((arguments, named) if named else arguments)
        if recording.current() or current_trace() or graph_of(leaves) is not None:
            return function(
                *arguments, **named
            )  # the tape or graph around this call needs its steps
        tensors = [as_tensor(x) for x in leaves if _is_input(x)]
        try:
            traces = traces_for(bool(named), structure, *map(_signature, leaves))
        except TypeError:
            _refuse_unhashable(leaves)

        def call(symbols: list[Symbol], trace: Trace) -> Any:
            rest = iter(symbols)
            for x in leaves:
                if isinstance(x, Module):
                    trace.watch(x)
            given = [next(rest) if _is_input(x) else x for x in leaves]
            rebuilt = trees.unflatten(structure, given)
            return function(*rebuilt[0], **rebuilt[1]) if named else function(*rebuilt)

        return traces.run(tensors, lambda is_exact: _Traced(function, call, tensors, is_exact))

    return compiled


def _is_input(leaf: object) -> bool:
    """A parameter is no input, since the function may also reach it through its module."""
    return isinstance(leaf, (Tensor, np.ndarray)) and not isinstance(leaf, Parameter)


def _signature(leaf: Any) -> tuple[Any, ...]:
    if _is_input(leaf):
        return leaf.ndim, leaf.dtype, getattr(leaf, "device", "cpu")
    # Text tells -0.0 from 0.0, and makes NaN equal to itself.
    return type(leaf), repr(leaf) if isinstance(leaf, float | np.floating) else leaf


def _refuse_unhashable(leaves: list[Any]) -> NoReturn:
    for leaf in leaves:
        try:
            hash(_signature(leaf))
        except TypeError:
            raise OperandError(
                "a compiled function takes tensors, arrays and hashable values, or lists, tuples "
                f"and dicts of them, found {brief(leaf)}"
            ) from None
    raise AssertionError


class _Traces:
    """The traces for one signature, with the newest first."""

    def __init__(self) -> None:
        self._traces: tuple[_Traced, ...] = ()
        self._needs_exact_sizes = False

    def run(self, tensors: list[Tensor], trace: Callable[[bool], _Traced]) -> Any:
        shapes = [x.shape for x in tensors]
        found = next((each for each in self._traces if each.accepts(shapes)), None)
        if found is None and not self._needs_exact_sizes:
            # Python has many ways to fail on a named size. A real error comes again below.
            with contextlib.suppress(Exception):
                found = self._add(trace(False))
        if found and found.has_named_sizes:
            # Exact sizes may succeed, as for an empty tensor, or else give a plainer message.
            with contextlib.suppress(ShapeError):
                return found.run(tensors)
            return self._add(trace(True)).run(tensors)
        if found is None:
            found = self._add(trace(True))
            self._needs_exact_sizes = True
        return found.run(tensors)

    def _add(self, traced: _Traced) -> _Traced:
        self._traces = (traced, *self._traces[: _MOST_TRACES - 1])
        return traced


class _Traced:
    """One trace, compiled."""

    def __init__(
        self,
        function: Callable[..., Any],
        call: Callable[[list[Symbol], Trace], Any],
        tensors: Sequence[Tensor],
        is_exact: bool,
    ) -> None:
        self._inputs = [f"argument{position}" for position in range(len(tensors))]
        self._shapes = [x.shape for x in tensors]
        self._names = [
            [f"{name}_axis{axis}" for axis in range(x.ndim)]
            for name, x in zip(self._inputs, tensors, strict=True)
        ]
        self.has_named_sizes = not is_exact and any(self._names)
        device = next((x.device for x in tensors if x.device != "cpu"), "cpu")
        trace = Trace(self._sizes(self._shapes), device)
        declared = self._shapes if is_exact else self._names
        symbols = list(map(trace.input, self._inputs, declared, [x.dtype for x in tensors]))
        with trace.active():
            self._leaves, self._structure = trees.flatten(call(symbols, trace))
            writes = trace.writes()
            # Only a run can tell a size that depends on data, so such a size is an output.
            given = self._sizes(self._shapes).keys()
            self._counted = [
                i
                for i, x in enumerate(self._leaves)
                if isinstance(x, Dim) and dims.names(x) - given
            ]
            for position in self._counted:
                size = self._leaves[position]
                self._leaves[position] = scalar(
                    size, DType.FLOAT64 if dims.is_float(size) else DType.INT64
                )
            self._returned = [
                i for i, x in enumerate(self._leaves) if isinstance(x, Tensor | Symbol)
            ]
            results = [*(self._leaves[i] for i in self._returned), *(new for _, new in writes)]
            for position, x in enumerate(results):
                symbol = x if isinstance(x, Symbol) else trace.capture(x)
                trace.output(f"result#{position}", symbol)
        for position, leaf in enumerate(self._leaves):
            if position in self._returned:
                self._leaves[position] = None
            elif not isinstance(leaf, (*_PLAIN, Dim, Module)):
                raise GraphError(
                    "a compiled function returns tensors, numbers and text, or lists, tuples and "
                    f"dicts of them, found {brief(leaf)}"
                )
        self._sized = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, Dim)]
        self._targets = [target for target, _ in writes]
        self._plan = trace.compile(trace.device) if results else None
        self._size_guards, self._state_guards = trace.size_guards, trace.state_guards
        self._state_guards.close(function)

    def accepts(self, shapes: list[tuple[int, ...]]) -> bool:
        fits = shapes == self._shapes or (
            self.has_named_sizes and self._size_guards.hold(self._sizes(shapes))
        )
        return fits and self._state_guards.hold()

    def run(self, tensors: Sequence[Tensor]) -> Any:
        feed = dict(zip(self._inputs, tensors, strict=True))
        results = list(self._plan.run(feed).values()) if self._plan else []
        leaves = self._leaves.copy()
        for position, result in zip(self._returned, results, strict=False):
            leaves[position] = result
        for position in self._counted:
            leaves[position] = leaves[position].item()
        for position in self._sized:
            sizes = self._sizes([x.shape for x in tensors])
            leaves[position] = dims.evaluate(leaves[position], sizes)
        if self._targets:
            with ctrl_c_deferred():
                for target, new in zip(self._targets, results[len(self._returned) :], strict=True):
                    target[...] = new
        return trees.unflatten(self._structure, leaves)

    def _sizes(self, shapes: list[tuple[int, ...]]) -> dict[str, int]:
        pairs = zip(self._names, shapes, strict=True)
        return {name: size for pair in pairs for name, size in zip(*pair, strict=True)}
