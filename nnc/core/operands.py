"""Lets type checkers infer whether a call gives a tensor or a symbol."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias, TypeVar

from nnc.core.dtypes import Array
from nnc.core.methods import Methods
from nnc.core.tensor import Tensor

if TYPE_CHECKING:
    import typing_extensions

    R = typing_extensions.TypeVar("R", default=Tensor)
    """The result's type: `Symbol` if any operand is a symbol, and else `Tensor`."""
else:
    R = TypeVar("R")

# `Tensor` is listed apart, so that a tensor beside a symbol has no say in `R`.
Operand: TypeAlias = Tensor | Array | Methods[R]
