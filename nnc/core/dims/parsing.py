"""Parses the text of a size."""

from __future__ import annotations

import ast
import copyreg
from collections.abc import Callable, Mapping
from typing import Any

from nnc.core.dims import arithmetic, floats, terms
from nnc.core.dims.bounds import bounded_factor
from nnc.core.dims.evaluation import OPERATIONS, look_up
from nnc.core.dims.terms import Dim, Size
from nnc.core.errors import ShapeError, brief

_OPERATORS: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: terms.plus,
    ast.Sub: lambda a, b: terms.plus(a, b, -1),
    ast.Mult: terms.times,
    ast.FloorDiv: lambda a, b: arithmetic.divide(a, b, as_written=True),
}


def parse(text: str, sizes: Mapping[str, Size] | None = None) -> Size:
    """Returns the value of an expression such as "2*batch + 1". Without `sizes`, names stay names.

    Quotients, minima and maxima are not simplified, because version 1 checkpoints hold a digest of
    their text.
    """
    try:
        size: Size = _Parser(sizes).top_level(ast.parse(text.strip(), mode="eval").body)
    except ShapeError:
        raise
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, ArithmeticError):
        raise ShapeError(
            f"expected a size: a whole number, a name or arithmetic on them, found {brief(text)}"
        ) from None
    return size


def _reduce(size: Dim) -> tuple[Any, tuple[str]]:
    """Pickles a size as its text, since a deep one nests too far for pickle's recursion."""
    return parse, (str(size),)


copyreg.pickle(Dim, _reduce)


class _Parser:
    def __init__(self, sizes: Mapping[str, Size] | None) -> None:
        self._sizes = sizes
        self._defined: dict[str, Any] = {}

    def top_level(self, node: ast.expr) -> Any:
        match node:
            case ast.Call(func=ast.Name(id="let"), args=[body], keywords=definitions):
                for definition in definitions:
                    if definition.arg is None:
                        raise SyntaxError
                    self._defined[definition.arg] = self._value(definition.value)
                return self._value(body)
        return self._value(node)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int(number)) if not isinstance(number, bool):
                return number
            case ast.Name(id=name) if name in self._defined:
                return self._defined[name]
            case ast.Name(id=name):
                return terms.named(name) if self._sizes is None else look_up(name, self._sizes)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self._value(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self._value(left), self._value(right))
            case ast.BoolOp(op=ast.Or(), values=[a, b]):
                return self._operation("or", a, b)
            case ast.Call(func=ast.Name(id=name), args=[a, b], keywords=[]) if name in OPERATIONS:
                return self._operation(name, a, b)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if (
                name in floats.FUNCTIONS and len(args) == floats.FUNCTIONS[name].operands
            ):
                return floats.call(name, *map(self._real, args))
        raise SyntaxError

    def _operation(self, name: str, first: ast.expr, second: ast.expr) -> Size:
        a, b = self._value(first), self._value(second)
        if terms.is_float(a) or terms.is_float(b):
            raise SyntaxError
        named = isinstance(a, Dim) + isinstance(b, Dim)
        if a != b and named >= (2 if name == "broadcast" else 1):
            return bounded_factor(name, a, b, is_simplified=False)
        return OPERATIONS[name](a, b)

    def _real(self, node: ast.expr) -> Any:
        """Parses an operand of a float function, the only place for a float literal."""
        match node:
            case ast.Constant(value=float(number)):
                return number
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=float(number))):
                return -number
        return self._value(node)
