"""Views: operations that give a value another shape or strides, without copying it.

The offsets and strides of a view count elements in logical row-major order, so its meaning does
not depend on the layout that the scheduler chooses for its source.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self

from nnc.commands.framework.operation import Operation, Sizes, Specs, Wanted
from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.errors import OperandError, ShapeError
from nnc.core.layout import Layout
from nnc.core.shapes import IndexEntry, Shape, Spec, format_shape


@dataclasses.dataclass(frozen=True)
class View(Operation):
    is_view: ClassVar[Literal[True]] = True

    @property
    def forward(self) -> Self:
        return self

    @functools.cached_property
    def text(self) -> str:
        """A hashable key for this view. The view itself is none, since it may hold slices."""
        return repr(self)

    @functools.cached_property
    def size_names(self) -> frozenset[str]:
        return dims.names(self._fields())

    @property
    def names_sizes(self) -> bool:
        return dims.mentioned(self._fields())

    def sized(self, sizes: Sizes) -> View:
        """This view with its named dimensions replaced."""
        return type(self)(*dims.substitute(self._fields(), sizes))

    def in_mode(self, training: bool) -> Self:
        return self

    def infer_node(
        self, inputs: Specs, outputs: Wanted | None, sizes: Sizes
    ) -> tuple[Specs, Specs]:
        if len(inputs) != 1 or inputs[0] is None or (outputs is not None and outputs != [True]):
            raise OperandError(f"{self.name} takes one input and the name of one output")
        return inputs, [Spec(self.shape_of(inputs[0], sizes), inputs[0].dtype)]

    def serialise(self) -> tuple[str, dict[str, Any]]:
        """The name that graph files use for this view, and its arguments other than defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        name = next(name for name, kind in VIEWS.items() if kind is type(self))
        return name, {field.name: value for field, value in values if value != field.default}

    def shape_of(self, source: Spec, sizes: Sizes) -> Shape:
        """Checks that this view applies to `source`, and returns the shape of the result."""
        raise NotImplementedError

    def apply(self, source: Layout, sizes: Sizes) -> tuple[Layout, int] | None:
        """The view's layout and offset, or None if the source must be made row-major first."""
        raise NotImplementedError

    def _fields(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def _normalise(self, field: str, convert: Callable[[Any], object]) -> None:
        object.__setattr__(self, field, convert(getattr(self, field)))


@dataclasses.dataclass(frozen=True)
class Reshape(View):
    name = "reshape"
    shape: Any
    """Sizes, of which one may be -1."""

    def __post_init__(self) -> None:
        self._normalise("shape", _sizes)

    def shape_of(self, source: Spec, sizes: Sizes) -> Shape:
        return shapes.reshaped(source.shape, dims.substitute(self.shape, sizes))

    def apply(self, source: Layout, sizes: Sizes) -> tuple[Layout, int] | None:
        shape = dims.substitute(self.shape, sizes)
        # This runs for every new size, so the usual case goes without the general checks.
        if not (0 < math.prod(shape) == source.size and min(shape, default=1) > 0):
            shape = shapes.concrete(shapes.reshaped(source.shape, shape))
        layout = source.reshape(shape)
        return layout and (layout, 0)

    def is_identity(self, x: Spec) -> bool:
        return bool(self.shape == x.shape)


@dataclasses.dataclass(frozen=True)
class Permute(View):
    name = "permute"
    axes: Any

    def __post_init__(self) -> None:
        self._normalise(
            "axes", lambda axes: tuple(shapes.whole(a, "an axis") for a in shapes.listed(axes))
        )

    def shape_of(self, source: Spec, sizes: Sizes) -> Shape:
        return tuple(source.shape[axis] for axis in shapes.permutation(self.axes, source.rank))

    def apply(self, source: Layout, sizes: Sizes) -> tuple[Layout, int]:
        return source.permute(shapes.permutation(self.axes, len(source.shape))), 0


@dataclasses.dataclass(frozen=True)
class Expand(View):
    name = "expand"
    shape: Any
    """What the source is broadcast with, as in NumPy."""

    def __post_init__(self) -> None:
        self._normalise("shape", shapes.as_shape)

    def shape_of(self, source: Spec, sizes: Sizes) -> Shape:
        return shapes.expanded(source.shape, dims.substitute(self.shape, sizes))

    def apply(self, source: Layout, sizes: Sizes) -> tuple[Layout, int]:
        return source.broadcast_to(shapes.concrete(self.shape_of(source.spec, sizes))), 0

    def is_identity(self, x: Spec) -> bool:
        if self.names_sizes:  # a name that differs from the source's is checked in each run
            pairs = zip(self.shape[::-1], x.shape[::-1], strict=False)
            return len(self.shape) <= x.rank and all(size in (1, own) for size, own in pairs)
        return shapes.broadcast(x.shape, self.shape) == x.shape


@dataclasses.dataclass(frozen=True)
class Slice(View):
    name = "slice"
    index: Any
    """A tuple of integers, slices, `...` and None, as in NumPy. A slice's ends may be named."""

    def __post_init__(self) -> None:
        self._normalise("index", lambda index: index if isinstance(index, tuple) else (index,))

    def shape_of(self, source: Spec, sizes: Sizes) -> Shape:
        remaining = iter(source.shape)
        shape: list[Size] = []
        for entry in shapes.index_entries(dims.substitute(self.index, sizes), source.rank):
            if isinstance(entry, int):
                shapes.position_in(entry, next(remaining))
            else:
                shape.append(1 if entry is None else shapes.slice_length(entry, next(remaining)))
        return shapes.checked(tuple(shape))

    def apply(self, source: Layout, sizes: Sizes) -> tuple[Layout, int]:
        return source.select(dims.substitute(self.index, sizes))

    def is_identity(self, x: Spec) -> bool:
        return all(entry == slice(None) for entry in shapes.index_entries(self.index, x.rank))

    def serialise(self) -> tuple[str, dict[str, Any]]:
        return "slice", {"index": ", ".join(map(_format_index_entry, self.index))}

    def placement(self, source: Shape) -> tuple[Shape, Size]:
        """The strides and offset of this view in a row-major source."""
        axes = zip(source, _row_major(source), strict=True)
        strides: list[Size] = []
        offset: Size = 0
        for entry in shapes.index_entries(self.index, len(source)):
            size, stride = (1, 0) if entry is None else next(axes)
            if isinstance(entry, int):
                offset += shapes.position_in(entry, size) * stride
            else:
                part = entry or slice(None)
                offset += shapes.slice_ends(part, size)[0] * stride
                strides.append(_bounded_step(part, size) * stride)
        return tuple(strides), offset


@dataclasses.dataclass(frozen=True)
class Strided(View):
    """The arguments of `Tensor.view`, in which sizes may be named."""

    name = "view"
    shape: Any
    offset: Any = 0
    strides: Any = None

    def __post_init__(self) -> None:
        self._normalise("shape", shapes.as_shape)
        self._normalise("offset", _sizes if shapes.is_list(self.offset) else shapes.as_size)
        self._normalise("strides", lambda strides: None if strides is None else _sizes(strides))

    def shape_of(self, source: Spec, sizes: Sizes) -> Shape:
        shape, offset, strides = self._arguments(sizes)
        numbers = (*source.shape, *shape, *shapes.listed(offset), *(strides or ()))
        if all(isinstance(number, int) for number in numbers):
            self.apply(Layout.dense(shapes.concrete(source.shape), source.dtype), sizes)
        elif isinstance(offset, tuple) and len(offset) != source.rank:
            raise ShapeError(f"offset {format_shape(offset)} needs one index for each of {source}")
        elif strides is not None and len(strides) != len(shape):
            raise ShapeError(
                f"strides {format_shape(strides)} do not match shape {format_shape(shape)}"
            )
        return shapes.checked(shape)

    def apply(self, source: Layout, sizes: Sizes) -> tuple[Layout, int] | None:
        if not source.is_contiguous:
            return None
        layout, start = Layout.dense(source.shape, source.dtype).view(*self._arguments(sizes))
        layout.require_within(start, source.size)
        return layout, start

    def placement(self, source: Shape) -> tuple[Shape, Size]:
        """The strides and offset of this view in a row-major source."""
        offset, strides, steps = self.offset, self.strides, _row_major(source)
        if isinstance(offset, tuple):
            offset = sum(index * step for index, step in zip(offset, steps, strict=True))
            strides = steps if strides is None and len(source) == len(self.shape) else strides
        return _row_major(self.shape) if strides is None else strides, offset

    def _arguments(self, sizes: Sizes) -> tuple[Any, ...]:
        return tuple(dims.substitute((self.shape, self.offset, self.strides), sizes))


VIEWS: Mapping[str, type[View]] = {
    "reshape": Reshape,
    "permute": Permute,
    "expand": Expand,
    "slice": Slice,
    "strided": Strided,
}
IDENTITY = Slice(...)
"""Gives a value a second name."""


def _format_index_entry(entry: IndexEntry) -> str:
    if entry is None or entry is ...:
        return "None" if entry is None else "..."
    bounds = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else (entry,)
    texts = ("" if bound is None else str(shapes.as_size(bound, "an index")) for bound in bounds)
    return ":".join(texts).removesuffix(":")


def _row_major(shape: Shape) -> Shape:
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


def _bounded_step(part: slice, size: Size) -> Size:
    """Clamps a slice's step to the size of its axis, since a huge one could overflow a stride."""
    step: int = part.step or 1
    return step if abs(step) == 1 else dims.smaller(abs(step), size) * (1 if step > 0 else -1)


def _sizes(value: object) -> Shape:
    return tuple(map(shapes.as_size, shapes.listed(value)))
