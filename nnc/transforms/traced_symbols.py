"""The symbols of a function that `nnc.compile` traces.

That function was written for tensors. So wherever a symbol would silently act otherwise than a
tensor, these either follow the tensor or raise.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from nnc.core import dims
from nnc.core.dims.observation import is_called_by_nnc
from nnc.core.errors import GraphError
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Value
from nnc.ir.views import IDENTITY


def _in_place(compute: Callable[[Any, Any], Any]) -> Any:
    """`+=` can only rebind one name, so the other names for the same memory become invalid."""

    def update(self: TracedSymbol, other: Any) -> Any:
        if (self.base or self).kind is not Kind.COMPUTED:
            self._refuse_write()
        result = compute(self, other)
        (self.base or self).is_overwritten = True
        return result

    return update


class TracedSymbol(Symbol):
    __slots__ = ("base", "is_overwritten")

    def __init__(self, graph: Any, value: Value) -> None:
        super().__init__(graph, value)
        self.base: TracedSymbol | None = None
        """The symbol that this one is a view of."""
        self.is_overwritten = False

    def require_current(self) -> None:
        if (self.base or self).is_overwritten:
            raise GraphError(
                "an operator such as `+=` has changed this value under another name or through a "
                "view, which a compiled function cannot follow: write `x = x + y` instead"
            )

    def copy(self) -> Symbol:
        result: TracedSymbol = self.graph.add(IDENTITY, [self])
        result.base = None
        return result

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return int(dims.traced_value(self.shape[0]))

    def __iter__(self) -> Iterator[Symbol]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> Any:
        # nnc itself only tells a symbol from an empty slot in this way.
        return is_called_by_nnc(1) or self._refuse_read()

    def _refuse_read(self, *arguments: object, **options: object) -> NoReturn:
        raise GraphError(
            "a compiled function is traced before its tensors have values, so Python cannot branch "
            "on one or read it: use nnc.cond, nnc.while_loop or nnc.where, or return the tensor"
        )

    def _refuse_write(self, *operands: object) -> NoReturn:
        raise GraphError(
            "a compiled function cannot write to its arguments, or to a part of what it has "
            "computed: write `x = x + y` for `x += y`, and use nnc.where or nnc.concat for a part"
        )

    item = tolist = numpy = __float__ = __int__ = __array__ = _refuse_read
    __setitem__ = _refuse_write
    __iadd__, __isub__, __imul__ = map(_in_place, (operator.add, operator.sub, operator.mul))
    __itruediv__, __ifloordiv__ = map(_in_place, (operator.truediv, operator.floordiv))
    __imod__, __ipow__, __imatmul__ = map(_in_place, (operator.mod, operator.pow, operator.matmul))
    __iand__, __ior__, __ixor__ = map(_in_place, (operator.and_, operator.or_, operator.xor))
    __ilshift__, __irshift__ = map(_in_place, (operator.lshift, operator.rshift))
