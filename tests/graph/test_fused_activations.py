"""Every command that the compiler moves into a product computes the same there."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.commands.elementwise import Unary
from nnc.commands.framework.registry import registered
from tests.graph.helpers import noise, operations
from tests.targets import read

FUSIBLE = [d() for d in registered.values() if issubclass(d, Unary) and not d.parameters]
FUSIBLE += [cmd.gelu(), cmd.gelu("tanh"), cmd.leaky_relu(-0.3), cmd.elu(2), cmd.hard_sigmoid(0.1)]
FUSIBLE += [cmd.clamp(0, 6), cmd.clamp(min=-1), cmd.clamp(max=0)]


@pytest.mark.native
@pytest.mark.one_isa
@pytest.mark.parametrize("activation", FUSIBLE, ids=repr)
def test_activation_after_a_product(activation, target):
    rng = np.random.default_rng(0)
    # Small whole numbers, whose products are exact.
    x, w = (rng.integers(-2, 3, shape).astype(np.float32) for shape in [(5, 7), (7, 19)])
    graph = nnc.Graph()
    product = graph.add(cmd.gemm(), [graph.input("x", x.shape), graph.parameter("w", w)])
    graph.output("y", graph.add(activation, [product]))
    plan = target.compile(graph)
    assert operations(plan) == ["fused"]
    found = read(plan.run({"x": target.tensor(x)})["y"])
    np.testing.assert_array_equal(found, target.compute(activation, x @ w))


@pytest.mark.native
@pytest.mark.parametrize("activation", [cmd.relu(), cmd.tanh()], ids=repr)
@pytest.mark.parametrize("skip", [None, (2, 19, 6, 7), (1, 19, 1, 1), (2, 1, 6, 7)])
@pytest.mark.parametrize("biased", [False, True])
def test_additions_and_activation_after_a_depthwise_convolution(biased, skip, activation, target):
    graph, feed = nnc.Graph(), {"x": noise(2, 19, 6, 7)}
    x, w = graph.input("x", feed["x"].shape), graph.parameter("w", noise(19, 1, 3, 3))
    bias = graph.parameter("bias", noise(19)) if biased else None
    y = graph.add(cmd.convolution(padding=1, groups=19), [x, w, bias])
    if skip:
        feed["skip"] = noise(*skip, seed=1)
        y = graph.add(cmd.add(), [y, graph.input("skip", skip)])
    graph.output("y", graph.add(activation, [y]))
    found = target.compile(graph).run({name: target.tensor(x) for name, x in feed.items()})
    expected = graph.compile(backend="reference").run(feed)
    np.testing.assert_allclose(read(found["y"]), read(expected["y"]), atol=4e-6)
