"""The IR: functions are immutable snapshots, and transforms leave their input as it was."""

import dataclasses

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.base import find_backend
from nnc.compiler.pipeline import optimise
from nnc.compiler.training.step import Choice, training_step
from nnc.compiler.training.updates import UpdateRule
from nnc.ir import fingerprint
from nnc.ir.values import Kind, Value
from tests.formats.describe import describe
from tests.graph.helpers import results
from tests.graph.random_graphs import random_graph


def described(function):
    return list(fingerprint.describe(function.nodes, None, lambda v: (v.name, v.kind)))


def adam_step(function, clip_norm=None):
    choice, rule = Choice(cmd.adam(), None, ()), UpdateRule(clip_norm, 1, None)
    return training_step(function, function["loss"], choice, rule, None, None)


def test_a_function_cannot_be_changed():
    function = random_graph(0).graph.function()
    with pytest.raises(dataclasses.FrozenInstanceError):
        function.nodes = ()
    with pytest.raises(TypeError):
        function.outputs["other"] = function["x"]
    assert isinstance(function.nodes, tuple)


def test_a_function_does_not_follow_its_graph():
    graph = nnc.Graph()
    y = graph.add(cmd.relu(), [graph.input("x", 2)], "y")
    function = graph.function({"y": y})
    graph.rename(y, "z")
    graph.add(cmd.tanh(), [y])
    assert [type(value) for value in function.values.values()] == [Value, Value]
    assert [node.title for node in function.nodes] == ["node 'y'"]


@pytest.mark.parametrize("seed", range(8))
def test_a_graph_survives_the_round_trip_through_a_function(seed):
    graph, feed = random_graph(seed)
    copy = nnc.Graph.from_function(graph.function())
    assert describe(copy) == describe(graph)
    np.testing.assert_equal(results(copy.compile(), **feed), results(graph.compile(), **feed))


@pytest.mark.parametrize("seed", range(8))
def test_transforms_leave_their_input_unchanged(seed):
    function = random_graph(seed).graph.function()
    before = described(function)
    optimise(function, find_backend(None, "cpu"))
    adam_step(function, clip_norm=1.0)
    assert described(function) == before


def test_a_training_step_writes_each_value_once_and_its_aliases_last():
    function = random_graph(1).graph.function()
    step, operands = adam_step(function)
    written = [value for node in step.nodes for value in node.results]
    assert len(set(written)) == len(written)
    assert [value for node in step.updates for value in node.results] == list(step.aliases)
    assert {value.kind for value in step.aliases.values()} == {Kind.UPDATED}
    assert set(operands.state.values()) < set(step.aliases.values())
    assert not any(node.is_pure for node in step.updates)


def test_a_trainer_can_be_extended_and_differentiated_again():
    graph = nnc.Graph()
    x, w = graph.input("step", 2), graph.parameter("w", np.float32([1, 2]))
    y = graph.add(cmd.mul(), [x, w], "w/m")
    trainer = graph.minimize(graph.add(cmd.reduce_sum(), [y]), cmd.sgd(0.5))
    trainer.output("dx", *trainer.backward(y, [x]))
    assert trainer.compile().run({"step": [2, 4]})["dx"].tolist() == [1, 2]
    assert (graph.parameters["w"].tolist(), trainer.step) == ([0, 0], 1)


@pytest.mark.parametrize("command", [cmd.less(), cmd.equal(), cmd.greater_equal()])
def test_python_cannot_branch_on_a_comparison(command):
    graph = nnc.Graph()
    x = graph.input("x", ())
    condition = graph.add(command, [x, np.float32(0)], "c")
    assert x
    assert condition is graph["c"]
    for symbol in (condition, graph.add(cmd.logical_not(), ["c"]), graph.add(cmd.isnan(), [x])):
        with pytest.raises(nnc.GraphError, match="cannot branch"):
            bool(symbol)


def test_a_graph_with_comparisons_can_be_trained_saved_and_inspected(tmp_path):
    graph = nnc.Graph()
    x, w = graph.input("x", ("n", 2)), graph.parameter("w", np.float32([1, 2]))
    y = graph.output("y", graph.add(cmd.mul(), [x, w]))
    positive = graph.output("positive", graph.add(cmd.greater(), [y, np.float32(0)]))
    graph.add(cmd.logical_not(), [positive], {"like": positive})
    loss = graph.add(cmd.reduce_sum(), [graph.add(cmd.where(), [positive[:], y, x])], "loss")
    feed = {"x": np.float32([[1, -1], [2, 3]])}
    graph.output("dw", *graph.backward(loss, [w]))
    graph.output("loss")
    graph.prune()
    assert graph.producer(positive).operation is cmd.greater()
    graph.save(tmp_path / "g.yaml")
    for each in (graph, nnc.load(tmp_path / "g.yaml"), nnc.subgraph(graph, ["dw"])):
        assert each.compile().run(feed)["dw"].tolist() == [3, 3]
    assert "greater" in str(nnc.describe(graph))
    assert nnc.find_nan(graph, feed) is None
    for _ in range(2):
        model, _ = nnc.train(nnc.Recipe(graph, loss, cmd.sgd(0.25), feed), tmp_path / "run")
        assert model.parameters["w"].tolist() == [0.25, 1.25]
