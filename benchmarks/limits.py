"""Measures the roofline, peak FLOP/s and bandwidth, with nnc's threads and instruction set."""

from __future__ import annotations

import functools
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cffi

import nnc
from nnc.backends.cpu.library import chosen_isa
from nnc.native import build

_FFI = cffi.FFI()
_FFI.cdef("int64_t multiply(int64_t); int64_t read_through(uintptr_t, int64_t, int64_t);")


@functools.cache
def flops_per_second() -> float:
    # On a shared machine, a core's other hardware thread can be busy for seconds, so this
    # takes the best of many rounds.
    return _best_rate(lambda _: _loops().multiply(5_000_000), rounds=500)


@functools.cache
def bytes_per_second(nbytes: int) -> float:
    """The bandwidth of reading `nbytes` repeatedly, from whichever cache level holds that much."""
    share = nbytes // nnc.get_num_threads() // 4096 * 4096 + 4096
    data = nnc.empty((share * nnc.get_num_threads(),), "uint8")
    data.numpy()[:] = 0
    turns = 1 + (1 << 30) // share
    return _best_rate(lambda t: _loops().read_through(data.address + t * share, share, turns))


def least_seconds(flops: float, nbytes: float) -> float:
    """The roofline bound: the time for the arithmetic or for the reads, whichever is longer."""
    reading = nbytes / bytes_per_second(int(nbytes)) if nbytes else 0
    return max(flops / flops_per_second(), reading)


def _best_rate(work: Callable[[int], int], rounds: int = 15) -> float:
    rates = []
    with ThreadPoolExecutor(nnc.get_num_threads()) as threads:
        for _ in range(rounds):
            started = time.perf_counter()
            done = sum(threads.map(work, range(nnc.get_num_threads())))
            rates.append(done / (time.perf_counter() - started))
    return max(rates)


@functools.cache
def _loops() -> Any:
    flags = [*build.FLAGS, *build.X86_EXTENSIONS.get(chosen_isa(), []), "-DNNC_REAL_F32", "-shared"]
    compiler, source = shlex.split(os.environ.get("CC", "cc")), Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, "limits.so"))
        subprocess.run([*compiler, *flags, f"-I{build.ROOT}", source, "-o", library], check=True)
        return _FFI.dlopen(library)
