"""Properties that hold for any graph."""

import numpy as np
import pytest

import nnc
from tests.graph.helpers import assert_same_bits, results
from tests.graph.random_graphs import random_elementwise_graph, random_graph
from tests.targets import REFERENCE


def differentiated(seed):
    graph, feed = random_graph(seed)
    names = ["x", *graph.parameters]
    for name, gradient in zip(names, graph.backward("loss", names), strict=True):
        graph.output(f"d{name}", gradient)
    return graph, feed


def assert_agree(found, expected):
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, 1e-9, 1e-10, err_msg=name, strict=True)


@pytest.mark.one_isa
@pytest.mark.parametrize("seed", range(4))
def test_every_target_agrees_with_the_plain_reference(seed, target):
    graph, feed = differentiated(seed)
    expected = results(REFERENCE.compile(graph, optimize=False), **feed)
    assert_agree(results(target.compile(graph), **feed), expected)


@pytest.mark.parametrize("seed", range(4, 44))
def test_optimising_changes_no_answer(seed):
    for graph, feed in (random_graph(seed), differentiated(seed)):
        expected = results(REFERENCE.compile(graph, optimize=False), **feed)
        for optimize in (False, True):
            assert_agree(results(graph.compile(optimize=optimize), **feed), expected)


@pytest.mark.native
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "int32"])
def test_optimising_changes_no_bit_of_elementwise_work(dtype, target):
    for seed in range(6):
        graph, feed = random_elementwise_graph(seed + 10 * len(target.backend), dtype)
        plain, optimised = (target.compile(graph, optimize=flag) for flag in (False, True))
        assert_same_bits(results(optimised, **feed), results(plain, **feed))


@pytest.mark.parametrize("seed", range(100, 140))
def test_gradients_match_finite_differences(seed):
    graph, feed = differentiated(seed)
    gradients, plan = results(graph.compile(), **feed), graph.compile(outputs="loss")
    rng, step = np.random.default_rng(seed), 1e-6

    def loss_at(name, value):
        if name == "x":
            return plan.run({"x": value})["loss"].item()
        graph.assign(name, value)
        return plan.run(feed)["loss"].item()

    for name, value in {**feed, **{k: w.numpy() for k, w in graph.parameters.items()}}.items():
        direction = rng.standard_normal(value.shape)
        above, below, _ = (loss_at(name, value + k * step * direction) for k in (1, -1, 0))
        slope = np.vdot(gradients[f"d{name}"], direction)
        assert slope == pytest.approx((above - below) / (2 * step), rel=1e-6, abs=1e-7), name


@pytest.mark.parametrize("seed", range(200, 212))
def test_backward_nodes_survive_saving(seed, tmp_path):
    graph, feed = differentiated(seed)
    graph.save(tmp_path / "graph.yaml")
    loaded = nnc.load(tmp_path / "graph.yaml")
    assert_agree(results(loaded.compile(), **feed), results(graph.compile(), **feed))
