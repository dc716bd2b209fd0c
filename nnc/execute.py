"""`cmd_exec`: one command on concrete tensors, through a cache of prepared programs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from nnc.backends import distributed
from nnc.backends.base import on_new_implementation
from nnc.backends.calls import BoundCall, PreparedCall
from nnc.backends.scratch import ScratchPool
from nnc.backends.streams import Stream, require_stream
from nnc.commands.communication import Collective, Communication, data_transfer
from nnc.commands.elementwise import ewsum
from nnc.commands.framework.base import Command
from nnc.core.creation import TensorLike, as_tensor
from nnc.core.errors import DeviceError, Error, OperandError
from nnc.core.tensor import Tensor
from nnc.native import calls, lib

Operands: TypeAlias = "Sequence[TensorLike | None]"

_key_of, _run_on = calls.key_of, calls.run_on
_scratch = ScratchPool(largest_kept=256 << 20)


@functools.lru_cache(maxsize=4096)
def _cache_entry(*key: object) -> list[PreparedCall]:
    """The place of a prepared call in the cache, which is empty until the caller fills it.

    Preparing takes the operands themselves, which must not become part of the key.
    """
    return []


on_new_implementation(_cache_entry.cache_clear)


def cmd_exec(
    command: Command,
    inputs: Operands,
    outputs: Operands | None = None,
    *,
    backend: str | None = None,
    stream: Stream | None = None,
) -> tuple[Any, ...]:
    """Run `command` and return its outputs. Without `outputs`, the required ones are allocated.

    Operands are tensors, NumPy arrays, or None for an empty slot. An output may share memory with
    any input. Without `backend`, the operands' device decides. With `stream`, a GPU's work is
    only queued.
    """
    if type(inputs) is not list or (outputs is not None and type(outputs) is not list):
        inputs = _listed(inputs, "inputs")
        outputs = None if outputs is None else _listed(outputs, "outputs")
    # Small calls spend most of their time here, so this part is written flat.
    operands: list[Any] = inputs + outputs if outputs else inputs[:]
    count = len(inputs)
    key = _key_of(Tensor, operands, command, backend, count, outputs is None)
    if key is None:
        operands = [_converted(command, *placed, count) for placed in enumerate(operands)]
        key = _key_of(Tensor, operands, command, backend, count, outputs is None)
    try:
        entry = _cache_entry(*key)
    except TypeError:  # a command or backend of the wrong type, which `BoundCall.of` explains
        entry = []
    if not entry:
        bound = BoundCall.of(command, operands, count, outputs is None, backend)
        if len(bound.devices) > 1:
            return _between_devices(bound, operands, count, stream)
        entry.append(bound.plan())
    plan = entry[0]

    if outputs is None:
        operands += [layout and Tensor.allocate(layout, plan.device) for layout in plan.allocated]
        results = tuple([tensor for tensor in operands[count:] if tensor is not None])
    else:
        results = tuple(operands[count:])
    if plan.direct and stream is None:
        status = _run_on(plan.direct, operands)
    else:
        status = _run(plan, operands, stream)
    if not status:
        return results

    if status == lib.NNC_OVERLAP:
        # How operands overlap follows from their distances, wherever they lie.
        addresses = _addresses(operands)
        start = next(filter(None, addresses))
        key += tuple(address and address - start for address in addresses[1:])
        if not (entry := _cache_entry(*key)):
            bound = BoundCall.of(command, operands, count, False, backend)
            entry.append(bound.overlapping_plan(addresses))
        plan = entry[0]
        status = _run(plan, operands, stream)
    if status:
        raise plan.program.failure(status)
    return results


def _addresses(operands: list[Tensor | None]) -> list[int]:
    """The first is left for scratch."""
    return [0] + [0 if tensor is None else tensor._address for tensor in operands]


def _run(plan: PreparedCall, operands: list[Tensor | None], stream: Stream | None) -> int:
    addresses = _addresses(operands)
    if stream is not None:
        require_stream(stream, plan.device)
        return stream.submit(plan.handle, addresses, plan.scratch_bytes, operands)
    if not plan.scratch_bytes:
        return plan.run(plan.handle, addresses)
    block, needed = _scratch.take(plan.scratch_bytes, plan.device)
    addresses[0] = block.address
    status = plan.run(plan.handle, addresses)
    _scratch.give_back(block, needed)
    return status


def _between_devices(
    bound: BoundCall, operands: list[Any], input_count: int, stream: object
) -> tuple[Any, ...]:
    """Only communication may span devices. It always waits for all streams, and for its own end."""
    command = bound.call.command
    if not isinstance(command.forward, Communication):
        found = ", ".join(
            f"{', '.join(names)} on {device}" for device, names in bound.devices.items()
        )
        raise DeviceError(f"{command.title}: operands must be on one device, found {found}")
    if stream is not None:
        require_stream(stream, getattr(stream, "device", ""))
    sources = [operands[region.buffer - 1] for region in bound.inputs if region]
    places = [source.device for source in sources]
    if isinstance(command.forward, Collective):
        # Summed once, so that every device gets the same bits.
        terms = [source.to(places[0]) for source in sources]
        total = ewsum()(*terms) if terms[1:] else terms[0]
        sources = [command(total) if distributed.collective_of(command) else total] * len(
            bound.outputs
        )
    if bound.allocates:
        return tuple(
            x.copy(place) for x, place, y in zip(sources, places, bound.outputs, strict=False) if y
        )
    pairs = zip(sources, operands[input_count:], strict=False)
    # Every input is read before any output is written.
    for source, target in [(x.copy(y.device), y) for x, y in pairs if y is not None]:
        cmd_exec(data_transfer(), [source], [target])
    return tuple(operands[input_count:])


def _listed(operands: object, what: str) -> list[Any]:
    if not isinstance(operands, list | tuple):
        raise OperandError(f"{what} must be a list of operands, found {type(operands).__name__}")
    return list(operands)


def _converted(command: Command, position: int, operand: object, input_count: int) -> Tensor | None:
    written = position >= input_count
    try:
        return None if operand is None else as_tensor(operand, written=written)
    except Error as error:
        place = f"output {position - input_count}" if written else f"input {position}"
        raise error.within(f"{getattr(command, 'title', command)}: {place}") from None


Command.executor = cmd_exec
