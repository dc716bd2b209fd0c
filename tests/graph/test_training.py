"""`Graph.minimize`: what a step changes, and what can be set and restored."""

import copy
import tracemalloc

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.graph.helpers import batch, classifier, copies, noise, normalised, results, same, total
from tests.targets import REFERENCE, read


def linear(**slopes):
    """A graph in which each parameter starts at zero and has a constant gradient."""
    graph = nnc.Graph()
    loss = graph.constant("zero", np.zeros(()))
    for name, slope in slopes.items():
        w = graph.parameter(name, np.zeros(np.shape(slope)))
        term = total(
            graph.add(cmd.mul(), [w, graph.constant(f"slope of {name}", np.float64(slope))])
        )
        loss = graph.add(cmd.add(), [loss, term])
    graph.output("loss", loss)
    return graph


@pytest.mark.one_isa
def test_steps_follow_the_reference_and_evaluation_sees_them(target):
    def history(target):
        graph = classifier()
        evaluate = target.compile(graph)
        optimizer, schedule = cmd.sgd(0.1, momentum=0.9), nnc.schedules.cosine(5)
        step = target.compile(graph.minimize("loss", optimizer, schedule=schedule, clip_norm=1))
        losses = [
            plan.run(batch(index, 8 - index % 2))["loss"].item()
            for index in range(4)
            for plan in (evaluate, step)
        ]
        assert same(results(evaluate, **batch()), results(target.compile(graph), **batch()))
        assert graph.parameters["fc.bias"].device == target.device
        return losses, copies(graph.parameters)

    (losses, parameters), (expected_losses, expected) = history(target), history(REFERENCE)
    np.testing.assert_allclose(losses, expected_losses, 1e-5)
    for name, start in copies(classifier().parameters).items():
        np.testing.assert_allclose(parameters[name], expected[name], 1e-4, 1e-6)
        assert not np.array_equal(parameters[name], start)


@pytest.mark.native
@pytest.mark.one_isa
def test_a_parameter_lives_on_the_device_that_last_wrote_it(target):
    graph = linear(w=[1, 2])
    trainer = graph.minimize("loss", cmd.sgd(1, momentum=1))
    steps = {target.device: target.compile(trainer), "cpu": trainer.compile()}
    evaluations = [graph.compile(), target.compile(graph)]
    for device, travelled in zip([target.device, "cpu", target.device], [1, 3, 6], strict=True):
        steps[device].run()
        assert graph.parameters["w"].device == device
        assert [plan.run()["loss"].item() for plan in evaluations] == [-5 * travelled] * 2


def test_the_model_is_left_as_it_is_and_shares_its_parameters():
    graph = classifier(dropout=0.5)
    before = graph.nodes, list(graph)
    trainer = graph.minimize(graph["loss"], cmd.adam())
    assert (graph.nodes, list(graph)) == before
    assert isinstance(trainer, nnc.Graph)
    assert list(trainer.compile().run(batch())) == ["logits", "loss"]
    assert same(copies(graph.parameters), copies(trainer.parameters))

    plan = trainer.compile(outputs=[graph["fc.bias"]])
    for owner in (graph, trainer):
        owner.assign("fc.bias", [1, 2, 3])
        assert plan.run(batch())["fc.bias"].tolist() == [1, 2, 3]
        assert graph.parameters["fc.bias"].tolist() != [1, 2, 3]
    assert trainer.step == 3


def test_a_deep_copy_trains_on_its_own():
    graph = classifier()
    start, twin = copies(graph.parameters), copy.deepcopy(graph)
    twin.minimize("loss", cmd.sgd(0.1), twin.parameters.keys()).compile().run(batch())
    assert same(copies(graph.parameters), start)
    assert not np.array_equal(twin.parameters["fc.bias"], start["fc.bias"])


def test_frozen_parameters_stay_and_running_statistics_are_never_optimised():
    graph = classifier()
    start = copies(graph.parameters)
    trainer = graph.minimize("loss", cmd.adamw(), graph.select_parameters("bn.*", "fc.bias"))
    trainer.compile().run(batch())
    changed = {name for name, w in graph.parameters.items() if not np.array_equal(w, start[name])}
    assert changed == {"bn.weight", "bn.bias", "bn.mean", "bn.var", "fc.bias"}
    slots = [f"{name}/{slot}" for name in ("bn.weight", "bn.bias", "fc.bias") for slot in "mv"]
    assert sorted(trainer.state()) == sorted([*slots, "step"])


def test_a_norm_moves_its_statistics_once_for_each_use_in_training():
    graph, x = nnc.Graph(), noise(6, 2)
    first = normalised(graph.input("x", x.shape), "bn", 2, momentum=0.5)
    _, *shared = graph.nodes[0].inputs
    second = graph.add(cmd.batch_norm(momentum=0.5), [graph.add(cmd.relu(), ["x"]), *shared])
    held = normalised(graph.add(cmd.mul(), [first, second]), "held", 2, training=False)
    start = copies(graph.parameters)
    assert graph.minimize(total(held), cmd.sgd(0.1)).compile().run({"x": x}) == {}
    expected = start["bn.mean"] / 4 + x.mean(0) / 4 + np.maximum(x, 0).mean(0) / 2
    np.testing.assert_allclose(graph.parameters["bn.mean"], expected, 1e-5)
    assert np.array_equal(graph.parameters["held.mean"], start["held.mean"])


