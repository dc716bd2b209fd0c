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
from nnc.core.shapes import Spec, spell

__all__ = ["scaled_dot_product_attention"]


@register
class scaled_dot_product_attention(Forward):
    """`softmax(scale·q·kᵀ + mask)·v`, with `scale = 1/√D` unless given.

    `q` is `[B, H, L, D]`, `k` `[B, Hk, S, D]`, `v` `[B, Hk, S, Dv]` and `y` `[B, H, L, Dv]`, or all
    lack the head axis. Each key head serves a run of `H/Hk` query heads. `mask` broadcasts to the
    scores: a float one is added, and a bool one keeps its true entries. `is_causal` also hides the
    keys `j > i` from query `i`, or `j > i + S - L` if aligned to the bottom right. A key that
    is hidden by a bool or by causality may hold anything, but its value must be finite.

    Only with `fill` is there a fifth input, `keep`, which is bool and broadcasts like `mask`. Where
    it is false, `fill` replaces the score, before a float `mask` is added.

    `guard` says which queries get weights of zero where the softmax is NaN: with `"hidden"`, those
    that see no key; with `"nan"`, also those that have a NaN or +inf score; with `"none"`, none.
    """

    scale: Annotated[float | None, optional(finite)] = None
    is_causal: Flag = False
    causal_align: Annotated[
        Literal["top_left", "bottom_right"], one_of("top_left", "bottom_right")
    ] = "top_left"
    fill: Annotated[float | None, optional(number)] = None
    guard: Annotated[Literal["hidden", "nan", "none"], one_of("hidden", "nan", "none")] = "hidden"
    inputs = "q, k, v, mask?, keep?"
    backward_reads = "dy, q, k, v, mask?, keep?"
    no_gradient = "keep"
    auxiliary = "mask"

    def input_slots(self, operand_count: int) -> tuple[Slot, ...]:
        """`keep` has no position without `fill`, since callers of the backward count positions."""
        return self.reads[:-1] if self.fill is None else self.reads

    def infer(self, q: Spec, k: Spec, v: Spec, mask: Spec | None, keep: Spec | None = None) -> Spec:
        if self.fill is not None and not keep:
            raise OperandError("fill needs the input keep, which says where it goes")
        if keep and keep.dtype is not DType.BOOL:
            raise DTypeError(f"keep must be bool, found {keep.dtype}")
        added = None if mask and mask.dtype is DType.BOOL and not keep else mask
        dtype = rules.common_dtype(q=q, k=k, v=v, mask=added)
        if q.rank not in (3, 4) or not q.rank == k.rank == v.rank:
            found = f"q {spell(q.shape)}, k {spell(k.shape)} and v {spell(v.shape)}"
            raise ShapeError(f"q, k and v must all have rank 3 or all rank 4, found {found}")
        rules.require_shape("k", k, (q.shape[0], *k.shape[1:-1], q.shape[-1]))
        rules.require_shape("v", v, (*k.shape[:-1], v.shape[-1]))
        if q.rank == 4:
            _require_whole_groups(q.shape[1], k.shape[1])
        scores = (*q.shape[:-1], k.shape[-2])
        for name, each in (("mask", mask), ("keep", keep)):
            if each and not shapes.broadcasts_to(each.shape, scores):
                found = spell(each.shape)
                raise ShapeError(f"{name} must broadcast to {spell(scores)}, found {found}")
        return Spec((*q.shape[:-1], v.shape[-1]), dtype)

    def count_flops(self, known: Mapping[str, Any]) -> int:
        """Both products, with the keys that a causal mask hides."""
        return int(2 * (known["q"].size + known["y"].size) * known["k"].shape[-2])

    def factor(self, depth: int) -> float:
        """What the products of queries and keys are multiplied by."""
        return 1 / math.sqrt(max(depth, 1)) if self.scale is None else self.scale

    def reach(self, queries: int, keys: int) -> int:
        """Query `i` sees no key beyond `i + reach`."""
        if not self.is_causal:
            return keys
        return keys - queries if self.causal_align == "bottom_right" else 0


def _require_whole_groups(heads: Size, key_heads: Size) -> None:
    if not (isinstance(heads, int) and isinstance(key_heads, int)):
        return
    if heads % key_heads if key_heads else heads:
        raise ShapeError(f"the {key_heads} heads of k must divide the {heads} heads of q")
