"""Softmax and log-softmax, as ONNX's own function bodies decompose them."""

from __future__ import annotations

from nnc import cmd
from nnc.formats.onnx.patterns.matching import PatternMatcher
from nnc.ir.symbols import Symbol


def softmax(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Matches `exp(s) / Σexp(s)` and `s - log Σexp(s)`, where `s = x - max(x)`."""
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
    exponentials, axes = matcher.reduced(total, cmd.reduce_sum)
    if not (exponentials and len(axes) == 1):
        return None
    if not shifted or shifted not in matcher.inputs(exponentials, cmd.ewexp()):
        return None
    x, maximum = matcher.inputs(shifted, cmd.sub()) or (None, None)
    if not (x and maximum) or matcher.reduced(maximum, cmd.reduce_max) != (x, axes):
        return None
    return matcher.builder.apply(declaration(-1 if axes[0] == x.ndim - 1 else axes[0]), x)