def test_the_rate_follows_the_schedule():
    graph = linear(w=[1])
    trainer = graph.minimize("loss", cmd.sgd(0.5), schedule=lambda step: step**2)
    plan = trainer.compile()
    for done, (rate, w) in enumerate([(0.5, -0.5), (2, -2.5), (4.5, -7)]):
        assert (trainer.step, trainer.rate) == (done, rate)
        plan.run()
        assert graph.parameters["w"].item() == w


@pytest.mark.one_isa
@pytest.mark.parametrize(
    ("clip_norm", "scale", "factor"), [(1, 1, 1 / 13), (20, 1, 1), (13, 4, 1), (np.inf, 1, 1)]
)
def test_clipping_scales_all_gradients_alike(clip_norm, scale, factor, target):
    graph = linear(a=[[3, 4]], b=12)
    target.compile(graph.minimize("loss", cmd.sgd(1, scale), clip_norm=clip_norm)).run()
    np.testing.assert_allclose(read(graph.parameters["a"]), [[-3 * factor, -4 * factor]], 1e-6)
    np.testing.assert_allclose(read(graph.parameters["b"]), -12 * factor, 1e-6)


@pytest.mark.one_isa
def test_random_streams_derive_from_seed_step_and_node(target):
    def draws(seed):
        graph = nnc.Graph()
        w = graph.parameter("w", np.ones(64, np.float32))
        a, b = (graph.output(name, graph.add(cmd.dropout(), [w])) for name in "ab")
        graph.output("c", graph.add(cmd.random_uniform(), out={"like": w}))
        plan = target.compile(graph.minimize(graph.add(cmd.add(), [a, b]), cmd.sgd(0), seed=seed))
        return [values.tobytes() for _ in range(2) for values in results(plan).values()]

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2**64 - 1)}) == 12


@pytest.mark.one_isa
def test_parameters_state_and_seed_reproduce_the_same_bits(target):
    def start():
        graph = classifier(dropout=0.25)
        schedule = nnc.schedules.warmup(9)
        trainer = graph.minimize("loss", cmd.adamw(), schedule=schedule, clip_norm=1, seed=7)
        return trainer, target.compile(trainer)

    (unbroken, plan), (resumed, resumed_plan) = start(), start()
    for index in range(4):
        if index == 2:
            parameters, state = copies(unbroken.parameters), unbroken.state()
        plan.run(batch(index))
    for name, value in parameters.items():
        resumed.assign(name, value)
    resumed.restore(state)
    for index in (2, 3):
        resumed_plan.run(batch(index))
    assert same(copies(resumed.parameters), copies(unbroken.parameters))
    assert same(copies(resumed.state()), copies(unbroken.state()))
    assert state["step"].item() == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": None}, "state 'step' is missing"),
        ({"step": np.array(-1)}, "state 'step' must be at least 0"),
        ({"step": "two"}, "state 'step': expected a tensor"),
        ({"w/v": np.ones(3)}, r"state 'w/v' must have shape \[2\]"),
        ({"w/v": noise(2)}, "state 'w/v' must be float64"),
        ({"w/u": np.ones(2)}, "unknown state 'w/u'"),
    ],
)
def test_a_refused_state_changes_nothing(change, message):
    trainer = linear(w=[1, 2]).minimize("loss", cmd.adam())
    before = copies(trainer.state())
    state = {"w/m": np.ones(2), "w/v": np.ones(2), "step": np.array(5)} | change
    with pytest.raises(nnc.Error, match=message):
        trainer.restore({name: value for name, value in state.items() if value is not None})
    assert same(copies(trainer.state()), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": cmd.relu()}, "expected an optimiser"),
        ({"wrt": ["x"]}, "'x' is no parameter"),
        ({"wrt": ["bn.mean"]}, "nothing to train"),
        ({"loss": "labels"}, "must be a float|nothing to train"),
        ({"schedule": 0.1}, "schedule must be a function"),
        ({"clip_norm": 0}, "clip_norm must be above 0"),
        ({"clip_norm": float("nan")}, "clip_norm must be"),
        ({"seed": 0.5}, "seed must be a whole number"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(nnc.Error, match=f"minimize: .*({message})"):
        classifier().minimize(**{"loss": "loss", "optimizer": cmd.adam(), **options})


def test_a_step_allocates_no_working_memory():
    graph = linear(w=noise(512, 512))
    plan = graph.minimize("loss", cmd.lamb(), clip_norm=1).compile()
    plan.run()
    tracemalloc.start()
    try:
        plan.run()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < graph.parameters["w"].nbytes / 20


def test_a_trainer_reads_files_as_its_model_does(tmp_path):
    g = nnc.Graph()
    y = g.add(cmd.mul(), [g.input("x", ("n",)), g.parameter("w", [1.0])])
    g.preprocess("x", columns="b")
    (table := tmp_path / "t.csv").write_text("x,b\n1,2\n3,4\n")
    assert nnc.read_input(g.minimize(y, cmd.sgd(0.1)), "x", table).tolist() == [2, 4]


def test_a_trainer_keeps_the_nodes_of_its_gradients():
    g = nnc.Graph()
    trainer = g.minimize(g.output("y", g.add(cmd.tanh(), [g.parameter("w", [0.0])])), cmd.sgd(1))
    with pytest.raises(nnc.GraphError, match="prune its model"):
        trainer.prune()
    trainer.compile().run()
    assert g.parameters["w"].tolist() == [-1]
