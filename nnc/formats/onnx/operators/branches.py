"""If. It becomes a `cond` only where the import cannot tell which branch runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from nnc.core import dims
from nnc.core.dims import Dim
from nnc.core.dtypes import DType
from nnc.core.errors import DTypeError, Error, OperandError, ShapeError
from nnc.formats.onnx.converter import Body, Op, operator
from nnc.formats.onnx.diagnostics import BodyError, is_about_shapes
from nnc.formats.onnx.forms import Form, flatten, form_of, join, unflatten
from nnc.formats.onnx.sequences import OnnxValue
from nnc.ir.bodies import add_cond
from nnc.ir.symbols import Symbol


class _TraceAgainError(Exception):
    """Takes back a trace of the branches, whose results have proved to differ in form."""


@operator("If")
def _if(op: Op, condition: Symbol) -> list[OnnxValue]:
    branches = [_checked(op, op.body(name)) for name in ("else_branch", "then_branch")]
    condition = truth(op, condition)
    known = op.if_known(condition)
    if known is not None and known.dtype != object:
        return branches[bool(known)]([])
    try:
        return _cond(op, condition, branches)
    except Error as error:
        if not is_about_shapes(error):
            raise
        if known is not None:
            return _assumed(op, known.item(), branches)
        try:
            value = op.array(condition, "the condition")
        except Error as refusal:
            if isinstance(error, BodyError):
                raise error from None
            raise ShapeError(f"the branches disagree ({error}), so {refusal}") from None
    return branches[bool(value)]([])


def truth(op: Op, condition: OnnxValue) -> Symbol:
    """A condition as a scalar."""
    if not isinstance(condition, Symbol) or condition.dtype is not DType.BOOL:
        raise DTypeError("the condition must be a tensor of bool")
    if any(dims.differ(size, 1) for size in condition.shape):
        raise ShapeError(f"the condition must have one element, found {condition.spec}")
    return op.builder.fold(condition.reshape(()), "") if condition.ndim else condition


def _checked(op: Op, body: Body) -> Body:
    def branch(arguments: Sequence[OnnxValue]) -> list[OnnxValue]:
        if len(results := body(arguments)) != len(op.outputs):
            raise OperandError(f"a branch must give {len(op.outputs)} outputs, not {len(results)}")
        return results

    return branch


def _cond(op: Op, condition: Symbol, branches: Sequence[Body]) -> list[OnnxValue]:
    outer = set(op.graph.dimensions)
    forms: list[Form] = []
    failures: list[BodyError] = []

    def build(is_true: bool, _: object) -> list[Symbol]:
        try:
            results = branches[is_true]([])
        except BodyError as error:
            failures.append(error)
            results = []
        if failures and is_true:  # the other branch comes next, and may have more to report
            return []
        if failures:
            raise BodyError([problem for each in failures for problem in each.problems])
        found = [form_of(result, outer) for result in results]
        joined = list(map(join, forms, found)) if forms else found
        is_stale = bool(forms) and joined != forms
        forms[:] = joined
        if is_stale and not is_true:
            raise _TraceAgainError
        return flatten(op.builder, results, forms)

    if_true, if_false = (functools.partial(build, is_true) for is_true in (True, False))
    while True:
        try:
            symbols = add_cond(op.graph, condition, if_true, if_false, varying=True)
        except _TraceAgainError:
            continue
        return unflatten(iter(symbols), forms)


def _assumed(op: Op, condition: Dim, branches: Sequence[Body]) -> list[OnnxValue]:
    """Takes one branch for good, where named sizes decide between two that cannot share a graph.

    A run whose sizes call for the other branch fails.
    """
    preferred = op.builder.assume(condition)

    def take(is_true: bool) -> list[OnnxValue]:
        with op.graph.all_or_nothing():
            holds = condition if is_true else 1 - condition
            guard: Callable[[OnnxValue], OnnxValue] = functools.partial(_guarded, op, holds)
            return list(map(guard, branches[is_true]([])))

    try:
        return take(preferred)
    except BodyError:
        return take(not preferred)


def _guarded(op: Op, holds: dims.Size, value: OnnxValue) -> OnnxValue:
    """Adds views that only fit if `holds` is 1."""
    if not isinstance(value, Symbol):
        return value
    checked = value.reshape(holds, *value.shape)
    name = f"{op.outputs[0]}: these sizes need the other branch of this If, which nnc left out"
    if name not in op.graph:
        op.graph.rename(checked, name)
    return checked.reshape(value.shape)
