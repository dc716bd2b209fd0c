"""In each case, § marks the place that the message must name."""

import numpy as np
import pytest

import nnc
from nnc.formats.yaml import limits

HEAD = "nnc: 1\ninputs: {image: {shape: [2, 3]}}\n"


def node(text):
    return f"{HEAD}nodes:\n  - {text}\n"


def pictured(fields, shape="[n, 3, 8, 8]"):
    return f"nnc: 1\ninputs: {{x: {{shape: {shape}, {fields}}}}}"


def block(definition, use="{block: b}"):
    return f"{HEAD}blocks:\n  b: {definition}\nnodes:\n  - {use}\n"


def place_of_marker(text):
    before = text[: text.index("§")].split("\n")
    return f"g.yaml:{len(before)}:{len(before[-1]) + 1}: "


CASES = [
    ("§", nnc.FileError, "empty"),
    ("§- a", nnc.FileError, "expected a mapping"),
    ("§outputs: []", nnc.FileError, "add `nnc: 1`"),
    ("nnc: §2\nnovelty: 1", nnc.FileError, "upgrade nnc"),
    ("nnc: §true", nnc.FileError, "whole number"),
    ("§nnc: 1", nnc.FileError, "'outputs' is missing"),
    ("nnc: 1\n§input: {}", nnc.FileError, "did you mean 'inputs'?"),
    ("nnc: 1\n§nnc: 1", nnc.FileError, "repeated: line 1"),
    ("nnc: 1\n---\n§nnc: 1", nnc.FileError, "second YAML document"),
    ("nnc: 1\ninputs:\n§\tx: 1", nnc.FileError, "not tabs"),
    ("nnc: 1\ninputs:\n  x: a:\xa0{b§: 1}", nnc.FileError, "not no-break spaces"),
    ("nnc:\xa01\ninputs§: {}", nnc.FileError, "not no-break spaces"),
    ("§```yaml\nnnc: 1\n```", nnc.FileError, "remove the Markdown fence"),
    ("nnc: 1\nseed: §\0", nnc.FileError, "expected text in UTF-8"),
    ("nnc: 1\nseed: §!!python/name:os.getcwd", nnc.FileError, "tags are not allowed"),
    ("nnc: 1\nnodes: &a [§*a]", nnc.FileError, "no anchor 'a'"),
    ("nnc: 1\n§[a]: 1", nnc.FileError, "a name as the key"),
    ("nnc: 1\ninputs: {x: §[1]}", nnc.FileError, "expected a mapping"),
    ("nnc: 1\ninputs: {x: {§shap: 1}}", nnc.FileError, "did you mean 'shape'?"),
    ("nnc: 1\ninputs: {x: {shape: §[-1]}}", nnc.ShapeError, "negative"),
    ("nnc: 1\ninputs: {x: {shape: §[open('f')]}}", nnc.ShapeError, "expected a size"),
    ("nnc: 1\ninputs: {x: {shape: 1, dtype: §flot32}}", nnc.DTypeError, "'float32'?"),
    (pictured("image: {rezise: §8}"), nnc.ParameterError, "did you mean 'resize'?"),
    (pictured("image: §rgb"), nnc.FileError, "expected a mapping"),
    (pictured("image: {std: §[1, 0, 1]}"), nnc.ParameterError, "above 0"),
    (pictured("image: {mean: §[0,5, 0,5, 0,5]}"), nnc.ParameterError, "3 channels, found 6"),
    (pictured("image: {range: §255}"), nnc.ParameterError, "[black, white]"),
    (pictured("image: {crop: §9}"), nnc.ParameterError, "do not suit shape"),
    (pictured("image: {color: §gray}"), nnc.ParameterError, "the input has 3"),
    (pictured("image: {layout: §hw}"), nnc.ParameterError, "does not suit"),
    (pictured("image: §{}", "[n, 3, 8, 3]"), nnc.ShapeError, "state the image's layout"),
    (pictured("image: §{}, columns: a"), nnc.ParameterError, "not both"),
    (pictured("columns: §[]"), nnc.ParameterError, "must be names"),
    (pictured("columns: {§but: a}"), nnc.FileError, "unknown key"),
    (HEAD + "outputs: [§imag]", nnc.GraphError, "did you mean 'image'?"),
    (HEAD + "outputs: [image, §image]", nnc.FileError, "listed twice"),
    (HEAD + "parameters: {§image: {shape: 1, init: 0}}", nnc.GraphError, "taken"),
    (HEAD + "parameters: {p: {shape: 1, init: §kaming}}", nnc.ParameterError, "'kaiming'?"),
    (HEAD + "parameters: {weight: {init: §kaming}}", nnc.ParameterError, "'kaiming'?"),
    (HEAD + "parameters: {p: {shape: 1, init: normal, std: §-1}}", nnc.ParameterError, "least 0"),
    (HEAD + "parameters: {p: {shape: §[n], init: 0}}", nnc.ShapeError, "whole number"),
    (HEAD + "parameters: {p: {shape: §[4294967296, 4294967296], init: 0}}", nnc.ShapeError, "many"),
    (HEAD + "parameters: {wight: §{shape: 1}}", nnc.GraphError, "did you mean 'weight'?"),
    (HEAD + "parameters: {weight: §{shape: 5}}", nnc.ShapeError, "[5], found [4]"),
    (HEAD + "parameters: {weight: §{dtype: i64}}", nnc.DTypeError, "int64, found float32"),
    (HEAD + "constants: {c: {data: §[1.5], dtype: int32}}", nnc.DTypeError, "1.5"),
    (HEAD + "constants: {c: {data: §[[1], [1, 2]]}}", nnc.ShapeError, "equally long"),
    (HEAD + "constants: {c: {data: §[a]}}", nnc.DTypeError, "numbers"),
    (node("§relu"), nnc.FileError, "expected a mapping"),
    (node("§{command: relu}"), nnc.FileError, "'cmd', 'view' or 'block'"),
    (node("{cmd: §rellu}"), nnc.ParameterError, "did you mean 'relu'?"),
    (node("{cmd: softmax, §axes: 1}"), nnc.ParameterError, "did you mean 'axis'?"),
    (node("{cmd: softmax, axis: §one}"), nnc.ParameterError, "whole number"),
    (node("{cmd: scalar_mul, alpha: 0,§5}"), nnc.FileError, "not a comma"),
    (node("cmd: scalar_mul\n    alpha: §0,5"), nnc.ParameterError, "not a comma"),
    (HEAD + "constants:\n  c:\n    data: §1,5e-3", nnc.DTypeError, "not a comma"),
    (node("{cmd: scalar_mul, alpha: §'0.5'}"), nnc.ParameterError, "its quotes make it text"),
    ("nnc: §'1'", nnc.FileError, "its quotes make it text"),
    (node("{cmd: §MUL}"), nnc.ParameterError, "did you mean 'mul'?"),
    (node("§{cmd: scalar_mul}"), nnc.ParameterError, "'alpha' is required"),
    (node("{cmd: relu, backward: §yes}"), nnc.FileError, "true or false"),
    (node("{cmd: add, in: [image, §wieght]}"), nnc.GraphError, "did you mean 'weight'?"),
    (node("§{cmd: add, in: [image, weight]}"), nnc.ShapeError, "do not broadcast"),
    (node("{cmd: relu, in: [§[image]]}"), nnc.FileError, "expected a name"),
    (node("{cmd: relu, out: §image}"), nnc.GraphError, "written once"),
    (node("{cmd: set, out: {name: z, §liek: image}}"), nnc.FileError, "did you mean 'like'?"),
    (node("{view: §reshap}"), nnc.FileError, "did you mean 'reshape'?"),
    (node("§{view: reshape}"), nnc.FileError, "'shape' is missing"),
    (node("§{view: reshape, shape: 5}"), nnc.ShapeError, "cannot reshape"),
    (node("{view: slice, index: §'1;2'}"), nnc.ParameterError, "start:stop:step"),
    (node("{view: slice, index: §'0][1'}"), nnc.ParameterError, "start:stop:step"),
    (node("{view: slice, index: §'0, 1.5'}"), nnc.ParameterError, "start:stop:step"),
    (node("{view: slice, index: §'0,'}"), nnc.ParameterError, "start:stop:step"),
    ("nnc: 1\nnodes: [§{cmd: relu}]", nnc.GraphError, "no previous output"),
    (block("{}", "{block: §bb}"), nnc.FileError, "did you mean 'b'?"),
    (block("{§node: []}"), nnc.FileError, "did you mean 'nodes'?"),
    (block("{arguments: [§name]}"), nnc.FileError, "cannot be called 'name'"),
    (block("{arguments: [size]}", "§{block: b}"), nnc.FileError, "needs the argument 'size'"),
    (block("{arguments: [size]}", "{block: b, §sise: 1}"), nnc.FileError, "'size'?"),
    (block("{arguments: [size: 1], nodes: {cmd: §$sise}}"), nnc.FileError, "'size'?"),
    (block("{nodes: {cmd: §a$}}"), nnc.FileError, "write $$"),
    (block("{nodes: {block: §b}}"), nnc.FileError, "uses itself"),
    (block("{nodes: {block: c}}\n  c: {nodes: {block: §b}}"), nnc.FileError, "uses itself"),
    (block("{}", "{block: b, repeat: §-1}"), nnc.FileError, "0 or more"),
    (block("{}", "{block: b, from: §1}"), nnc.FileError, "'repeat'"),
    (block("{}", "{block: b, in: §[image, image]}"), nnc.OperandError, "expected 1 inputs"),
    (block("{}", "{block: b, out: §[p, q]}"), nnc.OperandError, "at most 1 outputs"),
    (block("{nodes: {cmd: relu, out: §x}}"), nnc.GraphError, "written once"),
    (block("{nodes: {cmd: relu, in: §weight}}", "{block: b, name: n}"), nnc.GraphError, "/weight"),
    (block("{}", "§{block: b, repeat: 99999999999999999999}"), nnc.FileError, "1,000,000 nodes"),
]


