"""Activations and dropout. `inplace` is accepted, but the input is never overwritten."""

from __future__ import annotations

from typing import Any, ClassVar

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.commands.framework.parameters import (
    between,
    count,
    finite,
    integer,
    number,
    one_of,
    positive,
)
from nnc.core.dtypes import DTypeLike
from nnc.core.shapes import Spec
from nnc.expressions.dispatch import apply
from nnc.expressions.manipulation import split
from nnc.expressions.promotion import promote
from nnc.ir.shared import current_trace
from nnc.ir.symbols import Symbol
from nnc.nn import init
from nnc.nn.arguments import batched, check, described, new_parameter, operand
from nnc.nn.module import Module, mode_of


class _Fixed(Module):
    _command: ClassVar[Command]

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return apply(self._command, input)


class ReLU(_Fixed):
    """`max(x, 0)`."""

    _command = cmd.relu()


class ReLU6(_Fixed):
    """Clamps to the range from 0 to 6."""

    _command = cmd.clamp(0, 6)


class Sigmoid(_Fixed):
    """`1 / (1 + exp(-x))`."""

    _command = cmd.sigmoid()


class Tanh(_Fixed):
    """The hyperbolic tangent."""

    _command = cmd.tanh()


class SiLU(_Fixed):
    """`x·sigmoid(x)`, also called swish."""

    _command = cmd.swish()


class Mish(_Fixed):
    """`x·tanh(softplus(x))`."""

    _command = cmd.mish()


class Hardswish(_Fixed):
    """`x` times its hard sigmoid."""

    _command = cmd.hard_swish()


class Hardsigmoid(_Fixed):
    """`x / 6 + 1 / 2`, clamped to the range from 0 to 1."""

    _command = cmd.hard_sigmoid()


class LogSigmoid(Module):
    """`log(sigmoid(x))`, computed without overflow."""

    def forward(self, input: Any) -> Any:
        return -apply(cmd.softplus(), -operand(input))


class Softsign(Module):
    """`x / (1 + |x|)`."""

    def forward(self, input: Any) -> Any:
        return (x := operand(input)) / (1 + abs(x))


class SELU(_Fixed):
    """The scaled ELU of self-normalising networks."""

    # These two keep a mean of 0 and a variance of 1 (Klambauer et al., 2017).
    _command, _scale = cmd.elu(1.6732632423543772), 1.0507009873554805

    def forward(self, input: Any) -> Any:
        return super().forward(input) * self._scale


class GELU(Module):
    """`x` times the normal distribution function of `x`, or its "tanh" approximation."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = check(self, "approximate", approximate, one_of("none", "tanh"))

    def forward(self, input: Any) -> Any:
        return apply(cmd.gelu(self.approximate), input)

    def extra_repr(self) -> str:
        return described(self, "approximate")


class LeakyReLU(Module):
    """`x` where it is positive, and `negative_slope·x` elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = check(self, "negative_slope", negative_slope, finite)

    def forward(self, input: Any) -> Any:
        if self.negative_slope < 0:  # `leaky_relu` has no backward then
            return apply(cmd.prelu(), *promote(input, self.negative_slope))
        return apply(cmd.leaky_relu(self.negative_slope), input)

    def extra_repr(self) -> str:
        return described(self, "negative_slope")


class ELU(Module):
    """`x` where it is positive, and `alpha·(exp(x) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = check(self, "alpha", alpha, finite)

    def forward(self, input: Any) -> Any:
        return apply(cmd.elu(self.alpha), input)

    def extra_repr(self) -> str:
        return described(self, "alpha")


class Hardtanh(Module):
    """Clamps to the range from `min_val` to `max_val`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val = check(self, "min_val", min_val, number)
        self.max_val = check(self, "max_val", max_val, between(min_val, float("inf")))

    def forward(self, input: Any) -> Any:
        return apply(cmd.clamp(self.min_val, self.max_val), input)

    def extra_repr(self) -> str:
        return described(self, "min_val", "max_val")


class Softplus(Module):
    """`log(1 + exp(beta·x)) / beta`, or `x` itself where `beta·x` exceeds `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta = check(self, "beta", beta, positive)
        self.threshold = check(self, "threshold", threshold, number)

    def forward(self, input: Any) -> Any:
        x = operand(input)
        if self.beta == 1 and self.threshold >= 20:  # there the two differ by less than 1e-9
            return apply(cmd.softplus(), x)
        scaled = x * self.beta
        smooth = apply(cmd.softplus(), scaled) / self.beta
        return apply(cmd.where(), scaled > self.threshold, x, smooth)

    def extra_repr(self) -> str:
        return described(self, "beta", "threshold")


class PReLU(Module):
    """A leaky ReLU that learns one slope, or one for each channel on axis 1."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.num_parameters = check(self, "num_parameters", num_parameters, count)
        self.init = check(self, "init", init, finite)
        self.weight = new_parameter((num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.init)

    def forward(self, input: Any) -> Any:
        x = operand(input)
        shape = (self.num_parameters, *[1] * (x.ndim - 2)) if x.ndim else ()
        return apply(cmd.prelu(), x, self.weight.reshape(shape))

    def extra_repr(self) -> str:
        return described(self, "num_parameters")


class _OverAxis(Module):
    _command: ClassVar[Any]

    def __init__(self, dim: int | None = None) -> None:
        self.dim = check(self, "dim", dim, integer)

    def forward(self, input: Any) -> Any:
        return apply(self._command(self.dim), input)

    def extra_repr(self) -> str:
        return described(self, "dim")


class Softmax(_OverAxis):
    """`exp(x)`, divided by its sum along the axis `dim`."""

    _command = cmd.softmax


class LogSoftmax(_OverAxis):
    """The logarithm of the softmax along the axis `dim`."""

    _command = cmd.log_softmax


class GLU(_OverAxis):
    """Splits the axis `dim` in two, and gates the first half by the sigmoid of the second."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim)

    def forward(self, input: Any) -> Any:
        values, gates = split(operand(input), 2, self.dim)
        return values * apply(cmd.sigmoid(), gates)


def dropout(x: Any, p: float, training: bool | None) -> Any:
    if training is False or not p:
        return x
    if (trace := current_trace()) and not isinstance(x, Symbol):
        x = trace.graph.capture(x)  # even a fixed tensor needs a new mask in each run
    return apply(cmd.dropout(p, training), x)


class Dropout(Module):
    """In training, zeroes each element with probability `p`, and scales the others to make up."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = check(self, "p", p, between(0, 1))

    def forward(self, input: Any) -> Any:
        return dropout(input, self.p, mode_of(self))

    def extra_repr(self) -> str:
        return described(self, "p")


class _ChannelDropout(Dropout):
    """Dropout of whole channels."""

    _rank: ClassVar[int]

    def forward(self, input: Any) -> Any:
        return batched(self, input, self._rank, self._dropped)

    def _dropped(self, x: Any) -> Any:
        if mode_of(self) is False:
            return x
        ones = apply(cmd.set(1), out=Spec((*x.shape[:2], *[1] * self._rank), x.dtype), like=x)
        return x * dropout(ones, self.p, mode_of(self))


class Dropout1d(_ChannelDropout):
    """Dropout of whole channels of `[N, C, L]`."""

    _rank = 1


class Dropout2d(_ChannelDropout):
    """Dropout of whole channels of `[N, C, H, W]`."""

    _rank = 2


class Dropout3d(_ChannelDropout):
    """Dropout of whole channels of `[N, C, D, H, W]`."""

    _rank = 3
