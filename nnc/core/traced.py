"""Traced numbers, which stand in for sizes while a lowering is traced (`compiler/tracing.py`).

Like PyTorch's `SymInt`, a traced number has a value, and records what is done with it. Arithmetic
gives another traced number. A comparison gives a plain bool, and records a guard that it must come
out the same. Whatever needs a plain number, such as `range` or `len`, gets the value, and records a
guard that it must stay the same. So ordinary code can be traced, and the trace is right for all
sizes that pass its guards. The functions here are for code whose guards would too often fail.

A traced number has no hash and no text, so that no cache can keep it. Asking for either ends the
attempt to trace.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, ParamSpec, TypeVar, cast

from nnc.native import lib

P = ParamSpec("P")
T = TypeVar("T")
Number = TypeVar("Number", int, float)
# A replay computes with doubles, which hold integers exactly below this.
_EXACT = 2**53


class UntraceableError(Exception):
    """A traced number was used in a way that a trace cannot record."""


class Trace:
    """Instructions over numbered registers, as native/runtime/traces.h describes them."""

    def __init__(self, inputs: Sequence[float]) -> None:
        self.registers, self.input_count = list(inputs), len(inputs)
        self.instructions: list[tuple[int, int, int, int, bool]] = []
        self._constants: dict[object, int] = {}
        self._results: dict[tuple[int, int, int], int] = {}

    def register_of(self, number: Any) -> int:
        if type(number) is Traced:
            return number.register
        key = number if type(number) is int else repr(number)  # 0, 0.0 and -0.0 all differ
        if (register := self._constants.get(key)) is None:
            register = self._constants[key] = len(self.registers)
            self.registers.append(number)
        return register

    def compute(self, opcode: int, a: Any, b: Any, value: float) -> Traced:
        key = opcode, self.register_of(a), self.register_of(b)
        if (target := self._results.get(key)) is None:
            target = self._results[key] = len(self.registers)
            self.registers.append(value)
            self.instructions.append((*key, target, type(value) is int))
        return Traced(self, target, value)

    def guard(self, opcode: int, a: Any, b: Any) -> None:
        if (key := (opcode, self.register_of(a), self.register_of(b))) not in self._results:
            self._results[key] = 0
            self.instructions.append((*key, 0, False))


def _arithmetic(
    opcode: int, function: Callable[[Any, Any], Any], reflected: bool = False, neutral: Any = None
) -> Callable[[Traced, Any], Any]:
    """Returns an operator of `Traced`. With a `neutral` operand, it records nothing."""
    needs_integers = opcode in (lib.NNC_FLOOR_QUOTIENT, lib.NNC_REMAINDER)

    def apply(self: Traced, other: Any) -> Any:
        if type(other) is Traced:
            plain = other.value
        elif isinstance(other, int):
            if type(self.value) is int:
                if other == neutral:
                    return self
                if not other and opcode == lib.NNC_TIMES:
                    return 0
            if abs(plain := other) >= _EXACT:
                raise UntraceableError
        elif isinstance(other, float):
            plain = other
        else:
            return NotImplemented
        value = function(plain, self.value) if reflected else function(self.value, plain)
        if needs_integers and type(value) is not int:
            raise UntraceableError
        a, b = (other, self) if reflected else (self, other)
        return self.trace.compute(opcode, a, b, value)

    return apply


def _order(reflected: bool, negated: bool) -> Callable[[Traced, Any], Any]:
    """Returns one of the four comparisons that can be written with `<` and `not`."""

    def compare(self: Traced, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        is_below = bool(value_of(a) < value_of(b))
        self.trace.guard(lib.NNC_BELOW if is_below else lib.NNC_NOT_BELOW, a, b)
        return is_below != negated

    return compare


class Traced:
    __slots__ = ("register", "trace", "value")

    def __init__(self, trace: Trace, register: int, value: Any) -> None:
        self.trace, self.register, self.value = trace, register, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` take this for a number, as shape rules must."""
        return type(self.value)

    __add__ = __radd__ = _arithmetic(lib.NNC_PLUS, operator.add, neutral=0)
    __mul__ = __rmul__ = _arithmetic(lib.NNC_TIMES, operator.mul, neutral=1)
    __sub__ = _arithmetic(lib.NNC_MINUS, operator.sub, neutral=0)
    __rsub__ = _arithmetic(lib.NNC_MINUS, operator.sub, reflected=True)
    __truediv__ = _arithmetic(lib.NNC_QUOTIENT, operator.truediv)
    __rtruediv__ = _arithmetic(lib.NNC_QUOTIENT, operator.truediv, reflected=True)
    __floordiv__ = _arithmetic(lib.NNC_FLOOR_QUOTIENT, operator.floordiv, neutral=1)
    __rfloordiv__ = _arithmetic(lib.NNC_FLOOR_QUOTIENT, operator.floordiv, reflected=True)
    __mod__ = _arithmetic(lib.NNC_REMAINDER, operator.mod)
    __rmod__ = _arithmetic(lib.NNC_REMAINDER, operator.mod, reflected=True)
    __lt__, __ge__ = _order(False, False), _order(False, True)
    __gt__, __le__ = _order(True, False), _order(True, True)

    def __eq__(self, other: object) -> bool:
        if type(other) is Traced and other.register == self.register:
            return True
        if not isinstance(other, int | float):
            return NotImplemented
        is_equal = bool(self.value == value_of(other))
        self.trace.guard(lib.NNC_EQUAL if is_equal else lib.NNC_UNEQUAL, self, other)
        return is_equal

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self > 0 else 0 - self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __floor__(self) -> Traced:
        return self.trace.compute(lib.NNC_FLOOR, self, self, math.floor(self.value))

    def __ceil__(self) -> Any:
        return -math.floor(-self)

    def __index__(self) -> int:
        return operator.index(self._pinned())

    def __int__(self) -> int:
        return int(self._pinned())

    def __float__(self) -> float:
        return float(self._pinned())

    def __pow__(self, exponent: Any) -> Any:
        return self._pinned() ** exponent

    def bit_length(self) -> int:
        length: int = self.value.bit_length()
        self.trace.guard(lib.NNC_NOT_BELOW, abs(self), (1 << length) >> 1)
        self.trace.guard(lib.NNC_BELOW, abs(self), 1 << length)
        return length

    def _pinned(self) -> Any:
        self.trace.guard(lib.NNC_EQUAL, self, self.value)
        return self.value

    def __hash__(self) -> NoReturn:
        raise UntraceableError

    def __repr__(self) -> NoReturn:
        raise UntraceableError


