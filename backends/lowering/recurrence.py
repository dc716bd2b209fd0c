"""The LSTM. The input's projection is one GEMM over all steps, and only the recurrence loops."""

from __future__ import annotations

from nnc import cmd
from nnc.backends.lowering.primitives import Epilogue, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.recurrence import CellWeights


def _multiply(builder: Primitives, c: Region, a: Region, b: Region, *addends: Region) -> None:
    """`c = a @ b + addends`, for a matrix `b`."""
    epilogue = Epilogue(addends).viewed(c.shape, lambda addend: addend[..., None])
    columns = b.permute((1, 0))[(None,) * (a.rank - 1)]
    builder.contract(c[..., None], a[..., None, :], columns, epilogue)


def _split(x: Region, count: int) -> list[Region]:
    """Equal parts of the last axis."""
    size = x.shape[-1] // count
    return [x[..., part * size : (part + 1) * size] for part in range(count)]


class _Sequences:
    """The time axis of a batch of sequences, which may have different lengths.

    The constructor emits the check for bad lengths.
    """

    def __init__(
        self, builder: Primitives, command: cmd.lstm, x: Region, lengths: Region | None
    ) -> None:
        self.builder, self._batch_first = builder, command.batch_first
        self.real = compute_dtype(x.dtype)
        self.steps, self.batch, _ = self.time_first(x).shape
        self._steps_left: Region | None = None
        if lengths and lengths.size:
            builder.require_range("lengths", lengths, 1, self.steps + 1)
            times = builder.arange(self.steps, self.real)[:, None, None]
            self._steps_left = self.scratch(1)
            builder.map("add", self._steps_left, [lengths[:, None], times], 1, -1)
            self._zero = builder.filled((), self.real, 0)

    @property
    def has_lengths(self) -> bool:
        return self._steps_left is not None

    def time_first(self, x: Region) -> Region:
        return x.permute((1, 0, 2)) if self._batch_first else x

    def scratch(self, features: int, extra_steps: int = 0) -> Region:
        return self.builder.scratch((self.steps + extra_steps, self.batch, features), self.real)

    def start(self, state: Region, given: Region | None) -> None:
        if given:
            self.builder.copy(state, given)
        else:
            self.builder.fill(state, 0)

    def keep_if_ended(self, time: int, new: Region, old: Region | None = None) -> None:
        """Sets `new` back to `old`, or to zero, in the sequences that have ended by `time`."""
        if self._steps_left:
            self.builder.map("unless_ended", new, [self._steps_left[time], new, old or self._zero])

    def trim(self, y: Region, x: Region) -> None:
        """Copies whole sequences, with zeros past their ends."""
        if self._steps_left:
            self.builder.map("unless_ended", y, [self._steps_left, x, self._zero])
        else:
            self.builder.copy(y, x)

    def trimmed(self, x: Region) -> Region:
        y = self.scratch(x.shape[-1])
        self.trim(y, x)
        return y


