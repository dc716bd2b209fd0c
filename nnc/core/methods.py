"""The methods that tensors and symbols share. Each is a function of nnc/expressions/."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from nnc.core.advice import explain_absent_methods
from nnc.core.deferred import deferred
from nnc.core.dtypes import DTypeLike

Axes: TypeAlias = int | Sequence[int] | None
Result = TypeVar("Result")
"""`Tensor` or `Symbol`. It is not `Self`, since computing on a subclass gives the plain class."""


class Methods(Generic[Result]):
    __slots__ = ()

    @deferred("promotion.astype")
    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Result: ...

    @deferred("elementwise.detach")
    def detach(self) -> Result: ...

    @deferred("elementwise.clip")
    def clip(self, min: Any = None, max: Any = None) -> Result: ...  # noqa: A002

    @deferred("elementwise.round")
    def round(self, decimals: int = 0) -> Result: ...

    @deferred("reductions.sum")
    def sum(
        self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> Result: ...

    @deferred("reductions.prod")
    def prod(
        self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> Result: ...

    @deferred("reductions.mean")
    def mean(
        self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> Result: ...

    @deferred("reductions.max")
    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Result: ...

    @deferred("reductions.min")
    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Result: ...

    @deferred("reductions.any")
    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Result: ...

    @deferred("reductions.all")
    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Result: ...

    @deferred("reductions.var")
    def var(
        self,
        axis: Axes = None,
        *,
        ddof: float = 0,
        correction: float | None = None,
        keepdims: bool = False,
    ) -> Result: ...

    @deferred("reductions.std")
    def std(
        self,
        axis: Axes = None,
        *,
        ddof: float = 0,
        correction: float | None = None,
        keepdims: bool = False,
    ) -> Result: ...

    @deferred("reductions.argmax")
    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Result: ...

    @deferred("reductions.argmin")
    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Result: ...

    @deferred("reductions.cumprod")
    def cumprod(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Result: ...

    @deferred("reductions.cumsum")
    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Result: ...

    @deferred("manipulation.ravel")
    def ravel(self) -> Result: ...

    @deferred("manipulation.flatten")
    def flatten(self, start_axis: int = 0, end_axis: int = -1) -> Result: ...

    @deferred("manipulation.squeeze")
    def squeeze(self, axis: Axes = None) -> Result: ...

    @deferred("manipulation.transpose_method")
    def transpose(self, *axes: int | Sequence[int] | None) -> Result: ...

    @deferred("manipulation.swapaxes")
    def swapaxes(self, axis1: int, axis2: int) -> Result: ...

    @deferred("manipulation.repeat")
    def repeat(self, repeats: Any, axis: int | None = None) -> Result: ...

    @deferred("selection.take")
    def take(self, indices: Any, /, axis: int | None = None) -> Result: ...

    @deferred("selection.argsort")
    def argsort(
        self, axis: int | None = -1, *, descending: bool = False, stable: bool = True
    ) -> Result: ...

    @deferred("products.dot")
    def dot(self, other: Any, /) -> Result: ...


explain_absent_methods(Methods)
