"""Prints a table for each family of cases. A ratio is the fastest peer's time over nnc's."""

from __future__ import annotations

import argparse
import os
import platform
import sys
from importlib import metadata


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("families", nargs="*", help="default: all")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases with this in their name")
    parser.add_argument("--threads", type=int, help="default: as nnc chooses")
    arguments = parser.parse_args()

    # These would hold NumPy's BLAS to an older processor's kernels. It reads them when it loads.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    import threadpoolctl
    import torch

    import nnc
    from benchmarks import (
        activations,
        attention,
        chains,
        commands,
        harness,
        imported,
        memory,
        models,
        ranks,
        training,
    )
    from nnc.backends.base import find_backend

    known = (
        commands.gemm,
        commands.convolution,
        memory.reduction,
        memory.index_select,
        memory.batch_norm,
        attention.attention,
        attention.lstm,
        activations.activations,
        chains.chains,
        models.overhead,
        models.models,
        imported.imported,
        training.training,
        ranks.ranks,
    )
    families = {family.__name__: family for family in known}
    for name in set(arguments.families) - families.keys():
        parser.error(f"unknown family {name!r}; choose from {', '.join(families)}")
    threads = arguments.threads or nnc.get_num_threads()
    nnc.set_num_threads(threads)
    torch.set_num_threads(threads)
    threadpoolctl.threadpool_limits(threads)

    versions = ", ".join(
        f"{name} {metadata.version(name)}" for name in ("numpy", "torch", "onnxruntime")
    )
    isa = find_backend(None, "cpu").describe()["instruction set"]
    print(f"{platform.machine()}, {isa}, {threads} threads; {versions}")
    missed = False
    for name in arguments.families or families:
        missed |= harness.report(name, (c for c in families[name]() if arguments.k in c.name))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
