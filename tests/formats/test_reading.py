import os
import re
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import nnc
from nnc import cmd
from nnc.formats import files
from nnc.formats.data.arrays import open_arrays
from nnc.ir.initializers import initialize
from tests.formats.describe import describe

DIGITS = """\
nnc: 1
inputs:
  image: {shape: [batch, 1, 8, 8]}
parameters:
  conv.weight: {shape: [16, 1, 3, 3], init: kaiming}
constants:
  rows: {data: [1, 1], dtype: int32}
nodes:
  - {cmd: convolution, in: [image, conv.weight], out: größe, padding: 1}
  - {cmd: relu}
  - {cmd: reduce_mean, out: pooled, axis: [2, 3], keepdims: false}
outputs: [pooled]
"""
LINEAR = """
    nnc: 1
    inputs: {x: {shape: [2, 3]}}
    weights: %s
    nodes:
      - {cmd: gemm, in: [x, w]}
      - {cmd: index_select, in: [^, rows], out: y}
    outputs: y
"""
WEIGHTS = {"w": np.arange(12, dtype=np.float32).reshape(3, 4), "rows": np.array([1, 0])}


def test_a_file_makes_the_graph_that_the_builder_would(load):
    g = nnc.Graph()
    image = g.input("image", ("batch", 1, 8, 8))
    weight = g.parameter("conv.weight", initialize("conv.weight", (16, 1, 3, 3), "kaiming"))
    g.constant("rows", np.array([1, 1], np.int32))
    h = g.add(cmd.relu(), [g.add(cmd.convolution(padding=1), [image, weight], out="größe")])
    g.output("pooled", g.add(cmd.reduce_mean(axis=[2, 3], keepdims=False), [h], out="pooled"))
    assert describe(load(DIGITS)) == describe(g)


@pytest.mark.parametrize(
    "data",
    [
        DIGITS.replace("\n", "\r\n").encode(),
        DIGITS.encode("utf-8-sig"),
        DIGITS.encode("utf-16"),
        f"\ufeff{DIGITS}".encode("utf-16-be"),
        f"%YAML 1.2\n---\n{DIGITS}...\n---\n".encode(),
        DIGITS.replace("false", "FALSE").replace("[pooled]", "pooled").encode(),
        *(DIGITS.replace("8]", f"8], dtype: {n}").encode() for n in ("FLOAT32", "f32", "32F")),
        DIGITS.replace("{cmd: relu}", "{cmd: relu, in: größe, backward: False}").encode(),
        *(DIGITS.replace("int32", name).encode() for name in ("INT32", "i32", "32S")),
        DIGITS.replace("{cmd: relu}", "{<<: [{cmd: relu}, {cmd: tanh}]}").encode(),
        DIGITS.replace("{cmd: relu}", "{<<: {cmd: tanh}, cmd: relu}").encode(),
        DIGITS.replace("out: pooled", "out: &p pooled").replace("[pooled]", "[*p]").encode(),
    ],
)
def test_other_spellings_make_the_same_graph(load, data):
    assert describe(load(data)) == describe(load(DIGITS))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-5", 1e-5),
        ("1.0E5", 1e5),
        ("-.5", -0.5),
        ("010", 10),
        ("08", 8),
        ("0x10", 16),
        ("1_000", 1000),
        ("-inf", -np.inf),
        (".inf", np.inf),
        (".NaN", np.nan),
    ],
)
def test_numbers(load, text, value):
    graph = load(f"{{nnc: 1, inputs: {{x: {{shape: 1}}}}, outputs: x,\n"
                 f" nodes: [{{cmd: scalar_mul, alpha: {text}}}]}}")  # fmt: skip
    assert repr(graph.nodes[0].operation.alpha) == repr(value)


@pytest.mark.parametrize(
    "name", ["on", "no", "y", "true", "007", "1e3", "2026-01-01", "1:30", "$a"]
)
def test_a_name_is_taken_as_written(load, name):
    graph = load(f"nnc: 1\ninputs:\n  {name}: {{shape: [on]}}\noutputs:\n  - {name}\n")
    assert graph.outputs[name].shape == ("on",)


