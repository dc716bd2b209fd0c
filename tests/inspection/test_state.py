"""The tools that look at graphs, on graphs with state."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.cli import main
from tests.graph.decoders import DEPTH, HEADS, decoder


def counter(first=None):
    """Reads one row of a table in each run, and would pass its end in the fourth."""
    graph = nnc.Graph()
    position = graph.add_state("position", (1,), "int64", first)
    table = graph.constant("table", np.float32([1, 2, 3]))
    graph.output("row", graph.add(cmd.index_select(), [table, position]))
    graph.update(position, graph.add(cmd.add(), [position, graph.constant("one", [1])], "next"))
    return graph


def attention_flops(report):
    return sum(node.flops for node in report.nodes if "attention" in node.command)


def test_a_description_lists_states_apart_from_inputs_and_outputs():
    found = nnc.describe(counter())
    assert (dict(found.inputs), list(found.outputs)) == ({}, ["row"])
    assert (list(found.states), found.updates) == (["position"], {"position": "next"})
    assert found.table().splitlines()[1].split()[:4] == ["position", "state,", "then", "next"]
    assert "state0 -> node0 " in found.dot()
    assert 'node1 -> state0 [label="int64[1]", style=dashed' in found.dot()


def test_an_update_that_is_not_in_place_is_no_output():
    graph = nnc.Graph()
    state = graph.add_state("state", (2, 2))
    graph.update(state, graph.add(cmd.gemm(), [state, state]))
    found = nnc.describe(graph)
    assert (found.outputs, found.updates) == ({}, {"state": found.nodes[0].name})
    assert found.nodes[0].name.startswith("gemm")


@pytest.mark.parametrize("tool", [nnc.describe, lambda *a, **k: nnc.profile(*a, runs=1, **k)])
def test_a_cache_is_empty_unless_its_size_is_given(tool):
    plan = decoder(layers=1).compile()
    new, long = tool(plan), tool(plan, sizes={"past": 300})
    assert (new.sizes, long.sizes["past"]) == ({"batch": 1, "length": 1, "past": 0}, 300)
    assert attention_flops(long) == 301 * attention_flops(new) >= 301 * 4 * HEADS * DEPTH
    with pytest.raises(nnc.ShapeError, match="no input or state has a dimension 'pats'"):
        tool(plan, sizes={"pats": 1})


def test_first_contents_give_the_default_size_but_do_not_fix_it():
    graph = nnc.Graph()
    seen = graph.add_state("seen", ("past", "width"), value=np.ones((3, 2)))
    graph.update(seen, graph.add(cmd.concat(), [seen, graph.input("x", ("n", "width"))]))
    for sizes, shape in (({}, (4, 2)), ({"past": 10}, (11, 2))):
        (append,) = nnc.profile(graph, sizes=sizes, runs=1).nodes
        assert (append.output.shape, append.moved_bytes) == (shape, 2 * 8)


def test_every_profiled_run_starts_from_the_same_state():
    plan = counter(first=2).compile()
    assert plan.executor.overwrites_state
    assert len(nnc.profile(plan, runs=5).stamps) == 5


def test_nan_is_found_in_first_contents_and_in_updates():
    def found(first, x):
        graph = nnc.Graph()
        seen = graph.add_state("seen", (2, "past"), value=first)
        root = graph.add(cmd.ewsqrt(), [graph.input("x", (2, 1))], "root")
        longer = graph.add(cmd.concat(axis=1), [seen, root], "longer")
        graph.update(seen, longer)
        graph.output("y", graph.add(cmd.ewlog(), [longer], "log"))
        nan = nnc.find_nan(graph, {"x": np.float32(x)})
        return nan and (nan.kind, nan.name, nan.index)

    assert found([[1], [1]], [[1], [1]]) is None
    assert found([[1], [np.nan]], [[1], [1]]) == ("state", "seen", (1, 0))
    assert found([[1], [1]], [[1], [-1]]) == ("node", "root", (1, 0))
    assert found([[1, -1], [1, 1]], [[1], [1]]) == ("node", "log", (0, 1))


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    graph = decoder(layers=1)
    graph.save("first.yaml")
    np.save("ids.npy", ids := np.array([[1, 2]]))

    def printed(line):
        assert main(line.split()) == 0
        return capsys.readouterr().out

    printed("convert first.yaml g.yaml")
    assert "  state  past.0.k: float32[batch, 2, past, 8]\n" in printed("check g.yaml")
    assert "past=0" in printed("show g.yaml")
    assert "past=100" in printed("profile g.yaml --size past=100 --runs 1")
    printed("run g.yaml --input ids=ids.npy --find-nan --output out.npz")
    with np.load("out.npz") as outputs:
        assert list(outputs) == ["logits"]
        assert np.array_equal(outputs["logits"], graph.compile().run({"ids": ids})["logits"])
