"""Prepares one command for concrete tensors, which may overlap."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from nnc.backends import overlap
from nnc.backends.base import find_backend, named_backend
from nnc.backends.program import NO_HAZARDS, Hazards, Program
from nnc.backends.queues import Queue
from nnc.backends.region import Region
from nnc.commands.communication import data_transfer
from nnc.commands.framework.base import Command
from nnc.core.devices import as_device
from nnc.core.errors import OperandError, ParameterError, brief
from nnc.core.layout import Layout
from nnc.core.shapes import concrete, format_shape
from nnc.core.tensor import Tensor, allocator
from nnc.native import ffi, lib


class PreparedCall:
    """A program for one command, with the values that `cmd_exec` needs in each call."""

    __slots__ = ("allocators", "device", "direct", "handle", "program", "run", "scratch_bytes")

    def __init__(
        self,
        program: Program,
        queue: Queue,
        device: str,
        operand_count: int,
        outputs: Sequence[Region | None],
    ) -> None:
        self.program, self.handle, self.device = program, program.handle, device
        self.run = queue.run
        (part,) = program.parts
        self.scratch_bytes = part.subprogram.scratch_bytes
        self.allocators = [
            region and allocator(region.layout, device, recycles=True) for region in outputs
        ]
        """What makes each output, if the caller passes none."""
        is_small = not self.scratch_bytes and operand_count <= lib.NNC_MAX_OPERANDS
        is_direct = is_small and self.run is lib.nnc_run
        self.direct = int(ffi.cast("uintptr_t", self.handle)) if is_direct else 0
        """The program's address if `run_cached` in runtime/calls.c can run it, and else 0."""


class BoundCall:
    """A command that has been checked against the layouts and devices of concrete tensors.

    Buffer 0 is scratch, and the operands follow in the order in which they were passed.
    """

    def __init__(
        self,
        command: Command,
        operands: list[Tensor | None],
        input_count: int,
        allocates: bool,
        backend: str | None,
    ) -> None:
        if not isinstance(command, Command):
            raise OperandError(f"expected a command, such as cmd.relu(), found {brief(command)}")
        if command.names_sizes:
            raise ParameterError(f"{command!r}: only a graph can give a named dimension its size")
        layouts = [None if tensor is None else tensor.layout for tensor in operands]
        specs = [layout and layout.spec for layout in layouts]
        call = command.resolve(specs[:input_count], None if allocates else specs[input_count:])
        if allocates:
            layouts += [s and Layout.dense(concrete(s.shape), s.dtype) for s in call.outputs]
        for slot, tensor in zip(call.output_slots, operands[input_count:], strict=False):
            if tensor is not None:
                _require_writable(f"{command.title}: output {slot.name}", tensor)

        def regions(specs: Sequence[object], first: int) -> list[Region | None]:
            return [
                Region(1 + index, 0, layout) if spec and (layout := layouts[index]) else None
                for index, spec in enumerate(specs, first)
            ]

        self.call, self.allocates = call, allocates
        self._backend, self._operand_count = backend, len(layouts)
        self.inputs, self.outputs = regions(call.inputs, 0), regions(call.outputs, input_count)
        self.devices: dict[str, list[str]] = {}
        """The names of the operands on each device."""
        passed = {buffer: x.device for buffer, x in enumerate(operands, 1) if x is not None}
        slots = call.input_slots + call.output_slots
        for slot, region in zip(slots, self.inputs + self.outputs, strict=True):
            if region and region.buffer in passed:
                self.devices.setdefault(passed[region.buffer], []).append(slot.name)

    def prepare(self) -> PreparedCall:
        """Prepares for operands that are disjoint, or in place where the command allows it.

        The program checks that assumption in each run, and returns NNC_OVERLAP if it fails.
        """
        return self._prepare(set(), NO_HAZARDS if self.allocates else self._hazards())

    def prepare_overlapping(self, addresses: list[int]) -> PreparedCall:
        """Prepares a program that stages in scratch memory each output that overlaps an input."""
        operands = [
            overlap.Operand(region, addresses[region.buffer], is_written)
            for side, is_written in ((self.inputs, False), (self.outputs, True))
            for region in _non_empty(side)
        ]
        in_place, staged = self._in_place(), set()
        for written, other in overlap.candidate_pairs(operands):
            distance, buffer = other.address - written.address, written.region.buffer
            if distance == 0 and buffer in in_place[other.region.buffer]:
                continue
            if written.region.layout.overlaps(other.region.layout, distance):
                if other.is_written:
                    raise self._overlapping_outputs_error(written.region, other.region)
                staged.add(buffer)
        return self._prepare(staged, NO_HAZARDS)

    def _overlapping_outputs_error(self, *pair: Region) -> OperandError:
        slots = zip(self.call.output_slots, self.outputs, strict=True)
        names = " and ".join(slot.name for slot, region in slots if region in pair)
        return OperandError(f"{self.call.command.title}: outputs {names} must not share memory")

    def _prepare(self, staged: set[int], hazards: Hazards) -> PreparedCall:
        # Without operands, the backend decides the device.
        device = next(iter(self.devices), "") or as_device(
            named_backend(self._backend or "cpu").device
        )
        backend = find_backend(self._backend, device)
        builder = backend.builder(self._operand_count)
        targets = [
            builder.scratch(region.shape, region.dtype, region.layout.order)
            if region and region.buffer in staged
            else region
            for region in self.outputs
        ]
        backend.lower(builder, self.call, self.inputs, targets)
        for source, target in zip(targets, self.outputs, strict=True):
            if source and source is not target:
                copy = data_transfer().resolve([source.layout.spec])
                backend.lower(builder, copy, [source], [target])
        program = Program.of(self.call.command.title, builder.finish(), hazards)
        return PreparedCall(
            program, backend.queue(device), device, self._operand_count, self.outputs
        )

    def _in_place(self) -> defaultdict[int, set[int]]:
        """Maps each input's buffer to the buffers of the outputs that may overwrite it in place."""
        found = defaultdict(set)
        for target, positions in zip(self.outputs, self.call.in_place_inputs(), strict=True):
            for source in _non_empty([self.inputs[position] for position in positions]):
                if target and target.layout.same_places(source.layout):
                    found[source.buffer].add(target.buffer)
        return found

    def _hazards(self) -> Hazards:
        in_place, inputs = self._in_place(), _non_empty(self.inputs)
        return Hazards(
            [_extent(region) for region in _non_empty(self.outputs)],
            [_extent(region, len(in_place[region.buffer])) for region in inputs],
            [buffer for region in inputs for buffer in in_place[region.buffer]],
        )


def _non_empty(regions: Sequence[Region | None]) -> list[Region]:
    return [region for region in regions if region and region.size]


def _extent(region: Region, in_place_count: int = 0) -> dict[str, int]:
    """Returns the fields of an `nnc_extent`."""
    low, high = (bound * region.dtype.itemsize for bound in region.layout.extent)
    return {"buffer": region.buffer, "low": low, "high": high, "in_place_count": in_place_count}


def _require_writable(name: str, tensor: Tensor) -> None:
    if not tensor.writable:
        raise OperandError(f"{name} is read-only")
    if tensor.layout.overlaps_itself():
        raise OperandError(
            f"{name} overlaps itself, with shape {format_shape(tensor.shape)} "
            f"and strides {format_shape(tensor.strides)}"
        )
