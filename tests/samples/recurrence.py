import numpy as np

from nnc import cmd
from tests.samples.record import Case, Operand, samples, scaled


def _case(command, layer, num_layers, sizes, slots, shortest):
    """A call with the optional inputs and outputs that `slots` names."""
    steps, batch, features, hidden = sizes
    width, directions = layer.proj_size or hidden, len(layer.reverses)
    weights = []
    for source in [features, *[directions * width] * (num_layers - 1)]:
        weights += [*layer.weight_shapes(source, hidden).values()] * directions
    # As small as they are in practice, so that errors fade from step to step.
    weights = [Operand(shape, scaled(max(shape[-1], 2) ** -0.5)) for shape in weights]
    outer = (batch, steps) if command.batch_first else (steps, batch)
    h, c = ((num_layers * directions, batch, size) for size in (width, hidden))
    lengths = Operand(
        (batch,),
        lambda rng, shape, dtype: rng.permutation(np.linspace(shortest, steps, batch).round()),
        "int32" if batch % 2 else "int64",
    )
    optional = {"h0": h, "c0": c, "lengths": lengths, "hn": h, "cn": c}
    *inputs, hn, cn = (operand if name in slots else None for name, operand in optional.items())
    outputs = [(*outer, directions * width), hn, cn]
    return Case(command, (*outer, features), *inputs, *weights, outputs=outputs)


def lstm_stack(steps, batch, features, hidden, slots="", **params):
    command, sizes = cmd.lstm(**params), (steps, batch, features, hidden)
    return _case(command, command.layer, command.num_layers, sizes, slots, shortest=1)


def one_layer(cell, steps, batch, features, hidden, slots="", saves=True, **params):
    command, sizes = cmd.recurrent(cell, **params), (steps, batch, features, hidden)
    case = _case(command, command, 1, sizes, slots, shortest=0)
    case.outputs += [True] * saves  # the backward needs `saved`, whose dtype must be inferred
    return case


def largest_values(trial):
    """Every element mixes the others' terms, which are of order 1 or add up to the largest."""
    return [None if y is None else 1 + np.nan_to_num(abs(y)).max(initial=0) for y in trial.expected]


def with_inputs(case, **changes):
    positions = {"x": 0, "h0": 1, "c0": 2, "lengths": 3, "w_ih": 4, "last": -1}
    inputs = list(case.inputs)
    for name, operand in changes.items():
        inputs[positions[name]] = operand
    return Case(case.command, *inputs, outputs=case.outputs)


def lengths_of(*values):
    return Operand((len(values),), lambda rng, shape, dtype: np.array(values), "int64")


EVERY_SLOT = "h0 c0 lengths hn cn"
PLAIN = lstm_stack(3, 2, 5, 2)

samples(
    cmd.lstm,
    # All subsets of the gradients are tried on these, so they have few weights.
    small=[
        lstm_stack(2, 2, 3, 2),
        lstm_stack(2, 3, 2, 3, "h0 lengths cn", bias=False, proj_size=2),
        lstm_stack(2, 2, 2, 2, "lengths", bias=False, bidirectional=True, batch_first=True),
        lstm_stack(1, 1, 1, 2, bias=False, num_layers=2),
        lstm_stack(0, 2, 3, 2, "c0 hn cn", bias=False),
        lstm_stack(2, 0, 3, 2, "lengths", bias=False),
    ],
    edges=[
        lstm_stack(4, 5, 7, 17, EVERY_SLOT, num_layers=2, bidirectional=True, proj_size=9),
        lstm_stack(3, 13, 9, 35, "h0 c0 hn cn", num_layers=4, batch_first=True),
        lstm_stack(9, 1, 33, 65, "hn cn", bidirectional=True),
        lstm_stack(2, 2, 0, 2, "h0"),
        lstm_stack(2, 2, 3, 0),
    ],
    large=[lstm_stack(6, 16, 70, 130, EVERY_SLOT)],
    refused=[
        (with_inputs(PLAIN, x=(3, 5)), "x must have rank 3"),
        (with_inputs(PLAIN, x=(3, 2, 4)), "w_ih of layer 0 must have shape"),
        (with_inputs(PLAIN, w_ih=(7, 5)), "4·H"),
        (with_inputs(PLAIN, h0=(1, 3, 2)), "h0 must have shape"),
        (with_inputs(PLAIN, c0=(2, 2, 2)), "c0 must have shape"),
        (with_inputs(PLAIN, last=None), "weights .position 7. is required"),
        (Case(PLAIN.command, *PLAIN.inputs[:-1]), "weights .position 7. is required"),
        (Case(PLAIN.command, *PLAIN.inputs, (8,)), "at most 8 inputs"),
        (with_inputs(lstm_stack(1, 1, 1, 1, bidirectional=True), last=(5,)), "reverse b_hh"),
        (with_inputs(PLAIN, lengths=(2,)), "lengths must be int32 or int64"),
        (with_inputs(PLAIN, lengths=lengths_of(1, 2, 3)), "lengths must have shape"),
        (with_inputs(PLAIN, lengths=lengths_of(3, 0)), r"must lie in \[1, 4\), found 0"),
        (with_inputs(PLAIN, lengths=lengths_of(4, 1)), r"must lie in \[1, 4\), found 4"),
    ],
    magnitudes=largest_values,
)

