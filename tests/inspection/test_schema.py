"""The schema admits every file that loads, and refuses the mistakes that it can see."""

import json
import re
from pathlib import Path
from typing import Annotated

import jsonschema
import pytest
import yaml

import nnc
from nnc.cli import main
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import Count, Expected, one_of, schema_of
from nnc.commands.framework.registry import registered
from nnc.formats.yaml import blocks, graph_file
from nnc.training import train_section
from tests.graph.random_graphs import random_graph
from tests.samples import SAMPLES

ROOT = Path(__file__).parents[2]
FILES = [*ROOT.glob("examples/*.yaml"), *ROOT.glob("tests/**/*.yaml")]
HEAD = "nnc: 1\ninputs: {x: {shape: [n, 4]}}\noutputs: [x]\n"


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft7Validator(nnc.schema())


def test_the_command_line_prints_a_valid_schema(capsys, tmp_path):
    assert main(["schema"]) == main(["schema", "--output", str(tmp_path / "s.json")]) == 0
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert printed == json.loads((tmp_path / "s.json").read_text()) == nnc.schema()
    jsonschema.Draft7Validator.check_schema(nnc.schema([nnc.cmd.convolution, nnc.cmd.adam]))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_every_example_is_admitted(path, validator):
    sections = yaml.safe_load(path.read_text("utf-8"))
    validator.validate(sections)
    assert not validator.is_valid(sections | {"output": []})


def test_the_manuals_files_are_admitted(validator):
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    texts = re.findall(r"```yaml\n(nnc: 1.*?)```", pages, re.DOTALL)
    assert len(texts) > 1
    for text in texts:
        validator.validate(yaml.safe_load(text))


def test_a_commands_dtype_may_be_abbreviated(validator):
    for name, is_valid in (("16F", True), ("f17", False)):
        text = f"{HEAD}nodes: [{{cmd: datatype_conversion, dtype: {name}}}]"
        assert validator.is_valid(yaml.safe_load(text)) == is_valid


def test_what_save_writes_is_admitted(validator, tmp_path):
    graph, _ = random_graph(3)
    graph.backward("loss", ["x"])
    graph.save(tmp_path / "g.yaml")
    validator.validate(yaml.safe_load((tmp_path / "g.yaml").read_text()))


def test_every_sample_parameter_is_admitted():
    found = {
        (type(case.command).parameters[name].convert, json.dumps(value))
        for record in SAMPLES.values()
        for case in record.small
        for name, value in case.command.params.items()
    }
    for convert, text in found:
        jsonschema.Draft7Validator(schema_of(convert)).validate(json.loads(text))


PROBES = [
    *[None, True, -1, 0, 1, 2, 0.5, "same", "nhwc", "int8", {}],
    *[[], [1, 2], [[0, 1], 2], [-1], [None]],
]


def passes(convert, value):
    try:
        convert(value)
    except Expected:
        return False
    return True


def test_a_parameters_schema_admits_what_its_check_does_and_nothing_else():
    checks = {
        parameter.convert: f"{name}.{key}"
        for name, each in registered.items()
        for key, parameter in each.parameters.items()
    }
    for convert, title in checks.items():
        admits = jsonschema.Draft7Validator(schema_of(convert)).is_valid
        for value in PROBES:
            # JSON Schema's bounds do not apply to `true`, which a number's check takes for 1.
            if value is True and passes(convert, False) and not passes(convert, 1):
                continue
            assert admits(value) == passes(convert, value), (title, value)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_files_schema_checks_every_parameter_of_a_command(name):
    admits = jsonschema.Draft7Validator(nnc.schema([registered[name]])).is_valid
    case = SAMPLES[name].small[0]
    params = json.loads(json.dumps(dict(case.command.params)))
    node = {"cmd": name, "in": ["x"] * len(case.inputs), **params}
    assert admits(yaml.safe_load(HEAD) | {"nodes": [node]})
    for key in [*registered[name].parameters, "unheard_of"]:
        assert not admits(yaml.safe_load(HEAD) | {"nodes": [node | {key: {"a": 1}}]}), key


def test_it_knows_the_keys_that_the_reader_does():
    sections = nnc.schema([])["properties"]
    assert sections.keys() == set(graph_file.SECTIONS)
    assert sections["train"]["properties"].keys() == set(train_section._KEYS)
    block = sections["blocks"]["additionalProperties"]["anyOf"][1]
    assert block["properties"].keys() == set(blocks._BLOCK_KEYS)


