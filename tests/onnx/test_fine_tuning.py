"""Which of a model's initializers training changes, and which of them move as one."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import nnc
from nnc import cmd
from tests.onnx.models import check, noise, write

UNTRAINED = Path(__file__).with_name("untrained")
SIGNATURE = "(float[n, 4] x) => (float[n, 4] y)"
X, W, V = noise(16, 4), noise(4, 4), noise(4, 4, seed=1)
ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)


def load(folder, body, **stored):
    stored = {name: np.asarray(value, np.float32) for name, value in stored.items()}
    return check(write(folder, f"{SIGNATURE} {{ {body} }}", 18, **stored), {"x": X})


def train(graph, x=X, target=None, wrt=None):
    """The names of the parameters that three steps change."""
    start = {name: value.tolist() for name, value in graph.parameters.items()}
    target = graph.constant("target", noise(*x.shape, seed=2) if target is None else target)
    shaped = graph["y"].reshape(*target.shape)
    loss = graph.add(cmd.mse(), [shaped, target])
    step = graph.minimize(loss, cmd.sgd(0.05), wrt=wrt).compile()
    for _ in range(3):
        step.run({"x": x})
    return {name for name, value in graph.parameters.items() if value.tolist() != start[name]}


def output(graph, x=X):
    return graph.compile(outputs=["y"]).run({"x": x})["y"].numpy()


@pytest.mark.parametrize("exporter", ["script", "dynamo"])
@pytest.mark.parametrize("network", ["layers", "repeated", "encoder", "norms"])
def test_an_export_trains_as_it_does_in_pytorch(network, exporter):
    graph = nnc.load(UNTRAINED / f"{network}-{exporter}.onnx")
    with np.load(UNTRAINED / f"{network}.npz") as peer:
        train(graph, peer["x"], peer["target"])
        np.testing.assert_allclose(output(graph, peer["x"]), peer["y"], atol=1e-4)


@pytest.mark.parametrize(
    ("body", "value"),
    [
        ("y = Pow(h, k)", 2),
        ("y = Pow(h, k)", [2, 2, 2, 4]),
        ("e = Cast<to=1>(k) y = Pow(h, e)", 2),
        ("a = Abs(h) e = Reciprocal(k) y = Pow(a, e)", 2),
        ("s = Pow(h, k) y = Div(s, k)", 2),
        ("a = Abs(h) s = Add(a, k) y = Sqrt(s)", 1e-5),
        ("a = Abs(h) s = Add(k, a) y = Log(s)", 1e-5),
        ("a = Abs(h) s = Max(a, k) y = Div(h, s)", 1e-2),
        ("s = Add(h, k) y = Softmax(s)", [0, 0, -1e4, 0]),
        ("y = Mul(h, k)", [1, 0, 1, 1]),
    ],
)
def test_settings_are_not_trained_but_can_be_assigned(body, value, tmp_path):
    graph = load(tmp_path, f"h = MatMul(x, w) {body}", w=W / 4, k=value)
    assert train(graph) == {"w"}
    assert not nnc.load(tmp_path / "model.yaml")["k"].trainable
    other = 2 * np.flip(np.asarray(value, np.float32))
    graph.assign("k", other)
    graph.assign("w", W / 4)
    expected = output(load(tmp_path, f"h = MatMul(x, w) {body}", w=W / 4, k=other))
    np.testing.assert_allclose(output(graph), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "value", "is_trained"),
    [
        *((name, 2, True) for name in ("gain", "s", "logit_scale", "head/ReadVariableOp:0")),
        *(
            (name, 2, False)
            for name in ("half", "/a/Constant_output_0", "mul/y:0", "const_3", "17")
        ),
        *((name, noise(4), True) for name in ("gamma", "log_std", "position", "/a/Constant")),
        *((name, noise(4), False) for name in ("pixel_mean", "normalise.std", "rope.inv_freq")),
    ],
)
def test_without_marks_an_operand_goes_by_its_name(name, value, is_trained, tmp_path):
    graph = load(tmp_path, f'h = MatMul(x, w) y = Mul(h, "{name}")', w=W, **{name: value})
    assert train(graph) == ({"w", name} if is_trained else {"w"})


def test_marks_overrule_roles_and_names(tmp_path):
    body = "h = MatMul(x, w) a = Sigmoid(h) p = Pow(a, power) y = Sub(p, mean)"
    load(tmp_path, body, w=W, power=2, mean=noise(4))
    model = onnx.load(tmp_path / "model.onnx")
    for name, kind in {"w": "BUFFER", "power": "PARAMETER", "mean": "PARAMETER"}.items():
        mark = model.graph.value_info.add(name=name).metadata_props.add(value=kind)
        mark.key = "pkg.torch.export.graph_signature.InputSpec.kind"
    onnx.save(model, tmp_path / "model.onnx")
    assert train(nnc.load(tmp_path / "model.onnx")) == {"power", "mean"}


def test_a_setting_is_trained_on_request(tmp_path):
    body = "h = MatMul(x, w) a = Sigmoid(h) y = Pow(a, power)"
    assert train(load(tmp_path, body, w=W, power=2), wrt=["power"]) == {"power"}
    graph = load(tmp_path, body, w=W, power=2)
    loss = graph.add(cmd.mse(), ["y", "x"])
    recipe = nnc.Recipe(graph, loss, cmd.sgd(0.1), {"x": X}, unfreeze="pow*")
    trained = nnc.train(recipe, tmp_path / "out").model.parameters
    assert trained["power"].item() != 2
    assert trained["w"].tolist() != W.tolist()


NORMS = "h = MatMul(x, w) a = BatchNormalization(h, {}) t = Tanh(a) y = BatchNormalization(t, {})"
BIASES = "p = MatMul(x, w) h = Add(p, {}) a = Tanh(h) q = MatMul(a, v) y = Add(q, {})"
LAYER_NORMS = "a = LayerNormalization(x, {}) h = MatMul(a, w) y = LayerNormalization(h, {})"
SCALES = "a = Mul(x, {}) h = MatMul(a, w) y = Mul({}, h)"


@pytest.mark.parametrize("through_identities", [False, True])
@pytest.mark.parametrize(
    ("body", "slots"),
    [
        (NORMS, ["ones", "zeros", "zeros", "ones"]),
        (BIASES, ["zeros"]),
        (LAYER_NORMS, ["ones", "zeros"]),
        (SCALES, ["ones"]),
    ],
)
def test_equal_tensors_that_are_stored_once_train_apart(body, slots, through_identities, tmp_path):
    values = {"w": W, "v": V, "ones": ONES, "zeros": ZEROS}
    names = [[f"layer{i}_{j}" for j in range(len(slots))] for i in range(2)]
    sources = dict(zip([*names[0], *names[1]], 2 * slots, strict=True))
    nodes = body.format(*map(", ".join, names))
    apart = load(tmp_path, nodes, w=W, v=V, **{n: values[s] for n, s in sources.items()})
    if through_identities:
        copies = " ".join(f"{name} = Identity({source})" for name, source in sources.items())
        merged = load(tmp_path, f"{copies} {nodes}", **values)
    else:
        merged = load(tmp_path, body.format(*2 * [", ".join(slots)]), **values)
    assert set(slots) <= set(merged.parameters)
    assert len(train(merged)) == len(train(apart))
    np.testing.assert_array_equal(output(merged), output(apart))


def test_weights_replace_every_tensor_of_an_initializer_or_one_of_them(tmp_path):
    load(tmp_path, "c = Identity(b) " + BIASES.format("b", "c"), w=W, v=V, b=ZEROS)
    for weights, expected in [({"b": ONES}, [1, 1]), ({"c": ONES}, [0, 1])]:
        found = nnc.load(tmp_path / "model.onnx", weights=weights).parameters
        assert [found[name].numpy()[0] for name in "bc"] == expected


@pytest.mark.parametrize(
    ("body", "stored"),
    [
        (BIASES.format("b", "b"), {"w": W, "v": V, "b": noise(4)}),
        (BIASES.format("b", "b").replace("a, v", "a, w"), {"w": W, "b": ZEROS}),
        ("h = MatMul(x, w) t = Transpose(w) y = MatMul(h, t)", {"w": W}),
        ("a = Identity(w) b = Identity(w) h = MatMul(x, a) y = MatMul(h, b)", {"w": W}),
    ],
)
def test_a_tensor_that_is_really_shared_stays_one(body, stored, tmp_path):
    graph = load(tmp_path, body, **stored)
    assert train(graph) == set(graph.parameters) == set(stored)


def test_freezing_a_layer_holds_its_running_statistics(tmp_path):
    graph = nnc.load(UNTRAINED / "norms-script.onnx")
    loss = graph.add(cmd.mse(), ["y", "x"])
    recipe = nnc.Recipe(graph, loss, cmd.sgd(0.1), {"x": noise(3, 4, 4)}, freeze="2.*")
    trained = nnc.train(recipe, tmp_path).model.parameters
    kept = {name for name in trained if trained[name].tolist() == graph.parameters[name].tolist()}
    assert kept == {"2.weight", "2.bias", "2.running_mean", "2.running_var"}
