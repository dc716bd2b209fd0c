"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import Flag, between, integer, margin
from nnc.commands.framework.registry import register
from nnc.core.dtypes import INDICES
from nnc.core.errors import ShapeError
from nnc.core.shapes import Shape, Spec, format_shape

__all__ = ["lstm"]

T = TypeVar("T")
_MOST_LAYERS = 1024


class CellWeights(NamedTuple, Generic[T]):
    """The weights of one layer in one direction, or their gradients."""

    w_ih: T
    w_hh: T
    b_ih: T | None = None
    b_hh: T | None = None
    w_hr: T | None = None


@register
class lstm(Forward):
    """A stack of LSTM layers, as `torch.nn.LSTM`.

    With `D` directions, hidden size `H` and `P = proj_size or H`, `x` is `[T, B, I]` and `y`
    `[T, B, D·P]`, or both have `B` first. `h0` and `hn` are `[num_layers·D, B, P]`, and `c0` and
    `cn` `[num_layers·D, B, H]`. Absent states are zeros.

    Weights come layer by layer, forward direction first: `w_ih [4H, in]`, `w_hh [4H, P]`, then
    `b_ih` and `b_hh [4H]` if `bias`, then `w_hr [P, H]` if `proj_size`. The gates are i, f, g, o.

    `lengths [B]`, each 1 to `T`, ends a sequence early: past its end `x` is not read and `y` is
    zero, and the reverse direction starts from its last step.
    """

    num_layers: Annotated[int, between(1, _MOST_LAYERS, integer)] = 1
    bias: Flag = True
    batch_first: Flag = False
    bidirectional: Flag = False
    proj_size: Annotated[int, margin] = 0
    inputs = "x, h0?, c0?, lengths?, weights..."
    outputs = "y, hn?, cn?"
    backward_reads = "dy, dhn?, dcn?, x, h0?, c0?, lengths?, weights..."
    no_gradient = "lengths"
    checks_values = True

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def variadic_count(self) -> int:
        return self.num_layers * self.directions * len(self._weight_names)

    @property
    def _weight_names(self) -> list[str]:
        return ["w_ih", "w_hh", *["b_ih", "b_hh"] * self.bias, *["w_hr"] * bool(self.proj_size)]

    def cells(self, weights: Sequence[T]) -> list[CellWeights[T]]:
        """Groups the weights by layer and direction, in the order of the states."""
        names = self._weight_names
        return [
            CellWeights(**dict(zip(names, weights[first:], strict=False)))
            for first in range(0, len(weights), len(names))
        ]

    def infer(
        self, x: Spec, h0: Spec | None, c0: Spec | None, lengths: Spec | None, weights: list[Spec]
    ) -> list[Spec]:
        dtype, cells = rules.common_dtype(x=x, h0=h0, c0=c0), self.cells(weights)
        if x.rank != 3:
            raise ShapeError(f"x must have rank 3, found {format_shape(x.shape)}")
        batch, gates = x.shape[0 if self.batch_first else 1], cells[0].w_ih.shape
        if len(gates) != 2 or (isinstance(gates[0], int) and gates[0] % 4):
            raise ShapeError(
                f"w_ih of layer 0 must have shape [4·H, I], found {format_shape(gates)}"
            )
        hidden = gates[0] // 4
        width = self.proj_size or hidden
        for index, cell in enumerate(cells):
            layer, reverse = divmod(index, self.directions)
            features = self.directions * width if layer else x.shape[2]
            expected: CellWeights[Shape] = CellWeights(
                (gates[0], features), (gates[0], width), gates[:1], gates[:1], (width, hidden)
            )
            for name in self._weight_names:
                title = f"{'reverse ' * reverse}{name} of layer {layer}"
                rules.require_spec(title, getattr(cell, name), Spec(getattr(expected, name), dtype))

        hn, cn = (Spec((len(cells), batch, size), dtype) for size in (width, hidden))
        rules.require_shape("h0", h0, hn.shape)
        rules.require_shape("c0", c0, cn.shape)
        if lengths:
            rules.common_dtype(INDICES, lengths=lengths)
            rules.require_shape("lengths", lengths, (batch,))
        return [Spec((*x.shape[:2], self.directions * width), dtype), hn, cn]

    def count_flops(self, known: Mapping[str, Any]) -> int:
        """Counts the matrix products, as if every sequence had the full length."""
        first, second, _ = known["x"].shape
        return int(2 * first * second * sum(w.size for w in known["weights"] if w.rank == 2))

    def implied_input(self, slot: str, known: Mapping[str, Any]) -> Spec | None:
        """Returns the spec of an absent initial state, which is zeros but still has a gradient."""
        _, hn, cn = self.infer(known["x"], None, None, None, known["weights"])
        return hn if slot == "h0" else cn
