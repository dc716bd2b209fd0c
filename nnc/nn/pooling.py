"""Maximum and average pools over 1 to 3 spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from nnc import cmd
from nnc.commands.framework.parameters import count, flag, margin, optional
from nnc.core.errors import ShapeError
from nnc.core.shapes import format_shape
from nnc.expressions.dispatch import apply
from nnc.nn.arguments import Sizes, batched, check, described, per_axis, refuse
from nnc.nn.convolution import compact
from nnc.nn.module import Module


class _Pool(Module):
    _rank: ClassVar[int]

    def __init__(
        self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool
    ) -> None:
        self.kernel_size = self._sizes("kernel_size", kernel_size, count)
        self.stride = self.kernel_size if stride is None else self._sizes("stride", stride, count)
        self.padding = self._sizes("padding", padding, margin)
        self.ceil_mode = check(self, "ceil_mode", ceil_mode, flag)

    def _sizes(self, name: str, value: object, kind: Any) -> Any:
        return compact(per_axis(self, name, value, self._rank, kind))

    def _window(self) -> tuple[Any, Any, Any, bool]:
        return self.kernel_size, self.stride, self.padding, self.ceil_mode


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = self._sizes("dilation", dilation, count)
        self.return_indices = check(self, "return_indices", return_indices, flag)

    def forward(self, input: Any) -> Any:
        return batched(self, input, self._rank, self._pool)

    def extra_repr(self) -> str:
        return described(self, "kernel_size", "stride", "padding", "dilation", "ceil_mode")

    def _pool(self, x: Any) -> Any:
        y = apply(cmd.max_pool(*self._window(), dilation=self.dilation), x)
        if not self.return_indices:
            return y
        return y, apply(cmd.argmax_pool(*self._window(), dilation=self.dilation), x)


class _AveragePool(_Pool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        refuse(self, divisor_override=divisor_override)
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = check(self, "count_include_pad", count_include_pad, flag)

    def forward(self, input: Any) -> Any:
        command = cmd.average_pool(*self._window(), self.count_include_pad)
        return batched(self, input, self._rank, command)

    def extra_repr(self) -> str:
        return described(
            self, "kernel_size", "stride", "padding", ceil_mode=False, count_include_pad=True
        )


class _AdaptivePool(Module):
    """Pools to `output_size`, in which None keeps an axis as it is."""

    _rank: ClassVar[int]
    _pool: ClassVar[Any]
    _reduce: ClassVar[Any]

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size = output_size
        self._sizes()

    def forward(self, input: Any) -> Any:
        return batched(self, input, self._rank, self._pooled)

    def extra_repr(self) -> str:
        return described(self, "output_size")

    def _sizes(self) -> Any:
        return per_axis(self, "output_size", self.output_size, self._rank, optional(count))

    def _pooled(self, x: Any) -> Any:
        spatial = zip(x.shape[2:], self._sizes(), strict=True)
        changed = {axis: (n, m) for axis, (n, m) in enumerate(spatial, 2) if m not in (None, n)}
        is_named = not all(isinstance(n, int) for n, _ in changed.values())
        # A maximum is left to the pool where it can be, which gives a tie's gradient to the first.
        is_global = {m for _, m in changed.values()} == {1}
        if is_global and (is_named or self._pool is cmd.average_pool):
            return apply(self._reduce(tuple(changed)), x)
        if is_named:
            raise ShapeError(
                f"{type(self).__name__}: an axis of a named size can be pooled only to 1, "
                f"found shape {format_shape(x.shape)}"
            )
        if all(n % m == 0 for n, m in changed.values()):
            return self._windows(x, {axis: n // m for axis, (n, m) in changed.items()})
        # The windows differ in size, but each is a box, so the axes can be pooled one by one.
        for axis, (n, m) in reversed(changed.items()):
            spans = [(i * n // m, -(-(i + 1) * n // m)) for i in range(m)]
            parts = [x[(slice(None),) * axis + (slice(*span),)] for span in spans]
            pooled = [self._windows(part, {axis: part.shape[axis]}) for part in parts]
            x = apply(cmd.concat(axis), *pooled)
        return x

    def _windows(self, x: Any, kernel: dict[int, int]) -> Any:
        return apply(self._pool([kernel.get(axis, 1) for axis in range(2, x.ndim)]), x)


class _AdaptiveAveragePool(_AdaptivePool):
    _pool, _reduce = cmd.average_pool, cmd.reduce_mean


class _AdaptiveMaxPool(_AdaptivePool):
    _pool, _reduce = cmd.max_pool, cmd.reduce_max

    def __init__(
        self, output_size: int | Sequence[int | None], return_indices: bool = False
    ) -> None:
        refuse(self, return_indices=return_indices)
        super().__init__(output_size)


class MaxPool1d(_MaxPool):
    """The largest element of each window of `[N, C, L]`."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The largest element of each window of `[N, C, H, W]`."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """The largest element of each window of `[N, C, D, H, W]`."""

    _rank = 3


class AvgPool1d(_AveragePool):
    """The mean of each window of `[N, C, L]`."""

    _rank = 1


class AvgPool2d(_AveragePool):
    """The mean of each window of `[N, C, H, W]`."""

    _rank = 2


class AvgPool3d(_AveragePool):
    """The mean of each window of `[N, C, D, H, W]`."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Max pooling of `[N, C, L]` to `output_size`, in which None keeps an axis."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Max pooling of `[N, C, H, W]` to `output_size`, in which None keeps an axis."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Max pooling of `[N, C, D, H, W]` to `output_size`, in which None keeps an axis."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAveragePool):
    """Average pooling of `[N, C, L]` to `output_size`, in which None keeps an axis."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAveragePool):
    """Average pooling of `[N, C, H, W]` to `output_size`, in which None keeps an axis."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAveragePool):
    """Average pooling of `[N, C, D, H, W]` to `output_size`, in which None keeps an axis."""

    _rank = 3
