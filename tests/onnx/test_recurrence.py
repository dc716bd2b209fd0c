"""LSTM, GRU and RNN beside ONNX Runtime, with the options that ONNX's node tests leave out."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.onnx.models import assert_close, check, commands, noise, peer, write

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
FEATURES, HIDDEN = 3, 5
BOTH = 'direction="bidirectional"'


def model(folder, kind, attributes="", layout=0, dtype="float32"):
    """One node with every input and output, and a feed with an empty sequence in it."""
    is_lstm, directions = kind == "LSTM", 1 + (BOTH in attributes)
    rows, real = GATES[kind] * HIDDEN, {"float32": "float", "float64": "double"}.get(dtype, dtype)
    shapes = {"W": (rows, FEATURES), "R": (rows, HIDDEN), "B": (2 * rows,)}
    shapes |= {"P": (3 * HIDDEN,)} if is_lstm else {}
    weights = {name: noise(directions, *shape) / 2 for name, shape in shapes.items()}
    states = ["h", "c"][: 1 + is_lstm]
    outer, state = ("b, t", f"b, {directions}") if layout else ("t, b", f"{directions}, b")
    settings = ", ".join(filter(None, (f"hidden_size={HIDDEN}, layout={layout}", attributes)))
    text = f"""
        ({real}[{outer}, {FEATURES}] x, int32[b] n,
         {", ".join(f"{real}[{state}, {HIDDEN}] {name}" for name in states)})
        => ({real}[?, ?, ?, ?] y, {", ".join(f"{real}[?, ?, ?] y{name}" for name in states)}) {{
            y, y{", y".join(states)} = {kind}<{settings}>(
                x, W, R, B, n, {", ".join(states)}{", P" * is_lstm})
        }}"""
    feed = {"x": noise(6, 4, FEATURES)}
    feed |= {name: noise(directions, 4, HIDDEN, seed=ord(name)) for name in states}
    feed = {name: (x.swapaxes(0, 1) if layout else x).astype(dtype) for name, x in feed.items()}
    path = write(folder, text, **{name: w.astype(dtype) for name, w in weights.items()})
    return path, feed | {"n": np.array([6, 0, 2, 5], np.int32)}


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("LSTM", BOTH),
        ("LSTM", 'direction="reverse", clip=0.4'),
        ("LSTM", "input_forget=1"),
        ("LSTM", 'activations=["HardSigmoid", "Softsign", "Softplus"], '
                 "activation_alpha=[0.3], activation_beta=[0.4]"),
        ("GRU", f"{BOTH}, linear_before_reset=1"),
        ("GRU", 'direction="reverse", clip=0.6'),
        ("GRU", f'{BOTH}, activations=["Sigmoid", "ScaledTanh", "HardSigmoid", "Elu"], '
                "activation_alpha=[0.7, 0.1, 0.5], activation_beta=[1.2, 0.6]"),
        ("RNN", BOTH),
        ("RNN", 'activations=["Relu"]'),
        ("RNN", 'activations=["LeakyRelu"], activation_alpha=[0.2], clip=1.5'),
        ("RNN", 'activations=["ThresholdedRelu"], activation_alpha=[0.3]'),
        ("RNN", 'activations=["Affine"], activation_alpha=[0.5], activation_beta=[0.1]'),
    ],
)  # fmt: skip
def test_attributes(tmp_path, kind, attributes):
    check(*model(tmp_path, kind, attributes))


@pytest.mark.parametrize("kind", GATES)
def test_layouts_and_dtypes_that_the_peer_lacks(tmp_path, kind):
    path, feed = model(tmp_path, kind, BOTH)
    y, *states = peer(path).run(None, feed)
    path, feed = model(tmp_path, kind, BOTH, layout=1, dtype="float64")
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    for found, wanted in zip(nnc.load(path).compile().run(feed).values(), expected, strict=True):
        assert_close(found.numpy(), wanted.astype("float64"))
    path, feed = model(tmp_path, kind, BOTH, dtype="float16")
    found = nnc.load(path).compile().run(feed)["y"].numpy()
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, y, atol=5e-3)


def test_weights_keep_their_names_and_train(tmp_path):
    path, feed = model(tmp_path, "LSTM", BOTH)
    graph = nnc.load(path)
    assert commands(graph).count("recurrent") == 1
    before = {name: w.numpy().copy() for name, w in graph.parameters.items()}
    assert set(before) == set("WRBP")
    loss = (graph.outputs["y"] ** 2).sum()
    plan = graph.minimize(loss, cmd.sgd(0.02)).compile(outputs=[loss])
    losses = [plan.run(feed)[loss.name].item() for _ in range(5)]
    assert losses == sorted(losses, reverse=True)
    for name, w in graph.parameters.items():
        assert (w.numpy() != before[name]).all()


def test_a_stored_initial_state_of_zeros_is_not_trained(tmp_path):
    text = """(float[t, 1, 2] x) => (float[1, 1, 2] h) {
        "", h = RNN<hidden_size=2>(x, W, R, B, "", zeros)
    }"""
    weights = {"W": noise(1, 2, 2), "R": noise(1, 2, 2, seed=1), "B": np.zeros((1, 4), "f")}
    path = write(tmp_path, text, zeros=np.zeros((1, 1, 2), "f"), **weights)
    graph = check(path, {"x": noise(3, 1, 2)})
    assert {name for name in graph.parameters if graph[name].trainable} == set("WRB")


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ('direction="sideways"', "direction='sideways' is not supported"),
        ('activations=["Sigmoid"]', "activations must have 2 names, found 1"),
        ('activations=["Sigmoid", "Gelu"]', "activation 'Gelu' is not supported"),
        ('direction ="bidirectional"', r"W must have shape \[2, 15, 3\]"),
        ("clip=-1.0", "clip must be above 0"),
    ],
)
def test_refusals(tmp_path, attributes, message):
    with pytest.raises(nnc.Error, match=message):
        nnc.load(model(tmp_path, "GRU", attributes)[0])