@pytest.mark.parametrize(("text", "kind", "cause"), CASES)
def test_a_refusal_gives_the_place_and_the_cause(load, text, kind, cause):
    with pytest.raises(kind) as caught:
        load(text.replace("§", "").encode(), weights={"weight": np.zeros(4, np.float32)})
    message = str(caught.value)
    assert message.startswith(place_of_marker(text))
    assert message.splitlines()[0].count("g.yaml") == 1
    assert cause in message


@pytest.mark.parametrize(("fields", "name"), [("axis: x", "axis"), ("axes: 1", "axes")])
def test_a_parameter_error_names_its_parameter(load, fields, name):
    with pytest.raises(nnc.ParameterError) as caught:
        load(node(f"{{cmd: softmax, {fields}}}"))
    assert caught.value.parameter == name


def test_an_error_in_a_block_says_where_the_block_was_used(load):
    with pytest.raises(nnc.ShapeError) as caught:
        load("""
            nnc: 1
            inputs: {x: {shape: [2]}}
            blocks:
              inner: {nodes: [{cmd: softmax, axis: 3}]}
              outer: {nodes: [{block: inner}]}
            nodes:
              - {block: outer}
        """)
    first, *rest = str(caught.value).splitlines()
    assert first.startswith("g.yaml:4:19: ")
    assert rest == [
        "g.yaml:5:19: in block 'inner', used here",
        "g.yaml:7:5: in block 'outer', used here",
    ]


