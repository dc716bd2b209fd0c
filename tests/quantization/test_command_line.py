"""`nnc quantize`, and its report."""

import re

import numpy as np
import pytest

import nnc
from nnc import cmd, nn
from nnc.cli import main
from tests.onnx.models import commands, noise


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Huge weights for a feature that is always 0 coarsen the second layer's scales."""
    monkeypatch.chdir(tmp_path)
    weights = {name: noise(32, 32, seed=seed) / 6 for seed, name in enumerate(["a", "b", "c"])}
    weights["a"][:, 0], weights["b"][0] = 0, 3
    graph = nnc.Graph()
    x = graph.input("x", (4, 32))
    for name, w in weights.items():
        x = cmd.relu()(x @ graph.parameter(name, w))
    graph.output("y", nn.BatchNorm1d(32)(x @ graph.parameter("d", noise(32, 32))))
    graph.save("model.yaml")
    np.save("x.npy", noise(18, 32))
    return tmp_path


@pytest.mark.parametrize("options", [[], ["--activations", "int8"], ["--calibrate"]])
def test_the_report_names_the_layer_that_loses_most(options, folder, capsys):
    assert main(["quantize", "model.yaml", "small.yaml", *options, "--input", "x=x.npy"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"size +16.9 kB +[45]\.\d+ kB +0.[23]\d\ntime .* ms .* ms", printed)
    assert re.search(r"layers that lose most +error\nb .*\n([acd] .*\n){3}$", printed)
    assert 0.5 < float(re.search(r"\ny +([\d.]+)%", printed)[1]) < 8
    assert ("quantize" in commands(nnc.load("small.yaml"))) == ("--calibrate" in options)


def test_without_samples_it_reports_the_size(folder, capsys):
    assert main(["quantize", "model.yaml", "s.yaml", "--to", "int4", "--exclude", "a", "b"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("size")
    assert {"a", "b", "c.codes", "c.offset"} < {*nnc.load("s.yaml").parameters}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--calibrate"], "needs samples"),
        (["--weights", "int4"], "write --to int4"),
        (["--group", "0"], "group must be"),
        (["--exclude", "e"], "no parameter matches"),
    ],
)
def test_a_refusal_writes_nothing(options, message, folder, capsys):
    assert main(["quantize", "model.yaml", "small.yaml", *options]) == 1
    assert message in capsys.readouterr().err
    assert not list(folder.glob("small*"))
