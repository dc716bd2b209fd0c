"""Branches and loops in graph files, and in descriptions, profiles and the search for NaN."""

import jsonschema
import numpy as np
import pytest
import yaml

import nnc
from nnc import nn
from nnc.ir import fingerprint
from tests.control.programs import random_program, results, traced

TEXT = """
nnc: 1
blocks:
  below: {arguments: [bound], inputs: [x, y], nodes: [{cmd: less, in: [x, $bound]}]}
  grow: {inputs: [x, y], nodes: [{cmd: mul, in: [x, y]}], collect: x}
  negate: {nodes: [{cmd: neg}]}
  scale:
    parameters: {w: {shape: [], init: 3}}
    nodes: [{cmd: mul, in: [x, w]}]
  total:
    inputs: [sum, row]
    nodes: [{cmd: add, in: [sum, row], out: new}]
    collect: new
inputs:
  x: {shape: []}
  y: {shape: []}
  i: {shape: [], dtype: int32}
nodes:
  - {while: {block: below, bound: 10}, do: grow, in: [x, y], max_rounds: 2*2, out: [big, steps]}
  - {scan: total, in: 0.0, over: steps, reverse: true, out: [null, sums]}
  - {case: i, branches: [negate, {block: scale, name: s}], in: big, out: chosen}
  - {cond: i, then: negate, out: signed}
outputs: [big, sums, chosen, signed]
"""


def load(tmp_path, text):
    (tmp_path / "graph.yaml").write_text(text)
    return nnc.load(tmp_path / "graph.yaml")


def digest(graph):
    return fingerprint.digest(fingerprint.describe(graph.function().nodes, None))


def test_a_file_that_was_written_by_hand(tmp_path):
    graph = load(tmp_path, TEXT)
    jsonschema.Draft7Validator(nnc.schema()).validate(yaml.safe_load(TEXT))
    assert list(graph.parameters) == ["s.w"]
    found = [[y.tolist() for y in graph(2, 3, i)] for i in (-1, 0, 1)]
    assert found == [[18, [8, 6, 0, 0], *last] for last in ([18, -18], [-18, -18], [54, -54])]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("do: grow", "do: grew", r":19:\d+: unknown block 'grew'"),
        ("do: grow, ", "", r":19:\d+: the key 'do' is missing"),
        ("max_rounds: 2*2, ", "", r":19:\d+: .*needs max_rounds"),
        ("max_rounds: 2*2", "max_rounds: n", r":19:\d+: unknown dimension 'n'"),
        ("max_rounds: 2*2", "max_round: 4", r":19:\d+: unknown key 'max_round'"),
        ("name: s}", "repeat: 2}", r":21:\d+: the body of a branch or a loop takes no 'repeat'"),
        ("in: [x, w]", "in: [x, v]", r":9:\d+: unknown symbol.*\n.*:21:\d+: in block 'scale'"),
        ("case: i", "case: x", r":21:\d+: case: the index must be a whole number"),
        ("negate: {", "negate: {states: {s: {shape: []}}, ", "cannot declare states"),
        ("negate: {", "negate: {collect: x, ", "only the body of a loop can collect"),
    ],
)
def test_a_mistake_is_reported_with_its_place(tmp_path, old, new, message):
    with pytest.raises(nnc.Error, match=message):
        load(tmp_path, TEXT.replace(old, new))


@pytest.mark.parametrize("seed", [2, 5])
def test_a_saved_graph_with_its_gradients_loads_as_the_same(tmp_path, seed):
    function, arrays = random_program(seed)
    graph = traced(function, *arrays, gradients=True)
    graph.save(tmp_path / "graph.yaml")
    loaded = nnc.load(tmp_path / "graph.yaml")
    assert digest(loaded) == digest(graph)
    for found, expected in zip(
        *(results(g.compile(), *arrays) for g in (loaded, graph)), strict=True
    ):
        np.testing.assert_array_equal(found, expected)


def test_odd_names_and_named_sizes_survive_in_a_block(tmp_path):
    graph = nnc.Graph()
    xs, odd = graph.input("$xs", ("n",)), graph.parameter("/$2", np.float32(2))

    def body(h, x):
        return graph.add(nnc.cmd.add(), [h * odd, x / xs.shape[0]], "^"), h

    graph.output("y", nnc.scan(body, 0.0, xs)[0])
    graph.save(tmp_path / "graph.yaml")
    assert nnc.load(tmp_path / "graph.yaml")([2, 4]).item() == 4


def looping_layer():
    graph, layer = nnc.Graph(), nn.Linear(8, 8, bias=False)

    def body(h, x):
        return nnc.cond(x > 0, layer, nnc.negative, h), None

    graph.output("y", nnc.scan(body, graph.input("h", (2, 8)), graph.input("xs", (5,)))[0])
    return graph


def test_a_description_and_its_drawing_go_inside_bodies():
    described = nnc.describe(looping_layer())
    (loop,) = described.nodes
    product = loop.bodies[0].nodes[-1].bodies[1].nodes[-1]
    assert (product.command, product.weights, product.flops) == ("gemm", ("weight",), 256)
    assert (described.parameters, described.flops) == (64, 5 * (256 + 1))
    assert "gemm" in described.table()
    assert described.dot().count("subgraph cluster") == 3


def test_a_profile_counts_how_often_each_node_ran():
    feed = {"xs": np.array([1, -1, 1, 1, -1], np.float32)}
    profile = nnc.profile(looping_layer(), feed, runs=1)
    calls = {node.command: (node.calls, len(node.inside)) for node in profile.nodes}
    assert (calls["gemm"], calls["neg"], calls["scan"]) == ((3, 2), (2, 2), (1, 0))
    assert "(3 times)" in profile.table()


def test_the_search_for_nan_names_the_round():
    def function(x):
        return nnc.scan(lambda h, _: (nnc.exp(h), h - h), x, length=9)[1]

    found = nnc.find_nan(traced(function, np.ones(2, np.float32)), {"x0": np.ones(2, np.float32)})
    assert (found.command, found.count) == ("sub", 2)
    assert found.inside[0].endswith("round 4")
    assert found.infinity.startswith("ewexp")
