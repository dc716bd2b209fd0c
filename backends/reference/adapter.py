"""Turns functions on NumPy arrays into implementations."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from nnc.backends.base import Implementations
from nnc.backends.builder import Builder
from nnc.backends.callbacks import emit_python
from nnc.backends.region import Region
from nnc.commands.framework import slots
from nnc.commands.framework.base import Forward
from nnc.core.dtypes import Array, DType
from nnc.core.errors import OutOfMemoryError
from nnc.core.storage import host_array

F = TypeVar("F", bound=Callable[..., None])
# Adjusts a command's parameters to its operands' real dtypes, which the float64 copies hide.
Adjust: TypeAlias = Callable[[Any, Mapping[str, Any]], Forward]

implementations = Implementations()


def forward(*declarations: type[Forward], adjust: Adjust | None = None) -> Callable[[F], F]:
    """Registers `function(command, **arrays)`, which assigns to the arrays of its outputs.

    Float operands arrive as float64 copies, and outputs are rounded and stored after it returns.
    """
    return _decorator(declarations, False, adjust)


def backward(*declarations: type[Forward], adjust: Adjust | None = None) -> Callable[[F], F]:
    """Registers a backward like `forward`.

    It gets the slots it reads, and a gradient may be None.
    """
    return _decorator(declarations, True, adjust)


def _decorator(
    declarations: tuple[type[Forward], ...], backward: bool, adjust: Adjust | None
) -> Callable[[F], F]:
    def enter(function: F) -> F:
        def emit(builder: Builder, command: Forward, **operands: Any) -> None:
            read = {slot.name for slot in (command.backward if backward else command).reads}
            emit_numpy(
                builder, function, adjust(command, operands) if adjust else command, operands, read
            )

        implementations.update({(declaration, backward): emit for declaration in declarations})
        return function

    return enter


def by_position(operands: Mapping[str, Any]) -> list[tuple[slots.Slot, Any]]:
    """Flattens operands by name back into a list of slots and operands, undoing `slots.by_name`."""
    return [
        (slots.Slot(name, variadic=isinstance(operand, list)), each)
        for name, operand in operands.items()
        for each in (operand if isinstance(operand, list) else [operand])
    ]


def emit_numpy(
    builder: Builder,
    function: Callable[..., None],
    command: Forward,
    operands: Mapping[str, Any],
    read: Collection[str],
    narrowest: DType = DType.FLOAT64,
) -> None:
    """Adds a step that calls `function` on copies, in which floats are at least `narrowest`.

    Unlike a view, a copy stays valid however long the function, or a traceback, keeps it.
    """
    places = by_position(operands)

    def call(addresses: list[int]) -> None:
        try:
            compute(addresses)
        except MemoryError:
            raise OutOfMemoryError("the operands' working copies do not fit in memory") from None

    def compute(addresses: list[int]) -> None:
        remaining = iter(addresses)
        views = [
            region and host_array(next(remaining), region.layout, writable=slot.name not in read)
            for slot, region in places
        ]
        try:
            with np.errstate(all="ignore"):
                arrays = [_working_copy(view, narrowest) for view in views]
                function(command, **slots.by_name((slot for slot, _ in places), arrays))
                _store(views, arrays)
        finally:
            views.clear()  # their memory may be freed before a debugger shows them

    regions: list[Region] = [region for _, region in places if region]
    emit_python(builder, call, regions)


def _working_copy(view: Array | None, narrowest: DType) -> Array | None:
    if view is None:
        return None
    is_float = view.dtype.kind not in "iub"
    dtype = narrowest.numpy if is_float and view.itemsize < narrowest.itemsize else view.dtype
    if view.flags.writeable:
        return np.full(view.shape, np.nan if is_float else 0, dtype)  # shows what is left unwritten
    return np.array(view, dtype, order="C")


def _store(views: Sequence[Array | None], arrays: Sequence[Array | None]) -> None:
    for view, array in zip(views, arrays, strict=True):
        if view is not None and view.flags.writeable:
            view[...] = array
