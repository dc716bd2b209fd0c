"""Sizes that are unknown until a plan sees its inputs.

A `Dim` is a polynomial over named dimensions, so shape rules compute with it as with an int.
Comparing one is never true: a rule written as `if size < 1: raise` lets it pass, and runs again
on real numbers when the plan is specialised. `at_most` tells what holds for all sizes.
"""

from __future__ import annotations

import ast
import keyword
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from nnc.core.errors import ShapeError, brief, suggestion

Size: TypeAlias = "int | Dim"


class _Factor(str):
    """The text of a name, or of an operation on two sizes that polynomials cannot express."""

    operation = ""
    operands: tuple[Size, ...] = ()
    bounds: _Bounds = (0, math.inf)


_Terms: TypeAlias = dict[tuple[_Factor, ...], int]
_Bounds: TypeAlias = tuple[float, float]


class Dim:
    """A named dimension, or an expression in some. It equals its own text."""

    __slots__ = ("_terms", "_text")

    def __init__(self, terms: _Terms) -> None:
        self._terms = terms
        ordered = sorted(terms.items(), key=lambda term: (not term[0], term[0]))
        self._text = " + ".join(_spell(*term) for term in ordered).replace("+ -", "- ")

    def __add__(self, other: Size) -> Size:
        return _collect([*self._terms.items(), *_terms_of(other).items()])

    def __mul__(self, other: Size) -> Size:
        return _collect(
            (tuple(sorted(left + right)), a * b)
            for left, a in self._terms.items()
            for right, b in _terms_of(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)

    def __lt__(self, other: Size) -> bool:
        return False

    __le__ = __gt__ = __ge__ = __lt__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim | str) and self._text == str(other)

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return repr(self._text)

    def __reduce__(self) -> tuple[Callable[[str], Size], tuple[str]]:
        return parse, (self._text,)


def differ(a: Size, b: Size) -> bool:
    """Whether two sizes are known to be unequal."""
    return isinstance(a, int) and isinstance(b, int) and a != b


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def at_most(a: Size, b: Size) -> bool:
    """Whether `a ≤ b` is known to hold, whatever sizes the names stand for."""
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return (
        _bounds(b - a)[0] >= 0
        or any(_bounds(b - part)[0] >= 0 for part in _operands(a, "min"))
        or any(_bounds(part - a)[0] >= 0 for part in _operands(b, "max"))
    )


def smaller(a: Size, b: Size) -> Size:
    return a if at_most(a, b) else b if at_most(b, a) else _call("min", a, b)


def larger(a: Size, b: Size) -> Size:
    return b if at_most(a, b) else a if at_most(b, a) else _call("max", a, b)


def below(a: Size, b: Size) -> Size:
    """1 if `a < b`, and else 0."""
    return smaller(larger(b - a, 0), 1)


def broadcast(a: Size, b: Size) -> Size:
    """The size that two compatible sizes broadcast to."""
    if a == 1 or b == 1 or a == b:
        return b if a == 1 else a
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    for whole, part in ((a, b), (b, a)):
        # Broadcasting against the same size again changes nothing, and must not grow the text.
        if part in _operands(whole, "broadcast"):
            return whole
        # A table cut to length, as in `positions[:n]`, fits only while it is long enough.
        limits = _operands(part, "min")
        if whole in limits and all(limit == whole or at_most(2, limit) for limit in limits):
            return whole
    return _call("broadcast", a, b)


def scaled(size: Size, scale: float) -> Size:
    """`floor(size·scale)` with the product rounded to a float, which makes 100 times 0.29 be 28."""
    top, bottom = float(scale).as_integer_ratio()
    is_exact = bottom <= 2**16  # for any size that fits in memory
    return size * top // bottom if is_exact else _float_floor(size * top, bottom)


def _float_floor(dividend: Size, divisor: Size) -> Size:
    if isinstance(dividend, int) and isinstance(divisor, int):
        return math.floor(dividend / divisor)
    return _factor(f"float_floor({dividend}, {divisor})", "float_floor", dividend, divisor)


def is_name(text: str) -> bool:
    """Whether `text` can name a dimension."""
    return text.isidentifier() and not keyword.iskeyword(text)


