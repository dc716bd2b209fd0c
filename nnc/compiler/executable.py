"""Executables: what the compiler hands to the runtime."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from nnc.backends.builder import Pack
from nnc.backends.program import Program
from nnc.commands.framework.base import Call
from nnc.compiler.arena import Block
from nnc.core.layout import Layout
from nnc.ir.nodes import Node
from nnc.ir.values import Value

T = TypeVar("T")


def buffer_table(
    arena: T, arguments: Iterable[T], outputs: Iterable[T], constants: Iterable[T]
) -> list[T]:
    """Arranges the buffers of an executable in the order in which its steps number them."""
    return [arena, *arguments, *outputs, *constants]


class Constant(NamedTuple):
    """A buffer whose contents follow from the weights, so that all runs share it."""

    symbol: Value
    offset: int = 0
    pack: Pack | None = None
    """How to pack the view that starts `offset` bytes in. None for a plain row-major copy."""

    @property
    def key(self) -> tuple[Value, int, Hashable]:
        return self.symbol, self.offset, self.pack and self.pack.key


class Task(NamedTuple):
    """Says what one part of a program computes."""

    node: Node
    """For a copy, the view or the output that makes it necessary."""
    call: Call
    outputs: tuple[Layout | None, ...]


@dataclass(frozen=True, slots=True)
class Executable:
    """A function compiled for arguments of known layouts. It holds no addresses."""

    program: Program
    tasks: Sequence[Task]
    """One for each part of the program."""
    arena_bytes: int
    blocks: Sequence[Block]
    """The intermediate values and scratch memory that lie in the arena."""
    arguments: Sequence[Value]
    """The inputs and captured tensors, which each run supplies."""
    outputs: Sequence[Layout]
    constants: Sequence[Constant]

    @property
    def needs(self) -> Sequence[Constant]:
        """The name under which version 0.1 offers `constants`."""
        return self.constants
