"""`softmax(scale·q·kᵀ + mask)·v`, wherever its scale and masks were applied."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from nnc import cmd
from nnc.commands.base import Command
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import DType
from nnc.formats.onnx.idioms.matching import Matcher, is_learned, is_single
from nnc.graph.symbols import Kind, Symbol
from nnc.graph.views import Expand, Permute, Reshape

# Adding a score to this changes no bit of it, so filling it in and adding it are the same.
_ABSORBING = -1e30


@dataclass
class _Parts:
    """What was met on the way from the softmax back to `q` and `k`."""

    added: list[Symbol] = field(default_factory=list)
    fill: tuple[Symbol, Symbol, bool] | None = None
    """A condition, the value that replaces a score, and whether that is where it holds."""
    scale: float = 1
    scalings: list[tuple[Command, Symbol]] = field(default_factory=list)
    """Factors and divisors that are no literals, and so must stay nodes."""

    @property
    def masks(self) -> list[Symbol]:
        return [*self.added, *(self.fill[:2] if self.fill else ())]


def attention(matcher: Matcher, y: Symbol) -> Symbol | None:
    if len(mixed := matcher.inputs(y, cmd.gemm())) != 2 or y.ndim not in (3, 4):
        return None
    weights, v = _unguarded(matcher, mixed[0]), mixed[1]
    if matcher.operation(weights) is not cmd.softmax():
        return None
    parts = _Parts()
    scores = _unmasked(matcher, matcher.inputs(weights, cmd.softmax())[0], parts)
    if len(product := matcher.inputs(scores := _unscaled(matcher, scores, parts), cmd.gemm())) != 2:
        return None
    q, keys = (_unscaled(matcher, operand, parts) for operand in product)
    if not (_shapes_suit(q, keys, v, scores, parts.masks) and math.isfinite(parts.scale)):
        return None
    sources = [source for mask in parts.masks for source in matcher.ancestors(mask)]
    if is_learned(sources):
        return None

    apply = matcher.builder.apply
    for command, factor in parts.scalings:
        q = apply(command, q, factor)
    k, mask = _transposed(matcher, keys), _mask(matcher, parts)
    shared = _unrepeated(matcher, k), _unrepeated(matcher, v)
    k, v = shared if shared[0].shape[1] == shared[1].shape[1] else (k, v)
    result = apply(cmd.scaled_dot_product_attention(_scale(parts.scale, q)), q, k, v, mask)
    if mask and weights is mixed[0] and any(map(_may_be_infinite, sources)):
        # Where all is -inf, softmax gives NaN but the command zeros. `peak - peak` restores that.
        peak = apply(cmd.reduce_max(-1 if mask.ndim else None), mask)
        return apply(cmd.add(), result, apply(cmd.sub(), peak, peak))
    return result


def _unguarded(matcher: Matcher, weights: Symbol) -> Symbol:
    """Without the `where(is_blind, 0, p)` by which a query that sees no key gets zeros."""
    if choice := matcher.inputs(weights, cmd.where()):
        condition, zero, plain = choice
        if _tells_blindness(matcher, condition, plain) and matcher.scalar(zero) == 0:
            return plain if plain.spec == weights.spec else weights
    return weights


def _tells_blindness(matcher: Matcher, condition: Symbol, weights: Symbol) -> bool:
    """PyTorch asks `isnan(weights)`, and ONNX's own function `max(mask) == -inf`."""
    for peak, floor in matcher.either_way(condition, cmd.equal()):
        masks = matcher.inputs(peak, cmd.reduce_max([-1]))
        for scores in matcher.inputs(weights, cmd.softmax()):
            for product, mask in matcher.either_way(scores, cmd.add()):
                if mask in masks and matcher.inputs(product, cmd.gemm()):
                    return matcher.literal(floor) == -math.inf
    return weights in matcher.inputs(condition, cmd.isnan())


def _unmasked(matcher: Matcher, scores: Symbol, parts: _Parts) -> Symbol:
    while terms := matcher.inputs(scores, cmd.add()):
        leads_to_product = any(
            matcher.inputs(s, cmd.gemm()) for s in matcher.ancestors(terms[0], 4)
        )
        scores, mask = terms if leads_to_product else terms[::-1]
        parts.added.append(mask)
    if choice := matcher.inputs(scores, cmd.where()):
        condition, *branches = choice
        for is_first, (value, kept) in ((True, branches), (False, branches[::-1])):
            if (matcher.literal(value) or 0) <= _ABSORBING:
                parts.fill = condition, value, is_first
                return kept
    return scores