@pytest.mark.parametrize("word", ["true", "True", "TRUE", "false", "False", "FALSE"])
def test_flags(load, word):
    graph = load(f"nnc: 1\ninputs: {{x: {{shape: 2}}}}\noutputs: y\n"
                 f"nodes: {{cmd: reduce_sum, keepdims: {word}, out: y}}")  # fmt: skip
    assert graph["y"].shape == ((1,) if word.lower() == "true" else ())


@pytest.mark.parametrize("name", ["float16", "FLOAT16", "f16", "16F"])
def test_a_commands_dtype_is_spelled_like_any_other(load, name):
    node = f"{{cmd: datatype_conversion, dtype: {name}, out: y}}"
    graph = load(f"nnc: 1\ninputs: {{x: {{shape: 2}}}}\nnodes: {node}\noutputs: y")
    assert graph.nodes[0].operation is cmd.datatype_conversion("float16")


def test_old_yamls_flags_name_weights_and_results(load):
    text = "{nnc: 1, nodes: [{cmd: relu, in: on, out: no}, {cmd: add, in: [no, on], out: y}], "
    graph = load(text + "outputs: y}", weights={"on": np.float32([-1, 2])})
    assert graph.compile().run()["y"].tolist() == [-1, 4]


def test_views(load):
    graph = load("""
        nnc: 1
        inputs: {x: {shape: [n, 4, 6]}}
        nodes:
          - {view: permute, axes: [0, 2, 1], out: a}
          - {view: slice, index: "..., 1:, None, ::-2", out: b}
          - {view: reshape, shape: [2*n, -1], out: c}
          - {view: strided, in: x, shape: [n, 2], offset: 1, strides: [24, 6], out: d}
          - {view: slice, in: x, index: -1, out: e}
        outputs: [a, b, c, d, last: e]
    """)
    assert {name: symbol.shape for name, symbol in graph.outputs.items()} == {
        "a": ("n", 6, 4),
        "b": ("n", 5, 1, 2),
        "c": ("2*n", 5),
        "d": ("n", 2),
        "last": (4, 6),
    }


def test_backward_nodes_empty_slots_and_declared_outputs(load):
    graph = load("""
        nnc: 1
        inputs: {a: {shape: [n, 3]}, b: {shape: [3, 5]}}
        nodes:
          - {cmd: set, value: 1, out: {name: dy, shape: [n, 5]}}
          - {cmd: gemm, backward: true, in: [dy, a, b], out: [null, db]}
          - {cmd: set, out: [{name: z, like: ^, dtype: f64}]}
        outputs: [db, z]
    """)
    assert graph.nodes[1].operation is cmd.gemm().backward
    assert graph.nodes[1].outputs[0] is None
    assert [str(s.spec) for s in graph.outputs.values()] == ["float32[3, 5]", "float64[3, 5]"]


@pytest.mark.parametrize("name", ["my w.safetensors", "my w.npz"])
def test_weights_lie_beside_the_file(tmp_path, name):
    held = WEIGHTS | {"unused": np.zeros(2, np.complex64)}
    if name.endswith("npz"):
        np.savez(tmp_path / name, **held | {"w": np.asfortranarray(held["w"].astype(">f4"))})
    else:
        save_file(held, tmp_path / name)
    (tmp_path / "g.yaml").write_text(LINEAR % name)
    graph = nnc.load(tmp_path / "g.yaml")
    assert {k: v.tolist() for k, v in graph.parameters.items()} == {"w": WEIGHTS["w"].tolist()}
    assert {k: v.tolist() for k, v in graph.constants.items()} == {"rows": [1, 0]}


@pytest.mark.parametrize("can_start", [True, False])
def test_threads_share_the_reading_of_a_large_weight(tmp_path, monkeypatch, can_start):
    def refuse(thread):
        raise RuntimeError

    monkeypatch.setattr(files, "get_num_threads", lambda: 3)
    if not can_start:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    weight, path = np.arange(2**21 + 1, dtype=np.float32), tmp_path / "w.safetensors"
    save_file({"a": weight[:3], "w": weight}, path)
    with open_arrays(path) as held:
        np.testing.assert_array_equal(held["w"], weight)
        os.truncate(path, path.stat().st_size - 1)
        with pytest.raises(nnc.FileError, match="ends too soon"):
            held["w"]


