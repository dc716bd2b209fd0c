"""`nnc.quantize`: what it stores, how close the results stay, and what it works together with."""

import itertools

import numpy as np
import pytest

import nnc
from nnc import cmd, nn
from tests.onnx.models import commands, noise
from tests.targets import read
from tests.test_examples import EXAMPLES
from tests.test_llama import SIZES, checkpoint

# The relative error of one layer of normal weights, with some room.
ERRORS = {"float16": 4e-4, "bfloat16": 3e-3, "int8": 8e-3, "int4": 0.11}


def error(found, expected):
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def layer(w, command=None):
    graph = nnc.Graph()
    x = graph.input("x", ("n", w.shape[0]), w.dtype)
    graph.output("y", graph.add(command or cmd.gemm(), [x, graph.parameter("w", w)]))
    return graph


def value_of(graph, name):
    feed = {n: np.zeros([1, *x.shape[1:]], x.dtype.numpy) for n, x in graph.inputs.items()}
    return graph.compile(outputs=[name]).run(feed)[name].numpy()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.branch = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1, groups=32, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU6(),
            nn.Conv2d(32, 32, 1),
            nn.BatchNorm2d(32),
        )
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        x = self.stem(x)
        return self.head(cmd.relu()(x + self.branch(x)).mean(axis=(2, 3)))


@pytest.fixture(scope="module")
def network():
    nnc.seed(0)
    graph = nnc.Graph()
    graph.output("y", Residual()(graph.input("x", ("n", 3, 8, 8))))
    for seed, (name, value) in enumerate(graph.parameters.items()):
        if value.shape == (32,):
            graph.assign(name, 0.5 + abs(noise(32, seed=seed)) / 2)
    return graph


IMAGES = {"x": noise(16, 3, 8, 8)}


@pytest.mark.one_isa
@pytest.mark.parametrize("activations", [None, "bfloat16", "int8", "static"])
@pytest.mark.parametrize("weights", ERRORS)
def test_every_format_saves_and_stays_close(weights, activations, network, target, tmp_path):
    before = {name: value.numpy().copy() for name, value in network.parameters.items()}
    options = ("int8", None, (), iter([IMAGES])) if activations == "static" else (activations,)
    nnc.quantize(network, weights, *options).save(tmp_path / "small.yaml")
    plan = target.compile(nnc.load(tmp_path / "small.yaml"))
    y = read(plan.run({"x": target.tensor(IMAGES["x"])})["y"])
    allowed = 2 * ERRORS[weights] + {None: 0, "bfloat16": 0.005}.get(activations, 0.02)
    assert y.dtype == np.float32
    assert 0 < error(y, network(**IMAGES)) < allowed
    assert before.keys() == network.parameters.keys()
    assert all(np.array_equal(network.parameters[name], before[name]) for name in before)


