"""Registers NumPy functions and C kernels as the implementations of commands."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from nnc.backends.base import Implementation, add_implementation
from nnc.backends.cpu.foreign import Kernel
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.reference.adapter import by_position, emit_numpy
from nnc.commands.framework import slots
from nnc.commands.framework.base import Forward, is_built_in
from nnc.commands.framework.registry import registered
from nnc.core.dtypes import Array, DType
from nnc.core.errors import (
    DeviceError,
    DTypeError,
    Error,
    OperandError,
    ParameterError,
    ShapeError,
    brief,
    suggestion,
)
from nnc.core.shapes import format_shape

F = TypeVar("F", bound=Callable[..., object] | Kernel)


def forward(
    declaration: type[Forward],
    *,
    backend: str = "reference",
    accepts: Callable[..., bool] | None = None,
) -> Callable[[F], F]:
    """A decorator that makes a NumPy function, or a `Kernel`, the command's forward on `backend`.

    The function takes the command, then copies of the operands whose slots it names. It returns
    the outputs, or names them too and assigns to them. `backend` is "reference" for the definition,
    which works in float64, "cpu", or a new name. `accepts` takes the command and specs in the same
    way, and returns false to leave a call to the next implementation.
    """
    return _decorator(declaration, False, backend, accepts)


def backward(
    declaration: type[Forward],
    *,
    backend: str = "reference",
    accepts: Callable[..., bool] | None = None,
) -> Callable[[F], F]:
    """As `forward`, from the slots in `backward_reads` to a gradient for each input."""
    return _decorator(declaration, True, backend, accepts)


def _decorator(
    declaration: type[Forward], backward: bool, backend: str, accepts: Callable[..., bool] | None
) -> Callable[[F], F]:
    if not isinstance(declaration, type) or declaration not in registered.values():
        raise ParameterError(f"expected the class of a registered command, found {declaration!r}")

    def register(code: F) -> F:
        try:
            _check_backend(declaration, backend, code)
            implementation = _implementation(declaration, backward, backend, code, accepts)
        except Error as error:
            raise error.within(declaration.name + (" backward" if backward else "")) from None
        add_implementation(backend, declaration, backward, implementation)
        return code

    return register


def _check_backend(declaration: type[Forward], backend: object, code: object) -> None:
    if not (isinstance(backend, str) and backend.isidentifier()):
        raise DeviceError(f"a backend's name must be a word, found {brief(backend)}")
    if backend == "cuda":
        raise DeviceError("NumPy functions and C kernels run on the CPU, not on backend 'cuda'")
    if backend in ("cpu", "reference") and is_built_in(declaration):
        raise DeviceError(f"backend {backend!r} implements it already: name a backend of your own")
    if backend == "reference" and isinstance(code, Kernel):
        raise DeviceError("the reference backend is NumPy: give a kernel backend='cpu'")


def _implementation(
    declaration: type[Forward],
    backward: bool,
    backend: str,
    code: Callable[..., object] | Kernel,
    accepts: Callable[..., bool] | None,
) -> Implementation:
    read, written = _slot_names(declaration, backward)
    guard = _BySlotName(accepts or (lambda command: True), read + written)
    if isinstance(code, Kernel):
        emit = _kernel_steps(code, read, written)
    else:
        function = _assigning_outputs(_BySlotName(code, read + written), written)
        narrowest = DType.FLOAT64 if backend == "reference" else DType.FLOAT32

        def emit(builder: Primitives, command: Forward, /, **regions: Any) -> None:
            emit_numpy(builder, function, command, regions, read, narrowest)

    def implementation(builder: Primitives, command: Forward, /, **regions: Any) -> object:
        if not guard(command, {name: _specs(operand) for name, operand in regions.items()}):
            return NotImplemented
        return emit(builder, command, **regions)

    return implementation


def _slot_names(declaration: type[Forward], backward: bool) -> tuple[list[str], list[str]]:
    """Returns the names of the slots that one direction reads, and of those that it writes."""

    def names(text: str) -> list[str]:
        return [slot.name for slot in slots.parse(text)]

    if not backward:
        return names(declaration.inputs), names(declaration.outputs)
    if declaration.backward_reads is None:
        raise ParameterError("the declaration has no backward_reads, and so no backward")
    return names(declaration.backward_reads), [f"d{name}" for name in names(declaration.inputs)]


class _BySlotName:
    """A user's function, which is given the command and only the operands that it names."""

    def __init__(self, function: Callable[..., object], names: Collection[str]) -> None:
        try:
            signature = inspect.signature(function)
            signature.bind_partial(None)
        except (TypeError, ValueError):
            expected = f"a function of (command, {', '.join(names)})"
            raise ParameterError(f"expected {expected}, found {brief(function)}") from None
        first, *others = signature.parameters.values()
        if first.name in names:
            raise ParameterError(f"the command comes first, before the operand {first.name}")
        for each in others:
            required = each.default is each.empty and each.kind is not each.VAR_KEYWORD
            if required and each.name not in names:
                raise ParameterError(f"it has no slot {each.name!r}{suggestion(each.name, names)}")
        takes_all = any(each.kind is each.VAR_KEYWORD for each in others)
        self.names = [name for name in names if takes_all or name in signature.parameters]
        self._function = function

    def __call__(self, command: Forward, operands: Mapping[str, Any]) -> object:
        return self._function(command, **{name: operands[name] for name in self.names})


def _kernel_steps(kernel: Kernel, read: Sequence[str], written: Sequence[str]) -> Implementation:
    def emit(builder: Primitives, command: Forward, /, **regions: Any) -> object:
        inputs, outputs = (
            [region for _, region in _flattened(regions, names)] for names in (read, written)
        )
        if not kernel.accepts(inputs + outputs):
            return NotImplemented
        kernel.emit(builder, command, inputs, outputs)
        return None

    return emit


def _assigning_outputs(function: _BySlotName, written: Sequence[str]) -> Callable[..., None]:
    """Adapts a user's function, which may return its outputs, to one that assigns to them."""

    def fill(command: Forward, /, **arrays: Any) -> None:
        returned, outputs = function(command, arrays), _flattened(arrays, written)
        if returned is None:
            outputs = [(name, array) for name, array in outputs if name not in function.names]
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if returned is not None and len(results) > len(outputs):
            raise OperandError(f"expected results for {', '.join(written)}, found {len(results)}")
        results += [None] * len(outputs)
        for (name, output), result in zip(outputs, results, strict=False):
            if output is not None:
                _store(name, output, result)

    return fill


def _store(name: str, output: Array, result: object) -> None:
    if result is None:
        raise OperandError(f"the function returned nothing for {name}")
    array = np.asarray(result)
    if array.shape != output.shape:
        raise ShapeError(
            f"{name} must have shape {format_shape(output.shape)}, "
            f"but the function returned {format_shape(array.shape)}"
        )
    truncates = array.dtype.kind == "f" and output.dtype.kind != "f"
    if truncates or not np.can_cast(array.dtype, np.float64):
        raise DTypeError(f"{name} must be {output.dtype}, but the function returned {array.dtype}")
    output[...] = array


def _flattened(operands: Mapping[str, Any], names: Sequence[str]) -> list[tuple[str, Any]]:
    return [(slot.name, each) for slot, each in by_position({n: operands[n] for n in names})]


def _specs(operand: Any) -> object:
    if isinstance(operand, list):
        return list(map(_specs, operand))
    return operand and operand.layout.spec
