"""Matches `softmax(scale·q·kᵀ + mask)·v`, wherever the exporter applied the scale and the masks."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.core import dims
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import DType
from nnc.core.errors import ShapeError
from nnc.formats.onnx.builder import Builder
from nnc.formats.onnx.converter import Op
from nnc.formats.onnx.patterns import casts
from nnc.formats.onnx.patterns.matching import PatternMatcher, is_learned, is_scalar
from nnc.ir.symbols import Symbol
from nnc.ir.views import Expand, Permute, Reshape

# A `where` counts as a mask if it replaces scores with a number at least this low.
_MASK_THRESHOLD = -1e30
_PROBE_SIZES = (2, 1009)


@dataclass
class _Match:
    """The masks, scales and guards found on the way back from the weights to `q` and `k`."""

    zeroes_nan: bool = False
    """True if NaN weights are replaced by zeros."""
    zeroes_hidden: bool = False
    """True if a query gets weights of zero where all its scores are -inf."""
    guarding_mask: Symbol | None = None
    """A query gets weights of zero if its row of this mask is all -inf."""
    added: list[Symbol] = field(default_factory=list)
    fill: tuple[Symbol, Symbol, bool] | None = None
    """A masking `where`: its condition, its fill value, and True if it fills where that holds."""
    scale: float = 1
    scalings: list[tuple[Command, Symbol]] = field(default_factory=list)
    """Factors and divisors that are not literals, and so must remain nodes."""

    @property
    def masks(self) -> list[Symbol]:
        return [*self.added, *(self.fill[:2] if self.fill else ())]


def attention(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    if len(mixed := matcher.inputs(y, cmd.gemm())) != 2 or y.ndim not in (3, 4):
        return None
    parts = _Match()
    weights, v = _strip_guard(matcher, mixed[0], parts), mixed[1]
    command, logits = casts.around(matcher, weights) or (cmd.softmax(), None)
    logits = logits or next(iter(matcher.inputs(weights, command)), None)
    if command is not cmd.softmax() or not logits:
        return None
    scores = _strip_masks(matcher, logits, parts)
    scores = _strip_scales(matcher, scores, parts)
    if len(product := matcher.inputs(scores, cmd.gemm())) != 2:
        return None
    q, keys = (_strip_scales(matcher, operand, parts) for operand in product)
    if not (_shapes_fit(q, keys, v, scores, parts.masks) and math.isfinite(parts.scale)):
        return None
    if parts.guarding_mask and parts.fill:  # both would need the command's one `keep`
        return None

    for scaling, factor in parts.scalings:
        q = matcher.builder.apply(scaling, q, factor)
    operands = _broadcast(matcher, q, _transposed(matcher, keys), v, y, weights.shape[-1])
    return _emit(matcher, parts, *operands)


def grouped_query_attention(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Matches ONNX's own Attention operator on keys and values whose heads are repeated."""
    node = matcher.producer(y)
    if not node or not isinstance(node.operation, cmd.scaled_dot_product_attention):
        return None
    q, k, v, *masks = node.inputs
    shared = k and v and _grouped(matcher, k, v)
    return matcher.builder.apply(node.operation, q, *shared, *masks) if shared else None


def _emit(matcher: PatternMatcher, parts: _Match, q: Symbol, k: Symbol, v: Symbol) -> Symbol:
    builder, apply = matcher.builder, matcher.builder.apply
    command = cmd.scaled_dot_product_attention(
        _scale(parts.scale, q),
        guard="nan" if parts.zeroes_nan else "hidden" if parts.zeroes_hidden else "none",
        learns_mask=is_learned(each for mask in parts.masks for each in matcher.ancestors(mask)),
    )
    terms = parts.added[::-1]
    bias = functools.reduce(functools.partial(apply, cmd.add()), terms) if terms else None
    if parts.guarding_mask:
        # A guarded query gets harmless scores, and its result is then multiplied by zero.
        sees = sees_a_key(builder, parts.guarding_mask)
        bias = apply(cmd.where(), sees, bias, builder.constant(0, q.dtype))
        result = apply(command.replace(fill=0), q, k, v, bias, sees)
        return apply(cmd.mul(), result, builder.cast(sees, q.dtype))
    if not parts.fill:
        return apply(command, q, k, v, bias)
    condition, value, is_first = parts.fill
    keep, fill = _negated(matcher, condition) if is_first else condition, matcher.literal(value)
    if fill == -math.inf and not bias:
        return apply(command, q, k, v, keep)
    return apply(command.replace(fill=fill), q, k, v, bias, keep)