@pytest.mark.parametrize("group", [None, 1, 7, 64, 1000])
@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("depth", [1, 33, 100])
def test_widths_that_no_group_divides(depth, weights, group):
    w, x = noise(depth, 50), noise(9, depth)
    small = nnc.quantize(layer(w), weights, group=group)
    assert error(value_of(small, "w"), w) < 1.3 * ERRORS[weights]
    np.testing.assert_allclose(small(x), x @ value_of(small, "w"), atol=1e-4)
    assert small.parameters["w.scale"].shape == (-(-depth // (group or 32)), 50)
    assert small.parameters["w.codes"].nbytes == 50 * (
        depth if weights == "int8" else -(-depth // 2)
    )
    assert not any(small[name].trainable for name in small.parameters)


@pytest.mark.parametrize("weights", ["int8", "int4"])
@pytest.mark.parametrize("magnitude", [0, 1e-36, 1e-7, 1e7, 8e37])
def test_each_channel_keeps_its_precision_whatever_its_magnitude(magnitude, weights):
    w = noise(64, 2) * np.float32([1, magnitude])
    found = value_of(nnc.quantize(layer(w), weights), "w")
    assert error(found[:, 0], w[:, 0]) < ERRORS[weights]
    assert error(found[:, 1], w[:, 1]) < ERRORS[weights] if magnitude else not found[:, 1].any()


@pytest.mark.parametrize(("weights", "kind"), [("int8", "Q8_0"), ("int4", "Q4_0")])
def test_the_search_beats_the_rounding_of_ggml(weights, kind):
    import gguf

    w, kind = noise(256, 64), gguf.GGMLQuantizationType[kind]
    theirs = gguf.dequantize(gguf.quantize(w.T.copy(), kind), kind).T
    assert error(value_of(nnc.quantize(layer(w), weights), "w"), w) < 0.95 * error(theirs, w)


def test_a_static_network_stays_in_8_bits_between_layers(network):
    small = nnc.quantize(network, activations="int8", calibration=[IMAGES])
    assert "batch_norm" not in commands(small)
    assert not [name for name in small.parameters if "running" in name]
    assert small.parameters["stem.0.weight.scale"].shape == (32, 1, 1, 1)
    readers = [n for n in small.nodes if n.operation.name in ("max_pool", "add", "reduce_mean")]
    readers += [n for n in small.nodes if n.operation.name in ("convolution", "gemm")]
    assert len(readers) == 7
    for node in readers:
        assert {small.producer(x).operation.name for x in node.operands[:2]} == {"dequantize"}


def test_excluded_weights_keep_their_values_and_their_norms(network):
    small = nnc.quantize(network, "int4", "int8", exclude=["stem.*", "*.3.weight"])
    for name in ("stem.0.weight", "stem.1.running_var", "branch.3.weight"):
        np.testing.assert_array_equal(small.parameters[name], network.parameters[name])
    assert commands(small).count("dynamic_quantize") == 2
    small.assign("stem.0.weight", np.zeros((32, 3, 3, 3), np.float32))
    assert network.parameters["stem.0.weight"].numpy().any()


def test_scales_follow_the_channels_through_views():
    graph, w = nnc.Graph(), noise(48, 24) * np.logspace(-4, 0, 48, dtype=np.float32)[:, None]
    x, packed = graph.input("x", ("n", 24)), graph.parameter("w", w)
    graph.output("y", x @ packed.T[:, :16])
    graph.output("z", packed[16:] @ x.T)
    for options in ({}, {"activations": "int8"}):
        small = nnc.quantize(graph, **options)
        assert small.parameters["w.scale"].shape == (48, 1)
        for found, expected in zip(small(noise(5, 24)), graph(noise(5, 24)), strict=True):
            assert error(found, expected) < 0.02


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("declaration", [cmd.convolution, cmd.convolution_transpose])
def test_filters_have_a_scale_for_each_output_channel(declaration, layout):
    graph = nnc.Graph()
    w = graph.parameter("w", noise(5, 5, 5))
    graph.output("y", declaration(layout=layout)(graph.input("x", (2, 5, 5)), w))
    axis = 0 if declaration is cmd.convolution else 1 if layout == "nchw" else 2
    for weights in ("int8", "int4"):
        small = nnc.quantize(graph, weights)
        assert small.parameters["w.scale"].shape.index(5) == axis
        assert error(small(noise(2, 5, 5)), graph(noise(2, 5, 5))) < 1.3 * ERRORS[weights]


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_inputs_and_outputs_keep_their_dtypes(dtype):
    graph, x = layer(noise(40, 8).astype(dtype)), noise(3, 40).astype(dtype)
    for weights, activations in itertools.product(["bfloat16", "int8"], [None, "bfloat16", "int8"]):
        y = nnc.quantize(graph, weights, activations)(x)
        assert y.dtype == dtype
        assert error(y, graph(x)) < 0.02


@pytest.mark.parametrize("activations", [None, "int8"])
def test_a_language_model_keeps_its_tie_its_states_and_its_sizes(activations, tmp_path):
    weights = checkpoint(nnc.DType.BFLOAT16.numpy)
    sizes = SIZES | {"head": "model.embed_tokens"}
    graph = nnc.load(EXAMPLES / "llama.yaml", weights=weights, arguments=sizes)
    nnc.quantize(graph, "int8", activations).save(tmp_path / "small.yaml")
    small, ids = nnc.load(tmp_path / "small.yaml"), np.arange(12).reshape(2, 6)
    tables = [name for name in small.parameters if "embed" in name]
    assert tables == ["model.embed_tokens.weight.codes", "model.embed_tokens.weight.scale"]
    assert small["model.layers.0.mlp.up_proj.weight"].dtype == "float32"
    session = small.compile().session()
    session.run({"input_ids": ids[:, :5]})
    expected = graph.compile().run({"input_ids": ids})["logits"]
    assert error(session.run({"input_ids": ids[:, 5:]})["logits"], expected) < 0.06
    # The tied table keeps 8 bits, unless a group is asked for.
    assert nnc.quantize(graph, "int4").parameters[tables[0]].shape == (19, 24)
    assert nnc.quantize(graph, "int4", group=8).parameters[tables[0]].shape == (19, 12)


def test_a_quantised_graph_changes_only_to_fewer_bits_or_new_activations():
    graph, x = layer(noise(64, 8)), noise(3, 64)
    eight = nnc.quantize(graph)
    four = nnc.quantize(eight, "int4", "int8")
    assert list(four.parameters) == ["w.codes", "w.scale", "w.offset"]
    assert 0.02 < error(four(x), graph(x)) < ERRORS["int4"]
    for small, again in [(eight, ("int8",)), (eight, ("float16",)), (four, ("int8", "int8"))]:
        same = nnc.quantize(small, *again)
        assert commands(same) == commands(small)
        np.testing.assert_array_equal(same(x), small(x))


@pytest.mark.parametrize("options", [{}, {"activations": "int8"}, {"calibration": True}])
def test_weights_in_branches_and_loops(options, tmp_path):
    graph, x = nnc.Graph(), noise(4, 3, 40)
    u, w = (graph.parameter(name, noise(40, 40, seed=ord(name)) / 8) for name in "uw")

    def step(h, row):
        h = nnc.cond(row[0, 0] > 0, lambda: nnc.tanh(h @ w.T + row), lambda: row @ u)
        return h, h

    xs = graph.input("x", ("steps", 3, 40))
    graph.output("y", nnc.scan(step, xs[0] @ u, xs)[1])
    if "calibration" in options:
        options = {"activations": "int8", "calibration": [{"x": x}]}
    small = nnc.quantize(graph, **options)
    assert {name: value.shape for name, value in small.parameters.items()} == {
        "u.codes": (40, 40),
        "u.scale": (1 if "calibration" in options else 2, 40),
        "w.codes": (40, 40),
        "w.scale": (40, 1 if "calibration" in options else 2),
    }
    assert 0 < error(small(x), graph(x)) < 0.02
    small.save(tmp_path / "small.yaml")
    np.testing.assert_array_equal(nnc.load(tmp_path / "small.yaml")(x), small(x))
    assert (tmp_path / "small.yaml").read_text().count("dynamic_quantize,") == {0: 0, 1: 3, 2: 2}[
        len(options)
    ]


@pytest.mark.parametrize("options", [{}, {"activations": "int8"}, {"calibration": [IMAGES]}])
def test_gradients_reach_the_parameters_before_quantised_layers(options, network):
    options = {"activations": "int8"} | options if options else {}
    small, gradients = nnc.quantize(network, exclude="stem.*", **options), []
    for graph in (nnc.subgraph(network, "y"), small):
        eager = nnc.grad(lambda x, graph=graph: graph(x).sum())(nnc.tensor(IMAGES["x"]))
        (dx,) = graph.backward("y", "x")
        gradients.append(graph.compile(outputs=dx).run(IMAGES)[dx.name])
        assert error(eager, gradients[-1]) < 0.01
    # Rounding makes ties among a pool's pixels, so only the sums over an image must agree.
    assert error(*(np.sum(each, (2, 3)) for each in gradients)) < 0.1


def test_the_gradient_passes_straight_through_unless_a_code_saturates():
    def rounded(x):
        scale, coding = nnc.tensor([1.0, 0.1]), {"bits": 4, "group": 3}
        codes = cmd.quantize(**coding)(x, scale)
        return (cmd.dequantize(**coding, length=5)(codes, scale) * nnc.arange(1.0, 6)).sum()

    x, graph = np.float32([7.4, 7.6, -8.5, 0.3, -0.9]), nnc.Graph()
    (dx,) = graph.backward(rounded(graph.input("x", (5,))), "x")
    for found in (
        nnc.grad(rounded)(nnc.tensor(x)),
        graph.compile(outputs=dx).run({"x": x})[dx.name],
    ):
        assert found.tolist() == [1, 0, 3, 4, 0]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite(bad):
    w = noise(8, 4)
    w[3, 2] = bad
    for weights in ("int8", "int4"):
        with pytest.raises(nnc.Error, match="weight 'w': it holds NaN, an infinity"):
            nnc.quantize(layer(w), weights)
    np.testing.assert_array_equal(nnc.quantize(layer(w), "float16").parameters["w"], np.float16(w))


def test_nan_reaches_only_its_own_row_through_dynamic_rounding():
    x = noise(3, 40)
    x[1, 7] = np.nan
    y = nnc.quantize(layer(noise(40, 4)), activations="int8")(x)
    assert np.isnan(y.numpy()).tolist() == [[False] * 4, [True] * 4, [False] * 4]


FEED = {"x": noise(2, 8)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int2"}, "weights must be 'float16' or"),
        ({"weights": "float16"}, "weight 'w': float16 cannot hold"),
        ({"activations": "int4"}, "activations must be"),
        ({"group": 0}, "group must be"),
        ({"exclude": ["v*"]}, r"no parameter matches 'v\*'"),
        ({"calibration": [FEED]}, "only with activations='int8'"),
        ({"activations": "int8", "calibration": []}, "calibration is empty"),
        ({"activations": "int8", "calibration": FEED}, "an iterable of feeds"),
        ({"activations": "int8", "calibration": [FEED["x"]]}, "feed 1: it must map"),
        ({"activations": "int8", "calibration": [FEED, {"x": noise(2, 9)}]}, "feed 2: .*shape"),
        ({"activations": "int8", "calibration": [{"x": FEED["x"] * np.nan}]}, "'x' holds NaN"),
        ({"activations": "int8", "calibration": [{"x": noise(0, 8)}]}, "calibration is empty"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(nnc.Error, match=message):
        nnc.quantize(layer(noise(8, 4) * 1e6), **options)


def test_only_a_graph_that_is_no_trainer_can_be_quantised():
    with pytest.raises(nnc.Error, match="quantise the graph that it trains"):
        nnc.quantize(layer(noise(8, 4)).minimize("y", cmd.sgd(0.1)))
    with pytest.raises(nnc.Error, match="expected a graph"):
        nnc.quantize(nn.Linear(2, 2))


def test_an_output_layer_of_its_own_keeps_8_bits():
    graph = nnc.load(EXAMPLES / "llama.yaml", weights=checkpoint(np.float32), arguments=SIZES)
    stored = nnc.quantize(graph, "int4").parameters
    assert stored["lm_head.weight.codes"].shape == (19, 24)
    assert stored["model.embed_tokens.weight.codes"].shape == (19, 12)


@pytest.mark.parametrize("weights", ["float16", "int8"])
def test_symbols_that_no_output_needs_and_weights_that_are_outputs(weights, network, tmp_path):
    graph = nnc.subgraph(network, "y")
    graph.add(cmd.reduce_sum(), ["y"], "total")
    graph.output("head.weight")
    nnc.quantize(graph, weights, "int8").save(tmp_path / "small.yaml")
    plan = nnc.load(tmp_path / "small.yaml").compile(outputs=["y", "total", "head.weight"])
    y, total, w = plan.run(IMAGES).values()
    np.testing.assert_allclose(total, y.numpy().sum(), rtol=1e-4)
    assert w.dtype == "float32"
    assert error(w, graph.parameters["head.weight"]) < ERRORS[weights]


@pytest.mark.parametrize("activations", [None, "int8"])
def test_adapters_train_over_quantised_weights(activations):
    nnc.seed(0)
    graph, feed = nnc.Graph(), {"x": noise(16, 40)}
    net = nn.Sequential(nn.Linear(40, 32), nn.Tanh(), nn.Linear(32, 4))
    graph.output("loss", cmd.mse()(net(graph.input("x", (16, 40))), nnc.tensor(noise(16, 4))))
    tuned = nnc.lora(nnc.quantize(graph, "int4", activations), ["0.weight"], rank=4)
    plan = tuned.minimize("loss", cmd.adam(rate=0.03)).compile()
    first, *_, last = (plan.run(feed)["loss"].item() for _ in range(30))
    assert last < 0.7 * first
