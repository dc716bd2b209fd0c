"""Recurrent layers. The input's projection is one GEMM over all steps, and only the rest loops.

`layer` holds what surrounds that loop. A device may run the loop as one kernel. Otherwise
`unrolled` emits its steps, which it builds from the arithmetic in `cells`.
"""

from __future__ import annotations

from typing import Any

from nnc import cmd
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.lowering.recurrence.layer import Layer
from nnc.backends.lowering.recurrence.sequences import Sequences
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region


@lowerings.forward(cmd.recurrent)
def _recurrent(
    builder: Primitives,
    command: cmd.recurrent,
    x: Region,
    lengths: Region | None,
    weights: list[Region],
    y: Region,
    **others: Any,
) -> None:
    sequences = Sequences(builder, command.batch_first, x, lengths, shortest=0)
    layer = Layer(sequences, command, sequences.time_first(x), weights)
    layer.forward(sequences.time_first(y), **others)


@lowerings.backward(cmd.recurrent)
def _recurrent_backward(
    builder: Primitives,
    command: cmd.recurrent,
    dy: Region,
    x: Region,
    lengths: Region | None,
    weights: list[Region],
    dx: Region | None,
    dlengths: None,
    **others: Any,
) -> None:
    sequences = Sequences(builder, command.batch_first, x, lengths, shortest=0)
    layer = Layer(sequences, command, sequences.time_first(x), weights)
    layer.backward(sequences.time_first(dy), dx and sequences.time_first(dx), **others)


@lowerings.forward(cmd.lstm)
def _lstm(
    builder: Primitives,
    command: cmd.lstm,
    x: Region,
    lengths: Region | None,
    weights: list[Region],
    y: Region,
    **states: Region | None,
) -> None:
    sequences = Sequences(builder, command.batch_first, x, lengths, shortest=1)
    signal = sequences.time_first(x)
    between = [sequences.scratch(y.shape[-1]) for _ in range(min(command.num_layers - 1, 2))]
    for index in range(command.num_layers):
        layer = Layer(sequences, command.layer, signal, command.of_layer(index, weights))
        signal = sequences.time_first(y) if index + 1 == command.num_layers else between[index % 2]
        with builder.scope():
            layer.forward(signal, **_of_layer(command, index, states))


@lowerings.backward(cmd.lstm)
def _lstm_backward(
    builder: Primitives,
    command: cmd.lstm,
    dy: Region,
    x: Region,
    h0: Region | None,
    c0: Region | None,
    lengths: Region | None,
    weights: list[Region],
    dx: Region | None,
    dlengths: None,
    **gradients: Any,
) -> None:
    sequences = Sequences(builder, command.batch_first, x, lengths, shortest=1)
    signal, passes = sequences.time_first(x), []
    for index in range(command.num_layers):
        layer = Layer(sequences, command.layer, signal, command.of_layer(index, weights))
        signal, saved = sequences.scratch(dy.shape[-1]), layer.rows_to_save()
        with builder.scope():
            layer.forward(signal, saved=saved, **_of_layer(command, index, {"h0": h0, "c0": c0}))
        passes.append((layer, saved))
    dsignal: Region | None = sequences.time_first(dy)
    for index, (layer, saved) in reversed(list(enumerate(passes))):
        assert dsignal
        # A layer's input is overwritten by its gradient, after the weights' gradients have read it.
        dsource = layer.x if index else dx and sequences.time_first(dx)
        with builder.scope():
            layer.backward(dsignal, dsource, saved, **_of_layer(command, index, gradients))
        dsignal = dsource


def _of_layer(command: cmd.lstm, index: int, operands: dict[str, Any]) -> dict[str, Any]:
    return {name: command.of_layer(index, stacked) for name, stacked in operands.items()}
