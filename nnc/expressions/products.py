"""Products of vectors, matrices and tensors."""

# mypy: disable-error-code="no-any-return"

from __future__ import annotations

import string
from collections.abc import Sequence

from nnc.core import dims, shapes
from nnc.core.errors import ShapeError, brief
from nnc.core.shapes import format_shape
from nnc.expressions.einsum import einsum, matrix_product
from nnc.expressions.manipulation import moveaxis, ravel
from nnc.expressions.promotion import promote
from nnc.expressions.signatures import Input, R, axes_in, public


@public
def matmul(a: Input[R], b: Input[R], /) -> R:
    """`a @ b`: the matrix product. Batch axes broadcast, and an operand of rank 1 is a vector."""
    return matrix_product(*promote(a, b))


@public
def dot(a: Input[R], b: Input[R], /) -> R:
    """Sums products over the last axis of `a` and the last but one of `b`, or its only one."""
    left, right = promote(a, b)
    if not (left.ndim and right.ndim):
        return left * right
    return matmul(left, right) if right.ndim <= 2 else tensordot(left, right, (-1, -2))


@public
def vecdot(a: Input[R], b: Input[R], /, *, axis: int = -1) -> R:
    """The dot products of the vectors along `axis`. The other axes broadcast."""
    left, right = (moveaxis(x, axis, -1) for x in promote(a, b))
    return matmul(left[..., None, :], right[..., None])[..., 0, 0]


@public
def outer(a: Input[R], b: Input[R], /) -> R:
    """The matrix of the products of each element of `a` with each of `b`."""
    left, right = map(ravel, promote(a, b))
    return left[:, None] * right


@public
def tensordot(a: Input[R], b: Input[R], /, axes: int | Sequence[int | Sequence[int]] = 2) -> R:
    """Sums products over a number of last axes of `a` and first axes of `b`, or over two lists."""
    left, right = promote(a, b)
    pair = shapes.listed(axes)
    if not shapes.is_list(axes) and (count := shapes.whole(axes, "axes")) >= 0:
        pair = range(-count, 0), range(count)
    if len(pair) != 2:
        raise ShapeError(f"axes must be a count or two lists of axes, found {brief(axes)}")
    own, other = axes_in(pair[0], left.ndim), axes_in(pair[1], right.ndim)
    sizes = [left.shape[axis] for axis in own], [right.shape[axis] for axis in other]
    if len(own) != len(other) or any(map(dims.differ, *sizes)):
        found = " and ".join(map(format_shape, sizes))
        raise ShapeError(f"the axes to sum over must have equal sizes, found {found}")
    first, second = string.ascii_uppercase[: left.ndim], list(string.ascii_lowercase[: right.ndim])
    for axis, partner in zip(own, other, strict=True):
        second[partner] = first[axis]
    # Without an arrow, the result has the labels that occur once, with the capitals first.
    return einsum(f"{first},{''.join(second)}", left, right)
