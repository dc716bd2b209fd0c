"""Convolutions over 1 to 3 spatial axes, and their transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from nnc import cmd
from nnc.commands.framework.parameters import count, flag, margin, one_of
from nnc.core.dtypes import DTypeLike
from nnc.core.errors import ParameterError, ShapeError, brief
from nnc.expressions.dispatch import apply
from nnc.nn import init
from nnc.nn.arguments import Sizes, batched, check, described, new_parameter, per_axis, refuse
from nnc.nn.module import Module

_PADDING_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "replicate",
    "circular": "wrap",
}


class _Filters(Module):
    _rank: ClassVar[int]
    _is_transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        name, rank = type(self).__name__, self._rank
        self.in_channels = check(self, "in_channels", in_channels)
        self.out_channels = check(self, "out_channels", out_channels)
        self.kernel_size = per_axis(self, "kernel_size", kernel_size, rank, count)
        self.stride = per_axis(self, "stride", stride, rank, count)
        if isinstance(padding, str) and not self._is_transposed:
            self.padding = check(self, "padding", padding, one_of("same", "valid"))
        else:
            self.padding = per_axis(self, "padding", padding, rank, margin)
        if self.padding == "same" and max(self.stride) > 1:
            raise ParameterError(f"{name}: padding='same' needs a stride of 1", "padding")
        self.dilation = per_axis(self, "dilation", dilation, rank, count)
        self.groups = check(self, "groups", groups, count)
        if in_channels % groups or out_channels % groups:
            problem = f"{groups=} must divide both {in_channels=} and {out_channels=}"
            raise ParameterError(f"{name}: {problem}", "groups")
        self.padding_mode = check(self, "padding_mode", padding_mode, one_of(*_PADDING_MODES))
        first, second = (out_channels, in_channels)[:: -1 if self._is_transposed else 1]
        self.weight = new_parameter((first, second // groups, *self.kernel_size), device, dtype)
        has_bias = check(self, "bias", bias, flag)
        self.bias = new_parameter((out_channels,), device, dtype) if has_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.by_fan_in(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        extra = {"output_padding": zeros} if self._is_transposed else {}
        defaults = {"padding": zeros, "dilation": ones, **extra, "groups": 1}
        options = described(self, "kernel_size", "stride", **defaults, padding_mode="zeros")
        bias = ", bias=False" * (self.bias is None)
        return f"{self.in_channels}, {self.out_channels}, {options}{bias}"

    def _weights(self) -> tuple[Any, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)


class _Convolution(_Filters):
    def forward(self, input: Any) -> Any:
        return batched(self, input, self._rank, self._convolve)

    def _convolve(self, x: Any) -> Any:
        padding: Any = 0 if self.padding == "valid" else self.padding
        if self.padding_mode != "zeros" and padding:
            if padding == "same":
                totals = [d * (k - 1) for d, k in zip(self.dilation, self.kernel_size, strict=True)]
                pairs = [(total // 2, total - total // 2) for total in totals]
            else:
                pairs = [(side, side) for side in padding]
            x = apply(cmd.pad([(0, 0), (0, 0), *pairs], _PADDING_MODES[self.padding_mode]), x)
            padding = 0
        stride, padding, dilation = map(compact, (self.stride, padding, self.dilation))
        return apply(cmd.convolution(stride, padding, dilation, self.groups), x, *self._weights())


class _TransposedConvolution(_Filters):
    _is_transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        refuse(self, padding_mode=None if padding_mode == "zeros" else padding_mode)
        self.output_padding = per_axis(self, "output_padding", output_padding, self._rank, margin)
        sizes = in_channels, out_channels, kernel_size
        super().__init__(*sizes, stride, padding, dilation, groups, bias, "zeros", device, dtype)

    def forward(self, input: Any, output_size: Sequence[int] | None = None) -> Any:
        """`output_size`, whose last entries are the spatial sizes, replaces `output_padding`."""

        def convolve(x: Any) -> Any:
            extra = self.output_padding if output_size is None else self._extra(x, output_size)
            stride, padding, dilation = map(compact, (self.stride, self.padding, self.dilation))
            command = cmd.convolution_transpose(stride, padding, extra, dilation, self.groups)
            return apply(command, x, *self._weights())

        return batched(self, input, self._rank, convolve)

    def _extra(self, x: Any, output_size: Sequence[int]) -> tuple[int, ...]:
        axes = zip(
            x.shape[2:], self.stride, self.padding, self.dilation, self.kernel_size, strict=True
        )
        least = [(n - 1) * s - 2 * p + d * (k - 1) + 1 for n, s, p, d, k in axes]
        wanted = tuple(output_size)[-self._rank :]
        extra = tuple(size - low for size, low in zip(wanted, least, strict=False))
        if len(extra) < self._rank or not all(
            isinstance(each, int) and 0 <= each < stride
            for each, stride in zip(extra, self.stride, strict=True)
        ):
            raise ShapeError(
                f"{type(self).__name__}: output_size must be {least}, plus a number below the "
                f"stride, found {brief(output_size)}"
            )
        return extra


def compact(sizes: Any) -> Any:
    """Turns equal entries into one number, as a graph file would have them."""
    return sizes[0] if isinstance(sizes, tuple) and len(set(sizes)) == 1 else sizes


class Conv1d(_Convolution):
    """A convolution of `[N, C, L]` with learned filters."""

    _rank = 1


class Conv2d(_Convolution):
    """A convolution of `[N, C, H, W]` with learned filters."""

    _rank = 2


class Conv3d(_Convolution):
    """A convolution of `[N, C, D, H, W]` with learned filters."""

    _rank = 3


class ConvTranspose1d(_TransposedConvolution):
    """A transposed convolution of `[N, C, L]` with learned filters."""

    _rank = 1


class ConvTranspose2d(_TransposedConvolution):
    """A transposed convolution of `[N, C, H, W]` with learned filters."""

    _rank = 2


class ConvTranspose3d(_TransposedConvolution):
    """A transposed convolution of `[N, C, D, H, W]` with learned filters."""

    _rank = 3
