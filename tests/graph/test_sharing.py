"""A repeated node runs once, unless running it again could make a difference."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.graph.helpers import assert_same_bits, noise, operations, results


def twice(first, second):
    """The operations of a plan that returns what each function adds to a graph."""
    graph = nnc.Graph()
    x = graph.input("x", (4, 6))
    graph.output("first", first(graph, x))
    graph.output("second", second(graph, x))
    plan, feed = graph.compile(), {"x": noise(4, 6)}
    assert_same_bits(results(plan, **feed), results(graph.compile(optimize=False), **feed))
    return operations(plan)


def scaled_by(value, kind="constant"):
    def build(graph, x):
        factor = getattr(graph, kind)(f"factor{len(graph.symbols)}", np.float32(value))
        return graph.add(cmd.softmax(), [graph.add(cmd.mul(), [x[1:, ::2], factor])])

    return build


def test_repeats_of_views_and_of_equal_constants_are_shared():
    assert twice(scaled_by(2), scaled_by(2)) == ["slice", "mul", "softmax"]


@pytest.mark.parametrize(
    "builders",
    [
        (scaled_by(2), scaled_by(3)),
        (scaled_by(0.0), scaled_by(-0.0)),
        (scaled_by(2, "parameter"), scaled_by(2, "parameter")),
    ],
)
def test_operands_that_differ_or_may_come_to_are_not(builders):
    assert twice(*builders) == ["slice", "mul", "softmax", "mul", "softmax"]


def test_parameters_and_outputs_tell_nodes_apart():
    def converted(dtype):
        return lambda graph, x: graph.add(cmd.datatype_conversion(), [x], {"like": x, **dtype})

    assert len(twice(converted({"dtype": "float16"}), converted({"dtype": "int32"}))) == 2
    assert (
        len(twice(lambda g, x: g.add(cmd.softmax(0), [x]), lambda g, x: g.add(cmd.softmax(), [x])))
        == 2
    )


def test_shared_outputs_are_tensors_of_their_own():
    graph = nnc.Graph()
    x = graph.input("x", (3,))
    plan = graph.compile(outputs=[graph.add(cmd.softmax(), [x], name) for name in "ab"])
    a, b = plan.run({"x": noise(3)}).values()
    assert len(plan.nodes) == 1
    assert a.address != b.address
    assert np.array_equal(a.numpy(), b.numpy())


def test_random_nodes_each_draw_their_own():
    graph = nnc.Graph()
    x = graph.input("x", (200,))
    for name in "ab":
        graph.output(name, graph.add(cmd.dropout(training=True), [x]))
    drawn = results(graph.compile(), x=np.ones(200, np.float32))
    assert not np.array_equal(drawn["a"], drawn["b"])


def test_collectives_are_never_shared():
    def reduced(graph, x):
        return graph.add(cmd.comm_reduce(), [x])

    assert twice(reduced, reduced) == ["comm_reduce"] * 2
