"""The C and CUDA sources of the kernels, and the extension that cffi builds from them."""

from __future__ import annotations

import importlib
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from typing import Any, TypeAlias

from nnc.native import sources

__all__ = ["EXTENSION_PATH", "CData", "calls", "ffi", "lib"]

CData: TypeAlias = Any
_REBUILD = "run `make build` in the checkout, or install nnc again"

try:
    _extension = importlib.import_module("nnc._native")
except ModuleNotFoundError as error:
    raise ImportError(f"nnc's C extension cannot be loaded ({error}): {_REBUILD}") from error

EXTENSION_PATH = str(_extension.__file__)
ffi: Any = _extension.ffi
lib: Any = _extension.lib

# Only a checkout can fall out of step with its extension, and only it has the CPU's sources.
_is_checkout = (sources.ROOT / "cpu").exists()
if _is_checkout and sources.checksum(sources.extension_files()) != lib.NNC_SOURCE_CHECKSUM:
    raise ImportError(f"nnc's C extension was built from other sources than these: {_REBUILD}")

# runtime/calls.c, which lies in the same file.
_loader = ExtensionFileLoader("nnc._calls", EXTENSION_PATH)
calls: Any = _loader.create_module(ModuleSpec(_loader.name, _loader, origin=EXTENSION_PATH))
