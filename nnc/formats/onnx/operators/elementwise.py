"""Element-wise operators."""

from __future__ import annotations

import functools

from nnc import cmd
from nnc.core.dtypes import INTEGERS, UNSIGNED, DType
from nnc.core.errors import ParameterError
from nnc.formats.onnx.converter import Op, operator, same_as
from nnc.formats.onnx.model_file import dtype_of
from nnc.ir.symbols import Symbol

# Before opset 7, attributes controlled broadcasting. No converter reads them, so a node that has
# them is rejected.
same_as("Add", cmd.add())
same_as("Sub", cmd.sub())
same_as("Mul", cmd.mul())
same_as("Neg", cmd.neg())
same_as("Sqrt", cmd.ewsqrt())
same_as("Erf", cmd.erf())
same_as("Abs", cmd.abs())
same_as("Sign", cmd.sign())
same_as("Reciprocal", cmd.reciprocal())
same_as("Floor", cmd.floor())
same_as("Ceil", cmd.ceil())
same_as("Round", cmd.round())
same_as("Exp", cmd.ewexp())
same_as("Log", cmd.ewlog())
same_as("Sin", cmd.sin())
same_as("Cos", cmd.cos())
same_as("Tan", cmd.tan())
same_as("Atan", cmd.atan())
same_as("Asin", cmd.asin())
same_as("Acos", cmd.acos())
same_as("Sinh", cmd.sinh())
same_as("Cosh", cmd.cosh())
same_as("Asinh", cmd.asinh())
same_as("Acosh", cmd.acosh())
same_as("Atanh", cmd.atanh())
same_as("Expm1", cmd.expm1())
same_as("Log1p", cmd.log1p())
same_as("IsNaN", cmd.isnan())
same_as("Equal", cmd.equal())
same_as("Less", cmd.less())
same_as("LessOrEqual", cmd.less_equal())
same_as("Greater", cmd.greater())
same_as("GreaterOrEqual", cmd.greater_equal())
same_as("And", cmd.logical_and())
same_as("Or", cmd.logical_or())
same_as("Xor", cmd.logical_xor())
same_as("Not", cmd.logical_not())
same_as("BitwiseAnd", cmd.bitwise_and())
same_as("BitwiseOr", cmd.bitwise_or())
same_as("BitwiseXor", cmd.bitwise_xor())
same_as("BitwiseNot", cmd.bitwise_not())


@operator("BitShift")
def _bit_shift(op: Op, a: Symbol, b: Symbol) -> Symbol:
    is_left = op.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return op.apply(cmd.left_shift() if is_left else cmd.right_shift(), a, b)


@operator("BitCast")
def _bit_cast(op: Op, x: Symbol) -> Symbol:
    dtype = dtype_of(op.attribute("to"))
    return x if dtype is x.dtype else op.apply(cmd.bitcast(dtype), x)


@operator("Div")
def _div(op: Op, a: Symbol, b: Symbol) -> Symbol:
    return op.apply(cmd.ewdiv() if a.dtype.is_float else cmd.trunc_div(), a, b)


@operator("Pow")
def _pow(op: Op, base: Symbol, exponent: Symbol) -> Symbol:
    if base.dtype is exponent.dtype:
        return op.apply(cmd.pow(), base, exponent)
    holds_both = base.dtype is DType.FLOAT32 and exponent.dtype is not DType.FLOAT64
    dtype = DType.FLOAT32 if holds_both else DType.FLOAT64
    if base.dtype in INTEGERS and exponent.dtype in INTEGERS:  # which a float would round
        dtype = DType.UINT64 if exponent.dtype in UNSIGNED else DType.INT64
    return op.cast(op.apply(cmd.pow(), op.cast(base, dtype), op.cast(exponent, dtype)), base.dtype)


@operator("Min", "Max")
def _extreme(op: Op, *inputs: Symbol) -> Symbol:
    command = cmd.min() if op.type == "Min" else cmd.max()
    return functools.reduce(lambda a, b: op.apply(command, a, b), inputs)


@operator("Where")
def _where(op: Op, condition: Symbol, a: Symbol, b: Symbol) -> Symbol:
    y, choices = op.apply(cmd.where(), condition, a, b), op.fixed(condition)
    # a uniform condition, such as an idle guard
    if choices is not None and choices.all() == choices.any():
        chosen = a if choices.all() else b
        return chosen if chosen.spec == y.spec else y
    return y


@operator("Sum")
def _sum(op: Op, *inputs: Symbol) -> Symbol:
    return op.apply(cmd.add() if len(inputs) == 2 else cmd.ewsum(), *inputs)


@operator("Mean")
def _mean(op: Op, *inputs: Symbol) -> Symbol:
    total = _sum(op, *map(op.widened, inputs))
    mean = op.apply(cmd.ewdiv(), total, op.constant(len(inputs), total.dtype))
    return op.cast(mean, inputs[0].dtype)


@operator("Mod")
def _mod(op: Op, a: Symbol, b: Symbol) -> Symbol:
    return op.apply(cmd.mod(bool(op.choice("fmod", 0, 1))), a, b)


@operator("IsInf")
def _is_inf(op: Op, x: Symbol) -> Symbol:
    positive, negative = (bool(op.attribute(f"detect_{sign}")) for sign in ("positive", "negative"))
    return op.apply(cmd.isinf(positive, negative), x)


@operator("Cast", "CastLike", since=6)
def _cast(op: Op, x: Symbol, like: Symbol | None = None) -> Symbol:
    op.attribute("saturate"), op.attribute("round_mode")  # these concern 8-bit floats alone
    return op.cast(x, like.dtype if like else dtype_of(op.attribute("to")))


@operator("Dropout", since=7)
def _dropout(
    op: Op, x: Symbol, ratio: Symbol | None = None, training_mode: Symbol | None = None
) -> tuple[Symbol, Symbol | None]:
    seed, share = op.attribute("seed"), op.attribute("ratio", 0.5)
    if not (training_mode and op.number(training_mode, "training_mode")):
        return x, op.constant(1, DType.BOOL if op.version >= 10 else x.dtype).expand(x.shape)
    share = op.number(ratio, "the ratio") if ratio else share
    if not 0 <= share < 1:
        raise ParameterError(f"the ratio must be at least 0 and below 1, found {share}")
    y, mask = op.graph.add(cmd.dropout(share, True, seed=seed), [x], [{}, {}])
    return y, op.cast(mask, DType.BOOL)
