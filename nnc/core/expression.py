"""The base class of tensors and symbols, which declares the operators of nnc/expressions/."""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from nnc.core.deferred import deferred
from nnc.core.errors import ShapeError
from nnc.core.methods import Methods, Result

Other = TypeVar("Other")
"""What the other operand may be. A tensor's is no symbol, since that makes the result a symbol."""


class Expression(Methods[Result], Generic[Result, Other]):
    """An operand of expressions, which compute at once on tensors and add nodes on symbols."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def ndim(self) -> int: ...

        def permute(self, *axes: int) -> Result: ...

    @property
    def T(self) -> Result:  # noqa: N802
        """A view with the axes in reverse order."""
        return self.permute(*range(self.ndim)[::-1])

    @property
    def mT(self) -> Result:  # noqa: N802
        """A view with the last two axes swapped, which transposes each matrix of a stack."""
        if (rank := self.ndim) < 2:
            raise ShapeError(f"mT needs at least two axes, found {rank}")
        return self.permute(*range(rank - 2), rank - 1, rank - 2)

    @deferred("operators.add")
    def __add__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_add")
    def __radd__(self, other: Other) -> Result: ...

    @deferred("operators.subtract")
    def __sub__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_subtract")
    def __rsub__(self, other: Other) -> Result: ...

    @deferred("operators.multiply")
    def __mul__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_multiply")
    def __rmul__(self, other: Other) -> Result: ...

    @deferred("operators.divide")
    def __truediv__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_divide")
    def __rtruediv__(self, other: Other) -> Result: ...

    @deferred("operators.floor_divide")
    def __floordiv__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_floor_divide")
    def __rfloordiv__(self, other: Other) -> Result: ...

    @deferred("operators.remainder")
    def __mod__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_remainder")
    def __rmod__(self, other: Other) -> Result: ...

    @deferred("operators.power")
    def __pow__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_power")
    def __rpow__(self, other: Other) -> Result: ...

    @deferred("operators.matmul")
    def __matmul__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_matmul")
    def __rmatmul__(self, other: Other) -> Result: ...

    @deferred("operators.and_")
    def __and__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_and")
    def __rand__(self, other: Other) -> Result: ...

    @deferred("operators.or_")
    def __or__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_or")
    def __ror__(self, other: Other) -> Result: ...

    @deferred("operators.xor")
    def __xor__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_xor")
    def __rxor__(self, other: Other) -> Result: ...

    @deferred("operators.left_shift")
    def __lshift__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_left_shift")
    def __rlshift__(self, other: Other) -> Result: ...

    @deferred("operators.right_shift")
    def __rshift__(self, other: Other) -> Result: ...

    @deferred("operators.reflected_right_shift")
    def __rrshift__(self, other: Other) -> Result: ...

    @deferred("operators.less")
    def __lt__(self, other: Other) -> Result: ...

    @deferred("operators.less_equal")
    def __le__(self, other: Other) -> Result: ...

    @deferred("operators.greater")
    def __gt__(self, other: Other) -> Result: ...

    @deferred("operators.greater_equal")
    def __ge__(self, other: Other) -> Result: ...

    @deferred("equality.equal")
    def __eq__(self, other: object) -> Result: ...  # type: ignore[override]

    @deferred("equality.not_equal")
    def __ne__(self, other: object) -> Result: ...  # type: ignore[override]

    @deferred("operators.negative")
    def __neg__(self) -> Result: ...

    @deferred("operators.positive")
    def __pos__(self) -> Result: ...

    @deferred("operators.absolute")
    def __abs__(self) -> Result: ...

    @deferred("operators.invert")
    def __invert__(self) -> Result: ...

    __hash__ = object.__hash__

    @deferred("indexing.select")
    def _select(self, key: object) -> Result: ...


class MutableExpression(Expression[Result, Other]):
    """An operand that can be written to. On any other, `x += y` only rebinds the name."""

    __slots__ = ()

    @deferred("assignment.assign")
    def __setitem__(self, key: Any, value: Other | Sequence[Any]) -> None: ...

    @deferred("assignment.add")
    def __iadd__(self, other: Other) -> Result: ...

    @deferred("assignment.subtract")
    def __isub__(self, other: Other) -> Result: ...

    @deferred("assignment.multiply")
    def __imul__(self, other: Other) -> Result: ...

    @deferred("assignment.divide")
    def __itruediv__(self, other: Other) -> Result: ...

    @deferred("assignment.floor_divide")
    def __ifloordiv__(self, other: Other) -> Result: ...

    @deferred("assignment.remainder")
    def __imod__(self, other: Other) -> Result: ...

    @deferred("assignment.power")
    def __ipow__(self, other: Other) -> Result: ...

    @deferred("assignment.matmul")
    def __imatmul__(self, other: Other) -> Result: ...

    @deferred("assignment.and_")
    def __iand__(self, other: Other) -> Result: ...

    @deferred("assignment.or_")
    def __ior__(self, other: Other) -> Result: ...

    @deferred("assignment.xor")
    def __ixor__(self, other: Other) -> Result: ...

    @deferred("assignment.left_shift")
    def __ilshift__(self, other: Other) -> Result: ...

    @deferred("assignment.right_shift")
    def __irshift__(self, other: Other) -> Result: ...
