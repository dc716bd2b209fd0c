"""Einsum, as a chain of batched matrix products from left to right."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError, ShapeError, brief
from nnc.core.shapes import Shape, Spec
from nnc.expressions.dispatch import apply
from nnc.expressions.promotion import promote
from nnc.expressions.signatures import Input, R, public
from nnc.ir.views import Expand, Permute, Reshape, Strided

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
# Labels for the axes of an ellipsis. They are aligned on the right, as in broadcasting.
_ELLIPSIS_LABELS = "76543210"


class _Term(NamedTuple):
    operand: Any
    labels: str

    @property
    def sizes(self) -> dict[str, Size]:
        return dict(zip(self.labels, self.operand.shape, strict=True))

    def arranged(self, labels: str) -> Any:
        order = list(map(self.labels.index, labels))
        return self.operand if labels == self.labels else apply(Permute(order), self.operand)


@public
def einsum(equation: str, /, *operands: Input[R]) -> R:
    """Sums products over labelled axes, as in `einsum("bij,bjk->bik", a, b)`.

    Operands are multiplied from left to right, so their order decides the cost.
    """
    if not isinstance(equation, str):
        raise ParameterError(f"expected an equation such as 'ij,jk->ik', found {brief(equation)}")
    inputs = promote(*operands)
    if inputs and inputs[0].dtype is DType.BOOL:
        return einsum(equation, *(x.astype(DType.INT64) for x in inputs)).astype(DType.BOOL)
    sources, target = _parse(equation, inputs)
    terms = [_diagonal(_Term(*pair)) for pair in zip(inputs, sources, strict=True)]
    result = terms.pop(0)
    while terms:
        other = terms.pop(0)
        later = target + "".join(term.labels for term in terms)
        left = _sum_out(result, later + other.labels)
        right = _sum_out(other, later + result.labels)
        result = _contract(left, right, later)
    return _sum_out(result, target).arranged(target)


def matrix_product(a: Any, b: Any) -> Any:
    """Multiplies operands of one dtype. `gemm` takes only floats, so others sum their terms."""
    if a.dtype.is_float:
        return apply(cmd.gemm(), a, b)
    cmd.gemm().resolve([Spec(each.shape, DType.FLOAT32) for each in (a, b)])
    if a.dtype is DType.BOOL:
        return matrix_product(a.astype(DType.INT64), b.astype(DType.INT64)).astype(DType.BOOL)
    if b.ndim == 1:
        return apply(cmd.reduce_sum(-1, keepdims=False), apply(cmd.mul(), a, b))
    terms = apply(cmd.mul(), a[..., None], b[..., None, :, :] if a.ndim > 1 else b)
    return apply(cmd.reduce_sum(-2, keepdims=False), terms)


def _reshaped(x: Any, shape: Shape) -> Any:
    return x if shape == x.shape else apply(Reshape(shape), x)


def _parse(equation: str, inputs: Sequence[Any]) -> tuple[list[str], str]:
    """Returns the labels of each input's axes, and those of the output's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    *terms, last = matches = [_TERM.fullmatch(term) for term in (*left.split(","), right)]
    if not all(matches) or not last or len(terms) != len(inputs):
        raise ParameterError(f"{brief(equation)} is no equation for {len(inputs)} inputs")
    sources = []
    for term, x in zip(filter(None, terms), inputs, strict=True):
        spare = x.ndim - len(term[1] + term[3])
        if spare < 0 or (spare and not term[2]):
            raise ShapeError(f"the term {term[0]!r} does not fit {Spec(x.shape, x.dtype)}")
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
            spec = Spec(x.shape, x.dtype)
            raise ShapeError(f"the axes {label!r} of {spec} must be known to be equally long")
        strides[label] += dims.product(x.shape[axis + 1 :])
    diagonal = Strided(list(sizes.values()), 0, list(strides.values()))
    return _Term(apply(diagonal, x), "".join(sizes))


def _sum_out(term: _Term, kept: str) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    total = apply(cmd.reduce_sum(axes, keepdims=False), term.operand) if axes else term.operand
    return _Term(total, _among(term.labels, kept))


def _contract(a: _Term, b: _Term, kept: str) -> _Term:
    shared = _among(a.labels, b.labels)
    batch = _among(shared, kept)
    rows, columns = (_among(t.labels, set(t.labels) - set(shared)) for t in (a, b))
    depth = _among(shared, set(shared) - set(batch))
    for label in shared:
        if shapes.broadcast((a.sizes[label],), (b.sizes[label],)) is None:
            axes = f"the axes {label!r}" if label.isalpha() else "the axes of the ellipsis"
            raise ShapeError(f"{axes} have the sizes {a.sizes[label]} and {b.sizes[label]}")
    sizes = a.sizes | b.sizes | {c: dims.broadcast(a.sizes[c], b.sizes[c]) for c in shared}

    def as_matrices(term: _Term, *groups: str) -> Any:
        labels = "".join(groups)
        x, shape = term.arranged(labels), tuple(sizes[label] for label in labels)
        x = x if x.shape == shape else apply(Expand(shape), x)
        return _reshaped(x, tuple(dims.product(map(sizes.__getitem__, group)) for group in groups))

    y = matrix_product(as_matrices(a, batch, rows, depth), as_matrices(b, batch, depth, columns))
    labels = batch + rows + columns
    return _Term(_reshaped(y, tuple(sizes[label] for label in labels)), labels)