def test_an_npz_member_is_found_by_its_whole_name_and_must_be_an_array(tmp_path):
    path = tmp_path / "w.npz"
    np.savez(path, **{"a": [1], "a.npy": [2], "pickled": np.array([{}])})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("text.npy", b"not an array")
    with open_arrays(path) as held:
        assert (held["a"].tolist(), held["a.npy"].tolist()) == ([1], [2])
        for name in ("text", "pickled"):
            with pytest.raises(nnc.FileError, match=f"w.npz: cannot read '{name}'"):
                held[name]


def test_unused_weights_are_not_read(load):
    np.savez("w.npz", **WEIGHTS)
    with zipfile.ZipFile("w.npz", "a") as archive:
        archive.writestr("damaged.npy", b"not an array")
    assert list(load(LINEAR % "w.npz").parameters) == ["w"]


def test_given_weights_replace_those_of_the_file(load):
    save_file(WEIGHTS, "other")
    expected = describe(load(LINEAR % "other"))
    assert describe(load(LINEAR % "absent.npz", weights=WEIGHTS)) == expected
    assert describe(load(LINEAR % "absent.npz", weights="other")) == expected


def test_init_applies_only_to_what_the_weights_lack(load):
    text = """
        nnc: 1
        seed: 7
        parameters:
          held: {shape: 2, init: zeros}
          renamed: {from: held}
          filled: {shape: [2], init: 0.5, dtype: float64}
          drawn: {shape: [2], init: normal, std: 0.02}
        outputs: []
    """
    graph = load(text, weights={"held": np.float32([1, 2])})
    assert {name: value.tolist() for name, value in graph.parameters.items()} == {
        "held": [1, 2],
        "renamed": [1, 2],
        "filled": [0.5, 0.5],
        "drawn": initialize("drawn", 2, "normal", seed=7, std=0.02).tolist(),
    }


@pytest.mark.parametrize("name", ["w.npz", "w.safetensors"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(b""), "cannot read it as"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot read it as"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
    ],
)
def test_damaged_weights(load, tmp_path, name, damage, cause):
    np.savez("w.npz", **WEIGHTS)
    save_file(WEIGHTS, "w.safetensors")
    damage(tmp_path / name)
    with pytest.raises(nnc.FileError, match=f"^g.yaml:3:10: {name}: .*{cause}"):
        load(LINEAR % name)


def test_weights_of_another_kind_are_told_which_would_do(load, tmp_path):
    with zipfile.ZipFile("w.pt", "w") as archive:
        archive.writestr("data.pkl", b"")
    with pytest.raises(nnc.FileError, match=r"w.pt: .* safetensors \(or else name it .npz"):
        load(LINEAR % "w.pt")


def test_pickled_weights_are_refused(load):
    np.savez("w.npz", w=np.array([{}], object))
    with pytest.raises(nnc.FileError, match=r"^g.yaml:5:25: w.npz: cannot read 'w'"):
        load(LINEAR % "w.npz")


@pytest.mark.parametrize("path", ["absent.yaml", ".", 3, "a\0b"])
def test_what_is_no_file_is_refused(path):
    with pytest.raises(nnc.FileError):
        nnc.load(path)


def test_importing_nnc_imports_no_file_library():
    program = "import sys, nnc; print({'yaml', 'safetensors'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_the_manual_shows_files_that_load(load):
    manual = (Path(__file__).parents[2] / "docs/graph-files.md").read_bytes()
    graphs = [load(text) for text in re.findall(rb"```yaml\n(.*?)```", manual, re.DOTALL)]
    assert [list(graph.parameters)[:2] for graph in graphs if graph.parameters] == [
        ["conv.weight"],
        ["layers.0.fc.weight", "layers.1.fc.weight"],
    ]
    assert all(nnc.describe(graph).flops for graph in graphs)


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("", ()),
        ("01, +1:003", np.s_[1, 1:3]),
        ("-02,\N{NO-BREAK SPACE}::-1", np.s_[-2, ::-1]),
        ("None, ..., :min(2, 10)", np.s_[None, ..., :2]),
    ],
)
def test_an_index_may_have_signs_leading_zeros_and_any_spaces(load, text, index):
    graph = load(
        "nnc: 1\ninputs: {x: {shape: [3, 4]}}\n"
        f"nodes: [{{view: slice, index: '{text}', out: y}}]\noutputs: [y]"
    )
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    assert graph.compile().run({"x": x})["y"].tolist() == x[index].tolist()
