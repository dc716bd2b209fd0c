"""Computes size expressions in the model, from the scalars that hold their named dimensions."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any

from nnc.core import dims
from nnc.core.dims import Dim, floats, terms
from nnc.core.dims.terms import Factor
from nnc.core.dtypes import DType
from nnc.core.errors import ShapeError

if TYPE_CHECKING:
    from nnc.formats.onnx.export.emitter import Emitter, OnnxValue

_OPERATORS = {"minimum": "Min", "maximum": "Max"}


def emit_size(op: Emitter, size: Dim) -> OnnxValue:
    """Returns an int64 scalar, or a float64 one if `size` is a float."""
    values: dict[Factor, OnnxValue] = {}

    def total(x: Any, divisor: int | None = None) -> OnnxValue:
        """With a divisor, this computes the quotient in float64."""
        dtype = DType.FLOAT64 if divisor else DType.INT64
        parts = []
        for factors, whole in x.terms.items() if isinstance(x, Dim) else [((), x)]:
            coefficient = whole / divisor if divisor else whole
            if factors:
                product = functools.reduce(operator.mul, (values[each] for each in factors))
                parts.append((product.to(dtype) if divisor else product).scaled(coefficient))
            else:
                parts.append(op.tensor(coefficient, dtype))
        return functools.reduce(operator.add, parts)

    for factor in terms.all_factors(size):
        if factor.operation == "float_floor":
            # A float has become a fraction here, whose terms may be too large for int64.
            a, b = factor.operands
            real = total(a, b) if isinstance(b, int) else total(a, 1) / total(b)
            values[factor] = op("Floor", real).to(DType.INT64)
        elif factor.operation in floats.FUNCTIONS:
            real = _in_floats(op, factor.operation, [total(x, 1) for x in factor.operands])
            values[factor] = real.to(DType.FLOAT64 if factor.is_float else DType.INT64)
        elif factor.operation:
            values[factor] = _in_integers(op, factor, *map(total, factor.operands))
        elif factor in op.dimensions:
            values[factor] = op.dimensions[factor]
        else:
            raise ShapeError(f"no tensor has the size {factor}")
    return total(size)


def _in_integers(op: Emitter, factor: Factor, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    match factor.operation:
        case "//":
            # Div rounds toward zero, which is downwards only if nothing is negative.
            is_positive = all(dims.at_most(0, x) for x in factor.operands)
            return (a if is_positive else a - op("Mod", a, b)) / b
        case "or":
            return op("Where", a.equals(0), b, a)
        case "broadcast":
            return op("Where", a.equals(1), b, a)
    return op(factor.operation.title(), a, b)


def _in_floats(op: Emitter, name: str, operands: list[OnnxValue]) -> OnnxValue:
    x = operands[0]
    match name:
        case "int":
            return x
        case "where":
            return op("Where", x.to(DType.BOOL), *operands[1:])
        case "fmod":
            return op("Mod", *operands, fmod=1)
        case "mod":
            return floored_remainder(op, *operands)
    if name in floats.ROUNDINGS:
        return x.to(DType(name))
    return op(_OPERATORS.get(name, name.title()), *operands)


def floored_remainder(op: Emitter, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    """The remainder of floats with the sign of `b`, where Mod gives it the sign of `a`."""
    rest = op("Mod", a, b, fmod=1)
    return op("Where", op("Xor", rest < 0, b < 0) & ~rest.equals(0), rest + b, rest)
