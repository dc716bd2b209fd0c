"""The tape: records the commands through which a function's arguments flow.

Each call on a recorded tensor adds an entry, and saves the operands that its backward reads. A
saved tensor is copied before anything overwrites it (copy-on-write). Memory that NumPy or another
library can write unseen is copied as soon as it is saved.

Tapes nest: each hands its calls, and later those of its backward pass, to the tape around it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from threading import get_ident
from typing import Any

from nnc import cmd
from nnc.backends.streams import Stream
from nnc.commands.framework.base import Command
from nnc.compiler.gradients import straight_through
from nnc.core import recording
from nnc.core.errors import OperandError
from nnc.core.layout import Layout
from nnc.core.recording import recorders
from nnc.core.storage import Alias, Storage
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec
from nnc.transforms import regions, replay, steps
from nnc.transforms.steps import CONSTANT, Entry, Step

_CODERS = frozenset((*straight_through.ENCODERS, cmd.dequantize))


class Tape:
    """Values are numbered in the order of the entries' outputs."""

    def __init__(self) -> None:
        self._thread, self._outer = get_ident(), recording.current()
        self._regions: regions.Regions[int] = regions.Regions()
        self._entries: list[Entry] = []
        self._value_count = 0
        self._arguments: set[Storage] = set()
        self._saved: list[Tensor] = []
        # Where each storage occurs among the first `_indexed` saved tensors. Only writes need this.
        self._saved_at: defaultdict[int, list[int]] = defaultdict(list)
        self._indexed = 0
        self._crosses_devices = False
        # For each storage of codes, their layout and a copy of the tensor that they stand for.
        self._quantized: dict[Storage, tuple[Layout, Tensor]] = {}

    def watch(self, tensor: Tensor) -> int:
        """Starts to record `tensor`, which is all of its storage, and returns its value."""
        storage, layout = tensor.storage, tensor.layout
        if type(storage) is not Alias and (region := self._regions.find(storage)):
            return region[1]  # a parameter that two arguments share
        value = self._append(steps.argument_step(layout), ())
        self._regions.bind(storage, value, layout)
        self._arguments.add(storage.root)
        return value

    def gradients(self, loss: Tensor, wrt: Sequence[int]) -> list[Tensor]:
        """Runs the backward pass, which uses the tape up."""
        value, place = self._value_of(loss), replay.Placement(loss.device, self._crosses_devices)
        program = replay.backward_program(tuple(self._entries), value, tuple(wrt), place)
        return program.run(self._saved)

    def clear(self) -> None:
        """Frees the saved tensors, which an exception's traceback would otherwise keep."""
        self._saved.clear()
        self._quantized.clear()

    def execute(
        self,
        command: Command,
        inputs: list[Any],
        outputs: list[Any] | None,
        backend: str | None,
        stream: Stream | None,
    ) -> tuple[Any, ...]:
        if type(command) in _CODERS and (coded := self._code(command, inputs, outputs, backend)):
            return coded
        recorders[self._thread] = self._outer
        try:
            # Small calls spend most of their time here, so one loop gathers all that is needed.
            values, operands = [], []
            for x in inputs:
                values.append(value := CONSTANT if x is None else self._value_of(x))
                operands.append(None if x is None else (x.layout, value != CONSTANT))
            step = None
            if values.count(CONSTANT) < len(values):
                targets = None if outputs is None else _layouts(outputs)
                step = steps.command_step(command, backend, targets, *operands)
            if step and step.may_cross_devices:
                devices = {x.device for x in (*inputs, *(outputs or ())) if x is not None}
                self._crosses_devices |= len(devices) > 1
            if outputs is not None or (step and step.has_gaps):
                return self._write(command, step, tuple(values), inputs, outputs, backend, stream)
            results = cmd_exec(command, inputs, backend=backend, stream=stream)
            if step:
                count = len(step.inputs)
                for position in step.saved:
                    x = inputs[position] if position < count else results[position - count]
                    self._saved.append(_private(x) if position < count else x)
                first = values[0] if step.is_copy else self._append(step, tuple(values))
                for index in step.recorded:
                    y = results[index]
                    self._regions.bind(y.storage, first + index, y.layout)
            return results
        finally:
            recorders[self._thread] = self

    def copy(self, tensor: Tensor, device: str) -> Tensor:
        """A copy holds the same value as its original, so it needs no entry."""
        with recording.using(self._outer):
            result = tensor.copy(device)
            if (value := self._value_of(tensor)) != CONSTANT:
                self._regions.bind(result.storage, value, result.layout)
                self._crosses_devices |= device != tensor.device
        return result

    def allocated(self, tensor: Tensor) -> None:
        """New tensors are constants until a recorded value is written to them."""

    def follows(self, tensor: Tensor) -> bool:
        outer = self._outer
        return bool(self._regions.find(tensor.storage) or (outer and outer.follows(tensor)))

    def before_read(self, tensor: Tensor) -> None:
        """Numbers are for printing and branching, and count as constants."""

    def before_export(self, tensor: Tensor, receiver: str) -> None:
        if self._regions.find(tensor.storage):
            raise OperandError(
                f"this tensor's gradient is being recorded, and would be lost in {receiver}: "
                "compute with nnc's functions, or call detach() first"
            )
        if self._outer:
            self._outer.before_export(tensor, receiver)
        self._copy_saved(tensor.storage)

    def before_write(self, tensor: Tensor, writer: str) -> None:
        self._require_no_argument(tensor, writer)
        if self._outer:
            self._outer.before_write(tensor, writer)
        self._copy_saved(tensor.storage)

    def before_run(self, tensors: Iterable[Tensor]) -> None:
        if any(map(self.follows, tensors)):
            raise OperandError(
                "a plan or an optimiser would lose a gradient that is being recorded: call a "
                "graph itself, as in graph(x), or call detach() first"
            )

    def _code(
        self, command: Command, inputs: list[Any], outputs: list[Any] | None, backend: str | None
    ) -> tuple[Any, ...]:
        """Applies the straight-through estimator. Returns () if it does not concern the call."""

        def apply(each: Command, *operands: Tensor) -> Tensor:
            result: Tensor = cmd_exec(each, list(operands), backend=backend)[0]
            return result

        if not (inputs and isinstance(first := inputs[0], Tensor)):
            return ()
        if not isinstance(command, cmd.dequantize):
            if not self._regions.find(first.storage):
                return ()
            with recording.using(self._outer):
                results = cmd_exec(command, inputs, outputs, backend=backend)
            self._quantized[results[0].storage] = results[0].layout, apply(cmd.scalar_mul(1), first)
            return results
        layout, x = self._quantized.get(first.storage, (None, first))
        if layout != first.layout:
            return ()
        with recording.using(self._outer):
            y = apply(command, *inputs)
            if y.layout.spec != x.layout.spec:
                return ()
            mask = straight_through.unsaturated(apply, command, x, y, inputs[1])
        self._regions.bind(y.storage, self._value_of(apply(cmd.mul(), x, mask)), y.layout)
        return cmd_exec(cmd.data_transfer(), [y], outputs) if outputs else (y,)

    def _write(
        self,
        command: Command,
        step: Step | None,
        values: tuple[int, ...],
        inputs: list[Any],
        outputs: list[Any] | None,
        backend: str | None,
        stream: Stream | None,
    ) -> tuple[Any, ...]:
        """The general case of `execute`, in which outputs are given, left out or added."""
        targets, recorded = list(outputs or ()), step.recorded if step else ()
        overwritten = set()
        for index, target in enumerate(targets):
            if target is not None:
                self._require_no_argument(target, command.title)
                if index in recorded and target.storage.is_shared:
                    raise OperandError(
                        f"{command.title}: a gradient is being recorded, and would be lost in "
                        "memory that NumPy or another library can reach: write to a tensor that "
                        "shares none, or call detach() first"
                    )
                self._copy_saved(target.storage)
                overwritten.add(target.storage.root)

        saved = []
        if step:
            count = len(step.inputs)
            for x in (inputs[position] for position in step.saved if position < count):
                saved.append(x.copy() if x.storage.root in overwritten else _private(x))
            device = next(x.device for x in inputs if x is not None)
            targets += [None] * (len(step.layouts) - len(targets))
            for index, layout in enumerate(step.layouts):
                if layout and targets[index] is None:
                    targets[index] = Tensor.allocate(layout, device)
        results = cmd_exec(command, inputs, targets, backend=backend, stream=stream)

        first = CONSTANT
        if step:
            self._saved += saved + [_private(results[p - count]) for p in step.saved if p >= count]
            first = values[0] if step.is_copy else self._append(step, values)
        for index, target in enumerate(results):
            if target is not None:
                self._assign(target, first + index if index in recorded else CONSTANT)
        if outputs is not None:
            return tuple(outputs)
        assert step
        return tuple(y for i, y in enumerate(results) if y is not None and i not in step.added)

    def _assign(self, target: Tensor, value: int) -> None:
        """Notes that `target` now holds `value`."""
        target = regions.in_root(target)
        storage = target.storage
        region = self._regions.find(storage)
        if regions.is_whole(target):
            if value == CONSTANT:
                self._regions.forget(storage)
            else:
                self._regions.bind(storage, value, target.layout)
        elif target.size and (region or value != CONSTANT):
            base = regions.whole(target)
            old = self._value_of(base)
            if value != CONSTANT:
                value = self._append(
                    steps.reshaping_step(target.layout.spec, (target.size,)), (value,)
                )
            self._saved.append(regions.positions(target))
            step = steps.overwriting_step(base.layout, target.size)
            self._regions.bind(storage, self._append(step, (old, CONSTANT, value)), base.layout)

    def _value_of(self, tensor: Tensor) -> int:
        if (region := self._regions.find(tensor.storage)) is None:
            return CONSTANT
        reference, value, base = region
        if (layout := tensor.layout) != base:
            storage = reference()
            assert storage
            offset = (tensor.address - storage.address) // layout.dtype.itemsize
            for step in steps.view_steps(base, layout, offset):
                value = self._append(step, (value,))
        return value

    def _append(self, step: Step, inputs: tuple[int, ...]) -> int:
        """Adds an entry, and returns the value of its first output."""
        self._entries.append((step, inputs))
        first = self._value_count
        self._value_count += len(step.outputs)
        return first

    def _copy_saved(self, storage: Storage) -> None:
        """Replaces the saved tensors that lie in `storage` by copies."""
        saved = self._saved
        for index in range(self._indexed, len(saved)):
            self._saved_at[id(saved[index].storage.root)].append(index)
        self._indexed = len(saved)
        if indices := self._saved_at.pop(id(storage.root), None):
            with recording.using(self._outer):
                for index in indices:
                    saved[index] = saved[index].copy()

    def _require_no_argument(self, tensor: Tensor, writer: str) -> None:
        if tensor.storage.root in self._arguments:
            raise OperandError(
                f"{writer} would overwrite a tensor whose gradient is being computed: write to a "
                "copy(), or wait until the gradient has been returned"
            )


def _private(tensor: Tensor) -> Tensor:
    """Returns `tensor`, or a copy if its memory may change without a tape's knowledge."""
    return tensor.copy() if tensor.storage.is_shared else tensor


def _layouts(tensors: list[Tensor | None]) -> tuple[Layout | None, ...]:
    return tuple([None if tensor is None else tensor.layout for tensor in tensors])
