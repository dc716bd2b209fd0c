"""Arguments of a whole file, and arithmetic on them."""

from typing import Annotated

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.cli import main
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import Count, one_of
from nnc.formats.yaml.syntax import _with_arithmetic

FILE = """
nnc: 1
arguments: [width: 4, half: $width // 2, layers: 2, op: relu, dtype: f32]
inputs: {x: {shape: [batch, $width], dtype: $dtype}}
blocks:
  layer:
    arguments: [rows: $width]
    parameters: {w: {shape: [$rows, $width], dtype: $dtype, init: "div(1, $width)"}}
    nodes: [{cmd: gemm, in: [x, w]}, {cmd: $op}]
nodes:
  - {block: layer, name: layers, repeat: $layers - 1}
  - {view: reshape, shape: [batch, $width // $half, $half]}
  - {cmd: softmax, axis: $half // $half + 1}
  - {view: slice, index: ":, $half // $half", out: y}
outputs: y
"""


def test_defaults(load):
    graph = load(FILE)
    assert graph.parameters["layers.0.w"].numpy().tolist() == [[0.25] * 4] * 4
    assert [node.operation for node in graph.nodes][1:4:2] == [cmd.relu(), cmd.softmax(axis=2)]
    assert str(graph["y"].spec) == "float32[batch, 2]"


def test_given_values_reach_shapes_parameters_counts_and_other_defaults(load):
    given = {"width": np.int64(10), "layers": 4, "op": "tanh", "dtype": np.dtype("float64")}
    graph = load(FILE, arguments=given)
    assert [each.shape for each in graph.parameters.values()] == [(10, 10)] * 3
    assert graph.nodes[1].operation is cmd.tanh()
    assert str(graph["y"].spec) == "float64[batch, 5]"


def test_a_blocks_own_argument_hides_that_of_the_file(load):
    text = """
        nnc: 1
        arguments: {alpha: 2, beta: 3}
        inputs: {x: {shape: 1}}
        blocks: {b: {arguments: alpha, nodes: {cmd: add, in: [x, x], alpha: $alpha, beta: $beta}}}
        nodes: {block: b, alpha: 5 * $alpha}
        outputs: []
    """
    assert load(text).nodes[0].operation is cmd.add(alpha=10, beta=3)


def test_lists_mappings_flags_and_paths(load, tmp_path):
    np.savez(tmp_path / "w.npz", w=np.float32([1, 2]))
    text = """
        nnc: 1
        arguments: [file, shape, node, wanted]
        weights: $file
        inputs: {x: {shape: $shape}}
        blocks: {b: {nodes: [$node]}}
        nodes: [{block: b, if: $wanted}, {cmd: add, in: [^, w]}]
        outputs: []
    """
    given = {"file": tmp_path / "w.npz", "shape": ("n", 2), "node": {"cmd": "neg"}, "wanted": True}
    graph = load(text, arguments=given)
    assert (graph["x"].shape, graph.nodes[0].operation) == (("n", 2), cmd.neg())


@pytest.mark.parametrize("name", ["$other", "007", "null", "a: [b]", "1 + 1", "$$"])
def test_given_text_stays_text(load, name):
    text = "nnc: 1\narguments: [name, other: 1]\ninputs: {$name: {shape: 1}}\noutputs: [$name]"
    assert list(load(text, arguments={"name": name}).outputs) == [name]


def test_without_arguments_a_dollar_sign_is_part_of_a_name(load):
    graph = load("""
        nnc: 1
        inputs: {$y: {shape: 1}, $$: {shape: 1}}
        blocks: {b: {arguments: [w: $$], nodes: {cmd: neg, out: $w}}}
        nodes: [{cmd: add, in: [$y, $$], out: "${z}"}, {block: b, name: b}]
        outputs: ["${z}", b.$$]
    """)
    assert (list(graph.inputs), list(graph.outputs)) == (["$y", "$$"], ["${z}", "b.$$"])


def test_a_parameter_that_takes_text_is_not_computed():
    class tagged(Forward):  # noqa: N801
        tag: Annotated[str, one_of("2-1")]
        times: Count

    command = _with_arithmetic(tagged, {"tag": "2-1", "times": "2-1"})
    assert (command.tag, command.times) == ("2-1", 1)


def doubling(template):
    return "arguments:\n  a0: x" + "".join(f"\n  a{n + 1}: {template.format(n)}" for n in range(30))


def nested():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"widht": 1}, "g.yaml:2:12: unknown argument 'widht'; did you mean 'width'"),
        ({"layers": 0}, "10:42: expected a whole number, 0 or more, found '0 - 1'"),
        ({"layers": 10**7}, "limited to 1,000,000 nodes"),
        ({"width": 10**5000}, "at most 64 bits"),
        ({"width": object()}, "the argument 'width' must be"),
        ({"width": nested()}, "nesting is limited"),
        ({"width": "__import__('os')"}, "expected a size"),
        ({"op": "rleu"}, "2:53: unknown command 'rleu'"),
        ([1], "arguments must be a mapping"),
    ],
    ids=range(9),
)
def test_bad_values(load, given, message):
    with pytest.raises(nnc.Error, match=message):
        load(FILE, arguments=given)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arguments: [a]", "'a' has no default"),
        ("arguments: {a: $b, b: 1}", "unknown argument 'b'"),
        ("arguments: {a: 1}\nseed: $b", "3:7: unknown argument 'b'"),
        ("arguments: {a-b: 1}", "ASCII letters"),
        (doubling("[$a{0}, $a{0}]"), "limited to 8,000,000 values"),
        (doubling("$a{0}$a{0}"), "limited to 1024 characters"),
    ],
    ids=range(6),
)
def test_bad_declarations(load, text, message):
    with pytest.raises(nnc.Error, match=message):
        load(f"nnc: 1\n{text}\noutputs: []")


def test_files_that_take_no_arguments_refuse_them(load):
    with pytest.raises(nnc.ParameterError, match="unknown argument 'a': the file declares none"):
        load("nnc: 1\noutputs: []", arguments={"a": 1})
    with pytest.raises(nnc.ParameterError, match="an ONNX model has no arguments"):
        nnc.load("model.onnx", arguments={"a": 1})


@pytest.mark.parametrize(
    "line", ["check", "show", "profile --runs 1", "run --input x=x.npy", "convert"]
)
def test_set_on_the_command_line(load, line, capsys):
    load(FILE)
    np.save("x.npy", np.zeros((1, 14), np.float32))
    command, *options = line.split()
    files = ["g.yaml", "out.yaml"][: 1 + (command == "convert")]
    assert main([command, "--set", "width=14", "--set=op=tanh", *files, *options]) == 0
    assert ("elements: 196" if command == "convert" else ", 7]") in capsys.readouterr().out


def test_set_reaches_the_train_section(load, capsys):
    np.savez("data.npz", x=np.ones((2, 6), np.float32))
    section = (
        "train: {nodes: {cmd: reduce_norm2}, data: data.npz, optimizer: adam, epochs: 2*$layers}"
    )
    load(FILE + section)
    options = ["g.yaml", "--set", "width=6", "--set", "layers=3"]
    assert main(["check", *options]) == 0
    assert "6 steps" in capsys.readouterr().out
    assert main(["show", "--train", *options]) == main(["train", *options]) == 0
    assert len(nnc.load("g-trained/model.yaml").parameters) == 2


@pytest.mark.parametrize("text", ["width", "=1", "width=", "width=[1", "width=!!python/name:a"])
def test_a_malformed_set_is_bad_usage(text, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "g.yaml", "--set", text])
    assert "argument --set" in capsys.readouterr().err
