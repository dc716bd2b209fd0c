"""What a command's samples are made of."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nnc.testing.arrays import noise

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
NUMBERS = (*FLOATS, *INTEGERS)
EVERY_DTYPE = (*NUMBERS, "bool")


def few_values(rng, shape, dtype):
    """Many ties and zeros."""
    return rng.integers(-1, 2, shape)


def positive(rng, shape, dtype):
    return rng.uniform(0.25, 2, shape)


def scaled(factor, shift=0):
    return lambda rng, shape, dtype: factor * rng.standard_normal(shape) + shift


class Operand(NamedTuple):
    shape: tuple[int, ...]
    draw: Callable = noise
    dtype: str | None = None
    """Set for an operand, such as indices, that does not follow the dtype under test."""
    steady: bool = False
    """Set for an operand whose values are no longer valid if they repeat along an axis."""


class Case:
    """A forward command and its inputs, each an `Operand`, a shape or None.

    `outputs` lists shapes, where the required outputs are not the ones to test. A case that is not
    `smooth` has no derivative to compare with, and one that is `floats_only` takes no integers.
    """

    def __init__(self, command, *inputs, outputs=None, smooth=True, floats_only=False):
        self.command = command
        self.inputs = [Operand(entry) if type(entry) is tuple else entry for entry in inputs]
        self.outputs = outputs
        self.smooth = smooth
        self.floats_only = floats_only

    def __repr__(self):
        shapes = [operand and operand.shape for operand in self.inputs]
        # This text seeds the inputs, so it must not show the address of an `Operand`'s function.
        outputs = [y.shape if isinstance(y, Operand) else y for y in self.outputs or ()]
        return f"{self.command} on {shapes}" + (f" to {outputs}" if outputs else "")


@dataclasses.dataclass(frozen=True)
class Samples:
    small: Sequence[Case]
    """Every parameter, optional slot and degenerate shape. All properties are tested on these."""
    edges: Sequence[Case]
    """Sizes around the vectors, tiles and tasks of the kernels."""
    magnitudes: Callable
    """Given a trial, the size of the terms that each output element is summed from.

    Tolerances are a few roundings of that, so they grow with the length of the sums.
    """
    large: Sequence[Case] = ()
    refused: Sequence[tuple[Case, str]] = ()
    """Bad calls, each with a pattern for its message."""
    dtypes: Sequence[str] = FLOATS
    converts: bool = False
    """Set if outputs have a dtype of their own."""


SAMPLES = {}


def samples(declaration, **fields):
    SAMPLES[declaration.name] = Samples(**fields)


def around(*edges):
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


def exact(trial):
    """For commands that only move or pick values."""
    return [0] * len(trial.outputs)


def relative(trial):
    """For results in which nothing cancels."""
    return [None if y is None else np.abs(y) for y in trial.expected]


def sum_of_terms(trial):
    """For sums of products: the command itself on absolute values."""
    return trial.absolute().expected
