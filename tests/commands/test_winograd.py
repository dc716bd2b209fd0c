"""Winograd's convolution stays within its stated error, and keeps NaN and infinity in place."""

import functools

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends import cpu
from nnc.backends.cpu import winograd
from nnc.backends.cpu.builder import CpuBuilder

STATED_ERROR = 2e-6
BACKENDS = [f"cpu:{isa}" for isa in cpu.available_isas()]
CASES = {
    "ragged tiles and vectors": (cmd.convolution(padding=1), (2, 37, 14, 15), (70, 37, 3, 3)),
    "many blocks of channels": (cmd.convolution(padding=1), (1, 200, 9, 7), (130, 200, 3, 3)),
    "many blocks of tiles": (cmd.convolution(), (3, 21, 66, 70), (50, 21, 3, 3)),
    "shared filters": (cmd.convolution(padding=1), (4, 136, 40, 41), (72, 136, 3, 3)),
    "smaller than a tile": (cmd.convolution(padding=1), (5, 16, 1, 2), (16, 16, 3, 3)),
    "channels-last": (cmd.convolution(padding=1, layout="nhwc"), (2, 9, 13, 48), (32, 3, 3, 48)),
    "few filters": (cmd.convolution(padding=1), (2, 29, 14, 15), (7, 29, 3, 3)),
    "five taps": (cmd.convolution(padding=2), (1, 32, 20, 21), (32, 32, 5, 5)),
    "wide padding": (cmd.convolution(padding=[7, [0, 9]]), (1, 32, 10, 11), (17, 32, 2, 4)),
    "volume": (cmd.convolution(padding=1), (2, 17, 7, 9, 10), (33, 17, 3, 3, 3)),
    "deep volume": (cmd.convolution(padding=1), (1, 70, 75, 5, 6), (20, 70, 3, 3, 3)),
    "one plane": (cmd.convolution(padding=[2, 1, 1]), (3, 16, 1, 18, 30), (16, 16, 5, 3, 3)),
    "flat filter": (cmd.convolution(), (1, 16, 3, 8, 8), (16, 16, 1, 3, 3)),
    "phases": (cmd.convolution_transpose(2, 1), (1, 32, 10, 11), (32, 40, 4, 4)),
    "transposed": (cmd.convolution_transpose(), (2, 20, 10, 11), (20, 40, 3, 3)),
    "stem": (cmd.convolution(2, 3), (2, 3, 37, 42), (70, 3, 7, 7)),
    "blocks without zeros": (cmd.convolution(2, 1), (1, 19, 22, 21), (24, 19, 4, 4)),
    "uneven blocks": (cmd.convolution([4, 1], [[9, 2], 0]), (2, 5, 30, 11), (17, 5, 11, 2)),
    "blocks of a volume": (cmd.convolution(2, 1), (1, 2, 9, 12, 13), (16, 2, 4, 7, 4)),
    "spread blocks": (cmd.convolution_transpose(2, 2, 1), (2, 20, 9, 10), (20, 3, 5, 5)),
    "slabs of blocks": (cmd.convolution(2, 2), (1, 4, 701, 530), (16, 4, 5, 5)),
    "signal": (cmd.convolution(padding=3), (2, 33, 250), (20, 33, 10)),
    "dilated signal": (cmd.convolution(1, [[25, 3]], 5), (1, 32, 1003), (40, 32, 11)),
    "signal of whole rows": (cmd.convolution(layout="nhwc"), (1, 308, 16), (16, 9, 16)),
    "slabs": (cmd.convolution(padding=1), (1, 16, 530, 510), (16, 16, 3, 3)),
}


@pytest.fixture(autouse=True)
def uses(monkeypatch):
    """Winograd wherever it can run. Lists the routines that are planned with it."""
    monkeypatch.setattr(winograd, "MARGIN", 1e-9)
    jobs, emit = [], winograd.emit
    monkeypatch.setattr(CpuBuilder, "emit_winograd", lambda *given: jobs.append(emit(*given)))
    return jobs


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def both_directions(command, x, w, dy, backend):
    (y,) = nnc.cmd_exec(command, [x, w], backend=backend)
    dx, dw = nnc.cmd_exec(command.backward, [dy, x, w], backend=backend)[:2]
    return [result.numpy() for result in (y, dx, dw)]


