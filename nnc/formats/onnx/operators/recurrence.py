"""LSTM, GRU and RNN. The command takes ONNX's order of gates, so weights are only sliced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnc import cmd
from nnc.commands.framework import rules
from nnc.commands.recurrence import (
    ACTIVATIONS,
    DEFAULT_ACTIVATIONS,
    Activation,
    activations_with,
)
from nnc.core.errors import ParameterError, ShapeError, brief
from nnc.core.shapes import format_shape
from nnc.formats.onnx.converter import Op, operator
from nnc.ir.symbols import Symbol

# ONNX writes LeakyRelu, and its runtimes ignore the case.
_ACTIVATION_NAMES = {name.replace("_", ""): name for name in ACTIVATIONS}


@operator("LSTM", "GRU", "RNN", since=7)
def _recurrent(op: Op, *inputs: Any) -> list[Symbol | None]:
    return recurrent_layer(op, op.type.lower(), *inputs)


def recurrent_layer(
    op: Op,
    cell: Any,
    x: Symbol,
    w: Symbol,
    r: Symbol,
    b: Symbol | None = None,
    lengths: Symbol | None = None,
    h0: Symbol | None = None,
    c0: Symbol | None = None,
    peepholes: Symbol | None = None,
) -> list[Symbol | None]:
    """Returns Y, Y_h and Y_c, for inputs in ONNX's order and shapes and the attributes of `op`."""
    command = cmd.recurrent(
        cell,
        op.choice("direction", "forward", "reverse", "bidirectional"),
        bias=b is not None,
        batch_first=bool(op.choice("layout", 0, 1, default=0)),
        gate_order="onnx",
        peepholes=peepholes is not None,
        input_forget=bool(op.attribute("input_forget")),
        linear_before_reset=bool(op.attribute("linear_before_reset", default=1)),
        clip=op.attribute("clip"),
    )
    weights = _weights(op, command, x, w, r, b, peepholes)
    for name, state in (("initial_h", h0), ("initial_c", c0)):
        _require_rank(name, state)
    states = [state and _swapped(command, state) for state in (h0, c0)]
    first, *second = _commands(op, command)
    if second:
        runs = [
            _add(op, each, x, [state and state[i : i + 1] for state in states], lengths, weights[i])
            for i, each in enumerate((first, *second))
        ]
        y, *finals = (
            one and op.apply(cmd.concat(axis), one, other)
            for axis, one, other in zip((2, 0, 0), *runs, strict=True)
        )
    else:
        y, *finals = _add(op, first, x, states, lengths, [w for own in weights for w in own])
    assert y
    y = y.reshape((*x.shape[:2], len(weights), r.shape[2]))
    finals = [final and _swapped(command, _unless_empty(op, final, lengths)) for final in finals]
    return [y if command.batch_first else y.permute(0, 2, 1, 3), *finals]


def _require_rank(name: str, x: Symbol | None) -> None:
    if x and x.ndim != 3:
        raise ShapeError(f"{name} must have rank 3, found {format_shape(x.shape)}")


def _weights(
    op: Op,
    command: cmd.recurrent,
    x: Symbol,
    w: Symbol,
    r: Symbol,
    b: Symbol | None,
    peepholes: Symbol | None,
) -> list[list[Symbol]]:
    """Checks the weights under ONNX's names for them, and returns those of each direction."""
    _require_rank("X", x)
    _require_rank("R", r)
    directions, hidden = len(command.reverses), op.attribute("hidden_size", r.shape[2])
    rows = len(command.gates) * hidden
    shapes = (rows, x.shape[2]), (rows, hidden), (2 * rows,), (3 * hidden,)
    for name, weight, shape in zip("WRBP", (w, r, b, peepholes), shapes, strict=True):
        rules.require_shape(name, weight and weight.spec, (directions, *shape))
    return [
        [
            w[i],
            r[i],
            *([b[i, :rows], b[i, rows:]] if b else []),
            *([peepholes[i]] if peepholes else []),
        ]
        for i in range(directions)
    ]


def _commands(op: Op, command: cmd.recurrent) -> list[cmd.recurrent]:
    """Adds the activations. Returns a command for each direction only if theirs differ."""
    defaults, directions = DEFAULT_ACTIVATIONS[command.cell], len(command.reverses)
    count, given = len(defaults), op.attribute("activations") or defaults * directions
    if command.cell == "rnn" and len(given) == 2:  # ONNX's default has two, even for one direction
        given = given[:directions]
    if len(given) != count * directions:
        raise ParameterError(
            f"activations must have {count * directions} names, found {len(given)}"
        )
    for name in given:
        if name.lower() not in _ACTIVATION_NAMES:
            raise ParameterError(f"activation {brief(name)} is not supported")
    functions = activations_with(
        [_ACTIVATION_NAMES[name.lower()] for name in given],
        op.attribute("activation_alpha", ()),
        op.attribute("activation_beta", ()),
    )
    if functions[:count] == functions[-count:]:
        return [_with_activations(command, functions[:count])]
    return [
        _with_activations(command.replace(direction="forward"), functions[:count]),
        _with_activations(command.replace(direction="reverse"), functions[count:]),
    ]


def _with_activations(command: cmd.recurrent, functions: Sequence[Activation]) -> cmd.recurrent:
    if functions == command.functions:
        return command
    return command.replace(
        activations=[each.name for each in functions],
        alphas=[each.alpha for each in functions if len(ACTIVATIONS[each.name]) > 0],
        betas=[each.beta for each in functions if len(ACTIVATIONS[each.name]) > 1],
    )


def _add(
    op: Op,
    command: cmd.recurrent,
    x: Symbol,
    states: Sequence[Symbol | None],
    lengths: Symbol | None,
    weights: Sequence[Symbol],
) -> list[Symbol | None]:
    inputs = [x, *states, lengths, *weights]
    wanted = [True, op.wants(1) or None, op.wants(2) or None]
    call = command.resolve([each and each.spec for each in inputs], wanted)
    made = op.graph.add(command, inputs, [spec and spec._asdict() for spec in call.outputs])
    return [*made[:3]]


def _swapped(command: cmd.recurrent, state: Symbol) -> Symbol:
    """Converts a state to or from ONNX's layout 1, in which the batch comes first."""
    return state.permute(1, 0, 2) if command.batch_first else state


def _unless_empty(op: Op, state: Symbol, lengths: Symbol | None) -> Symbol:
    """ONNX leaves the last state of an empty sequence open. ONNX Runtime makes it zeros."""
    if lengths is None:
        return state
    has_steps = op.apply(cmd.greater(), lengths[:, None], op.constant(0, lengths.dtype))
    return op.apply(cmd.where(), has_steps, state, op.constant(0, state.dtype))
