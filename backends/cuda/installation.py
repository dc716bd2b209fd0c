"""Finds NVIDIA's driver, compiler and cuBLAS. Each absence is an error that says what to do."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nnc.backends.libraries import SharedLibrary, loaded_from
from nnc.core.errors import DeviceError
from nnc.native import CData, ffi

CUDA_MAJOR = 13
DRIVER = "libcuda.so.1"
CUBLAS, CUBLAS_LT = f"libcublas.so.{CUDA_MAJOR}", f"libcublasLt.so.{CUDA_MAJOR}"
_INSTALL = f"install nnc with its `cuda` extra, or the CUDA {CUDA_MAJOR} toolkit and set CUDA_HOME"
_UPDATE = "install NVIDIA's driver, version 580 or newer"
_NO_DEVICE = 100
_CAPABILITY_ATTRIBUTES = (75, 76)
OLDEST_ARCHITECTURE = 75


class Gpu(NamedTuple):
    name: str
    architecture: int
    """The compute capability as one number, such as 90."""


_started_in: int | None = None


def gpus() -> tuple[Gpu, ...]:
    """Return the GPUs, or raise if there is none. Asking the driver needs no compiled kernels."""
    if _started_in not in (None, os.getpid()):
        raise DeviceError(
            "CUDA cannot be used after fork: start processes with multiprocessing's 'spawn' method"
        )
    return _ask_driver()


@functools.cache
def _ask_driver() -> tuple[Gpu, ...]:
    global _started_in
    try:
        driver = SharedLibrary(DRIVER)
    except DeviceError as error:
        raise DeviceError(f"there is no NVIDIA driver ({error}): {_UPDATE}") from None

    def answer(function: str, signature: str, *arguments: object) -> int:
        number = ffi.new("int *")
        if status := driver.find(function, f"int (*)({signature})")(number, *arguments):
            raise DeviceError(f"the NVIDIA driver failed with error {status}: check nvidia-smi")
        return int(number[0])

    version = answer("cuDriverGetVersion", "int *")
    if version < CUDA_MAJOR * 1000:
        raise DeviceError(
            f"the NVIDIA driver is too old: it runs CUDA {version // 1000}.{version % 1000 // 10}, "
            f"not {CUDA_MAJOR}; {_UPDATE}"
        )
    status = driver.find("cuInit", "int (*)(unsigned)")(0)
    if status not in (0, _NO_DEVICE):
        raise DeviceError(
            f"the NVIDIA driver cannot start (error {status}): check nvidia-smi, and that this "
            "process was not forked from one that uses CUDA"
        )
    found = []
    for index in range(0 if status else answer("cuDeviceGetCount", "int *")):
        device, name = answer("cuDeviceGet", "int *, int", index), ffi.new("char[256]")
        driver.find("cuDeviceGetName", "int (*)(char *, int, int)")(name, len(name), device)
        major, minor = (
            answer("cuDeviceGetAttribute", "int *, int, int", attribute, device)
            for attribute in _CAPABILITY_ATTRIBUTES
        )
        found.append(Gpu(ffi.string(name).decode(errors="replace"), 10 * major + minor))
    if not found:
        raise DeviceError(
            "the NVIDIA driver sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    _started_in = os.getpid()
    return tuple(found)


def contexts() -> CData:
    """An `nnc_cuda_contexts`, once `gpus` has found the driver."""
    driver = SharedLibrary(DRIVER)
    get = driver.find("cuCtxGetCurrent", "int (*)(void **)")
    return ffi.new("nnc_cuda_contexts *", (get, driver.find("cuCtxSetCurrent", "int (*)(void *)")))


def roots() -> Iterator[Path]:
    """Yield possible toolkits: the user's choice, NVIDIA's pip packages, and the usual places."""
    yield from (
        Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)
    )
    yield from (
        Path(entry, "nvidia", f"cu{CUDA_MAJOR}") for entry in sys.path if os.path.isabs(entry)
    )
    if on_path := shutil.which("nvcc"):
        yield Path(on_path).resolve().parent.parent
    yield Path("/usr/local/cuda")


def nvcc() -> Path:
    rejected = ""
    for path in (root / "bin" / "nvcc" for root in roots()):
        try:
            printed = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        except OSError:
            continue
        release = re.search(r"release (\d+)\.\d+", printed)
        if release and int(release[1]) == CUDA_MAJOR:
            return path
        rejected = f" ({path} is {release[0] if release else 'broken'})"
    raise DeviceError(
        f"nvcc {CUDA_MAJOR} must compile nnc's kernels, but was not found{rejected}: {_INSTALL}"
    )


def cublas_path() -> str:
    """Return the cuBLAS that matches this process's cuBLASLt, and load that if none is loaded.

    cuBLAS works only with the cuBLASLt of its own release. But it links to cuBLASLt by soname, so
    it gets whichever copy was loaded first, such as PyTorch's, or else perhaps one from
    LD_LIBRARY_PATH.
    """
    if not loaded_from(CUBLAS_LT):
        folders = (root / folder for root in roots() for folder in ("lib", "lib64"))
        whole = (f for f in folders if (f / CUBLAS).exists() and (f / CUBLAS_LT).exists())
        # The loader does not look inside pip's packages, so its own search comes last.
        SharedLibrary(next((folder / CUBLAS_LT for folder in whole), CUBLAS_LT))
    folder = loaded_from(CUBLAS_LT)
    if folder is None:
        raise DeviceError(f"the file called {CUBLAS_LT} is another library")
    # A folder of links may mix installations, so the place of the file itself comes first.
    for path in ((folder / CUBLAS_LT).resolve().with_name(CUBLAS), folder / CUBLAS):
        if path.exists():
            return str(path)
    raise DeviceError(
        f"this process has loaded {folder / CUBLAS_LT}, but no {CUBLAS} lies beside it, and that "
        "of another installation would not match"
    )


@functools.cache
def cublas() -> CData:
    """An `nnc_cublas` with every function filled in."""
    table = ffi.new("nnc_cublas *")
    try:
        library = SharedLibrary(cublas_path())
        for name, field in ffi.typeof("nnc_cublas").fields:
            setattr(table, name, library.find(name, field.type))
    except DeviceError as error:
        raise DeviceError(f"cuBLAS {CUDA_MAJOR} cannot be loaded ({error}): {_INSTALL}") from None
    return table
