"""Builds the extension. Kernels are compiled once for each instruction set and compute type."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import runpy
import shlex
import subprocess
import sys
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
    "cuda/fused_arguments.h",
]


def require_supported_python() -> None:
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit(
            "nnc does not run on a free-threaded Python, which lacks the limited API: install it "
            "with an ordinary build of Python 3.11 or newer."
        )


def require_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit(
            "Building nnc from source needs Python's C headers, and this Python has none: install "
            "them (python3-dev on Debian and Ubuntu, python3-devel on Fedora)."
        )


def announce(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
    # pip hides what a build prints, and minutes of silence look like a hang.
    if not sys.stderr.isatty():
        with contextlib.suppress(OSError), open("/dev/tty", "w", encoding="utf-8") as terminal:
            print(f"\n{text}", file=terminal)


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")


def users_flags() -> list[str]:
    return shlex.split(os.environ.get("CFLAGS", ""))


@functools.cache
def preamble() -> str:
    """Return the compiler's predefined macros, which identify its version and its target."""
    command = [*compiler(), *users_flags(), "-dD", "-P", "-E", "-x", "c", os.devnull]
    try:
        return subprocess.check_output(command, text=True)
    except (OSError, subprocess.CalledProcessError):
        sys.exit(
            f"Building nnc from source needs a C compiler, and `{command[0]}` could not be run: "
            "install gcc or clang, or name your compiler in the variable CC."
        )


def is_defined(macro: str) -> bool:
    return f"#define __{macro}__ " in preamble()


def target_flags() -> list[str]:
    # On Arm, gcc 12 moves loads to the top of a loop before it allocates registers. A tile
    # of 6 by 4 vectors has only four registers to spare, so its sums would be spilled.
    return ["-fno-schedule-insns"] if is_defined("aarch64") and not is_defined("clang") else []


def units() -> Iterator[Any]:
    extensions = X86_EXTENSIONS if is_defined("x86_64") else {}
    for name, source, macros in SOURCES["units"]("cpu/*.c"):
        # Kernels that few need are compiled for size, which keeps the package under 15 MB: those
        # for uint64, and those for x86 processors without AVX2, apart from their products.
        baseline = ["-Os"] if extensions and "microkernel" not in source.stem else []
        rare = ["-Os"] if name.endswith("u64") else []
        for isa, flags in {"baseline": baseline, **extensions}.items():
            yield Unit(f"{name}_{isa}", source, [*flags, *rare, f"-DNNC_ISA={isa}", *macros])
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


def command_for(unit: Any) -> list[str]:
    paths = [f"-I{ROOT.name}", "-c", str(unit.source.relative_to(ROOT.parent))]
    return [*compiler(), *FLAGS, *target_flags(), *unit.flags, *users_flags(), *paths]


def object_name(unit: Any) -> str:
    """Return a name that changes with the unit's sources, flags and compiler."""
    text = SOURCES["checksum"](sorted(SOURCES["included"](unit.source, set())))
    stamp = zlib.crc32(repr((command_for(unit), preamble())).encode(), text)
    return f"{unit.name}-{stamp:08x}.o"


def compile_unit(unit: Any, target: Path) -> None:
    for outdated in target.parent.glob(f"{unit.name}-*.o"):
        outdated.unlink()
    partial = target.with_suffix(".partial")
    subprocess.run([*command_for(unit), "-o", str(partial)], cwd=ROOT.parent, check=True)
    partial.replace(target)


def compile_objects(folder: Path) -> list[str]:
    """Return every object file, and compile those that `folder` does not hold yet."""
    objects = {folder / object_name(unit): unit for unit in units()}
    missing = {path: unit for path, unit in objects.items() if not path.exists()}
    if missing:
        announce(
            f"Compiling nnc's C code ({len(missing)} of {len(objects)} units). "
            "A whole build takes a few minutes."
        )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(compile_unit, missing.values(), missing))
    return [str(path) for path in objects]


class BuildNative(build_ext):
    def build_extension(self, ext: Extension) -> None:
        require_python_headers()
        # A folder that outlasts the build makes the next one quick.
        folder = Path(os.environ.get("NNC_BUILD_DIR") or self.build_temp).resolve()
        bindings = Path(self.build_temp, "bindings.c")
        for needed in (folder, bindings.parent):
            needed.mkdir(parents=True, exist_ok=True)
        ext.extra_objects = compile_objects(folder)
        write_bindings(bindings)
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
