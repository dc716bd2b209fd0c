"""Tensors, commands and graphs travel to other processes."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import nnc
from nnc import cmd, schedules
from tests.formats.describe import describe
from tests.graph.helpers import results
from tests.graph.random_graphs import random_graph
from tests.promises.process import PATIENCE_SECONDS


def copied(value):
    return pickle.loads(pickle.dumps(value))


def run(graph, feed):
    return graph.compile().run(feed)


def test_a_spawned_worker_computes_and_refuses():
    graph, feed = random_graph(1)
    x = nnc.tensor([[1, -2], [-3, 4]], "bfloat16").permute(1, 0)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        outputs = pool.submit(run, graph, feed).result(PATIENCE_SECONDS)
        y = pool.submit(cmd.relu(), x).result(PATIENCE_SECONDS)
        error = pool.submit(cmd.softmax, axis="last").exception(PATIENCE_SECONDS)
    assert outputs["loss"].item() == run(graph, feed)["loss"].item()
    assert (y.tolist(), y.dtype) == ([[1, 0], [0, 4]], "bfloat16")
    assert (type(error), error.parameter) == (nnc.ParameterError, "axis")


@pytest.mark.parametrize("seed", range(4))
def test_a_copy_is_the_same_graph_with_parameters_of_its_own(seed):
    graph, feed = random_graph(seed)
    graph.backward("loss", ["x"])
    expected = results(graph.compile(), **feed)
    copy = copied(graph)
    assert describe(copy) == describe(graph)
    assert not any(value.writable for value in copy.parameters.values())
    plan = copy.compile()
    np.testing.assert_equal(results(plan, **feed), expected)
    for name, value in copy.parameters.items():
        copy.assign(name, value.numpy() + 1)
    assert results(plan, **feed)["loss"] != expected["loss"]
    np.testing.assert_equal(results(graph.compile(), **feed), expected)


@pytest.mark.parametrize("decay", [schedules.cosine(5), schedules.step(1)])
def test_a_copied_trainer_takes_the_same_steps(decay):
    graph, feed = random_graph(2)
    trainer = graph.minimize("loss", cmd.adam(rate=0.1), schedule=schedules.warmup(1, decay))
    run(trainer, feed)
    model, copy = copied((graph, trainer))
    for each in (trainer, copy, trainer, copy):
        run(each, feed)
    assert copy.step == 3
    assert describe(model) == describe(graph)


def test_a_long_chain_needs_no_deep_recursion():
    graph = nnc.Graph()
    x = graph.input("x", 2)
    for _ in range(3000):
        x = graph.add(cmd.tanh(), [x])
    assert len(copied(x).graph.nodes) == 3000


def test_a_plan_says_what_to_pickle_instead():
    with pytest.raises(nnc.GraphError, match="pickle its graph"):
        pickle.dumps(random_graph(0).graph.compile())
