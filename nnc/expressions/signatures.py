"""The types of the public functions' arguments, and the checks that those functions share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from nnc.core import shapes
from nnc.core.dims import Dim
from nnc.core.errors import ParameterError, suggestion
from nnc.core.methods import Axes as Axes
from nnc.core.operands import Operand
from nnc.core.operands import R as R
from nnc.expressions.promotion import as_operand, promote

Input: TypeAlias = Operand[R] | Sequence[Any] | float | Dim
F = TypeVar("F", bound=Callable[..., Any])


class KeywordError(ParameterError, TypeError):
    """An unknown keyword argument, for which Python itself raises a TypeError."""


def public(function: F) -> F:
    """Makes the error for an unknown keyword, such as PyTorch's `dim`, name the right one."""
    code = function.__code__
    known = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]

    @functools.wraps(function)
    def checking(*positional: Any, **named: Any) -> Any:
        for name in named:
            if name not in known:
                message = f"unknown argument {name!r}{suggestion(name, known)}"
                raise KeywordError(f"{function.__name__}: {message}", name)
        return function(*positional, **named)

    return cast("F", checking)


def operand(x: object, *peers: object) -> Any:
    """Returns `x` as a tensor or symbol. Its type is left open, since either takes one path."""
    return as_operand(x, *peers)


def floating(x: object) -> Any:
    """Returns `x` as a tensor or symbol of floats. Integers and bools become float32."""
    found = as_operand(x)
    return found if found.dtype.is_float else promote(found, floating=True)[0]


def axis_in(axis: object, rank: int) -> int:
    """Checks one axis, and makes it non-negative."""
    return shapes.axis_of(shapes.whole(axis, "an axis"), rank)


def axes_in(axes: object, rank: int) -> tuple[int, ...]:
    """Checks an axis or a list of them, and makes them non-negative. None means every axis."""
    if axes is None:
        return tuple(range(rank))
    return shapes.axes_of((shapes.whole(axis, "an axis") for axis in shapes.listed(axes)), rank)
