"""The check of indices, labels and lengths."""

from __future__ import annotations

from nnc.core.dtypes import Array
from nnc.core.errors import BoundsError


def within(name: str, values: Array, low: int, high: int) -> Array:
    """Returns `values`, or raises an error unless they all lie in [low, high)."""
    if (strays := values[~((values >= low) & (values < high))]).size:
        raise BoundsError(f"{name} must lie in [{low}, {high}), found {strays[0]}")
    return values
