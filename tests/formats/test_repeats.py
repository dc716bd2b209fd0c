"""The index of a repetition, and what repetitions collect."""

import numpy as np
import pytest

import nnc

HEAD = "nnc: 1\ninputs: {x: {shape: [n]}}\n"
STEP = "blocks: {step: {nodes: {cmd: add, in: [x, $index], out: h}, collect: [h, x]}}\n"


def run(graph):
    outputs = graph.compile().run({"x": np.float32([0, 10])})
    return [each.numpy().tolist() for each in outputs.values()]


def test_rounds_know_their_number_and_stack_what_they_collect(load):
    use = "{block: step, repeat: 3, from: 2, out: [y, after, before]}"
    graph = load(f"{HEAD}{STEP}nodes: {use}\noutputs: [y, after, before]")
    assert graph["after"].shape == (3, "n")
    assert run(graph) == [[9, 19], [[2, 12], [5, 15], [9, 19]], [[0, 10], [2, 12], [5, 15]]]


def test_the_index_works_in_shapes_names_counts_and_nested_uses(load):
    graph = load(f"""{HEAD}blocks:
  inner:
    arguments: outer
    parameters: {{"w${{outer}}_$index": {{shape: [$outer + 1, 2 * $index + 1], init: zeros}}}}
  outer: {{nodes: {{block: inner, outer: $index, repeat: $index + 1}}}}
nodes: {{block: outer, repeat: 2}}
outputs: []
""")
    shapes = {name: each.shape for name, each in graph.parameters.items()}
    assert shapes == {"0.0.w0_0": (1, 1), "1.0.w1_0": (2, 1), "1.1.w1_1": (2, 3)}


def test_declared_arguments_called_index_and_collect_keep_their_meaning(load):
    graph = load(f"""{HEAD}blocks:
  b: {{arguments: [index, collect], nodes: {{cmd: add, in: [x, x], alpha: $index, beta: $collect}}}}
nodes: {{block: b, repeat: 2, index: 2, collect: 1, out: y}}
outputs: y
""")
    assert run(graph) == [[0, 90]]


def test_a_skipped_block_may_mention_its_index(load):
    assert run(load(f"{HEAD}{STEP}nodes: {{block: step, repeat: 0, out: y}}\noutputs: y")) == [
        [0, 10]
    ]


GROWING = "blocks: {b: {nodes: {cmd: set, out: {name: z, shape: $index}}, collect: z}}\n"
NESTED = """blocks:
  a: {nodes: {cmd: add, in: [x, $index]}}
  b: {nodes: {block: a, repeat: 1000 + $index}}
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (STEP + "nodes: {block: step}", "only a block that is used with 'repeat' has one"),
        (STEP + "nodes: {block: step, repeat: 0, out: [y, h]}", "skipped, so it collects nothing"),
        (STEP + "nodes: {block: step, repeat: 1, out: [a, b, c, d]}", "at most 3 outputs"),
        (GROWING + "nodes: {block: b, repeat: 2, out: [y, all]}", "4:8: collect: "),
        (STEP + "nodes: {block: step, repeat: 999999}", "8,000,000 values"),
        (STEP + "nodes: {block: step, repeat: 99999999999999999999}", "1,000,000 nodes"),
        (NESTED + "nodes: {block: b, repeat: 1, from: 1000000}", "1,000,000 nodes"),
        ("blocks: {b: {collect: [x, x, x]}}\nnodes: {block: b, repeat: 300000}", "1,000,000 nodes"),
    ],
)
def test_refusals(load, text, message):
    with pytest.raises(nnc.Error, match=message):
        load(f"{HEAD}{text}\noutputs: []")
