"""Adds the command `snake` to nnc: its declaration, a NumPy reference, and float32 C kernels."""

import sysconfig
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import nnc
from nnc import extend

Array = NDArray[np.float64]


@extend.register
class snake(extend.Forward):
    """`y = x + gain·sin²(alpha·x)`, with a frequency `alpha` for each channel of the last axis."""

    gain: extend.Number = 1
    inputs = "x, alpha"
    backward_reads = "dy, x, alpha"

    def infer(self, x: extend.Spec, alpha: extend.Spec) -> extend.Spec:
        if not x.shape:
            raise nnc.ShapeError("x must have a channel axis, found shape []")
        extend.require_shape("alpha", alpha, x.shape[-1:])
        return extend.Spec(x.shape, extend.common_dtype(x=x, alpha=alpha))


@extend.forward(snake)
def values(command: snake, x: Array, alpha: Array) -> Array:
    wave: Array = np.sin(alpha * x)
    return x + command.gain * wave**2


@extend.backward(snake)
def gradients(command: snake, dy: Array, x: Array, alpha: Array) -> tuple[Array, Array]:
    slope = dy * command.gain * np.sin(2 * alpha * x)
    return dy + slope * alpha, (slope * x).sum(tuple(range(x.ndim - 1)))


_LIBRARY = Path(__file__).with_name(f"kernels{sysconfig.get_config_var('EXT_SUFFIX')}")
extend.forward(snake, backend="cpu")(extend.Kernel(_LIBRARY, "snake_forward"))
extend.backward(snake, backend="cpu")(extend.Kernel(_LIBRARY, "snake_backward"))
