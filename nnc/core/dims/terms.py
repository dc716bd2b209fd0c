"""The representation of a symbolic size as a sum of products of factors, and its text.

`plus` and `times` only collect like terms. The operators `+` and `//` of `Dim` simplify further, in
`arithmetic`.
"""

from __future__ import annotations

import functools
import itertools
import keyword
import math
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from nnc.core.dims.observation import Observer, asked_observer, observer
from nnc.core.errors import ShapeError, brief

Size: TypeAlias = "int | Dim"
Terms: TypeAlias = "dict[tuple[Factor, ...], int]"

# Multiplying sums doubles their terms, and squaring doubles a number's digits, so a short
# expression could otherwise ask for billions of either.
_MAX_TERMS = 256
_MAX_BITS = 1000
_MAX_KEY_LENGTH = 256
_INFIX = ("//", "or")
_SYMMETRIC = ("min", "max", "broadcast")


class Factor(str):
    """A variable of a polynomial: a name, or an operation that polynomials cannot express.

    The string is a key that is equal for equal factors. It is the factor's text, or a digest of
    that text if it is long. Without digests, an operand that occurs twice would double the key with
    each layer.
    """

    operation = ""
    operands: tuple[Any, ...] = ()
    names: frozenset[str]
    bounds: tuple[float, float] = (0, math.inf)
    is_float = False
    is_long = False
    """True if the key is a digest, or contains one."""
    is_simplified = True
    """False if the factor was parsed from text and kept as it was written."""


class Dim:
    """A named dimension, or an expression in named dimensions. It compares equal to its text."""

    __slots__ = ("_text", "key", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.key = _format_sum(terms, str)
        self._text = ""

    def __add__(self, other: Size | float) -> Size:
        if not _are_whole(self, other):
            return _in_floats("add", self, other)
        return _arithmetic().add(self, other)  # type: ignore[no-any-return]

    def __mul__(self, other: Size | float) -> Size:
        if not _are_whole(self, other):
            return _in_floats("mul", self, other)
        return times(self, other)  # type: ignore[arg-type]

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size | float) -> Size:
        return self + -other if _are_whole(self, other) else _in_floats("sub", self, other)

    def __rsub__(self, other: Size | float) -> Size:
        return -self + other if _are_whole(self, other) else _in_floats("sub", other, self)  # type: ignore[return-value]

    def __floordiv__(self, other: Size) -> Size:
        if not isinstance(other, _REALS):
            return NotImplemented
        return _arithmetic().divide(self, other)  # type: ignore[no-any-return]

    def __rfloordiv__(self, other: Size) -> Size:
        return _arithmetic().divide(other, self)  # type: ignore[no-any-return]

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other if isinstance(other, _REALS) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __truediv__(self, other: Size | float) -> Size:
        return _in_floats("div", self, other)

    def __rtruediv__(self, other: Size | float) -> Size:
        return _in_floats("div", other, self)

    def __pow__(self, other: Size | float) -> Size:
        if isinstance(other, int) and 0 <= other <= _MAX_TERMS and not is_float(self):
            return math.prod([self] * other)
        return _in_floats("pow", self, other)

    def __rpow__(self, other: Size | float) -> Size:
        return _in_floats("pow", other, self)

    def __float__(self) -> float:
        return float(self._value(asked_observer()))

    def __int__(self) -> int:
        return int(self._value(asked_observer()))

    def __index__(self) -> int:
        return operator.index(self._value(asked_observer()))

    def __bool__(self) -> bool:
        tracer = observer.get() and asked_observer()
        return not (tracer and tracer.decide(operator.eq, self, 0))

    def _value(self, tracer: Observer | None) -> Any:
        if tracer is None:
            raise NamedSizeError(
                f"the size {self} has no value until the graph runs: compute on it with operators, "
                "such as `size ** 0.5` for its square root"
            )
        return tracer.value_of(self)

    def __lt__(self, other: Size | float) -> bool:
        return _ordering().compare(self, "<", other)  # type: ignore[no-any-return]

    def __le__(self, other: Size | float) -> bool:
        return _ordering().compare(self, "<=", other)  # type: ignore[no-any-return]

    def __gt__(self, other: Size | float) -> bool:
        return _ordering().compare(self, ">", other)  # type: ignore[no-any-return]

    def __ge__(self, other: Size | float) -> bool:
        return _ordering().compare(self, ">=", other)  # type: ignore[no-any-return]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim) and self.key == other.key:
            return True
        if observer.get() and isinstance(other, _REALS) and (tracer := asked_observer()):
            return tracer.decide(operator.eq, self, other)
        return isinstance(other, str) and str(self) == other

    def __hash__(self) -> int:
        tracer = observer.get() and asked_observer()
        return hash(tracer.value_of(self) if tracer else self.key)

    def __str__(self) -> str:
        if tracer := observer.get() and asked_observer():
            return str(tracer.value_of(self))
        if not self._text:
            self._text = _format_with_let(self) if is_long(self) else self.key
        return self._text

    def __repr__(self) -> str:
        return repr(str(self))


