"""`nnc.Optimizer` takes the same steps as a trainer."""

import copy
import pickle

import numpy as np
import pytest

import nnc
from nnc import cmd, nn

X = np.random.default_rng(0).normal(size=(6, 4))


def values(net):
    return {name: p.tolist() for name, p in net.state_dict().items()}


def ones(net):
    return {name: nnc.full(p.shape, 1, p.dtype) for name, p in net.named_parameters()}


@pytest.mark.native
@pytest.mark.one_isa
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("command", [cmd.adamw(rate=0.01), cmd.sgd(0.1, momentum=0.9)], ids=str)
def test_steps_are_those_of_minimize(command, dtype, target):
    device = target.device
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(device, dtype)
    twin, feed = copy.deepcopy(net), {"x": nnc.tensor(X, dtype)}
    options = {"schedule": lambda step: 1 / step, "clip_norm": 0.1}

    # The weights are inputs here. As parameters they would be packed, which a trainer's are not,
    # and the products would add in another order.
    g, linear = nnc.Graph(), cmd.gemm(transpose_b=True)
    x = g.input("x", X.shape, dtype)
    weights = {name: g.input(name, p.shape, dtype) for name, p in net.named_parameters()}
    hidden = cmd.tanh()(linear(x, weights["0.weight"], weights["0.bias"]))
    loss = cmd.mse()(linear(hidden, weights["2.weight"], weights["2.bias"]), x)
    backward = g.compile(device, g.backward(loss, list(weights.values())))

    x = nnc.Graph().input("x", X.shape, dtype)
    other = cmd.mse()(twin(x), x)
    optimizer = nnc.Optimizer(net, command, **options)
    trainer = other.graph.minimize(other, command, **options)
    step = trainer.compile(device, [other])
    for _ in range(3):
        gradients = backward.run(feed | dict(net.named_parameters()))
        optimizer.step(dict(zip(weights, gradients.values(), strict=True)))
        step.run(feed)
    assert values(net) == values(twin)
    assert (optimizer.steps, optimizer.rate) == (3, trainer.rate)
    assert {n: v.tolist() for n, v in optimizer.state().items()} == {
        n: v.tolist() for n, v in trainer.state().items()
    }


def test_the_state_is_restored_and_pickled():
    net = nn.Linear(4, 2).to("float16")
    optimizer = nnc.Optimizer(net, cmd.adam(rate=1e-4))
    optimizer.step(ones(net))
    twin = copy.deepcopy(net)
    (resumed := nnc.Optimizer(twin, cmd.adam(rate=1e-4))).restore(optimizer.state())
    pairs = [(net, optimizer), (twin, resumed), pickle.loads(pickle.dumps((net, optimizer)))]
    for module, each in pairs:
        for _ in range(5):
            each.step({name: -g for name, g in ones(module).items()})
    assert values(net) == values(twin) == values(pairs[2][0])


def test_master_weights_follow_a_write():
    net = nn.ParameterList([np.ones(1, np.float16)])
    optimizer = nnc.Optimizer(net, cmd.sgd(1))
    optimizer.step(ones(net))
    net[0][...] = 7
    optimizer.step(ones(net))
    assert net[0].item() == 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias": np.ones(3, np.float32)}, "'bias' must have shape"),
        ({"bias": np.ones(2)}, "'bias' must .*float32"),
        ({"bais": 0}, "did you mean 'bias'"),
        ({"bias": ...}, "the gradient of 'bias' is missing"),
    ],
)
def test_a_refused_step_changes_nothing(changes, message):
    net = nn.Linear(4, 2)
    before, optimizer = values(net), nnc.Optimizer(net, cmd.adam())
    with pytest.raises(nnc.Error, match=message):
        optimizer.step({name: g for name, g in (ones(net) | changes).items() if g is not ...})
    assert (values(net), optimizer.steps) == (before, 0)


def test_frozen_parameters_stay():
    net = nn.ParameterList([[1.0], [1.0], [1.0], [1.0]])
    net[0].trainable = False
    optimizer = nnc.Optimizer(net, cmd.sgd(1, decay=1))
    net[1].requires_grad = False
    optimizer.step(ones(net) | {"2": None})
    assert [p.item() for p in net] == [1, 1, 1, -1]
    net.requires_grad_()
    with pytest.raises(nnc.GraphError, match="'0' was frozen when"):
        optimizer.step(ones(net))


def test_a_gradient_may_be_a_parameter():
    net = nn.ParameterList([[1.0], [5.0]])
    nnc.Optimizer(net, cmd.sgd(1)).step({"0": net[1], "1": net[0]})
    assert [p.item() for p in net] == [-4, 4]


def test_parameters_need_names():
    with pytest.raises(nnc.ParameterError, match="named_parameters"):
        nnc.Optimizer(nn.Linear(2, 2).parameters(), cmd.adam())
