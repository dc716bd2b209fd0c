"""Finds the dtypes that a command takes by putting made-up calls to its rule."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator

from nnc.commands.framework import slots
from nnc.commands.framework.base import Forward
from nnc.commands.framework.fields import Parameter
from nnc.commands.framework.parameters import Expected
from nnc.core.dtypes import DType
from nnc.core.errors import DTypeError, Error
from nnc.core.shapes import Shape, Spec

_SHAPES = [(2,) * rank for rank in range(5)]


def accepted_dtypes(declaration: type[Forward]) -> list[DType] | None:
    """The dtypes of the forward's data, or None if no made-up call gets as far as their check."""
    refused: set[DType] = set()
    for command, shape, count in itertools.product(_commands(declaration), _SHAPES, (1, 2, 4)):
        answers = {dtype: list(_answers(command, shape, count, dtype)) for dtype in DType}
        if accepted := [dtype for dtype in DType if None in answers[dtype]]:
            return accepted
        # Where no shapes of ours fit, as for an LSTM, a rule may still object to a dtype first.
        refused.update(dtype for dtype in DType if set(answers[dtype]) == {DTypeError})
    return [dtype for dtype in DType if dtype not in refused] if refused else None


def _commands(declaration: type[Forward]) -> Iterator[Forward]:
    """With guesses for the required parameters, and for up to two of those that are None."""
    declared = declaration.parameters
    required = [name for name in declared if declared[name].default is inspect.Parameter.empty]
    unset = [name for name in declared if declared[name].default is None]
    for least, count in itertools.product((1, 0), range(3)):
        for chosen in itertools.combinations(unset, count):
            guesses = {name: _guess(declared[name], least) for name in required}
            guesses |= {name: _guess(declared[name], n) for n, name in enumerate(chosen, 1)}
            with contextlib.suppress(Error):
                yield declaration(**guesses)


def _guess(parameter: Parameter, number: int) -> object:
    for value in (number, [[number, number]], True):
        with contextlib.suppress(Expected, Error):
            return parameter.convert(value)
    return None


def _answers(command: Forward, shape: Shape, count: int, dtype: DType) -> Iterator[type | None]:
    """For each way to fill the required slots, the class of the refusal, or None."""
    special = f"{command.no_gradient} {command.auxiliary}"
    data, auxiliary = Spec(shape, dtype), {slot.name for slot in slots.parse(special)}
    for other in (dtype, DType.INT64, DType.BOOL) if auxiliary else (dtype,):
        inputs = [
            None if slot.optional else Spec(shape, other) if slot.name in auxiliary else data
            for slot in slots.expand(command.reads, len(command.reads) + count - 1)
        ]
        refusal = _refusal(command, inputs, None)
        # An output that cannot be inferred has to be given.
        yield refusal and _refusal(command, inputs, [data]) and refusal


def _refusal(
    command: Forward, inputs: list[Spec | None], outputs: list[Spec] | None
) -> type | None:
    try:
        command.resolve(inputs, outputs)
    except Exception as error:  # another package's rule may trip over a rank that it never expected
        return type(error)
    return None
