"""Quantisation: numbers stored as small integer codes, with a scale and an offset.

`scale` and `offset` broadcast to the numbers, so one of each can serve a tensor or a channel. With
`group`, they have one entry for every `group` numbers along `axis`, and the last group may be
short. An integer `offset` is a zero point, and a code stands for `(code - offset)·scale`. A float
`offset` is a minimum, and a code stands for `code·scale + offset`.

With `bits=4`, each byte holds two codes that are neighbours along `axis`, the first in its low
half. They are signed in int8 and unsigned in uint8. Offsets are never packed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import numpy as np

from nnc.commands.convolution import convolution
from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import (
    Axis,
    Count,
    Counts,
    ImageLayout,
    Padding,
    count,
    integer,
    margin,
    one_of,
    optional,
    or_size,
)
from nnc.commands.framework.registry import register
from nnc.commands.matrix import gemm
from nnc.core import dims, shapes
from nnc.core.dtypes import FLOATS, INTEGERS, DType, as_dtype
from nnc.core.errors import DTypeError, ParameterError, ShapeError
from nnc.core.shapes import Shape, Spec, format_shape

if TYPE_CHECKING:
    from nnc.core.operands import Operand, R

__all__ = ["convolution_integer", "dequantize", "dynamic_quantize", "gemm_integer", "quantize"]

BYTES = (DType.INT8, DType.UINT8)
Group: TypeAlias = Annotated[int | None, optional(count)]


def code_range(dtype: DType, bits: int = 8) -> tuple[int, int]:
    """Returns the lowest and the highest code."""
    if bits == 4:
        return (-8, 7) if dtype is DType.INT8 else (0, 15)
    return int(np.iinfo(dtype.numpy).min), int(np.iinfo(dtype.numpy).max)


def grouped_shape(shape: Shape, axis: int, group: int | None) -> Shape:
    """Returns `shape` with one entry for each group along `axis`."""
    if group is None:
        return shape
    axis = shapes.axis_of(axis, len(shape))
    return shapes.with_size(shape, axis, (shape[axis] + group - 1) // group)


class Coding(Forward):
    """The base of `quantize` and `dequantize`."""

    bits: Count = 8
    axis: Axis = -1
    group: Group = None

    def check_parameters(self) -> None:
        if self.bits not in (4, 8):
            raise ParameterError(f"bits must be 4 or 8, found {self.bits}", "bits")

    def _check(self, shape: Shape, codes: DType, scale: Spec, offset: Spec | None) -> None:
        """Checks the operands that go with numbers of this shape."""
        if self.bits == 4 and codes not in BYTES:
            raise DTypeError(f"4-bit codes must lie in int8 or uint8, found {codes}")
        rules.common_dtype(scale=scale)
        if offset is not None and offset.dtype not in (codes, scale.dtype):
            raise DTypeError(
                f"offset must be {codes} like the codes or {scale.dtype} like scale, "
                f"found {offset.dtype}"
            )
        target = grouped_shape(shape, self.axis, self.group)
        for name, spec in (("scale", scale), ("offset", offset)):
            _require_broadcast(name, spec, target)


@register
class quantize(Coding):
    """Rounds `x` to the nearest codes of `dtype`, with ties to even, and saturates.

    NaN becomes the code 0. A gradient passes straight through a `dequantize` of these codes to `x`,
    except where they saturate.
    """

    dtype: Annotated[str, one_of(*(each.value for each in INTEGERS if each.itemsize <= 2))] = "int8"
    inputs = "x, scale, offset?"
    outputs = "codes"

    def infer(self, x: Spec, scale: Spec, offset: Spec | None) -> Spec:
        rules.common_dtype(x=x)
        self._check(x.shape, as_dtype(self.dtype), scale, offset)
        shape = grouped_shape(x.shape, self.axis, 2 if self.bits == 4 else None)
        return Spec(shape, as_dtype(self.dtype))


@register
class dequantize(Coding):
    """The numbers that `codes` stand for, as `dtype`, which by default is that of `scale`.

    Without `bits=4`, each element of `codes` is one code, and may have up to 32 bits. `length` is
    the size of `y` along `axis`. It is needed only if 4-bit codes leave half of their last byte
    unused.
    """

    length: Annotated[Any, optional(or_size(margin))] = None
    dtype: Annotated[str | None, optional(one_of(*(each.value for each in FLOATS)))] = None
    inputs = "codes, scale, offset?"
    backward_reads = "dy, codes, scale, offset?"
    no_gradient = "codes"
    auxiliary = "offset"

    def check_parameters(self) -> None:
        super().check_parameters()
        if self.length is not None and self.bits != 4:
            raise ParameterError("length goes only with bits=4", "length")

    def infer(self, codes: Spec, scale: Spec, offset: Spec | None) -> Spec:
        rules.common_dtype([each for each in INTEGERS if each.itemsize <= 4], codes=codes)
        shape = codes.shape
        if self.bits == 4:
            axis = shapes.axis_of(self.axis, codes.rank)
            length = 2 * shape[axis] if self.length is None else self.length
            if self.length is not None and dims.differ((length + 1) // 2, shape[axis]):
                raise ShapeError(
                    f"{length} codes take {(length + 1) // 2} bytes, "
                    f"found {shape[axis]} on axis {axis} of {format_shape(shape)}"
                )
            shape = shapes.with_size(shape, axis, length)
        self._check(shape, codes.dtype, scale, offset)
        return Spec(shape, as_dtype(self.dtype or scale.dtype))


@register
class dynamic_quantize(Forward):
    """Quantises `x` by its own range, and returns what `dequantize` needs to restore it.

    There is one range for all of `x`, or for each row along `axis`, or for each `group` of such a
    row. As uint8, the range is widened to include 0 and spread over all 256 codes, as in ONNX's
    DynamicQuantizeLinear. As int8, the largest magnitude becomes ±127 and `offset` is 0. `scale` is
    float32, or float64 if `x` is. It is 1 for a range of nothing but zeros, and is not finite for a
    range that holds NaN or an infinity.
    """

    dtype: Annotated[str, one_of("int8", "uint8")] = "uint8"
    axis: Annotated[int | None, optional(integer)] = None
    group: Group = None
    outputs = "codes, scale, offset"

    if TYPE_CHECKING:

        def __call__(self, *inputs: Operand[R] | None, **options: Any) -> tuple[R, R, R]: ...  # type: ignore[override]

    def check_parameters(self) -> None:
        if self.group is not None and self.axis is None:
            raise ParameterError("group needs an axis", "group")

    def infer(self, x: Spec) -> Specs:
        real = DType.FLOAT64 if rules.common_dtype(x=x) is DType.FLOAT64 else DType.FLOAT32
        ranges: Shape = ()
        if self.axis is not None and self.group is None:
            ranges = shapes.with_size(x.shape, shapes.axis_of(self.axis, x.rank), 1)
        elif self.axis is not None:
            ranges = grouped_shape(x.shape, self.axis, self.group)
        dtype = as_dtype(self.dtype)
        return Spec(x.shape, dtype), Spec(ranges, real), Spec(ranges, dtype)


class IntegerProduct(Forward):
    """The base of the products of 8-bit codes."""

    accepted_dtypes = BYTES

    @property
    def product(self) -> Forward:
        """The same product of floats."""
        raise NotImplementedError

    def _infer(self, **operands: tuple[Spec, Spec | None]) -> Spec:
        for name, (codes, offset) in operands.items():
            rules.common_dtype(BYTES, **{name: codes, f"{name}_offset": offset})
            _require_broadcast(f"{name}_offset", offset, codes.shape)
        floats = {name: Spec(codes.shape, FLOATS[0]) for name, (codes, _) in operands.items()}
        result = self.product.infer(**floats, bias=None)
        assert isinstance(result, Spec)
        return Spec(result.shape, DType.INT32)

    def count_flops(self, known: Mapping[str, Any]) -> int:
        return self.product.count_flops(known)


@register
class gemm_integer(IntegerProduct):
    """The exact matrix product `(a - a_offset) @ (b - b_offset)` of 8-bit integers, as int32.

    Each offset has its operand's dtype, and broadcasts to it.
    """

    inputs = "a, b, a_offset?, b_offset?"

    @property
    def product(self) -> gemm:
        return gemm()

    def infer(self, a: Spec, b: Spec, a_offset: Spec | None, b_offset: Spec | None) -> Spec:
        return self._infer(a=(a, a_offset), b=(b, b_offset))


@register
class convolution_integer(IntegerProduct):
    """The exact `convolution` of `x - x_offset` with `w - w_offset`, as int32.

    `x` and `w` are 8-bit integers. Each offset has its operand's dtype, and broadcasts to it.
    """

    stride: Counts = 1
    padding: Padding = 0
    dilation: Counts = 1
    groups: Count = 1
    layout: ImageLayout = "nchw"
    inputs = "x, w, x_offset?, w_offset?"

    @property
    def product(self) -> convolution:
        return convolution(**self.params)

    def infer(self, x: Spec, w: Spec, x_offset: Spec | None, w_offset: Spec | None) -> Spec:
        return self._infer(x=(x, x_offset), w=(w, w_offset))


def _require_broadcast(name: str, operand: Spec | None, shape: Shape) -> None:
    if operand is not None and not shapes.broadcasts_to(operand.shape, shape):
        raise ShapeError(
            f"{name} must broadcast to {format_shape(shape)}, found {format_shape(operand.shape)}"
        )
