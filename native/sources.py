"""The C sources, as both the build and the loader see them. This imports nothing of nnc."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent
# The compute types that a file of kernels is built for, where not float32 and float64.
_COMPUTE_TYPES = {
    **dict.fromkeys(
        ("tile", "map", "work_items", "reduce", "transpose"), ("f32", "f64", "i64", "u64")
    ),
    **dict.fromkeys(("runtime", "gemm"), ("",)),
    **dict.fromkeys(("winograd", "winograd_forward", "winograd_gradient"), ("f32",)),
    "gather": ("i64",),
    "scatter": ("f64",),
}


class Unit(NamedTuple):
    name: str
    source: Path
    flags: list[str]


def units(pattern: str) -> Iterator[Unit]:
    """Yield a compilation unit for each matching file and each of its compute types."""
    for source in sorted(ROOT.glob(pattern)):
        for real in _COMPUTE_TYPES.get(source.stem, ("f32", "f64")):
            yield Unit(
                f"{source.stem}_{real}", source, [f"-DNNC_REAL_{real.upper()}"] if real else []
            )


def files(*folders: str) -> list[Path]:
    return [path for folder in folders for path in sorted((ROOT / folder).glob("*.[ch]*"))]


def checksum(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        total = zlib.crc32(path.read_bytes(), total)
    return total


def extension_files() -> list[Path]:
    return [*files("include", "runtime", "shared", "cpu"), *sorted(ROOT.glob("cuda/*.h"))]
