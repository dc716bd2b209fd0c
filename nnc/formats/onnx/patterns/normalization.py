"""Layer norm and RMS norm, and the scales and biases that follow a norm or a product."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nnc import cmd
from nnc.commands.normalization import NormOverAxes
from nnc.core.dtypes import DType
from nnc.formats.onnx.patterns.matching import PatternMatcher
from nnc.ir.symbols import Symbol


def layer_or_rms_norm(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Matches the RMS norm `d / √(mean(d²) + epsilon)`, a layer norm if `d` is `x - mean(x)`."""
    for d, radicand in _divisions_by_roots(matcher, y):
        for variance, offset in matcher.commuted(radicand, cmd.add()):
            epsilon = matcher.scalar(offset)
            squares, axes = matcher.reduced(variance, cmd.reduce_mean)
            if epsilon is None or not 0 <= epsilon < math.inf or not (squares and axes):
                continue
            if matcher.same(_squared(matcher, squares), d) and squares.spec == d.spec == y.spec:
                x, from_end = _centred(matcher, d, axes), tuple(axis - d.ndim for axis in axes)
                axis = from_end[0] if len(axes) == 1 else from_end
                norm = cmd.layer_norm if x else cmd.rmsnorm
                # Eight digits turn a float32 back into the number that its author wrote.
                epsilon = epsilon if y.dtype is DType.FLOAT64 else float(f"{epsilon:.8g}")
                return matcher.builder.apply(norm(axis, epsilon), x or d)
    return None


def scale_or_bias(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Folds a scale or a bias into the norm or GEMM before it, if that has a free slot for it."""
    for command, slot in ((cmd.mul(), "scale"), (cmd.add(), "bias")):
        for first, operand in matcher.commuted(y, command):
            node = matcher.producer(first)
            (stored,) = matcher.inputs(operand, cmd.datatype_conversion) or [operand]
            if not (node and stored.variable and matcher.has_one_reader(first)):
                continue
            if not isinstance(node.operation, NormOverAxes | cmd.gemm):
                continue
            slots = [each.name for each in node.operation.reads]
            if slot not in slots or any(node.inputs[slots.index(slot) :]):
                continue
            if first.spec == y.spec and _fits_last_axes(operand, node.operation, first):
                return matcher.builder.apply(
                    node.operation, *node.inputs[: slots.index(slot)], operand
                )
    return None


def _fits_last_axes(operand: Symbol, command: NormOverAxes | cmd.gemm, y: Symbol) -> bool:
    """Returns True if `operand` spans the last axes of `y` that `command` expects it to."""
    axes = command.axes(y.ndim) if isinstance(command, NormOverAxes) else (y.ndim - 1,)
    return axes == tuple(range(y.ndim - operand.ndim, y.ndim)) and (
        operand.shape == y.shape[axes[0] :]
    )


def _divisions_by_roots(matcher: PatternMatcher, y: Symbol) -> Iterator[tuple[Symbol, Symbol]]:
    """Yields each `(d, v)` for which `y` is `d / √v`."""
    divisions = [matcher.inputs(y, cmd.ewdiv())]
    for d, factor in matcher.commuted(y, cmd.mul()):
        if (power := matcher.inputs(factor, cmd.pow())) and matcher.scalar(power[1]) == -0.5:
            yield d, power[0]
        inverse = matcher.inputs(factor, cmd.reciprocal()) or matcher.inputs(factor, cmd.ewdiv())
        if inverse and all(matcher.scalar(one) == 1 for one in inverse[:-1]):
            divisions.append([d, inverse[-1]])
    for d, root in (pair for pair in divisions if len(pair) == 2):
        for radicand in matcher.inputs(root, cmd.ewsqrt()):
            yield d, radicand


def _squared(matcher: PatternMatcher, squares: Symbol) -> Symbol | None:
    if (power := matcher.inputs(squares, cmd.pow())) and matcher.scalar(power[1]) == 2:
        return power[0]
    factors = matcher.inputs(squares, cmd.mul())
    return factors[0] if factors and matcher.same(factors[0], factors[1]) else None


def _centred(matcher: PatternMatcher, d: Symbol, axes: tuple[int, ...]) -> Symbol | None:
    """Returns `x` if `d` is `x - mean(x)` over these axes."""
    if not (difference := matcher.inputs(d, cmd.sub())):
        return None
    x, mean = difference
    return x if matcher.reduced(mean, cmd.reduce_mean) == (x, axes) else None
