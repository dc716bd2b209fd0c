"""Affine analysis: finds the int64 tensors whose elements are linear in their own indices.

Exporters build masks and indices from ranges, as in `arange(n)[:, None] + past`. Knowing such a
tensor's formula lets a pass replace the nodes that read it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nnc import cmd
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.shapes import Shape
from nnc.ir.nodes import Node
from nnc.ir.values import Kind, Value
from nnc.ir.views import Expand, Reshape


class Affine(NamedTuple):
    """The tensor whose element at `index` is `start + Σ steps[axis]·index[axis]`."""

    start: Size
    steps: Mapping[int, Size]
    """Axes count from the end, as they do in broadcasting. Steps of 0 are left out."""

    def plus(self, other: Affine, factor: Size = 1) -> Affine:
        """Returns `self + factor·other`."""
        axes = {*self.steps, *other.steps}
        steps = {a: self.steps.get(a, 0) + factor * other.steps.get(a, 0) for a in axes}
        return Affine(self.start + factor * other.start, {a: n for a, n in steps.items() if n != 0})


ZERO = Affine(0, {})


class AffineAnalysis:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self._found: dict[Value, Affine] = {}
        for node in nodes:
            y = node.outputs[0]
            if y and y.dtype is DType.INT64 and (affine := self._result(node, y.shape)):
                self._found[y] = affine

    def of(self, value: Value) -> Affine | None:
        if value.dtype is DType.INT64 and (number := constant_number(value)) is not None:
            return Affine(int(number), {})
        return self._found.get(value)

    def operands(self, node: Node) -> list[Affine]:
        """Returns the formulas of all inputs of a node that broadcasts them, or [] if unknown."""
        found = [self.of(x) for x in node.operands if is_plainly_broadcast(x, node.results[0])]
        known = [each for each in found if each]
        return known if len(known) == len(node.operands) else []

    def _result(self, node: Node, shape: Shape) -> Affine | None:
        operation = node.operation
        match operation:
            case cmd.arange(start=start, step=step) if _is_whole(start) and _is_whole(step):
                return Affine(start, {} if shape == (1,) or step == 0 else {-1: step})
            case cmd.set(value=value) if _is_whole(value):
                return Affine(value, {})
            case Reshape() if x := self.of(node.operands[0]):
                moved = matching_axes(node.operands[0].shape, shape)
                if moved is None:
                    return None
                return Affine(x.start, {moved[axis]: step for axis, step in x.steps.items()})
            case Expand():
                return next(iter(self.operands(node)), None)
        if operation not in (cmd.add(), cmd.sub(), cmd.mul()) or not (pair := self.operands(node)):
            return None
        a, b = pair
        if operation is not cmd.mul():
            return a.plus(b, 1 if operation is cmd.add() else -1)
        a, b = (b, a) if b.steps else (a, b)
        return None if b.steps else ZERO.plus(a, b.start)


def long_axes(shape: Shape) -> list[int]:
    """The axes, counted from the end, whose size is not known to be 1."""
    return [axis for axis in range(-len(shape), 0) if shape[axis] != 1]


def matching_axes(old: Shape, new: Shape) -> dict[int, int] | None:
    """Pairs the `long_axes` of two shapes, if the shapes differ only in axes of size 1."""
    before, after = long_axes(old), long_axes(new)
    is_same = [old[axis] for axis in before] == [new[axis] for axis in after]
    return dict(zip(before, after, strict=True)) if is_same else None


def is_plainly_broadcast(x: Value, y: Value) -> bool:
    """False if only a run can tell whether `x` broadcasts to the shape of `y`, and how."""
    sizes: Sequence[tuple[Size, Size]] = list(zip(x.shape[::-1], y.shape[::-1], strict=False))
    return x.ndim <= y.ndim and all(size in (1, full) for size, full in sizes)


def constant_number(value: Value) -> float | None:
    """Returns the element of a constant that has only one."""
    if value.kind is not Kind.CONSTANT or not value.variable or long_axes(value.shape):
        return None
    # NumPy can only read bfloat16 through an optional package.
    return None if value.dtype is DType.BFLOAT16 else value.variable.tensor.item()


def _is_whole(number: object) -> bool:
    return isinstance(number, int) or (isinstance(number, dims.Dim) and not dims.is_float(number))
