"""Runs over the user's own sources, with metrics, callbacks, the best model and early stopping."""

import dataclasses
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nnc
from nnc import cmd, nn
from tests.distributed.launch import launch
from tests.training.subjects import (
    SOURCES,
    Loader,
    X,
    Y,
    assert_same,
    by_epoch,
    classifier,
    layers,
    seeded,
    train_from_sources,
)
from tests.training.test_ranks import assert_same_run


def recipe_for(data, **options):
    g = classifier(seeded(lambda: layers(nnc, 0.2)))
    return nnc.Recipe(g, "loss", cmd.adam(rate=0.05), data, **{"batch_size": 7, **options})


def test_all_forms_of_the_same_data_train_alike(tmp_path):
    samples, batches = SOURCES["samples"](), SOURCES["batches"]()
    forms = [(X, Y), {"x": list(X), "y": Y}, samples, batches, iter(samples), lambda: iter(batches)]
    first, *others = (
        nnc.train(recipe_for(data, shuffle=False, prefetch=number % 3), tmp_path / str(number))
        for number, data in enumerate(forms)
    )
    for other in others:
        assert other.history == first.history
        assert_same(other.model.parameters, first.model.parameters)


@pytest.mark.parametrize("source", SOURCES)
def test_a_run_resumes_to_the_same_bits_inside_an_accumulation(source, tmp_path):
    options = {"epochs": 3, "accumulate": 2, "ema": 0.5, "validation": (X, Y), "keep_best": True}

    def train(folder, metric=lambda outputs, inputs: outputs["logits"].max(1)):
        recipe = recipe_for(SOURCES[source](), metrics={"top": metric}, **options)
        return nnc.train(recipe, tmp_path / folder, checkpoint_seconds=0, quiet=True)

    def failing(outputs, inputs, calls=iter(range(99))):  # noqa: B008
        if next(calls) == 8:  # after five training batches and three of validation
            raise KeyboardInterrupt
        return outputs["logits"].max(1)

    with pytest.raises(KeyboardInterrupt):
        train("broken", failing)
    stored = nnc.load_weights(tmp_path / "broken" / "checkpoint.safetensors")
    assert [stored[f"nnc.optimizer/{name}"].item() for name in ("step", "accumulated")] == [2, 1]
    train("broken"), train("whole")
    for name in ("log.csv", "model.safetensors", "checkpoint.safetensors"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_two_ranks_share_the_batches_of_every_source_and_stop_together(tmp_path):
    assert launch(2, "-m", "tests.training.subjects", str(tmp_path / "ranks")) == (0, "", "")
    train_from_sources(tmp_path / "alone", data_parallel=False)
    for name in SOURCES:
        assert_same_run(tmp_path / "ranks" / name, tmp_path / "alone" / name)


def test_a_source_that_raises_leaves_a_good_checkpoint_and_no_thread(tmp_path):
    threads, loader = threading.active_count(), Loader(fails_at=4)
    with pytest.raises(OSError, match="the disk is gone"):
        nnc.train(recipe_for(loader, epochs=2), tmp_path / "broken")
    assert threading.active_count() == threads
    assert threading.main_thread() not in loader.threads
    resumed, whole = (
        nnc.train(recipe_for(Loader(), epochs=2), tmp_path / name) for name in ("broken", "whole")
    )
    assert_same(resumed.model.parameters, whole.model.parameters)


def test_a_module_learns_from_sequences_of_varying_lengths(tmp_path):
    rng = np.random.default_rng(0)
    texts = [rng.integers(1, 6, length) for length in rng.integers(2, 9, 40)]
    net = seeded(lambda: nn.Sequential(nn.Embedding(6, 8), nn.Linear(8, 2)))
    arguments = net, cmd.softmax_crossentropy(ignore_index=-100), cmd.adam(rate=0.1)
    data = [(ids, ids % 2) for ids in texts]
    with pytest.raises(nnc.ShapeError, match=r"state a filler, as in padding=\{'\w+': 0\}"):
        nnc.train(nnc.Recipe(*arguments, data), tmp_path / "unpadded")
    recipe = nnc.Recipe(*arguments, data, batch_size=8, padding={"input": 0, "target": -100})
    model, history = nnc.train(dataclasses.replace(recipe, epochs=3), tmp_path / "padded")
    assert history[-1].accuracy == 1
    net.load_state_dict(model.parameters)
    for trained in (net, model):
        assert trained(nnc.arange(1, 6)[None]).argmax(-1).tolist() == [[1, 0, 1, 0, 1]]


@pytest.mark.parametrize("source", ["arrays", "samples", "loader", "iterator", "generator"])
def test_a_module_and_a_loss_function_train_as_their_graph_does(source, tmp_path):
    def data():
        if source == "generator":
            return iter(Loader())
        return iter(SOURCES["samples"]()) if source == "iterator" else SOURCES[source]()

    net = seeded(lambda: layers(nnc, 0.2))
    recipe = nnc.Recipe(net, nn.CrossEntropyLoss(), cmd.adam(rate=0.05), data(), batch_size=7)
    if source == "loader":
        recipe = dataclasses.replace(recipe, data=data())  # tracing has read an epoch
    model = nnc.train(recipe, tmp_path / "module").model
    assert_same(model.parameters, nnc.train(recipe_for(data()), tmp_path / "g").model.parameters)
    net.load_state_dict(model.parameters)
    x = nnc.tensor(X, "float32")
    assert_allclose(net.eval()(x).numpy(), model(x).numpy(), 0, 1e-6)


def test_pytorch_data_serves_a_module_as_it_is(tmp_path):
    tensors = torch.tensor(X), torch.tensor(Y)
    samples = torch.utils.data.TensorDataset(*tensors)
    loader = torch.utils.data.DataLoader(samples, 7)

    class Streamed(torch.utils.data.IterableDataset):
        __len__ = samples.__len__

        def __iter__(self):
            return (samples[index] for index in range(21))

    def loss(data, folder, **options):
        arguments = seeded(lambda: layers(nnc)), nn.CrossEntropyLoss(), cmd.sgd(0.1), data
        recipe = nnc.Recipe(*arguments, epochs=2, batch_size=7, shuffle=False, **options)
        return nnc.train(recipe, tmp_path / folder).history[-1].loss

    with pytest.raises(nnc.ShapeError, match=r"may be batches or samples: .* \['batch', 4\]\} for"):
        loss(list(loader), "list")
    name = next(
        iter(nnc.Recipe(layers(nnc), nn.CrossEntropyLoss(), cmd.sgd(1), loader).graph.inputs)
    )
    losses = {loss(data, str(i)) for i, data in enumerate([tensors, samples, loader, Streamed()])}
    assert losses == {loss(list(loader), "list", shapes={name: ["batch", 4]})}


def test_metrics_callbacks_the_best_model_and_early_stopping(tmp_path, capsys):
    def recall(outputs, inputs):
        wanted = inputs["y"] == 0
        return (outputs["logits"].argmax(1)[wanted] == 0).sum(), wanted.sum()

    # The held-out labels are wrong, so learning soon makes their loss worse.
    wrong, steps, models = (Y + 1) % 3, [], []
    options = {"validation": (X, wrong), "keep_best": True, "patience": 2, "ema": 0.5}
    recipe = recipe_for((X, Y), epochs=50, metrics={"recall": recall, "mean": "logits"}, **options)
    model, history = nnc.train(
        recipe,
        tmp_path,
        on_step=lambda step, loss: steps.append(step) or 1,
        on_epoch=lambda epoch, model: models.append(model),
    )
    best = int(np.argmin([epoch.validation_loss for epoch in history]))
    assert len(history) == best + 3
    assert steps == list(range(1, 3 * len(history) + 1))
    assert_same(nnc.load(tmp_path / "model.yaml").parameters, models[best].parameters)
    logits = model(nnc.tensor(X, "float32")).numpy()
    expected = np.mean(logits.argmax(1)[wrong == 0] == 0), logits.mean()
    found = [history[best].metrics[f"validation_{name}"] for name in ("recall", "mean")]
    assert_allclose(found, expected, 0, 1e-6)
    header = (tmp_path / "log.csv").read_text().splitlines()[0]
    assert header.endswith("validation_accuracy,recall,mean,validation_recall,validation_mean")
    assert f"has not improved since epoch {best + 1}" in capsys.readouterr().out
    again = nnc.train(recipe, tmp_path)
    assert [each.columns() for each in again.history] == [each.columns() for each in history]
    assert_same(again.model.parameters, model.parameters)


def test_a_callback_ends_the_run_where_it_can_resume(tmp_path, capsys):
    recipe = recipe_for((X, Y), epochs=3)
    stopped = nnc.train(recipe, tmp_path, on_step=lambda step, loss: step == 4)
    assert len(stopped.history) == 1
    assert Path(tmp_path, "model.yaml").exists()
    assert len(nnc.train(recipe, tmp_path, on_epoch=lambda epoch, _: True).history) == 2
    assert "after step 4 of 9" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (iter([]), {"epochs": 2}, "an iterator serves only one epoch"),
        (iter([]), {}, "gave nothing for epoch 1"),
        ([], {}, "it has no samples"),
        (3, {}, "or a data source, found 3"),
        (lambda: 3, {}, "must return an iterable"),
        ([(X[0],)], {}, r"an array for each of \['x', 'y'\], found 1"),
        ([{"x": X[0], "Y": 1}], {}, "no array for input 'y'"),
        ([(X[0], "cat")], {}, "input 'y': expected numbers, found 'cat'"),
        ([(X, 1)], {}, "neither a sample nor a batch"),
        (iter([(X, Y), (X[0], 1)]), {}, "mixes samples and batches"),
        (iter([(X, Y[:3])]), {}, "as many samples of each input"),
        (Loader(), {"validation": 0.2}, "no share of an iterable"),
        ((X, Y), {"accumulate": 4}, "fewer than 4 batches"),
        ((X, Y), {"padding": {"z": 0}}, "padding: unknown input 'z'"),
        ((X, Y), {"augment": {"flip": True}}, "the data has none"),
        ((X, Y), {"monitor": "validation_loss"}, "the log has no metric 'validation_loss'"),
        ((X, Y), {"metrics": {"m": "logits"}, "monitor": "m"}, "'min' or 'max'"),
        ((X, Y), {"metrics": {"loss": "logits"}}, "cannot name a metric"),
        ((X, Y), {"metrics": {"m": lambda *_: None}}, "metric 'm' must return numbers"),
    ],
)
def test_refusals(data, options, message, tmp_path):
    with pytest.raises(nnc.Error, match=message):
        nnc.train(recipe_for(data, **options), tmp_path)


def test_a_last_sample_joins_the_batch_before_it_under_batch_norm():
    batches = recipe_for(by_epoch, batch_size=10).training_batches.epoch(1, is_training=True)
    feeds = [batch.read(slice(None)) for batch in batches]
    assert [len(feed["y"]) for feed in feeds] == [10, 11]
    assert_array_equal(np.bincount(np.concatenate([feed["y"] for feed in feeds])), np.bincount(Y))
