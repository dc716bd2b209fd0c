"""Prepares one command for concrete tensors, which may overlap."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnc.backends import overlap
from nnc.backends.base import find_backend, named_backend
from nnc.backends.program import NO_HAZARDS, Extent, Hazards, Program
from nnc.backends.region import Region
from nnc.commands.communication import data_transfer
from nnc.commands.framework.base import Call, Command
from nnc.core.devices import as_device
from nnc.core.errors import OperandError, ParameterError, brief
from nnc.core.layout import Layout
from nnc.core.shapes import concrete, spell
from nnc.core.tensor import Tensor
from nnc.native import CData, ffi, lib


@dataclass(slots=True)
class PreparedCall:
    run: Callable[[CData, Sequence[int]], int]
    handle: CData
    scratch_bytes: int
    device: str
    program: Program
    allocated: tuple[Layout | None, ...]
    """The outputs to make, for a call that brings none."""
    direct: int
    """The program's address if `run_on` in runtime/calls.c can run it, and else 0."""


class BoundCall(NamedTuple):
    """A checked call on concrete layouts. Buffer 0 is scratch; the operands follow as passed."""

    call: Call
    backend: str | None
    devices: dict[str, list[str]]
    """The slots on each device."""
    inputs: list[Region | None]
    outputs: list[Region | None]
    buffer_count: int
    allocates: bool

    @staticmethod
    def of(
        command: Command,
        operands: list[Tensor | None],
        input_count: int,
        allocates: bool,
        backend: str | None,
    ) -> BoundCall:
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

        inputs, outputs = regions(call.inputs, 0), regions(call.outputs, input_count)
        devices: dict[str, list[str]] = {}
        for slot, region in zip(
            call.input_slots + call.output_slots, inputs + outputs, strict=True
        ):
            if (
                region
                and region.buffer <= len(operands)
                and (tensor := operands[region.buffer - 1]) is not None
            ):
                devices.setdefault(tensor.device, []).append(slot.name)
        return BoundCall(call, backend, devices, inputs, outputs, 1 + len(layouts), allocates)

    def plan(self) -> PreparedCall:
        """The plan for operands that lie apart, or coincide where the command allows it."""
        return self._planned(set(), NO_HAZARDS if self.allocates else self._hazards())

    def overlapping_plan(self, addresses: list[int]) -> PreparedCall:
        """A plan in which outputs that overlap an input are written elsewhere first."""
        operands = [
            overlap.Operand(region, addresses[region.buffer], is_written)
            for side, is_written in ((self.inputs, False), (self.outputs, True))
            for region in _occupied(side)
        ]
        in_place, staged = self._in_place(), set()
        for (written, address, _), (other, other_address, is_output) in overlap.suspects(operands):
            distance = other_address - address
            if distance == 0 and written.buffer in in_place[other.buffer]:
                continue
            if written.layout.overlaps(other.layout, distance):
                if is_output:
                    raise self._shared_outputs(written, other)
                staged.add(written.buffer)
        return self._planned(staged, NO_HAZARDS)

    def _shared_outputs(self, *pair: Region) -> OperandError:
        slots = zip(self.call.output_slots, self.outputs, strict=True)
        names = " and ".join(slot.name for slot, region in slots if region in pair)
        return OperandError(f"{self.call.command.title}: outputs {names} must not share memory")

    def _planned(self, staged: set[int], hazards: Hazards) -> PreparedCall:
        # A call without operands has only its backend to go by.
        device = next(iter(self.devices), "") or as_device(
            named_backend(self.backend or "cpu").device
        )
        backend = find_backend(self.backend, device)
        builder = backend.builder(self.buffer_count - 1)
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
        subprogram = builder.finish()
        program = Program.of(self.call.command.title, subprogram, self.buffer_count, hazards)
        allocated = tuple(region and region.layout for region in self.outputs)
        run = backend.queue(device).run
        is_direct = (
            run is lib.nnc_run
            and not subprogram.scratch_bytes
            and self.buffer_count <= 1 + lib.NNC_MAX_OPERANDS
        )
        direct = int(ffi.cast("uintptr_t", program.handle)) if is_direct else 0
        return PreparedCall(
            run, program.handle, subprogram.scratch_bytes, device, program, allocated, direct
        )

    def _in_place(self) -> defaultdict[int, set[int]]:
        """For each input's buffer, those of the outputs that may be the very same view."""
        found = defaultdict(set)
        for target, positions in zip(self.outputs, self.call.in_place_inputs(), strict=True):
            for source in _occupied([self.inputs[position] for position in positions]):
                if target and target.layout.same_places(source.layout):
                    found[source.buffer].add(target.buffer)
        return found

    def _hazards(self) -> Hazards:
        in_place, inputs = self._in_place(), _occupied(self.inputs)
        return Hazards(
            [_extent(region) for region in _occupied(self.outputs)],
            [_extent(region, len(in_place[region.buffer])) for region in inputs],
            [buffer for region in inputs for buffer in in_place[region.buffer]],
        )


def _occupied(regions: Sequence[Region | None]) -> list[Region]:
    return [region for region in regions if region and region.size]


def _extent(region: Region, in_place_count: int = 0) -> Extent:
    low, high = (bound * region.dtype.itemsize for bound in region.layout.extent)
    return Extent(region.buffer, low, high, in_place_count)


def _require_writable(name: str, tensor: Tensor) -> None:
    if not tensor.writable:
        raise OperandError(f"{name} is read-only")
    if tensor.layout.overlaps_itself():
        raise OperandError(
            f"{name} overlaps itself, with shape {spell(tensor.shape)} "
            f"and strides {spell(tensor.strides)}"
        )
