"""Fills tensors and parameters in place with initial values. `nnc.seed` makes them repeatable."""

from __future__ import annotations

import math
from typing import TypeVar

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.commands.framework.parameters import checked, finite, one_of
from nnc.core.errors import OperandError, ShapeError, brief
from nnc.core.shapes import format_shape
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec
from nnc.ir.initializers import fans
from nnc.runtime.parameters import StoredTensor

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

T = TypeVar("T", bound=Tensor)
_GAINS = {"linear": 1, "sigmoid": 1, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}
_GAINS |= {f"conv{kind}{rank}d": 1 for kind in ("", "_transpose") for rank in (1, 2, 3)}


def uniform_(tensor: T, a: float = 0, b: float = 1) -> T:
    """Fill `tensor` with uniform numbers from `a` to `b`."""
    return _filled(tensor, cmd.random_uniform(a, b))


def normal_(tensor: T, mean: float = 0, std: float = 1) -> T:
    """Fill `tensor` with normally distributed numbers."""
    return _filled(tensor, cmd.random_normal(mean, std))


def constant_(tensor: T, val: float) -> T:
    """Fill `tensor` with `val`."""
    return _filled(tensor, cmd.set(val))


def zeros_(tensor: T) -> T:
    """Fill `tensor` with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: T) -> T:
    """Fill `tensor` with ones."""
    return constant_(tensor, 1)


def xavier_uniform_(tensor: T, gain: float = 1) -> T:
    """Fill `tensor` with uniform numbers of variance `2·gain² / (fan_in + fan_out)`."""
    bound = gain * math.sqrt(6 / sum(_fans(tensor)))
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: T, gain: float = 1) -> T:
    """Fill `tensor` with normal numbers of variance `2·gain² / (fan_in + fan_out)`."""
    return normal_(tensor, 0, gain * math.sqrt(2 / sum(_fans(tensor))))


def kaiming_uniform_(
    tensor: T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> T:
    """Fill `tensor` with uniform numbers of variance `gain² / fan`. `a` is a negative slope."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(
    tensor: T, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> T:
    """Fill `tensor` with normal numbers of variance `gain² / fan`. `a` is a negative slope."""
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's deviation that makes up for an activation. `param` is a slope."""
    if checked("nonlinearity", nonlinearity, one_of(*_GAINS, "leaky_relu")) in _GAINS:
        return _GAINS[nonlinearity]
    return math.sqrt(2 / (1 + checked("param", 0.01 if param is None else param, finite) ** 2))


def by_fan_in(fan_in: int, *tensors: Tensor | None) -> None:
    """The default of most layers: uniform within `1/√fan_in` of 0."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    for tensor in tensors:
        if tensor is not None:
            uniform_(tensor, -bound, bound)


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    is_out = checked("mode", mode, one_of("fan_in", "fan_out")) == "fan_out"
    fan_in, fan_out = _fans(tensor)
    return calculate_gain(nonlinearity, slope) / math.sqrt(fan_out if is_out else fan_in)


def _fans(tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim < 2:
        raise ShapeError(f"a weight must be [out, in, *kernel], found {format_shape(tensor.shape)}")
    return fans(tensor.shape)


def _filled(tensor: T, command: Command) -> T:
    if not isinstance(tensor, Tensor):
        raise OperandError(f"expected a tensor or a parameter, found {brief(tensor)}")
    if isinstance(tensor, StoredTensor):
        tensor.overwrite(lambda alias: cmd_exec(command, [], [alias]))
    else:
        cmd_exec(command, [], [tensor])
    return tensor
