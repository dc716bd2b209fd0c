"""Prepares one command for concrete tensors, which may overlap."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnc.backends.base import find_backend, named_backend
from nnc.backends.program import Hazard, Program
from nnc.backends.region import Region
from nnc.commands.base import Call, Command
from nnc.commands.communication import data_transfer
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


class Site(NamedTuple):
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
    ) -> Site:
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
        return Site(call, backend, devices, inputs, outputs, 1 + len(layouts), allocates)

    def plan(self) -> PreparedCall:
        """The plan for operands that lie apart, or coincide where the command allows it."""
        return self._planned(staged=set(), hazards=[] if self.allocates else list(self._hazards()))

    def overlapping_plan(self, addresses: list[int]) -> PreparedCall:
        """A plan in which outputs that overlap an input are written elsewhere first."""
        regions = {region.buffer: region for region in (*self.inputs, *self.outputs) if region}
        names = {
            region.buffer: slot.name
            for slot, region in zip(self.call.output_slots, self.outputs, strict=True)
            if region
        }
        staged = set()
        for written, other, low, high, may_coincide in self._hazards():
            distance = addresses[other] - addresses[written]
            if not low < distance < high or (distance == 0 and may_coincide):
                continue
            if regions[written].layout.overlaps(regions[other].layout, distance):
                if other in names:
                    raise OperandError(
                        f"{self.call.command.title}: outputs {names[written]} and {names[other]} "
                        "must not share memory"
                    )
                staged.add(written)
        return self._planned(staged, hazards=[])

    def _planned(self, staged: set[int], hazards: list[Hazard]) -> PreparedCall:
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
        routine = builder.finish()
        program = Program.of(self.call.command.title, routine, self.buffer_count, hazards)
        allocated = tuple(region and region.layout for region in self.outputs)
        run = backend.queue(device).run
        is_direct = (
            run is lib.nnc_run
            and not routine.scratch_bytes
            and self.buffer_count <= 1 + lib.NNC_MAX_OPERANDS
        )
        direct = int(ffi.cast("uintptr_t", program.handle)) if is_direct else 0
        return PreparedCall(
            run, program.handle, routine.scratch_bytes, device, program, allocated, direct
        )

    def _hazards(self) -> Iterator[Hazard]:
        written = [(index, out) for index, out in enumerate(self.outputs) if out and out.size]
        read = [
            (index, source) for index, source in enumerate(self.inputs) if source and source.size
        ]
        for (output, target), (index, source) in itertools.product(written, read):
            in_place = self.call.may_share(output, index) and target.layout.same_places(
                source.layout
            )
            yield _hazard(target, source, in_place)
        for (_, first), (_, second) in itertools.combinations(written, 2):
            yield _hazard(first, second, False)


def _hazard(written: Region, other: Region, may_coincide: bool) -> Hazard:
    (low, high), (other_low, other_high) = (
        [bound * region.dtype.itemsize for bound in region.layout.extent]
        for region in (written, other)
    )
    return Hazard(written.buffer, other.buffer, low - other_high, high - other_low, may_coincide)


def _require_writable(name: str, tensor: Tensor) -> None:
    if not tensor.writable:
        raise OperandError(f"{name} is read-only")
    if tensor.layout.overlaps_itself():
        raise OperandError(
            f"{name} overlaps itself, with shape {spell(tensor.shape)} "
            f"and strides {spell(tensor.strides)}"
        )
