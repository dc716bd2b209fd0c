"""Layer norm and RMS norm, and the scales and biases that follow a norm or a product."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nnc import cmd
from nnc.commands.normalization import NormOverAxes
from nnc.core import shapes
from nnc.core.dtypes import DType
from nnc.formats.onnx.patterns.matching import Matcher
from nnc.ir.symbols import Symbol


def normalised(matcher: Matcher, y: Symbol) -> Symbol | None:
    """`d / √(mean(d²) + epsilon)` is an RMS norm, and a layer norm if `d` is `x - mean(x)`."""
    for d, radicand in _divisions_by_roots(matcher, y):
        for variance, offset in matcher.either_way(radicand, cmd.add()):
            epsilon, axes = matcher.scalar(offset), _averaged_axes(matcher, variance)
            if epsilon is None or not 0 <= epsilon < math.inf or not axes or d.spec != y.spec:
                continue
            (squares,) = matcher.inputs(variance, cmd.reduce_mean)
            if matcher.same(_squared(matcher, squares), d) and squares.spec == d.spec:
                x, axis = _centred(matcher, d, axes), axes[0] if len(axes) == 1 else axes
                norm = cmd.layer_norm if x else cmd.rmsnorm
                # Eight digits turn a float32 back into the number that its author wrote.
                epsilon = epsilon if y.dtype is DType.FLOAT64 else float(f"{epsilon:.8g}")
                return matcher.builder.apply(norm(axis, epsilon), x or d)
    return None


def absorbed_operand(matcher: Matcher, y: Symbol) -> Symbol | None:
    """A scale or bias moves into the empty slot that the command before has for it."""
    for command, slot in ((cmd.mul(), "scale"), (cmd.add(), "bias")):
        for first, operand in matcher.either_way(y, command):
            node = matcher.producer(first)
            if not (node and operand.variable and matcher.has_one_reader(first)):
                continue
            if not isinstance(node.operation, NormOverAxes | cmd.gemm):
                continue
            slots = [each.name for each in node.operation.reads]
            if slot not in slots or any(node.inputs[slots.index(slot) :]):
                continue
            if first.spec == y.spec and _runs_along(operand, node.operation, first):
                return matcher.builder.apply(
                    node.operation, *node.inputs[: slots.index(slot)], operand
                )
    return None


def _runs_along(operand: Symbol, command: NormOverAxes | cmd.gemm, y: Symbol) -> bool:
    """Whether `operand` has just the last axes of `y`, and the command wants it so."""
    axes = command.axes(y.ndim) if isinstance(command, NormOverAxes) else (y.ndim - 1,)
    return axes == tuple(range(y.ndim - operand.ndim, y.ndim)) and (
        operand.shape == y.shape[axes[0] :]
    )


def _divisions_by_roots(matcher: Matcher, y: Symbol) -> Iterator[tuple[Symbol, Symbol]]:
    """Each `d` and `v` for which `y` is `d / √v`."""
    divisions = [matcher.inputs(y, cmd.ewdiv())]
    for d, factor in matcher.either_way(y, cmd.mul()):
        if (power := matcher.inputs(factor, cmd.pow())) and matcher.scalar(power[1]) == -0.5:
            yield d, power[0]
        inverse = matcher.inputs(factor, cmd.reciprocal()) or matcher.inputs(factor, cmd.ewdiv())
        if inverse and all(matcher.scalar(one) == 1 for one in inverse[:-1]):
            divisions.append([d, inverse[-1]])
    for d, root in (pair for pair in divisions if len(pair) == 2):
        for radicand in matcher.inputs(root, cmd.ewsqrt()):
            yield d, radicand


def _averaged_axes(matcher: Matcher, mean: Symbol) -> tuple[int, ...]:
    """Counted from the end. There are none unless `mean` is a mean that keeps its axes."""
    command = matcher.operation(mean)
    if not isinstance(command, cmd.reduce_mean) or not command.keepdims:
        return ()
    listed = range(mean.ndim) if command.axis is None else shapes.listed(command.axis)
    return tuple(sorted(axis - mean.ndim for axis in shapes.axes_of(listed, mean.ndim)))


def _squared(matcher: Matcher, squares: Symbol) -> Symbol | None:
    if (power := matcher.inputs(squares, cmd.pow())) and matcher.scalar(power[1]) == 2:
        return power[0]
    factors = matcher.inputs(squares, cmd.mul())
    return factors[0] if factors and matcher.same(factors[0], factors[1]) else None


def _centred(matcher: Matcher, d: Symbol, axes: tuple[int, ...]) -> Symbol | None:
    """The `x` of `d = x - mean(x)`."""
    if not (difference := matcher.inputs(d, cmd.sub())):
        return None
    x, mean = difference
    is_own = _averaged_axes(matcher, mean) == axes and x in matcher.inputs(mean, cmd.reduce_mean)
    return x if is_own else None
