"""Builds the CUDA sources for the host, and puts the real Python backend on top of them."""

import os
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nnc.backends.cuda import compiler, installation, memory
from nnc.native import sources

EMULATOR = Path(__file__).parent / "emulator"
BUILD = Path(__file__).parents[2] / "build" / "emulator"
FLAGS = [
    *("-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fwrapv"),
    *("-fno-strict-aliasing", "-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas"),
    f"-I{EMULATOR}",
    f"-I{sources.ROOT}",
]
# `alignment` catches a wide access that a GPU would refuse, and `bounds` shared-memory overruns.
CHECKED = ["-O1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]
# Not sanitized: the stand-ins check their own accesses, and fibers switch stacks.
STAND_INS = ["-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
VARIABLE = "NNC_TEST_EMULATOR"
SIZE_CLASS = memory.size_class


def is_active():
    return VARIABLE in os.environ


def build(fault=None):
    """The emulated library. `fault` is (file, right text, wrong text), to plant in a source."""
    BUILD.mkdir(parents=True, exist_ok=True)
    units = [unit._replace(flags=CHECKED + unit.flags) for unit in sources.units("cuda/*.cu")]
    units += [sources.Unit(path.stem, path, STAND_INS) for path in sorted(EMULATOR.glob("*.cpp"))]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        objects = list(threads.map(lambda unit: _compile(unit, fault), units))
    return _made("library", ".so", ["g++", "-shared", *CHECKED, *objects], "")


def install(library):
    """Make `library` the driver, the kernels and cuBLAS of this process."""
    installation.DRIVER = library
    installation.cublas_path = lambda: library
    compiler.build = lambda architectures: library
    # Without padding, the sanitizer catches an access one byte past a tensor.
    memory.size_class = lambda nbytes: max(nbytes, 1)


def _compile(unit, fault):
    text = unit.source.read_text()
    if fault and unit.source.name == fault[0]:
        assert fault[1] in text, f"{fault[0]} no longer has the place for this fault"
        text = text.replace(*fault[1:])
    # Of our headers, the stand-ins include only some that cuBLAS's caller has too.
    model = sources.ROOT / "cuda/gemm.cu" if unit.source.parent == EMULATOR else unit.source
    headers = sorted(sources.included(model, set()))
    stamp = sources.checksum([*headers, EMULATOR / "cuda_runtime.h"])
    command = ["g++", *FLAGS, *unit.flags, "-x", "c++", "-c", "-"]
    return _made(unit.name, ".o", command, f'// {stamp}\n#line 1 "{unit.source}"\n{text}')


def _made(name, suffix, command, text):
    target = BUILD / f"{name}-{zlib.crc32(repr((command, text)).encode()):08x}{suffix}"
    if not target.exists():
        partial = target.with_suffix(f".{os.getpid()}")
        plain = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
        subprocess.run([*command, "-o", partial], input=text, text=True, check=True, env=plain)
        partial.replace(target)
    return str(target)