def _strip_guard(matcher: PatternMatcher, weights: Symbol, parts: _Match) -> Symbol:
    """Looks past the `where(condition, 0, p)` that gives zeros to a query that sees no key."""
    if not (choice := matcher.inputs(weights, cmd.where())):
        return weights
    condition, zero, plain = choice
    if matcher.scalar(zero) != 0 or plain.spec != weights.spec:
        return weights
    # PyTorch's condition is `isnan(p)`, and that of ONNX's own function is `max(mask) == -inf`.
    # nnc exports `max(scores) == -inf`.
    parts.zeroes_nan = plain in matcher.inputs(condition, cmd.isnan())
    parts.guarding_mask = _guarded_mask(matcher, condition, plain)
    parts.zeroes_hidden = any(
        matcher.literal(floor) == -math.inf
        and matcher.reduced(maximum, cmd.reduce_max) == (scores, (plain.ndim - 1,))
        for maximum, floor in matcher.commuted(condition, cmd.equal())
        for scores in matcher.inputs(plain, cmd.softmax())
    )
    return plain if parts.zeroes_nan or parts.zeroes_hidden or parts.guarding_mask else weights


def _guarded_mask(matcher: PatternMatcher, condition: Symbol, weights: Symbol) -> Symbol | None:
    """Returns the additive mask of `weights`, if `condition` is `max(mask) == -inf`."""
    for maximum, floor in matcher.commuted(condition, cmd.equal()):
        masks = matcher.inputs(maximum, cmd.reduce_max([-1]))
        for scores in matcher.inputs(weights, cmd.softmax()):
            for _, mask in matcher.commuted(scores, cmd.add()):
                if mask in masks and matcher.literal(floor) == -math.inf:
                    return mask
    return None


def sees_a_key(builder: Builder | Op, mask: Symbol) -> Symbol:
    """Computes `max(mask) != -inf` by counting, since an empty set of keys has no maximum."""
    is_seen = builder.apply(cmd.not_equal(), mask, builder.constant(-math.inf, mask.dtype))
    count = builder.apply(cmd.reduce_sum(-1), builder.cast(is_seen, DType.FLOAT32))
    return builder.cast(count, DType.BOOL)


def _negated(matcher: PatternMatcher, condition: Symbol) -> Symbol:
    for opposite in matcher.inputs(condition, cmd.logical_not()):
        return opposite
    return matcher.builder.apply(cmd.logical_not(), condition)


def _masked(matcher: PatternMatcher, scores: Symbol) -> tuple[Symbol, Symbol] | None:
    """Splits a sum into the scores and the mask."""
    if not (terms := matcher.inputs(scores, cmd.add())):
        return None
    leads_to_product = any(matcher.inputs(s, cmd.gemm()) for s in matcher.ancestors(terms[0], 4))
    return (terms[0], terms[1]) if leads_to_product else (terms[1], terms[0])


def _masked_in_windows(matcher: PatternMatcher, scores: Symbol) -> tuple[Symbol, Symbol] | None:
    """As `_masked`, where the sum has its own shape. Swin thus gives each window a mask."""
    for total in matcher.inputs(scores, Reshape):
        for windows, mask in matcher.commuted(total, cmd.add()):
            for plain in matcher.inputs(windows, Reshape):
                if plain.shape == scores.shape and windows.shape == total.shape:
                    return plain, mask.expand(total.shape).reshape(scores.shape)
    return None


def _strip_masks(matcher: PatternMatcher, scores: Symbol, parts: _Match) -> Symbol:
    while terms := _masked(matcher, scores) or _masked_in_windows(matcher, scores):
        scores, mask = terms
        parts.added.append(mask)
    if choice := matcher.inputs(scores, cmd.where()):
        condition, *branches = choice
        for is_first, (value, kept) in ((True, branches), (False, branches[::-1])):
            if (matcher.literal(value) or 0) <= _MASK_THRESHOLD:
                parts.fill = condition, value, is_first
                return kept
    return scores


def _strip_scales(matcher: PatternMatcher, x: Symbol, parts: _Match) -> Symbol:
    while True:
        if scaled := matcher.inputs(x, cmd.scalar_mul):
            parts.scale, x = parts.scale * matcher.operation(x).alpha, scaled[0]
            continue
        steps: list[tuple[Command, Symbol, Symbol]]
        steps = [(cmd.mul(), *pair) for pair in matcher.commuted(x, cmd.mul())]
        if len(quotient := matcher.inputs(x, cmd.ewdiv())) == 2:
            steps = [(cmd.ewdiv(), quotient[0], quotient[1])]
        step = next((s for s in steps if is_scalar(s[2]) and s[1].spec == x.spec), None)
        if step is None:
            return x
        command, x, factor = step
        if number := matcher.literal(factor):
            parts.scale *= number if command is cmd.mul() else 1 / number
        else:
            parts.scalings.append((command, factor))


