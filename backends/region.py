"""Regions: the tensors of planning, which have a layout but no address yet."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import final

from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.core.shapes import Index


@final
class Region:
    """A strided view of a numbered buffer, whose address comes only when the steps run.

    This is no dataclass, since `import nnc` would take 2 ms longer with one.
    """

    __slots__ = ("buffer", "layout", "offset")

    def __init__(self, buffer: int, offset: int, layout: Layout) -> None:
        """`offset` is in bytes."""
        self.buffer, self.offset, self.layout = buffer, offset, layout

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and self._key() == other._key()

    def __hash__(self) -> int:
        """Few regions of a command share a buffer, and the rest may be traced numbers."""
        return self.buffer

    def __repr__(self) -> str:
        return f"Region{self._key()}"

    def _key(self) -> tuple[int, int, Layout]:
        return self.buffer, self.offset, self.layout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.layout.strides

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def rank(self) -> int:
        return len(self.layout.shape)

    @property
    def size(self) -> int:
        return self.layout.size

    def shape_reduced(self, axes: Collection[int]) -> tuple[int, ...]:
        """The shape with size 1 on `axes`, which may be negative."""
        reduced = {axis % self.rank for axis in axes}
        return tuple(1 if axis in reduced else size for axis, size in enumerate(self.shape))

    def viewed(self, layout: Layout, start: int = 0) -> Region:
        return Region(self.buffer, self.offset + start * self.dtype.itemsize, layout)

    def strided(self, shape: Sequence[int], strides: Sequence[int], start: int = 0) -> Region:
        return self.viewed(Layout(tuple(shape), tuple(strides), self.dtype), start)

    def __getitem__(self, key: Index) -> Region:
        return self.viewed(*self.layout.select(key))

    def along(self, axis: int, start: int, stop: int) -> Region:
        """The part from `start` to `stop` on one axis."""
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return self.strided(shape, self.strides, start * self.strides[axis])

    def flipped(self, *axes: int) -> Region:
        return self[tuple(slice(None, None, -1 if a in axes else 1) for a in range(self.rank))]

    def permute(self, axes: Sequence[int]) -> Region:
        return self.viewed(self.layout.permute(axes))

    def broadcast_to(self, shape: Sequence[int]) -> Region:
        return self.viewed(self.layout.broadcast_to(shape))

    def reshape(self, shape: Sequence[int]) -> Region:
        """Reshapes without a copy, so it suits only changes such as splitting or adding an axis."""
        layout = self.layout.reshape(shape)
        assert layout is not None
        return self.viewed(layout)

    def reinterpreted(self, dtype: DType) -> Region:
        """The same bits as another dtype of the same width."""
        return self.viewed(self.layout._replace(dtype=dtype))
