"""Data-parallel steps of ResNet-18, on two ranks of one thread each.

`ranks` runs this module as a script under mpiexec. The script times each library on one rank and on
both, in turns.
"""

from __future__ import annotations

import functools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import nnc
from benchmarks.harness import Case, Contender, Unit
from benchmarks.training import BATCH, PEERS, SIDE, our_step, their_step

RANKS, ROUNDS = 2, 7
PEER = "PyTorch DistributedDataParallel"


def ranks() -> Iterator[Case]:
    """Step times are divided by the number of ranks, so the ratios compare throughput."""
    name = f"ResNet-18 step, {BATCH} images of {SIDE}x{SIDE} for each of {RANKS} ranks"

    def figure(contender: str) -> Contender:
        return lambda: _seconds()[contender]

    ours = figure("nnc")
    yield Case(
        f"{name}: scaling",
        ours,
        {"one rank": figure("nnc alone")},
        target=1.7,
        unit=Unit.SECONDS,
    )
    yield Case(name, ours, {PEER: figure("PyTorch")}, target=1, unit=Unit.SECONDS)
    print(f"\nPyTorch's own scaling: {_seconds()['PyTorch alone'] / _seconds()['PyTorch']:.2f}")


@functools.cache
def _seconds() -> dict[str, float]:
    from benchmarks import networks

    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    with tempfile.TemporaryDirectory() as folder:
        networks.graph_of(networks.resnet(18), "resnet18").save(Path(folder, "model.yaml"))
        command = [mpiexec, "-n", str(RANKS), sys.executable, "-m", __name__, folder]
        printed = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    seconds: dict[str, float] = json.loads(printed.splitlines()[-1])
    return seconds


def _time(folder: str) -> dict[str, float]:
    import torch
    import torch.distributed as distributed

    rank, model = nnc.rank(), str(Path(folder, "model.yaml"))
    nnc.set_num_threads(1)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    order = PEERS["PyTorch channels-last"]
    contenders = {
        "nnc alone": our_step(model) if rank == 0 else None,
        "nnc": our_step(model, data_parallel=True),
        "PyTorch alone": their_step(order) if rank == 0 else None,
        "PyTorch": their_step(order, data_parallel=True),
    }
    seconds = dict.fromkeys(contenders, math.inf)
    for _ in range(ROUNDS):
        for name, step in contenders.items():
            distributed.barrier()  # gloo's barrier sleeps, whereas MPI's would spin
            started = time.perf_counter()
            if step:
                step()
            ranks_working = 1 if name.endswith("alone") else RANKS
            seconds[name] = min(seconds[name], (time.perf_counter() - started) / ranks_working)
    distributed.destroy_process_group()
    return seconds


if __name__ == "__main__":
    figures = _time(sys.argv[1])
    if nnc.rank() == 0:
        print(json.dumps(figures))
