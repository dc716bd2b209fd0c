"""`cmd_exec`: one command on concrete tensors, through a cache of prepared programs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from threading import get_ident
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
from nnc.core.recording import Recorder, recorders
from nnc.core.tensor import Tensor
from nnc.native import calls, lib

Operands: TypeAlias = "Sequence[TensorLike | None]"

_key_of, _run_cached = calls.key_of, calls.run_cached
_scratch = ScratchPool(largest_kept=256 << 20)


@functools.lru_cache(maxsize=4096)
def _cache_entry(*key: object) -> list[PreparedCall]:
    """Returns the list that caches the prepared call for `key`. The caller fills it on a miss.

    This function cannot prepare the call, since that needs the operands, which the key must not
    hold.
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
        inputs = _as_list(inputs, "inputs")
        outputs = None if outputs is None else _as_list(outputs, "outputs")
    if recorders and (recorder := recorders.get(get_ident())):
        return _record(recorder, command, inputs, outputs, backend, stream)
    results: tuple[Any, ...] | None = None
    if stream is None:
        results = _run_cached(_cache_entry, Tensor, command, backend, inputs, outputs)
    return _execute(command, inputs, outputs, backend, stream) if results is None else results


def _execute(
    command: Command,
    inputs: list[Any],
    outputs: list[Any] | None,
    backend: str | None,
    stream: Stream | None,
) -> tuple[Any, ...]:
    """Runs any call. `run_cached` in native/runtime/calls.c takes the usual ones more quickly."""
    operands: list[Any] = inputs + outputs if outputs else inputs[:]
    count = len(inputs)
    key = _key_of(Tensor, operands, command, backend, count, outputs is None)
    if key is None:
        operands = [_as_operand(command, *placed, count) for placed in enumerate(operands)]
        key = _key_of(Tensor, operands, command, backend, count, outputs is None)
    try:
        entry = _cache_entry(*key)
    except TypeError:  # a command or backend of the wrong type, which `BoundCall` explains
        entry = []
    if not entry:
        bound = BoundCall(command, operands, count, outputs is None, backend)
        if len(bound.devices) > 1:
            return _between_devices(bound, operands, count, stream)
        entry.append(bound.prepare())
    prepared = entry[0]

    if outputs is None:
        results: tuple[Tensor, ...] = ()
        for allocate in prepared.allocators:
            operands.append(output := allocate and allocate())
            if output is not None:
                results += (output,)
    else:
        results = tuple(operands[count:])
    if not (status := _run(prepared, operands, stream)):
        return results

    if status == lib.NNC_OVERLAP:
        # The overlap depends only on the distances between operands, so those extend the key.
        addresses = _addresses(operands)
        start = next(filter(None, addresses))
        key += tuple(address and address - start for address in addresses[1:])
        if not (entry := _cache_entry(*key)):
            bound = BoundCall(command, operands, count, False, backend)
            entry.append(bound.prepare_overlapping(addresses))
        prepared = entry[0]
        status = _run(prepared, operands, stream)
    if status:
        raise prepared.program.failure(status)
    return results


def _record(
    recorder: Recorder,
    command: Command,
    inputs: list[Any],
    outputs: list[Any] | None,
    backend: str | None,
    stream: Stream | None,
) -> tuple[Any, ...]:
    """Hands a call to a tape or a trace, with tensors in place of arrays."""
    if not isinstance(command, Command) or not (backend is None or isinstance(backend, str)):
        BoundCall(command, [], 0, True, backend)  # explains what is wrong
    operands, count = inputs + outputs if outputs else inputs, len(inputs)
    if _key_of(Tensor, operands) is None:
        operands = [_as_operand(command, *placed, count) for placed in enumerate(operands)]
        inputs, outputs = operands[:count], outputs and operands[count:]
    return recorder.execute(command, inputs, outputs, backend, stream)


def _addresses(operands: list[Tensor | None]) -> list[int]:
    """Returns the table of addresses for a run. Entry 0 is left for scratch memory."""
    # The hot path is the one exception to privacy. This line, and native/runtime/calls.c, read a
    # tensor's private slots: a property would add 40 ns or more for each operand to a call that
    # takes about a microsecond in all.
    return [0] + [0 if tensor is None else tensor._address for tensor in operands]  # noqa: SLF001


def _run(prepared: PreparedCall, operands: list[Tensor | None], stream: Stream | None) -> int:
    addresses = _addresses(operands)
    if stream is not None:
        require_stream(stream, prepared.device)
        return stream.submit(prepared.handle, addresses, prepared.scratch_bytes, operands)
    if not prepared.scratch_bytes:
        return prepared.run(prepared.handle, addresses)
    block, needed = _scratch.take(prepared.scratch_bytes, prepared.device)
    addresses[0] = block.address
    status = prepared.run(prepared.handle, addresses)
    _scratch.give_back(block, needed)
    return status


def _between_devices(
    bound: BoundCall, operands: list[Any], input_count: int, stream: object
) -> tuple[Any, ...]:
    """Runs a transfer or collective across devices, which no other command may span.

    It is synchronous: it waits for all streams first, and returns only when it is done.
    """
    command = bound.call.command
    if not isinstance(command.forward, Communication):
        found = ", ".join(
            f"{', '.join(names)} on {device}" for device, names in bound.devices.items()
        )
        raise DeviceError(f"{command.title}: operands must be on one device, found {found}")
    if stream is not None:
        require_stream(stream, getattr(stream, "device", ""))
    sources = [operands[region.buffer - 1] for region in bound.inputs if region]
    devices = [source.device for source in sources]
    if isinstance(command.forward, Collective):
        # Summed once, so that every device gets the same bits.
        terms = [source.to(devices[0]) for source in sources]
        total = ewsum()(*terms) if terms[1:] else terms[0]
        result = command(total) if distributed.collective_of(command) else total
        sources = [result] * len(bound.outputs)
    if bound.allocates:
        return tuple(
            x.copy(place) for x, place, y in zip(sources, devices, bound.outputs, strict=False) if y
        )
    pairs = zip(sources, operands[input_count:], strict=False)
    # Every input is read before any output is written.
    for source, target in [(x.copy(y.device), y) for x, y in pairs if y is not None]:
        cmd_exec(data_transfer(), [source], [target])
    return tuple(operands[input_count:])


def _as_list(operands: object, what: str) -> list[Any]:
    if not isinstance(operands, list | tuple):
        raise OperandError(f"{what} must be a list of operands, found {type(operands).__name__}")
    return list(operands)


def _as_operand(
    command: Command, position: int, operand: object, input_count: int
) -> Tensor | None:
    written = position >= input_count
    try:
        return None if operand is None else as_tensor(operand, written=written)
    except Error as error:
        place = f"output {position - input_count}" if written else f"input {position}"
        raise error.within(f"{getattr(command, 'title', command)}: {place}") from None


Command.executor = cmd_exec