@functools.lru_cache(maxsize=1)
def operands_and_truth(name):
    command, x, w = CASES[name]
    # Like what follows a relu, whose mean cancels less kindly than noise.
    x, w = np.maximum(noise(x), 0), noise(w, 1)
    operands = x, w, noise(command(x.astype("d"), w.astype("d")).shape, 2)
    return operands, both_directions(command, *(a.astype("d") for a in operands), "cpu")


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_error_and_same_bits_for_any_threads(name, backend, uses, set_threads):
    operands, truth = operands_and_truth(name)
    set_threads(1)
    results = both_directions(CASES[name][0], *operands, backend)
    assert uses
    assert max(map(error, results, truth)) < STATED_ERROR
    set_threads(7)
    assert all(map(np.array_equal, results, both_directions(CASES[name][0], *operands, backend)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", [(1, 20, 13, 14), (1, 20, 4, 7, 9)])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e38])
def test_extreme_values_reach_only_their_windows(value, shape, backend):
    command = cmd.convolution(padding=1)
    x, w = noise(shape), noise((19, 20, *[3] * (len(shape) - 2)), 1) / 8
    x[0, 3, ..., 4, 5] = value
    found, expected = (command(x, w, backend=b).numpy() for b in (backend, f"{backend}:direct"))
    assert np.array_equal(np.isnan(found), np.isnan(expected))
    assert np.array_equal(np.isinf(found), np.isinf(expected))
    if not np.isfinite(value):
        np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "name", ["stem", "uneven blocks", "blocks of a volume", "spread blocks", "dilated signal"]
)
def test_taps_that_fill_up_a_block_pass_nothing_on(name, value, backend):
    (x, w, dy), _ = operands_and_truth(name)
    x, dy = x.copy(), dy.copy()
    for array in (x, dy):
        array.flat[np.random.default_rng(0).integers(array.size, size=5)] = value
    found, expected = (
        both_directions(CASES[name][0], x, w, dy, b)[:2] for b in (backend, f"{backend}:direct")
    )
    for ours, plain in zip(found, expected, strict=True):
        assert 0 < np.isfinite(plain).mean() < 1
        np.testing.assert_allclose(ours, plain, atol=2e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_inputs_that_no_window_holds_leave_the_filters_gradient_alone(backend):
    command, x, w = cmd.convolution(2), noise((1, 3, 20, 20)), noise((16, 3, 7, 7))
    x[..., -1], x[..., -1, :] = np.nan, np.nan
    assert all(
        np.isfinite(r).all() for r in both_directions(command, x, w, noise((1, 16, 7, 7)), backend)
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("activation", [cmd.relu(), cmd.tanh(), cmd.leaky_relu(0.1)])
@pytest.mark.parametrize("skip", [(2, 24, 10, 11), (2, 1, 10, 11), (2, 24, 200)])
def test_epilogues(skip, activation, backend):
    graph, feed = nnc.Graph(), {"x": noise((2, 24, *skip[2:])), "skip": noise(skip, 3)}
    taps = (3, 3) if len(skip) == 4 else (11,)
    x, skip = (graph.input(name, array.shape) for name, array in feed.items())
    w, bias = graph.parameter("w", noise((24, 24, *taps)) / 16), graph.parameter("b", noise(24))
    for _ in range(3):
        product = graph.add(cmd.convolution(padding="same"), [x, w, bias])
        skip, x = x, graph.add(activation, [graph.add(cmd.add(), [product, skip])])
    graph.output("y", x)
    found, expected = (graph.compile(backend=b).run(feed)["y"] for b in (backend, "reference"))
    assert error(found.numpy(), expected.numpy()) < STATED_ERROR


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "name",
    [
        "many blocks of channels",
        "volume",
        "phases",
        "channels-last",
        "stem",
        "spread blocks",
        "signal",
    ],
)
def test_filters_that_a_plan_has_packed(name, backend, uses):
    (x, w, _), (truth, *_) = operands_and_truth(name)
    graph = nnc.Graph()
    operands = [graph.input("x", x.shape), graph.parameter("w", w)]
    graph.output("y", graph.add(CASES[name][0], operands))
    assert error(graph.compile(backend=backend).run({"x": x})["y"].numpy(), truth) < STATED_ERROR
    assert uses


def test_the_direct_backend_keeps_whole_numbers_whole():
    x, w = (np.round(4 * noise(shape)) for shape in ((1, 32, 12, 12), (32, 32, 3, 3)))
    command = cmd.convolution()
    assert np.array_equal(command(x, w, backend="cpu:direct"), command(x, w, backend="reference"))
