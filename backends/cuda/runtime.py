"""Loads the CUDA library, compiling it first if need be."""

from __future__ import annotations

import functools
from collections.abc import Callable

from nnc.backends.cuda import compiler, installation
from nnc.backends.libraries import SharedLibrary
from nnc.backends.program import last_error
from nnc.core.errors import DeviceError
from nnc.native import CData, ffi, lib


def architectures() -> set[int]:
    """Return the architectures of this machine's GPUs. Those too old count only if all are."""
    present = {gpu.architecture for gpu in installation.gpus()}
    return {number for number in present if number >= installation.OLDEST_ARCHITECTURE} or present


@functools.cache
def library() -> SharedLibrary:
    return SharedLibrary(compiler.build(architectures()))


@functools.cache
def api() -> CData:
    """The library's `nnc_cuda_runtime`."""
    table = library().find("nnc_cuda", "nnc_cuda_runtime *")
    ours = (ffi.addressof(lib, name) for name in ("nnc_last_fault", "nnc_run"))
    table.connect(*ours, installation.contexts())
    return table


def check(status: int) -> None:
    if status:
        raise last_error(status)


def diagnosis() -> dict[str, object]:
    """Describe each component, or give the error that using it would raise. Compiles nothing."""

    def devices() -> str:
        return ", ".join(
            f"cuda:{index} {gpu.name} (sm_{gpu.architecture})"
            for index, gpu in enumerate(installation.gpus())
        )

    def cublas() -> str:
        installation.cublas()
        return installation.cublas_path()

    def kernels() -> object:
        return compiler.cached(architectures()) or "compiled on first use, or by `nnc cuda build`"

    checks: dict[str, Callable[[], object]] = {
        "devices": devices,
        "nvcc": installation.nvcc,
        "cuBLAS": cublas,
        "kernels": kernels,
    }
    facts: dict[str, object] = {}
    for name, find in checks.items():
        try:
            facts[name] = find()
        except DeviceError as error:
            if str(error) not in facts.values():
                facts[name] = str(error)
    return facts
