"""Passes sequences and optionals through branches and loops, which take only tensors.

The form of a value says which tensors stand for it. All branches must give their results in one
form, and so must all the rounds of a loop. `join` finds a form that can hold either of two.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence, Set
from typing import Literal, NamedTuple

from nnc.core import dims
from nnc.core.dtypes import DType
from nnc.core.errors import DTypeError, ShapeError
from nnc.formats.onnx.builder import Builder
from nnc.formats.onnx.sequences import (
    Listed,
    Maybe,
    OnnxValue,
    Ragged,
    Sequences,
    Stacked,
    Template,
    TensorSequence,
    as_sequence,
    common,
    elements_of,
    without_unknowns,
)
from nnc.ir.symbols import Symbol


class RankError(ShapeError):
    """Two tensors cannot take each other's place in a graph."""


class Form(NamedTuple):
    kind: Literal["nothing", "tensor", "listed", "packed"]
    elements: tuple[tuple[DType, Template], ...] = ()
    is_optional: bool = False


def form_of(value: OnnxValue | None, known: Set[str]) -> Form:
    """`known` has the named dimensions that mean the same outside the branch or the loop."""
    if value is None:
        return Form("nothing")
    if isinstance(value, Maybe):
        return form_of(value.value, known)._replace(is_optional=True)
    if isinstance(value, Symbol):  # the branch or the loop itself sees to the sizes
        return Form("tensor", ((value.dtype, (None,) * value.ndim),))
    elements = (
        (dtype, tuple(size if dims.names(size) <= known else None for size in template))
        for dtype, template in elements_of(as_sequence(value))
    )
    return Form("listed" if isinstance(value, Listed) else "packed", tuple(elements))


def join(a: Form, b: Form) -> Form:
    is_optional = a.is_optional or b.is_optional
    if "nothing" in (a.kind, b.kind):
        return (b if a.kind == "nothing" else a)._replace(is_optional=True)
    if (a.kind == "tensor") != (b.kind == "tensor"):
        raise DTypeError("one value is a tensor, and the other a sequence")
    if a.kind == "tensor":
        (dtype, template), (other, other_template) = *a.elements, *b.elements
        if dtype is not other:
            raise DTypeError(f"one value is {dtype}, and the other {other}")
        if template != other_template:
            raise RankError(
                f"one value has rank {len(template)}, and the other {len(other_template)}"
            )
        return a._replace(is_optional=is_optional)
    if a.kind == b.kind and len(a.elements) == len(b.elements):
        pairs = zip(a.elements, b.elements, strict=True)
        return Form(a.kind, tuple(map(common, pairs)), is_optional)
    return Form("packed", (common(a.elements + b.elements),), is_optional)


def flatten(builder: Builder, values: Sequence[OnnxValue], forms: Sequence[Form]) -> list[Symbol]:
    return [x for pair in zip(values, forms, strict=True) for x in _tensors(builder, *pair)]


def unflatten(symbols: Iterator[Symbol], forms: Sequence[Form]) -> list[OnnxValue]:
    """Takes from `symbols` as many as `flatten` gives for `forms`."""
    values: list[OnnxValue] = []
    for form in forms:
        if form.kind == "nothing":
            values.append(Maybe())
        elif form.is_optional:
            values.append(Maybe(next(symbols), _value(symbols, form)))
        else:
            values.append(_value(symbols, form))
    return values


def _value(symbols: Iterator[Symbol], form: Form) -> Symbol | TensorSequence:
    if form.kind == "tensor":
        return next(symbols)
    if form.kind == "listed":
        return Listed(tuple(itertools.islice(symbols, len(form.elements))))
    ((_, template),) = form.elements
    if None in template:
        return Ragged(next(symbols), next(symbols), template)
    return Stacked(next(symbols))


def _tensors(builder: Builder, value: OnnxValue | None, form: Form) -> list[Symbol]:
    if form.kind == "nothing":
        return []
    if form.is_optional:
        present, value = (value.present, value.value) if isinstance(value, Maybe) else (None, value)
        flag = present or builder.constant(value is not None)
        return [flag, *_tensors(builder, value, form._replace(is_optional=False))]
    if form.kind == "packed":
        packed = Sequences(builder).packed(as_sequence(value or Listed()), *form.elements[0])
        return [packed.stack] if isinstance(packed, Stacked) else [packed.values, packed.shapes]
    if value is None:
        return [
            builder.constant(0, dtype).expand(without_unknowns(t)) for dtype, t in form.elements
        ]
    assert isinstance(value, Symbol | Listed)
    return [value] if isinstance(value, Symbol) else list(value.items)
