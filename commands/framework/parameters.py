"""The types of command parameters.

Each annotation carries a converter: a function that checks a user's value and returns it in one
canonical, hashable form. For a bad value it raises `Expected`, with a description of the valid
ones. `accepts` attaches the same description as a JSON Schema, for editors.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import numpy as np

from nnc.core import dims
from nnc.core.dims import Dim
from nnc.core.dtypes import DType, as_dtype
from nnc.core.errors import DTypeError, ParameterError, ShapeError, brief
from nnc.core.shapes import as_size, is_list, listed

Converter: TypeAlias = Callable[[Any], Any]
Schema: TypeAlias = dict[str, Any]
C = TypeVar("C", bound=Converter)
# Window arithmetic multiplies two such numbers in 64 bits.
_LARGEST_COUNT = 2**31 - 1


class Expected(Exception):  # noqa: N818
    """Raised by a converter. Its message completes the sentence "The parameter must be ..."."""


def checked(name: str, value: object, convert: Converter) -> Any:
    """Converts a parameter or a setting. `name` may have its owner in front, as "owner: name"."""
    try:
        return convert(value)
    except Expected as expected:
        message = f"{name} must be {expected}, found {brief(value)}"
        raise ParameterError(message, name.rpartition(": ")[2]) from None


def accepts(**schema: Any) -> Callable[[C], C]:
    """Attaches a JSON Schema to a converter. It must admit every value that the converter does."""

    def mark(convert: C) -> C:
        vars(convert)["_accepted"] = schema
        return convert

    return mark


def schema_of(convert: Converter) -> Schema:
    """Returns a converter's JSON Schema. Without one, every value is admitted."""
    return getattr(convert, "_accepted", {})


def list_schema(entry: Schema, **limits: int) -> Schema:
    return {"type": "array", "items": entry, **limits}


