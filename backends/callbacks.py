"""Steps that call Python."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from types import TracebackType

from nnc.backends.builder import Builder
from nnc.backends.region import Region
from nnc.native import CData, ffi, lib


def emit_python(
    builder: Builder, function: Callable[[list[int]], None], operands: Sequence[Region]
) -> None:
    """Adds steps that call `function` with the address of each operand."""
    width = lib.NNC_MAX_OPERANDS
    collected = threading.local()
    # A step has room for only so many operands, so earlier steps collect the others' addresses.
    for first in range(0, len(operands), width):

        def step(addresses: CData, first: int = first) -> None:
            count = min(width, len(operands) - first)
            if not first:
                collected.addresses = []
            collected.addresses.extend(ffi.cast("uintptr_t *", addresses)[0:count])
            if first + count == len(operands):
                function(collected.addresses)

        kernel = lib.nnc_call_python
        builder.emit(kernel, ffi.new_handle(step), *operands[first : first + width])


_raised = threading.local()


def raised() -> BaseException:
    """Returns and forgets the exception that a Python step raised in this thread's last run."""
    error: BaseException = vars(_raised).pop("error")
    return error


def _keep_exception(kind: type, error: BaseException, traceback: TracebackType | None) -> None:
    _raised.error = error.with_traceback(traceback)


def nnc_call_python(handle: CData, operands: CData) -> int:
    if handle:
        ffi.from_handle(handle)(operands)
    return int(lib.NNC_OK)


ffi.def_extern(error=lib.NNC_RAISED, onerror=_keep_exception)(nnc_call_python)
