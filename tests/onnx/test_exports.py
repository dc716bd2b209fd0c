"""Small networks as PyTorch's exporters write them, beside ONNX Runtime. See export.py."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.runtime import constants
from tests.onnx.models import check, commands, noise

FOLDER = Path(__file__).with_name("exports")
DECOMPOSED = {"softmax", "erf", "tanh", "pow", "ewsqrt", "sigmoid", "isnan"}


def exports(*architectures):
    found = [sorted(FOLDER.glob(f"{each}-*")) for each in architectures]
    assert all(len(paths) >= 2 for paths in found)
    return pytest.mark.parametrize("name", [path.name for paths in found for path in paths])


@pytest.fixture
def path(name, tmp_path):
    return Path(shutil.copy(FOLDER / name, tmp_path))


def require_fused_layers(graph):
    assert commands(graph).count("scaled_dot_product_attention") == 2
    assert not DECOMPOSED & set(commands(graph))
    assert all(
        ".weight" in name or ".bias" in name or value.size > 1
        for name, value in graph.parameters.items()
    )


def tokens(batch, length):
    return np.random.default_rng(length).integers(0, 50, (batch, length))


def padded(*lengths):
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return {"input_ids": tokens(*mask.shape), "attention_mask": mask.astype(np.int64)}


def step(graph, batch, past, length):
    """The last sequence is padded on the left, so its first query sees no key."""
    mask = np.ones((batch, past + length), np.int64)
    mask[1:, :1] = 0
    cache = {
        name: noise(batch, symbol.shape[1], past, symbol.shape[3], seed=seed)
        for seed, (name, symbol) in enumerate(graph.inputs.items())
        if symbol.ndim == 4
    }
    return {"input_ids": tokens(batch, length), "attention_mask": mask, **cache}


@exports("resnet50")
def test_resnet(path):
    check(path, {"image": noise(1, 3, 32, 32)}, {"image": noise(3, 3, 32, 32)})


@exports("unet")
def test_unet(path):
    check(path, {"volume": noise(1, 1, 8, 12, 16)}, {"volume": noise(2, 1, 16, 8, 8)})


@exports("idioms")
def test_a_squeeze_and_an_assignment_through_a_mask(path):
    check(path, {"x": noise(2, 1, 5)}, {"x": noise(3, 1, 8)}, {"x": np.ones((4, 1, 2), "float32")})


@exports("vit")
def test_vit(path):
    require_fused_layers(
        check(path, {"image": noise(1, 3, 16, 16)}, {"image": noise(3, 3, 16, 16)})
    )


@exports("bert")
def test_bert(path):
    require_fused_layers(check(path, padded(1), padded(20, 3, 0), padded(32, 31)))


@exports("gpt2", "llama")
def test_decoders(path):
    graph = nnc.load(path)
    steps = [step(graph, *sizes) for sizes in ((1, 0, 9), (1, 9, 1), (2, 0, 4), (2, 7, 3))]
    require_fused_layers(check(path, *steps))


@exports("gpt2")
def test_a_new_length_packs_no_weights(name, monkeypatch):
    graph = nnc.load(FOLDER / name)
    plan = graph.compile()
    plan.run(step(graph, 1, 0, 1))
    monkeypatch.setattr(constants, "pack", lambda *_: pytest.fail("a weight was packed again"))
    for past in range(1, 8):
        assert plan.run(step(graph, 1, past, 1))["present.1.key"].shape == (1, 2, past + 1, 8)


@exports("bert")
def test_heads_are_split_and_joined_without_copies(name):
    schedule = nnc.load(FOLDER / name).compile().schedule_for({"batch": 3, "sequence": 20})
    copies = [task for task in schedule.tasks if task.call.command is cmd.data_transfer()]
    assert not [task for task in copies if task.outputs[0].dtype.is_float]


def test_a_sequence_longer_than_the_table_of_positions_is_refused():
    plan = nnc.load(FOLDER / "bert-sdpa-script.onnx").compile()
    assert plan.run(padded(32))["last_hidden_state"].shape == (1, 32, 16)
    with pytest.raises(nnc.ShapeError, match=r"embeddings.* \[1, 32\] to \[1, 33\]"):
        plan.run(padded(33))


@pytest.mark.parametrize("name", ["bert-sdpa-dynamo.onnx", "bert-eager-script.onnx"])
def test_fine_tuning_moves_every_parameter(name):
    graph = nnc.load(FOLDER / name)
    start = {name: value.numpy().copy() for name, value in graph.parameters.items()}
    target = graph.constant("target", noise(3, 6, 16))
    loss = graph.add(cmd.mse(), ["last_hidden_state", target], out="loss")
    plan = graph.minimize(loss, cmd.adam(rate=0.01)).compile(outputs=[loss])
    losses = [plan.run(padded(6, 4, 2))["loss"].item() for _ in range(30)]
    assert losses[-1] < losses[0] / 3
    assert start
    assert not [name for name in start if np.array_equal(start[name], graph.parameters[name])]
