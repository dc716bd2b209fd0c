"""A graph refuses what was computed from a parameter outside it, whose gradient would be lost."""

import numpy as np
import pytest

import nnc
from nnc import nn


def summed_in_place(p):
    total = nnc.zeros(())
    total += (p * p).sum()
    return total


@pytest.mark.parametrize(
    "penalty",
    [
        lambda p: (p**2).sum(),
        lambda p: 0.5 * nnc.abs(p).mean() + 1,
        lambda p: (p.T @ nnc.ones(2))[0],
        lambda p: (p - nnc.ones(3)).reshape(-1)[1],
        summed_in_place,
    ],
)
def test_an_expression_of_parameters_alone_does_not_become_a_constant(penalty):
    graph, layer = nnc.Graph(), nn.Linear(3, 2)
    loss = layer(graph.input("x", (4, 3))).sum()
    with pytest.raises(nnc.GraphError, match="computed from a parameter outside the graph"):
        loss + penalty(layer.weight)
    graph.output("detached", loss * 0 + penalty(layer.weight).detach())
    layer.weight.trainable = False
    graph.output("frozen", loss * 0 + penalty(layer.weight))
    found = [y.item() for y in graph(np.ones((4, 3), np.float32))]
    assert found == [penalty(layer.weight).item()] * 2
