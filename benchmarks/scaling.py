"""Checks that loading and compiling take time linear in a graph's number of nodes."""

from __future__ import annotations

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

import nnc

T = TypeVar("T")
# The time per node may grow by this factor from the smallest graph to the largest.
MOST_GROWTH = 2.0


def deep(count: int) -> Iterator[str]:
    """Residual layers, each with a weight of its own."""
    layers = range(count // 4)
    yield "parameters:"
    yield from (f"  w{i}: {{shape: [8, 8], init: 0.01}}" for i in layers)
    yield "nodes:\n- {cmd: tanh, out: h0}"
    for i in layers:
        yield f"- {{cmd: gemm, in: [h{i}, w{i}]}}\n- {{cmd: relu}}"
        yield f"- {{cmd: add, in: [^, h{i}]}}\n- {{cmd: softmax, out: h{i + 1}}}"
    yield f"outputs: h{len(layers)}"


def wide(count: int) -> Iterator[str]:
    """Branches that are all live at once, which is the memory planner's worst case."""
    branches = range(count // 2)
    yield "nodes:\n- {cmd: tanh, out: b0}"
    yield from (f"- {{cmd: softmax, out: b{i + 1}}}" for i in branches)
    yield from (f"- {{cmd: add, in: [^, b{i}]}}" for i in branches)
    yield "outputs: {y: ^}"


def repeated(count: int) -> Iterator[str]:
    """One long element-wise chain, made by repeating a block."""
    yield "blocks: {layer: {nodes: [{cmd: tanh}, {cmd: add, in: [^, x]}]}}"
    yield f"nodes: [{{block: layer, name: layers, repeat: {count // 2}, out: y}}]\noutputs: y"


FORMS = {form.__name__: form for form in (deep, wide, repeated)}


def measure(form: Callable[[int], Iterator[str]], count: int, folder: Path) -> dict[str, float]:
    """Returns the microseconds of CPU time per node, for loading and for compiling."""
    times = {}

    def timed(stage: str, action: Callable[[], T]) -> T:
        start = time.process_time()
        result = action()
        times[stage] = (time.process_time() - start) / count * 1e6
        return result

    path = folder / "graph.yaml"
    path.write_text("\n".join(["nnc: 1", "inputs: {x: {shape: [4, 8]}}", *form(count)]))
    graph = timed("load", lambda: nnc.load(path))
    plan = timed("compile", graph.compile)
    (result,) = plan.run({"x": np.ones((4, 8), np.float32)}).values()
    assert np.isfinite(result.numpy()).all()
    return times


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--nodes", nargs="+", type=int, default=[2_000, 20_000, 200_000])
    arguments = parser.parse_args()

    print("| Graph | Nodes | Load, µs a node | Compile | Peak MiB so far |")
    print("| --- " * 5 + "|")
    growth = 0.0
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.forms:
            measure(FORMS[name], 20, Path(folder))  # a warm-up, so that imports are not timed
            first: dict[str, float] = {}
            for count in arguments.nodes:
                times = measure(FORMS[name], count, Path(folder))
                first = first or times
                growth = max(growth, *(times[stage] / first[stage] for stage in times))
                cells = " | ".join(f"{each:.0f}" for each in times.values())
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
                print(f"| {name} | {count:,} | {cells} | {peak:,} |", flush=True)
    print(f"\nThe time for a node grew {growth:.2f} times at most.")
    return int(growth > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