def _shapes_fit(q: Symbol, keys: Symbol, v: Symbol, scores: Symbol, masks: list[Symbol]) -> bool:
    """Returns False if an operand is certain to be broadcast.

    The fused command would repeat the work on such an operand, which the decomposed form does once.
    """

    def match(a: Size, b: Size) -> bool:
        return a == b or (1 not in (a, b) and (isinstance(a, Dim) or isinstance(b, Dim)))

    if not q.ndim == keys.ndim == v.ndim or any(mask.ndim > q.ndim for mask in masks):
        return False
    batches = (zip(q.shape[:-2], other.shape, strict=False) for other in (keys, v))
    spans = (zip(mask.shape[::-1], scores.shape[::-1], strict=False) for mask in masks)
    return all(match(*pair) for pairs in batches for pair in pairs) and all(
        size == 1 or match(size, full) for pairs in spans for size, full in pairs
    )


def _broadcast(
    matcher: PatternMatcher, q: Symbol, k: Symbol, v: Symbol, y: Symbol, keys: Size
) -> tuple[Symbol, Symbol, Symbol]:
    """Expands the operands along each axis whose symbolic size may turn out to be 1."""

    def expanded(x: Symbol, *sizes: Size) -> Symbol:
        wanted = [1 if full == own else full for full, own in zip(sizes, x.shape, strict=False)]
        return x if set(wanted) == {1} else x.expand((*wanted, *[1] * (x.ndim - len(wanted))))

    batch = y.shape[:-2]
    if shared := _grouped(matcher, k, v):
        (k, v), batch = shared, (batch[0], 1)
    # A mask may broadcast a single key, but only if `v` has more rows than `k`.
    keys = 1 if k.shape[-2] == v.shape[-2] else keys
    queries = y.shape[-2] if _may_broadcast_queries(q, y) else 1
    return expanded(q, *y.shape[:-2], queries), expanded(k, *batch, keys), expanded(v, *batch)


def _may_broadcast_queries(q: Symbol, y: Symbol) -> bool:
    """Returns True if a mask can have several rows while `q` has only one.

    A causal mask that is sliced to the number of queries cannot. The result then keeps the plain
    name of that number, which each layer would otherwise wrap in a longer expression. The answer
    comes from trying a few sizes. If it is wrong, the command rejects the mask's shape.
    """
    if not dims.is_name(name := str(q.shape[-2])):
        return True
    trials = (dict.fromkeys(q.graph.dimensions, size) | {name: 1} for size in _PROBE_SIZES)
    try:
        return any(dims.evaluate(y.shape[-2], sizes) not in (0, 1) for sizes in trials)
    except ShapeError:
        return True


def _transposed(matcher: PatternMatcher, keys: Symbol) -> Symbol:
    """Swaps the last two axes of `keys`, by undoing the model's own transpose where possible."""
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


def _grouped(matcher: PatternMatcher, k: Symbol, v: Symbol) -> tuple[Symbol, Symbol] | None:
    """Returns the heads that `k` and `v` repeat, if both repeat them equally often."""
    shared = _strip_repeats(matcher, k), _strip_repeats(matcher, v)
    return shared if shared[0] is not k and shared[0].shape[1] == shared[1].shape[1] else None


def _strip_repeats(matcher: PatternMatcher, x: Symbol) -> Symbol:
    """Looks past the repetition of key or value heads in grouped-query attention."""
    for repeated in matcher.inputs(x, Reshape) if x.ndim == 4 else ():
        for single in matcher.inputs(repeated, Expand) if repeated.ndim == 5 else ():
            batch, heads, _, *rows = repeated.shape
            merges_heads = [x.shape[0], *x.shape[2:]] == [batch, *rows]
            if merges_heads and single.shape == (batch, heads, 1, *rows):
                plain = [
                    y for y in matcher.inputs(single, Reshape) if y.shape == (batch, heads, *rows)
                ]
                return plain[0] if plain else single[:, :, 0]
    return x


def _scale(scale: float, q: Symbol) -> float | None:
    """Returns None if `scale` is the default, `1/√depth`, up to the rounding in a model's file."""
    depth, tolerance = q.shape[-1], 0 if q.dtype is DType.FLOAT64 else 2**-22
    is_usual = isinstance(depth, int) and math.isclose(scale * depth**0.5, 1, rel_tol=tolerance)
    return None if is_usual else scale