def parse(text: str, sizes: Mapping[str, Size] | None = None) -> Size:
    """The value of an expression such as "2*batch + 1". Without `sizes`, names stay names.

    Quotients and extremes stay as written, since checkpoints of version 1 digest their text.
    """

    def value(node: ast.expr) -> Size:
        match node:
            case ast.Constant(value=int(number)) if not isinstance(number, bool):
                return number
            case ast.Name(id=name) if sizes is None:
                return _factor(name)
            case ast.Name(id=name) if sizes is not None:
                return _look_up(name, sizes)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.Call(func=ast.Name(id=name), args=[a, b], keywords=[]) if name in _FUNCTIONS:
                operands = value(a), value(b)
                if name in ("min", "max") and mentioned(operands) and operands[0] != operands[1]:
                    return _call(name, *operands)
                return _FUNCTIONS[name](*operands)
        raise SyntaxError

    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except ShapeError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError, ArithmeticError):
        raise ShapeError(
            f"expected a size: a whole number, a name or arithmetic on them, found {brief(text)}"
        ) from None


def evaluate(size: Size, sizes: Mapping[str, Size]) -> Size:
    """`size` with its names replaced. A name that `sizes` lacks is an error."""
    if isinstance(size, int):
        return size
    total: Size = 0
    for factors, coefficient in size._terms.items():
        term: Size = coefficient
        for factor in factors:
            term = term * (_compute(factor, sizes) if factor.operation else _look_up(factor, sizes))
        total = total + term
    return total


def substitute(value: Any, sizes: Mapping[str, Size]) -> Any:
    """`evaluate` for every size in a parameter, which may hold tuples and slices."""
    if isinstance(value, tuple):
        return tuple([substitute(entry, sizes) for entry in value])
    if isinstance(value, slice):
        return slice(substitute(value.start, sizes), substitute(value.stop, sizes), value.step)
    return evaluate(value, sizes) if isinstance(value, Dim) else value


def mentioned(value: object) -> bool:
    """Whether `substitute` would find a named size in `value`."""
    if isinstance(value, slice):
        return mentioned((value.start, value.stop))
    return any(map(mentioned, value)) if isinstance(value, tuple) else isinstance(value, Dim)


def _look_up(name: str, sizes: Mapping[str, Size]) -> Size:
    try:
        return sizes[name]
    except KeyError:
        raise ShapeError(f"unknown dimension {name!r}{suggestion(name, sizes)}") from None


def _compute(factor: _Factor, sizes: Mapping[str, Size]) -> Size:
    a, b = factor.operands
    try:
        return _FUNCTIONS.get(factor.operation, operator.floordiv)(
            evaluate(a, sizes), evaluate(b, sizes)
        )
    except ArithmeticError as error:
        raise ShapeError(f"cannot compute the size {factor}: {error}") from None


_OPERATORS: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: lambda a, b: _divide(a, b, rearrange=False),
}
_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "min": smaller,
    "max": larger,
    "broadcast": broadcast,
    "float_floor": _float_floor,
}
# Multiplying sums doubles their terms, so a short expression could ask for billions.
_MOST_TERMS = 256
_LONGEST_FACTOR = 2**16


def _factor(text: str, operation: str = "", *operands: Size) -> Dim:
    if len(text) > _LONGEST_FACTOR:
        raise ShapeError(f"the size {brief(text)} is too long")
    factor = _Factor(text)
    if operation:
        factor.operation, factor.operands = operation, operands
        factor.bounds = _bounds_of_operation(operation, *map(_bounds, operands))
    return Dim({(factor,): 1})


def _call(function: str, a: Size, b: Size) -> Size:
    return _factor(f"{function}({', '.join(sorted([str(a), str(b)]))})", function, a, b)


def _operands(size: Size, function: str) -> list[Size]:
    """The innermost operands of `size`, if it is nothing but nested calls of `function`."""
    match list(_terms_of(size).items()):
        case [((factor,), 1)] if factor.operation == function:
            return [
                leaf for part in factor.operands for leaf in _operands(part, function) or [part]
            ]
    return []


