"""Operations on the bits of integers."""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework.base import Forward
from nnc.core.dtypes import UNSIGNED, DType
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue

_OPERATORS: dict[type[Forward], str] = {
    cmd.bitwise_and: "BitwiseAnd",
    cmd.bitwise_not: "BitwiseNot",
    cmd.bitwise_or: "BitwiseOr",
    cmd.bitwise_xor: "BitwiseXor",
}


@converts(*_OPERATORS)
def _same(op: Op, command: Forward, *inputs: OnnxValue) -> OnnxValue:
    return op(_OPERATORS[type(command)], *inputs)


def _shifted(op: Op, a: OnnxValue, b: OnnxValue, direction: str) -> OnnxValue:
    """BitShift takes only unsigned integers, and shifts by less than their width."""
    is_inside = b.to(DType.UINT64) < 8 * a.dtype.itemsize
    y = op("BitShift", a.to(DType.UINT64), op("Where", is_inside, b, 0), direction=direction)
    return op("Where", is_inside, y.to(a.dtype), 0)


@converts(cmd.left_shift)
def _left_shift(op: Op, command: cmd.left_shift, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    return _shifted(op, a, b, "LEFT")


@converts(cmd.right_shift)
def _right_shift(op: Op, command: cmd.right_shift, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    if a.dtype in UNSIGNED:
        return _shifted(op, a, b, "RIGHT")
    # A negative number shifts as its complement does.
    y = _shifted(op, op("Where", a < 0, -1 - a, a), b, "RIGHT")
    return op("Where", a < 0, -1 - y, y)
