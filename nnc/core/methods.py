"""The methods that tensors and symbols share. Each is a function of nnc/expressions/."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from typing import Generic, TypeVar

from nnc.core.deferred import deferred
from nnc.core.dtypes import DTypeLike

Result = TypeVar("Result")
"""`Tensor` or `Symbol`. It is not `Self`, since computing on a subclass gives the plain class."""


class Methods(Generic[Result]):
    __slots__ = ()

    @deferred("promotion.astype")
    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Result: ...
