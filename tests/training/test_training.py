import dataclasses
import importlib.util
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.training.outcome import contents, log


def regression(x, y, optimizer, **options):
    g = nnc.Graph()
    w = g.parameter("w", np.zeros(x.shape[1]))
    guess = g.add(cmd.gemm(), [g.input("x", ("n", x.shape[1]), "float64"), w])
    g.output("guess", guess)
    g.output("loss", g.add(cmd.mse(), [guess, g.input("y", ("n",), "float64")]))
    return nnc.Recipe(g, "loss", optimizer, {"x": x, "y": y}, **options)


def test_a_run_is_the_plain_loop_with_a_short_last_batch(tmp_path):
    x, y = np.split(np.random.default_rng(0).normal(size=(14, 4)), [3], axis=1)
    y, held = y[:, 0], {"x": x[11:], "y": y[11:, 0]}
    options = {"epochs": 2, "batch_size": 2, "shuffle": False, "validation": held}
    recipe = regression(x[:11], y[:11], cmd.sgd(0.1), schedule=lambda step: 1 / step, **options)
    model, history = nnc.train(recipe, tmp_path, quiet=True)

    w, step, expected = np.zeros(3), 0, []
    for epoch in (1, 2):
        errors = []
        for rows in np.split(np.arange(11), range(2, 11, 2)):
            step += 1
            errors.extend(error := x[rows] @ w - y[rows])
            w = w - 0.1 / step * 2 * error @ x[rows] / len(rows)
        losses = np.mean(np.square(errors)), np.mean((held["x"] @ w - held["y"]) ** 2)
        expected.append(pytest.approx((epoch, step, 0.1 / step, losses[0], None, losses[1], None)))
    assert history == expected
    assert log(tmp_path) == [epoch._asdict() for epoch in history]
    assert model.parameters["w"].numpy() == pytest.approx(w, rel=1e-12)
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["guess"])
    assert recipe.graph.parameters["w"].tolist() == [0, 0, 0]


class Watched(np.ndarray):
    """Notes the rows that are read of it."""

    def __getitem__(self, rows):
        self.reads.append(rows)
        return np.asarray(self)[rows]


def test_each_epoch_has_its_own_order_and_none_of_the_held_out_samples(tmp_path):
    x = np.ones((20, 1)).view(Watched)
    x.reads = []
    recipe = regression(x, np.ones(20), cmd.sgd(0.1), epochs=2, batch_size=4, validation=0.25)
    nnc.train(recipe, tmp_path, quiet=True)
    first, held, second, again = np.split(np.concatenate(x.reads[-12:]), [15, 20, 35])
    assert sorted([*first, *held]) == sorted([*second, *held]) == list(range(20))
    assert held.tolist() == again.tolist() != list(range(15, 20))
    assert sorted(first) != first.tolist() != second.tolist()


def test_the_result_runs_without_labels_and_scores_as_logged(cli, data):
    status, out, err = cli("train g.yaml")
    assert (status, err) == (0, "")
    assert out.splitlines()[-1] == "saved g-trained/model.yaml"
    rows = nnc.load_recipe("g.yaml").validation_batches.rows
    np.save("held.npy", data["x"][rows])
    assert cli("run g-trained/model.yaml --input x=held.npy --output out.npz")[0] == 0
    with np.load("out.npz") as results:
        logits, labels = results["logits"].astype(float), data["label"][rows]
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(24), labels]
    last = log("g-trained")[-1]
    assert last["validation_loss"] == pytest.approx(losses.mean(), rel=1e-5)
    assert last["validation_accuracy"] == np.mean(logits.argmax(1) == labels) > 0.8
    assert f"validation accuracy {last['validation_accuracy']:.2%}" in out
    assert list(nnc.load("g-trained/model.yaml").inputs) == ["x"]


@pytest.mark.parametrize(
    ("command", "scores", "labels", "accuracy"),
    [
        (cmd.softmax_crossentropy(ignore_index=-1), [[1, 2], [2, 1], [1, 2]], [1, 1, -1], 1 / 2),
        (cmd.categorical_crossentropy(), [[0.2, 0.8], [0.7, 0.3]], [[0.1, 0.9], [1.0, 0]], 1),
        (cmd.sigmoid_binary_crossentropy(), [[0.2, -1], [3, 3]], [[1.0, 0], [0, 1]], 3 / 4),
        (cmd.binary_crossentropy(), [[0.2, 0.1], [0.6, 0.6]], [[1.0, 0], [0, 1]], 2 / 4),
    ],
)
def test_accuracy_follows_the_kind_of_loss(tmp_path, command, scores, labels, accuracy):
    g, labels = nnc.Graph(), nnc.tensor(labels)
    y = g.output("y", g.add(cmd.mul(), [g.input("x", ("n", 2)), g.parameter("w", 1.0)]))
    loss = g.add(command, [y, g.input("labels", ("n", *labels.shape[1:]), labels.dtype)])
    recipe = nnc.Recipe(g, loss, cmd.sgd(0.1), {"x": np.array(scores), "labels": labels})
    assert nnc.train(recipe, tmp_path, quiet=True).history[0].accuracy == accuracy


def test_a_lone_last_sample_joins_the_batch_before_it_under_batch_norm(project):
    project("batch_size: 16", "batch_size: 71")
    assert [e.step for e in nnc.train(nnc.load_recipe("g.yaml"), "out").history] == [1, 2, 3]


