"""Masks and labels have gradients, but only on request."""

import numpy as np
import pytest

import nnc
from nnc import cmd

pytestmark = pytest.mark.one_isa

# Each command, with the shapes of its inputs. The last is the auxiliary one.
CALLS = {
    cmd.scaled_dot_product_attention(): [(2, 2, 9, 4), (2, 2, 5, 4), (2, 2, 5, 3), (2, 9, 5)],
    cmd.softmax_crossentropy(label_smoothing=0.1): [(4, 3)] * 2,
    cmd.categorical_crossentropy(): [(4, 3)] * 2,
    cmd.binary_crossentropy(pos_weight=2): [(4, 3)] * 2,
    cmd.sigmoid_binary_crossentropy(pos_weight=2): [(4, 3)] * 2,
}
each_command = pytest.mark.parametrize("command", CALLS, ids=lambda command: command.name)


def fractions(command):
    rng = np.random.default_rng(0)
    return [rng.uniform(0.1, 0.9, shape) for shape in CALLS[command]]


def moves(command, wrt, target):
    """How one step changes each input's parameter. The last passes through another node first."""
    g, start = nnc.Graph(), fractions(command)
    *data, last = (g.parameter(f"p{i}", x) for i, x in enumerate(start))
    y = g.add(command, [*data, g.add(cmd.tanh(), [last])])
    loss = g.add(cmd.reduce_sum(keepdims=False), [y])
    target.compile(g.minimize(loss, cmd.sgd(rate=1), wrt=wrt), outputs=[loss]).run()
    return [g.parameters[f"p{i}"].to("cpu").numpy() - x for i, x in enumerate(start)]


@each_command
def test_what_only_a_mask_or_labels_reach_is_not_trained_unasked(command, target):
    *data, last = moves(command, None, target)
    assert all(each.all() for each in data)
    assert not last.any()


@each_command
def test_naming_it_trains_it(command, target):
    *data, last = moves(command, [f"p{len(CALLS[command]) - 1}"], target)
    assert not any(each.any() for each in data)
    *inputs, x = fractions(command)
    direction = np.random.default_rng(1).standard_normal(x.shape)
    above, below = (
        command(*inputs, np.tanh(x + h * direction)).numpy().sum() for h in (1e-6, -1e-6)
    )
    assert np.sum(-last * direction) == pytest.approx((above - below) / 2e-6, rel=1e-6)


@each_command
def test_the_backward_command_leaves_it_out_unless_asked(command):
    inputs = fractions(command)
    dy = np.ones_like(command(*inputs).numpy())
    dprob = [None] * (len(command.writes) - 1)
    found = nnc.cmd_exec(command.backward, [dy, *dprob, *inputs])
    assert [d.shape for d in found] == CALLS[command][:-1]


def test_bool_masks_and_classes_have_none():
    x, room = np.ones((1, 2, 2)), np.empty((2, 2))
    backward = cmd.scaled_dot_product_attention().backward
    with pytest.raises(nnc.OperandError, match="mask has no gradient"):
        nnc.cmd_exec(backward, [x, x, x, x, np.eye(2, dtype=bool)], [None, None, None, room])
    inputs = [np.ones(()), None, x[0], np.arange(2)]
    with pytest.raises(nnc.OperandError, match="labels has no gradient"):
        nnc.cmd_exec(cmd.softmax_crossentropy().backward, inputs, [None, room[0]])
