"""Attention."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from nnc.commands import rules
from nnc.commands.base import Forward
from nnc.commands.parameters import Flag, finite, one_of, optional
from nnc.commands.registry import register
from nnc.core import shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import ShapeError
from nnc.core.shapes import Spec, spell

__all__ = ["scaled_dot_product_attention"]


@register
class scaled_dot_product_attention(Forward):
    """`softmax(scale·q·kᵀ + mask)·v`, with `scale = 1/√D` unless given.

    `q` is `[B, H, L, D]`, `k` `[B, Hk, S, D]`, `v` `[B, Hk, S, Dv]` and `y` `[B, H, L, Dv]`, or all
    lack the head axis. Each key head serves a run of `H/Hk` query heads. `mask` broadcasts to the
    scores: a float one is added, and a bool one keeps its true entries. `is_causal` also hides the
    keys `j > i` from query `i`, or `j > i + S - L` if aligned to the bottom right. A query that
    sees no key gives zeros.
    """

    scale: Annotated[float | None, optional(finite)] = None
    is_causal: Flag = False
    causal_align: Annotated[
        Literal["top_left", "bottom_right"], one_of("top_left", "bottom_right")
    ] = "top_left"
    inputs = "q, k, v, mask?"
    backward_reads = "dy, q, k, v, mask?"
    no_gradient = "mask"

    def infer(self, q: Spec, k: Spec, v: Spec, mask: Spec | None) -> Spec:
        added = None if mask and mask.dtype is DType.BOOL else mask
        dtype = rules.common_dtype(q=q, k=k, v=v, mask=added)
        if q.rank not in (3, 4) or not q.rank == k.rank == v.rank:
            found = f"q {spell(q.shape)}, k {spell(k.shape)} and v {spell(v.shape)}"
            raise ShapeError(f"q, k and v must all have rank 3 or all rank 4, found {found}")
        rules.require_shape("k", k, (q.shape[0], *k.shape[1:-1], q.shape[-1]))
        rules.require_shape("v", v, (*k.shape[:-1], v.shape[-1]))
        if q.rank == 4:
            _require_whole_groups(q.shape[1], k.shape[1])
        scores = (*q.shape[:-1], k.shape[-2])
        if mask and not shapes.broadcasts_to(mask.shape, scores):
            raise ShapeError(f"mask must broadcast to {spell(scores)}, found {spell(mask.shape)}")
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
