"""Traces the lowering of a command, so that other sizes need only its arithmetic again.

A lowering takes hundreds of microseconds of Python, though for most sizes it emits the same steps
with other numbers in them. So a command that keeps meeting new sizes is lowered once more, with
traced numbers (`core/traced.py`) in place of the sizes that vary. The trace has the arithmetic that
led to each number in the steps, and a guard for each decision on the way. Native code replays it.

A replay whose guards hold gives the very bytes that lowering would. If none does, the command is
lowered as usual, and may be traced again for those sizes. Lowerings need not know of any of this.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from nnc.backends.builder import Step, Subprogram
from nnc.backends.program import Code
from nnc.backends.structs import Structs, TracedField, traced_structs
from nnc.commands.framework.base import Call, Command, is_built_in
from nnc.compiler.preparation import Layouts, Lowered, Prepared, Request, lower, prepare
from nnc.core.layout import Layout
from nnc.core.traced import Trace, Traced, UntraceableError, value_of
from nnc.native import CData, ffi, lib

# Tracing costs as much as several lowerings, so it waits until this many have been needed. The wait
# grows by that factor after each trace that has served no other sizes.
_PATIENCE, _BACKOFF = 3, 4
_MOST_TRACES = 24
_WORD, _STRUCT_ALIGNMENT = 8, 16


class Replayed:
    """Stands in for `Prepared`. Only inspection and errors need more than the code."""

    def __init__(
        self, request: Request, layouts: Layouts, code: Code, structure: object, memory: CData
    ) -> None:
        """`memory` holds the arguments of the steps."""
        self.layouts, self.code, self.structure = layouts, code, structure
        self._request, self._memory = request, memory

    @functools.cached_property
    def _prepared(self) -> Prepared:
        return prepare(self._request)

    @property
    def call(self) -> Call:
        return self._prepared.call

    @property
    def subprogram(self) -> Subprogram:
        return self._prepared.subprogram


class Tracer:
    """Lowers one command for one set of sizes after another. Ranks and dtypes must not change."""

    def __init__(self, names_sizes: bool) -> None:
        """`names_sizes` tells that the command's parameters change with the sizes too."""
        self._names_sizes = names_sizes
        self._recordings: list[Recording] = []
        self._latest: tuple[Request, Prepared | Replayed] | None = None
        self._missed: Sequence[float] = ()
        self._varying: frozenset[int] = frozenset()
        self._misses, self._patience = 0, _PATIENCE

    def prepare(self, request: Request) -> Prepared | Replayed:
        if (latest := self._latest) is None or latest[0] != request:
            form, numbers = self._split(request)
            answer = self._replay(request, form, numbers) or self._lower(request, numbers)
            self._latest = latest = request, answer
        return latest[1]

    def _replay(self, request: Request, form: object, numbers: list[float]) -> Replayed | None:
        inputs = ffi.new("double[]", numbers)
        for recording in self._recordings:
            if recording.form == form and (replayed := recording.replay(request, inputs)):
                self._patience = _PATIENCE
                return replayed
        return None

    def _lower(self, request: Request, numbers: list[float]) -> Prepared:
        prepared = prepare(request)
        pairs = enumerate(zip(numbers, self._missed, strict=False))
        self._varying |= {position for position, (a, b) in pairs if a != b}
        self._missed = numbers
        self._misses += 1
        if self._misses >= self._patience:
            self._misses, self._patience = 0, self._patience * _BACKOFF
            # The plain sizes have just been lowered, so any error is due to the traced numbers.
            with contextlib.suppress(Exception):
                recording = self._record(request, prepared)
                self._recordings = [recording, *self._recordings[: _MOST_TRACES - 1]]
        return prepared

    def _split(self, request: Request) -> tuple[object, list[float]]:
        """Returns the request's numbers, after whatever else about it may change."""
        numbers: list[Any] = []
        for operand in (*request.inputs, *request.outputs):
            if operand:
                numbers += operand.shape
                if type(operand) is Layout:
                    numbers += operand.strides
        if not self._names_sizes:
            return None, numbers

        def take(number: float) -> type:
            numbers.append(number)
            return type(number)

        return _map_numbers(take, tuple(request.command.params.values())), numbers

    def _joined(self, request: Request, numbers: Iterator[Any]) -> Request:
        """The inverse of `_split`: returns `request` with other numbers."""

        def replaced(value: Any) -> Any:
            return _map_numbers(lambda _: next(numbers), value)

        def operand(old: Any) -> Any:
            return old and type(old)(*replaced(tuple(old)))

        inputs, outputs = (tuple(map(operand, side)) for side in (request.inputs, request.outputs))
        command = request.command
        if self._names_sizes:
            # The constructor would intern the command, and has already checked the plain numbers.
            forward = object.__new__(type(command.forward))
            vars(forward).update({name: replaced(value) for name, value in command.params.items()})
            command = forward.backward if command.is_backward else forward
        return request._replace(command=command, inputs=inputs, outputs=outputs)

    def _record(self, request: Request, plain: Prepared) -> Recording:
        form, numbers = self._split(request)
        trace = Trace(numbers)
        # Equal numbers are most likely the same size. As one traced number, they need fewer guards.
        shared: dict[str, Traced] = {}
        stand_ins: list[Any] = []
        for position, number in enumerate(numbers):
            given = Traced(trace, position, number)
            varies = position in self._varying
            stand_ins.append(shared.setdefault(repr(number), given) if varies else number)
            if stand_ins[-1] is not given:
                trace.guard(lib.NNC_EQUAL, given, stand_ins[-1])
        structs: Structs = {}
        token = traced_structs.set(structs)
        try:
            traced = lower(self._joined(request, iter(stand_ins)))
        finally:
            traced_structs.reset(token)
        return Recording(form, trace, traced, structs, plain)


