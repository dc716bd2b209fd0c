"""Recurrent layers, one sequence and one step at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from nnc import cmd
from nnc.backends.reference.activations import sigmoid
from nnc.backends.reference.adapter import backward, forward
from nnc.backends.reference.common.ranges import within
from nnc.commands.recurrence import Activation, CellWeights
from nnc.core.dtypes import Array


def _value_and_slope(function: Activation, x: Array) -> tuple[Array, Any]:
    name, alpha, beta = function
    match name:
        case "sigmoid":
            return sigmoid(x), sigmoid(x) * sigmoid(-x)
        case "tanh":
            return np.tanh(x), 1 - np.tanh(x) ** 2
        case "relu":
            return np.maximum(x, 0), x > 0
        case "softsign":
            return x / (1 + abs(x)), (1 + abs(x)) ** -2
        case "softplus":
            return np.logaddexp(x, 0), sigmoid(x)
        case "leaky_relu":
            return np.where(x > 0, x, alpha * x), np.where(x > 0, 1, alpha)
        case "thresholded_relu":
            return np.where(x >= alpha, x, 0), x >= alpha
        case "elu":
            return np.where(x > 0, x, alpha * np.expm1(x)), np.where(x > 0, 1, alpha * np.exp(x))
        case "hard_sigmoid":
            line = alpha * x + beta
            return np.clip(line, 0, 1), alpha * ((line > 0) & (line < 1))
        case "affine":
            return alpha * x + beta, alpha
    return alpha * np.tanh(beta * x), alpha * beta * (1 - np.tanh(beta * x) ** 2)


def _through(slope: Any, dy: Array) -> Array:
    """Where an activation is flat, no gradient passes, not even a NaN."""
    return np.where(slope == 0, 0, slope * dy)


class _Cell:
    """One direction's cell. An absent bias or peephole is zeros."""

    def __init__(self, command: cmd.recurrent, weights: CellWeights[Array]) -> None:
        self._command, self._weights = command, weights
        rows = len(weights.w_hh)
        self.hidden = rows // len(command.gates)
        self._b_ih, self._b_hh = (np.zeros(rows) if b is None else b for b in weights[2:4])
        peepholes = np.zeros(3 * self.hidden) if weights.w_ch is None else weights.w_ch
        self._peepholes = dict(
            zip(command.gates.replace("g", ""), np.split(peepholes, 3), strict=False)
        )

    def _by_gate(self, stacked: Array) -> dict[str, Array]:
        names = self._command.gates
        return dict(zip(names, np.split(stacked, len(names)), strict=True))

    def _stacked(self, gates: dict[str, Array]) -> Array:
        return np.concatenate([gates[name] for name in self._command.gates if name in gates])

    def _gate(self, function: int, x: Array) -> tuple[Array, Array]:
        bound = self._command.clip or np.inf
        y, slope = _value_and_slope(self._command.functions[function], np.clip(x, -bound, bound))
        return y, slope * (abs(x) <= bound)

    def _peep(self, gate: str, x: Array) -> Array | int:
        return self._peepholes[gate] * x if self._command.peepholes else 0

    def step(self, x: Array, h: Array, c: Array) -> tuple[Array, Array, Array]:
        """Returns the new h and c, and the row to save."""
        command, weights = self._command, self._weights
        projected, recurrent = weights.w_ih @ x + self._b_ih, weights.w_hh @ h + self._b_hh
        z = self._by_gate(projected + recurrent)
        if command.cell == "rnn":
            return self._gate(0, z["h"])[0], c, np.concatenate([z["h"], h])
        if command.cell == "gru":
            r, update = self._gate(0, z["r"])[0], self._gate(0, z["z"])[0]
            if command.linear_before_reset:
                term = self._by_gate(recurrent)["n"]
                z["n"] = self._by_gate(projected)["n"] + r * term
            else:
                term = r * h
                z["n"] = self._by_gate(projected + weights.w_hh @ term + self._b_hh)["n"]
            new_h = (1 - update) * self._gate(1, z["n"])[0] + update * h
            return new_h, c, np.concatenate([self._stacked(z), term, h])
        for name in "if":
            z[name] = z[name] + self._peep(name, c)
        i = self._gate(0, z["i"])[0]
        f = 1 - i if command.input_forget else self._gate(0, z["f"])[0]
        new_c = f * c + i * self._gate(1, z["g"])[0]
        z["o"] = z["o"] + self._peep("o", new_c)
        new_h = self._gate(0, z["o"])[0] * _value_and_slope(command.functions[2], new_c)[0]
        new_h = new_h if weights.w_hr is None else weights.w_hr @ new_h
        return new_h, new_c, np.concatenate([self._stacked(z), c, h])

    def reverse(
        self, x: Array, saved: Array, dh: Array, dc: Array, sums: CellWeights[Array]
    ) -> tuple[Array, Array, Array]:
        """Adds a step's part to the weights' gradients. Returns those of x and the old states."""
        command, weights = self._command, self._weights
        rows, width = weights.w_hh.shape
        gates, extra, h = np.split(saved, [rows, len(saved) - width])
        z, factors = self._by_gate(gates), np.tile(h, (rows, 1))
        if command.cell == "rnn":
            dz = dinner = _through(self._gate(0, gates)[1], dh)
            dh = dz @ weights.w_hh
        elif command.cell == "lstm":
            dz, dc = self._lstm_gradients(z, extra, dh, dc, sums)
            dinner, dh = dz, dz @ weights.w_hh
        else:
            dz, dinner, dh = self._gru_gradients(z, extra, h, dh)
            if not command.linear_before_reset:
                self._by_gate(factors)["n"][...] = extra
        terms = np.outer(dz, x), dinner[:, None] * factors, dz, dinner
        for total, term in zip(sums, terms, strict=False):
            if total is not None:
                total += term
        return dz @ weights.w_ih, dh, dc

    def _lstm_gradients(
        self, z: dict[str, Array], c: Array, dh: Array, dc: Array, sums: CellWeights[Array]
    ) -> tuple[Array, Array]:
        command, w_hr = self._command, self._weights.w_hr
        (i, di), (f, df), (o, do) = (self._gate(0, z[name]) for name in "ifo")
        g, dg = self._gate(1, z["g"])
        if command.input_forget:
            f, df = 1 - i, 0 * df
        new_c = f * c + i * g
        squashed, slope = _value_and_slope(command.functions[2], new_c)
        if w_hr is not None and sums.w_hr is not None:
            sums.w_hr[...] += np.outer(dh, o * squashed)
            dh = dh @ w_hr
        do = _through(do, dh * squashed)
        dc = dc + _through(slope, dh * o) + self._peep("o", do)
        di, df = _through(di, dc * (g - c if command.input_forget else g)), _through(df, dc * c)
        if sums.w_ch is not None:
            sums.w_ch[...] += self._stacked({"i": di * c, "f": df * c, "o": do * new_c})
        dz = self._stacked({"i": di, "f": df, "g": _through(dg, dc * i), "o": do})
        return dz, dc * f + self._peep("i", di) + self._peep("f", df)

    def _gru_gradients(
        self, z: dict[str, Array], term: Array, h: Array, dh: Array
    ) -> tuple[Array, Array, Array]:
        """Returns the gradients of the products with w_ih and with w_hh, and of the old h."""
        w_hh = self._by_gate(self._weights.w_hh)
        (r, dr), (update, dupdate) = self._gate(0, z["r"]), self._gate(0, z["z"])
        n, dn = self._gate(1, z["n"])
        dn, dupdate = _through(dn, dh * (1 - update)), _through(dupdate, dh * (h - n))
        if self._command.linear_before_reset:
            dr, dinner, through_n = _through(dr, dn * term), dn * r, (dn * r) @ w_hh["n"]
        else:
            dterm = dn @ w_hh["n"]
            dr, dinner, through_n = _through(dr, dterm * h), dn, dterm * r
        dz, dproduct = (self._stacked({"r": dr, "z": dupdate, "n": d}) for d in (dn, dinner))
        return dz, dproduct, dh * update + through_n + dr @ w_hh["r"] + dupdate @ w_hh["z"]