def value_of(number: Any) -> Any:
    """The value of a plain or a traced number. This records no guard."""
    return number.value if type(number) is Traced else number


def smaller(a: Number, b: Number) -> Number:
    """`min(a, b)`, without a guard on which of them that is."""
    if type(a) is Traced or type(b) is Traced:
        return cast(Number, _extreme(lib.NNC_SMALLER, min, a, b))
    return b if b < a else a


def larger(a: Number, b: Number) -> Number:
    """`max(a, b)`, without a guard on which of them that is."""
    if type(a) is Traced or type(b) is Traced:
        return cast(Number, _extreme(lib.NNC_LARGER, max, a, b))
    return b if b > a else a


def _extreme(opcode: int, choose: Callable[[Any, Any], Any], a: Any, b: Any) -> Traced:
    value = choose(value_of(a), value_of(b))
    is_integer = isinstance(a, int) and isinstance(b, int)
    trace: Trace = (a if type(a) is Traced else b).trace
    return trace.compute(opcode, a, b, value if is_integer else float(value))


class _Range:
    """A range whose ends are traced."""

    def __init__(self, start: int, stop: int, step: int) -> None:
        self.start, self.stop, self.step = start, stop, step
        self.length = larger(stop - start if step == 1 else -((start - stop) // step), 0)

    def __bool__(self) -> bool:
        return self.length > 0

    def __len__(self) -> int:
        return operator.index(self.length)

    def __iter__(self) -> Iterator[int]:
        return (self.start + index * self.step for index in range(self.length))

    def __getitem__(self, key: Any) -> Any:
        return range(self.start, self.stop, self.step)[key]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, range | _Range):
            return NotImplemented
        ends = [(r.start, r.step)[: 2 if length_of(r) > 1 else length_of(r)] for r in (self, other)]
        return self.length == length_of(other) and ends[0] == ends[1]

    __hash__ = Traced.__hash__


def range_of(start: int, stop: int, step: int = 1) -> range:
    """`range(start, stop, step)`, without guards that its ends stay the same."""
    if type(start) is Traced or type(stop) is Traced or type(step) is Traced:  # type: ignore[comparison-overlap]
        return cast(range, _Range(start, stop, step))
    return range(start, stop, step)


def sliced(size: int, part: slice) -> range:
    """`range(size)[part]`, without guards that the size and the ends stay the same."""
    if Traced not in (type(size), type(part.start), type(part.stop)):
        return range(size)[part]
    step = 1 if part.step is None else part.step
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def end(index: int | None, default: int) -> int:
        if index is None:
            return default
        return larger(index + size, low) if index < 0 else smaller(index, high)

    first, last = (low, high) if step > 0 else (high, low)
    return range_of(end(part.start, first), end(part.stop, last), step)


def length_of(numbers: range | _Range) -> int:
    """`len(numbers)`, without a guard that it stays the same."""
    return numbers.length if isinstance(numbers, _Range) else len(numbers)


def cached_unless_traced(maxsize: int) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`functools.lru_cache`, for a function whose arguments may hold traced numbers."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        cached: Callable[..., T] = functools.lru_cache(maxsize)(function)

        @functools.wraps(function)
        def call(*positional: P.args, **named: P.kwargs) -> T:
            try:
                return cached(*positional, **named)
            except UntraceableError:
                return function(*positional, **named)

        return call

    return decorate
