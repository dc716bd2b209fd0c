"""Kernels whose tasks follow the number of threads, at sizes where that changes the partition."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.native import ffi, lib

pytestmark = pytest.mark.native


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def on_any_threads(run, set_threads):
    results = []
    for threads in (1, 2, 3, 8):
        set_threads(threads)
        results += [run(), run()]  # the second run prefetches what it has learnt from the first
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])
    return results[0]


@pytest.mark.parametrize(("rows", "depth"), [(96, 256), (131, 600), (1601, 260)])
def test_bands_of_rows_cover_a_product(rows, depth, set_threads):
    x, up, down = normal(rows, depth), normal(depth, 270) / 16, normal(270, 70) / 16
    graph = nnc.Graph()
    hidden = graph.input("x", x.shape) @ graph.parameter("up", up)
    graph.output("y", hidden @ graph.parameter("down", down))
    plan = graph.compile()
    y = on_any_threads(lambda: plan.run({"x": x})["y"].numpy(), set_threads)
    np.testing.assert_allclose(y, x.astype(float) @ up @ down, atol=2e-5)


@pytest.mark.parametrize("padding", [0, 100])
@pytest.mark.parametrize("is_causal", [False, True])
def test_bands_of_panels_cover_attention(is_causal, padding, target, set_threads):
    length = 290
    q, k, v = normal(3, 2, 4, length, 10)
    bias = np.where(np.arange(length) < length - padding, 0, -np.inf).astype(np.float32)
    command = cmd.scaled_dot_product_attention(scale=0.3, is_causal=is_causal)
    y = on_any_threads(lambda: target.compute(command, q, k, v, bias[None]), set_threads)
    weights = np.exp(0.3 * q.astype(float) @ k.swapaxes(2, 3) + bias)
    weights = np.tril(weights) if is_causal else weights
    np.testing.assert_allclose(y, weights @ v / weights.sum(-1, keepdims=True), atol=3e-6)


@pytest.mark.parametrize("capacity", [2, 1000])
def test_a_log_times_each_task_that_it_has_room_for(capacity):
    x, entries = nnc.tensor(normal(64, 1024)), np.full((1001, 3), -1)
    log = ffi.new("nnc_task_log *", [ffi.from_buffer("nnc_task_time[]", entries), capacity])
    lib.nnc_log_tasks(log)
    try:
        (y,) = nnc.cmd_exec(cmd.softmax(), [x])
    finally:
        lib.nnc_log_tasks(ffi.NULL)
    np.testing.assert_allclose(y.numpy().sum(1), 1, rtol=1e-5)
    assert log.count > 2
    kept = min(log.count, capacity)
    assert entries[: kept + 1, 0].tolist() == [*range(kept), -1]
    assert (np.diff(entries[:kept, 1:].ravel()) >= 0).all()
