"""`nnc.dimension`, which makes a size of a computed number."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, overload

from nnc import cmd
from nnc.core import dims
from nnc.core.dims import Dim, Size, terms
from nnc.core.dtypes import INTEGERS, Array, DType
from nnc.core.errors import DTypeError, ShapeError
from nnc.core.shapes import format_shape
from nnc.core.tensor import Tensor
from nnc.expressions.dispatch import apply
from nnc.expressions.signatures import operand, public
from nnc.ir.symbols import Symbol

# Limits a bound, so that its negative is an int64 too.
_LARGEST = 2**62


@overload
def dimension(x: Tensor | Array | int, /, name: str | None = None) -> int: ...
@overload
def dimension(x: Symbol | Dim, /, name: str | None = None) -> Dim: ...
@public
def dimension(x: Any, /, name: str | None = None) -> Size:
    """The one integer in `x` as a size: a number for a tensor, and a named dimension for a symbol.

    It must not be negative. Without `name`, the dimension is called "size_1" or the like.
    """
    if isinstance(x, Dim) and name is None:
        return x
    value = operand(x)
    _require_integer(value)
    if any(dims.differ(size, 1) for size in value.shape):
        raise ShapeError(f"a size must be one number, found shape {format_shape(value.shape)}")
    if isinstance(value, Tensor):
        if (size := int(value.item())) < 0:
            raise ShapeError(f"a size must not be negative, found {size}")
        return size
    command = cmd.dimension(value.graph.unused_dimension("size") if name is None else name)
    scalar = value.reshape(()) if value.ndim else value
    apply(command, scalar.astype(DType.INT64, copy=False))
    return terms.named(command.called)


def counted(count: Any, stem: str, name: str | None) -> Any:
    """Does what `dimension` does, with a default name that begins with `stem`."""
    is_unnamed = name is None and isinstance(count, Symbol)
    return dimension(count, count.graph.unused_dimension(stem) if is_unnamed else name)


def as_size(self: Symbol, may_be_negative: bool = False) -> Size:
    """An integer of rank 0 as a size, with one dimension for each sign that it may have."""
    if self.ndim:
        raise ShapeError(f"a size or a bound must have rank 0, found {self.spec}")
    if not may_be_negative:
        return shared_dimension(self, self.graph.symbol(self))
    _require_integer(self)
    key = self.graph.symbol(self)
    wide = self.astype(DType.INT64, copy=False).clip(-_LARGEST, _LARGEST)
    return shared_dimension(wide.clip(0), ("+", key)) - shared_dimension(
        (-wide).clip(0), ("-", key)
    )


def shared_dimension(number: Symbol, key: Hashable) -> Dim:
    """The dimension that an earlier call made for `key`, or else one for `number`."""
    graph = number.graph

    def define() -> Symbol:
        dimension(number)
        result: Symbol = graph.last_node.results[0]
        return result

    defined = graph.reuse(("dimension", key), define)
    return terms.named(graph.producer(defined).operation.called)


def _require_integer(x: Tensor | Symbol) -> None:
    if x.dtype not in INTEGERS:
        raise DTypeError(f"a size must be an integer, found {x.dtype}")
