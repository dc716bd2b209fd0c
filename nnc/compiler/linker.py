"""Links subprograms into the one array of steps that a run walks.

A network uses a few dozen distinct subprograms, each many times and on different buffers. Linking
repeats their code, and points each operand at its place in the executable's buffers. That happens
for every new shape, so it is written as a few operations on whole arrays.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from nnc.backends.program import Code
from nnc.core.dtypes import Array

# The 64-bit words in an `nnc_step` and in an `nnc_operand`.
_STEP_WORDS, _OPERAND_WORDS = 3, 2


def link(
    codes: Sequence[Code], uses: Array, first_bindings: Array, buffers: Array, offsets: Array
) -> tuple[Code, Array, Array]:
    """Returns the program's code, and how many steps and operands each of its parts has.

    Part `i` runs `codes[uses[i]]`. That code's buffer `b` lies in the program's buffer
    `buffers[first_bindings[i] + b]`, at the offset that `offsets` has at the same index.
    """
    steps, step_counts = _repeat([code.steps for code in codes], _STEP_WORDS, uses)
    operands, operand_counts = _repeat([code.operands for code in codes], _OPERAND_WORDS, uses)
    own_buffers = operands[:, 0]
    bindings = first_bindings.repeat(operand_counts) + own_buffers
    operands[:, 1] += offsets[bindings]
    operands[:, 0] = np.where(own_buffers < 0, -1, buffers[bindings])
    return Code(steps.tobytes(), operands.tobytes()), step_counts, operand_counts


def _repeat(tables: Sequence[bytes], words: int, uses: Array) -> tuple[Array, Array]:
    """Concatenates `tables[use]` for each use. Also returns how many rows each use has."""
    rows = np.frombuffer(b"".join(tables), np.int64).reshape(-1, words)
    lengths = [len(table) // (8 * words) for table in tables]
    counts = np.array(lengths, np.intp)[uses]
    source_ends = np.array(list(itertools.accumulate(lengths)), np.intp)[uses]
    shifts = (source_ends - counts.cumsum()).repeat(counts)
    return rows.take(shifts + np.arange(len(shifts)), axis=0), counts
