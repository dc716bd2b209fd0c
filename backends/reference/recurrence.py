"""The LSTM, one sequence and one step at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnc import cmd
from nnc.backends.reference.activations import sigmoid
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.ranges import within
from nnc.commands.recurrence import CellWeights
from nnc.core.dtypes import Array


class _Step(NamedTuple):
    """The values that the backward needs of one step. `h` and `c` are the states before it."""

    time: int
    x: Array
    h: Array
    c: Array
    gates: tuple[Array, Array, Array, Array]
    tanh_c: Array


class _LayerPass:
    """One layer in one direction, run over one sequence."""

    def __init__(
        self, cell: CellWeights[Array], x: Array, h: Array, c: Array, reverse: bool
    ) -> None:
        self._cell, self._x = cell, x
        self._steps: list[_Step] = []
        self.y = np.empty((len(x), len(h)))
        biases = sum(bias for bias in (cell.b_ih, cell.b_hh) if bias is not None)
        for time in range(len(x))[:: -1 if reverse else 1]:
            i, f, g, o = np.split(cell.w_ih @ x[time] + cell.w_hh @ h + biases, 4)
            i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
            new_c = f * c + i * g
            self._steps.append(_Step(time, x[time], h, c, (i, f, g, o), np.tanh(new_c)))
            h, c = o * np.tanh(new_c), new_c
            self.y[time] = h = h if cell.w_hr is None else cell.w_hr @ h
        self.h, self.c = h, c

    def reverse(
        self, dy: Array, dh: Array, dc: Array, sums: CellWeights[Array]
    ) -> tuple[Array, Array, Array]:
        """Adds the weights' gradients to `sums`, and returns those of x and the first states."""
        cell, dx = self._cell, np.empty_like(self._x)
        for time, x, h, c, (i, f, g, o), tanh_c in reversed(self._steps):
            dh = dh + dy[time]
            if cell.w_hr is not None and sums.w_hr is not None:
                sums.w_hr[...] += np.outer(dh, o * tanh_c)
                dh = dh @ cell.w_hr
            dc = dc + dh * o * (1 - tanh_c**2)
            di, df, dg, do = dc * g, dc * c, dc * i, dh * tanh_c
            dgates = np.concatenate(
                [di * i * (1 - i), df * f * (1 - f), dg * (1 - g**2), do * o * (1 - o)]
            )
            sums.w_ih[...] += np.outer(dgates, x)
            sums.w_hh[...] += np.outer(dgates, h)
            for dbias in (sums.b_ih, sums.b_hh):
                if dbias is not None:
                    dbias += dgates
            dx[time], dh, dc = dgates @ cell.w_ih, dgates @ cell.w_hh, dc * f
        return dx, dh, dc


def _batch_first(command: cmd.lstm, x: Array) -> Array:
    return x if command.batch_first else x.swapaxes(0, 1)


def _states(
    cells: Sequence[CellWeights[Array]], batch: int, h: Array | None, c: Array | None
) -> tuple[Array, Array]:
    """Returns `h` and `c`, with zeros for one that is absent."""
    gates, width = cells[0].w_hh.shape
    return (
        np.zeros((len(cells), batch, width)) if h is None else h,
        np.zeros((len(cells), batch, gates // 4)) if c is None else c,
    )


def _sequences(
    command: cmd.lstm,
    x: Array,
    h0: Array | None,
    c0: Array | None,
    lengths: Array | None,
    weights: list[Array],
) -> Iterator[tuple[Array, list[_LayerPass]]]:
    """Yields each sequence's output up to its length, and its passes in the order of the states."""
    x, cells = _batch_first(command, x), command.cells(weights)
    batch, steps, _ = x.shape
    if lengths is not None:
        within("lengths", lengths, 1, steps + 1)
    h0, c0 = _states(cells, batch, h0, c0)
    for row in range(batch):
        signal = x[row, : steps if lengths is None else lengths[row]]
        passes: list[_LayerPass] = []
        for first in range(0, len(cells), command.directions):
            for index in range(first, first + command.directions):
                states = h0[index, row], c0[index, row]
                passes.append(_LayerPass(cells[index], signal, *states, reverse=index > first))
            signal = np.hstack([one.y for one in passes[first:]])
        yield signal, passes


@forward(cmd.lstm)
def _lstm(command: cmd.lstm, y: Array, hn: Array | None, cn: Array | None, **inputs: Any) -> None:
    y = _batch_first(command, y)
    y[...] = 0
    hn, cn = _states(command.cells(inputs["weights"]), len(y), hn, cn)
    for row, (signal, passes) in enumerate(_sequences(command, **inputs)):
        y[row, : len(signal)] = signal
        hn[:, row], cn[:, row] = [one.h for one in passes], [one.c for one in passes]


@backward(cmd.lstm)
def _lstm_backward(
    command: cmd.lstm,
    dy: Array,
    dhn: Array | None,
    dcn: Array | None,
    x: Array,
    h0: Array | None,
    c0: Array | None,
    lengths: Array | None,
    weights: list[Array],
    dx: Array | None,
    dh0: Array | None,
    dc0: Array | None,
    dlengths: None,
    dweights: list[Array | None],
) -> None:
    dy, dsignals = _batch_first(command, dy), np.zeros_like(x)
    sums = [np.zeros_like(weight) for weight in weights]
    cells = command.cells(sums)
    (dhn, dcn), (dh0, dc0) = _states(cells, len(dy), dhn, dcn), _states(cells, len(dy), dh0, dc0)
    for row, (signal, passes) in enumerate(_sequences(command, x, h0, c0, lengths, weights)):
        dsignal = dy[row, : len(signal)]
        for first in reversed(range(0, len(cells), command.directions)):
            terms = []
            for index, part in enumerate(np.hsplit(dsignal, command.directions), first):
                term, dh0[index, row], dc0[index, row] = passes[index].reverse(
                    part, dhn[index, row], dcn[index, row], cells[index]
                )
                terms.append(term)
            dsignal = np.sum(terms, axis=0)
        _batch_first(command, dsignals)[row, : len(signal)] = dsignal
    for gradient, values in zip((dx, *dweights), (dsignals, *sums), strict=True):
        if gradient is not None:
            gradient[...] = values
