"""Pack and Unpack, which store small codes in a stream of bits.

Both change base twice: between codes and the numbers of their groups, and by way of single bits,
between those numbers and words. Least significant digits come first throughout.
"""

from __future__ import annotations

from nnc import cmd
from nnc.commands.framework import rules
from nnc.core import shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.model_file import dtype_of
from nnc.formats.onnx.operators.reshaping import reshaped
from nnc.formats.onnx.protos import TensorProto
from nnc.ir.symbols import Symbol


def _grouping(op: Op) -> tuple[int, int, int]:
    """Returns the radix, the number of codes in a group, and the number of bits that they take."""
    bits, radix, size = map(op.attribute, ("bits", "radix", "group_size"))
    if bits in range(1, 9) and radix is None and size is None:
        return 2**bits, 1, bits
    if bits is None and radix in range(2, 257) and size in range(1, 63) and radix**size < 2**63:
        return radix, size, (radix**size - 1).bit_length()
    raise ParameterError(
        "give either bits from 1 to 8, or a radix from 2 to 256 and a group_size that fits int64"
    )


def _powers(op: Op, radix: int, count: int) -> Symbol:
    return op.constant([radix**place for place in range(count)], DType.INT64)


def _numbers(op: Op, digits: Symbol, radix: int, count: int) -> Symbol:
    """Joins each `count` digits of the last axis into a number. Missing digits are 0."""
    *outer, length = digits.shape
    numbers = (length + count - 1) // count
    padded = op.apply(cmd.pad([*[(0, 0)] * len(outer), (0, numbers * count - length)]), digits)
    groups = op.cast(reshaped(padded, (*outer, numbers, count)), DType.INT64)
    return op.apply(
        cmd.reduce_sum(-1, False), op.apply(cmd.mul(), groups, _powers(op, radix, count))
    )


def _digits(op: Op, numbers: Symbol, radix: int, count: int, kept: Size | None = None) -> Symbol:
    """Splits each number of the last axis into `count` uint8 digits, and keeps the first `kept`."""
    wide = op.cast(numbers, DType.INT64)[..., None]
    shifted = op.apply(cmd.trunc_div(), wide, _powers(op, radix, count))
    digits = op.cast(op.apply(cmd.mod(), shifted, op.constant(radix, DType.INT64)), DType.UINT8)
    return reshaped(digits, (*numbers.shape[:-1], numbers.shape[-1] * count))[..., :kept]


def _axis_last(op: Op, x: Symbol) -> Symbol:
    """Swaps the operator's axis with the last one. A second call undoes that."""
    order, axis = list(range(x.ndim)), shapes.axis_of(op.attribute("axis"), x.ndim)
    order[axis], order[-1] = order[-1], order[axis]
    return x.permute(order)


@operator("Pack")
def _pack(op: Op, x: Symbol) -> Symbol:
    rules.common_dtype((DType.UINT8,), X=x.spec)
    radix, size, width = _grouping(op)
    word = dtype_of(op.choice("output_type", TensorProto.UINT8, TensorProto.UINT32))
    bits = _digits(op, _numbers(op, _axis_last(op, x), radix, size), 2, width)
    return _axis_last(op, op.cast(_numbers(op, bits, 2, 8 * word.itemsize), word))


@operator("Unpack")
def _unpack(op: Op, x: Symbol, count: Symbol) -> Symbol:
    word_bits = 8 * rules.common_dtype((DType.UINT8, DType.UINT32), X=x.spec).itemsize
    radix, size, width = _grouping(op)
    words, codes = _axis_last(op, x), shapes.as_shape([op.number_or_size(count, "count")])[0]
    used = (codes + size - 1) // size * width
    rules.require_shape("X", words.spec, (*words.shape[:-1], (used + word_bits - 1) // word_bits))
    groups = _numbers(op, _digits(op, words, 2, word_bits, used), 2, width)
    return _axis_last(op, _digits(op, groups, radix, size, codes))
