"""Einsum, as a chain of batched matrix products from left to right."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nnc import cmd
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.errors import ParameterError, ShapeError, brief
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.operators.matrix import product
from nnc.formats.onnx.operators.reshaping import reshaped
from nnc.ir.symbols import Symbol

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
# Labels for the axes of an ellipsis. They are aligned on the right, as in broadcasting.
_ELLIPSIS_LABELS = "76543210"


class _Term(NamedTuple):
    symbol: Symbol
    labels: str

    @property
    def sizes(self) -> dict[str, Size]:
        return dict(zip(self.labels, self.symbol.shape, strict=True))

    def arranged(self, labels: str) -> Symbol:
        order = list(map(self.labels.index, labels))
        return self.symbol if labels == self.labels else self.symbol.permute(order)


@operator("Einsum")
def _einsum(op: Op, *inputs: Symbol) -> Symbol:
    sources, target = _parse(op.attribute("equation"), inputs)
    terms = [_diagonal(_Term(*pair)) for pair in zip(inputs, sources, strict=True)]
    result = terms.pop(0)
    while terms:
        other = terms.pop(0)
        later = target + "".join(term.labels for term in terms)
        left = _sum_out(op, result, later + other.labels)
        right = _sum_out(op, other, later + result.labels)
        result = _contract(op, left, right, later)
    return _sum_out(op, result, target).arranged(target)


def _parse(equation: str, inputs: Sequence[Symbol]) -> tuple[list[str], str]:
    """Returns the labels of each input's axes, and those of the output's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    *terms, last = matches = [_TERM.fullmatch(term) for term in (*left.split(","), right)]
    if not all(matches) or not last or len(terms) != len(inputs):
        raise ParameterError(f"{brief(equation)} is no equation for {len(inputs)} inputs")
    sources = []
    for term, x in zip(filter(None, terms), inputs, strict=True):
        spare = x.ndim - len(term[1] + term[3])
        if spare < 0 or (spare and not term[2]):
            raise ShapeError(f"the term {term[0]!r} does not fit {x.spec}")
        sources.append(term[1] + _ELLIPSIS_LABELS[len(_ELLIPSIS_LABELS) - spare :] + term[3])
    every = "".join(sources)
    unnamed = _among(_ELLIPSIS_LABELS, every)
    if not arrow:
        return sources, unnamed + "".join(sorted(c for c in every if every.count(c) == c.isalpha()))
    target = last[1] + (unnamed if last[2] else "") + last[3]
    if len(set(target) & set(every)) < len(target):
        raise ParameterError(f"the output of {brief(equation)} must name input axes, each once")
    return sources, target


def _among(labels: str, others: Collection[str]) -> str:
    return "".join(label for label in labels if label in others)


def _diagonal(term: _Term) -> _Term:
    """Takes the diagonal over repeated labels, so that each label occurs once."""
    (x, labels), sizes = term, term.sizes
    if len(sizes) == len(labels):
        return term
    strides: dict[str, Size] = dict.fromkeys(sizes, 0)
    for axis, label in enumerate(labels):
        if x.shape[axis] != sizes[label]:
            raise ShapeError(f"the axes {label!r} of {x.spec} must be known to be equally long")
        strides[label] += dims.product(x.shape[axis + 1 :])
    return _Term(x.view(list(sizes.values()), 0, list(strides.values())), "".join(sizes))


def _sum_out(op: Op, term: _Term, kept: str) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    total = op.apply(cmd.reduce_sum(axes, keepdims=False), term.symbol) if axes else term.symbol
    return _Term(total, _among(term.labels, kept))


def _contract(op: Op, a: _Term, b: _Term, kept: str) -> _Term:
    shared = _among(a.labels, b.labels)
    batch = _among(shared, kept)
    rows, columns = (_among(t.labels, set(t.labels) - set(shared)) for t in (a, b))
    depth = _among(shared, set(shared) - set(batch))
    sizes = a.sizes | b.sizes | {c: dims.broadcast(a.sizes[c], b.sizes[c]) for c in shared}

    def as_matrices(term: _Term, *groups: str) -> Symbol:
        labels = "".join(groups)
        x, shape = term.arranged(labels), tuple(sizes[label] for label in labels)
        x = x if x.shape == shape else x.expand(shape)
        return reshaped(x, tuple(dims.product(map(sizes.__getitem__, group)) for group in groups))

    y = product(op, as_matrices(a, batch, rows, depth), as_matrices(b, batch, depth, columns))
    labels = batch + rows + columns
    return _Term(reshaped(y, tuple(sizes[label] for label in labels)), labels)
