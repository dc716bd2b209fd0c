"""Runs an element-wise fusion group in as few passes over memory as possible.

Each member of the group is lowered as usual, but into a recorder. Consecutive maps are then fused
greedily into one kernel launch, which takes each tile through all of their formulas. A temporary
that is used only within one pass never leaves the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from nnc.backends.base import Backend
from nnc.backends.builder import Step
from nnc.backends.cpu import maps
from nnc.backends.cpu.builder import CpuBuilder
from nnc.backends.cpu.library import Library
from nnc.backends.lowering.primitives import Map
from nnc.backends.region import Region
from nnc.commands.fusion import fused_elementwise
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.native import CData, lib

Job: TypeAlias = Map | Step


def emit(
    backend: Backend,
    builder: CpuBuilder,
    group: fused_elementwise,
    x: list[Region],
    y: list[Region],
) -> None:
    recorder = _Recorder(builder.library)
    values = dict(enumerate(x)) | dict(zip(group.results, y, strict=True))
    calls = group.calls(tuple(region.layout.spec for region in x))
    for member, call in zip(group.members, calls, strict=True):
        for value, spec in zip(member.outputs, call.outputs, strict=True):
            if spec and value is not None and value not in values:
                values[value] = recorder.like(y[0], spec.dtype)
        inputs, outputs = (
            [None if value is None else values[value] for value in side]
            for side in (member.inputs, member.outputs)
        )
        backend.lower(recorder, call, inputs, outputs)
    recorder.replay(builder)


class _Recorder(CpuBuilder):
    """Records jobs instead of emitting them. Temporaries are buffers numbered from -1 downwards."""

    def __init__(self, library: Library) -> None:
        super().__init__(library, 0)
        self._jobs: list[Job] = []
        self._temporaries: dict[int, Layout] = {}

    def scratch(
        self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None
    ) -> Region:
        buffer = -1 - len(self._temporaries)
        self._temporaries[buffer] = Layout.dense(shape, dtype, order)
        return Region(buffer, 0, self._temporaries[buffer])

    def emit(self, kernel: CData, arguments: CData, *operands: Region | None) -> None:
        self._jobs.append(Step(kernel, arguments, operands))

    def emit_map(self, job: Map) -> None:
        # Broadcasting clears the strides of axes of size 1, so that equal views compare equal.
        self._jobs.append(_with_regions(job, lambda region: region.broadcast_to(region.shape)))

    def replay(self, builder: CpuBuilder) -> None:
        """Emit the fused passes. A temporary gets memory only if more than one pass uses it."""
        places: dict[int, Region] = {}

        def placed(region: Region) -> Region:
            if region.buffer >= 0 or region.buffer in internal:
                return region
            if region.buffer not in places:
                layout = self._temporaries[region.buffer]
                places[region.buffer] = builder.scratch(layout.shape, layout.dtype, layout.order)
            place = places[region.buffer]
            return Region(place.buffer, place.offset + region.offset, region.layout)

        for jobs, internal in self._passes():
            if isinstance(step := jobs[0], Step):
                builder.emit(step.kernel, step.arguments, *(r and placed(r) for r in step.operands))
            else:
                fused = [_with_regions(job, placed) for job in jobs if isinstance(job, Map)]
                maps.emit(builder, fused, internal)

    def _passes(self) -> Iterator[tuple[list[Job], set[int]]]:
        """Yield the longest runs of jobs that fuse, each with the temporaries internal to it."""
        jobs, start = self._jobs, 0
        spans: dict[int, tuple[int, int]] = {}
        for index, job in enumerate(jobs):
            for buffer in {region.buffer for region in _regions(job)} & self._temporaries.keys():
                spans[buffer] = spans.get(buffer, (index,))[0], index

        first_used_at: list[list[int]] = [[] for _ in jobs]
        for buffer, (first, last) in spans.items():
            if first < last:
                first_used_at[first].append(buffer)

        def internal_to(stop: int) -> set[int]:
            return {
                b for buffers in first_used_at[start:stop] for b in buffers if spans[b][1] < stop
            }

        while start < len(jobs):
            stops = range(
                start + _longest_candidate(jobs[start : start + lib.NNC_MAP_TILES]), start + 1, -1
            )
            stop = next((n for n in stops if _can_fuse(jobs[start:n], internal_to(n))), start + 1)
            yield jobs[start:stop], internal_to(stop)
            start = stop


def _with_regions(job: Map, change: Callable[[Region], Region]) -> Map:
    written, read = (list(map(change, side)) for side in (job.outputs, job.inputs))
    return job._replace(outputs=written, inputs=read)


def _regions(job: Job) -> list[Region]:
    operands = job.operands if isinstance(job, Step) else (*job.outputs, *job.inputs)
    return list(filter(None, operands))


def _longest_candidate(jobs: Sequence[Job]) -> int:
    """Count the leading `jobs` whose operands, temporaries aside, fit one pass."""
    operands: set[Region] = set()
    for count, job in enumerate(jobs):
        operands.update(region for region in _regions(job) if region.buffer >= 0)
        if len(operands) > lib.NNC_LOOP_OPERANDS:
            return count
    return len(jobs)


def _can_fuse(jobs: Sequence[Job], internal: set[int]) -> bool:
    fused = [job for job in jobs if isinstance(job, Map) and job.formula]
    kinds = [(job.real, job.outputs[0].shape) for job in fused]
    if len(fused) < len(jobs) or any(kind != kinds[0] for kind in kinds):
        return False
    regions = {region for job in fused for region in _regions(job)}
    written = {region.buffer for job in fused for region in job.outputs}
    return bool(
        # A written buffer must be accessed through one view only. Otherwise one tile would need
        # another's results.
        sum(region.buffer in written for region in regions) == len(written)
        and sum(map(len, maps.operands(fused, internal))) <= lib.NNC_LOOP_OPERANDS
        and len(internal) < lib.NNC_MAP_TILES - lib.NNC_LOOP_OPERANDS
    )
