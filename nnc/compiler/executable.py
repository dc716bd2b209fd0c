"""Executables: what the compiler hands to the runtime."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from nnc.backends.builder import Pack
from nnc.backends.program import Program
from nnc.commands.framework.base import Call
from nnc.compiler.arena import Block, Placement
from nnc.core.layout import Layout
from nnc.ir.nodes import Node
from nnc.ir.values import Value

T = TypeVar("T")
# The branches and loops around a node, the outermost first, each with the role of the body.
Path: TypeAlias = tuple[tuple[Node, str], ...]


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
    call: Call | None
    """None for a control step."""
    outputs: tuple[Layout | None, ...]
    path: Path = ()
    is_overhead: bool = False
    """True for what a branch or loop does beside its bodies, such as jumps and copies."""


def node_key(node: Node, path: Path) -> Hashable:
    """Tells the nodes of a function apart, even if two branches or loops share a body."""
    return node.outputs, tuple(each.outputs for each, _ in path)


@dataclass(frozen=True)
class Executable:
    """A function compiled for arguments of known layouts. It holds no addresses."""

    program: Program
    arena: Placement
    arguments: Sequence[Value]
    """The inputs, state and captured tensors, which each run supplies."""
    outputs: Sequence[Layout]
    aliases: Sequence[Layout]
    """The layouts of the results that are written over arguments."""
    constants: Sequence[Constant]
    _list_tasks: Callable[[], Sequence[Task]]

    @functools.cached_property
    def tasks(self) -> Sequence[Task]:
        """One for each part of the program."""
        return self._list_tasks()

    @property
    def arena_bytes(self) -> int:
        return self.arena.nbytes

    @property
    def blocks(self) -> Sequence[Block]:
        """The intermediate values and scratch memory that lie in the arena."""
        return self.arena.blocks()

    @property
    def needs(self) -> Sequence[Constant]:
        """The name under which version 0.1 offers `constants`."""
        return self.constants