def _bounds(size: Size, patience: int = 8) -> _Bounds:
    """The least and the most that a size can be."""
    terms = _terms_of(size)
    low, high = _interval(terms)
    for factors, coefficient in terms.items():
        if (quotient := _quotient_by_number(factors)) and len(terms) > 1 and patience:
            # With `c*(a//c) = a - rest` put in, terms may cancel, as they do in `n - 4*(n//4)`.
            dividend, divisor = quotient
            others = size - Dim({factors: coefficient})
            least, most = _bounds(others * divisor + dividend * coefficient, patience - 1)
            rests = (0, coefficient * (divisor - 1))
            least, most = least - max(rests), most - min(rests)
            low = max(low, least if least == -math.inf else -(-least // divisor))
            return low, min(high, most if most == math.inf else most // divisor)
    return low, high


def _interval(terms: _Terms) -> _Bounds:
    low: float = 0
    high: float = 0
    for factors, coefficient in terms.items():
        ends: list[float] = [coefficient]
        for factor in factors:
            ends = [a and b and a * b for a in (min(ends), max(ends)) for b in factor.bounds]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _quotient_by_number(factors: tuple[_Factor, ...]) -> tuple[Size, int] | None:
    """The `a` and `c` of a term that is just `a//c`, for a number `c` above 0."""
    match factors:
        case [_Factor(operation="//", operands=(dividend, int(divisor)))] if divisor > 0:
            return dividend, divisor
    return None


def _bounds_of_operation(operation: str, a: _Bounds, b: _Bounds) -> _Bounds:
    match operation:
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "broadcast":
            return min(a[0], b[0]), max(a[1], b[1])
    return 0 if a[0] >= 0 and b[0] >= 0 else -math.inf, math.inf


def _spell(factors: tuple[str, ...], coefficient: int) -> str:
    return "*".join(factors if coefficient == 1 and factors else (str(coefficient), *factors))


def _terms_of(size: Size) -> _Terms:
    return size._terms if isinstance(size, Dim) else {(): operator.index(size)}


def _collect(terms: Iterable[tuple[tuple[_Factor, ...], int]]) -> Size:
    totals: _Terms = {}
    for factors, coefficient in terms:
        totals[factors] = totals.get(factors, 0) + coefficient
    kept = {factors: coefficient for factors, coefficient in totals.items() if coefficient}
    if len(kept) > _MOST_TERMS:
        raise ShapeError(f"a size may have at most {_MOST_TERMS} terms")
    return Dim(kept) if any(kept) else kept.get((), 0)


def _divide(dividend: Size, divisor: Size, rearrange: bool = True) -> Size:
    """Floor division, simplified where one term of the divisor's explains the whole quotient."""
    if divisor == 0:
        raise ZeroDivisionError
    lead, scale = max(_terms_of(divisor).items(), key=lambda term: (len(term[0]), term[0]))
    quotient = _collect(
        (others, coefficient // scale)
        for factors, coefficient in _terms_of(dividend).items()
        if coefficient % scale == 0 and (others := _without(factors, lead)) is not None
    )
    rest = dividend - quotient * divisor
    if rest == 0:
        return quotient
    if isinstance(divisor, int) and (rearrange or isinstance(rest, int)):
        return quotient + (_divide_rest(rest, divisor) if divisor > 0 else -rest // -divisor)
    return _unsimplified(dividend, divisor)


def _without(
    factors: tuple[_Factor, ...], unwanted: Iterable[_Factor]
) -> tuple[_Factor, ...] | None:
    """None unless `factors` has them all."""
    others = list(factors)
    for factor in unwanted:
        if factor not in others:
            return None
        others.remove(factor)
    return tuple(others)


def _divide_rest(dividend: Size, divisor: int) -> Size:
    """One form for equal quotients keeps the sizes of strided and padded images short."""
    if isinstance(dividend, int):
        return dividend // divisor
    varying = {factors: scale for factors, scale in dividend._terms.items() if factors}
    constant = dividend._terms.get((), 0)
    if max(varying.values()) < 0:
        return -((divisor - 1 - dividend) // divisor)
    if (common := math.gcd(divisor, *varying.values())) > 1:
        return ((dividend - constant) // common + constant // common) // (divisor // common)
    for factors, scale in varying.items():
        if scale == 1 and (inner := _quotient_by_number(factors)):
            return (inner[0] + (dividend - Dim({factors: 1})) * inner[1]) // (inner[1] * divisor)
    whole = constant // divisor
    return whole + _unsimplified(dividend - whole * divisor, divisor)


def _unsimplified(dividend: Size, divisor: Size) -> Size:
    return _factor(f"({_bracketed(dividend)}//{_bracketed(divisor)})", "//", dividend, divisor)


def _bracketed(size: Size) -> str:
    return str(size) if isinstance(size, int) or is_name(str(size)) else f"({size})"
