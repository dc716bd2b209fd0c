"""Runs an element-wise fusion group in as few passes over memory as possible.

Each member of the group is lowered as usual, but into a recorder. Consecutive maps are then fused
greedily into one kernel launch, which takes each tile through all of their formulas. A temporary
that is used only within one pass never reaches memory.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from nnc.backends.base import Backend
from nnc.backends.builder import Step
from nnc.backends.lowering.primitives import Map, Primitives
from nnc.backends.region import Region
from nnc.commands.fusion import fused_elementwise
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.native import CData, lib

Job: TypeAlias = Map | Step


class Recorder(Primitives):
    """Records jobs instead of emitting them. Temporaries are buffers numbered from -1 downwards.

    A device mixes this into its builder, and says which passes its kernel can take.
    """

    most_maps: int
    """A bound on the maps of one pass."""
    _jobs: list[Job]
    _temporaries: dict[int, Layout]

    def fits(self, maps: Sequence[Map], internal: set[int]) -> bool:
        """Whether the device's kernel can run `maps`, which are otherwise fit to be fused."""
        raise NotImplementedError

    def emit_pass(self, builder: Primitives, maps: Sequence[Map], internal: set[int]) -> None:
        raise NotImplementedError

    def fuse(
        self,
        backend: Backend,
        builder: Primitives,
        group: fused_elementwise,
        x: list[Region],
        y: list[Region],
    ) -> None:
        self._jobs, self._temporaries = [], {}
        values = dict(enumerate(x)) | dict(zip(group.results, y, strict=True))
        calls = group.calls(tuple(region.layout.spec for region in x))
        for member, call in zip(group.members, calls, strict=True):
            for value, spec in zip(member.outputs, call.outputs, strict=True):
                if spec and value is not None and value not in values:
                    values[value] = self.like(y[0], spec.dtype)
            inputs, outputs = (
                [None if value is None else values[value] for value in side]
                for side in (member.inputs, member.outputs)
            )
            backend.lower(self, call, inputs, outputs)
        self._replay(builder)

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

    def _replay(self, builder: Primitives) -> None:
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
                self.emit_pass(builder, fused, internal)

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
                start + _longest_candidate(jobs[start : start + self.most_maps]), start + 1, -1
            )
            stop = next(
                (n for n in stops if self._can_fuse(jobs[start:n], internal_to(n))), start + 1
            )
            yield jobs[start:stop], internal_to(stop)
            start = stop

    def _can_fuse(self, jobs: Sequence[Job], internal: set[int]) -> bool:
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
            and sum(map(len, pass_operands(fused, internal))) <= lib.NNC_LOOP_OPERANDS
            and self.fits(fused, internal)
        )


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


def pass_operands(
    maps: Sequence[Map], internal: Container[int]
) -> tuple[list[Region], list[Region]]:
    """Return the regions that a pass writes and reads. `internal` buffers stay in its tiles."""
    written: dict[Region, None] = {}
    read: dict[Region, None] = {}
    for each in maps:
        read.update(dict.fromkeys(region for region in each.inputs if region not in written))
        written.update(dict.fromkeys(each.outputs))
    return [region for region in written if region.buffer not in internal], list(read)


class Instruction(NamedTuple):
    """One step of a pass. Without a formula it rounds its first tile, and may use the second."""

    formula: str | None
    dtype: DType
    """The compute dtype of a formula, or the dtype to round to."""
    tiles: list[int]
    """Those of the formula's outputs, then those of its inputs."""
    scalars: Sequence[float]


def allocate_tiles(
    maps: Sequence[Map], outputs: list[Region], inputs: list[Region]
) -> tuple[list[Instruction], int]:
    """Return the steps of a pass and the number of its tiles, of which the first are its operands.

    Tiles are allocated like registers: a dead one is reused, which keeps the pass in the cache.
    """
    stored = {region: tile for tile, region in enumerate(outputs)}
    tiles = {region: tile for tile, region in enumerate(inputs, len(outputs))}
    last_reads = {region: index for index, each in enumerate(maps) for region in each.inputs}
    first_spare = count = len(outputs) + len(inputs)
    spare: list[int] = []

    def take() -> int:
        nonlocal count
        count += not spare
        return spare.pop() if spare else count - 1

    steps: list[Instruction] = []
    for index, (formula, real, written, read, scalars) in enumerate(maps):
        if formula is None:
            continue
        sources = [tiles[region] for region in read]
        dead = {tiles[r] for r in read if last_reads[r] == index or r in written}
        spare += sorted(tile for tile in dead if tile >= first_spare)
        tiles.update({region: stored[region] if region in stored else take() for region in written})
        steps.append(
            Instruction(formula, real, [*map(tiles.__getitem__, written), *sources], scalars)
        )
        # Round intermediate values as storing them would, so that fusion changes no bit.
        for region in written:
            if region.dtype is not real and last_reads.get(region, index) > index:
                spare.append(take())
                steps.append(Instruction(None, region.dtype, [tiles[region], spare[-1]], ()))
    return steps, count