_REALS = (int, Dim, numbers.Real)


class NamedSizeError(ShapeError, TypeError):
    """A use of a named size that needs its value."""


def _are_whole(size: Dim, other: object) -> bool:
    return isinstance(other, int | Dim | numbers.Integral) and not (
        is_float(size) or is_float(other)
    )


def _in_floats(function: str, *operands: Any) -> Size:
    """Computes a float, or leaves the operator to a tensor or symbol among the operands."""
    from nnc.core.dims import floats

    if not all(isinstance(operand, _REALS) for operand in operands):
        return NotImplemented  # type: ignore[no-any-return]
    reals = [x if isinstance(x, int | Dim) else float(x) for x in operands]
    return floats.call(function, *reals)  # type: ignore[no-any-return]


@functools.cache
def _ordering() -> Any:
    from nnc.core.dims import ordering

    return ordering


def _arithmetic() -> Any:
    """Imports the simplifier on first use, because that module is written in terms of `Dim`."""
    from nnc.core.dims import arithmetic

    return arithmetic


def is_name(text: str) -> bool:
    """Returns True if `text` is a valid name for a dimension."""
    return text.isidentifier() and not keyword.iskeyword(text)


def named(name: str) -> Dim:
    factor = Factor(name)
    factor.names = frozenset([name])
    return Dim({(factor,): 1})


def new_factor(operation: str, operands: tuple[Any, ...], **attributes: Any) -> Dim:
    """Returns the size that consists of one new factor, with the given `Factor` attributes."""
    text = _format_operation(operation, operands, str)
    factor = Factor(text if len(text) <= _MAX_KEY_LENGTH else _digest(text))
    factor.operation, factor.operands = operation, operands
    inner = _children(factor)
    factor.names = frozenset().union(*(each.names for each in inner))
    factor.is_long = len(text) > _MAX_KEY_LENGTH or any(each.is_long for each in inner)
    factor.is_simplified = all(each.is_simplified for each in inner)
    vars(factor).update(attributes)
    return Dim({(factor,): 1})


def _digest(text: str) -> str:
    import hashlib

    return "#" + hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def terms_of(size: Size) -> Terms:
    if not isinstance(size, Dim):
        return {(): operator.index(size)}
    if is_float(size):
        raise ShapeError(f"expected a whole number, found the float {brief(str(size))}")
    return size.terms


def factors_of(value: object) -> list[Factor]:
    """Returns the factors of a size's own terms, but not those nested in their operands."""
    return [factor for term in value.terms for factor in term] if isinstance(value, Dim) else []


def only_factor(value: object) -> Factor | None:
    """Returns the factor if `value` consists of exactly one, and otherwise None."""
    if isinstance(value, Dim) and len(value.terms) == 1:
        ((factors, coefficient),) = value.terms.items()
        return factors[0] if len(factors) == coefficient == 1 else None
    return None


def linear_terms(size: Size) -> list[tuple[Factor, int]]:
    """Returns the factor and the coefficient of each term that has exactly one factor."""
    return [(factors[0], scale) for factors, scale in terms_of(size).items() if len(factors) == 1]


def all_factors(size: Dim) -> list[Factor]:
    """Returns every factor once, in post-order, so that operands come before their operation.

    It uses an explicit stack, because the sizes of deep models nest too far for recursion.
    """
    done: dict[Factor, None] = {}
    pending = [(factor, False) for factor in sorted(factors_of(size))]
    while pending:
        factor, is_expanded = pending.pop()
        if is_expanded or not factor.operands:
            done[factor] = None
        elif factor not in done:
            pending.append((factor, True))
            pending += [(inner, False) for inner in sorted(_children(factor))]
    return list(done)


