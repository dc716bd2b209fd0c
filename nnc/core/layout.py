"""Strided layouts: how indices map to offsets, how views change that, and overlap tests."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nnc.core import shapes
from nnc.core.dims import Dim
from nnc.core.dtypes import Array, DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, format_shape
from nnc.core.traced import cached_unless_traced, length_of, sliced


class Layout(NamedTuple):
    """Shape, strides in elements, and dtype. A layout knows no address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @staticmethod
    def dense(shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> Layout:
        """A layout without gaps. `order` lists the axes, outermost first; row-major by default."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return Layout(tuple(shape), tuple(strides), dtype)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the largest stride to the smallest."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis])))

    @property
    def extent(self) -> tuple[int, int]:
        """The lowest offset that an element has, and one past the highest."""
        if 0 in self.shape:
            return 0, 0
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return sum(span for span in spans if span < 0), 1 + sum(span for span in spans if span > 0)

    @property
    def is_contiguous(self) -> bool:
        return _is_contiguous(self)

    @property
    def is_broadcast(self) -> bool:
        return any(size > 1 and not stride for size, stride in zip(*self[:2], strict=True))

    def same_places(self, other: Layout) -> bool:
        """Returns True if both layouts put each element at the same offset."""
        return (self.shape, self.dtype) == (other.shape, other.dtype) and all(
            size == 1 or a == b
            for size, a, b in zip(self.shape, self.strides, other.strides, strict=True)
        )

    def permute(self, axes: Sequence[int]) -> Layout:
        shape = tuple(self.shape[axis] for axis in axes)
        return Layout(shape, tuple(self.strides[axis] for axis in axes), self.dtype)

    def broadcast_to(self, shape: Sequence[int]) -> Layout:
        own = [0 if size == 1 else self.strides[axis] for axis, size in enumerate(self.shape)]
        return Layout(tuple(shape), (*[0] * (len(shape) - len(own)), *own), self.dtype)

    def select(self, key: object) -> tuple[Layout, int]:
        """The layout of `self[key]`, and the offset of its first element."""
        axes = zip(self.shape, self.strides, strict=True)
        shape, strides, offset = [], [], 0
        for entry in shapes.index_entries(key, len(self.shape)):
            size, stride = (1, 0) if entry is None else next(axes)
            if isinstance(entry, int):
                shapes.position_in(entry, size)
                offset += entry % size * stride
                continue
            if (part := entry) is None or part is shapes.WHOLE_AXIS:
                shape.append(size)
                strides.append(stride)
                continue
            if isinstance(part.start, Dim) or isinstance(part.stop, Dim):
                raise ShapeError(f"only a symbol can be sliced by a named size, found {part}")
            chosen = sliced(size, part)
            offset += chosen.start * stride if chosen else 0
            shape.append(length_of(chosen))
            strides.append(stride * chosen.step if shape[-1] > 1 else stride)
        return Layout(tuple(shape), tuple(strides), self.dtype), offset

    def reshape(self, shape: Sequence[int]) -> Layout | None:
        """Returns the layout of a row-major reshape, or None if that would need a copy."""
        if self.size <= 1:
            return Layout.dense(shape, self.dtype)
        axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
        strides: list[int] = []
        # The length and stride of the evenly spaced run that is being split into new axes.
        left, step = 1, 1
        for size in reversed(shape):
            while left % size:
                outer_size, outer_stride = axes.pop()
                if left == 1:
                    step = outer_stride
                elif outer_stride != left * step:
                    return None
                left *= outer_size
            strides.append(step)
            left, step = left // size, step * size
        return Layout(tuple(shape), tuple(reversed(strides)), self.dtype)

    def view(self, shape: object, offset: object, strides: object) -> tuple[Layout, int]:
        """The layout and offset that the arguments of `Tensor.view` describe."""
        sizes = shapes.concrete(shapes.as_shape(shape))
        corner = [shapes.whole(index, "an offset") for index in shapes.listed(offset)]
        per_axis = shapes.is_list(offset)
        if per_axis and len(corner) != len(self.shape):
            raise ShapeError(
                f"offset {format_shape(corner)} needs one index for each of {self.spec}"
            )
        start = sum(map(int.__mul__, corner, self.strides)) if per_axis else corner[0]
        if strides is not None:
            steps = tuple(shapes.whole(stride, "a stride") for stride in shapes.listed(strides))
        elif per_axis and len(sizes) == len(self.shape):
            steps = self.strides
        else:
            steps = Layout.dense(sizes, self.dtype).strides
        if len(steps) != len(sizes):
            raise ShapeError(
                f"strides {format_shape(steps)} do not match shape {format_shape(sizes)}"
            )
        if any(abs(step) > shapes.MAX_ELEMENTS for step in steps):
            raise ShapeError(f"strides {format_shape(steps)} are too large to address")
        return Layout(sizes, steps, self.dtype), start

    def require_within(self, offset: int, size: int) -> None:
        """Raises if a view at `offset` reaches outside a storage of `size` elements."""
        low, high = self.extent
        if offset + low < 0 or offset + high > size:
            raise ShapeError(
                f"a view of shape {format_shape(self.shape)} and "
                f"strides {format_shape(self.strides)} reaches "
                f"elements {offset + low} to {offset + high - 1} of a storage of {size}"
            )

    def overlaps_itself(self) -> bool:
        if self.size == 0:
            return False
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach:
                # Interleaved axes need not collide, so test exactly. Take the first axis on which
                # two colliding indices differ. Shifting both keeps the collision, so we may assume
                # that one is 0 on that axis, and that both are 0 on the axes before it.
                array = self._unbacked_array(0)
                rests = (array[(0,) * axis] for axis in range(array.ndim))
                return any(np.shares_memory(rest[:1], rest[1:]) for rest in rests)
            reach += (size - 1) * stride
        return False

    def overlaps(self, other: Layout, distance: int) -> bool:
        """Returns True if `other`, placed `distance` bytes further on, shares any byte."""
        return bool(np.shares_memory(self._unbacked_array(0), other._unbacked_array(distance)))

    def _unbacked_array(self, offset: int) -> Array:
        """Returns an array with this layout but no memory, for `np.shares_memory` alone to use."""
        itemsize = self.dtype.itemsize
        first = as_strided(_ANCHOR.view(f"u{itemsize}"), (2,), (offset,))[1:]
        return as_strided(first, self.shape, [stride * itemsize for stride in self.strides])


@cached_unless_traced(4096)
def _is_contiguous(layout: Layout) -> bool:
    return layout.size == 0 or layout.same_places(Layout.dense(layout.shape, layout.dtype))


_ANCHOR = np.zeros(8, np.uint8)
