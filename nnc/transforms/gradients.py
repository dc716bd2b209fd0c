"""`nnc.grad` and `nnc.value_and_grad`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnc.commands.framework.parameters import checked, flag, integer, one_or_list
from nnc.core import recording, shapes
from nnc.core.creation import as_tensor, tensor
from nnc.core.errors import DTypeError, OperandError, ParameterError, brief
from nnc.core.storage import Alias
from nnc.core.tensor import Tensor
from nnc.expressions.dispatch import graph_within
from nnc.ir.shared import current_trace, tracing
from nnc.ir.symbols import Symbol
from nnc.ir.views import IDENTITY
from nnc.nn.module import Module, share
from nnc.runtime.parameters import Parameter
from nnc.transforms import regions, trees
from nnc.transforms.tape import Tape

# Calls the user's function on new leaves, and returns its result and the loss in that.
Call: TypeAlias = Callable[[list[Any]], tuple[Any, Any]]


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Returns a function that gives the result of `function`, and the gradient of that result.

    The gradient is by the positional argument `argnums`, or is a tuple if that is one. It has the
    argument's structure of lists, tuples and dicts, and for a module is a dict by parameter name.
    A result of several elements counts as their sum. With `has_aux`, `function` returns a pair,
    and only the first of the two is differentiated.
    """
    if not callable(function):
        raise ParameterError(f"expected a function, found {brief(function)}", "function")
    numbers = shapes.listed(checked("argnums", argnums, one_or_list(integer)))
    has_aux = checked("has_aux", has_aux, flag)

    @functools.wraps(function, updated=())
    def with_gradient(*arguments: Any, **named: Any) -> tuple[Any, Any]:
        positions = _positions(numbers, len(arguments))
        leaves, structure = trees.flatten(tuple(arguments[position] for position in positions))

        def call(watched: list[Any]) -> tuple[Any, Any]:
            replaced = dict(zip(positions, trees.unflatten(structure, watched), strict=True))
            result = function(*(replaced.get(*each) for each in enumerate(arguments)), **named)
            return result, _loss(result, has_aux)

        graph = graph_within((arguments, named))
        if graph is None and (trace := current_trace()):
            graph = trace.graph
        result, gradients = (
            _by_tape(call, leaves) if graph is None else _in_graph(graph, call, leaves)
        )
        found = trees.unflatten(structure, gradients)
        return result, found if shapes.is_list(argnums) else found[0]

    return with_gradient


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Works as `value_and_grad`, but gives only the gradient, or with `has_aux` that and `aux`."""
    with_value = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def gradient_of(*arguments: Any, **named: Any) -> Any:
        result, gradient = with_value(*arguments, **named)
        return (gradient, result[1]) if has_aux else gradient

    return gradient_of


def _by_tape(call: Call, leaves: list[Any]) -> tuple[Any, Any]:
    watched = [x if _keeps_identity(x) else _alias(_as_float(x)) for x in leaves]
    tensors, structure = trees.flatten([_trainable(x) if _is_module(x) else x for x in watched])
    tape = Tape()
    values = [tape.watch(x) for x in tensors if x is not None]
    try:
        with recording.using(tape):
            result, loss = call(watched)
        if isinstance(loss, Symbol):
            raise OperandError("for a gradient in a graph, pass one of its symbols as an argument")
        gradients = iter(tape.gradients(loss, values))
    finally:
        tape.clear()
    seen: set[object] = set()

    def finished(x: Tensor) -> Tensor:
        """Gives each gradient memory of its own, so that the caller may write to it."""
        gradient = next(gradients)
        if (storage := gradient.storage) in seen or not regions.is_whole(gradient):
            return gradient.copy(x.device)
        seen.add(storage)
        return gradient if storage.device == x.device else gradient.copy(x.device)

    return result, trees.unflatten(structure, [None if x is None else finished(x) for x in tensors])


def _in_graph(graph: Any, call: Call, leaves: list[Any]) -> tuple[Any, Any]:
    """Adds the function's nodes to `graph`, and then those of its backward pass."""

    def symbol(x: Any) -> Any:
        return x if isinstance(x, Symbol) else graph.capture(x)

    def own_symbol(x: Any) -> Any:
        """Gives an argument a second name, so that its other uses are constants."""
        return graph.add(IDENTITY, [symbol(_as_float(x))])

    trace = current_trace()
    with contextlib.nullcontext() if trace and trace.graph is graph else tracing(graph):
        for x in leaves:
            if isinstance(x, Module):
                share(x, graph)
        watched = [x if _keeps_identity(x) else own_symbol(x) for x in leaves]
        targets, structure = trees.flatten([_trainable(x) if _is_module(x) else x for x in watched])
        wrt = [symbol(x) for x in targets if x is not None]
        start = len(graph.nodes)
        result, loss = call(watched)
        loss = symbol(loss)
    gradients = iter(graph.backward_from(start, loss, wrt))
    return result, trees.unflatten(
        structure, [None if x is None else next(gradients) for x in targets]
    )


def _keeps_identity(leaf: object) -> bool:
    """A parameter is followed wherever the function uses it, as it would be in its module."""
    return leaf is None or _is_module(leaf) or (isinstance(leaf, Parameter) and leaf.dtype.is_float)


def _is_module(value: object) -> bool:
    """True for a graph, too."""
    return hasattr(type(value), "named_parameters")


def _trainable(module: Any) -> dict[str, Tensor]:
    return {name: x for name, x in module.named_parameters() if x.trainable}


def _as_float(leaf: Any) -> Any:
    if isinstance(leaf, int) and not isinstance(leaf, bool):
        leaf = float(leaf)
    if not isinstance(leaf, Tensor | Symbol | np.ndarray | np.generic | float):
        raise OperandError(
            "a gradient is by tensors, arrays, numbers and modules, or by lists, tuples and dicts "
            f"of them, found {brief(leaf)}: choose another argument with argnums"
        )
    x = (
        leaf
        if isinstance(leaf, Symbol)
        else as_tensor(tensor(leaf) if type(leaf) is float else leaf)
    )
    if not x.dtype.is_float:
        raise DTypeError(f"a gradient is by floats, found an argument of {x.dtype}")
    return x


def _alias(x: Tensor) -> Tensor:
    """Gives an argument a storage of its own, so that other uses of its memory are constants."""
    if not x.is_contiguous or x.storage.is_shared:
        return x.copy()
    return Tensor(Alias(x.address, x.nbytes, x.device, x.storage), x.layout, 0, x.writable)


def _positions(numbers: Sequence[int], count: int) -> list[int]:
    if not all(-count <= number < count for number in numbers):
        raise ParameterError(
            f"argnums is {list(numbers)}, but the call has {count} positional arguments", "argnums"
        )
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise ParameterError(f"argnums names an argument twice: {list(numbers)}", "argnums")
    return positions


def _loss(result: Any, has_aux: bool) -> Any:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise OperandError(f"with has_aux, the function must return a pair, found {brief(result)}")
    loss = result[0] if has_aux else result
    if not isinstance(loss, Tensor | Symbol):
        hint = "pass has_aux=True to return more" if is_pair else "a number has no gradient"
        raise OperandError(f"the function must return a tensor, found {brief(loss)}: {hint}")
    if not loss.dtype.is_float:
        raise DTypeError(f"the function must return floats, found {loss.dtype}")
    return loss
