"""Low-rank adapters: they act as `W + scale·B·A` however a weight is read."""

import gc
import pickle
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nnc
from nnc import cmd
from nnc.runtime import constants
from tests.training.subjects import assert_same, batches, classifier, layers, values

EXPORTS = Path(__file__).parents[1] / "onnx" / "exports"
A, B = "w.lora_A.weight", "w.lora_B.weight"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def test_training_follows_pytorch():
    shapes = {"conv.weight": (4, 3, 3, 3), "fc.weight": (5, 16), "fc.bias": (5,)}
    start = {name: normal(*shape) / 3 for name, shape in shapes.items()}
    g = nnc.Graph()
    conv, fc, bias = (g.parameter(name, value) for name, value in start.items())
    x = cmd.convolution(stride=2, padding=1)(g.input("x", ("batch", 3, 4, 4)), conv)
    g.output("loss", ((nnc.tanh(x).reshape(-1, 16) @ fc.T + bias) ** 2).mean())
    tuned = nnc.lora(g, "*.weight", rank=2, alpha=6)
    plan = tuned.minimize("loss", cmd.adamw(rate=0.01)).compile()
    p = {name: torch.tensor(value) for name, value in values(tuned.parameters).items()}
    optimizer = torch.optim.AdamW([p[n].requires_grad_() for n in p if n not in start], 0.01)

    def weight(stem):
        delta = p[f"{stem}.lora_B.weight"] @ p[f"{stem}.lora_A.weight"].flatten(1)
        return p[f"{stem}.weight"] + 3 * delta.reshape(shapes[f"{stem}.weight"])

    for step in range(6):
        images = normal(3, 3, 4, 4, seed=step)
        plan.run({"x": images})
        hidden = torch.nn.functional.conv2d(torch.tensor(images), weight("conv"), None, 2, 1)
        optimizer.zero_grad()
        ((hidden.tanh().flatten(1) @ weight("fc").T + p["fc.bias"]) ** 2).mean().backward()
        optimizer.step()
        for name, expected in p.items():
            assert_allclose(
                tuned.parameters[name].numpy(), expected.detach(), 0, 2e-6, err_msg=name
            )
    for name, value in start.items():
        assert_array_equal(g.parameters[name].numpy(), value)
        assert_array_equal(tuned.parameters[name].numpy(), value)


IDS = np.array([[0, 5], [5, 2]])
# The weight's shape, whether its outputs lie along its second axis, x's shape, and the model.
READERS = {
    "right": ((6, 6), True, (2, 3, 6), lambda w, x: x @ w),
    "transpose_b": ((6, 4), False, (3, 4), lambda w, x: cmd.gemm(transpose_b=True)(x, w)),
    "transpose_a": ((6, 6), False, (6, 3), lambda w, x: cmd.gemm(True)(x, w.T)),
    "left": ((6, 6), False, (2, 6, 3), lambda w, x: w @ x),
    "left transposed": ((4, 6), True, (3, 4), lambda w, x: cmd.gemm(True, True)(w, x)),
    "vector": ((6, 6), False, (6,), lambda w, x: w @ x + x @ w),
    "tied": ((6, 6), False, (2, 2, 6), lambda w, x: (w[IDS] + x) @ w.T),
    "tied transposed": ((4, 6), True, (2, 2, 4), lambda w, x: (w.T[IDS] + x) @ w),
    "converted": ((6, 6), False, (3, 6), lambda w, x: x.astype("float64") @ w.astype("float64").T),
    "sliced": ((6, 4), False, (3, 4), lambda w, x: x @ w[:3].T * (x @ w[3:].T)),
    "penalised": ((6, 6), True, (3, 6), lambda w, x: x @ w + (w * w).sum() + (w @ w)[0]),
    "in a loop": (
        (6, 6),
        False,
        (2, 3, 6),
        lambda w, x: nnc.scan(lambda h, row: (nnc.tanh(h @ w.T + row), h * w[0]), x[0], x)[0],
    ),
    "in a branch": (
        (6, 6),
        True,
        (3, 6),
        lambda w, x: nnc.cond(x.max() > 0, lambda: x @ w, lambda: x * w[1]),
    ),
    "batched": ((2, 6, 4), False, (2, 3, 6), lambda w, x: x @ w),
    "nhwc": (
        (4, 2, 2, 3),
        False,
        (1, 5, 5, 3),
        lambda w, x: cmd.convolution(2, layout="nhwc")(x, w),
    ),
    "groups": ((4, 2, 3), False, (1, 4, 7), lambda w, x: cmd.convolution(groups=2)(x, w)),
    "upsampling": (
        (3, 2, 2, 2),
        False,
        (1, 3, 3, 3),
        lambda w, x: cmd.convolution_transpose(2)(x, w),
    ),
}


