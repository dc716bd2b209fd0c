"""Attention, with all of its scores at once."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from nnc import cmd
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.sums import sum_into, total
from nnc.core.dtypes import Array

Attention: TypeAlias = cmd.scaled_dot_product_attention


def _grouped(x: Array, k: Array) -> Array:
    """Views `x` as [batch, key head, query head within its group, position, feature]."""
    if x.ndim == 3:
        return x[:, None, None]
    return x.reshape(len(x), k.shape[1], x.shape[1] // max(k.shape[1], 1), *x.shape[2:])


class _Softmax:
    """The attention weights, grouped by key head. Last keys that no query can see are left out."""

    def __init__(
        self,
        command: Attention,
        q: Array,
        k: Array,
        mask: Array | None,
        keep: Array | None = None,
    ) -> None:
        queries, keys = q.shape[-2], k.shape[-2]
        offset = command.reach(queries, keys)
        self.count = min(queries + offset, keys)

        def per_score(x: Array | float) -> Array:
            return _grouped(np.broadcast_to(x, (*q.shape[:-1], keys)), k)[..., : self.count]

        if mask is not None and mask.dtype == bool:
            keep, mask = mask, None
        self.is_kept = per_score(True if keep is None else keep)
        self.is_visible = np.tri(queries, self.count, offset, bool)
        scores = command.factor(q.shape[-1]) * (_grouped(q, k) @ _grouped(k, k).mT)
        fill = -np.inf if command.fill is None else command.fill
        scores = np.where(self.is_kept, scores[..., : self.count], fill)
        scores = np.where(self.is_visible, scores + per_score(0 if mask is None else mask), -np.inf)
        maxima = scores.max(-1, keepdims=True, initial=-np.inf)
        exponentials = np.exp(scores - maxima)
        guards = {"hidden": maxima == -np.inf, "nan": ~np.isfinite(maxima), "none": False}
        self.is_guarded = guards[command.guard]
        softmax = exponentials / total(exponentials, [scores.ndim - 1])
        self.weights = np.where(self.is_guarded, 0, softmax)


def _finite_or_zero(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0)


@forward(cmd.scaled_dot_product_attention)
def _attention(command: Attention, q: Array, k: Array, v: Array, y: Array, **masks: Array) -> None:
    softmax = _Softmax(command, q, k, **masks)
    result = softmax.weights @ _grouped(v, k)[..., : softmax.count, :]
    _grouped(y, k)[...] = np.where(softmax.is_guarded & (command.guard == "hidden"), 0, result)


@backward(cmd.scaled_dot_product_attention)
def _attention_backward(
    command: Attention,
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    dq: Array | None,
    dk: Array | None,
    dv: Array | None,
    dmask: Array | None,
    keep: Array | None = None,
    dkeep: None = None,
) -> None:
    softmax = _Softmax(command, q, k, mask, keep)
    weights, dy = softmax.weights, _grouped(dy, k)

    def visible(x: Array) -> Array:
        return _grouped(x, k)[..., : softmax.count, :]

    dweights = dy @ visible(v).mT
    dscores = weights * (dweights - total(weights * dweights, [weights.ndim - 1]))
    dscores = np.where(softmax.is_visible, dscores, 0)
    if dmask is not None:
        every = np.zeros((*q.shape[:-1], k.shape[-2]))
        _grouped(every, k)[..., : softmax.count] = dscores
        sum_into(dmask, every)
    # A hidden score's gradient of 0 must not turn into NaN at a key or query that is not finite.
    dproducts = command.factor(q.shape[-1]) * np.where(softmax.is_kept, dscores, 0)
    if dq is not None:
        _grouped(dq, k)[...] = dproducts @ _finite_or_zero(visible(k))
    products = dproducts.mT @ _finite_or_zero(_grouped(q, k))
    for gradient, terms in ((dk, products), (dv, weights.mT @ dy)):
        if gradient is not None:
            gradient[...] = 0
            sum_into(visible(gradient), terms)
