"""State in graph files: declaring it, and saving it."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.formats.describe import describe
from tests.graph.decoders import cache_pairs, decoder

HEAD = "nnc: 1\ninputs: {x: {shape: [n]}}\n"
SUM = """
blocks:
  sum:
    states: {total: {shape: [n], update: ^}}
    nodes: [{cmd: add, in: [x, total]}]
"""


def history(graph, *feeds):
    session = graph.compile().session()
    return [session.run({"x": np.float32(x)})["y"].numpy().tolist() for x in feeds]


def test_a_state_is_read_before_its_update(load):
    graph = load(f"""{HEAD}states:
  total: {{shape: [n], init: 10, update: next}}
nodes: [{{cmd: add, in: [x, total], out: next}}]
outputs: [y: total]
""")
    assert history(graph, [1, 2], [3, 4], [0, 0]) == [[10, 10], [11, 12], [14, 16]]


@pytest.mark.parametrize(
    ("fields", "first"),
    [
        ("shape: [2]", [0, 0]),
        ("shape: [2], init: ones, dtype: i32", [1, 1]),
        ("shape: [2], data: -inf", [-np.inf, -np.inf]),
        ("shape: [past], data: [1, 2, 3]", [1, 2, 3]),
        ("shape: [past], from: prefix", [4, 5]),
        ("shape: [past], init: ones", []),
        ("shape: [2], init: uniform, low: 3, high: 3", [3, 3]),
    ],
)
def test_first_contents(load, fields, first):
    weights = {"prefix": np.float16([4, 5]), "s": np.float32([9, 9])}
    graph = load(f"nnc: 1\nstates: {{s: {{{fields}}}}}\noutputs: s", weights=weights)
    assert graph.compile().run()["s"].numpy().tolist() == first


def test_each_round_has_its_own_state(load):
    graph = load(f"{HEAD}{SUM}nodes: [{{block: sum, name: a, repeat: 2, out: y}}]\noutputs: y")
    assert list(graph.states) == ["a.0.total", "a.1.total"]
    assert history(graph, [1], [1], [1]) == [[1], [3], [6]]


@pytest.mark.parametrize("name", ["", "name: twin"])
def test_uses_that_share_weights_do_not_share_state(load, name):
    uses = (
        f"{{block: sum, out: h, {name}}}, {{block: sum, if: false}}, {{block: sum, out: y, {name}}}"
    )
    graph = load(f"{HEAD}{SUM}nodes: [{uses}]\noutputs: y")
    assert len(graph.states) == 2
    assert history(graph, [1], [1], [1]) == [[1], [3], [6]]


def test_a_size_that_a_block_names_is_known_before_the_block(load):
    graph = load(f"""{HEAD}constants: {{positions: {{data: [10, 20, 30, 40], dtype: f32}}}}
blocks:
  cache:
    states: {{seen: {{shape: [past], update: ^}}}}
    nodes: [{{cmd: concat, in: [seen, x]}}]
  layer: {{nodes: [{{block: cache, name: inner}}]}}
nodes:
  - {{view: slice, in: positions, index: "past:past + n"}}
  - {{block: layer, name: outer, out: y}}
outputs: y
""")
    assert list(graph.states) == ["outer.inner.seen"]
    assert history(graph, [0], [0, 0]) == [[10], [10, 20, 30]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("states: {s: {shape: [2], update: nothing}}", "3:34: unknown symbol"),
        ("states: {s: {shape: [n, 2], update: x}}", "3:37: state 's' is float32"),
        ("states: {s: {shape: [2], updates: x}}", "did you mean 'update'"),
        ("states: {s: {shape: [2], data: [1, 2, 3]}}", "must be one number or have shape"),
        ("states: {s: {shape: [2], data: 1, init: 1}}", "'data' or 'init', not both"),
        ("states: {s: {shape: [2], data: 0.5, dtype: i32}}", "int32 cannot hold"),
        ("states: {s: {shape: [2], from: w}}", "the weights do not hold 'w'"),
        ("states: {s: {shape: [2], std: 1}}", "unknown key 'std'"),
        ("states: {s: {shape: [n + 1]}}", "a whole number or a name"),
        ("states: {s: {}}", "'shape' is missing"),
        ("states: {x: {shape: [2]}}", "'x' is taken"),
        ("blocks: {b: {states: {x: {shape: 1}}}}\nnodes: [{block: b}]", "an input of the block"),
        ("blocks: {b: {states: {s: {}}}}\nnodes: [{block: b}]", "4:9: in block 'b', used here"),
    ],
)
def test_refusals(load, text, message):
    with pytest.raises(nnc.Error, match=message):
        load(f"{HEAD}{text}\noutputs: x")


def reloaded(graph, folder):
    graph.save(folder / "saved.yaml")
    copy = nnc.load(folder / "saved.yaml")
    assert describe(copy) == describe(graph)
    return copy


@pytest.mark.parametrize("carried", [False, True])
def test_a_saved_decoder_gives_the_same_logits(tmp_path, carried):
    graph = decoder(stateful=not carried)
    if carried:
        graph.carry(cache_pairs(graph))
    sessions = [each.compile().session() for each in (graph, reloaded(graph, tmp_path))]
    for ids in ([[1, 2, 3]], [[4]], [[5, 6]]):
        first, second = (each.run({"ids": np.array(ids)})["logits"] for each in sessions)
        assert np.array_equal(first, second)
    assert sessions[1].state["past.0.k"].shape == (1, 2, 6, 8)


def test_saving_keeps_every_kind_of_first_contents_and_update(tmp_path):
    graph = nnc.Graph()
    graph.add_state("large", ("past", 2), "float16", np.arange(40).reshape(20, 2))
    graph.add_state("__metadata__", (17,), value=np.arange(17))
    graph.add_state("empty", ("rows", 2), value=np.zeros((0, 2)))
    graph.add_state("null", (), "bool", True)
    graph.add_state("odd", (2,), value=np.uint32([0x7FC00001, 1 << 31]).view(np.float32))
    graph.add_state("a", (2,), "int64", [2**62 + 1, -1])
    graph.add_state("2", (2,), "int64", 7)
    graph.update("a", "2")
    graph.update("2", graph.add(cmd.neg(), ["a"]))
    graph.update("null", "null")
    session = reloaded(graph, tmp_path).compile().session()
    session.run()
    assert session.state["a"].numpy().tolist() == [7, 7]
    assert session.state["2"].numpy().tolist() == [-(2**62) - 1, 1]