def test_every_form_of_data_gives_the_same_run(project, data):
    nnc.train(nnc.load_recipe("g.yaml"), "npz")
    np.save("x.npy", np.asfortranarray(data["x"].astype(">f8")))
    np.savez("other.npz", y_train=data["label"].astype(np.float32), y_test=[0])
    project("data: data.npz", "data: {x: x.npy, label: {file: other.npz, from: y_train}}")
    nnc.train(nnc.load_recipe("g.yaml"), "npy")
    assert contents("npy") == contents("npz")


def test_npy_data_stays_on_disk(project):
    # Files with holes: 128 MiB of samples that take no room.
    np.lib.format.open_memmap("x.npy", "w+", np.float32, (2**13, 2**12))
    np.save("y.npy", np.zeros(2**13, np.float32))
    Path("wide.yaml").write_text("""
        nnc: 1
        inputs: {x: {shape: [n, 4096]}}
        parameters: {w: {shape: [4096], init: 1}}
        nodes: [{cmd: gemm, in: [x, w], out: guess}]
        outputs: [guess]
        train:
          inputs: {y: {shape: [n]}}
          nodes: [{cmd: mse, in: [guess, y]}]
          data: {x: x.npy, y: y.npy}
          batch_size: 256
          optimizer: adam
    """)
    recipe = nnc.load_recipe("wide.yaml")
    assert isinstance(recipe.data["x"], np.memmap)
    tracemalloc.start()
    try:
        history = nnc.train(recipe, "out").history
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert history[0].step == 32
    assert peak < Path("x.npy").stat().st_size / 4


def changed(before, after):
    return {
        name
        for name, value in after.parameters.items()
        if name not in before or value.tolist() != before.parameters[name].tolist()
    }


def test_fine_tuning_a_file_replaces_the_head_and_keeps_what_is_frozen(project):
    pretrained = nnc.train(nnc.load_recipe("g.yaml"), "first").model
    head = "parameters: {head.weight: {shape: [5, 8], init: xavier}}\noutputs:"
    project(
        "fc.weight, fc.bias",
        "head.weight",
        "outputs:",
        head,
        "start.npz",
        "first/model.safetensors",
    )
    project("clip_norm: 1", "freeze: [body.*, bn.*]")
    history = nnc.train(nnc.load_recipe("g.yaml"), "second").history
    tuned = nnc.load("second/model.yaml")
    assert changed(pretrained, tuned) == {"head.weight"}
    assert set(tuned.parameters) - set(pretrained.parameters) == {"head.weight"}
    assert "body.weight" in tuned.parameters
    assert history[-1].validation_loss < history[0].validation_loss


def test_a_frozen_batch_norm_goes_by_its_statistics(project, data):
    project("p: 0.1", "p: 0")
    recipe = dataclasses.replace(
        nnc.load_recipe("g.yaml"), optimizer=cmd.sgd(0), freeze="bn.*", validation=data, epochs=1
    )
    (epoch,) = nnc.train(recipe, "out").history
    assert epoch.loss == pytest.approx(epoch.validation_loss, rel=1e-5)


def test_statistics_move_when_only_scale_and_bias_are_frozen(project):
    recipe = dataclasses.replace(nnc.load_recipe("g.yaml"), freeze=["*.weight", "bn.bias"])
    assert changed(recipe.graph, nnc.train(recipe, "out").model) == {"bn.mean", "bn.var", "fc.bias"}


def test_plot(cli):
    pytest.importorskip("matplotlib")
    assert cli("train g.yaml --output out --plot --quiet")[:2] == (0, "")
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_without_matplotlib_is_refused_before_training(cli, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    status, _, err = cli("train g.yaml --output out --plot")
    assert (status, Path("out").exists()) == (1, False)
    assert "pip install matplotlib" in err


def test_files_that_training_did_not_write_are_not_replaced(cli):
    Path("log.csv").write_text("mine")
    status, _, err = cli("train g.yaml --output . --restart")
    assert (status, Path("log.csv").read_text()) == (1, "mine")
    assert "choose another folder" in err
    Path("g.yaml").rename("model.yaml")
    assert "the trained model would replace it" in cli("train model.yaml --output .")[2]


def test_a_folder_takes_one_run_at_a_time(project):
    recipe = nnc.load_recipe("g.yaml")
    intruding = dataclasses.replace(recipe, schedule=lambda step: nnc.train(recipe, "out"))
    with pytest.raises(nnc.FileError, match="out: another run is training into it"):
        nnc.train(intruding, "out")


def test_a_bad_label_names_its_step(cli, project, data):
    np.savez("data.npz", x=data["x"], label=np.where(np.arange(96) == 40, 3, 0))
    project("validation: 0.25", "shuffle: false")
    status, _, err = cli("train g.yaml")
    assert status == 1
    assert err.startswith("g.yaml: step 3: ")


@pytest.mark.parametrize(
    "change",
    [
        {"graph": "g.yaml"},
        {"loss": "absent"},
        {"optimizer": cmd.relu()},
        {"data": None},
        {"data": {"x": 1, "label": 2}},
        {"data": {"x": np.array([["a"] * 4] * 8), "label": np.zeros(8)}},
        {"validation": "data.npz"},
        {"validation": True},
        {"schedule": 0.5},
        {"freeze": 3},
        {"seed": -1},
    ],
    ids=str,
)
def test_bad_arguments_write_nothing(project, change):
    with pytest.raises(nnc.Error):
        nnc.train(dataclasses.replace(nnc.load_recipe("g.yaml"), **change), "out")
    assert not Path("out").exists()