def _time_first(command: cmd.recurrent, x: Array) -> Array:
    return x.swapaxes(0, 1) if command.batch_first else x


def _walks(
    command: cmd.recurrent, x: Array, lengths: Array | None
) -> Iterator[tuple[int, int, range]]:
    """Yields each direction and sequence, with its times in the order in which they are taken."""
    steps, batch, _ = x.shape
    if lengths is not None:
        within("lengths", lengths, 0, steps + 1)
    for direction, reverse in enumerate(command.reverses):
        for row in range(batch):
            times = range(steps if lengths is None else lengths[row])
            yield direction, row, times[::-1] if reverse else times


def _states(
    command: cmd.recurrent, x: Array, weights: list[Array], h: Array | None, c: Array | None
) -> tuple[Array, Array]:
    """Returns copies of `h` and `c`, with zeros for one that is absent."""
    (rows, width), leading = weights[1].shape, (len(command.reverses), x.shape[1])
    return (
        np.zeros((*leading, width)) if h is None else h.copy(),
        np.zeros((*leading, rows // len(command.gates))) if c is None else c.copy(),
    )


def _layer(
    command: cmd.recurrent,
    x: Array,
    h0: Array | None,
    c0: Array | None,
    lengths: Array | None,
    weights: list[Array],
) -> tuple[Array, Array, Array, Array]:
    x, cells = _time_first(command, x), [_Cell(command, w) for w in command.cells(weights)]
    h, c = _states(command, x, weights, h0, c0)
    y = np.zeros((len(cells), *x.shape[:2], h.shape[-1]))
    saved = np.zeros((*y.shape[:3], command.saved_width(cells[0].hidden)))
    for direction, row, times in _walks(command, x, lengths):
        own = direction, row
        for time in times:
            h[own], c[own], saved[direction, time, row] = cells[direction].step(
                x[time, row], h[own], c[own]
            )
            y[direction, time, row] = h[own]
    return _time_first(command, np.concatenate(list(y), -1)), h, c, saved


def _layer_gradients(
    command: cmd.recurrent,
    incoming: tuple[Array, Array | None, Array | None],
    x: Array,
    lengths: Array | None,
    weights: list[Array],
    saved: Array,
) -> list[Array]:
    """Takes the gradients of y, hn and cn, and returns those of x, h0, c0 and the weights."""
    x, cells = _time_first(command, x), [_Cell(command, w) for w in command.cells(weights)]
    dy = np.split(_time_first(command, incoming[0]), len(cells), -1)
    dx, (dh, dc) = np.zeros_like(x), _states(command, x, weights, *incoming[1:])
    sums = [np.zeros_like(weight) for weight in weights]
    for direction, row, times in _walks(command, x, lengths):
        own, totals = (direction, row), command.cells(sums)[direction]
        for time in reversed(times):
            dh[own] += dy[direction][time, row]
            term, dh[own], dc[own] = cells[direction].reverse(
                x[time, row], saved[direction, time, row], dh[own], dc[own], totals
            )
            dx[time, row] += term
    return [_time_first(command, dx), dh, dc, *sums]


def _assign(outputs: list[Array | None], values: Any) -> None:
    for output, value in zip(outputs, values, strict=True):
        if output is not None:
            output[...] = value


@forward(cmd.recurrent)
def _recurrent(
    command: cmd.recurrent,
    y: Array,
    hn: Array | None,
    cn: Array | None,
    saved: Array | None,
    **inputs: Any,
) -> None:
    _assign([y, hn, cn, saved], _layer(command, **inputs))


@backward(cmd.recurrent)
def _recurrent_backward(
    command: cmd.recurrent,
    dy: Array,
    dhn: Array | None,
    dcn: Array | None,
    x: Array,
    lengths: Array | None,
    weights: list[Array],
    saved: Array,
    dx: Array | None,
    dh0: Array | None,
    dc0: Array | None,
    dlengths: None,
    dweights: list[Array | None],
) -> None:
    gradients = _layer_gradients(command, (dy, dhn, dcn), x, lengths, weights, saved)
    _assign([dx, dh0, dc0, *dweights], gradients)


def _stack(
    command: cmd.lstm,
    x: Array,
    h0: Array | None,
    c0: Array | None,
    lengths: Array | None,
    weights: list[Array],
) -> Iterator[tuple[Array, Array, Array, Array]]:
    if lengths is not None:
        within("lengths", lengths, 1, len(_time_first(command.layer, x)) + 1)
    for layer in range(command.num_layers):
        h, c, own = (command.of_layer(layer, each) for each in (h0, c0, weights))
        yield (results := _layer(command.layer, x, h, c, lengths, own))
        x = results[0]


@forward(cmd.lstm)
def _lstm(command: cmd.lstm, y: Array, hn: Array | None, cn: Array | None, **inputs: Any) -> None:
    outputs, hs, cs, _ = zip(*_stack(command, **inputs), strict=True)
    _assign([y, hn, cn], [outputs[-1], np.concatenate(hs), np.concatenate(cs)])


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
    layers = list(_stack(command, x, h0, c0, lengths, weights))
    for layer in reversed(range(command.num_layers)):
        dh, dc, own, *wanted, down = (
            command.of_layer(layer, each) for each in (dhn, dcn, weights, dh0, dc0, dweights)
        )
        source, saved = layers[layer - 1][0] if layer else x, layers[layer][3]
        dy, *gradients = _layer_gradients(command.layer, (dy, dh, dc), source, lengths, own, saved)
        _assign([*wanted, *down], gradients)
    _assign([dx], [dy])
