"""The process's source of keys for the random commands that have no seed of their own."""

from __future__ import annotations

import os

from nnc.commands.framework.parameters import between, checked, integer, optional
from nnc.native import ffi

# The `entropy` kernel of every device reads this, and counts the keys that it draws.
GENERATOR = ffi.new("nnc_generator *")


def seed(seed: int | None = None) -> None:
    """Make the random numbers that follow repeatable, or with None unpredictable again.

    This governs `nnc.random`, the initial weights of layers, and every command that has no seed of
    its own, such as dropout, on every device.
    """
    value = checked("seed", seed, optional(between(0, 2**64 - 1, integer)))
    GENERATOR[0] = (value is not None, value or 0, 0)


def next_key() -> list[int]:
    """Draws two 64-bit numbers, as `next_key` in native/shared/generator.h does."""
    if not GENERATOR.is_seeded:
        return [int.from_bytes(os.urandom(8)) for _ in range(2)]
    GENERATOR.count += 1
    return [GENERATOR.seed, GENERATOR.count - 1]
