"""The LSTM beside PyTorch's, and what the samples cannot show of it."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.commands.test_refusals import assert_refused
from tests.commands.trial import draw
from tests.samples.recurrence import EVERY_SLOT, lstm_stack
from tests.targets import read

pytestmark = pytest.mark.one_isa

X, H0, C0, LENGTHS, WEIGHTS = range(5)
GRADIENTS = 3


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"num_layers": 3, "batch_first": True, "bias": False},
        {"num_layers": 2, "bidirectional": True, "proj_size": 2},
    ],
    ids=lambda params: "-".join(params),
)
def test_against_pytorch(params, target):
    torch = pytest.importorskip("torch")
    rnn = torch.nn.utils.rnn
    trial = draw(lstm_stack(4, 3, 5, 3, EVERY_SLOT, **params), "float64")
    backward, batch_first = trial.backward(), trial.command.batch_first
    module = torch.nn.LSTM(5, 3, dtype=torch.float64, **params)
    for parameter, array in zip(module.parameters(), trial.inputs[WEIGHTS:], strict=True):
        parameter.data = torch.tensor(array)
    x, h0, c0 = (torch.tensor(array, requires_grad=True) for array in trial.inputs[:LENGTHS])
    lengths = trial.inputs[LENGTHS].tolist()

    packed, states = module(rnn.pack_padded_sequence(x, lengths, batch_first, False), (h0, c0))
    outputs = [rnn.pad_packed_sequence(packed, batch_first)[0], *states]
    incoming = list(map(torch.tensor, backward.inputs[:GRADIENTS]))
    gradients = torch.autograd.grad(outputs, [x, h0, c0, *module.parameters()], incoming)
    found = [y for y in (*trial.run(target), *backward.run(target)) if y is not None]
    for ours, theirs in zip(found, (*outputs, *gradients), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=0, atol=1e-13)


def test_padding_is_never_read(target):
    trial = draw(lstm_stack(4, 3, 2, 3, EVERY_SLOT, bidirectional=True, proj_size=2), "float32")
    padding = (np.arange(4)[:, None] >= trial.inputs[LENGTHS])[..., None]
    for clean, positions in ((trial, [X]), (trial.backward(), [0, GRADIENTS + X])):
        spoiled = clean
        for position in positions:
            spoiled = spoiled.with_input(
                position, np.where(padding, np.nan, clean.inputs[position])
            )
        clean.check(spoiled.run(target))


@pytest.mark.parametrize("length", [0, -1, 4, 2**40])
def test_the_backward_refuses_bad_lengths(length, target):
    trial = draw(lstm_stack(3, 2, 2, 2, EVERY_SLOT), "float32", backward=True)
    inputs = trial.with_input(GRADIENTS + LENGTHS, np.array([2, length])).inputs
    assert_refused(target, trial.command, inputs, trial.outputs, kind=nnc.BoundsError)


def test_absent_states_have_the_gradients_of_zeros(target):
    trial = draw(lstm_stack(2, 2, 3, 2, "h0 c0", bias=False), "float32", backward=True)
    zeros = absent = trial
    for position in (GRADIENTS + H0, GRADIENTS + C0):
        zeros = zeros.with_input(position, 0 * trial.inputs[position])
        absent = absent.with_input(position, None)
    zeros.check(absent.run(target))
    inferred = trial.command.resolve(absent.call.inputs, [None, True, True])
    assert list(inferred.outputs) == [None, *trial.outputs[H0:LENGTHS], None, None, None]


def test_gradient_of_the_last_state_alone_with_named_sizes(target):
    trial = draw(lstm_stack(3, 2, 4, 3, "hn", bidirectional=True), "float64")
    graph = nnc.Graph()
    x = graph.input("x", ("steps", "batch", 4), "float64")
    weights = [graph.parameter(f"w{i}", w) for i, w in enumerate(trial.inputs[WEIGHTS:])]
    _, hn = graph.add(trial.command, [x, None, None, None, *weights], out=["y", "hn"])[:2]
    gradients = graph.backward(graph.add(cmd.reduce_sum(keepdims=False), [hn]), [x, *weights])
    plan = target.compile(graph, outputs=[gradient.name for gradient in gradients])
    dx, *dweights = map(read, plan.run({"x": target.tensor(trial.inputs[X])}).values())

    backward = trial.backward()
    dy, dhn = backward.inputs[:2]
    expected = backward.with_input(0, 0 * dy).with_input(1, np.ones_like(dhn))
    expected.check([dx, None, None, None, *dweights])
