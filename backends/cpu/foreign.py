"""C functions of other packages, as steps of a program."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nnc.backends.libraries import SharedLibrary
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.region import Region
from nnc.commands.framework.base import Forward
from nnc.core import shapes
from nnc.core.dtypes import DType, DTypeLike, as_dtype
from nnc.core.errors import DTypeError, OperandError, ParameterError, brief
from nnc.native import ffi, lib

_HALVES = (DType.FLOAT16, DType.BFLOAT16)


class Kernel:
    """The function `name` of a shared library, with the signature in nnc_kernel.h.

    It declines calls with an operand that is not of one of `dtypes`, but 16-bit floats reach it as
    float32. It gets the command's parameters as doubles, with NaN for None, or else the numbers
    that `parameters(command)` returns.
    """

    def __init__(
        self,
        library: str | os.PathLike[str],
        name: str,
        *,
        dtypes: Sequence[DTypeLike] = ("float32",),
        parameters: Callable[[Any], Iterable[float]] | None = None,
    ) -> None:
        if not isinstance(library, str | os.PathLike) or not isinstance(name, str):
            found = f"{brief(library)} and {brief(name)}"
            raise ParameterError(f"expected a library's path and a function's name, found {found}")
        self._dtypes = set(map(as_dtype, shapes.listed(dtypes)))
        if not self._dtypes.isdisjoint(_HALVES):
            raise DTypeError(f"kernel {name}: 16-bit floats reach it as float32, so list that")
        self._name = name
        self._function = SharedLibrary(os.path.abspath(library)).find(name, "nnc_kernel_function *")
        self._parameters = parameters or (lambda command: command.params.values())

    def accepts(self, operands: Iterable[Region | None]) -> bool:
        """Whether the kernel takes a call with these operands."""
        return all(_passed_dtype(region) in self._dtypes for region in operands if region)

    def emit(
        self,
        builder: Primitives,
        command: Forward,
        inputs: Sequence[Region | None],
        outputs: Sequence[Region | None],
    ) -> None:
        """Emit the call. Operands that are not dense, or are 16-bit floats, go through copies."""
        if (count := len(inputs) + len(outputs)) > lib.NNC_MAX_OPERANDS:
            raise OperandError(
                f"{command.title}: kernel {self._name} can have at most {lib.NNC_MAX_OPERANDS} "
                f"operands, found {count}"
            )
        dense = [region and _dense(builder, region) for region in (*inputs, *outputs)]
        parameters = self._numbers(command)
        fields = {
            "function": self._function,
            "arrays": [_array(region) if region else {} for region in dense],
            "input_count": len(inputs),
            "output_count": len(outputs),
            "parameter_count": len(parameters),
            "parameters": parameters,
        }
        _copy(builder, dense[: len(inputs)], inputs)
        step = ffi.addressof(lib, "nnc_call_foreign")
        builder.emit(step, ffi.new("nnc_foreign *", fields), *dense)
        _copy(builder, outputs, dense[len(inputs) :])

    def _numbers(self, command: Forward) -> list[float]:
        values = [math.nan if value is None else value for value in self._parameters(command)]
        for value in values:
            if not hasattr(value, "__float__"):
                raise ParameterError(
                    f"{command.title}: kernel {self._name} takes only numbers, found "
                    f"{brief(value)}: give it a function `parameters` that converts them"
                )
        return list(map(float, values))


def _passed_dtype(region: Region) -> DType:
    return DType.FLOAT32 if region.dtype in _HALVES else region.dtype


def _dense(builder: Primitives, region: Region) -> Region:
    dtype = _passed_dtype(region)
    fits = region.layout.is_contiguous and region.dtype is dtype
    return region if fits else builder.scratch(region.shape, dtype)


def _array(region: Region) -> dict[str, object]:
    dtype = getattr(lib, f"NNC_ARRAY_{region.dtype.name}")
    return {"size": region.size, "dtype": dtype, "rank": region.rank, "shape": region.shape}


def _copy(
    builder: Primitives, targets: Sequence[Region | None], sources: Sequence[Region | None]
) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target and source and target is not source:
            builder.copy(target, source)
