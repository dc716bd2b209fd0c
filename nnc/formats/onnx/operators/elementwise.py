"""Operators that treat each element alone."""

from __future__ import annotations

import functools

from nnc import cmd
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError
from nnc.formats.onnx.operator import Op, operator, same_as
from nnc.formats.onnx.protos import dtype_of
from nnc.graph.symbols import Symbol

# Before opset 7, broadcasting took attributes. Nothing reads those, so such a node is refused.
_ONE_COMMAND = {
    "Add": cmd.add(),
    "Sub": cmd.sub(),
    "Mul": cmd.mul(),
    "Neg": cmd.neg(),
    "Sqrt": cmd.ewsqrt(),
    "Erf": cmd.erf(),
    "Tanh": cmd.tanh(),
    "Relu": cmd.relu(),
    "Sigmoid": cmd.sigmoid(),
    "Equal": cmd.equal(),
    "Less": cmd.less(),
    "LessOrEqual": cmd.less_equal(),
    "Greater": cmd.greater(),
    "GreaterOrEqual": cmd.greater_equal(),
    "And": cmd.logical_and(),
    "Or": cmd.logical_or(),
    "Not": cmd.logical_not(),
    "Where": cmd.where(),
}
for _name, _command in _ONE_COMMAND.items():
    same_as(_name, _command)
same_as("PRelu", cmd.prelu(), since=7)


@operator("Div")
def _div(op: Op, a: Symbol, b: Symbol) -> Symbol:
    return op.apply(cmd.ewdiv() if a.dtype.is_float else cmd.trunc_div(), a, b)


@operator("Pow")
def _pow(op: Op, base: Symbol, exponent: Symbol) -> Symbol:
    if base.dtype is exponent.dtype:
        return op.apply(cmd.pow(), base, exponent)
    holds_both = base.dtype is DType.FLOAT32 and exponent.dtype is not DType.FLOAT64
    dtype = DType.FLOAT32 if holds_both else DType.FLOAT64
    return op.cast(op.apply(cmd.pow(), op.cast(base, dtype), op.cast(exponent, dtype)), base.dtype)


@operator("Min", "Max")
def _extreme(op: Op, *inputs: Symbol) -> Symbol:
    command = cmd.min() if op.type == "Min" else cmd.max()
    return functools.reduce(lambda a, b: op.apply(command, a, b), inputs)


@operator("Gelu")
def _gelu(op: Op, x: Symbol) -> Symbol:
    return op.apply(cmd.gelu(op.attribute("approximate")), x)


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
        return x, op.constant(True).expand(x.shape)
    share = op.number(ratio, "the ratio") if ratio else share
    if not 0 <= share < 1:
        raise ParameterError(f"the ratio must be at least 0 and below 1, found {share}")
    y, mask = op.graph.add(cmd.dropout(share, True, seed=seed), [x], [{}, {}])
    return y, op.cast(mask, DType.BOOL)