@pytest.mark.parametrize(
    "text",
    [
        "nodes: [{cmd: layer_norm, epsilon: 1e-5}, {cmd: clamp, max: inf}]",
        "nodes: {cmd: add, in: [x, x, null], out: 7}",
        "nodes: [{cmd: relu, backward: true, in: [x, null, x], out: {name: z, like: x}}]",
        "nodes: [{view: slice, index: 0}, {view: strided, shape: 2, strides: null}]",
        "parameters: {w: {shape: 1_0, dtype: F32, init: normal, std: 2e-2}}",
        "blocks: {b: {arguments: [op, a], nodes: [{cmd: $op}, {cmd: softmax, axis: $a}]}}",
        "nodes: [{cmd: softmax, axis: 2 - 1}, {cmd: add, in: [^, 0.5]}]",
        "states: {s: {shape: [n, 4], init: ones, update: x}}\ncompute_dtype: f32",
        "arguments: {a: 1}\nseed: $a\nnodes: [{cmd: softmax, axis: $a}]",
        "blocks: {b: {collect: x, states: {s: {shape: $index}}}}\nnodes: {block: b, repeat: 2*2}",
        "blocks: {b: {arguments: [a], nodes: [{cmd: softmax, $a: 1}], inputs: [$a]}}",
    ],
)
def test_unusual_spellings_are_admitted(text, validator, tmp_path):
    (tmp_path / "g.yaml").write_text(HEAD + text)
    nnc.load(tmp_path / "g.yaml")
    validator.validate(yaml.safe_load(HEAD + text))


TRAIN = "train: {data: d.npz, "


@pytest.mark.parametrize(
    "text",
    [
        "node: []",
        "seed: -1",
        "seed: $a",
        "states: {s: {shape: 1, next: x}}",
        "arguments: {a: 1}\nnodes: [{cmd: softmax, axes: $a}]",
        "nodes: [{cmd: rleu}]",
        "nodes: [{in: x}]",
        "nodes: [{cmd: relu, slope: 1}]",
        "nodes: [{cmd: relu, in: [x, x]}]",
        "nodes: [{cmd: gemm, in: x}]",
        "nodes: [{cmd: argmax, backward: true}]",
        "nodes: [{cmd: max_pool}]",
        "nodes: [{cmd: max_pool, kernel: 0}]",
        "nodes: [{cmd: max_pool, kernel: $size}]",
        "nodes: [{cmd: max_pool, kernel: 2, padding: valid}]",
        "nodes: [{cmd: max_pool, kernel: 2, layout: chwn}]",
        "nodes: [{cmd: dropout, p: 1.5}]",
        "nodes: [{cmd: softmax, axis: last}]",
        "nodes: [{cmd: set, out: {name: z, size: 3}}]",
        "nodes: [{view: flatten}]",
        "nodes: [{view: reshape, axes: [1]}]",
        "nodes: [{block: b, repeat: many}]",
        "blocks: {b: {node: []}}",
        "blocks: {b: {nodes: [{cmd: rleu}]}}",
        "blocks: {b: {nodes: [{cmd: softmax, axes: $a}]}}",
        "parameters: {w: {shape: [2], init: kaiman}}",
        "constants: {c: {data: 1, dtype: float}}",
        TRAIN + "epochs: 2}",
        TRAIN + "optimizer: relu}",
        TRAIN + "optimizer: {cmd: adam, lr: 0.1}}",
        TRAIN + "optimizer: sgd, epochs: 0}",
        TRAIN + "optimizer: sgd, schedule: {decay: cubic}}",
    ],
)
def test_mistakes_are_refused(text, validator):
    assert validator.is_valid(yaml.safe_load(HEAD + TRAIN + "optimizer: sgd}"))
    assert not validator.is_valid(yaml.safe_load(HEAD + text))


def test_a_users_command_is_described_by_its_declaration():
    class fold(Forward):  # noqa: N801
        """Folds."""

        times: Count
        side: Annotated[str, one_of("left", "right")] = "left"
        anything: Annotated[object, complex] = 1j

    validator = jsonschema.Draft7Validator(nnc.schema([fold]))
    admitted = [
        validator.is_valid(yaml.safe_load(f"{HEAD}nodes: [{{cmd: fold, {keys}}}]"))
        for keys in ("times: 2, side: right, anything: 3j", "side: left", "times: 2, side: up")
    ]
    assert admitted == [True, False, False]
