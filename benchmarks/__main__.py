"""Prints a table for each family of cases. A ratio is the fastest peer's time over nnc's."""

from __future__ import annotations

import argparse
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path
from random import Random

# The environment for --avx2. ONNX Runtime has no such setting, so that mode leaves it out.
AVX2_ONLY = {
    "NNC_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY[:SEED]", help="default: all")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases with this in their name")
    parser.add_argument("--threads", type=int, help="default: as nnc chooses")
    parser.add_argument("--draw", type=int, metavar="SEED", help="use random shapes from this seed")
    parser.add_argument("--avx2", action="store_true", help="restrict nnc and its peers to AVX2")
    parser.add_argument("--chart", type=Path, default="build/benchmark.svg", help="SVG or PNG")
    arguments = parser.parse_args()

    # Libraries read their environment when they are imported, so it is set up first. If these two
    # variables were inherited, they could restrict NumPy to older kernels.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    # torch.compile would reuse code for the wider vectors under --avx2, and compute nonsense.
    cache = Path("build/torchinductor", "avx2" if arguments.avx2 else "native")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache.resolve()))
    os.environ.update(AVX2_ONLY if arguments.avx2 else {})
    from benchmarks import chart, limits, tables
    from benchmarks.families import FAMILIES
    from benchmarks.harness import LazyCase

    wanted = [text.partition(":")[::2] for text in arguments.families or FAMILIES]
    for name, seed in wanted:
        if name not in FAMILIES:
            parser.error(f"unknown family {name!r}; choose from {', '.join(FAMILIES)}")
        if seed and not (seed.isdecimal() and FAMILIES[name].drawn):
            parser.error(f"cannot draw the family {name!r} from the seed {seed!r}")
    setting = _set_up(arguments.threads)
    print(setting)

    done = []
    for name, own_seed in wanted:
        listed, drawn, target = FAMILIES[name]
        draw = int(own_seed) if own_seed else arguments.draw
        if cases := listed() if draw is None else drawn and drawn(Random(draw)):
            chosen = (case for case in cases if arguments.k in case.name)
            made = (case.make() if isinstance(case, LazyCase) else case for case in chosen)
            title = name if draw is None else f"{name}:{draw}"
            done.append(tables.report(title, made, target, limits.least_seconds))
    if done := [table for table in done if table.ratios]:
        tables.summarise(done)
        chart.draw(done, setting, arguments.chart)
        print(f"\nThe chart is in {arguments.chart}.")
    return int(any(table.missed for table in done))


def _set_up(threads: int | None) -> str:
    """Gives every library the same number of threads. Returns a description of the machine."""
    import threadpoolctl
    import torch

    import nnc
    from benchmarks import limits
    from nnc.backends.cpu.library import chosen_isa

    threads = threads or nnc.get_num_threads()
    nnc.set_num_threads(threads)
    torch.set_num_threads(threads)
    threadpoolctl.threadpool_limits(threads)
    peers = ("numpy", "torch", "onnxruntime", "openvino")
    return (
        f"{_processor()}, {chosen_isa()}, {threads} threads: "
        f"{limits.flops_per_second() / 1e9:.0f} GFLOP/s, "
        f"{limits.bytes_per_second(1 << 30) / 1e9:.0f} GB/s from memory\n"
        + ", ".join(f"{name} {metadata.version(name)}" for name in peers)
    )


def _processor() -> str:
    facts = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", facts.read_text()) if facts.exists() else None
    return found[1] if found else platform.machine()


if __name__ == "__main__":
    sys.exit(main())
