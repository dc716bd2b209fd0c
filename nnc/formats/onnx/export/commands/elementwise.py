"""Element-wise arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from nnc import cmd
from nnc.commands.framework.base import Forward
from nnc.core.dtypes import UNSIGNED, DType
from nnc.core.shapes import Shape
from nnc.formats.onnx.export.converter import END, Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue
from nnc.formats.onnx.export.sizes import floored_remainder

_NAMESAKES = """ceil floor round erf reciprocal max min neg sub sin cos tan sinh cosh asin acos atan
asinh acosh atanh equal less greater where"""
_OPERATORS: dict[type[Forward], str] = {
    cmd.ewexp: "Exp",
    cmd.ewlog: "Log",
    cmd.ewsqrt: "Sqrt",
    cmd.isnan: "IsNaN",
    cmd.less_equal: "LessOrEqual",
    cmd.greater_equal: "GreaterOrEqual",
    cmd.logical_and: "And",
    cmd.logical_or: "Or",
    cmd.logical_xor: "Xor",
    cmd.logical_not: "Not",
} | {getattr(cmd, name): name.title() for name in _NAMESAKES.split()}


@converts(*_OPERATORS)
def _same(op: Op, command: Forward, *inputs: OnnxValue) -> OnnxValue:
    return op(_OPERATORS[type(command)], *inputs)


@converts(cmd.abs)
def _abs(op: Op, command: cmd.abs, x: OnnxValue) -> OnnxValue:
    return x if x.dtype in UNSIGNED else abs(x)


@converts(cmd.sign)
def _sign(op: Op, command: cmd.sign, x: OnnxValue) -> OnnxValue:
    return x.to(DType.BOOL) if x.dtype in UNSIGNED else op("Sign", x)


@converts(cmd.add)
def _add(op: Op, command: cmd.add, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    return a.scaled(command.alpha) + b.scaled(command.beta)


@converts(cmd.mul)
def _mul(op: Op, command: cmd.mul, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    return a.scaled(command.alpha) * b


@converts(cmd.scalar_mul)
def _scalar_mul(op: Op, command: cmd.scalar_mul, x: OnnxValue) -> OnnxValue:
    return x.scaled(command.alpha)


@converts(cmd.ewsum, cmd.ewprod)
def _fold(op: Op, command: Forward, x: list[OnnxValue]) -> OnnxValue:
    return functools.reduce(operator.add if isinstance(command, cmd.ewsum) else operator.mul, x)


@converts(cmd.ewdiv)
def _ewdiv(op: Op, command: cmd.ewdiv, a: OnnxValue | None, b: OnnxValue) -> OnnxValue:
    return a / b if a else op("Reciprocal", b)


@converts(cmd.cmul)
def _cmul(op: Op, command: cmd.cmul, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    (p, q), (r, s) = ([op.slice(x, -1, first, END, 2) for first in (0, 1)] for x in (a, b))
    return interleave(op, p * r - q * s, p * s + q * r, op.result.shape)


def interleave(op: Op, even: OnnxValue, odd: OnnxValue, shape: Shape) -> OnnxValue:
    """Alternates two tensors along the last axis, which gives `shape`."""
    pairs = op("Concat", *(op("Unsqueeze", x, [-1]) for x in (even, odd)), axis=-1)
    return op.reshape(pairs, shape)


@converts(cmd.clamp)
def _clamp(op: Op, command: cmd.clamp, x: OnnxValue) -> OnnxValue:
    low = -math.inf if command.min is None else command.min
    high = math.inf if command.max is None else command.max
    if x.dtype.is_float:
        return op("Clip", x, low, high)
    least, most = (0, 1) if x.dtype is DType.BOOL else integer_range(x.dtype)
    x = x if isinstance(low, int | float) and low <= least else op("Max", x, low)
    return x if isinstance(high, int | float) and high >= most else op("Min", x, high)


def integer_range(dtype: DType) -> tuple[int, int]:
    limits = np.iinfo(dtype.numpy)
    return limits.min, limits.max


@converts(cmd.expm1)
def _expm1(op: Op, command: cmd.expm1, x: OnnxValue) -> OnnxValue:
    """Near 0, the factor `x / log(u)` cancels the error with which `u` was rounded."""
    u = op("Exp", x := x.to(DType.FLOAT64))
    near = op("Where", u.equals(1), x, (u - 1) * (x / op("Log", u)))
    return op("Where", abs(x) < 1, near, u - 1)


@converts(cmd.log1p)
def _log1p(op: Op, command: Forward, x: OnnxValue) -> OnnxValue:
    return log1p(op, x)


def log1p(op: Op, x: OnnxValue) -> OnnxValue:
    """Near 0, the factor `x / (u - 1)` cancels the error with which `u` was rounded."""
    u = x + 1
    near = op("Where", u.equals(1), x, op("Log", u) * (x / (u - 1)))
    return op("Where", abs(x) < 1, near, op("Log", u))


@converts(cmd.atan2)
def _atan2(op: Op, command: cmd.atan2, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    def has_sign(x: OnnxValue) -> OnnxValue:
        """Unlike `x < 0`, this holds for -0 too."""
        return (x < 0) | (op("Reciprocal", x) < 0)

    # Neither 0/0 nor inf/inf has a value, but both have an angle.
    slope = op("Where", abs(a).equals(abs(b)), abs(op("Sign", a)), abs(a / b))
    angle = op("Atan", slope)
    angle = op("Where", has_sign(b), math.pi - angle, angle)
    return angle * (1 - has_sign(a).to(a.dtype) * 2)


@converts(cmd.masked_fill, widens=False)
def _masked_fill(op: Op, command: cmd.masked_fill, x: OnnxValue, mask: OnnxValue) -> OnnxValue:
    wanted = command.equals
    if wanted is None:
        return op("Where", mask.widened().to(DType.BOOL), command.value, x)
    if not mask.dtype.is_float:
        least, most = (0, 1) if mask.dtype is DType.BOOL else integer_range(mask.dtype)
        if not least <= wanted <= most or wanted % 1:
            return x
    return op("Where", mask.equals(wanted), command.value, x)


def _quotient(op: Op, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    """Dividing by 0, or the lowest integer by -1, would stop the process. Products serve there."""
    return op("Where", _traps(b), a * b, a / op("Where", _traps(b), 1, b))


def _traps(divisor: OnnxValue) -> OnnxValue:
    is_zero = divisor.equals(0)
    return is_zero if divisor.dtype in UNSIGNED else is_zero | divisor.equals(-1)


@converts(cmd.trunc_div)
def _trunc_div(op: Op, command: cmd.trunc_div, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    return _quotient(op, a, b)


@converts(cmd.mod)
def _mod(op: Op, command: cmd.mod, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    if a.dtype.is_float:
        return op("Mod", a, b, fmod=1) if command.fmod else floored_remainder(op, a, b)
    divisor = op("Where", _traps(b), 1, b)
    # With `fmod`, ONNX Runtime's Mod would round large integers to floats.
    return a - a / divisor * divisor if command.fmod else op("Mod", a, divisor)


@converts(cmd.pow)
def _pow(op: Op, command: cmd.pow, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    if a.dtype.is_float:
        return op("Pow", a, b)
    # ONNX Runtime's Pow computes in floats, which neither stay exact nor wrap around. So this is
    # exponentiation by squaring, with a round for each bit.
    shape = op.result.shape

    def step(_: OnnxValue, y: OnnxValue, base: OnnxValue, rest: OnnxValue) -> list[OnnxValue]:
        product = op("Where", op("Mod", rest, 2).equals(0), y, y * base)
        return [product.shaped(shape), (base * base).shaped(a.shape), (rest / 2).shaped(b.shape)]

    y = op.repeat(8 * a.dtype.itemsize, [op.full(shape, 1, a.dtype), a, b], step)[0]
    return y if a.dtype in UNSIGNED else op("Where", (b < 0) & ~abs(a).equals(1), 0, y)


@converts(cmd.not_equal)
def _not_equal(op: Op, command: cmd.not_equal, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    return ~a.equals(b)


@converts(cmd.isinf)
def _isinf(op: Op, command: cmd.isinf, x: OnnxValue) -> OnnxValue:
    return op("IsInf", x, detect_positive=command.positive, detect_negative=command.negative)
