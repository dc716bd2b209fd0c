"""Recurrent layers. Their weights keep their names, and operators put the gates in ONNX's order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnc import cmd
from nnc.commands.recurrence import Activation, CellWeights
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError
from nnc.formats.onnx.export.commands.activations import softplus
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue

_States = list[OnnxValue]


@converts(cmd.lstm)
def _lstm(
    op: Op,
    command: cmd.lstm,
    x: OnnxValue,
    h0: OnnxValue | None,
    c0: OnnxValue | None,
    lengths: OnnxValue | None,
    weights: list[OnnxValue],
) -> list[OnnxValue]:
    finals, count = [], command.directions
    for layer in range(command.num_layers):
        h, c = (
            s and op.slice(s, 0, layer * count, (layer + 1) * count).shaped((count, *s.shape[1:]))
            for s in (h0, c0)
        )
        x, *states = _layer(op, command.layer, x, h, c, lengths, command.of_layer(layer, weights))
        finals.append(states)
    return [x, *(op("Concat", *each, axis=0) for each in zip(*finals, strict=True))]


@converts(cmd.recurrent)
def _recurrent(op: Op, command: cmd.recurrent, *inputs: Any) -> list[OnnxValue]:
    if any(op.current.outputs[3:]):
        raise ParameterError("the output that is saved for the backward")
    return _layer(op, command, *inputs)


def _layer(
    op: Op,
    command: cmd.recurrent,
    x: OnnxValue,
    h0: OnnxValue | None,
    c0: OnnxValue | None,
    lengths: OnnxValue | None,
    weights: list[OnnxValue],
) -> list[OnnxValue]:
    """Returns y and the final states."""
    x = op.permute(x, [1, 0, 2]) if command.batch_first else x
    cells, (steps, batch, _) = command.cells(weights), x.shape
    rows, width = cells[0].w_hh.shape
    sizes = [width, rows // len(command.gates)][: 1 + (command.cell == "lstm")]
    given = [h0, c0][: len(sizes)]
    starts = [
        s or op.full((len(cells), batch, n), 0, x.dtype) for s, n in zip(given, sizes, strict=True)
    ]
    # ONNX has no projection, and ONNX Runtime has no float64 and reads some options differently.
    is_usual = command.replace(linear_before_reset=True).is_standard and not command.proj_size
    if (
        is_usual
        and x.dtype is DType.FLOAT32
        and isinstance(rows, int)
        and 0 not in (*x.shape, rows)
    ):
        y, *finals = _by_operator(op, command, x, given, lengths, cells)
        if lengths:  # ONNX Runtime gives zeros for a sequence of no steps
            is_empty = op("Unsqueeze", lengths.equals(0), [1])
            finals = [op("Where", is_empty, *pair) for pair in zip(starts, finals, strict=True)]
    else:
        passes = [
            _by_loop(
                op,
                command,
                x,
                [op("Gather", s, d).shaped(s.shape[1:]) for s in starts],
                lengths,
                cell,
                reverses,
            )
            for d, (cell, reverses) in enumerate(zip(cells, command.reverses, strict=True))
        ]
        outputs, *states = zip(*passes, strict=True)
        y, finals = _stacked(op, outputs, 1), [_stacked(op, each, 0) for each in states]
    order = [2, 0, 1, 3] if command.batch_first else [0, 2, 1, 3]
    leading = (batch, steps) if command.batch_first else (steps, batch)
    return [op.reshape(op.permute(y, order), (*leading, len(cells) * width)), *finals]


def _stacked(op: Op, parts: Sequence[OnnxValue], axis: int) -> OnnxValue:
    rows = [op("Unsqueeze", each, [axis]) for each in parts]
    return op("Concat", *rows, axis=axis) if rows[1:] else rows[0]


def _by_gate(op: Op, x: OnnxValue, gates: str, hidden: Size, axis: int) -> dict[str, OnnxValue]:
    return {g: op.slice(x, axis, i * hidden, (i + 1) * hidden) for i, g in enumerate(gates)}


def _by_operator(
    op: Op,
    command: cmd.recurrent,
    x: OnnxValue,
    starts: Sequence[OnnxValue | None],
    lengths: OnnxValue | None,
    cells: Sequence[CellWeights[OnnxValue]],
) -> list[OnnxValue]:
    wanted = command.replace(gate_order="onnx").gates
    hidden = cells[0].w_hh.shape[1]

    def ordered(w: OnnxValue | None) -> OnnxValue:
        assert w
        if wanted == command.gates:
            return w
        parts = _by_gate(op, w, command.gates, hidden, 0)
        return op("Concat", *(parts[gate] for gate in wanted), axis=0)

    w, r = (_stacked(op, [ordered(cell[i]) for cell in cells], 0) for i in (0, 1))
    biases = [op("Concat", ordered(c.b_ih), ordered(c.b_hh), axis=0) for c in cells if command.bias]
    inputs = [
        x,
        w,
        r,
        _stacked(op, biases, 0) if biases else None,
        lengths and lengths.to(DType.INT32),
        *starts,
    ]
    is_relu = command.functions[0].name == "relu"
    return op.several(
        command.cell.upper(),
        inputs,
        [None] * (1 + len(starts)),
        hidden_size=hidden,
        direction=command.direction,
        activations=["Relu"] * len(cells) if is_relu else None,
        linear_before_reset=command.linear_before_reset if command.cell == "gru" else None,
    )


def _by_loop(
    op: Op,
    command: cmd.recurrent,
    x: OnnxValue,
    starts: _States,
    lengths: OnnxValue | None,
    cell: CellWeights[OnnxValue],
    reverses: bool,
) -> list[OnnxValue]:
    """Runs one direction. Returns y as [T, B, P], and the final states."""
    steps = x.shape[0]
    projected = op("MatMul", x, op.swap_last(cell.w_ih))
    projected = projected + cell.b_ih if cell.b_ih else projected

    def step(number: OnnxValue, *old: OnnxValue) -> list[OnnxValue]:
        time = op.tensor(steps - 1) - number if reverses else number
        new = _cell(op, command, cell, op("Gather", projected, time), *old)
        y = new[0]
        if lengths:
            is_inside = op("Unsqueeze", time < lengths, [1])
            y = op("Where", is_inside, y, 0)
            new = [op("Where", is_inside, *pair) for pair in zip(new, old, strict=True)]
        return [a.shaped(b.shape) for a, b in zip((*new, y), (*old, old[0]), strict=True)]

    *finals, y = op.repeat(steps, starts, step)
    return [op.flip(y, 0) if reverses else y, *finals]


def _cell(
    op: Op,
    command: cmd.recurrent,
    cell: CellWeights[OnnxValue],
    projected: OnnxValue,
    h: OnnxValue,
    c: OnnxValue | None = None,
) -> _States:
    hidden = cell.w_hh.shape[0] // len(command.gates)

    def gates(x: OnnxValue) -> dict[str, OnnxValue]:
        return _by_gate(op, x, command.gates, hidden, 1)

    def recurred(state: OnnxValue) -> OnnxValue:
        y = op("MatMul", state, op.swap_last(cell.w_hh))
        return y + cell.b_hh if cell.b_hh else y

    def gate(function: int, x: OnnxValue) -> OnnxValue:
        x = x if command.clip is None else op("Clip", x, -command.clip, command.clip)
        return _activated(op, command.functions[function], x)

    z = gates(projected + recurred(h))
    if command.cell == "rnn":
        return [gate(0, z["h"])]
    if command.cell == "gru":
        reset, update = gate(0, z["r"]), gate(0, z["z"])
        term = (
            gates(recurred(h))["n"] * reset
            if command.linear_before_reset
            else gates(recurred(reset * h))["n"]
        )
        return [(1 - update) * gate(1, gates(projected)["n"] + term) + update * h]
    assert c
    peepholes = (
        _by_gate(op, cell.w_ch, command.gates.replace("g", ""), hidden, 0) if cell.w_ch else {}
    )

    def opened(name: str, state: OnnxValue) -> OnnxValue:
        return gate(0, z[name] + peepholes[name] * state if peepholes else z[name])

    i = opened("i", c)
    c = (1 - i if command.input_forget else opened("f", c)) * c + i * gate(1, z["g"])
    h = opened("o", c) * _activated(op, command.functions[2], c)
    return [op("MatMul", h, op.swap_last(cell.w_hr)) if cell.w_hr else h, c]


def _activated(op: Op, function: Activation, x: OnnxValue) -> OnnxValue:
    name, alpha, beta = function
    match name:
        case "softsign":
            return x / (abs(x) + 1)
        case "softplus":
            return softplus(op, x)
        case "leaky_relu":
            return op("Where", x > 0, x, x * alpha)
        case "thresholded_relu":
            return op("Where", x < alpha, 0, x)
        case "elu":
            return op("Where", x > 0, x, (op("Exp", x) - 1) * alpha)
        case "hard_sigmoid":
            return op("Clip", x * alpha + beta, 0, 1)
        case "affine":
            return x * alpha + beta
        case "scaled_tanh":
            return op("Tanh", x * beta) * alpha
    return op(name.title(), x)
