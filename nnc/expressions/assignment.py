"""Writes to tensors: `x[key] = value`, and operators such as `+=`.

Each ends in one `cmd_exec`, which refuses a read-only tensor, and reads all inputs before it writes
to one that overlaps them. An assignment that fails has written nothing.
"""

from __future__ import annotations

from typing import Any

from nnc.commands import elementwise
from nnc.commands.communication import data_transfer
from nnc.commands.framework.base import Command
from nnc.commands.indexing import scatter_nd
from nnc.commands.logic import where
from nnc.core import dims, shapes
from nnc.core.dims import Dim
from nnc.core.dtypes import DType
from nnc.core.errors import DTypeError, GraphError, OperandError, ShapeError
from nnc.core.shapes import format_shape
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec
from nnc.expressions import indexing, operators
from nnc.expressions.dispatch import graph_of
from nnc.expressions.promotion import convert, kind_of, result_type
from nnc.ir.shared import keeps_writes, mark_derived
from nnc.ir.symbols import Symbol

_copy, _scatter, _where = data_transfer(), scatter_nd(), where()


def assign(self: Tensor, key: Any, value: Any) -> None:
    """Writes `value` to `self[key]`, broadcast and converted to this tensor's dtype."""
    if graph_of((value, *(key if isinstance(key, tuple) else (key,)))) is not None:
        if not keeps_writes():
            raise GraphError(
                "a tensor cannot be assigned to with a symbol: build it with nnc.where"
            )
        value = _stand_in(value)
        key = tuple(map(_stand_in, key)) if isinstance(key, tuple) else _stand_in(key)
    if isinstance(value, Dim) or dims.mentioned(key):
        key, value = _traced_values((key, value))
    _require_writable(self)
    (value,) = convert([value], self.dtype, [self])
    mark_derived([value], [self])
    if isinstance(key, Tensor) and key.dtype is DType.BOOL and not value.ndim:
        # Filling needs no positions, which only the host could count.
        indexing.require_mask_shape(key, self.shape[: key.ndim])
        mask = key.to(self.device)[(..., *[None] * (self.ndim - key.ndim))]
        cmd_exec(_where, [mask, value.to(self.device), self], [self])
        return
    chosen = None if shapes.is_basic_index(key) else indexing.split(self, key)
    if not (chosen and chosen.indices):
        view = chosen.view if chosen else self[key]
        cmd_exec(_copy, [_broadcast(value, view.shape)], [view])
        return
    picked, place = chosen.index_shape, chosen.place
    others = [chosen.view.shape[axis] for axis in chosen.other_axes]
    updates = _broadcast(value.to(self.device), (*others[:place], *picked, *others[place:]))
    target, tuples = chosen.as_tuples()
    cmd_exec(_scatter, [target, tuples, indexing.moved(updates, place, len(picked), 0)], [target])


def _traced_values(entry: Any) -> Any:
    """Replaces named sizes by their values, which only a trace by `nnc.compile` has."""
    if isinstance(entry, tuple):
        return tuple(map(_traced_values, entry))
    if isinstance(entry, slice):
        return slice(*_traced_values((entry.start, entry.stop, entry.step)))
    if isinstance(entry, Dim) and isinstance(entry := dims.traced_value(entry), Dim):
        raise GraphError(f"a tensor cannot be assigned to with the named size {entry}")
    return entry


def _stand_in(x: Any) -> Any:
    return x.graph.stand_in(x) if isinstance(x, Symbol) else x


def _require_writable(x: Tensor) -> None:
    if not x.writable:
        raise OperandError("the tensor is read-only: write to a copy() of it")


def _broadcast(value: Tensor, shape: tuple[Any, ...]) -> Tensor:
    if value.shape == shape:
        return value
    if not value.shape:
        return value.expand(shape)
    if not shapes.broadcasts_to(value.shape, (1,) * (value.ndim - len(shape)) + shape):
        raise ShapeError(
            f"cannot assign a value of shape {format_shape(value.shape)} to elements of shape "
            f"{format_shape(shape)}"
        )
    return value[(0,) * (value.ndim - len(shape))].expand(shape)


def _in_place(
    sign: str, operator: operators.Binary, command: Command | None = None
) -> operators.Binary:
    """Makes an operator's in-place form. On floats, `command` computes it without a temporary."""

    def update(self: Tensor, other: Any) -> Any:
        if (
            command
            and isinstance(other, Tensor)
            and other.layout == self.layout
            and self.dtype.is_float
            and self.writable
        ):
            mark_derived([other], [self])
            return cmd_exec(command, [self, other], [self])[0]
        if isinstance(other, Symbol | Dim) and keeps_writes():
            other = _stand_in(other) if isinstance(other, Symbol) else dims.traced_value(other)
        if isinstance(other, Symbol | Dim) or not operators.is_operand(other):
            return NotImplemented  # Python then computes `self + other`, and rebinds the name
        _require_writable(self)
        dtype = self.dtype
        if command and dtype.is_float and result_type(self, other) is dtype:
            (operand,) = convert([other], dtype, [self])
            if shapes.broadcasts_to(operand.shape, self.shape):
                mark_derived([operand], [self])
                cmd_exec(command, [self, operand], [self])
                return self
        result = operator(self, other)
        if kind_of(result.dtype) > kind_of(dtype):
            raise DTypeError(
                f"`{sign}=` cannot store a result of {result.dtype} in a tensor of {dtype}: "
                f"write `x = x {sign} y`"
            )
        if result.shape != self.shape:
            raise ShapeError(
                f"`{sign}=` cannot store a result of shape {format_shape(result.shape)} in a "
                f"tensor of shape {format_shape(self.shape)}: write `x = x {sign} y`"
            )
        assign(self, ..., result)
        return self

    return update


add = _in_place("+", operators.add, elementwise.add())
subtract = _in_place("-", operators.subtract, elementwise.sub())
multiply = _in_place("*", operators.multiply, elementwise.mul())
divide = _in_place("/", operators.divide, elementwise.ewdiv())
floor_divide = _in_place("//", operators.floor_divide)
remainder = _in_place("%", operators.remainder)
power = _in_place("**", operators.power)
matmul = _in_place("@", operators.matmul)
and_ = _in_place("&", operators.and_)
or_ = _in_place("|", operators.or_)
xor = _in_place("^", operators.xor)
left_shift = _in_place("<<", operators.left_shift)
right_shift = _in_place(">>", operators.right_shift)
