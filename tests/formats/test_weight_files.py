"""`save_weights` and `load_weights`."""

import json

import numpy as np
import pytest

import nnc
from nnc.formats import weights as module

INDEX = "model.safetensors.index.json"


def sample():
    return {
        "layer.weight": nnc.arange(6.0).reshape(2, 3).T,
        "steps": np.array(7),
        "empty": nnc.zeros((0, 2), "bool"),
        "half": nnc.ones((5,), "float16"),
    }


def contents(weights):
    return {name: (x.dtype, x.shape, x.tolist()) for name, x in weights.items()}


@pytest.mark.parametrize("name", ["w.safetensors", "w.NPZ", INDEX])
def test_weights_come_back(name, tmp_path):
    nnc.save_weights(tmp_path / name, sample(), shard_bytes=20)
    loaded = nnc.load_weights(str(tmp_path / name))
    assert contents(loaded) == contents(sample())
    assert all(isinstance(x, nnc.Tensor) and x.writable for x in loaded.values())


def test_a_folder_stands_for_its_weights(tmp_path):
    with pytest.raises(nnc.FileError, match="holds no safetensors"):
        nnc.load_weights(tmp_path)
    nnc.save_weights(
        tmp_path / INDEX, {"a": nnc.ones((3,), "bfloat16"), **sample()}, shard_bytes=20
    )
    assert nnc.load_weights(tmp_path)["a"].dtype == "bfloat16"
    (tmp_path / INDEX).unlink()
    with pytest.raises(nnc.FileError, match="several files"):
        nnc.load_weights(tmp_path)


def test_shards_are_replaced_together_or_not_at_all(tmp_path, monkeypatch):
    path, write = tmp_path / INDEX, module.write_safetensors
    nnc.save_weights(path, {"old": nnc.ones((2,))})
    nnc.save_weights(path, sample(), shard_bytes=20)
    shards = set(json.loads(path.read_text())["weight_map"].values())
    assert len(shards) == 2

    def fill_disk(path, arrays):
        if "second" in arrays:
            raise OSError("no space left")
        write(path, arrays)

    monkeypatch.setattr(module, "write_safetensors", fill_disk)
    with pytest.raises(nnc.FileError, match="no space left"):
        nnc.save_weights(path, dict.fromkeys(["first", "second"], nnc.ones((4,))), shard_bytes=16)
    assert contents(nnc.load_weights(path)) == contents(sample())
    assert {each.name for each in tmp_path.iterdir()} == {INDEX, *shards}


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("w.pt", {}, "must end in"),
        ("w.npz", [1], "must map names"),
        ("w.npz", {1: np.ones(1)}, "must be text"),
        ("w.npz", {"a": "text"}, "'a': expected a tensor"),
        ("w.safetensors", {"__metadata__": np.ones(1)}, "reserves"),
        ("missing/w.safetensors", {}, "cannot write"),
    ],
)
def test_a_refused_save_writes_nothing(name, weights, message, tmp_path):
    with pytest.raises(nnc.Error, match=message):
        nnc.save_weights(tmp_path / name, weights)
    assert not list(tmp_path.iterdir())


def test_a_refused_load_names_the_cause(tmp_path):
    (tmp_path / "w.pth").write_bytes(b"PK\x03\x04" + bytes(20))
    np.savez(tmp_path / "w.npz", waves=np.ones(2, complex))
    for name, message in [
        ("w.pth", "no pickles"),
        ("w.npz", "'waves'"),
        ("no.npz", "No such file"),
    ]:
        with pytest.raises(nnc.Error, match=message):
            nnc.load_weights(tmp_path / name)
