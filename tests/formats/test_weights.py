"""Weights as others publish them: in shards, and with dtypes that nnc lacks."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import nnc
from nnc.cli import main
from tests.onnx.models import write

INDEX = "hub/model.safetensors.index.json"
SHARDS = {"a": "model-1.safetensors", "b": "model-2.safetensors", "n": "model-2.safetensors"}
ARRAYS = {"a": np.float32([1, 2]), "b": np.float32([10, 20]), "n": np.int64([3])}
GRAPH = "nnc: 1\nnodes: [{cmd: add, in: [a, b], out: y}]\noutputs: [y]\n"


def write_index(**changes):
    Path(INDEX).write_text(json.dumps({"metadata": {}, "weight_map": SHARDS | changes}))


@pytest.fixture(autouse=True)
def shards(load):
    Path("hub").mkdir()
    for file in set(SHARDS.values()):
        save_file({name: ARRAYS[name] for name in SHARDS if SHARDS[name] == file}, f"hub/{file}")
    write_index()


def result(graph):
    return graph.compile().run()["y"].tolist()


def test_shards_serve_wherever_weights_do(load, tmp_path):
    assert result(load(f"{GRAPH}weights: {INDEX}")) == [11, 22]
    assert result(load(GRAPH, weights=INDEX)) == [11, 22]
    assert main(["convert", "g.yaml", "whole.yaml", "--weights", INDEX]) == 0
    assert result(nnc.load("whole.yaml")) == [11, 22]
    zeros = np.zeros(2, np.float32)
    model = write(tmp_path, "() => (float[2] y) { y = Add(a, b) }", a=zeros, b=zeros)
    assert result(nnc.load(model, weights=INDEX)) == [11, 22]


def test_a_shard_may_be_a_link_or_lie_in_a_subfolder(load):
    Path("hub/model-1.safetensors").rename("blob")
    Path("hub/parts").mkdir()
    Path("hub/parts/a.safetensors").symlink_to("../../blob")
    write_index(a="parts/a.safetensors")
    assert result(load(GRAPH, weights=INDEX)) == [11, 22]


def test_a_shard_that_is_not_needed_may_be_absent(load):
    write_index(head="absent.safetensors")
    assert result(load(GRAPH, weights=INDEX)) == [11, 22]


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("absent.safetensors", "the shard that holds 'b': hub/absent.safetensors: .* No such file"),
        ("cut.safetensors", "the shard that holds 'b': hub/cut.safetensors: cannot read it as"),
        ("model-1.safetensors", "it says that model-1.safetensors holds 'b', but it does not"),
        ("../hub/model-2.safetensors", "the shard of 'b' must lie in the index's folder"),
        ("/model-2.safetensors", "the shard of 'b' must lie in the index's folder"),
        ("pytorch_model-2.bin", "the shard of 'b' must be a .safetensors file"),
        ("model.safetensors.index.json", "the shard of 'b' must be a .safetensors file"),
        (None, "the shard of 'b' must be a .safetensors file"),
    ],
)
def test_a_bad_shard_is_named(load, place, message):
    Path("hub/cut.safetensors").write_bytes(Path("hub/model-2.safetensors").read_bytes()[:-1])
    write_index(b=place)
    with pytest.raises(nnc.FileError, match=f"{INDEX}: {message}"):
        load(GRAPH, weights=INDEX)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"hidden_size": 8}', "expected an index of shards, whose 'weight_map'"),
        ("[]", "expected an index of shards"),
        ('{"weight_map": {', "cannot read it as an index of safetensors shards"),
        ('{"weight_map": {"a": "model-1.safetensors"}}', "unknown symbol or weight 'b'"),
    ],
)
def test_a_bad_index_is_named(load, text, message):
    Path(INDEX).write_text(text)
    with pytest.raises(nnc.Error, match=message):
        load(GRAPH, weights=INDEX)


@pytest.mark.parametrize(
    ("code", "size", "name"),
    [
        ("F8_E4M3", 1, "float8_e4m3"),
        ("F8_E5M2", 1, "float8_e5m2"),
    ],
)
def test_a_dtype_that_nnc_lacks_stops_only_what_needs_it(load, code, size, name):
    header = {
        "a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
        "b": {"dtype": code, "shape": [2], "data_offsets": [8, 8 + 2 * size]},
    }
    text = json.dumps(header).encode()
    data = len(text).to_bytes(8, "little") + text + ARRAYS["a"].tobytes() + bytes(2 * size)
    Path("w.safetensors").write_bytes(data)
    assert result(load(GRAPH.replace("[a, b]", "[a, a]"), weights="w.safetensors")) == [2, 4]
    with pytest.raises(nnc.DTypeError, match=rf"w.safetensors: 'b' has dtype {name} \({code}\)"):
        load(GRAPH, weights="w.safetensors")