class _LayerPass:
    """One layer in one direction, with the gates and states of all its steps."""

    def __init__(
        self, sequences: _Sequences, cell: CellWeights[Region], x: Region, reverse: bool
    ) -> None:
        self._timeline, self._builder, self._cell, self._x = sequences, sequences.builder, cell, x
        self._times = range(sequences.steps)[:: -1 if reverse else 1]
        gates, width = cell.w_hh.shape
        self._gates = sequences.scratch(gates)
        # The state buffers have one extra step. Step `t` reads the state on one side of it, and
        # writes the one on the other.
        h, c = sequences.scratch(width, 1), sequences.scratch(gates // 4, 1)
        before, after = (slice(None, -1), slice(1, None))[:: -1 if reverse else 1]
        self._old_h, self._old_c, self.h, self._c = h[before], c[before], h[after], c[after]
        first, last = (-1, 0) if reverse else (0, -1)
        self.first_states, self.last_states = (h[first], c[first]), (h[last], c[last])
        self._unprojected = sequences.scratch(gates // 4) if cell.w_hr else self.h

    def run(self) -> None:
        builder, cell, gates = self._builder, self._cell, self._gates
        biases = [builder.converted(b, gates.dtype) for b in (cell.b_ih, cell.b_hh) if b]
        _multiply(builder, gates, self._x, cell.w_ih.permute((1, 0)), *biases)
        w_hh, w_hr = self._cell.w_hh, self._cell.w_hr

        def step(t: int) -> None:
            _multiply(builder, gates[t], self._old_h[t], w_hh.permute((1, 0)), gates[t])
            inputs = [*_split(gates[t], 4), self._old_c[t]]
            builder.map("lstm_cell", [self._unprojected[t], self._c[t]], inputs)
            if w_hr:
                _multiply(builder, self.h[t], self._unprojected[t], w_hr.permute((1, 0)))
            self._timeline.keep_if_ended(t, self.h[t], self._old_h[t])
            self._timeline.keep_if_ended(t, self._c[t], self._old_c[t])

        builder.repeat(self._times, step, invariant=[w_hh, w_hr or w_hh])

    def backward(self, dy: Region, dh: Region, dc: Region) -> None:
        """Backpropagates through time, taking `dh` and `dc` from the last states to the first.

        The gates are overwritten by their gradients, and `dy` by the total gradient of `h`.
        """
        builder, sequences = self._builder, self._timeline
        w_hh, w_hr = self._cell.w_hh, self._cell.w_hr
        dunprojected = builder.like(dc)
        dc_before = builder.like(dc) if sequences.has_lengths else dc

        def step(t: int) -> None:
            builder.map("add", dy[t], [dy[t], dh], 1, 1)
            if w_hr:
                _multiply(builder, dunprojected, dy[t], w_hr)
            gates = _split(self._gates[t], 4)
            inputs = [*gates, self._old_c[t], dunprojected if w_hr else dy[t], dc]
            builder.map("lstm_cell_gradient", [*gates, dc_before], inputs)
            _multiply(builder, dh, self._gates[t], w_hh)
            sequences.keep_if_ended(t, dh, dy[t])
            sequences.keep_if_ended(t, dc_before, dc)
            builder.copy(dc, dc_before)

        builder.repeat(self._times[::-1], step, invariant=[w_hh, w_hr or w_hh])
        sequences.trim(self._gates, self._gates)
        sequences.trim(dy, dy)

    def write_gradients(self, wanted: CellWeights[Region | None], dh: Region) -> None:
        """Emits the gradients of the weights. Call `backward` first."""
        products = (
            (wanted.w_ih, self._gates, self._x),
            (wanted.w_hh, self._gates, self._old_h),
            (wanted.w_hr, dh, self._unprojected),
        )
        for dw, dresult, source in products:
            if dw:
                self._builder.contract(dw[None, None], dresult[..., None], source[..., None, :])
        for dbias in filter(None, (wanted.b_ih, wanted.b_hh)):
            self._builder.reduce("sum", dbias[None, None], self._gates)

    def add_input_gradient(self, dx: Region) -> None:
        _multiply(self._builder, dx, self._gates, self._cell.w_ih, dx)


def _layer(
    sequences: _Sequences,
    cells: list[CellWeights[Region]],
    indices: range,
    x: Region,
    first_states: tuple[Region | None, Region | None],
    y: Region | None,
) -> list[_LayerPass]:
    """Runs the cells at `indices`, one for each direction."""
    passes = [_LayerPass(sequences, cells[i], x, reverse=i > indices[0]) for i in indices]
    for direction, (index, one) in enumerate(zip(indices, passes, strict=True)):
        for state, given in zip(one.first_states, first_states, strict=True):
            sequences.start(state, given and given[index])
        with sequences.builder.scope():
            one.run()
        if y:
            sequences.trim(_split(y, len(passes))[direction], one.h)
    return passes


def _layers(command: cmd.lstm) -> list[range]:
    count = command.directions
    return [range(layer * count, (layer + 1) * count) for layer in range(command.num_layers)]


@lowerings.forward(cmd.lstm)
def _lstm(
    builder: Primitives,
    command: cmd.lstm,
    x: Region,
    h0: Region | None,
    c0: Region | None,
    lengths: Region | None,
    weights: list[Region],
    y: Region,
    hn: Region | None,
    cn: Region | None,
) -> None:
    sequences, cells = _Sequences(builder, command, x, lengths), command.cells(weights)
    signal = sequences.trimmed(sequences.time_first(x))
    between = [sequences.scratch(y.shape[-1]) for _ in range(min(command.num_layers - 1, 2))]
    for layer, indices in enumerate(_layers(command), 1):
        is_last = layer == command.num_layers
        output = sequences.time_first(y) if is_last else between[(layer - 1) % 2]
        with builder.scope():
            passes = _layer(sequences, cells, indices, signal, (h0, c0), output)
            for index, one in zip(indices, passes, strict=True):
                for wanted, state in zip((hn, cn), one.last_states, strict=True):
                    if wanted:
                        builder.copy(wanted[index], state)
        signal = output


@lowerings.backward(cmd.lstm)
def _lstm_backward(
    builder: Primitives,
    command: cmd.lstm,
    dy: Region,
    dhn: Region | None,
    dcn: Region | None,
    x: Region,
    h0: Region | None,
    c0: Region | None,
    lengths: Region | None,
    weights: list[Region],
    dx: Region | None,
    dh0: Region | None,
    dc0: Region | None,
    dlengths: None,
    dweights: list[Region | None],
) -> None:
    sequences, cells = _Sequences(builder, command, x, lengths), command.cells(weights)
    signals, passes = [sequences.trimmed(sequences.time_first(x))], []
    for layer, indices in enumerate(_layers(command), 1):
        output = sequences.scratch(dy.shape[-1]) if layer < command.num_layers else None
        passes += _layer(sequences, cells, indices, signals[-1], (h0, c0), output)
        signals += filter(None, [output])

    doutput, dcells = sequences.trimmed(sequences.time_first(dy)), command.cells(dweights)
    for signal, indices in zip(signals[::-1], _layers(command)[::-1], strict=True):
        # A layer's input is overwritten by its gradient, after the weights' gradients have read it.
        for index, dpart in zip(indices, _split(doutput, len(indices)), strict=True):
            with builder.scope():
                dstates = [builder.like(state) for state in passes[index].last_states]
                for dstate, given in zip(dstates, (dhn, dcn), strict=True):
                    sequences.start(dstate, given and given[index])
                passes[index].backward(dpart, *dstates)
                passes[index].write_gradients(dcells[index], dpart)
                for dstate, wanted in zip(dstates, (dh0, dc0), strict=True):
                    if wanted:
                        builder.copy(wanted[index], dstate)
        if dx or signal is not signals[0]:
            builder.fill(doutput := signal, 0)
            for index in indices:
                passes[index].add_input_gradient(doutput)
    if dx:
        builder.copy(sequences.time_first(dx), doutput)
