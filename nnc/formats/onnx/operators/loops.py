"""Loop, Scan and SequenceMap.

Each becomes one loop node. Where the rounds cannot share a body, as when a rank changes, they are
added one after the other instead, provided that the import knows how many there are.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import DTypeError, Error, OperandError, ParameterError, ShapeError
from nnc.formats.onnx.converter import Op, operator
from nnc.formats.onnx.diagnostics import DEPENDS_ON_DATA, is_about_shapes
from nnc.formats.onnx.forms import Form, RankError, flatten, form_of, join, unflatten
from nnc.formats.onnx.operators.branches import truth
from nnc.formats.onnx.sequences import (
    Appended,
    Listed,
    Maybe,
    OnnxValue,
    SequenceReadError,
    Sequences,
    as_sequence,
    length_of,
    moved,
)
from nnc.ir.bodies import add_loop
from nnc.ir.symbols import Symbol

# Exporters write a while loop as one whose trip count is the largest int32 or int64.
_ENDLESS = 2**31 - 2
# A loop that may stop early gets room for all its rounds beforehand, up to this many.
_MOST_RESERVED_ROUNDS = 2**14
# A short loop over sequences is unrolled by choice, since its lists then cost no nodes.
_SHORT, _MOST_UNROLLED = 16, 1024


class _Results(NamedTuple):
    goes_on: Symbol | None
    carried: Sequence[OnnxValue]
    rows: Sequence[Symbol] = ()


# Adds one round. It takes the round's number, the carried values, and the scanned values' rows.
_Round: TypeAlias = Callable[[Symbol, list[OnnxValue], list[Symbol]], _Results]


class _TraceAgainError(Exception):
    """Takes back a trace of the body, which has disproved an assumption about it."""


@operator("Loop", takes_sequences=True)
def _loop(
    op: Op, count: Symbol | None = None, condition: Symbol | None = None, *initial: OnnxValue
) -> list[OnnxValue]:
    body = op.body("body")

    def add_round(number: Symbol, carried: list[OnnxValue], _: list[Symbol]) -> _Results:
        # A round runs only while the condition holds.
        results = body([number, op.constant(True), *carried])
        if len(results) <= max(len(initial), len(op.outputs)):
            raise OperandError(f"the body gives too few outputs: {len(results)}")
        end = 1 + len(initial)
        return _Results(truth(op, results[0]), results[1:end], _tensors(results[end:]))

    if count is not None:
        (count,) = _tensors([count])
        if count.dtype is not DType.INT64:
            raise DTypeError(f"the trip count must be int64, found {count.dtype}")
        count = op.builder.fold(count.reshape(()), "") if count.ndim else count
    return _repeat(op, add_round, initial, count, condition and truth(op, condition))


@operator("Scan", since=8)
def _scan(op: Op, *inputs: Symbol) -> list[Symbol]:
    lengths, inputs = (inputs[0], inputs[1:]) if op.version == 8 else (None, inputs)
    body, count = op.body("body"), op.attribute("num_scan_inputs")
    if not 0 < count <= len(inputs):
        raise ParameterError(f"num_scan_inputs must be from 1 to {len(inputs)}, found {count}")
    states = len(inputs) - count

    def per_value(name: str, wanted: int) -> list[int]:
        if len(entries := op.attribute(name, [0] * wanted)) != wanted:
            raise ParameterError(f"{name} must have {wanted} entries, found {len(entries)}")
        return list(entries)

    axes = per_value("scan_input_axes", count)
    backwards = per_value("directions" if op.version == 8 else "scan_input_directions", count)

    def add_round(_: Symbol, carried: list[OnnxValue], rows: list[Symbol]) -> _Results:
        if len(results := _tensors(body([*carried, *rows]))) < max(states, len(op.outputs)):
            raise OperandError(f"the body gives too few outputs: {len(results)}")
        return _Results(None, results[:states], results[states:])

    def scan(values: Sequence[Symbol], length: Symbol | None = None) -> list[Symbol]:
        scanned = []
        for x, axis, is_backwards in zip(values[states:], axes, backwards, strict=True):
            x = moved(x, shapes.axis_of(axis, x.ndim), 0)
            if is_backwards and length:
                order = length - 1 - op.make(cmd.arange(), x.shape[:1], DType.INT64)
                x = op.apply(cmd.index_select(0), x, order)
            scanned.append(x[::-1] if is_backwards and not length else x)
        return _tensors(_Loop(op, add_round, values[:states], length, None, scanned).add())

    if op.version == 8:  # every value has a batch axis in front

        def add_sample(_: Symbol, __: list[OnnxValue], rows: list[Symbol]) -> _Results:
            return _Results(None, [], scan(rows[: len(inputs)], *rows[len(inputs) :]))

        batched = [*inputs, *filter(None, [lengths])]
        return _tensors(_Loop(op, add_sample, [], None, None, batched).add())
    results = scan(inputs)
    stacks = results[states:]
    targets = per_value("scan_output_axes", len(stacks))
    directions = per_value("scan_output_directions", len(stacks))
    return results[:states] + [
        moved(y[::-1] if is_backwards else y, 0, shapes.axis_of(axis, y.ndim))
        for y, axis, is_backwards in zip(stacks, targets, directions, strict=True)
    ]


@operator("SequenceMap", takes_sequences=True)
def _sequence_map(op: Op, first: OnnxValue, *others: OnnxValue) -> list[OnnxValue]:
    body, sequences = op.body("body"), Sequences(op.builder)
    inputs = [as_sequence(first), *(x if isinstance(x, Symbol) else as_sequence(x) for x in others)]
    length, *lengths = (length_of(x) for x in inputs if not isinstance(x, Symbol))
    if any(dims.differ(length, other) for other in lengths):
        raise ShapeError(f"the sequences must be equally long, found {[length, *lengths]}")

    def add_round(number: Symbol, carried: list[OnnxValue], _: list[Symbol]) -> _Results:
        items = [x if isinstance(x, Symbol) else sequences.at(x, number) for x in inputs]
        if len(results := _tensors(body(items))) != len(carried):
            raise OperandError(f"the body must give {len(carried)} outputs, not {len(results)}")
        return _Results(None, [sequences.appended(*p) for p in zip(carried, results, strict=True)])

    empty = [Listed()] * len(op.outputs)
    return _repeat(op, add_round, empty, op.constant(length, DType.INT64), None)


def _repeat(
    op: Op,
    add_round: _Round,
    initial: Sequence[OnnxValue],
    count: Symbol | None,
    condition: Symbol | None,
) -> list[OnnxValue]:
    known = op.fixed(count) if count else None
    if known is not None and known <= _SHORT and not all(isinstance(x, Symbol) for x in initial):
        with contextlib.suppress(Error), op.graph.all_or_nothing():
            return _unrolled(op, add_round, initial, count, condition, op.fixed)
    try:
        return _Loop(op, add_round, initial, count, condition).add()
    except Error as error:
        if is_about_shapes(error):
            with contextlib.suppress(Error), op.graph.all_or_nothing():
                return _unrolled(
                    op, add_round, initial, count, condition, lambda x: op.array(x, "")
                )
        if isinstance(error, RankError):
            raise ShapeError(
                f"a carried value changes ({error}), so the number of rounds {DEPENDS_ON_DATA}"
            ) from None
        raise


def _unrolled(
    op: Op,
    add_round: _Round,
    carried: Sequence[OnnxValue],
    count: Symbol | None,
    condition: Symbol | None,
    value_of: Callable[[Symbol], object],
) -> list[OnnxValue]:
    rounds: list[Sequence[Symbol]] = []
    while True:
        number = op.constant(len(rounds), DType.INT64)
        verdicts = [value_of(x) for x in (count and number < count, condition) if x]
        if any(each is None for each in verdicts) or len(rounds) > _MOST_UNROLLED:
            raise ShapeError("the number of rounds is unknown")
        if not all(verdicts):
            break
        condition, carried, rows = add_round(number, list(carried), [])
        rounds.append(rows)
    if not rounds and len(op.outputs) > len(carried):
        raise ShapeError("only a round can tell the shapes of the scan outputs")
    stacks = (
        Sequences(op.builder).concatenated(Listed(rows), 0, True)
        for rows in zip(*rounds, strict=True)
    )
    return [*carried, *stacks]


class _Loop:
    """Adds a loop node. It starts from the assumptions that give the cheapest loop.

    Those are that the body never stops the loop, keeps the forms of the carried values, and only
    appends to sequences. Each that a trace disproves is dropped, and the body is traced again.
    """

    def __init__(
        self,
        op: Op,
        add_round: _Round,
        initial: Sequence[OnnxValue],
        count: Symbol | None,
        condition: Symbol | None,
        scanned: Sequence[Symbol] = (),
    ) -> None:
        self._op, self._add_round, self._initial = op, add_round, initial
        self._count, self._scanned = count, scanned
        self._condition = None if condition and op.fixed(condition) else condition
        self._known_count = op.known_sizes(count, "the trip count")[0] if count else None
        self._outer = set(op.graph.dimensions)
        self._has_test = count is None and not scanned
        self._has_stacks = False
        self._forms: dict[int, Form] = {
            position: form_of(value, self._outer)
            for position, value in enumerate(initial)
            if isinstance(value, Symbol | Maybe)
        }
        """The forms of the values that the node carries. The others are only appended to."""
        self._appended: dict[int, int] = {}
        """How many items a round appends to each of those others."""

    def add(self) -> list[OnnxValue]:
        """Returns the last carried values, and then the stacks."""
        while True:
            try:
                with self._op.graph.all_or_nothing():
                    return self._attempt()
            except _TraceAgainError:
                continue
            except SequenceReadError as error:
                if error.sequence.loop is not self:
                    raise
                self._carry(error.sequence.position)

    def _carry(self, position: int) -> None:
        self._forms[position] = form_of(self._initial[position], self._outer)
        self._has_stacks = False

    def _attempt(self) -> list[OnnxValue]:
        op, (length, limit) = self._op, self._bounds()
        is_open = self._has_stacks and length is None and not self._scanned
        flags = [self._condition or op.constant(True)] * self._has_test
        carried = self._flatten(self._initial)
        outputs = add_loop(
            op.graph,
            self._body,
            [op.constant(0, DType.INT64), *flags, *carried],
            self._scanned,
            test=(lambda arguments: arguments[1:2]) if self._has_test else None,
            limit=limit,
            length=length,
            varying=True,
            rounds=op.graph.unused_dimension("rounds") if is_open else None,
        )
        done, rest = outputs[0], iter(outputs[1 + self._has_test :])
        values = self._unflatten(rest)
        if self._has_test and self._has_stacks and not is_open:
            rounds = op.size(done)
            rest = iter([stack[:rounds] for stack in rest])
        sequences = Sequences(op.builder)
        for position, count in self._appended.items():
            new = [sequences.interleaved(list(itertools.islice(rest, count)))] if count else []
            values[position] = sequences.extended(self._initial[position], *new)
        return [*values, *rest]

    def _bounds(self) -> tuple[Size | None, Symbol | None]:
        """The most rounds as a size, which stacks and gradients need, or else as a symbol."""
        op, count, size = self._op, self._count, self._known_count
        if count is None or self._scanned:
            return None, count
        # Without a test, the condition decides only whether the loop runs at all.
        gate = None if self._has_test else self._condition
        if gate:
            count = count * op.cast(gate, DType.INT64)
        if self._has_stacks and not self._has_test and (gate or size is None):
            return op.size(count.clip(0)), None
        most = _MOST_RESERVED_ROUNDS if self._has_stacks and self._has_test else _ENDLESS
        if size is None or (isinstance(size, int) and size > most):
            return None, count
        return dims.larger(size, 0), count if gate else None

    def _body(self, arguments: list[Symbol]) -> list[Symbol]:
        op = self._op
        op.graph.arguments.update(arguments)
        number, rest = arguments[0], iter(arguments[1 + self._has_test :])
        if self._known_count is not None:
            op.builder.computed.note_rounds(number, self._known_count)
        carried = self._unflatten(rest)
        goes_on, results, rows = self._add_round(number, carried, list(rest))
        before = dict(self._forms), self._has_test, self._has_stacks
        self._has_test |= goes_on is not None and not op.fixed(goes_on)
        self._appended, items = {}, list[Symbol]()
        for position, result in enumerate(results):
            if position in self._forms:
                self._forms[position] = join(self._forms[position], form_of(result, self._outer))
            elif self._only_appends(position, result):
                assert isinstance(result, Appended)
                self._appended[position] = len(result.items)
                items += result.items
            else:
                self._carry(position)
        if self._forms.keys() == before[0].keys():
            self._has_stacks = bool(items or rows)
        # Stacks change nothing about a loop whose length was settled without them.
        is_counted = self._known_count is not None and not (self._has_test or self._condition)
        is_settled = self._scanned or is_counted
        after = self._forms, self._has_test, before[2] if is_settled else self._has_stacks
        if after != before:
            raise _TraceAgainError
        flags = [goes_on or op.constant(True)] * self._has_test
        return [number + 1, *flags, *self._flatten(results), *items, *rows]

    def _only_appends(self, position: int, result: OnnxValue) -> bool:
        if not isinstance(result, Appended) or (result.loop, result.position) != (self, position):
            return False
        specs = {item.spec for item in result.items}
        return len(specs) <= 1 and all(dims.names(spec.shape) <= self._outer for spec in specs)

    def _flatten(self, values: Sequence[OnnxValue]) -> list[Symbol]:
        carried = [values[position] for position in self._forms]
        return flatten(self._op.builder, carried, list(self._forms.values()))

    def _unflatten(self, symbols: Iterator[Symbol]) -> list[OnnxValue]:
        found = dict(zip(self._forms, unflatten(symbols, list(self._forms.values())), strict=True))
        return [found.get(i) or Appended(i, self) for i in range(len(self._initial))]


def _tensors(values: Sequence[OnnxValue]) -> list[Symbol]:
    tensors = [value for value in values if isinstance(value, Symbol)]
    if len(tensors) < len(values):
        raise DTypeError("expected a tensor, found a sequence or an optional")
    return tensors
