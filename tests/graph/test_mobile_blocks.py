"""Thin products, depthwise windows and inverted residual blocks, with their fused epilogues."""

import itertools
import math

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.graph.helpers import assert_same_bits, noise, operations
from tests.targets import read

ACTIVATIONS = [None, cmd.relu(), cmd.clamp(-1, 2), cmd.hard_swish(), cmd.leaky_relu(0.2)]
ACTIVATIONS += [cmd.swish(), cmd.hard_sigmoid(0.3, 0.4)]


def convolved(x, name, shape, activation=None, biased=True, **options):
    graph = x.graph
    w = graph.parameter(f"{name}.w", noise(*shape) / math.sqrt(math.prod(shape[1:])))
    bias = graph.parameter(f"{name}.b", noise(shape[0], seed=1)) if biased else None
    y = graph.add(cmd.convolution(**options), [x, w, bias])
    return graph.add(activation, [y]) if activation else y


def check(graph, target, **feed):
    plan = target.compile(graph)
    found = read(plan.run({name: target.tensor(x) for name, x in feed.items()})["y"])
    expected = read(graph.compile(backend="reference", optimize=False).run(feed)["y"])
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
    return plan


@pytest.mark.native
@pytest.mark.parametrize("seed", range(14))
def test_inverted_residual_block(seed, target):
    rng = np.random.default_rng(seed)
    inputs, channels = (int(rng.choice(sizes)) for sizes in ([3, 16, 21], [4, 32, 40, 75]))
    sides = [[7, 7], [5, 30], [61, 47], [9, 301], [2, 3], [70], [14, 1]][seed % 7]
    kernel, stride = int(rng.choice([2, 3, 5, 7])), int(rng.choice([1, 1, 2, 3]))
    padding = [[kernel // 2 + int(extra), kernel // 2] for extra in rng.choice([0, 9], len(sides))]
    first, second = ACTIVATIONS[seed // 2], ACTIVATIONS[seed % 7]
    graph, image = nnc.Graph(), noise(1 + seed % 2, inputs, *sides)
    image[0, 0].flat[seed % 6] = [1, np.nan][seed % 3 == 0]
    ones, window = [1] * len(sides), [kernel] * len(sides)
    y = convolved(graph.input("x", image.shape), "a", (channels, inputs, *ones), first, seed % 4)
    options = {"groups": channels, "stride": stride, "padding": padding}
    y = convolved(y, "b", (channels, 1, *window), second, seed % 5, **options)
    graph.output("y", convolved(y, "c", (inputs, channels, *ones)))
    assert operations(check(graph, target, x=image))[0] == "expanded_depthwise"


@pytest.mark.parametrize("options", [{"stride": 2}, {"padding": 1}, {"groups": 2}, "read twice"])
def test_what_is_no_expansion_stays_apart(options):
    graph, image = nnc.Graph(), noise(1, 4, 9, 9)
    own = {} if options == "read twice" else options
    x = convolved(graph.input("x", image.shape), "a", (8, 4 // own.get("groups", 1), 1, 1), **own)
    y = convolved(x, "b", (8, 1, 3, 3), groups=8, padding=1)
    graph.output("y", y if own else y * x)
    assert "expanded_depthwise" not in operations(graph.compile())


@pytest.mark.native
@pytest.mark.parametrize(("taps", "stride"), list(itertools.product([3, 5, 7], [1, 2])))
@pytest.mark.parametrize("outputs", [7, 9, 16])
def test_depthwise_windows(taps, stride, outputs, target):
    graph, image = nnc.Graph(), noise(1, 21, 9, outputs * stride)
    options = {"groups": 21, "stride": stride, "padding": [2, taps // 2], "dilation": [2, 1]}
    x, activation = graph.input("x", image.shape), ACTIVATIONS[(taps + outputs) % 7]
    y = convolved(x, "a", (21, 1, 2, taps), activation, **options)
    graph.output("y", convolved(y, "b", (21, 1, taps, taps), activation, groups=21, padding=3))
    check(graph, target, x=image)


@pytest.mark.native
@pytest.mark.parametrize("columns", [16, 24, 41, 64, 83])
@pytest.mark.parametrize("activation", [*ACTIVATIONS[1::2], cmd.swish()], ids=repr)
def test_rows_of_a_thin_product_do_not_depend_on_their_number(columns, activation, target):
    graph = nnc.Graph()
    x, skip = graph.input("x", ("rows", 19)), graph.input("skip", ("rows", columns))
    w, bias = graph.parameter("w", noise(19, columns)), graph.parameter("b", noise(columns))
    graph.output("y", graph.add(activation, [graph.add(cmd.gemm(), [x, w, bias]) + skip]))
    feed = {"x": noise(143, 19), "skip": noise(143, columns)}
    feed["x"][[3, 140], 1] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        plan = check(graph, target, **feed)

    def rows(chosen):
        return read(plan.run({name: target.tensor(x[chosen]) for name, x in feed.items()})["y"])

    if target.device == "cpu":
        assert_same_bits({"y": rows(slice(None))[-9:]}, {"y": rows(slice(-9, None))})


@pytest.mark.native
@pytest.mark.one_isa
@pytest.mark.parametrize("shape", [(6, 1, 1), (1, 6, 1, 1), (6,), (6, 6, 1)])
@pytest.mark.parametrize("biased", [False, True])
def test_a_frozen_norm_is_folded(shape, biased, target):
    graph, image = nnc.Graph(), noise(2, 3, 8, 8)
    y = convolved(graph.input("x", image.shape), "a", (6, 3, 3, 3), biased=biased)
    scale, shift = (graph.parameter(name, noise(*shape, seed=len(name))) for name in ("s", "shift"))
    graph.output("y", graph.add(cmd.relu(), [shift + y * scale]))
    is_per_channel = shape[-2:] == (1, 1)
    commands = [name for name in operations(check(graph, target, x=image)) if name != "reshape"]
    assert (commands == ["fused"]) == is_per_channel
