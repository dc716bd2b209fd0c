"""The checks from which shape and dtype rules are built. Each names the operand that fails it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nnc.commands.framework.slots import Slot
from nnc.core import shapes
from nnc.core.dtypes import FLOATS, DType
from nnc.core.errors import DTypeError, OperandError, ParameterError, ShapeError
from nnc.core.shapes import Shape, Spec, format_shape


def require_present(slots: Sequence[Slot], operands: Sequence[object]) -> None:
    for position, (slot, operand) in enumerate(zip(slots, operands, strict=True)):
        if operand is None and not slot.optional:
            raise OperandError(f"operand {slot.name} (position {position}) is required")


def require_shape(name: str, found: Spec | None, expected: Shape) -> None:
    """Raise ShapeError if the operand `name` is present and has another shape."""
    if found is not None and shapes.differ(found.shape, expected):
        raise ShapeError(
            f"{name} must have shape {format_shape(expected)}, found {format_shape(found.shape)}"
        )


def require_spec(name: str, found: Spec, expected: Spec) -> None:
    require_shape(name, found, expected.shape)
    common_dtype((expected.dtype,), **{name: found})


def common_dtype(allowed: Sequence[DType] = FLOATS, /, **operands: Spec | None) -> DType:
    """Returns the dtype of the given operands. They must share one, and it must be allowed."""
    (first, dtype), *others = ((name, spec.dtype) for name, spec in operands.items() if spec)
    if dtype not in allowed:
        raise DTypeError(f"{first} must be {' or '.join(allowed)}, found {dtype}")
    for name, other in others:
        if other is not dtype:
            raise DTypeError(f"{name} must be {dtype} like {first}, found {other}")
    return dtype


def broadcast_shape(**operands: Spec) -> Shape:
    """The shape to which the operands broadcast. Raises ShapeError if there is none."""
    result: Shape | None = ()
    for spec in operands.values():
        result = None if result is None else shapes.broadcast(result, spec.shape)
    if result is None:
        found = " and ".join(
            f"{name} {format_shape(spec.shape)}" for name, spec in operands.items()
        )
        raise ShapeError(f"{found} do not broadcast together")
    return result


def require_broadcast(name: str, operand: Spec, x: Spec) -> None:
    if shapes.differ(broadcast_shape(x=x, **{name: operand}), x.shape):
        raise ShapeError(
            f"{name} {format_shape(operand.shape)} must broadcast to x {format_shape(x.shape)}"
        )


def require_whole(dtype: DType, **parameters: float) -> None:
    """Refuses parameters that are not whole numbers, if `dtype` is not a float."""
    end = 2**64 if dtype is DType.UINT64 else 2**63
    for name, value in parameters.items():
        if not dtype.is_float and not (value % 1 == 0 and -(2**63) <= value < end):
            raise ParameterError(f"{name} must be whole for {dtype} data, found {value}", name)


def require_representable(dtype: DType, name: str, value: float) -> None:
    if dtype.is_float or dtype is DType.BOOL:
        return
    require_whole(dtype, **{name: value})
    if not np.iinfo(dtype.numpy).min <= value <= np.iinfo(dtype.numpy).max:
        raise ParameterError(f"{name} {value} is out of range for {dtype}", name)
