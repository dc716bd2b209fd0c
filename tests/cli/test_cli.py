import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnc
from nnc.cli import main

GRAPH = """\
nnc: 1
inputs:
  x: {shape: [n, 2]}
  rows: {shape: [k], dtype: int32}
parameters:
  w: {shape: [2], init: 2}
nodes:
  - {cmd: mul, in: [x, w], out: file}
  - {cmd: index_select, in: [^, rows], out: y}
outputs: [y, file]
"""
X = np.array([[1, 2], [3, 4.5]])
RUN = "run g.yaml --input x=x.npy --input rows=rows.npy"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line, and gives its status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    Path("g.yaml").write_text(GRAPH)
    np.save("x.npy", np.asfortranarray(X.astype(">f8")))
    np.save("rows.npy", [1])

    def cli(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return cli


def written():
    with np.load("out.npz") as arrays:
        return {name: (array.dtype.name, array.tolist()) for name, array in arrays.items()}


@pytest.mark.parametrize(
    "inputs",
    [
        "x=x.npy --input rows=rows.npy",
        "x=x.npy rows=rows.npy",
        "both.npz",
        "x=both.npz rows=lone.npz",
    ],
)
def test_run_writes_every_output(cli, inputs):
    np.savez("both.npz", x=X, rows=[1.0], unused=[0])
    np.savez("lone.npz", [1])
    assert cli(f"run g.yaml --input {inputs} --output out.npz --device cpu") == (0, "", "")
    assert written() == {"y": ("float32", [[6, 9]]), "file": ("float32", [[2, 4], [6, 9]])}


def test_paths_may_have_spaces_and_accents_and_lie_elsewhere(cli, monkeypatch):
    for folder in ("my modèle", "other place"):
        Path(folder).mkdir()
    Path("my modèle/a graph.yaml").write_text(f"{GRAPH}weights: ../größe 1.npz\n", "utf-8")
    np.savez("größe 1.npz", w=np.float32([10, 100]))
    np.savez("my modèle/some inputs.npz", x=X, rows=[1])
    monkeypatch.chdir("other place")
    graph, inputs = "../my modèle/a graph.yaml", "../my modèle/some inputs.npz"
    assert main(["run", graph, "--input", inputs, "--output", "out.npz"]) == 0
    assert written()["y"] == ("float32", [[30, 450]])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "cannot read it as npy"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "this is a Git LFS pointer"),
    ],
)
def test_a_damaged_input(cli, damage, cause):
    Path("x.npy").write_bytes(damage(Path("x.npy").read_bytes()))
    status, _, err = cli(RUN)
    assert status == 1
    assert err.startswith(f"x.npy: {cause}")


def test_run_prints_a_summary(cli):
    np.save("x.npy", np.arange(2000).reshape(1000, 2))
    status, out, _ = cli(RUN)
    assert status == 0
    assert out.startswith("y: float32[1, 2]\n[[4., 6.]]\nfile: float32[1000, 2]\n")
    assert out.endswith("min 0, mean 1999, max 3998\n")
    assert len(out.splitlines()) < 15


def test_weights_can_be_replaced(cli):
    np.savez("w.npz", w=np.float32([10, 100]))
    assert cli(f"{RUN} --weights w.npz --output out.npz")[0] == 0
    assert written()["y"][1] == [[30, 450]]


def test_bfloat16_is_read_from_floats_and_written_as_float32(cli):
    Path("g.yaml").write_text("{nnc: 1, inputs: {x: {shape: [2, 2], dtype: bf16}}, outputs: x}")
    assert cli("run g.yaml --input x=x.npy --output out.npz")[0] == 0
    assert written() == {"x": ("float32", X.tolist())}


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("rows", [0.5], "rows.npy: input 'rows': int32 cannot hold the float64 value 0.5"),
        ("rows", [np.nan], "cannot hold the float64 value nan"),
        ("rows", [2**32], "cannot hold the int64 value 4294967296"),
        ("rows", np.uint32([2**32 - 1]), "cannot hold the uint32 value 4294967295"),
        ("x", [[2**24 + 1, 0]], "float32 cannot hold the int64 value 16777217"),
        ("x", [[1e300, 0]], "float32 cannot hold the float64 value 1e+300"),
        ("x", [[1j, 0]], "expected numbers"),
        ("x", np.array([{}]), "x.npy: cannot read it as npy"),
        ("x", [1.0], "g.yaml: "),
        ("rows", [2], "g.yaml: "),
    ],
)
def test_a_failed_run_leaves_the_output_alone(cli, name, array, message):
    np.save(f"{name}.npy", array)
    Path("out.npz").write_text("earlier")
    status, out, err = cli(f"{RUN} --output out.npz")
    assert (status, out, Path("out.npz").read_text()) == (1, "", "earlier")
    assert message in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check absent.yaml", "absent.yaml: cannot read it: No such file"),
        ("check g.yaml --weights absent.npz", "absent.npz: cannot read it: No such file"),
        ("run g.yaml --input x=x.npy", "rows"),
        ("run g.yaml --input row=rows.npy", "did you mean 'rows'?"),
        ("run g.yaml --input x=g.yaml", "g.yaml: cannot read it as npy"),
        ("run g.yaml --input other.npz", "expected an array called x or rows, found ['z']"),
        (f"{RUN} --input x=x.npy", "input 'x' is given twice"),
        (f"{RUN} --device abacus", "'abacus'"),
        (f"{RUN} --output absent/out.npz", "absent/out.npz: cannot write it"),
    ],
)
def test_refusals(cli, line, message):
    np.savez("other.npz", z=X)
    status, out, err = cli(line)
    assert (status, out) == (1, "")
    assert message in err


@pytest.mark.parametrize(
    "line", ["", "walk", "run", "run g.yaml --input x.npy", "run g.yaml --output y.npy"]
)
def test_bad_usage(cli, line):
    status, _, err = cli(line)
    assert status == 2
    assert err.startswith("usage: nnc")


def test_check_lists_inputs_and_outputs(cli):
    status, out, _ = cli("check g.yaml")
    assert status == 0
    assert out.splitlines() == [
        "g.yaml: ok (nodes: 2, parameter elements: 2)",
        "  input  x: float32[n, 2]",
        "  input  rows: int32[k]",
        "  output y: float32[k, 2]",
        "  output file: float32[n, 2]",
    ]


def test_info_and_version(cli):
    assert cli("--version") == (0, f"nnc {nnc.__version__}\n", "")
    status, out, _ = cli("info")
    facts = dict(line.split(": ", 1) for line in out.splitlines())
    assert status == 0
    assert facts["version"] == nnc.__version__
    assert {"cpu", "reference"} <= set(facts["backends"].split(", "))
    assert facts["cpu instruction set"] in ("baseline", "avx2", "avx512")
    assert facts["threads"] == str(nnc.get_num_threads())


def test_a_process_reports_a_refusal_without_a_traceback(tmp_path):
    path = tmp_path / "my graph.yaml"
    path.write_text(GRAPH.replace("cmd: mul", "cmd: mull"))
    done = subprocess.run([sys.executable, "-m", "nnc", "check", path], capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"")
    assert done.stderr.decode() == f"{path}:8:11: unknown command 'mull'; did you mean 'mul'?\n"


def test_a_closed_pipe_ends_the_process_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        command = [sys.executable, "-m", "nnc", "info"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"")