def _unscaled(matcher: Matcher, x: Symbol, parts: _Parts) -> Symbol:
    while True:
        steps: list[tuple[Command, Symbol, Symbol]]
        steps = [(cmd.mul(), *pair) for pair in matcher.either_way(x, cmd.mul())]
        if len(quotient := matcher.inputs(x, cmd.ewdiv())) == 2:
            steps = [(cmd.ewdiv(), quotient[0], quotient[1])]
        step = next((s for s in steps if is_single(s[2]) and s[1].spec == x.spec), None)
        if step is None:
            return x
        command, x, factor = step
        if number := matcher.literal(factor):
            parts.scale *= number if command is cmd.mul() else 1 / number
        else:
            parts.scalings.append((command, factor))


def _shapes_suit(q: Symbol, keys: Symbol, v: Symbol, scores: Symbol, masks: list[Symbol]) -> bool:
    """Matrix products and sums broadcast in more ways than the command does."""

    def match(a: Size, b: Size) -> bool:
        # Where two names turn out to differ, the command refuses when the plan is specialised.
        return a == b or (1 not in (a, b) and (isinstance(a, Dim) or isinstance(b, Dim)))

    if not q.ndim == keys.ndim == v.ndim or any(mask.ndim > q.ndim for mask in masks):
        return False
    batches = (zip(q.shape[:-2], other.shape, strict=False) for other in (keys, v))
    spans = (zip(mask.shape[::-1], scores.shape[::-1], strict=False) for mask in masks)
    return all(match(*pair) for pairs in batches for pair in pairs) and all(
        size == 1 or match(size, full) for pairs in spans for size, full in pairs
    )


def _transposed(matcher: Matcher, keys: Symbol) -> Symbol:
    """`keys` with its last two axes swapped, by undoing the model's own swap where possible."""
    order = [*range(keys.ndim - 2), keys.ndim - 1, keys.ndim - 2]
    for source in matcher.inputs(keys, Permute):
        order = [matcher.operation(keys).axes[axis] % keys.ndim for axis in order]
        return source if order == sorted(order) else source.permute(order)
    # One exporter merges batch and heads for the swap, which would take a copy.
    for swapped in matcher.inputs(keys, Reshape):
        if matcher.operation(swapped) == Permute((0, 2, 1)):
            (merged,) = matcher.inputs(swapped, Permute)
            for k in matcher.inputs(merged, Reshape):
                is_same = k.shape == tuple(keys.shape[axis] for axis in order)
                if is_same and k.shape[-2:] == merged.shape[1:]:
                    return k
    return keys.permute(order)


def _unrepeated(matcher: Matcher, x: Symbol) -> Symbol:
    """Without the repeats by which a head of keys or values serves a run of query heads."""
    for repeated in matcher.inputs(x, Reshape) if x.ndim == 4 else ():
        for single in matcher.inputs(repeated, Expand) if repeated.ndim == 5 else ():
            batch, heads, _, *rows = repeated.shape
            merges_heads = [x.shape[0], *x.shape[2:]] == [batch, *rows]
            if merges_heads and single.shape == (batch, heads, 1, *rows):
                return single[:, :, 0]
    return x


def _mask(matcher: Matcher, parts: _Parts) -> Symbol | None:
    builder, terms = matcher.builder, parts.added[::-1]
    if parts.fill:
        condition, value, is_first = parts.fill
        branches = [value, builder.constant(0, value.dtype)]
        terms.insert(0, builder.apply(cmd.where(), condition, *branches[:: 1 if is_first else -1]))
    return functools.reduce(functools.partial(builder.apply, cmd.add()), terms) if terms else None


def _scale(scale: float, q: Symbol) -> float | None:
    """None for the default, which a model has only after rounding."""
    depth, tolerance = q.shape[-1], 0 if q.dtype is DType.FLOAT64 else 2**-22
    is_usual = isinstance(depth, int) and math.isclose(scale * depth**0.5, 1, rel_tol=tolerance)
    return None if is_usual else scale


def _may_be_infinite(source: Symbol) -> bool:
    """Masks made of integers and finite constants, as in `(1 - mask) * lowest`, are finite."""
    if not source.dtype.is_float:
        return False
    if source.variable:
        return not np.isfinite(source.variable.tensor.numpy()).all()
    return source.kind is Kind.INPUT
