"""Batch, instance, group, layer and RMS norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from nnc import cmd
from nnc.commands.framework.parameters import between, count, flag, margin, one_or_list, optional
from nnc.core import dims
from nnc.core.creation import zeros
from nnc.core.dtypes import DType, DTypeLike
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import format_shape, listed
from nnc.expressions.dispatch import apply
from nnc.expressions.statistics import tracked_batch_norm
from nnc.nn import init
from nnc.nn.arguments import (
    Sizes,
    batched,
    check,
    described,
    new_parameter,
    operand,
    refuse,
    require_rank,
)
from nnc.nn.module import Module, mode_of
from nnc.runtime.parameters import Buffer

_epsilon = between(0, float("inf"))


class _Norm(Module):
    """A norm with a `weight` and a `bias`, each of which may be None."""

    def _add_affine(
        self,
        shape: Sequence[int],
        weight: bool,
        bias: bool,
        device: str | None,
        dtype: DTypeLike | None,
    ) -> None:
        has_bias = check(self, "bias", bias, flag) and weight
        self.weight = new_parameter(shape, device, dtype) if weight else None
        self.bias = new_parameter(shape, device, dtype) if has_bias else None
        _Norm.reset_parameters(self)

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                init.constant_(parameter, value)

    def _require_sizes(
        self, x: Any, found: Sequence[Any], expected: Sequence[int], what: str
    ) -> None:
        if len(found) != len(expected) or any(map(dims.differ, found, expected)):
            raise ShapeError(
                f"{type(self).__name__}: the input must have {what}, found {format_shape(x.shape)}"
            )

    def _require_channels(self, x: Any, channels: int) -> None:
        self._require_sizes(x, x.shape[1:2], [channels], f"{channels} channels on axis 1")


class _BatchNorm(_Norm):
    """Normalises each channel by the batch's statistics in training, and else by running ones."""

    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features = check(self, "num_features", num_features)
        self.eps = check(self, "eps", eps, _epsilon)
        self.momentum = check(self, "momentum", momentum, between(0, 1))
        self.affine = check(self, "affine", affine, flag)
        self.track_running_stats = check(self, "track_running_stats", track_running_stats, flag)
        self._add_affine((num_features,), affine, bias, device, dtype)
        blank = zeros(num_features, "float32" if dtype is None else dtype, device or "cpu")
        self.running_mean = Buffer(blank) if track_running_stats else None
        self.running_var = Buffer(blank) if track_running_stats else None
        self.reset_running_stats()

    def reset_running_stats(self) -> None:
        for statistic, value in ((self.running_mean, 0), (self.running_var, 1)):
            if statistic is not None:
                init.constant_(statistic, value)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.reset_running_stats()

    def forward(self, input: Any) -> Any:
        require_rank(self, x := operand(input), *self._ranks)
        self._require_channels(x, self.num_features)
        statistics = () if self.running_mean is None else (self.running_mean, self.running_var)
        command = cmd.batch_norm(mode_of(self) if statistics else True, self.momentum, 1, self.eps)
        return tracked_batch_norm(command, x, self.weight, self.bias, *statistics)

    def extra_repr(self) -> str:
        options = described(self, "eps", "momentum", "affine", "track_running_stats")
        return f"{self.num_features}, {options}"


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of each channel of `[N, C]` or `[N, C, L]`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of each channel of `[N, C, H, W]`."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Batch normalisation of each channel of `[N, C, D, H, W]`."""

    _ranks = (5,)


class _InstanceNorm(_Norm):
    """Normalises each channel of each sample."""

    _rank: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        refuse(self, track_running_stats=track_running_stats)
        self.num_features = check(self, "num_features", num_features, count)
        self.eps, self.momentum = check(self, "eps", eps, _epsilon), momentum
        self.affine = check(self, "affine", affine, flag)
        self._add_affine((num_features,), affine, bias, device, dtype)

    def forward(self, input: Any) -> Any:
        return batched(self, input, self._rank, self._normalise)

    def extra_repr(self) -> str:
        return f"{self.num_features}, {described(self, 'eps', 'affine')}"

    def _normalise(self, x: Any) -> Any:
        self._require_channels(x, self.num_features)
        return apply(cmd.group_norm(self.num_features, 1, self.eps), x, self.weight, self.bias)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample of `[N, C, L]`."""

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each sample of `[N, C, H, W]`."""

    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of each sample of `[N, C, D, H, W]`."""

    _rank = 3


class GroupNorm(_Norm):
    """Normalises each group of channels of each sample."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_groups = check(self, "num_groups", num_groups, count)
        self.num_channels = check(self, "num_channels", num_channels)
        if num_channels % num_groups:
            raise ParameterError(
                f"GroupNorm: {num_groups=} must divide {num_channels=}", "num_groups"
            )
        self.eps = check(self, "eps", eps, _epsilon)
        self.affine = check(self, "affine", affine, flag)
        self._add_affine((num_channels,), affine, bias, device, dtype)

    def forward(self, input: Any) -> Any:
        self._require_channels(x := operand(input), self.num_channels)
        return apply(cmd.group_norm(self.num_groups, 1, self.eps), x, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, {described(self, 'eps', 'affine')}"


class _TrailingNorm(_Norm):
    """A norm over the last axes, which have the sizes `normalized_shape`."""

    def _set_shape(self, normalized_shape: Sizes, elementwise_affine: bool) -> None:
        sizes = check(self, "normalized_shape", normalized_shape, one_or_list(margin))
        self.normalized_shape = tuple(listed(sizes))
        self.elementwise_affine = check(self, "elementwise_affine", elementwise_affine, flag)

    def _axes(self, x: Any) -> int | tuple[int, ...]:
        shape = self.normalized_shape
        if (found := x.shape[-len(shape) :]) != shape:
            self._require_sizes(x, found, shape, f"the last sizes {format_shape(shape)}")
        return -1 if len(shape) == 1 else tuple(range(-len(shape), 0))

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {described(self, 'eps', 'elementwise_affine')}"


class LayerNorm(_TrailingNorm):
    """Normalises the last axes, of the sizes `normalized_shape`, to mean 0 and variance 1."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_shape(normalized_shape, elementwise_affine)
        self.eps = check(self, "eps", eps, _epsilon)
        self._add_affine(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Any) -> Any:
        command = cmd.layer_norm(self._axes(x := operand(input)), self.eps)
        return apply(command, x, self.weight, self.bias)


class RMSNorm(_TrailingNorm):
    """Without `eps`, it adds the machine epsilon of float64 to those, and else that of float32."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self._set_shape(normalized_shape, elementwise_affine)
        self.eps = check(self, "eps", eps, optional(_epsilon))
        self._add_affine(self.normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, input: Any) -> Any:
        axes = self._axes(x := operand(input))
        default = 2.0**-52 if x.dtype is DType.FLOAT64 else 2.0**-23
        return apply(cmd.rmsnorm(axes, default if self.eps is None else self.eps), x, self.weight)