def _children(factor: Factor) -> list[Factor]:
    return [inner for operand in factor.operands for inner in factors_of(operand)]


def names_in(value: object) -> frozenset[str]:
    return frozenset().union(*(factor.names for factor in factors_of(value)))


def is_float(value: object) -> bool:
    """Returns True for a float, and for an expression whose value is a float."""
    factor = only_factor(value)
    return factor.is_float if factor else isinstance(value, float)


def is_long(value: object) -> bool:
    return any(factor.is_long for factor in factors_of(value))


def collect(terms: Iterable[tuple[tuple[Factor, ...], int]]) -> Size:
    """Adds up like terms. Returns an int if only the constant term remains."""
    totals: Terms = {}
    for factors, coefficient in terms:
        totals[factors] = totals.get(factors, 0) + coefficient
    kept = {factors: check_bits(total) for factors, total in totals.items() if total}
    if len(kept) > _MAX_TERMS or any(len(factors) > _MAX_TERMS for factors in kept):
        raise ShapeError(f"a size may have at most {_MAX_TERMS} terms, each of as many factors")
    return Dim(kept) if any(kept) else kept.get((), 0)


def check_bits(number: int) -> int:
    if number.bit_length() > _MAX_BITS:
        raise ShapeError(f"a size may not hold numbers of more than {_MAX_BITS} bits")
    return number


def plus(a: Size, b: Size, scale: int = 1) -> Size:
    """Returns `a + scale·b`, without simplifying."""
    added = [(factors, scale * coefficient) for factors, coefficient in terms_of(b).items()]
    return collect([*terms_of(a).items(), *added])


def times(a: Size, b: Size) -> Size:
    return collect(
        (tuple(sorted(left + right)), p * q)
        for left, p in terms_of(a).items()
        for right, q in terms_of(b).items()
    )


def _format_sum(terms: Mapping[tuple[Factor, ...], int], text_of: Callable[[Factor], str]) -> str:
    def format_term(factors: tuple[Factor, ...], coefficient: int) -> str:
        number = [] if coefficient == 1 and factors else [str(coefficient)]
        return "*".join([*number, *map(text_of, factors)])

    ordered = sorted(terms.items(), key=lambda term: (not term[0], term[0]))
    return " + ".join(format_term(*term) for term in ordered).replace("+ -", "- ")


def _format_operation(
    operation: str, operands: tuple[Any, ...], text_of: Callable[[Factor], str]
) -> str:
    # Python has no literal for infinity, but reads a float that is too large as one.
    texts = [
        _format_sum(x.terms, text_of) if isinstance(x, Dim) else repr(x).replace("inf", "1e999")
        for x in operands
    ]
    if operation not in _INFIX:
        return f"{operation}({', '.join(sorted(texts) if operation in _SYMMETRIC else texts)})"
    a, b = (
        text if isinstance(operand, int) or is_name(text) else f"({text})"
        for operand, text in zip(operands, texts, strict=True)
    )
    return f"({a}//{b})" if operation == "//" else f"({a} {operation} {b})"


def _format_with_let(size: Dim) -> str:
    """Formats each long or repeated factor only once, as in `let(_1 + min(_1, m), _1=(n//2))`."""
    factors = all_factors(size)
    uses = Counter(itertools.chain(factors_of(size), *map(_children, factors)))
    prefix = "_"
    while any(name.startswith(prefix) for name in names_in(size)):
        prefix += "_"
    texts: dict[Factor, str] = {}
    definitions: list[str] = []
    for factor in factors:
        if not factor.operation:
            texts[factor] = factor
            continue
        texts[factor] = _format_operation(factor.operation, factor.operands, texts.__getitem__)
        if uses[factor] > 1 or len(texts[factor]) > _MAX_KEY_LENGTH:
            name = f"{prefix}{len(definitions) + 1}"
            definitions.append(f"{name}={texts[factor]}")
            texts[factor] = name
    text = _format_sum(size.terms, texts.__getitem__)
    return f"let({', '.join([text, *definitions])})" if definitions else text
