"""Counts what real plans would cost on a GPU, without one. Exits with 1 if a target is missed.

A launch is a kernel, a call of cuBLAS or a copy. Our own kernels are charged once for each operand
that they read and once for each that they write. A broadcast, or windows that overlap, count as the
distinct bytes behind them, since the cache serves the repeats. tests/cuda/test_budget.py checks the
launches and the waits against what the emulator sees.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import nnc
from benchmarks import budget_models
from nnc.backends.axes import ceil_div
from nnc.backends.builder import Step
from nnc.backends.cuda import backend_for, installation, runtime
from nnc.backends.cuda.queues import QUEUED_UPLOAD_BYTES
from nnc.backends.region import Region
from nnc.compiler.pipeline import optimise
from nnc.compiler.state import can_check_late, lower_states
from nnc.core import dims
from nnc.core.layout import Layout
from nnc.core.shapes import concrete
from nnc.ir.values import Kind
from nnc.native import ffi, lib
from nnc.runtime.specialisation import Specialiser

GB = 10**9


@dataclasses.dataclass
class Cost:
    launches: int = 0
    nbytes: int = 0
    """Moved outside cuBLAS."""
    wide_products: int = 0
    """The products with an operand of more than 16 bits."""
    waits: int = 0


class Target(NamedTuple):
    launches: float = math.inf
    nbytes: float = math.inf
    wide_products: float = math.inf
    waits: float = math.inf


class _KernelNames(list[str]):
    """Stands in for the CUDA library. A kernel's address is its position in this list."""

    def symbol(self, name: str, _real: object, ctype: str) -> Any:
        self.append(name)
        return ffi.cast(ctype, len(self))

    def name_of(self, step: Step) -> str:
        return self[int(ffi.cast("intptr_t", step.kernel)) - 1]


@contextlib.contextmanager
def _without_gpu() -> Iterator[_KernelNames]:
    names = _KernelNames()
    with (
        mock.patch.object(runtime, "library", return_value=names),
        mock.patch.object(installation, "cublas", return_value=ffi.NULL),
    ):
        yield names


def costs(plan: nnc.Plan, sizes: Mapping[str, int]) -> dict[str, Cost]:
    """Returns the cost of one run by kernel. `plan` is for the CPU, and only gives its function."""
    # A backend of its own keeps these steps, which cannot run, out of other plans' caches.
    backend = type(backend_for())(tf32=False)
    source = plan.executor.source
    function, slots = lower_states(optimise(source, backend).function, backend)
    states = {slot.state.value: slot for slot in slots}
    layouts = {}
    for value in function.arguments:
        shape = concrete(dims.substitute(value.shape, sizes))
        layouts[value] = (
            states[value].layout(shape) if value in states else Layout.dense(shape, value.dtype)
        )
    read = {value for node in function.nodes for value in node.operands} | {
        *function.aliases.values()
    }
    captured = (
        value for value in read if value.variable and value.kind in (Kind.BOUND, Kind.UPDATED)
    )
    layouts |= {value: Layout.dense(concrete(value.shape), value.dtype) for value in captured}
    found: dict[str, Cost] = collections.defaultdict(Cost)
    with _without_gpu() as names:
        executable = Specialiser(function, slots, backend).specialise(*layouts.items()).executable
        is_late = can_check_late(function, slots)
        for part in executable.program.parts:
            for step in part.subprogram.steps:
                name = names.name_of(step)
                _charge(found[name], name, step, is_late)
    for value, layout in layouts.items():
        if value.kind in (Kind.INPUT, Kind.BOUND):
            found["upload"].launches += 1
            found["upload"].waits += layout.nbytes > QUEUED_UPLOAD_BYTES
    if any(value.kind is Kind.UPDATED for value in layouts):
        # A trainer first copies its count of steps to the host. Each of that copy's calls waits.
        found["count of steps"] = Cost(launches=1, waits=3)
    found["end of the run"].waits += 1
    return found


