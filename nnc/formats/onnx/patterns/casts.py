"""Casts by which a 16-bit model computes one step in float32, as nnc's commands do anyway."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.core.dtypes import DType
from nnc.formats.onnx.patterns.matching import PatternMatcher
from nnc.ir.symbols import Symbol


def round_trip(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Matches a cast to float32 and back."""
    wide = _before_narrowing(matcher, y)
    return wide and _before_widening(matcher, wide, y.dtype)


def narrow_norm(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Matches a norm between casts. Its 16-bit scale and bias can then be folded into it."""
    command, x = around(matcher, y) or (None, None)
    is_norm = isinstance(command, cmd.rmsnorm | cmd.layer_norm)
    return matcher.builder.apply(command, x) if command and is_norm else None


def around(matcher: PatternMatcher, y: Symbol) -> tuple[Command, Symbol] | None:
    """Returns `command` and `x`, if `y` is `command(x)` with casts to float32 and back."""
    wide = _before_narrowing(matcher, y)
    node = wide and matcher.producer(wide)
    if not node or node.operation.is_view or len(node.operands) != 1 or wide is not node.outputs[0]:
        return None
    x = _before_widening(matcher, node.operands[0], y.dtype)
    return x and (node.operation, x)


def _before_narrowing(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    sources = matcher.inputs(y, cmd.datatype_conversion) if y.dtype.itemsize == 2 else ()
    return next((x for x in sources if x.dtype is DType.FLOAT32), None)


def _before_widening(matcher: PatternMatcher, wide: Symbol, dtype: DType) -> Symbol | None:
    sources = matcher.inputs(wide, cmd.datatype_conversion)
    return next((x for x in sources if x.dtype is dtype), None)
