"""The named, positional operands of a command."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from nnc.core.errors import OperandError

T = TypeVar("T")


class Slot(NamedTuple):
    name: str
    optional: bool = False
    variadic: bool = False

    def __str__(self) -> str:
        return self.name + ("..." if self.variadic else "?" if self.optional else "")


@functools.cache
def parse(declaration: str) -> tuple[Slot, ...]:
    """Parses slots from text such as "x, w, bias?" or "x...". Only the last may be variadic."""
    words = declaration.replace(",", " ").split()
    return tuple(Slot(word.rstrip("?."), word.endswith("?"), word.endswith(".")) for word in words)


def is_variadic(slots: Sequence[Slot]) -> bool:
    return bool(slots) and slots[-1].variadic


def expand(slots: tuple[Slot, ...], count: int) -> tuple[Slot, ...]:
    """Returns one slot per position. A variadic one repeats to fill `count`, at least once."""
    return slots + slots[-1:] * (count - len(slots)) if is_variadic(slots) else slots


def padded(operands: Sequence[T | None], slots: Sequence[Slot], what: str) -> list[T | None]:
    """Pads `operands` with None to one entry per slot, since callers may omit empty last ones."""
    if any(operand is not None for operand in operands[len(slots) :]):
        names = ", ".join(map(str, slots)) or "none"
        raise OperandError(f"expected at most {len(slots)} {what} ({names}), found {len(operands)}")
    return [*operands[: len(slots)], *[None] * (len(slots) - len(operands))]


def by_name(slots: Iterable[Slot], operands: Iterable[Any]) -> dict[str, Any]:
    """Returns the operands as keyword arguments. A variadic slot gets a list."""
    named: dict[str, Any] = {}
    for slot, operand in zip(slots, operands, strict=True):
        if slot.variadic:
            named.setdefault(slot.name, []).append(operand)
        else:
            named[slot.name] = operand
    return named