BOTH, GRU_SLOTS = {"direction": "bidirectional"}, "h0 lengths hn"
SCALED = {"activations": ["hard_sigmoid", "scaled_tanh", "elu"], "alphas": [0.3, 2], "betas": [0.4]}
PLAIN_GRU = one_layer("gru", 3, 2, 5, 2, saves=False)

samples(
    cmd.recurrent,
    small=[
        one_layer("lstm", 2, 3, 2, 2, "c0 lengths cn", bias=False, gate_order="onnx"),
        one_layer("gru", 2, 2, 2, 2, "hn", direction="reverse", batch_first=True),
        one_layer("gru", 2, 2, 1, 2, "h0", bias=False, linear_before_reset=False),
        one_layer("rnn", 2, 3, 2, 2, "lengths", bias=False, activations=["relu"], **BOTH),
        one_layer("lstm", 2, 1, 1, 2, bias=False, peepholes=True, proj_size=1),
        one_layer("lstm", 2, 1, 1, 1, "c0", bias=False, input_forget=True, clip=0.5, **SCALED),
        one_layer("lstm", 1, 2, 1, 1, bias=False, activations=["softsign", "softplus", "affine"]),
        one_layer("gru", 0, 2, 3, 2, "h0 hn", bias=False, activations=["sigmoid", "leaky_relu"]),
        one_layer("gru", 2, 0, 3, 2, bias=False, activations=["thresholded_relu", "tanh"]),
    ],
    edges=[
        one_layer("lstm", 5, 7, 3, 65, EVERY_SLOT, **BOTH),
        one_layer("gru", 4, 50, 3, 17, GRU_SLOTS, gate_order="onnx", batch_first=True, **BOTH),
        one_layer("gru", 5, 3, 4, 5, GRU_SLOTS, linear_before_reset=False, **BOTH),
        one_layer("gru", 1, 2, 3, 5, "h0"),
        one_layer("rnn", 3, 1, 5, 33, "h0 hn", direction="reverse"),
        one_layer("lstm", 5, 3, 2, 3, EVERY_SLOT, peepholes=True, input_forget=True, **BOTH),
        one_layer("gru", 2, 2, 0, 2, "h0"),
        one_layer("gru", 2, 2, 3, 0),
    ],
    large=[one_layer("gru", 2, 9, 9, 420, GRU_SLOTS), one_layer("lstm", 3, 17, 9, 40, EVERY_SLOT)],
    refused=[
        (with_inputs(PLAIN_GRU, w_ih=(7, 5)), "3·H"),
        (with_inputs(PLAIN_GRU, last=(5,)), "b_hh must have shape"),
        (with_inputs(PLAIN_GRU, c0=(1, 2, 2)), "only an LSTM takes c0"),
        (one_layer("rnn", 3, 2, 5, 2, "cn", saves=False), "only an LSTM gives cn"),
        (with_inputs(PLAIN_GRU, lengths=lengths_of(3, -1)), r"must lie in \[0, 4\), found -1"),
        (with_inputs(PLAIN_GRU, lengths=lengths_of(4, 1)), r"must lie in \[0, 4\), found 4"),
    ],
    magnitudes=largest_values,
)
