"""Collects the steps and the scratch memory that one command needs."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Self

from nnc.backends.region import Region
from nnc.core.dtypes import DType
from nnc.core.errors import OutOfMemoryError
from nnc.core.layout import Layout
from nnc.core.shapes import MAX_ELEMENTS, format_shape
from nnc.core.storage import aligned
from nnc.core.traced import larger
from nnc.native import CData, ffi

# A subprogram's buffers are its scratch memory, then its operands in order, then its packs.
SCRATCH = 0


class Step(NamedTuple):
    kernel: CData
    arguments: CData
    operands: tuple[Region | None, ...]


class Pack(NamedTuple):
    """A packed constant: a copy of a weight in a kernel's own layout, made once for all runs."""

    source: int
    """The operand's buffer."""
    key: Hashable
    """Packs of one operand with equal keys have the same content."""
    layout: Layout
    plan: Callable[[], Subprogram]
    """Returns the subprogram that reads the operand as buffer 1 and writes the pack as buffer 2.

    This is planned on demand, since most specialisations find their packs already made.
    """
    view: Region
    """The elements of the operand that are packed."""
    plan_inverse: Callable[[], Subprogram] | None
    """As `plan`, but writes those elements back from the pack. None unless that gives every bit."""


class Subprogram(NamedTuple):
    """The kernel launches of one command, over buffers that are numbered but not yet bound."""

    steps: tuple[Step, ...]
    scratch_bytes: int
    packs: tuple[Pack, ...]


class Builder:
    """Backends subclass this with methods that emit their kernels."""

    def __init__(self, operand_count: int, constants: frozenset[int] = frozenset()) -> None:
        self._first_pack = 1 + operand_count
        self._constants = constants
        self._steps: list[Step] = []
        self._packs: dict[Hashable, tuple[int, Pack]] = {}
        self._invariant: list[tuple[int, int]] = []
        self._invariant_packs: dict[Hashable, Region] = {}
        self._scratch_used = self._scratch_kept = 0
        self._scratch_peak = 0

    def fresh(self, operand_count: int) -> Self:
        """An empty builder of the same kind."""
        return type(self)(operand_count)

    @property
    def copy_to_host(self) -> CData:
        """The function with which a control step reads the device's memory. The host needs none."""
        return ffi.NULL

    def emit(self, kernel: CData, arguments: CData, *operands: Region | None) -> None:
        self._steps.append(Step(kernel, arguments, operands))

    def scratch(
        self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None
    ) -> Region:
        """Allocates dense working memory, which lasts to the end of the enclosing `scope`."""
        if math.prod(shape) > MAX_ELEMENTS:
            raise OutOfMemoryError(f"cannot allocate working memory of shape {format_shape(shape)}")
        region = Region(SCRATCH, self._scratch_used, Layout.dense(shape, dtype, order))
        self._scratch_used += aligned(region.layout.nbytes)
        self._scratch_peak = larger(self._scratch_peak, self._scratch_used)
        return region

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        used = self._scratch_used
        yield
        self._scratch_used = larger(used, self._scratch_kept)

    def repeat(
        self, times: range, body: Callable[[int], None], invariant: Sequence[Region]
    ) -> None:
        """Unrolls a loop that calls `body(time)` for each of `times`.

        Only the first three iterations are planned, and the steps of the rest are extrapolated. So
        the offsets of the body's regions must be linear in time. The values of the loop-invariant
        regions in `invariant` do not change, so they are packed only once.
        """
        used = self._scratch_used
        self._invariant = [(region.buffer, region.offset) for region in invariant if len(times) > 1]
        iterations = []
        for time in times[:3]:
            first = len(self._steps)
            with self.scope():
                body(time)
            iterations.append(self._steps[first:])
        if len(times) > 3:
            pairs = list(zip(*iterations[1:], strict=True))
            self._steps += [
                _extrapolate(a, b, n) for n in range(1, len(times) - 2) for a, b in pairs
            ]
        self._invariant, self._invariant_packs = [], {}
        self._scratch_used, self._scratch_kept = used, 0

    def is_constant(self, region: Region) -> bool:
        """Returns True if `region` keeps its values from run to run, or throughout a `repeat`."""
        return region.buffer in self._constants or (region.buffer, region.offset) in self._invariant

    def packed(
        self,
        source: Region,
        layout: Layout,
        fill: Callable[[Self, Region, Region], None],
        inverse: Callable[[Self, Region, Region], None] | None = None,
    ) -> Region:
        """Returns a copy of `source` in `layout`, written by `fill(builder, source, target)`.

        A constant is packed once, ahead of all runs, and any other source into scratch memory in
        each run. The result of `fill` must depend only on its regions, since packs are shared.
        `inverse(builder, source, target)` writes `source` back. With it, a pack that has the dtype
        of its source can take the place of the original weight in memory.
        """
        key = (fill, source.offset, source.layout, layout)
        if source.buffer not in self._constants:
            is_invariant = self.is_constant(source)
            if is_invariant and (target := self._invariant_packs.get((source.buffer, key))):
                return target
            target = self.scratch(layout.shape, layout.dtype, layout.order)
            if is_invariant:
                self._invariant_packs[source.buffer, key] = target
                self._scratch_kept = self._scratch_used
            fill(self, source, target)
            return target
        if (source.buffer, key) not in self._packs:
            view = Region(1, source.offset, source.layout)

            def planner(emit: Callable[[Self, Region, Region], None]) -> Callable[[], Subprogram]:
                @functools.cache
                def plan() -> Subprogram:
                    emit(setup := self.fresh(2), view, Region(2, 0, layout))
                    return setup.finish()

                return plan

            undo = planner(inverse) if inverse and layout.dtype is source.dtype else None
            pack = Pack(source.buffer, key, layout, planner(fill), view, undo)
            self._packs[source.buffer, key] = (self._first_pack + len(self._packs), pack)
        return Region(self._packs[source.buffer, key][0], 0, layout)

    def finish(self) -> Subprogram:
        packs = tuple(pack for _, pack in self._packs.values())
        return Subprogram(tuple(self._steps), self._scratch_peak, packs)


def _extrapolate(earlier: Step, later: Step, iterations: int) -> Step:
    """Takes one step from two consecutive iterations, and advances it by `iterations` more."""
    operands = [
        Region(new.buffer, new.offset + iterations * (new.offset - old.offset), new.layout)
        if old and new and old.offset != new.offset
        else new
        for old, new in zip(earlier.operands, later.operands, strict=True)
    ]
    return Step(later.kernel, later.arguments, tuple(operands))
