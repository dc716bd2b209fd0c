"""Starting values for parameters. Weights are taken to be [out, in, *kernel]."""

from __future__ import annotations

import hashlib
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.random import RandomState

from nnc.commands.framework import rules
from nnc.commands.framework.parameters import between, checked, number
from nnc.core import shapes
from nnc.core.creation import full, tensor
from nnc.core.dtypes import Array, DTypeLike, as_dtype
from nnc.core.errors import DTypeError, OutOfMemoryError, ParameterError, brief, suggestion
from nnc.core.tensor import Tensor


def initialize(
    name: str,
    shape: int | Sequence[int],
    init: str | float,
    dtype: DTypeLike = "float32",
    seed: int = 0,
    **options: float,
) -> Tensor:
    """The starting value of the parameter called `name`.

    `init` is a number to fill it with, "zeros", "ones", or a distribution: "kaiming", "xavier",
    "normal" or "uniform". Random values depend on `name` and `seed`, not on other parameters.
    """
    sizes, element = shapes.concrete(shapes.as_shape(shape)), as_dtype(dtype)
    if not isinstance(init, str) or init in _FILLS:
        _check_options(options, ())
        value = _FILLS[init] if isinstance(init, str) else checked("init", init, number)
        rules.require_representable(element, "init", value)
        return full(sizes, value, element)
    if init not in _DISTRIBUTIONS:
        raise ParameterError(f"unknown init {brief(init)}{suggestion(init, INITS)}", "init")
    if not element.is_float:
        raise DTypeError(f"init {init!r} needs a float dtype, found {element}")
    draw = _DISTRIBUTIONS[init]
    _check_options(options, list(inspect.signature(draw).parameters)[2:])
    try:
        return tensor(draw(random_stream(name, seed), sizes, **options), element)
    except MemoryError:
        raise OutOfMemoryError(
            f"shape {shapes.format_shape(sizes)} does not fit in memory"
        ) from None


def random_stream(name: str, seed: int) -> RandomState:
    """Random numbers that follow from a name and a seed alone."""
    if not isinstance(name, str):
        raise ParameterError(f"a name must be text, found {brief(name)}", "name")
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or seed < 0:
        raise ParameterError(f"seed must be a whole number, 0 or more, found {brief(seed)}", "seed")
    # Of NumPy's generators, only RandomState promises the same numbers in every release.
    digest = hashlib.sha256(f"{seed} {name}".encode(errors="surrogatepass")).digest()
    return RandomState(np.frombuffer(digest, "<u4"))


def _kaiming(random: RandomState, shape: tuple[int, ...]) -> Array:
    return _normal(random, shape, std=math.sqrt(2 / fans(shape)[0]))


def _xavier(random: RandomState, shape: tuple[int, ...]) -> Array:
    bound = math.sqrt(6 / sum(fans(shape)))
    return _uniform(random, shape, -bound, bound)


def _normal(random: RandomState, shape: tuple[int, ...], mean: float = 0, std: float = 1) -> Array:
    return random.normal(mean, checked("std", std, between(0, _LARGEST_OPTION)), shape)


def _uniform(random: RandomState, shape: tuple[int, ...], low: float = 0, high: float = 1) -> Array:
    return random.uniform(low, checked("high", high, between(low, _LARGEST_OPTION)), shape)


_FILLS = {"zeros": 0, "ones": 1}
_DISTRIBUTIONS: dict[str, Callable[..., Array]] = {
    "kaiming": _kaiming,
    "xavier": _xavier,
    "normal": _normal,
    "uniform": _uniform,
}
INITS = (*_DISTRIBUTIONS, *_FILLS)
_LARGEST_OPTION = float(np.finfo(np.float32).max)


def fans(shape: tuple[int, ...]) -> tuple[int, int]:
    """How many inputs feed one output, and how many outputs one input feeds."""
    outputs, inputs, *kernel = shape if len(shape) > 1 else (math.prod(shape),) * 2
    return max(inputs * math.prod(kernel), 1), max(outputs * math.prod(kernel), 1)


def _check_options(options: Mapping[str, float], known: Sequence[str]) -> None:
    for key, value in options.items():
        if key not in known:
            raise ParameterError(f"this init has no option {key!r}{suggestion(key, known)}", key)
        checked(key, value, between(-_LARGEST_OPTION, _LARGEST_OPTION))