@accepts(type="boolean")
def flag(value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise Expected("true or false")
    return bool(value)


@accepts(type="integer")
def integer(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise Expected("a whole number")
    if int(value).bit_length() > 64:
        raise Expected("a whole number of at most 64 bits")
    return int(value)


@accepts(type=["number", "boolean"])
def number(value: object) -> float:
    """Converts a number. Whole numbers stay ints, since a float cannot hold every int64."""
    if isinstance(value, numbers.Integral | np.bool_) and -(2**63) <= int(value) <= 2**64:
        return int(value)
    if isinstance(value, numbers.Integral) or not isinstance(value, numbers.Real):
        raise Expected("a number")
    return float(value)


@accepts(**schema_of(number))
def finite(value: object) -> float:
    if not math.isfinite(result := number(value)):
        raise Expected("finite")
    return result


@accepts(**schema_of(number), exclusiveMinimum=0)
def positive(value: object) -> float:
    if (result := finite(value)) <= 0:
        raise Expected("above 0")
    return result


@accepts(enum=[dtype.value for dtype in DType])
def dtype_name(value: object) -> str:
    try:
        return as_dtype(value).value
    except DTypeError:
        raise Expected("a dtype, such as 'float16'") from None


def unchecked(value: object) -> object:
    """Accepts anything. Only the commands that nnc itself creates use this."""
    return value


def between(low: float, high: float, kind: Converter = number) -> Converter:
    """Restrict a parameter to the range from `low` to `high`, both included."""
    limits = {key: end for key, end in (("minimum", low), ("maximum", high)) if abs(end) < 2**53}

    @accepts(**schema_of(kind) | limits)
    def convert(value: object) -> object:
        result = kind(value)
        if not low <= result <= high:
            raise Expected(f"at least {low}" if not result >= low else f"at most {high}")
        return result

    return convert


def one_of(*choices: str) -> Converter:
    """Restrict a parameter to these strings."""

    @accepts(enum=list(choices))
    def convert(value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            raise Expected(" or ".join(map(repr, choices)))
        return str(value)

    return convert


def optional(kind: Converter) -> Converter:
    @accepts(anyOf=[schema_of(kind), {"type": "null"}])
    def convert(value: object) -> object:
        return None if value is None else kind(value)

    return convert


def or_size(kind: Converter, *, floats: bool = False) -> Converter:
    """Extends `kind` to accept arithmetic on named dimensions, for use in a graph.

    With `floats`, the result of that arithmetic does not have to be a whole number.
    """

    @accepts(anyOf=[schema_of(kind), {"type": "string"}])
    def convert(value: object) -> object:
        if not isinstance(value, str | Dim):
            return kind(value)
        try:
            size = dims.parse(value) if floats and isinstance(value, str) else value
            size = size if floats else as_size(size)
        except ShapeError:
            raise Expected("a number, or arithmetic on named dimensions") from None
        return size if isinstance(size, Dim) else kind(size)

    return convert


def one_or_list(kind: Converter, entry: Converter | None = None) -> Converter:
    @accepts(anyOf=[schema_of(kind), list_schema(schema_of(entry or kind))])
    def convert(value: Any) -> object:
        if is_list(value):
            return tuple(map(entry or kind, listed(value)))
        return kind(value)

    return convert


def list_of(kind: Converter) -> Converter:
    @accepts(**schema_of(one_or_list(kind)))
    def convert(value: object) -> object:
        return tuple(map(kind, listed(value)))

    return convert


count = between(1, _LARGEST_COUNT, integer)
margin = between(0, _LARGEST_COUNT, integer)
_SIDES = list_schema(schema_of(margin), minItems=2, maxItems=2)


@accepts(**schema_of(number), minimum=0, exclusiveMaximum=1)
def _decay_rate(value: object) -> object:
    if not 0 <= (result := number(value)) < 1:
        raise Expected("at least 0 and below 1")
    return result


@accepts(anyOf=[schema_of(margin), _SIDES])
def _margins(value: object) -> object:
    sides = tuple(map(margin, listed(value)))
    if not isinstance(value, numbers.Integral) and len(sides) != 2:
        raise Expected("one whole number or [before, after] pair for each spatial axis")
    return sides if len(sides) == 2 else sides[0]


@accepts(**list_schema(_SIDES))
def _pairs(value: object) -> object:
    pairs = listed(value)
    if not all(is_list(pair) and len(pair) == 2 for pair in pairs):
        raise Expected("one [before, after] pair for each axis")
    return tuple(map(list_of(or_size(margin)), pairs))


@accepts(anyOf=[{"const": "same"}, schema_of(one_or_list(margin, _margins))])
def _padding(value: object) -> object:
    if isinstance(value, str):
        return one_of("same")(value)
    return one_or_list(margin, _margins)(value)


Flag: TypeAlias = Annotated[bool, flag]
"""A parameter that is true or false."""
Number: TypeAlias = Annotated[float, number]
"""A parameter that is a real number."""
NumberOrSize: TypeAlias = Annotated[Any, or_size(number, floats=True)]
NonNegative: TypeAlias = Annotated[float, between(0, float("inf"))]
Fraction: TypeAlias = Annotated[float, between(0, 1)]
Finite: TypeAlias = Annotated[float, finite]
Positive: TypeAlias = Annotated[float, positive]
DecayRate: TypeAlias = Annotated[float, _decay_rate]
Step: TypeAlias = Annotated[int | None, optional(between(1, math.inf, integer))]
Seed: TypeAlias = Annotated[int | None, optional(integer)]
Count: TypeAlias = Annotated[int, count]
"""A parameter that is a positive integer."""
Extent: TypeAlias = Annotated[Any, or_size(margin)]
Axis: TypeAlias = Annotated[int, integer]
"""A parameter that names one axis."""
Axes: TypeAlias = Annotated[int | Sequence[int] | None, optional(one_or_list(integer))]
"""A parameter that names one axis, a list of them, or None for all."""
Mode: TypeAlias = Annotated[bool | None, optional(flag)]
Counts: TypeAlias = Annotated[int | Sequence[int], one_or_list(count)]
OptionalCounts: TypeAlias = Annotated[int | Sequence[int] | None, optional(one_or_list(count))]
Margins: TypeAlias = Annotated[int | Sequence[int], one_or_list(margin)]
Padding: TypeAlias = Annotated[int | Literal["same"] | Sequence[int | Sequence[int]], _padding]
ImageLayout: TypeAlias = Annotated[Literal["nchw", "nhwc"], one_of("nchw", "nhwc")]
MarginPairs: TypeAlias = Annotated[Sequence[Sequence[Any]], _pairs]
OptionalDType: TypeAlias = Annotated[str | type | np.dtype[Any] | None, optional(dtype_name)]
