"""Deep models build with a named length, keep its text short, and agree with fixed lengths."""

import functools

import numpy as np
import pytest

import nnc
from nnc import cmd


def add(g, a, b):
    return g.add(cmd.add(alpha=0.5, beta=0.5), [a, b])


def join(g, *parts, axis=2):
    return g.add(cmd.concat(axis=axis), parts)


def convolve(g, h, taps=2, **options):
    name = f"w{len(g.parameters)}"
    w = g.parameter(name, np.full((1, h.shape[1], taps), 1 / taps / h.shape[1], np.float32))
    return g.add(cmd.convolution(**options), [h, w])


def stack(layer, depth=32):
    @functools.wraps(layer)
    def build(g, h):
        for index in range(depth):
            h = layer(g, h, index)
        return h

    return build


@stack
def wavenet(g, h, index):
    dilation = 2 ** (index % 3)
    return add(g, h[:, :, dilation:], convolve(g, h, dilation=dilation))


@stack
def cropped_to_its_branch(g, h, index):
    y = convolve(g, h)
    return add(g, h[:, :, -y.shape[2] :] if index % 2 else h[:, :, : y.shape[2]], y)


@stack
def cropped_at_both_ends(g, h, index):
    return add(g, h[:, :, 1:-1], convolve(g, h, 3))


@stack
def differences(g, h, index):
    return add(g, h[:, :, 1:], h[:, :, :-1])


@stack
def token_shift(g, h, index):
    return add(g, join(g, h[:, :, :1], h[:, :, :-1]), h)


@stack
def padded_shift(g, h, index):
    return add(g, g.add(cmd.pad([(0, 0), (0, 0), (2, 0)]), [h])[:, :, :-2], h)


@stack
def rolled(g, h, index):
    return join(g, h[:, :, index:], h[:, :, :index])


@stack
def sliding_window(g, h, index):
    return join(g, h[:, :, 1:], h[:, :, -1:])


@stack
def bounded_cache(g, h, index):
    return join(g, h, g["x"])[:, :, -50:]


@stack
def halves_swapped(g, h, index):
    half = h.shape[2] // 2
    return join(g, h[:, :, half:], h[:, :, :half])


@stack
def interleaved(g, h, index):
    return join(g, h[:, :, ::2], h[:, :, 1::2])


@stack
def reversed_and_cut(g, h, index):
    return h[:, :, ::-1][:, :, 1:]


@stack
def strided(g, h, index):
    padded = g.add(cmd.pad([(0, 0), (0, 0), (1, 1)]), [h[:, :, 1:]])
    return add(g, convolve(g, padded, 2, stride=2), padded[:, :, 1::2])


@stack
def strided_shortcuts(g, h, index):
    return add(g, convolve(g, h, 3, stride=2, padding=1), h[:, :, ::2])


@stack
def pooled_upwards(g, h, index):
    return g.add(cmd.max_pool(3, stride=2, padding=1, ceil_mode=True), [h])


def unet_that_pads(g, h, depth=16):
    if not depth:
        return h
    below = g.add(cmd.max_pool(2, stride=2, padding=1), [h])
    up = g.add(cmd.upsample(scale=2), [unet_that_pads(g, below, depth - 1)])[:, :, 2:]
    missing = h.shape[2] - up.shape[2]
    up = g.add(cmd.pad([(0, 0), (0, 0), (missing // 2, missing - missing // 2)]), [up])
    return add(g, up, h)


def unet_that_trims(g, h, depth=16):
    if not depth:
        return h
    below = unet_that_trims(g, convolve(g, h, 3, stride=2, padding=1), depth - 1)
    return add(g, g.add(cmd.upsample(scale=2), [below])[:, :, : h.shape[2]], h)


def unet_that_crops(g, h, depth=5):
    skip = convolve(g, h, 3)
    if not depth:
        return skip
    below = unet_that_crops(g, g.add(cmd.max_pool(2, stride=2), [skip]), depth - 1)
    up = g.add(cmd.upsample(scale=2), [below])
    start = (skip.shape[2] - up.shape[2]) // 2
    cropped = skip[:, :, start : start + up.shape[2]]
    return convolve(g, join(g, cropped, up, axis=1) if depth % 2 else add(g, cropped, up), 3)


def built(model, length):
    g = nnc.Graph()
    h = model(g, g.input("x", (1, 1, length)))
    g.output("y", h.reshape(h.shape[2], 1))  # which puts the size into the file
    return g


@pytest.mark.parametrize(
    "model",
    [
        *[wavenet, cropped_to_its_branch, cropped_at_both_ends, differences, token_shift],
        *[padded_shift, rolled, sliding_window, bounded_cache, halves_swapped, interleaved],
        *[reversed_and_cut, strided, strided_shortcuts, pooled_upwards],
        *[unet_that_pads, unet_that_trims, unet_that_crops],
    ],
    ids=lambda model: model.__name__,
)
def test_a_named_length_acts_as_each_fixed_one(model, tmp_path):
    graph = built(model, "t")
    assert len(str(graph["y"].shape[0])) < 60
    graph.save(tmp_path / "model.yaml")
    plans, accepted = [graph.compile(), nnc.load(tmp_path / "model.yaml").compile()], 0
    for length in (0, 1, 2, 5, 74, 301):
        feed = {"x": np.random.default_rng(length).standard_normal((1, 1, length), np.float32)}
        try:
            fixed = built(model, length)
        except nnc.ShapeError:
            with pytest.raises(nnc.ShapeError):
                plans[0].run(feed)
            continue
        accepted += 1
        expected = fixed.compile().run(feed)["y"].numpy()
        for plan in plans:
            np.testing.assert_array_equal(plan.run(feed)["y"].numpy(), expected, strict=True)
    assert accepted
