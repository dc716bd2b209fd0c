"""Softmax and its logarithm, as ONNX's own functions spell them out."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.reduction import Reduction
from nnc.formats.onnx.patterns.matching import Matcher
from nnc.ir.symbols import Symbol


def softmax(matcher: Matcher, y: Symbol) -> Symbol | None:
    """`exp(s) / Σexp(s)`, or `s - log Σexp(s)`, where `s = x - max(x)`."""
    declaration: type[cmd.softmax | cmd.log_softmax]
    if len(quotient := matcher.inputs(y, cmd.ewdiv())) == 2:
        declaration, total = cmd.softmax, quotient[-1]
        shifted = next(iter(matcher.inputs(quotient[0], cmd.ewexp())), None)
    elif (terms := matcher.inputs(y, cmd.sub())) and (
        sums := matcher.inputs(terms[1], cmd.ewlog())
    ):
        declaration, shifted, total = cmd.log_softmax, terms[0], sums[0]
    else:
        return None
    powers, axis = _reduced(matcher, total, cmd.reduce_sum)
    if not (shifted and powers and shifted in matcher.inputs(powers, cmd.ewexp())):
        return None
    x, peak = matcher.inputs(shifted, cmd.sub()) or (None, None)
    if not (x and peak) or _reduced(matcher, peak, cmd.reduce_max) != (x, axis):
        return None
    return matcher.builder.apply(declaration(-1 if axis == x.ndim - 1 else axis), x)


def _reduced(
    matcher: Matcher, y: Symbol, declaration: type[Reduction]
) -> tuple[Symbol | None, int]:
    """What `y` reduces, along which one axis that it keeps."""
    for x in matcher.inputs(y, declaration):
        command = matcher.operation(y)
        if command.keepdims and len(axes := command.axes(x.ndim)) == 1:
            return x, axes[0]
    return None, 0
