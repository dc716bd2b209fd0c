"""Modules, trainers, modes and random numbers in branches and loops."""

import copy

import numpy as np
import pytest

import nnc
from nnc import cmd, nn
from tests.control.programs import results, run, traced

XS = np.random.default_rng(0).normal(size=(5, 6, 4)).astype(np.float32)


class Recurrent(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.cell, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.other, self.dropout = nn.BatchNorm1d(4), nn.Dropout(dropout)

    def forward(self, xs):
        def step(h, x):
            h = nnc.tanh(self.norm(self.cell(h) * x + x))
            h = self.dropout(nnc.cond(x.sum() > 0, self.other, nnc.negative, h))
            return h, h

        return ((nnc.scan(step, xs[0], xs)[1] - xs) ** 2).mean()


def trainer_of(net, **options):
    graph = nnc.Graph()
    graph.output("loss", net(graph.input("xs", ("time", "batch", 4))))
    return graph.minimize("loss", cmd.sgd(0.1), **options)


@pytest.mark.parametrize("options", [{}, {"recompute": True}])
@pytest.mark.one_isa
def test_a_trainer_moves_weights_and_statistics_as_eager_steps_do(target, options):
    nnc.seed(1)
    net = Recurrent()
    twin = copy.deepcopy(net)
    plan, optimizer = target.compile(trainer_of(net, **options)), nnc.Optimizer(twin, cmd.sgd(0.1))
    for xs in (XS, XS[:3]):
        plan.run({"xs": xs})
        optimizer.step(nnc.grad(lambda twin, xs=xs: twin(nnc.tensor(xs)))(twin))
    assert abs(net.other.running_mean.to("cpu").numpy()).min() > 0
    for name, x in twin.state_dict().items():
        if x.dtype.is_float:
            found = net.state_dict()[name].to("cpu").numpy()
            np.testing.assert_allclose(found, x.numpy(), rtol=1e-3, atol=1e-5, err_msg=name)


def test_a_plan_runs_bodies_in_inference_mode():
    net = Recurrent(dropout=0.5)
    (found,) = run(net, XS)
    assert found == pytest.approx(net.eval()(nnc.tensor(XS)).item(), rel=1e-5)
    assert nnc.compile(net)(XS).item() == pytest.approx(found, rel=1e-5)


def test_a_compiled_module_moves_its_statistics_inside_bodies():
    net = Recurrent()
    twin, fast = copy.deepcopy(net), nnc.compile(net)
    for _ in range(2):
        assert fast(XS).item() == pytest.approx(twin(nnc.tensor(XS)).item(), rel=1e-5)
    for name in ("norm.running_var", "other.running_mean"):
        found, expected = (each.state_dict()[name].numpy() for each in (net, twin))
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def masked(x, training=True):
    """Returns the masks of two nested loops, some of which come from a branch."""
    drop = cmd.dropout(0.5, training)

    def inner(h, number):
        return h, nnc.cond(number > 0, drop, drop, x)

    def outer(h, _):
        return nnc.scan(inner, h, nnc.arange(3))

    return nnc.scan(outer, x, length=3)[1]


@pytest.mark.one_isa
def test_each_round_draws_a_new_mask_and_the_gradient_uses_the_same(target):
    masks, gradient = run(masked, np.ones(64, np.float32), target=target, gradients=True)
    assert len(np.unique(masks.reshape(9, 64), axis=0)) == 9
    np.testing.assert_array_equal(gradient, masks.sum(axis=(0, 1)))


def test_a_trainers_seed_decides_the_masks_of_all_rounds_and_steps():
    def two_steps(seed):
        graph = nnc.Graph()
        masks = graph.output("masks", masked(graph.parameter("w", np.ones(64, np.float32)), None))
        plan = graph.minimize(masks.sum(), cmd.sgd(2**-10), seed=seed).compile()
        kept = np.stack([plan.run()["masks"].numpy() != 0 for _ in range(2)])
        expected = 1 - 2**-9 * kept.sum(axis=(0, 1, 2))
        np.testing.assert_array_equal(graph.parameters["w"].numpy(), expected)
        return kept.reshape(18, 64)

    first, again, other = map(two_steps, (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert len(np.unique([*first, *other], axis=0)) == 36


def test_random_numbers_without_an_operand_are_drawn_in_each_round():
    graph = traced(
        lambda x: nnc.scan(lambda h, _: (h, nnc.random.normal(size=8)), x, length=4)[1], XS
    )
    assert len(np.unique(results(graph.compile(), XS)[0])) == 32


def test_a_checkpoint_knows_what_is_inside_a_loop(tmp_path):
    def train(function, epochs):
        graph = nnc.Graph()
        x, w = graph.input("x", ("batch", 4)), graph.parameter("w", np.ones(4, np.float32))
        y, _ = nnc.scan(lambda h, _: (function(h * w), None), x, length=2)
        graph.output("y", y)
        graph.output("loss", (y**2).mean())
        recipe = nnc.Recipe(graph, "loss", cmd.sgd(0.1), {"x": XS[0]}, epochs=epochs)
        nnc.train(recipe, tmp_path)
        return nnc.load(tmp_path / "model.yaml").parameters["w"].numpy()

    assert (train(nnc.tanh, 1) > train(nnc.tanh, 2)).all()
    with pytest.raises(nnc.Error, match="graph"):
        train(nnc.sin, 3)


def test_adapters_train_inside_a_loop_and_merge():
    graph, layer = nnc.Graph(), nn.Linear(4, 4)
    xs = graph.input("xs", XS.shape)
    _, ys = nnc.scan(lambda h, x: (nnc.tanh(layer(h) + x),) * 2, xs[0], xs)
    graph.output("loss", (ys**2).mean())
    tuned = nnc.lora(graph, "weight", rank=2)
    tuned.minimize("loss", cmd.sgd(0.5)).compile().run({"xs": XS})
    assert nnc.merge_lora(tuned)(XS).item() == pytest.approx(tuned(XS).item(), rel=1e-5)
    assert tuned(XS).item() < graph(XS).item()
