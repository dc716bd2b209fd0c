"""Training a graph with state: each step runs as a new session."""

import numpy as np
import pytest

import nnc

MODEL = """
nnc: 1
arguments: {first: 1, epochs: 2}
inputs: {x: {shape: [batch, 2]}}
parameters: {w: {shape: [2], init: ones}}
STATE
nodes:
  - {cmd: mul, in: [x, w]}
  - {cmd: add, in: [^, offset], out: y}
  - {cmd: reduce_sum, axis: 0, keepdims: false, out: next}
outputs: y
train:
  inputs: {target: {shape: [batch, 2]}}
  nodes: [{cmd: mse, in: [y, target]}]
  data: data.npz
  optimizer: {cmd: sgd, rate: 0.1}
  batch_size: 4
  epochs: $epochs
"""
STATE = "states: {offset: {shape: [2], init: $first, update: next}}"


@pytest.fixture
def train(tmp_path):
    x = np.random.default_rng(0).random((8, 2), np.float32)
    np.savez(tmp_path / "data.npz", x=x, target=3 * x + 1)

    def train(section, folder, **arguments):
        (tmp_path / "g.yaml").write_text(MODEL.replace("STATE", section).replace("#\nnodes:\n", ""))
        recipe = nnc.load_recipe(tmp_path / "g.yaml", arguments=arguments)
        return nnc.train(recipe, tmp_path / folder, quiet=True).model

    return train


def test_steps_read_the_first_contents_and_the_model_keeps_its_state(train, tmp_path):
    expected = train("constants: {offset: {data: [1., 1.]}}", "constant").parameters["w"].numpy()
    train(STATE, "state", epochs=1)
    train(STATE, "state")  # resumes
    model = nnc.load(tmp_path / "state" / "model.yaml")
    assert np.array_equal(model.parameters["w"], expected)
    session, feed = model.compile().session(), {"x": np.ones((1, 2), np.float32)}
    session.run(feed)
    np.testing.assert_allclose(session.run(feed)["y"].numpy()[0], 2 * expected + 1, rtol=1e-6)


def test_other_first_contents_are_another_run(train):
    train(STATE, "out")
    with pytest.raises(nnc.Error, match="starting weights"):
        train(STATE, "out", first=2)


def test_a_loss_may_use_only_the_size_of_a_state(train):
    cache = "states: {seen: {shape: [past], data: [0, 0, 0]}}"
    first = "  - {cmd: set, value: past - 2, out: {name: offset, shape: [2]}}"
    sized = train(f"{cache}\nnodes:\n{first}\n#", "sized")
    assert np.array_equal(sized.parameters["w"], train(STATE, "state").parameters["w"])
