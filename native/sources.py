"""The C sources, as both the build and the loader see them. This imports nothing of nnc."""

from __future__ import annotations

import re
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
    **dict.fromkeys(("runtime", "gemm", "checks"), ("",)),
    **dict.fromkeys(("winograd", "winograd_forward", "winograd_gradient"), ("f32",)),
    **dict.fromkeys(("decoding", "code_packing", "code_images", "dynamic_quantization"), ("f32",)),
    **dict.fromkeys(("dot_products", "integer_microkernel"), ("f32",)),
    **dict.fromkeys(("strip", "strip_products"), ("f32",)),
    **dict.fromkeys(("depthwise_rows", "depthwise_expansion"), ("f32",)),
    "bfloat16_microkernel": (),  # only FEATURES have it
    **dict.fromkeys(("fusion", "multi_tensor", "gemv", "attention_rows", "decode"), ("f32",)),
    **dict.fromkeys(("gather", "range_checks"), ("i64",)),
    "batch_norm": ("f64",),
    "scatter": ("f64",),
    "suppression": ("f64",),
}


class Feature(NamedTuple):
    """Instructions that some processors add to an instruction set, and the file that uses them."""

    machine: str
    isa: str
    flag: str
    source: str


FEATURES = {
    "avx512vnni": Feature("x86_64", "avx512", "-mavx512vnni", "integer_microkernel"),
    "avx512bf16": Feature("x86_64", "avx512", "-mavx512bf16", "bfloat16_microkernel"),
    "avxvnni": Feature("x86_64", "avx2", "-mavxvnni", "integer_microkernel"),
    "dotprod": Feature("aarch64", "baseline", "-march=armv8.2-a+dotprod", "integer_microkernel"),
    "bf16": Feature("aarch64", "baseline", "-march=armv8.2-a+bf16", "bfloat16_microkernel"),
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


def included(path: Path, found: set[Path]) -> set[Path]:
    """`path` and every header of ours that it includes."""
    if path not in found:
        found.add(path)
        for name in re.findall(r'#include "(.+)"', path.read_text(encoding="utf-8")):
            included(ROOT / name, found)
    return found


def checksum(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        total = zlib.crc32(path.read_bytes(), total)
    return total


def extension_files() -> list[Path]:
    return [*files("include", "runtime", "shared", "cpu"), *sorted(ROOT.glob("cuda/*.h"))]
