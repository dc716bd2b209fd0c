"""Checks of layers' arguments and inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from nnc.commands.framework.parameters import Converter, checked, margin, one_or_list
from nnc.core.creation import as_tensor, zeros
from nnc.core.dtypes import DTypeLike
from nnc.core.errors import ParameterError, ShapeError, brief
from nnc.core.shapes import format_shape
from nnc.expressions.dispatch import apply
from nnc.ir.symbols import Symbol
from nnc.ir.views import Reshape
from nnc.runtime.parameters import Parameter

Sizes: TypeAlias = int | Sequence[int]


def check(layer: object, name: str, value: object, convert: Converter = margin) -> Any:
    return checked(f"{type(layer).__name__}: {name}", value, convert)


def per_axis(layer: object, name: str, value: object, rank: int, kind: Converter) -> Any:
    """Expands one number to a tuple with an entry for each spatial axis."""
    sizes = check(layer, name, value, one_or_list(kind))
    sizes = sizes if isinstance(sizes, tuple) else (sizes,)
    if len(sizes) not in (1, rank):
        problem = f"{name} must be one number, or {rank}, found {brief(value)}"
        raise ParameterError(f"{type(layer).__name__}: {problem}", name)
    return sizes * (rank // len(sizes))


def refuse(layer: object, **given: object) -> None:
    """Raises an error for the first of PyTorch's options that is set, since nnc lacks them."""
    for name, value in given.items():
        if value is not None and value is not False:
            raise ParameterError(
                f"{type(layer).__name__}: {name}={brief(value)} is not supported", name
            )


def new_parameter(shape: Sequence[int], device: str | None, dtype: DTypeLike | None) -> Parameter:
    """Zeros, which `reset_parameters` then replaces."""
    return Parameter(zeros(shape, "float32" if dtype is None else dtype, device or "cpu"))


def operand(x: Any) -> Any:
    return x if isinstance(x, Symbol) else as_tensor(x)


def require_rank(layer: object, x: Any, *ranks: int) -> None:
    if x.ndim not in ranks:
        raise ShapeError(
            f"{type(layer).__name__}: the input must have {' or '.join(map(str, ranks))} axes, "
            f"found shape {format_shape(x.shape)}"
        )


def batched(layer: object, x: Any, rank: int, compute: Callable[[Any], Any]) -> Any:
    """Computes on images of `rank` spatial axes, and gives a single one a batch axis meanwhile."""
    require_rank(layer, x := operand(x), rank + 1, rank + 2)
    if x.ndim == rank + 2:
        return compute(x)
    y = compute(x[None])
    return tuple(each[0] for each in y) if isinstance(y, tuple) else y[0]


def reshape(x: Any, *shape: Any) -> Any:
    """Reshapes a tensor or a symbol, and copies if the strides allow no view."""
    return apply(Reshape(shape), x)


def described(layer: object, *required: str, **defaults: object) -> str:
    """Lists attributes for `repr`: the required ones, and those that differ from their defaults."""
    changed = [name for name, default in defaults.items() if getattr(layer, name) != default]
    return ", ".join(f"{name}={getattr(layer, name)!r}" for name in (*required, *changed))
