"""Released checkpoints of imported models resume, although the importer has changed."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import nnc
from nnc import cmd
from tests.compatibility import imports
from tests.training.outcome import contents, log

STORED = Path(__file__).with_name("checkpoints-2")


@pytest.fixture
def path(name, tmp_path):
    """The model, with its checkpoint in the folder `out` beside it."""
    (tmp_path / "out").mkdir()
    shutil.copy(STORED / f"{name}.safetensors", tmp_path / "out/checkpoint.safetensors")
    shutil.copy(STORED / f"{name}.csv", tmp_path / "log.csv")
    return Path(shutil.copy(STORED / f"{name}.onnx", tmp_path))


def train(path, weights=None, **changes):
    recipe = dataclasses.replace(imports.recipe(path, weights), **changes)
    return nnc.train(recipe, path.with_name("out"))


@pytest.mark.parametrize("name", imports.MODELS)
def test_the_model_is_the_one_that_was_saved_and_goes_on_learning(name, path, capsys):
    found = imports.outputs(train(path, epochs=1).model)
    assert "after step 2 of 2" in capsys.readouterr().out
    tolerance = 4 * np.finfo(found.dtype).resolution
    np.testing.assert_allclose(found, np.load(STORED / f"{name}.npy"), tolerance, tolerance)
    train(path, epochs=2)  # This leaves a checkpoint of today's version.
    history = train(path).history
    assert history[0].loss == pytest.approx(log(path.parent)[0]["loss"])
    assert history[2].loss < history[0].loss


@pytest.mark.parametrize("name", ["plain"])
def test_a_run_that_trained_the_right_parameters_follows_its_log(path):
    train(path)
    found, expected = ([row["loss"] for row in log(path.parent / f)] for f in ("out", ""))
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["biases"])
def test_tied_parameters_part_from_where_they_were(path):
    before = train(path, epochs=1).model.parameters
    assert before["b"].tolist() == before["c"].tolist() != [0] * 4
    after = train(path).model.parameters
    assert after["b"].tolist() != after["c"].tolist()


@pytest.mark.parametrize(("name", "fixed"), [("literals", "two"), ("buffers", "std")])
def test_what_was_wrongly_trained_stays_where_it_was_left(name, fixed, path):
    left = train(path, epochs=1).model.parameters[fixed].tolist()
    assert left != imports.MODELS[name][1][fixed].tolist()
    assert train(path).model.parameters[fixed].tolist() == left


@pytest.mark.parametrize("name", ["plain", "attention"])
def test_other_settings_are_refused(path):
    for changes, message in [
        ({"freeze": "v"}, "frozen parameters"),
        ({"optimizer": cmd.sgd(0.01)}, "its optimizer was"),
        ({"seed": 1}, "its seed was"),
    ]:
        with pytest.raises(nnc.FileError, match=message):
            train(path, **changes)


@pytest.mark.parametrize(("name", "other"), [("plain", "biases"), ("attention", "plain")])
def test_another_model_is_refused(path, other):
    shutil.copy(STORED / f"{other}.onnx", path)
    with pytest.raises(nnc.FileError, match="it differs in its graph"):
        train(path)


@pytest.mark.parametrize("name", imports.MODELS)
def test_a_new_checkpoint_resumes_to_the_same_bits(name, tmp_path):
    recipe = imports.recipe(STORED / f"{name}.onnx")
    nnc.train(dataclasses.replace(recipe, epochs=1), tmp_path / "out")
    for folder in ("out", "unbroken"):
        nnc.train(recipe, tmp_path / folder)
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_a_new_checkpoint_knows_its_model_by_the_file(tmp_path):
    path = Path(shutil.copy(STORED / "attention.onnx", tmp_path))
    train(path, epochs=1)
    for weights, changes, message in [
        ({"v": imports.wave(4, 4, phase=5)}, {}, "starting weights"),
        ({"epsilon": np.float32(0.01)}, {}, "graph"),
        (None, {"freeze": "gamma"}, "frozen parameters"),
        (None, {"unfreeze": "mask"}, "unfrozen parameters"),
    ]:
        with pytest.raises(nnc.FileError, match=f"it differs in its {message}"):
            train(path, weights, **changes)
    model = onnx.load(path)
    model.graph.node[0].doc_string = "Notes differ between two exports of one network."
    onnx.save(model, path)
    assert len(train(path, epochs=2).history) == 2
    next(node for node in model.graph.node if node.op_type == "Sqrt").op_type = "Exp"
    onnx.save(model, path)
    with pytest.raises(nnc.FileError, match="it differs in its graph"):
        train(path)
