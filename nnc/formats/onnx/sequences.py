"""ONNX's sequences and optionals, which a graph holds as tensors.

Where the import knows a sequence's length, it is only a list of symbols, and costs no node.
Otherwise its elements are stacked if they have one shape, or else flattened and joined.
An optional that is known to have a value is simply that value.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import BoundsError, DTypeError, ShapeError
from nnc.core.shapes import Shape
from nnc.expressions.elementwise import where
from nnc.formats.onnx.builder import Builder
from nnc.formats.onnx.diagnostics import DEPENDS_ON_DATA
from nnc.ir.symbols import Symbol

# The sizes that all the elements of a sequence share, with None for those that may differ.
Template: TypeAlias = "tuple[Size | None, ...]"


@dataclasses.dataclass(frozen=True, eq=False)
class Listed:
    items: tuple[Symbol, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Stacked:
    stack: Symbol


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    values: Symbol
    """The flattened elements, one after the other."""
    shapes: Symbol
    """A matrix with a row for each element."""
    template: Template


@dataclasses.dataclass(frozen=True, eq=False)
class Appended:
    """What one round of a loop appends to a sequence, on the assumption that it reads none of it.

    The loop can then stack these items, as it does its scan outputs.
    """

    position: int
    """The place of the sequence among the values that the loop carries."""
    loop: object
    items: tuple[Symbol, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Maybe:
    """An optional whose value, if it has one, counts only in the runs where `present` is true."""

    present: Symbol | None = None
    value: Symbol | TensorSequence | None = None


TensorSequence: TypeAlias = Listed | Stacked | Ragged
OnnxValue: TypeAlias = Symbol | TensorSequence | Appended | Maybe


class SequenceReadError(BaseException):
    """Tells a loop that its body does more than append to a sequence.

    It is no `Exception`, so that it passes the code that collects the errors of nodes.
    """

    def __init__(self, sequence: Appended) -> None:
        self.sequence = sequence


def as_sequence(value: OnnxValue) -> TensorSequence:
    if isinstance(value, Appended):
        raise SequenceReadError(value)
    if isinstance(value, Symbol | Maybe):
        found = "an optional" if isinstance(value, Maybe) else "a tensor"
        raise DTypeError(f"expected a sequence, found {found}")
    return value


def length_of(sequence: TensorSequence) -> Size:
    if isinstance(sequence, Listed):
        return len(sequence.items)
    return (sequence.stack if isinstance(sequence, Stacked) else sequence.shapes).shape[0]


def elements_of(sequence: TensorSequence) -> list[tuple[DType, Template]]:
    """Describes each element of a list, or all the elements of another sequence at once."""
    if isinstance(sequence, Listed):
        return [(item.dtype, item.shape) for item in sequence.items]
    if isinstance(sequence, Stacked):
        return [(sequence.stack.dtype, sequence.stack.shape[1:])]
    return [(sequence.values.dtype, sequence.template)]


def common(elements: Sequence[tuple[DType, Template]]) -> tuple[DType, Template]:
    dtypes, templates = zip(*elements, strict=True)
    if len(set(dtypes)) > 1:
        found = " and ".join(dict.fromkeys(dtypes))
        raise DTypeError(f"the elements of a sequence must have one dtype, found {found}")
    if len(set(map(len, templates))) > 1:
        raise ShapeError(
            "the elements of a sequence differ in rank, so its length and the positions in it "
            + DEPENDS_ON_DATA
        )
    columns = zip(*templates, strict=True)
    return dtypes[0], tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in columns)


def without_unknowns(template: Template) -> Shape:
    return tuple(0 if size is None else size for size in template)


class Sequences:
    """Adds the nodes that work on sequences."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self._size = builder, builder.computed.size

    def packed(
        self, sequence: TensorSequence, dtype: DType, template: Template
    ) -> Stacked | Ragged:
        """The sequence in the form that suits `template`, which must fit its elements."""
        if None not in template:
            if isinstance(sequence, Stacked):
                return sequence
            assert isinstance(sequence, Listed)
            stacks = [item[None] for item in sequence.items]
            return Stacked(self._joined(stacks, without_unknowns(template), dtype))
        if isinstance(sequence, Ragged):
            return dataclasses.replace(sequence, template=template)
        if isinstance(sequence, Stacked):
            stack = sequence.stack
            rows = self._integers(stack.shape[1:]).expand(stack.shape[0], len(template))
            return Ragged(_flat(stack), rows, template)
        table = [self._integers([item.shape]) for item in sequence.items]
        return Ragged(
            self._joined(list(map(_flat, sequence.items)), (), dtype),
            self._joined(table, (len(template),), DType.INT64),
            template,
        )

    def joined(self, *parts: TensorSequence) -> TensorSequence:
        """One sequence after the other."""
        parts = tuple(part for part in parts if elements_of(part))
        if len(lists := [part for part in parts if isinstance(part, Listed)]) == len(parts):
            return Listed(tuple(item for part in lists for item in part.items))
        dtype, template = common([each for part in parts for each in elements_of(part)])
        packed = [self.packed(part, dtype, template) for part in parts]
        if stacks := [part.stack for part in packed if isinstance(part, Stacked)]:
            return Stacked(self._joined(stacks, (), dtype))
        ragged = [part for part in packed if isinstance(part, Ragged)]
        values = self._joined([part.values for part in ragged], (), dtype)
        return Ragged(values, self._joined([part.shapes for part in ragged], (), dtype), template)

    def appended(self, sequence: OnnxValue, item: Symbol) -> OnnxValue:
        return self.extended(sequence, Listed((item,)))

    def extended(self, sequence: OnnxValue, more: TensorSequence | None = None) -> OnnxValue:
        """Like `joined`, but the first sequence may be one that a loop only appends to."""
        if more is None:
            return sequence
        if isinstance(sequence, Appended) and isinstance(more, Listed):
            return dataclasses.replace(sequence, items=sequence.items + more.items)
        return self.joined(as_sequence(sequence), more)

    def interleaved(self, stacks: Sequence[Symbol]) -> Stacked:
        """The first row of each stack, then the second of each, and so on."""
        if len(stacks) == 1:
            return Stacked(stacks[0])
        (rows, *row), joined = stacks[0].shape, self.concatenated(Listed(tuple(stacks)), 1, True)
        return Stacked(joined.reshape(rows * len(stacks), *row))

    def at(self, sequence: TensorSequence, position: Symbol) -> Symbol:
        position = self._builder.cast(position, DType.INT64).reshape(())
        if isinstance(sequence, Listed):
            if (number := self._known(sequence, position)) is not None:
                return sequence.items[_checked(number, len(sequence.items), 0)]
            sequence = self.packed(sequence, *common(elements_of(sequence)))
        if isinstance(sequence, Stacked):
            return self._select(sequence.stack, position)
        row = self._select(sequence.shapes, position)
        shape = [self._size(row[i]) if n is None else n for i, n in enumerate(sequence.template)]
        start = self._select(self._starts(sequence.shapes.prod(1)), position)
        return self._select(sequence.values, start + self._range(dims.product(shape))).reshape(
            shape
        )

    def split_at(
        self, sequence: TensorSequence, position: Symbol, skipped: int
    ) -> tuple[TensorSequence, TensorSequence]:
        """The elements before `position`, and those from `skipped` places after it."""
        position = self._builder.cast(position, DType.INT64).reshape(())
        if isinstance(sequence, Listed):
            if (number := self._known(sequence, position)) is not None:
                number = _checked(number, len(sequence.items), 1 - skipped)
                return Listed(sequence.items[:number]), Listed(sequence.items[number + skipped :])
            sequence = self.packed(sequence, *common(elements_of(sequence)))
        length = length_of(sequence)
        wrapped = where(position < 0, position + self._integers(length), position)
        wrapped = where(wrapped < 0, self._integers(length + 1), wrapped)
        # Looking the position up among the valid ones makes a run check it.
        valid = self._range(length + 1 - skipped)
        count = self._size(self._select(valid, wrapped))
        if isinstance(sequence, Stacked):
            return Stacked(sequence.stack[:count]), Stacked(sequence.stack[count + skipped :])
        values, table, template = sequence.values, sequence.shapes, sequence.template
        end, start = (self._size(table[:rows].prod(1).sum()) for rows in (count, count + skipped))
        return (
            Ragged(values[:end], table[:count], template),
            Ragged(values[start:], table[count + skipped :], template),
        )

    def concatenated(self, sequence: TensorSequence, axis: int, is_new_axis: bool) -> Symbol:
        if not (elements := elements_of(sequence)):
            raise ShapeError("the sequence is empty")
        axis = shapes.axis_of(axis, len(elements[0][1]) + is_new_axis)
        if isinstance(sequence, Listed):
            index = (*[slice(None)] * axis, None)
            items = [item[index] if is_new_axis else item for item in sequence.items]
            return items[0] if len(items) == 1 else self._builder.apply(cmd.concat(axis), *items)
        if isinstance(sequence, Ragged):
            table, summed = sequence.shapes, None if is_new_axis else axis
            # The row of zeros gives an empty sequence a greatest size. If the elements do not all
            # have that size, a run finds too few values to reshape.
            padded = self._joined(
                [table, self._integers([[0] * len(sequence.template)])], (), table.dtype
            )
            shape = [
                self._size(table[:, i].sum()) if i == summed
                else self._size(padded[:, i].max()) if size is None
                else size
                for i, size in enumerate(sequence.template)
            ]  # fmt: skip
            if not is_new_axis:
                values = sequence.values.reshape(dims.product(shape))
                if dims.product(shape[:axis]) != 1:
                    values = self._select(values, self._positions(table[:, axis], shape, axis))
                return values.reshape(shape)
            sequence = Stacked(sequence.values.reshape(table.shape[0], *shape))
        stack = moved(sequence.stack, 0, axis)
        before, after = stack.shape[:axis], stack.shape[axis:]
        return stack if is_new_axis else stack.reshape(*before, after[0] * after[1], *after[2:])

    def split(self, x: Symbol, axis: int, lengths: Symbol) -> Ragged:
        """Cuts `x` into parts whose number or lengths only a run can tell."""
        # A run checks here that the lengths add up.
        x = x.reshape(shapes.with_size(x.shape, axis, self._size(lengths.sum())))
        values = _flat(x)
        if dims.product(x.shape[:axis]) != 1:
            positions = self._positions(lengths, x.shape, axis)
            values = self._builder.apply(cmd.scatter_elements(0), values, positions, values)
        is_cut = self._integers([int(i == axis) for i in range(x.ndim)])
        table = self._integers(shapes.with_size(x.shape, axis, 0)) + lengths[:, None] * is_cut
        return Ragged(values, table, tuple(None if i == axis else n for i, n in enumerate(x.shape)))

    def _positions(self, lengths: Symbol, shape: Sequence[Size], axis: int) -> Symbol:
        """Where each number of a tensor lies among its flattened parts, which have `lengths`."""
        outer, inner = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
        widths, width = lengths * self._integers(inner), shape[axis] * inner
        starts = self._starts(widths)
        zeros, ones = self._integers(0).expand(width + 1), self._integers(1).expand(widths.shape)
        marks = self._builder.apply(
            cmd.scatter_elements(0, reduction="add"), zeros, starts + widths, ones
        )
        parts = self._builder.apply(cmd.cumsum(0), marks)[:width]
        first_row = self._select(starts, parts) * self._integers(outer - 1) + self._range(width)
        return _flat(first_row + self._range(outer)[:, None] * self._select(widths, parts))

    def _known(self, sequence: Listed, position: Symbol) -> int | None:
        """The value of a position. The import needs it if the elements cannot be packed."""
        values = self._builder.values
        if len({item.ndim for item in sequence.items}) != 1:
            what = "the position in a sequence that is empty, or whose elements differ in rank,"
            number = values.required(position, what)
        elif (known := values.if_known(position)) is None:
            return None
        else:
            number = known
        return None if number.dtype == object and sequence.items else int(number.item())

    def _joined(self, parts: Sequence[Symbol], row: Shape, dtype: DType) -> Symbol:
        """Concatenates along the first axis. `row` and `dtype` serve if there are no parts."""
        if not parts:
            return self._builder.constant(0, dtype).expand(0, *row)
        return parts[0] if len(parts) == 1 else self._builder.apply(cmd.concat(0), *parts)

    def _starts(self, lengths: Symbol) -> Symbol:
        return self._builder.apply(cmd.cumsum(0, exclusive=True), lengths)

    def _select(self, x: Symbol, indices: Symbol) -> Symbol:
        return self._builder.apply(cmd.index_select(0), x, indices)

    def _range(self, count: Size) -> Symbol:
        return self._builder.make(cmd.arange(), (count,), DType.INT64)

    def _integers(self, sizes: object) -> Symbol:
        return self._builder.constant(sizes, DType.INT64)


def moved(x: Symbol, source: int, target: int) -> Symbol:
    """Moves one axis. Both places count from the front."""
    order = [axis for axis in range(x.ndim) if axis != source]
    return x if source == target else x.permute([*order[:target], source, *order[target:]])


def _flat(x: Symbol) -> Symbol:
    return x if x.ndim == 1 else x.reshape(dims.product(x.shape))


def _checked(position: int, length: int, beyond: int) -> int:
    if not -length <= position < length + beyond:
        raise BoundsError(f"position {position} is outside a sequence of {length} elements")
    return position + length * (position < 0)
