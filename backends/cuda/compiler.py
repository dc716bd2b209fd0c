"""Compiles the CUDA library with nvcc, into a cache that concurrent builds may share."""

from __future__ import annotations

import fcntl
import os
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nnc.backends.cuda import installation
from nnc.backends.threads import usable_cores
from nnc.core.errors import DeviceError
from nnc.native import sources

FLAGS = [
    *("-std=c++17", "-O3", "-Xcompiler", "-fPIC,-fvisibility=hidden,-fno-strict-aliasing"),
    "-fmad=false",  # as on the CPU, a fused multiply-add happens only where the source asks
    *("-diag-suppress", "177"),  # a file of kernels uses only some of the shared helpers
]


def cache_folder() -> Path:
    if chosen := os.environ.get("NNC_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "nnc")


def cached(architectures: Collection[int]) -> Path | None:
    """Return a cached library of the current sources that runs on every architecture, if any."""
    for path in sorted(cache_folder().glob(f"{_stem()}-sm*.so")):
        built = [int(number) for number in path.stem.split("-sm")[1:] if number.isdecimal()]
        # Machine code also runs on later members of its generation.
        if all(any(b // 10 == a // 10 and b <= a for b in built) for a in architectures):
            return path
    return None


def build(
    architectures: Collection[int], *, force: bool = False, flags: Sequence[str] = ()
) -> Path:
    """The library for these architectures, compiled unless the cache has it."""
    if not force and (found := cached(architectures)):
        return found
    nvcc, wanted = installation.nvcc(), sorted(set(architectures))
    if wanted[0] < installation.OLDEST_ARCHITECTURE:
        raise DeviceError(
            f"sm_{wanted[0]} is too old: nnc needs sm_{installation.OLDEST_ARCHITECTURE} or newer"
        )
    target = cache_folder() / f"{_stem()}{''.join(f'-sm{number}' for number in wanted)}.so"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(target.parent / "build.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not force and (found := cached(architectures)):  # built while we waited
                return found
            names = ", ".join(f"sm_{number}" for number in wanted)
            print(f"nnc: compiling CUDA kernels for {names}, once, into {target}", file=sys.stderr)
            targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in wanted]
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                _compile(nvcc, [*FLAGS, *flags, *targets], Path(folder)).replace(target)
    except OSError as error:
        raise DeviceError(
            f"cannot build the CUDA kernels ({error}): set NNC_CACHE_DIR to a writable folder"
        ) from None
    return target


def _stem() -> str:
    files = sources.files("runtime", "shared", "cuda")
    return f"nnc-cuda-{zlib.crc32(repr(FLAGS).encode(), sources.checksum(files)):08x}"


def _compile(nvcc: Path, flags: list[str], folder: Path) -> Path:
    def compile_unit(unit: sources.Unit) -> Path:
        target = folder / f"{unit.name}.o"
        _run(nvcc, *flags, *unit.flags, f"-I{sources.ROOT}", "-c", unit.source, "-o", target)
        return target

    with ThreadPoolExecutor(usable_cores()) as threads:
        objects = list(threads.map(compile_unit, sources.units("cuda/*.cu")))
    library = folder / "library.so"
    # NVIDIA's pip packages keep the static runtime where nvcc does not look for it.
    runtime = ("-cudart", "static", f"-L{nvcc.parent.parent / 'lib'}")
    _run(nvcc, *flags, "-shared", *runtime, *objects, "-o", library)
    return library


def _run(*command: str | Path) -> None:
    finished = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if finished.returncode:
        last_lines = "\n".join((finished.stdout + finished.stderr).splitlines()[-20:])
        raise DeviceError(
            f"nvcc failed. It needs a g++ that it supports, and must know the GPU:\n{last_lines}"
        )