def chain(line, count, first, last=""):
    """Lines of which each refers to the one before it."""
    lines = (line.replace("THIS", f"a{i + 1}").replace("LAST", f"a{i}") for i in range(count))
    return "\n".join([HEAD, first, *lines, last.replace("LAST", f"a{count}")])


def blocks(nodes, count):
    first, use = "blocks:\n  a0: {arguments: p}", "nodes: {block: LAST, p: word}"
    return chain(f"  THIS: {{arguments: p, nodes: [{nodes}]}}", count, first, use)


EXCESSES = {
    "brackets": ("nnc: " + "[" * 33 + "]" * 33, "32 levels"),
    "endless brackets": ("nnc: " + "[" * 100_000, "nesting"),
    "nested aliases": (chain("THIS: &THIS [*LAST]", 100, "a0: &a0 1"), "32 levels"),
    "aliases": (chain("THIS: &THIS [*LAST, *LAST, *LAST]", 30, "a0: &a0 1"), "8,000,000 values"),
    "nested blocks": (blocks("{block: LAST, p: 1}", 2000), "16 levels"),
    "fanning blocks": (blocks("{block: LAST, p: $p}," * 10, 12), "limited to"),
    "nested repeats": (blocks("{block: LAST, p: 1, repeat: 100}", 8), "limited to"),
    "growing text": (blocks("{block: LAST, p: $p$p$p$p$p}", 15), "1024 characters"),
    "growing lists": (blocks("{block: LAST, p: [$p, $p, $p, $p, $p]}", 15), "8,000,000 values"),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_a_short_file_cannot_ask_for_endless_work(load, name):
    text, cause = EXCESSES[name]
    with pytest.raises(nnc.FileError, match=rf"^g.yaml:\d+:\d+: .*{cause}"):
        load(text)


def test_blocks_that_are_skipped_count_as_work(load, monkeypatch):
    monkeypatch.setattr(limits, "VALUES", 1000)
    nodes, uses = "{cmd: softmax, axis: $a}," * 30, "{block: b, a: 0, if: false}," * 30
    with pytest.raises(nnc.FileError, match="limited to 1,000 values"):
        load(f"{HEAD}blocks: {{b: {{arguments: a, nodes: [{nodes}]}}}}\nnodes: [{uses}]")


def test_the_size_of_a_file_is_limited(load, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 20)
    with pytest.raises(nnc.FileError, match=r"^g.yaml:1:1: .*20 bytes"):
        load(HEAD)
