"""The operators on sequences and optionals."""

from __future__ import annotations

import itertools

from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import DTypeError, ShapeError
from nnc.core.shapes import format_shape
from nnc.expressions.elementwise import minimum
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators.reshaping import reshaped, sliced
from nnc.formats.onnx.sequences import (
    Appended,
    Listed,
    Maybe,
    OnnxValue,
    Sequences,
    Stacked,
    TensorSequence,
    as_sequence,
    length_of,
    moved,
)
from nnc.ir.symbols import Symbol
from nnc.ir.views import Expand

# Beyond this many equal parts, one view of them all serves better than a view of each.
_MOST_LISTED = 64


@operator("SequenceEmpty")
def _empty(op: Op) -> Listed:
    op.attribute("dtype")  # the first element will tell
    return Listed()


@operator("SequenceConstruct")
def _construct(op: Op, *items: Symbol) -> Listed:
    return Listed(items)


@operator("SequenceLength", takes_sequences=True)
def _length(op: Op, sequence: OnnxValue) -> Symbol:
    return op.constant(length_of(as_sequence(sequence)), DType.INT64)


@operator("SequenceAt", takes_sequences=True)
def _at(op: Op, sequence: OnnxValue, position: OnnxValue) -> Symbol:
    return Sequences(op.builder).at(as_sequence(sequence), _tensor(position))


@operator("SequenceInsert", takes_sequences=True)
def _insert(
    op: Op, sequence: OnnxValue, item: OnnxValue, position: OnnxValue | None = None
) -> OnnxValue:
    sequences = Sequences(op.builder)
    if position is None:
        return sequences.appended(sequence, _tensor(item))
    before, after = sequences.split_at(as_sequence(sequence), _tensor(position), 0)
    return sequences.joined(before, Listed((_tensor(item),)), after)


@operator("SequenceErase", takes_sequences=True)
def _erase(op: Op, sequence: OnnxValue, position: OnnxValue | None = None) -> TensorSequence:
    sequences, place = Sequences(op.builder), _tensor(position or op.constant(-1))
    return sequences.joined(*sequences.split_at(as_sequence(sequence), place, 1))


@operator("ConcatFromSequence", takes_sequences=True)
def _concat(op: Op, sequence: OnnxValue) -> Symbol:
    axis, is_new = op.attribute("axis"), bool(op.attribute("new_axis"))
    return Sequences(op.builder).concatenated(as_sequence(sequence), axis, is_new)


@operator("SplitToSequence")
def _split(op: Op, x: Symbol, split: Symbol | None = None) -> TensorSequence:
    axis, keeps_axis = shapes.axis_of(op.attribute("axis"), x.ndim), op.attribute("keepdims")
    size = x.shape[axis]
    if split is None:
        return _equal_parts(x, axis, size, 1, bool(keeps_axis))
    if split.ndim == 0:
        (width,) = op.known_sizes(split, "split")
        if isinstance(width, int) and width < 1:
            raise ShapeError(f"split must be positive, found {width}")
        count = None if width is None else (size + width - 1) // width
        if width is not None and count is not None and count * width == size:
            return _equal_parts(x, axis, count, width, True)
        if width is not None and isinstance(count, int):
            return _listed(x, axis, [dims.smaller(width, size - width * i) for i in range(count)])
        wide, total = op.cast(split, DType.INT64), op.constant(size, DType.INT64)
        count = op.size((total + wide - 1) // wide) if count is None else count
        split = minimum(total - op.make(cmd.arange(), (count,), DType.INT64) * wide, wide)
    elif split.ndim > 1:
        raise ShapeError(f"split must be a number or a list, found {split.spec}")
    elif isinstance(split.shape[0], int):
        return _listed(x, axis, op.sizes(split, "split"))
    elif (repeated := _repeated(op, split)) is not None:
        return _equal_parts(x, axis, split.shape[0], repeated, True)
    return Sequences(op.builder).split(x, axis, op.cast(split, DType.INT64))


def _repeated(op: Op, x: Symbol) -> int | None:
    """The number that fills `x`, if ConstantOfShape or Expand made it from a known one."""
    node = op.graph.producer(x)
    value = op.fixed(node.operands[0]) if node and isinstance(node.operation, Expand) else None
    return int(value.item()) if value is not None and value.size == 1 else None


def _equal_parts(
    x: Symbol, axis: int, count: Size, width: Size, keeps_axis: bool
) -> TensorSequence:
    parts = reshaped(x, (*x.shape[:axis], count, *[width] * keeps_axis, *x.shape[axis + 1 :]))
    stack = moved(parts, axis, 0)
    if isinstance(count, int) and count <= _MOST_LISTED:
        return Listed(tuple(stack[i] for i in range(count)))
    return Stacked(stack)


def _listed(x: Symbol, axis: int, lengths: list[Size]) -> Listed:
    ends = list(itertools.accumulate(lengths, initial=0))
    if dims.differ(ends[-1], x.shape[axis]) or any(isinstance(n, int) and n < 0 for n in lengths):
        raise ShapeError(f"cannot split {x.shape[axis]} into parts of {format_shape(lengths)}")
    x = reshaped(x, shapes.with_size(x.shape, axis, ends[-1]))
    return Listed(tuple(sliced(x, axis, slice(a, b)) for a, b in itertools.pairwise(ends)))


@operator("Optional", takes_sequences=True)
def _optional(op: Op, value: OnnxValue | None = None) -> OnnxValue:
    op.unread.discard("type")  # wherever the value is there, it shows its type
    return value or Maybe()


@operator("OptionalHasElement", takes_sequences=True)
def _has_element(op: Op, optional: OnnxValue | None = None) -> Symbol:
    if isinstance(optional, Maybe):
        return optional.present or op.constant(False)
    return op.constant(optional is not None)


@operator("OptionalGetElement", takes_sequences=True)
def _get_element(op: Op, optional: OnnxValue) -> Symbol | TensorSequence | Appended:
    if not isinstance(optional, Maybe):
        return optional
    if optional.value is None:
        raise ShapeError("the optional is empty")
    return optional.value


def _tensor(value: OnnxValue) -> Symbol:
    if not isinstance(value, Symbol):
        raise DTypeError("expected a tensor, found a sequence or an optional")
    return value