def output(g, **feed):
    return next(iter(g.compile().run(feed).values())).numpy()


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_sees_the_sum_before_and_after_merging(reader, tmp_path):
    shape, is_transposed, x_shape, model = READERS[reader]
    g, x, w = nnc.Graph(), normal(*x_shape, seed=1), normal(*shape)
    g.output("y", model(g.parameter("w", w), g.input("x", x_shape)))
    tuned = nnc.lora(g, "w", rank=2, alpha=1, dropout=0.5)
    assert_array_equal(output(tuned, x=x), output(g, x=x))
    tuned.assign(B, b := normal(*tuned[B].shape))
    delta = b @ tuned.parameters[A].numpy().reshape(2, -1) / 2
    w = w + (delta.T if is_transposed else delta.reshape(shape))
    tuned.save(tmp_path / "tuned.yaml")
    nnc.save_lora(tmp_path / "adapters.safetensors", tuned)
    loaded = nnc.load(tmp_path / "tuned.yaml"), nnc.load_lora(tmp_path / "adapters.safetensors", g)
    g.assign("w", w)
    for each in (tuned, *loaded):
        assert [name for name, _ in each.named_parameters()] == [A, B]
        merged = nnc.merge_lora(each)
        assert (list(merged.parameters), len(merged.nodes)) == (["w"], len(g.nodes))
        assert merged.constants.keys() == g.constants.keys()
        assert_allclose(merged.parameters["w"].numpy(), w, 0, 1e-6)
        for graph in (each, merged):
            assert_allclose(output(graph, x=x), output(g, x=x), 1e-5, 1e-5)


@pytest.mark.parametrize("storage", ["bfloat16", "int8"])
def test_a_narrow_weight_stays_as_it_is_and_merges_in_float32(storage):
    g, x = nnc.Graph(), normal(3, 6)
    if storage == "int8":
        codes = g.parameter("w.codes", (normal(4, 6) * 30).astype(np.int8), trainable=False)
        scale = g.parameter("w.scale", normal(4, 1) / 30, trainable=False)
        w = g.add(cmd.dequantize(), [codes, scale], "w")
    else:
        w = g.parameter("w", nnc.tensor(normal(4, 6), storage)).astype("float32")
    y = g.output("y", g.input("x", ("batch", 6)) @ w.T)
    g.output("loss", (y**2).mean())
    tuned = nnc.lora(g, "*", rank=2)
    plan = tuned.minimize("loss", cmd.sgd(0.1)).compile()
    losses = [plan.run({"x": x})["loss"].item() for _ in range(5)]
    assert losses == sorted(set(losses), reverse=True)
    assert_same({name: tuned.parameters[name] for name in g.parameters}, g.parameters)
    merged = nnc.merge_lora(tuned)
    assert {name: str(p.dtype) for name, p in merged.parameters.items()} == {"w": "float32"}
    assert_allclose(output(merged, x=x), output(tuned, x=x), 0, 2e-6)


def test_only_adapters_and_the_head_change_and_frozen_weights_are_packed_once(
    tmp_path, monkeypatch
):
    g = classifier(layers(nnc))
    tuned = nnc.lora(g, "[04].weight", rank=2, train="6.*")
    before, plan = values(tuned.parameters), tuned.minimize("loss", {"*": cmd.sgd(0.1)}).compile()
    (feed,) = batches(1)
    plan.run(feed)
    with monkeypatch.context() as patch:
        patch.delattr(constants, "pack")
        plan.run(feed)
    changed = {n for n, x in values(tuned.parameters).items() if not np.array_equal(x, before[n])}
    assert changed == before.keys() - g.parameters.keys() | {"6.weight", "6.bias"}
    nnc.save_lora(tmp_path / "a.npz", tuned)
    assert nnc.load_weights(tmp_path / "a.npz").keys() == changed | {"0.lora_scale", "4.lora_scale"}
    assert_same(nnc.load_lora(tmp_path / "a.npz", g).parameters, tuned.parameters)
    trainable = [dict(each.named_parameters()).keys() for each in (g, nnc.merge_lora(tuned))]
    assert trainable[0] == trainable[1]


@pytest.mark.parametrize("export", ["bert-sdpa-script", "bert-sdpa-dynamo"])
def test_imported_weights_go_by_their_nodes_and_modules(export, tmp_path):
    imported = nnc.load(EXPORTS / f"{export}.onnx")
    imported.save(tmp_path / "model.yaml")
    for g in (imported, nnc.load(tmp_path / "model.yaml")):
        queries = [symbol.name for symbol in g.select_parameters("*.query.weight")]
        assert len(queries) == 2
        assert not any("query" in name for name in queries)
        patterns = ["*.query.weight", *["*/query/MatMul"] * export.endswith("script")]
        loss = g.output("loss", (next(iter(g.outputs.values())) ** 2).sum())
        for pattern in patterns:
            adapters = nnc.lora(g, pattern).parameters.keys() - g.parameters.keys()
            assert adapters == {f"{name}.lora_{side}.weight" for name in queries for side in "AB"}
            state = g.minimize(loss, {pattern: cmd.sgd(1, momentum=0.9)}).state()
            assert state.keys() == {"step", *(f"{name}/m" for name in queries)}


