"""Determinants."""

from __future__ import annotations

import numpy as np

from nnc import cmd
from nnc.backends.reference.elementwise import unary
from nnc.core.dtypes import Array


def _cofactors(x: Array) -> Array:
    result = np.empty_like(x)
    for row, column in np.ndindex(x.shape[-2:]):
        minor = np.delete(np.delete(x, row, -2), column, -1)
        result[..., row, column] = (-1) ** (row + column) * np.linalg.det(minor)
    return result


unary(cmd.det, np.linalg.det, lambda dy, x: dy[..., None, None] * _cofactors(x))
