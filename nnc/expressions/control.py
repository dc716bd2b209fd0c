"""Runs a control-flow node on tensors, with Python taking the decisions.

Unlike the compiled form, this lets shapes change from round to round and from branch to branch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from nnc.core import dims
from nnc.core.errors import BoundsError, ShapeError
from nnc.expressions.creation import zeros
from nnc.expressions.dispatch import device_of
from nnc.expressions.manipulation import concat, stack
from nnc.ir.control import Case, ControlFlow, Loop
from nnc.ir.function import Function

# Computes the results of a body from its arguments.
CallBody: TypeAlias = Callable[[Function, list[Any]], Sequence[Any]]


def branch_number(index: int, count: int, takes_negative: bool) -> int:
    """Checks a case's index, as a control step does. All negative ones give -1."""
    if index >= count:
        raise BoundsError(
            f"the index must be less than {count}, the number of branches, found {index}"
        )
    if index < 0 and not takes_negative:
        raise BoundsError(f"the index is {index}, but the operands cannot stand in for the results")
    return max(index, -1)


def run_control(operation: ControlFlow, inputs: Sequence[Any], call: CallBody) -> list[Any]:
    """`operation` must name no sizes but its fresh ones."""
    if isinstance(operation, Loop):
        return _run_loop(operation, inputs, call)
    assert isinstance(operation, Case)
    first = int(operation.has_default)
    number = branch_number(int(inputs[0].item()), len(operation.bodies) - first, bool(first))
    return list(call(operation.bodies[first + number], list(inputs[1:])))


def _run_loop(loop: Loop, inputs: Sequence[Any], call: CallBody) -> list[Any]:
    limit, carried, scanned, captures = loop.split(inputs)
    body, *tests = loop.bodies
    for x in scanned:
        if x.shape[0] != loop.length:
            raise ShapeError(
                f"every scanned value must have {loop.length} rows, found {x.shape[0]}"
            )
    bounds = [*(max(int(x.item()), 0) for x in limit), *[loop.length] * (loop.length is not None)]
    count = min(bounds, default=2**63 - 1)
    rounds: list[Sequence[Any]] = []
    for row in range(count)[:: -1 if loop.is_reversed else 1]:
        if tests and not call(tests[0], [*carried, *captures])[0].item():
            break
        results = call(body, [*carried, *(x[row] for x in scanned), *captures])
        carried = list(results[: loop.carried])
        if results[loop.carried :]:
            rounds.append(results[loop.carried :])
    if loop.is_reversed:
        rounds.reverse()
    missing = 0 if loop.rounds is not None or loop.length is None else loop.length - len(rounds)
    unknown: Mapping[str, int] = dict.fromkeys(loop.fresh, 0)
    stacks = []
    for position, value in enumerate([*body.outputs.values()][loop.carried :]):
        rows = [each[position] for each in rounds]
        shape = rows[0].shape if rows else dims.substitute(value.shape, unknown)
        padding = zeros((missing, *shape), value.dtype, device_of(inputs))
        stacks.append(concat([stack(rows), padding]) if rows else padding)
    return [*carried, *stacks]
