"""Tables, drawings and profiles."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.cli import main
from nnc.core.shapes import Spec
from tests.commands.trial import OPERATIONS, small_trials
from tests.graph.helpers import batch, classifier, copies, noise, results, same

DIGITS = str(Path(__file__).parents[2] / "examples" / "digits.yaml")
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def call(command, *shapes, outputs=None):
    return command.resolve([s and Spec(s, nnc.DType.FLOAT32) for s in shapes], outputs)


@pytest.mark.parametrize(
    ("command", "shapes", "outputs", "flops"),
    [
        (cmd.gemm(True), [(7, 5, 3), (5, 2)], None, 2 * 7 * 3 * 5 * 2),
        (cmd.gemm().backward, [(3, 2), (3, 5), (5, 2)], None, 2 * 2 * 3 * 5 * 2),
        (cmd.gemm().backward, [(3, 2), (3, 5), (5, 2)], [None, True], 2 * 3 * 5 * 2),
        (cmd.convolution(2, groups=2), [(1, 4, 9, 9), (6, 2, 3, 3)], None, 2 * 6 * 16 * 18),
        (cmd.convolution_transpose(2), [(1, 4, 5), (4, 6, 3)], None, 2 * 4 * 5 * 6 * 3),
        (cmd.scaled_dot_product_attention(), [(2, 3, 8), (2, 5, 8), (2, 5, 4)], None, 60 * 12),
        (cmd.lstm(bias=False), [(5, 2, 3), None, None, None, (16, 3), (16, 4)], None, 20 * 112),
        (cmd.max_pool(2), [(1, 3, 4, 4)], None, 48),
        (cmd.add(), [(4, 1), (5,)], None, 20),
        (cmd.transpose(), [(4, 5)], None, 0),
    ],
)
def test_declarations_count_their_arithmetic(command, shapes, outputs, flops):
    assert call(command, *shapes, outputs=outputs).flops == flops


def test_every_command_counts_in_both_directions():
    for operation in OPERATIONS:
        trial = next(iter(small_trials(operation)))
        inputs = [None if x is None else nnc.tensor(x).layout.spec for x in trial.inputs]
        counted = trial.command.resolve(inputs, trial.outputs)
        assert type(counted.flops) is int, operation
        written = sum(spec.size * spec.dtype.itemsize for spec in trial.outputs if spec)
        assert counted.moved_bytes >= written, operation


def test_a_look_up_moves_only_the_rows_that_it_takes():
    operands = Spec((1000, 8), nnc.DType.FLOAT32), Spec((2,), nnc.DType.INT64)
    assert cmd.index_select().resolve(operands).moved_bytes == 2 * 2 * 8 * 4 + 2 * 8


def test_a_description_has_shapes_parameters_flops_and_the_arena():
    graph = classifier()
    description = nnc.describe(graph, sizes={"batch": 8})
    convolution = description.nodes[0]
    assert [node.command for node in description.nodes[:3]] == ["convolution", "batch_norm", "relu"]
    assert [str(spec) for spec in convolution.outputs.values()] == ["float32[8, 4, 4, 4]"]
    assert (convolution.parameters, convolution.flops) == (72, 2 * 8 * 4 * 16 * 18)
    assert description.parameters == sum(value.size for value in graph.parameters.values())
    plan = graph.compile(optimize=False)
    plan.run(batch())
    assert description.arena_bytes == plan.arena_bytes
    assert str(nnc.describe(graph, batch())) == str(description)


def test_a_fused_node_says_what_it_covers():
    graph = classifier(dropout=0.5)
    first, _, product, _ = nnc.describe(graph.compile()).nodes
    assert first.covers == tuple(node.outputs[0].name for node in graph.nodes[:3])
    assert first.command == "convolution + batch_norm + relu"
    assert first.weights == ("conv.weight", "bn.weight", "bn.bias", "bn.mean", "bn.var")
    assert (product.name, product.covers) == ("logits", ("logits",))


def test_dimensions_without_sizes_keep_their_names():
    assert "float32[batch, 3]" in str(nnc.describe(classifier()))
    graph = nnc.Graph()
    graph.output("y", graph.add(cmd.max_pool(3), [graph.input("x", (1, 1, "width"))]))
    assert nnc.describe(graph).flops is None
    assert nnc.describe(graph, sizes={"width": 6}).flops == 6
    with pytest.raises(nnc.ShapeError, match="with width=1, for want of sizes"):
        nnc.profile(graph)


@pytest.mark.parametrize("tool", [nnc.describe, nnc.profile])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sizes": {"bath": 2}}, "did you mean 'batch'"),
        ({"sizes": {"batch": -1}}, "at least 0"),
        ({"sizes": [2]}, "must be a mapping"),
        ({"sizes": {"batch": 2}, "inputs": batch()}, "is 2, but 8 in input 'x'"),
        ({"inputs": {"y": 1}}, "unknown input 'y'"),
    ],
)
def test_bad_sizes_and_inputs_are_refused(tool, arguments, message):
    with pytest.raises(nnc.Error, match=message):
        tool(classifier(), **arguments)


@needs_graphviz
def test_names_stay_text_in_a_drawing():
    names = ['a" -> b [label="', "back\\N\\", "<b>&amp;</b>", "two\nlines", "ünï 中"]
    graph = nnc.Graph()
    y = graph.input(names[0], (2,))
    for name in names[1:]:
        y = graph.add(cmd.softmax(), [y], name)
    graph.output("y", y)
    picture = ElementTree.fromstring(nnc.describe(graph).svg())
    texts = {each.text for each in picture.iter("{http://www.w3.org/2000/svg}text")}
    assert texts == {n.replace("\n", "\\n") for n in names} | {"y", "softmax", "float32[2]"}
    assert sum(each.get("class") == "edge" for each in picture.iter()) == 5


def test_without_graphviz_only_svg_is_refused(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["show", DIGITS, "--output", str(tmp_path / "g.svg")]) == 1
    assert "needs Graphviz" in capsys.readouterr().err
    assert main(["show", DIGITS, "--optimize", "--output", str(tmp_path / "g.dot")]) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["g.dot"]
    assert "convolution + batch_norm + relu" in (tmp_path / "g.dot").read_text()


@pytest.mark.one_isa
def test_a_profile_times_every_node_of_the_plan(target):
    plan = target.compile(classifier())
    profile = nnc.profile(plan, {"x": noise(4, 2, 6, 6)}, runs=2)
    described = nnc.describe(plan, sizes={"batch": 4})
    assert {node.name for node in profile.nodes} >= {n.name for n in described.nodes if n.flops}
    assert sum(node.flops for node in profile.nodes) == described.flops
    assert all(node.seconds > 0 for node in profile.nodes)
    assert profile.stamps.shape == (2, len(profile.nodes) + 1)


def test_profiling_a_trainer_changes_nothing():
    graphs = classifier(dropout=0.2), classifier(dropout=0.2)
    trainers = [graph.minimize("loss", cmd.adamw()) for graph in graphs]
    plans = [trainer.compile() for trainer in trainers]
    commands = {node.command for node in nnc.profile(plans[0], batch(), runs=2).nodes}
    assert {"adamw", "convolution backward"} <= commands
    assert trainers[0].step == 0
    assert same(*(results(plan, **batch()) for plan in plans))
    assert same(*(copies(graph.parameters) for graph in graphs))


def test_a_trace_nests_each_node_in_its_run(tmp_path, capsys):
    path = tmp_path / "trace.json"
    assert main(["profile", DIGITS, "--size", "batch=2", "--runs", "1", "--trace", str(path)]) == 0
    assert "GFLOP/s" in capsys.readouterr().out
    run, *nodes = json.loads(path.read_text())["traceEvents"]
    assert [node["name"] for node in nodes[-2:]] == ["logits", "digit"]
    assert {node["ph"] for node in nodes} == {"X"}
    ends = np.cumsum([node["dur"] for node in nodes])
    np.testing.assert_allclose([*(node["ts"] for node in nodes[1:]), run["dur"]], ends)


@pytest.mark.parametrize("longest", [3, 10**4, 10**10])
def test_perfetto_reads_every_nanosecond_of_a_trace(tmp_path, longest):
    profile = nnc.profile(classifier(), batch(), runs=1)
    count = len(profile.nodes) + 1
    for seed in range(20):
        stamps = np.random.default_rng(seed).integers(0, longest, 10 * count).cumsum()
        stamps = (stamps - stamps[0]).reshape(10, count)
        dataclasses.replace(profile, stamps=stamps).save_trace(tmp_path / "t.json")
        events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
        found = [(int(e["ts"] * 1e3), int(e["ts"] * 1e3) + int(e["dur"] * 1e3)) for e in events]
        spans = [[(run[0], run[-1]), *itertools.pairwise(run)] for run in stamps.tolist()]
        assert found == [span for run in spans for span in run]


def test_the_command_line_takes_a_step_of_the_train_section(capsys):
    assert main(["profile", DIGITS, "--train", "--runs", "1", "--slowest", "2"]) == 0
    nodes, commands, footer = capsys.readouterr().out.split("\n\n")
    assert len(nodes.splitlines()) == 3
    assert "adamw" in commands
    assert "batch=32" in footer


def test_a_plan_is_shown_as_it_was_compiled():
    g = nnc.Graph()
    g.output("y", g.add(cmd.relu(), [g.input("x", ("n",))]))
    plan = g.compile()
    g.input("later", ("m",))
    assert list(nnc.describe(plan).inputs) == ["x"]
    assert nnc.profile(plan, runs=1).sizes == {"n": 1}
