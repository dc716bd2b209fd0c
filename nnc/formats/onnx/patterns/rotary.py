"""Rotary position embeddings, whose tables stay as the model computes them.

Features are paired either as the two halves of the last axis, or as neighbours ("interleaved").
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nnc import cmd
from nnc.core import shapes
from nnc.formats.onnx.patterns.matching import PatternMatcher
from nnc.ir.symbols import Symbol
from nnc.ir.views import Reshape, Slice


def by_features(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Matches `x·cos + rotate_half(x)·sin`, where `rotate_half` turns each (a, b) into (-b, a)."""
    for straight, crossed in matcher.commuted(y, cmd.add()):
        for rotated, sin in matcher.commuted(crossed, cmd.mul()):
            for negated, a, command in _joined_pairs(matcher, rotated):
                for b in matcher.inputs(negated, cmd.neg()):
                    for x, cos in matcher.commuted(straight, cmd.mul()):
                        if _split_source(matcher, command, a, b) is x:
                            return _emit(matcher, command, x, cos, sin, y, a.shape[-1] * 2)
    return None


def by_pairs(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Matches the pairs `(a·cos - b·sin, b·cos + a·sin)`."""
    for first, second, command in _joined_pairs(matcher, y):
        terms, others = matcher.inputs(first, cmd.sub()), matcher.inputs(second, cmd.add())
        if not (terms and others):
            return None
        products = {frozenset(matcher.inputs(each, cmd.mul())) for each in others}
        for a, cos in matcher.commuted(terms[0], cmd.mul()):
            for b, sin in matcher.commuted(terms[1], cmd.mul()):
                is_rotation = products == {frozenset((b, cos)), frozenset((a, sin))}
                if is_rotation and (x := _split_source(matcher, command, a, b)):
                    return _emit(matcher, command, x, cos, sin, y, a.shape[-1])
    return None


def partial(matcher: PatternMatcher, y: Symbol) -> Symbol | None:
    """Matches the concatenation of a head's first features, rotated, with the rest of them."""
    first, rest = _concatenated(matcher, y) or (None, None)
    if not (first and rest and (operands := matcher.inputs(first, cmd.rotary_embedding))):
        return None
    command, (part, *tables) = matcher.operation(first), operands
    width = part.shape[-1]
    if len(tables) != 2 or not isinstance(width, int) or command.rotary_dim is not None:
        return None
    x = _sliced_source(matcher, part, slice(width))
    if not x or x is not _sliced_source(matcher, rest, slice(width, None)):
        return None
    return matcher.builder.apply(command.replace(rotary_dim=width), x, None, *tables)


def _emit(
    matcher: PatternMatcher,
    command: cmd.rotary_embedding,
    x: Symbol,
    cos: Symbol,
    sin: Symbol,
    y: Symbol,
    columns: object,
) -> Symbol | None:
    if x.ndim < 2 or x.ndim != y.ndim or cos.spec != sin.spec or cos.shape[-1:] != (columns,):
        return None
    # The tables may broadcast `x`, as where a named size of theirs is not that of `x`.
    x = x if x.shape == y.shape else x.expand(y.shape)
    return matcher.builder.apply(command, x, None, cos, sin)


def _concatenated(matcher: PatternMatcher, y: Symbol) -> Sequence[Symbol]:
    """Returns the two parts that `y` joins along its last axis, or ()."""
    parts = matcher.inputs(y, cmd.concat)
    return parts if len(parts) == 2 and matcher.operation(y).axis in (-1, y.ndim - 1) else ()


def _joined_pairs(
    matcher: PatternMatcher, y: Symbol
) -> Iterator[tuple[Symbol, Symbol, cmd.rotary_embedding]]:
    """Yields the first and the second features of `y`, and a command that pairs them likewise."""
    if (halves := _concatenated(matcher, y)) and halves[0].shape == halves[1].shape:
        yield halves[0], halves[1], cmd.rotary_embedding()
    for stacked in matcher.inputs(y, Reshape):
        columns = _concatenated(matcher, stacked) if stacked.shape[:-2] == y.shape[:-1] else ()
        parts = [
            part
            for column in columns
            for part in matcher.inputs(column, Reshape)
            if column.shape == (*part.shape, 1) == (*stacked.shape[:-1], 1)
        ]
        if len(parts) == 2:
            yield parts[0], parts[1], cmd.rotary_embedding(interleaved=True)


def _split_source(
    matcher: PatternMatcher, command: cmd.rotary_embedding, a: Symbol, b: Symbol
) -> Symbol | None:
    """Returns the symbol whose pairs have the first features `a` and the second features `b`."""
    if not a.ndim or not isinstance(pairs := a.shape[-1], int):
        return None
    first, second = command.halves(2 * pairs)
    x = _sliced_source(matcher, a, first)
    return x if x and x.shape[-1] == 2 * pairs and x is _sliced_source(matcher, b, second) else None


def _sliced_source(matcher: PatternMatcher, y: Symbol, part: slice) -> Symbol | None:
    """Returns `x` if `y` is `x[..., part]`."""
    for x in matcher.inputs(y, Slice):
        view = matcher.operation(y)
        *others, last = shapes.index_entries(view.index, x.ndim)
        if view.names_sizes or any(entry != slice(None) for entry in others):
            return None
        if isinstance(last, slice) and isinstance(size := x.shape[-1], int):
            return x if range(size)[last] == range(size)[part] else None
    return None
