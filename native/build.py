"""Builds the extension. Kernels are compiled once for each instruction set and compute type."""

from __future__ import annotations

import functools
import os
import re
import runpy
import shlex
import subprocess
import sysconfig
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cffi
from setuptools import Extension
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
# Loaded by path, since importing the package would need the extension.
SOURCES = runpy.run_path(str(ROOT / "sources.py"))
Unit = SOURCES["Unit"]

X86_EXTENSIONS = {
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx512": [
        *("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"),
        "-mprefer-vector-width=512",
    ],
}
FLAGS = [
    *("-std=gnu11", "-O3", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra"),
    "-ffp-contract=off",  # a fused multiply-add happens only where the source asks for one
    "-fno-math-errno",
    "-fno-trapping-math",  # changes no result, and lets loops that choose between floats vectorise
    "-fno-strict-aliasing",  # operands are raw memory
    "-fwrapv",  # integer data wraps around, as in NumPy
    "-D_GNU_SOURCE=1",
]
# These headers are also the declarations that Python sees.
INTERFACE = [
    "runtime/run.h",
    "runtime/control.h",
    "runtime/traces.h",
    "runtime/thread_pool.h",
    "runtime/callers.h",
    "runtime/processor.h",
    "runtime/dlpack.h",
    "runtime/libraries.h",
    "include/nnc_kernel.h",
    "runtime/foreign.h",
    # Sorted, each folder's arguments.h comes before the headers that need it.
    *(f"shared/{path.name}" for path in sorted(ROOT.glob("shared/*arguments.h"))),
    "shared/messages.h",
    *(f"cpu/{path.name}" for path in sorted(ROOT.glob("cpu/*arguments.h"))),
    "cuda/cublas.h",
    "cuda/interface.h",
]


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")


def users_flags() -> list[str]:
    return shlex.split(os.environ.get("CFLAGS", ""))


@functools.cache
def preamble() -> str:
    """Return the compiler's predefined macros, which identify its version and its target."""
    command = [*compiler(), *users_flags(), "-dD", "-P", "-E", "-x", "c", os.devnull]
    return subprocess.check_output(command, text=True)


def is_defined(macro: str) -> bool:
    return f"#define __{macro}__ " in preamble()


def target_flags() -> list[str]:
    # On Arm, gcc 12 moves loads to the top of a loop before it allocates registers. A tile
    # of 6 by 4 vectors has only four registers to spare, so its sums would be spilled.
    return ["-fno-schedule-insns"] if is_defined("aarch64") and not is_defined("clang") else []


def units() -> Iterator[Any]:
    extensions = X86_EXTENSIONS if is_defined("x86_64") else {}
    for name, source, macros in SOURCES["units"]("cpu/*.c"):
        for isa, flags in {"baseline": [], **extensions}.items():
            yield Unit(f"{name}_{isa}", source, [*flags, f"-DNNC_ISA={isa}", *macros])
    for name, (machine, isa, flag, stem) in SOURCES["FEATURES"].items():
        if is_defined(machine):
            macros = [f"-DNNC_ISA={isa}", f"-DNNC_FEATURE={name}", "-DNNC_REAL_F32"]
            flags = [*extensions.get(isa, []), flag, *macros]
            yield Unit(f"{stem}_{name}", ROOT / f"cpu/{stem}.c", flags)
    python = ["-isystem", sysconfig.get_path("include"), "-DPy_LIMITED_API=0x030b0000"]
    for source in sorted(ROOT.glob("runtime/*.c")):
        yield Unit(source.stem, source, python)


def write_bindings(path: Path) -> None:
    ffi = cffi.FFI()
    for header in INTERFACE:
        ffi.cdef(re.sub(r"(?m)^#.*", "", (ROOT / header).read_text(encoding="utf-8")))
    ffi.cdef('extern "Python+C" int nnc_call_python(const void *, char *const *);')
    ffi.cdef("#define NNC_SOURCE_CHECKSUM ...")
    checksum = SOURCES["checksum"](SOURCES["extension_files"]())
    includes = "".join(f'#include "{header}"\n' for header in INTERFACE)
    ffi.set_source("nnc._native", f"{includes}#define NNC_SOURCE_CHECKSUM {checksum}u\n")
    ffi.emit_c_code(str(path))


def included(path: Path, found: set[Path]) -> set[Path]:
    """`path` and every header of ours that it includes."""
    if path not in found:
        found.add(path)
        for name in re.findall(r'#include "(.+)"', path.read_text(encoding="utf-8")):
            included(ROOT / name, found)
    return found


def compile_unit(unit: Any, folder: Path) -> str:
    """Return the unit's object file, which is cached by its sources, flags and compiler."""
    paths = [f"-I{ROOT.name}", "-c", str(unit.source.relative_to(ROOT.parent))]
    command = [*compiler(), *FLAGS, *target_flags(), *unit.flags, *users_flags(), *paths]
    text = SOURCES["checksum"](sorted(included(unit.source, set())))
    stamp = zlib.crc32(repr((command, preamble())).encode(), text)
    target = folder / f"{unit.name}-{stamp:08x}.o"
    if not target.exists():
        for outdated in folder.glob(f"{unit.name}-*.o"):
            outdated.unlink()
        partial = target.with_suffix(".partial")
        subprocess.run([*command, "-o", str(partial)], cwd=ROOT.parent, check=True)
        partial.replace(target)
    return str(target)


class BuildNative(build_ext):
    def build_extension(self, ext: Extension) -> None:
        # A folder that outlasts the build makes the next one quick.
        folder = Path(os.environ.get("NNC_BUILD_DIR") or self.build_temp).resolve()
        bindings = Path(self.build_temp, "bindings.c")
        for needed in (folder, bindings.parent):
            needed.mkdir(parents=True, exist_ok=True)
        write_bindings(bindings)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with ThreadPoolExecutor(cores) as threads:
            ext.extra_objects = list(threads.map(lambda unit: compile_unit(unit, folder), units()))
        ext.sources = [str(bindings)]
        self.force = True
        super().build_extension(ext)


EXTENSION = Extension(
    "nnc._native",
    sources=[],
    include_dirs=[str(ROOT)],
    libraries=["m", "dl"],
    extra_compile_args=["-g0"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
)
