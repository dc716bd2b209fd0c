"""What the CPU's planning modules need of a builder. `builder.py` joins them into one."""

from __future__ import annotations

from typing import Self

from nnc.backends.cpu.library import Library
from nnc.backends.lowering.primitives import Primitives


class CpuPrimitives(Primitives):
    def __init__(
        self, library: Library, operand_count: int, constants: frozenset[int] = frozenset()
    ) -> None:
        super().__init__(operand_count, constants)
        self._library = library

    @property
    def library(self) -> Library:
        return self._library

    def fresh(self, operand_count: int) -> Self:
        return type(self)(self.library, operand_count)
