"""Attention."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import Flag, finite, number, one_of, optional
from nnc.commands.framework.registry import register
from nnc.commands.framework.slots import Slot
from nnc.core import shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import DTypeError, OperandError, ShapeError
from nnc.core.shapes import Spec, format_shape

__all__ = ["scaled_dot_product_attention"]


@register
class scaled_dot_product_attention(Forward):
    """`softmax(scale·q·kᵀ + mask)·v`, with `scale = 1/√D` unless given.

    `q` is `[B, H, L, D]`, `k` is `[B, Hk, S, D]`, `v` is `[B, Hk, S, Dv]` and `y` is
    `[B, H, L, Dv]`, or all of them lack the head axis. With `Hk < H` this is grouped-query
    attention: each key head serves `H/Hk` consecutive query heads.

    `mask` broadcasts to the scores. A float mask is added to them, and a bool mask hides the keys
    where it is false. `is_causal` also hides the keys `j > i` from query `i`, or `j > i + S - L`
    with `causal_align="bottom_right"`. A key that a bool mask or causality hides may hold anything,
    but its value in `v` must be finite.

    The fifth input, `keep`, exists only if `fill` is given. It is bool and broadcasts like `mask`.
    Where it is false, `fill` replaces the score, before a float `mask` is added.

    `guard` chooses the queries whose weights become zeros where the softmax would be NaN.
    `"hidden"` chooses those that see no key. `"nan"` also chooses those that have a NaN or +inf
    score. `"none"` chooses none.

    Training leaves the parameters behind a mask alone, unless `wrt` names them. `learns_mask` has
    it train them like any others, as a learned position bias needs.
    """

    scale: Annotated[float | None, optional(finite)] = None
    is_causal: Flag = False
    causal_align: Annotated[
        Literal["top_left", "bottom_right"], one_of("top_left", "bottom_right")
    ] = "top_left"
    fill: Annotated[float | None, optional(number)] = None
    guard: Annotated[Literal["hidden", "nan", "none"], one_of("hidden", "nan", "none")] = "hidden"
    learns_mask: Flag = False
    inputs = "q, k, v, mask?, keep?"
    backward_reads = "dy, q, k, v, mask?, keep?"
    no_gradient = "keep"
    auxiliary = "mask"

    @property
    def untrained(self) -> str:
        return "" if self.learns_mask else self.auxiliary

    def input_slots(self, operand_count: int) -> tuple[Slot, ...]:
        """Omits `keep` without `fill`, so that the backward's positions stay as released."""
        return self.reads[:-1] if self.fill is None else self.reads

    def infer(self, q: Spec, k: Spec, v: Spec, mask: Spec | None, keep: Spec | None = None) -> Spec:
        if self.fill is not None and not keep:
            raise OperandError("fill needs the input keep, which says where it goes")
        if keep and keep.dtype is not DType.BOOL:
            raise DTypeError(f"keep must be bool, found {keep.dtype}")
        added = None if mask and mask.dtype is DType.BOOL and not keep else mask
        dtype = rules.common_dtype(q=q, k=k, v=v, mask=added)
        if q.rank not in (3, 4) or not q.rank == k.rank == v.rank:
            found = (
                f"q {format_shape(q.shape)}, "
                f"k {format_shape(k.shape)} and v {format_shape(v.shape)}"
            )
            raise ShapeError(f"q, k and v must all have rank 3 or all rank 4, found {found}")
        rules.require_shape("k", k, (q.shape[0], *k.shape[1:-1], q.shape[-1]))
        rules.require_shape("v", v, (*k.shape[:-1], v.shape[-1]))
        if q.rank == 4:
            _require_whole_groups(q.shape[1], k.shape[1])
        scores = (*q.shape[:-1], k.shape[-2])
        for name, each in (("mask", mask), ("keep", keep)):
            if each and not shapes.broadcasts_to(each.shape, scores):
                found = format_shape(each.shape)
                raise ShapeError(f"{name} must broadcast to {format_shape(scores)}, found {found}")
        return Spec((*q.shape[:-1], v.shape[-1]), dtype)

    def count_flops(self, known: Mapping[str, Any]) -> int:
        """Counts both matrix products, including the keys that a causal mask hides."""
        return int(2 * (known["q"].size + known["y"].size) * known["k"].shape[-2])

    def factor(self, depth: int) -> float:
        """Returns the scale that multiplies `q·kᵀ`."""
        return 1 / math.sqrt(max(depth, 1)) if self.scale is None else self.scale

    def reach(self, queries: int, keys: int) -> int:
        """Returns the causal offset: query `i` sees no key beyond `i + offset`."""
        if not self.is_causal:
            return keys
        return keys - queries if self.causal_align == "bottom_right" else 0


def _require_whole_groups(heads: Size, key_heads: Size) -> None:
    if not (isinstance(heads, int) and isinstance(key_heads, int)):
        return
    if heads % key_heads if key_heads else heads:
        raise ShapeError(f"the {key_heads} heads of k must divide the {heads} heads of q")
