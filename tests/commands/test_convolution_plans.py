"""The CPU's special plans for convolutions agree exactly with the reference, on small integers."""

from typing import NamedTuple

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends import cpu


class Layer(NamedTuple):
    x: tuple
    outputs: int
    kernel: tuple
    options: dict
    transposed: bool = False


def in_groups(size, channels, sides=(9, 19), kernel=(3, 3), **options):
    return Layer((2, channels, *sides), channels, kernel, {"groups": channels // size, **options})


LAYERS = {
    **{f"groups of {size}": in_groups(size, 48, padding=1) for size in (1, 2, 4, 8, 16)},
    **{
        f"groups of {size}, strided": in_groups(size, 32, stride=2, padding=1)
        for size in (1, 4, 16)
    },
    "groups without padding": in_groups(4, 16, (5, 7)),
    "groups with wide padding": in_groups(8, 16, (2, 3), padding=4),
    "groups in a tall, dilated window": in_groups(2, 16, (20, 14), (5, 3), dilation=(3, 1)),
    "groups in a signal": in_groups(4, 32, (700,), (3,), padding=1),
    "groups in several blocks": in_groups(16, 32, (70, 75), padding=1),
    "groups that do not fill their cells": in_groups(4, 24, padding=1),
    "depthwise with wide padding": in_groups(1, 40, (2, 3), padding=4),
    "depthwise, tall and dilated": in_groups(1, 16, (20, 5), (4, 3), dilation=(3, 1), padding=2),
    "depthwise in several blocks": in_groups(1, 16, (70, 75), stride=(2, 1), padding=1),
    "transposed groups": in_groups(4, 16, padding=(2, 0))._replace(transposed=True),
    "alike phases": Layer((2, 9, 5, 6), 7, (2, 2), {"stride": 2}, True),
    "alike phases that overlap": Layer((1, 9, 33), 5, (8,), {"stride": 4, "padding": 3}, True),
    "alike phases and outputs that they miss": Layer(
        (1, 6, 4, 5), 5, (3, 2), {"stride": (3, 2), "output_padding": (2, 1)}, True
    ),
    "a long signal": Layer((2, 32, 4200), 24, (5,), {"padding": 70, "dilation": 35}),
    "a long signal with a stride": Layer((1, 64, 4201), 16, (3,), {"padding": 1, "stride": 2}),
}


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def sample(layer):
    """Returns the command, x, w and the bias."""
    rng, groups, inputs = np.random.default_rng(0), layer.options.get("groups", 1), layer.x[1]
    ends = (
        (inputs, layer.outputs // groups) if layer.transposed else (layer.outputs, inputs // groups)
    )
    shapes = layer.x, (*ends, *layer.kernel), layer.outputs
    command = (cmd.convolution_transpose if layer.transposed else cmd.convolution)(**layer.options)
    return command, *(rng.integers(-3, 4, shape).astype("float32") for shape in shapes)


@pytest.mark.parametrize("name", LAYERS)
def test_forward_and_input_gradient(name):
    command, x, w, bias = sample(LAYERS[name])
    y = command(x, w, bias, backend="reference").numpy()
    dy, dx = np.sign(y), nnc.empty(x.shape)
    nnc.cmd_exec(command.backward, [dy, x, w], [dx], backend="reference")
    for isa in cpu.available_isas():
        for arranged in (np.ascontiguousarray, channels_last):
            found, backend = (
                [arranged(np.full(a.shape, np.nan, "f")) for a in (y, x)],
                f"cpu:{isa}:direct",
            )
            outputs = [[nnc.from_numpy(each)] for each in found]
            nnc.cmd_exec(command, [arranged(x), w, bias], outputs[0], backend=backend)
            nnc.cmd_exec(command.backward, [arranged(dy), x, w], outputs[1], backend=backend)
            np.testing.assert_array_equal(found[0], y, isa)
            np.testing.assert_array_equal(found[1], dx.numpy(), isa)


@pytest.mark.parametrize("activation", [cmd.relu(), cmd.hard_swish(), cmd.swish()], ids=str)
@pytest.mark.parametrize("name", ["groups of 1", "groups of 4", "alike phases", "a long signal"])
def test_epilogue_changes_no_bit(name, activation):
    command, x, w, bias = sample(LAYERS[name])
    residual = np.sign(command(x, w).numpy())
    for is_added, is_constant in ((False, True), (True, True), (True, False)):
        g, feed = nnc.Graph(), {"x": channels_last(x)} | ({} if is_constant else {"w": w})
        filters = g.parameter("w", w) if is_constant else g.input("w", w.shape)
        y = command(g.input("x", x.shape), filters, g.parameter("bias", bias))
        y = activation(y + g.parameter("residual", residual) if is_added else y)
        # A reader keeps the result out of the outputs, which are row-major.
        g.output("y", cmd.max_pool(1)(y))
        fused, plain = (g.compile(backend="cpu:direct", optimize=flag).run(feed) for flag in (1, 0))
        np.testing.assert_array_equal(fused["y"].numpy(), plain["y"].numpy())


@pytest.mark.parametrize("isa", cpu.available_isas())
@pytest.mark.parametrize("size", [1, 2, 8, 16])
def test_nan_stays_in_its_window_and_group(size, isa):
    command, x, w, bias = sample(in_groups(size, 32, padding=1))
    x[1, 17, 0, -1] = np.nan
    expected = np.zeros(x.shape, bool)
    expected[1, 17 // size * size :][:size, :2, -2:] = True
    y = command(channels_last(x), w, bias, backend=f"cpu:{isa}").numpy()
    np.testing.assert_array_equal(np.isnan(y), expected)


@pytest.mark.parametrize("size", [4, 16])
def test_groups_of_halves_with_a_residual(size):
    command, *operands = sample(in_groups(size, 32, padding=1))
    x, w, bias = (each.astype("float16") for each in operands)
    g = nnc.Graph()
    image = g.input("x", x.shape, "float16")
    g.output("y", command(image, g.parameter("w", w), g.parameter("bias", bias)) + image)
    expected = command(x, w, bias, backend="reference").numpy() + x
    np.testing.assert_array_equal(g.compile().run({"x": x})["y"].numpy(), expected)
