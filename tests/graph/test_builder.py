"""What is checked when a symbol or node is added, and what views of symbols show."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.graph.helpers import noise, results


@pytest.fixture
def graph():
    graph = nnc.Graph()
    graph.input("x", ("n", 4))
    graph.parameter("w", noise(3, 4))
    graph.constant("c", noise(2))
    return graph


REFUSALS = [
    (lambda g: g.add(cmd.gemm(), ["x", "w"], "y"), "node 'y': gemm: the inner sizes"),
    (lambda g: g.add(cmd.add(), ["x"]), "node 0: add: operand b"),
    (lambda g: g.add(cmd.add(), ["x", np.zeros(4)]), "b must be float32 like a, found float64"),
    (lambda g: g.add(cmd.relu, ["x"]), "expected a command"),
    (lambda g: g.add(cmd.relu(), g["x"]), "inputs must be a list"),
    (lambda g: g.add(cmd.relu(), ["ww"]), "did you mean 'w'"),
    (lambda g: g.add(cmd.relu(), ["x"], "w"), "the name 'w' is taken"),
    (lambda g: g.add(cmd.data_transfer(), ["x", "x"], ["y", "y"]), "written once"),
    (lambda g: g.add(cmd.relu(), [nnc.Graph().input("x", (1,))]), "another graph"),
    (lambda g: g.add(cmd.set(), out="y"), "the shape of y cannot be inferred"),
    (lambda g: g.add(cmd.set(), out={"shape": ["m"]}), "unknown dimension 'm'"),
    (lambda g: g.add(cmd.relu(), ["w"], {"like": "c"}), r"y must have shape \[3, 4\]"),
    (lambda g: g.input("y", ("2*n",)), "a whole number or a name"),
    (lambda g: g.parameter("", [1.0]), "a name must be text"),
    (lambda g: g.output("w", "x"), "the name 'w' is taken"),
    (lambda g: g.assign("c", noise(2)), "'c' is no parameter"),
    (lambda g: g.assign("w", noise(4, 3)), r"must have shape \[3, 4\]"),
    (lambda g: g["w"].reshape(5, -1), "cannot reshape"),
    (lambda g: g["w"].permute(0, 0), "an axis twice"),
    (lambda g: g["w"][3], "out of range"),
    (lambda g: g["w"].view((2, 2), 9), "reaches elements 9 to 12"),
    (lambda g: g["x"].view((2, 2), (0, 0, 0)), "one index for each"),
    (lambda g: g["x"].view((2, 2), 0, (1,)), "do not match shape"),
    (lambda g: g.compile(), "nothing to compute"),
    (lambda g: g.select_parameters("v*"), r"no parameter matches 'v\*'"),
    (lambda g: g.select_parameters("w", exclude="c"), "no parameter matches 'c'"),
    (lambda g: g.select_parameters(["w"]), "a pattern must be text"),
]


@pytest.mark.parametrize(("attempt", "message"), REFUSALS, ids=[text for _, text in REFUSALS])
def test_a_refusal_changes_nothing(graph, attempt, message):
    with pytest.raises(nnc.Error, match=message):
        attempt(graph)
    assert (list(graph), graph.nodes, dict(graph.outputs)) == (["x", "w", "c"], (), {})
    assert np.array_equal(graph.parameters["w"], noise(3, 4))


def test_shapes_are_arithmetic_on_named_dimensions():
    graph = nnc.Graph()
    x = graph.input("x", ("n", 2, "h"))
    y = graph.add(cmd.convolution(), [x, graph.parameter("w", noise(5, 2, 3))])
    assert y.shape == ("n", 5, "h - 2")
    assert y.reshape("n", -1).shape == ("n", "5*h - 10")


def test_parameters_are_read_only_copies():
    graph, value = nnc.Graph(), noise(3)
    graph.parameter("w", value)
    value[:] = 0
    assert np.array_equal(graph.parameters["w"], noise(3))
    assert not graph.parameters["w"].writable


def test_parameters_are_selected_by_pattern_in_the_graphs_order():
    graph = nnc.Graph()
    names = ["conv.weight", "layer[0].bias", "fc.weight", "fc.bias"]
    for name in names:
        graph.parameter(name, [0.0])

    def selected(*patterns, **options):
        return [symbol.name for symbol in graph.select_parameters(*patterns, **options)]

    assert selected("fc.*", "*.weight") == ["conv.weight", "fc.weight", "fc.bias"]
    assert selected("*", exclude=["*.bias", "conv*"]) == ["fc.weight"]
    assert selected(exclude="fc.*") == names[:2]
    assert selected("layer[0].bias") == ["layer[0].bias"]


@pytest.mark.one_isa
def test_views_refer_to_row_major_order_whatever_the_real_layout(target):
    graph, x, w = nnc.Graph(), noise(2, 3, 4, 5), noise(6, 3, 1, 1)
    y = graph.add(cmd.convolution(), [graph.input("x", ("n", 3, 4, 5)), graph.parameter("w", w)])
    views = {
        "flat": lambda y: y.reshape(2, -1),
        "turned": lambda y: y.permute(3, 0, 2, 1)[::-2, 1],
        "window": lambda y: y.view((3, 7), 11, (20, 3)),
        "corner": lambda y: y.view((1, 2, 2, 2), (1, 3, 1, 2)),
    }
    for name, view in views.items():
        graph.output(name, view(y))
    graph.output("y", graph.add(cmd.data_transfer(), [y]))
    found = results(target.compile(graph), x=np.asfortranarray(x))
    for name, view in views.items():
        assert np.array_equal(found[name], view(nnc.tensor(found["y"]))), name


def test_renaming_and_pruning():
    graph = nnc.Graph()
    x, spare = graph.input("x", (2,)), graph.parameter("spare", noise(2))
    kept = graph.add(cmd.relu(), [x], out="old")
    graph.add(cmd.add(), [kept, spare], out="unused")
    graph.rename("old", "new")
    graph.output("y", graph.add(cmd.scalar_mul(2), ["new"], out="y"))
    for symbol, name in (("x", "z"), ("y", "z"), ("new", "spare")):
        with pytest.raises(nnc.GraphError):
            graph.rename(symbol, name)
    graph.prune()
    assert (set(graph), len(graph.parameters)) == ({"x", "new", "y"}, 0)
    assert graph.producer(kept).inputs == (x,)
    assert graph.compile().run({"x": [-1.0, 3.0]})["y"].numpy().tolist() == [0, 6]


def test_named_sizes_must_be_the_graphs_own():
    graph = nnc.Graph()
    x = graph.input("x", ("n",))
    with pytest.raises(nnc.ShapeError, match="unknown dimension 'm'"):
        graph.add(cmd.set("m + 1"), [], {"shape": ()})
    assert nnc.zeros(4)[: x.shape[0]].graph is graph
    with pytest.raises(nnc.ParameterError, match="only a graph"):
        nnc.cmd_exec(cmd.set("n"), [], [nnc.zeros(1)])
