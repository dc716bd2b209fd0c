"""Conversion between dtypes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import OptionalDType
from nnc.commands.framework.registry import register
from nnc.core.dtypes import EVERY_DTYPE, as_dtype
from nnc.core.errors import DTypeError
from nnc.core.shapes import Spec

__all__ = ["bitcast", "datatype_conversion"]


@register
class datatype_conversion(Forward):
    """Converts `x` to the dtype of `y`. Give `dtype` if the output is to be inferred.

    Floats are rounded once, to nearest with ties to even. A conversion to an integer drops the
    fraction, and one to bool gives `x ≠ 0`.
    """

    dtype: OptionalDType = None
    backward_reads = "dy"
    flops_per_element = 0
    accepted_dtypes = EVERY_DTYPE

    def infer(self, x: Spec) -> Specs:
        return [None if self.dtype is None else Spec(x.shape, as_dtype(self.dtype))]

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        rules.require_shape("y", known["y"], known["x"].shape)


@register
class bitcast(Forward):
    """Copies the bits of `x` into `y`, whose dtype must be as wide.

    Give `dtype` if the output is to be inferred. A bool is true if any of its bits is set.
    """

    dtype: OptionalDType = None
    no_gradient = "y"
    flops_per_element = 0
    accepted_dtypes = EVERY_DTYPE

    def infer(self, x: Spec) -> Specs:
        if self.dtype is None:
            return [None]
        _require_one_width(x, y := Spec(x.shape, as_dtype(self.dtype)))
        return [y]

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        rules.require_shape("y", known["y"], known["x"].shape)
        _require_one_width(known["x"], known["y"])


def _require_one_width(x: Spec, y: Spec) -> None:
    if x.dtype.itemsize != y.dtype.itemsize:
        raise DTypeError(f"y must have a dtype as wide as {x.dtype}, found {y.dtype}")