@pytest.mark.parametrize("form", ["int4", "int8", "bfloat16"])
def test_adapters_move_between_a_model_and_its_quantised_form(form, tmp_path):
    g = nnc.load(EXPORTS / "bert-sdpa-script.onnx")
    g.output("loss", next(iter(g.outputs.values()))[..., 0].mean())
    feed = {name: np.ones((2, 5), np.int64) for name in g.inputs}
    tuned = nnc.lora(nnc.quantize(g, form), ["*.query.weight", "*.dense.weight"], rank=2)
    plan = tuned.minimize("loss", cmd.adam(rate=0.01), recompute=True).compile()
    losses = [plan.run(feed)["loss"].item() for _ in range(3)]
    assert losses[2] < losses[1] < losses[0]
    assert_allclose(output(nnc.merge_lora(tuned), **feed), output(tuned, **feed), 1e-4, 1e-5)
    nnc.save_lora(tmp_path / "a.npz", tuned)
    moved = nnc.load_lora(tmp_path / "a.npz", g)
    assert_same(dict(moved.named_parameters()), dict(tuned.named_parameters()))


@pytest.mark.parametrize(
    ("name", "scopes"),
    [("/blocks/blocks.0/fc/MatMul", None), ("node_3", "['', 'blocks.0', 'blocks.0.fc', 'linear']")],
)
def test_a_layer_without_a_bias_goes_by_its_scope(name, scopes, tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[1, 2] x) => (float[1, 2] y) '
        "<float[2, 2] val_7 = {1, 2, 3, 4}> {w = Transpose(val_7) y = MatMul(x, w)}"
    )
    model.graph.node[1].name = name
    if scopes:
        model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    onnx.save(model, tmp_path / "m.onnx")
    for pattern in (name, "blocks.0.fc.weight"):
        assert "val_7.lora_A.weight" in nnc.lora(nnc.load(tmp_path / "m.onnx"), pattern).parameters


def test_refusals(tmp_path):
    g, path = classifier(layers(nnc)), tmp_path / "a.safetensors"
    tuned = nnc.lora(g, "0.weight")
    nnc.save_lora(path, tuned)
    nnc.save_weights(tmp_path / "plain.npz", g.parameters)
    wider, other = (
        classifier(nnc.nn.Sequential(*first, nnc.nn.Linear(4, 9)))
        for first in ([], [nnc.nn.Tanh()])
    )
    for call, message in [
        (
            lambda: nnc.lora(g, "1.weight"),
            "no weight of a product or convolution matches '1.weight'",
        ),
        (lambda: nnc.lora(g, []), "expected patterns"),
        (lambda: nnc.lora(g, "*", rank=0), "rank must be at least 1"),
        (lambda: nnc.lora(tuned, "*"), "has adapters already"),
        (lambda: nnc.lora(layers(nnc), "*"), "expected a model's graph"),
        (lambda: nnc.merge_lora(g), "has no adapters"),
        (lambda: nnc.load_lora(path, wider), r"a.safetensors: '0.lora_B.weight' must .*\[9, 8\]"),
        (lambda: nnc.load_lora(path, other), "no weight for the adapter '0.lora_"),
        (lambda: nnc.load_lora(tmp_path / "plain.npz", g), "holds no adapters"),
    ]:
        with pytest.raises(nnc.Error, match=message):
            call()


@pytest.mark.parametrize("weights", ["bfloat16", "int8", "int4"])
def test_quantising_leaves_the_adapters_to_be_trained_and_merged(weights):
    rng, g = np.random.default_rng(0), nnc.Graph()
    w = g.parameter("fc.weight", rng.normal(size=(4, 32)).astype(np.float32))
    bias = g.parameter("fc.bias", np.ones(4, np.float32))
    g.output("y", g.input("x", (3, 32)) @ w.T + bias)
    tuned = nnc.lora(g, "fc.weight", rank=2)
    tuned.assign("fc.lora_B.weight", rng.normal(size=(4, 2)).astype(np.float32))
    small = pickle.loads(pickle.dumps(nnc.quantize(tuned, weights)))
    for name in ("fc.lora_A.weight", "fc.lora_B.weight"):
        assert np.array_equal(small.parameters[name], tuned.parameters[name])
        assert small[name].trainable
    merged, x = nnc.merge_lora(small), rng.normal(size=(3, 32)).astype(np.float32)
    assert {name for name in merged.parameters if merged[name].trainable} == set(g.parameters)
    np.testing.assert_allclose(merged(x).numpy(), small(x).numpy(), atol=1e-5)


def test_a_large_plan_first_frees_the_graph_that_lora_has_replaced():
    g = nnc.Graph()
    h = g.input("x", ("batch", 1)) @ g.parameter("w", np.ones((1, 1024), np.float32))
    g.output("y", h.sum(axis=1))
    original, g = weakref.ref(g), nnc.lora(g, ["w"], rank=1)
    del h
    plan, threshold = g.compile(), gc.get_threshold()
    gc.set_threshold(0)  # so that no automatic collection can do it
    try:
        plan.run({"x": np.ones((10_000, 1), np.float32)})
        assert original() is None
    finally:
        gc.set_threshold(*threshold)