def _charge(cost: Cost, name: str, step: Step, checks_late: bool) -> None:
    arguments, operands = step.arguments, step.operands
    if name in ("gemm", "batched_gemm"):
        is_batched = name == "batched_gemm"  # a kernel first writes the table of addresses
        cost.launches += 1 + is_batched
        cost.nbytes += _distinct_bytes(operands[3]) if is_batched else 0
        cost.wide_products += any(x and x.dtype.itemsize > 2 for x in operands[1:3])
        return
    if name in ("require_range", "require_rows"):
        cost.launches += 2
        cost.waits += not (checks_late and name == "require_rows")
        return
    sizes = list(map(_distinct_bytes, operands))
    launches = getattr(arguments, "is_last", 1)
    if name == "gather":
        sizes[1] = sizes[0]  # the operand is only the table's first row
    elif name == "scatter":
        passes = (ceil_div(arguments.index_count, lib.NNC_CUDA_BLOCK) - 1).bit_length()
        launches = 2 + passes + (arguments.index_count >= lib.NNC_CUDA_CHUNK)
        sizes[0] = min(sizes[:2])
        sizes[4] *= 2 + passes
        sizes[5] *= 2
    elif name.startswith("gemv") or name == "product":
        cost.wide_products += any(x and x.dtype.itemsize > 2 for x in operands[1:3])
    elif name == "clear_hidden_queries":
        sizes[-1] = 0  # it writes only the results of queries that see no key
    cost.launches += launches
    cost.nbytes += sum(sizes)


def _distinct_bytes(region: Region | None) -> int:
    if region is None:
        return 0
    axes = [
        (size, abs(stride))
        for size, stride in zip(region.shape, region.strides, strict=True)
        if stride
    ]
    span = 1 + sum((size - 1) * stride for size, stride in axes)
    return min(math.prod(size for size, _ in axes), span) * region.dtype.itemsize


def total(by_kernel: Mapping[str, Cost]) -> Cost:
    return Cost(*map(sum, zip(*map(dataclasses.astuple, by_kernel.values()), strict=True)))


def _plans() -> Iterator[tuple[str, nnc.Plan, dict[str, int], Target]]:
    tokens = {"batch": 32, "length": 512}
    title = "BERT-base, bfloat16, 32×512"
    yield title, budget_models.bert(), tokens, Target(nbytes=18 * GB, wide_products=0)
    yield "Its AdamW step", budget_models.bert_step(), tokens, Target(1000, 65 * GB)
    title, images = (
        "ResNet-50's SGD step, float32, batch 32",
        {"batch": 32, "height": 224, "width": 224},
    )
    yield title, budget_models.resnet_step(), images, Target(1200, 28 * GB)
    title, token = "SmolLM2-135M, one token after 1,024", {"batch": 1, "length": 1, "past": 1024}
    yield title, budget_models.smollm2(), token, Target(450, waits=1)


def _cells(cost: Cost, target: Target) -> list[str]:
    def cell(found: float, most: float, form: str, unit: float = 1) -> str:
        text = form.format(found / unit)
        limit = f" ({'MISSES' if found > most else 'target'} {most / unit:,.0f})"
        return text + limit * (most < math.inf)

    return [
        cell(cost.launches, target.launches, "{:,.0f}"),
        cell(cost.nbytes, target.nbytes, "{:.2f}", GB),
        cell(cost.wide_products, target.wide_products, "{:,.0f}"),
        cell(cost.waits, target.waits, "{:.0f}"),
    ]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.cuda_budget", description=__doc__)
    parser.add_argument("--kernels", action="store_true", help="add a row for each kernel")
    lists_kernels, misses = parser.parse_args().kernels, False
    print("| Plan | Launches | GB outside cuBLAS | Products with a 32-bit operand | Waits |")
    print("| --- " * 5 + "|")
    for title, plan, sizes, target in _plans():
        by_kernel = costs(plan, sizes)
        cost = total(by_kernel)
        print(f"| {' | '.join([title, *_cells(cost, target)])} |", flush=True)
        misses |= any(a > b for a, b in zip(dataclasses.astuple(cost), target, strict=True))
        for name, each in sorted(by_kernel.items()) if lists_kernels else ():
            print(f"| {' | '.join([f'· {name}', *_cells(each, Target())])} |")
    return int(misses)


if __name__ == "__main__":
    sys.exit(main())
