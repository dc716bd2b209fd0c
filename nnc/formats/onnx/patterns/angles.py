"""PyTorch's export of atan2, by which speech models take the phase of a spectrum."""

from __future__ import annotations

import math

from nnc import cmd
from nnc.formats.onnx.patterns.matching import PatternMatcher
from nnc.ir.symbols import Symbol


def angle_of_origin(matcher: PatternMatcher, angle: Symbol) -> Symbol | None:
    """Matches `where(x < 0, where(y > 0, t + π, t - π), t)` for `t = atan(y / x)`.

    That is NaN at the origin, where the atan2 that was exported is 0, so that 0 is put back.
    A constant signal has such bins, unless a runtime's rounding errors happen to fill them.

    It is also -π on the negative real axis, where atan2 is π. The first and the last bin of a real
    signal's spectrum lie on that axis in every frame, so for a spectrum π is put back too.
    """
    is_left, turned, plain = matcher.inputs(angle, cmd.where()) or (angle,) * 3
    quotient = matcher.inputs(plain, cmd.atan())
    point = matcher.inputs(quotient[0], cmd.ewdiv()) if quotient else ()
    is_above, more, less = matcher.inputs(turned, cmd.where()) or (angle,) * 3
    if len(point) != 2:
        return None
    for symbol, command, operand, number in (
        (is_left, cmd.less(), point[1], 0),
        (is_above, cmd.greater(), point[0], 0),
        (more, cmd.add(), plain, math.pi),
        (less, cmd.sub(), plain, math.pi),
    ):
        pair = matcher.inputs(symbol, command)
        found = matcher.scalar(pair[1]) if pair and pair[0] is operand else None
        if found is None or not math.isclose(found, number, rel_tol=1e-3):
            return None
    apply, zero = matcher.builder.apply, matcher.builder.constant(0, angle.dtype)
    if _is_spectrum(matcher, point[0]):
        turned = apply(cmd.where(), apply(cmd.greater_equal(), point[0], zero), more, less)
        angle = apply(cmd.where(), is_left, turned, plain)
    is_origin = apply(cmd.logical_and(), *(apply(cmd.equal(), each, zero) for each in point))
    return apply(cmd.where(), is_origin, zero, angle)


def _is_spectrum(matcher: PatternMatcher, x: Symbol) -> bool:
    while (node := matcher.producer(x)) and node.operation.is_view:
        x = node.operands[0]
    return bool(matcher.inputs(x, cmd.dft))
