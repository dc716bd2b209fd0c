"""Loads shared libraries, and looks up the kernels that ours export for each compute type."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from nnc.backends.program import last_error
from nnc.core.dtypes import DType
from nnc.core.errors import DeviceError
from nnc.native import CData, ffi, lib

_SUFFIXES = {
    DType.FLOAT32: "_f32",
    DType.FLOAT64: "_f64",
    DType.INT64: "_i64",
    DType.UINT64: "_u64",
    None: "",
}
_RTLD_DI_ORIGIN, _PATH_MAX = 6, 4096


def loaded_from(soname: str) -> Path | None:
    """Returns the folder from which this process has loaded `soname`, or None if it has not."""
    try:
        handle = ctypes.CDLL(soname, os.RTLD_NOLOAD)._handle  # noqa: SLF001 (documented API)
    except OSError:
        return None
    folder = ctypes.create_string_buffer(_PATH_MAX)
    ctypes.CDLL(None).dlinfo(ctypes.c_void_p(handle), _RTLD_DI_ORIGIN, folder)
    return Path(os.fsdecode(folder.value))


class SharedLibrary:
    def __init__(self, path: str | os.PathLike[str], variant: str = "") -> None:
        self._path = path
        self._symbols: dict[tuple[str, DType | None, str], CData] = {}
        self._variant = variant and f"_{variant}"
        self._handle = lib.nnc_open_library(os.fsencode(path))
        if not self._handle:
            raise last_error(lib.NNC_DEVICE_FAILED)

    def find(self, name: str, ctype: CData = "void *") -> CData:
        address = lib.nnc_find_symbol(self._handle, name.encode())
        if not address:
            raise DeviceError(f"{self._path} has no {name}")
        return ffi.cast(ctype, address)

    def symbol(self, name: str, real: DType | None, ctype: str = "void *") -> CData:
        """Returns the symbol that our C sources define as `VARIANT(name)`."""
        if (key := (name, real, ctype)) not in self._symbols:
            self._symbols[key] = self.find(f"nnc_{name}{_SUFFIXES[real]}{self._variant}", ctype)
        return self._symbols[key]
