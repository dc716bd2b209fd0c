"""Intermediate tensors, and the search for the first NaN."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.cli import main
from tests.graph.helpers import batch, classifier, copies, same


def logarithm(dtype="float32"):
    """A graph in which a negative x makes a NaN that does not reach the output."""
    graph = nnc.Graph()
    x, w = graph.input("x", (2, "n"), dtype), graph.parameter("w", nnc.full((), 2, dtype))
    scaled = graph.add(cmd.mul(), [x, w], "scaled")
    logs = graph.add(cmd.ewlog(), [scaled.permute(1, 0)], "logs")
    graph.output("y", graph.add(cmd.isinf(), [graph.add(cmd.sub(), [logs, logs[0]], "gap")]))
    return graph


@pytest.mark.one_isa
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_first_node_to_make_one_is_named(dtype, target):
    plan = target.compile(logarithm(dtype), optimize=False)
    assert nnc.find_nan(plan, {"x": [[1, 2, 3], [4, 5, 6]]}) is None
    found = nnc.find_nan(plan, {"x": [[1, 2, -3], [4, -5, 6]]})
    assert str(found) == "node 'logs': ewlog makes the first NaN, at [1, 1] and 1 more"


def test_an_infinity_is_traced_to_where_it_began():
    found = nnc.find_nan(logarithm(), {"x": [[3e38, 1], [1, 1]]})
    assert (found.name, found.index, found.infinity) == ("gap", (0, 0), "scaled")


def test_an_input_or_weight_that_had_one_is_named():
    graph = logarithm()
    assert str(nnc.find_nan(graph, {"x": [[1], [np.nan]]})) == "input 'x' holds NaN at [1, 0]"
    graph.assign("w", np.float32("nan"))
    assert nnc.find_nan(graph, {"x": [[1], [1]]}).kind == "parameter"
    with pytest.raises(nnc.GraphError, match="input 'x' is missing"):
        nnc.find_nan(graph)


def test_a_trainers_updates_are_searched_but_not_kept():
    graph = classifier()
    graph.assign("fc.weight", np.zeros((3, 64), np.float32))
    before = copies(graph.parameters)
    found = nnc.find_nan(graph.minimize("loss", cmd.adam(epsilon=0)), batch())
    assert (found.name, found.command) == ("conv.weight", "adam")
    assert same(before, copies(graph.parameters))


def test_the_command_line_fetches_symbols_and_stops_at_a_nan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    logarithm().save("g.yaml")
    np.save("x.npy", [[1], [-1]])
    run = ["run", "g.yaml", "--input", "x=x.npy", "--output", "out.npz"]
    assert main([*run, "--find-nan"]) == 1
    assert capsys.readouterr().err.startswith("g.yaml: node 'logs': ewlog makes the first NaN")
    assert main([*run, "--fetch", "scald"]) == 1
    assert "did you mean 'scaled'" in capsys.readouterr().err
    assert not (tmp_path / "out.npz").exists()
    assert main([*run, "--find-nan", "--fetch", "scaled", "w"]) == 0
    with np.load("out.npz") as saved:
        assert {name: saved[name].tolist() for name in saved} == {"scaled": [[2], [-2]], "w": 2}