_tracers: weakref.WeakValueDictionary[Hashable, Tracer] = weakref.WeakValueDictionary()


def tracer_for(request: Request, declared: Command, outputs: Hashable) -> Tracer | None:
    """Returns the tracer that all templates share for requests like this one.

    `declared` and `outputs` are the command and its outputs' specs, with their named dimensions.
    Another package's code gets no traced numbers, and so has no tracer.
    """
    backend, _, inputs, constants, wanted, is_in_place = request
    if not (backend.is_traceable and is_built_in(type(declared.forward))):
        return None
    kinds = tuple(x and (type(x) is Layout, len(x.shape), x.dtype) for x in (*inputs, *wanted))
    weights = tuple((position, inputs[position]) for position in constants)
    key = backend, declared, outputs, kinds, weights, is_in_place
    return _tracers.setdefault(key, Tracer(declared.names_sizes))


class Recording:
    """A trace, whose result is the layouts, the code and the kernels' arguments, end to end."""

    def __init__(
        self, form: object, trace: Trace, traced: Lowered, structs: Structs, plain: Prepared
    ) -> None:
        """Raises unless `traced` has come out as `plain`, which is the same lowering untraced."""
        self.form, self._structure = form, plain.structure
        self._dtypes = [layout and (len(layout.shape), layout.dtype) for layout in plain.layouts]
        result = _Result(trace)
        for layout, expected in zip(traced.layouts, plain.layouts, strict=True):
            result.add_words(_numbers_of(layout), _numbers_of(expected))
        steps = list(zip(traced.subprogram.steps, plain.subprogram.steps, strict=True))
        self._operands = len(result.memory)
        for step, expected_step in steps:
            result.add_words(_operand_words(step), _operand_words(expected_step))
        self._steps = len(result.memory)
        result.memory += plain.code.steps
        self._end = len(result.memory)
        for index, (step, expected_step) in enumerate(steps):
            _require(step.kernel == expected_step.kernel)
            if step.arguments in structs:
                place = self._steps + index * ffi.sizeof("nnc_step")
                place += ffi.offsetof("nnc_step", "arguments")
                result.add_struct(
                    step.arguments, structs[step.arguments], expected_step.arguments, place
                )
            else:  # it must outlive this lowering, and so cannot be a callback that has sizes in it
                _require(step.arguments == expected_step.arguments)
        self._arrays = (
            ffi.new("nnc_instruction[]", trace.instructions),
            ffi.new("double[]", trace.registers),
            ffi.from_buffer(result.memory),
        )
        counts = (
            len(trace.instructions),
            len(trace.registers),
            trace.input_count,
            len(result.memory),
        )
        self._trace, self._bytes = ffi.new("nnc_trace *", (*self._arrays, *counts)), counts[-1]

    def replay(self, request: Request, inputs: CData) -> Replayed | None:
        memory = ffi.new("char[]", self._bytes)
        if not lib.nnc_replay(self._trace, inputs, memory):
            return None
        result = ffi.buffer(memory)[: self._end]
        words = tuple(memoryview(result)[: self._operands].cast("q"))
        layouts: list[Layout | None] = []
        for entry in self._dtypes:
            if entry is None:
                layouts.append(None)
                continue
            rank, dtype = entry
            layouts.append(Layout(words[:rank], words[rank : 2 * rank], dtype))
            words = words[2 * rank :]
        code = Code(result[self._steps :], result[self._operands : self._steps])
        return Replayed(request, tuple(layouts), code, self._structure, memory)


class _Result:
    """Lays out the result of a trace, and adds the instructions that store its traced numbers."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self.memory = trace, bytearray()

    def add_words(self, numbers: Sequence[Any], expected: Sequence[int]) -> None:
        _require(list(map(value_of, numbers)) == list(expected))
        for number in numbers:
            if type(number) is Traced:
                self._store(lib.NNC_STORE_INTEGER, number.register, _WORD, len(self.memory))
            self.memory += value_of(number).to_bytes(_WORD, "little", signed=True)

    def add_struct(
        self, struct: CData, fields: Sequence[TracedField], expected: CData, pointer: int
    ) -> None:
        """Also points the word at the offset `pointer` to the struct."""
        _require((content := ffi.buffer(struct)[:]) == ffi.buffer(expected)[:])
        self.memory += bytes(-len(self.memory) % _STRUCT_ALIGNMENT)
        start = len(self.memory)
        self.memory += content
        self._store(lib.NNC_STORE_POINTER, start, 0, pointer)
        for offset, ctype, number in fields:
            if ctype.cname == "double":
                self._store(lib.NNC_STORE_DOUBLE, number.register, 0, start + offset)
                continue
            _require(ctype.cname.startswith("int"))
            if (size := ffi.sizeof(ctype)) < _WORD:  # cffi refuses a number that does not fit
                _require(abs(number) < 1 << 8 * size - 1)
            self._store(lib.NNC_STORE_INTEGER, number.register, size, start + offset)

    def _store(self, opcode: int, a: int, b: int, offset: int) -> None:
        self._trace.instructions.append((opcode, a, b, offset, False))


def _map_numbers(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is tuple:
        return tuple([_map_numbers(function, entry) for entry in value])
    return function(value) if type(value) in (int, float) else value


def _numbers_of(layout: Layout | None) -> Sequence[int]:
    return (*layout.shape, *layout.strides) if layout else ()


def _operand_words(step: Step) -> list[int]:
    """The words of a step's `nnc_operand`s."""
    return [word for x in step.operands for word in ((x.buffer, x.offset) if x else (-1, 0))]


def _require(condition: bool) -> None:
    if not condition:
        raise UntraceableError
