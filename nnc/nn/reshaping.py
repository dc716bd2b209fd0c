"""Layers that change only the shape or the resolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.commands.framework.parameters import integer, list_of, one_of
from nnc.core import dims, shapes
from nnc.core.errors import ShapeError, error_context
from nnc.expressions.dispatch import apply
from nnc.nn.arguments import Sizes, check, described, operand, refuse, require_rank, reshape
from nnc.nn.module import Module

# For each of PyTorch's modes, that of the command and the ranks of its inputs.
_MODES: dict[str, tuple[Any, ...]] = {
    "nearest": ("nearest", 3, 4, 5),
    "nearest-exact": ("nearest_exact", 3, 4, 5),
    "linear": ("linear", 3),
    "bilinear": ("linear", 4),
    "trilinear": ("linear", 5),
    "bicubic": ("cubic", 4),
}


class Identity(Module):
    """Returns its input."""

    def __init__(self, *ignored: object, **also_ignored: object) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`, both included."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = check(self, "start_dim", start_dim, integer)
        self.end_dim = check(self, "end_dim", end_dim, integer)

    def forward(self, input: Any) -> Any:
        shape = (x := operand(input)).shape
        first, last = (shapes.axis_of(axis, x.ndim) for axis in (self.start_dim, self.end_dim))
        if first > last:
            raise ShapeError(f"Flatten: start_dim, axis {first}, lies after end_dim, axis {last}")
        return reshape(x, *shape[:first], dims.product(shape[first : last + 1]), *shape[last + 1 :])

    def extra_repr(self) -> str:
        return described(self, "start_dim", "end_dim")


class Unflatten(Module):
    """Splits the axis `dim` into several, of which one size may be -1."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim = check(self, "dim", dim, integer)
        self.unflattened_size = check(self, "unflattened_size", unflattened_size, list_of(integer))

    def forward(self, input: Any) -> Any:
        shape = (x := operand(input)).shape
        axis = shapes.axis_of(self.dim, x.ndim)
        parts = shapes.reshaped(shape[axis : axis + 1], self.unflattened_size)
        return reshape(x, *shape[:axis], *parts, *shape[axis + 1 :])

    def extra_repr(self) -> str:
        return described(self, "dim", "unflattened_size")


class Upsample(Module):
    """Resizes the spatial axes to `size`, or by `scale_factor`."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        refuse(self, recompute_scale_factor=recompute_scale_factor)
        self.size, self.scale_factor, self.align_corners = size, scale_factor, align_corners
        self.mode = check(self, "mode", mode, one_of(*_MODES))
        with error_context("Upsample"):
            self._command()

    def forward(self, input: Any) -> Any:
        require_rank(self, x := operand(input), *_MODES[self.mode][1:])
        return apply(self._command(), x)

    def extra_repr(self) -> str:
        return described(self, "size" if self.scale_factor is None else "scale_factor", "mode")

    def _command(self) -> Command:
        mode = _MODES[self.mode][0]
        return cmd.upsample(self.size, self.scale_factor, mode, bool(self.align_corners))
