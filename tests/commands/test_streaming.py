"""Results that are written past the caches are the same, at any alignment."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.cpu import available_isas, tiling

pytestmark = [
    pytest.mark.parametrize("backend", [f"cpu:{isa}" for isa in available_isas()]),
    pytest.mark.parametrize(
        ("dtype", "width"),
        [
            ("float32", 8),
            ("float32", 25),
            ("float32", 1031),
            ("float16", 37),
            ("float16", 7),
            ("float64", 3),
        ],
    ),
]


@pytest.fixture(autouse=True)
def small_results_are_streamed(monkeypatch):
    monkeypatch.setattr(tiling, "STREAMED_BYTES", 1 << 20)


def written(command, inputs, like, backend):
    """The result, placed one element into a buffer whose ends must stay as they are."""
    buffer = np.full(like.size + 2, 7, like.dtype)
    nnc.cmd_exec(command, inputs, [buffer[1:-1].reshape(like.shape)], backend=backend)
    assert buffer[0] == buffer[-1] == 7
    return buffer[1:-1].reshape(like.shape)


def test_streamed_results(dtype, width, backend):
    rng = np.random.default_rng(0)
    rows = tiling.STREAMED_BYTES // (width * np.dtype(dtype).itemsize) + 1
    table = rng.integers(-9, 9, (101, width)).astype(dtype)
    indices = rng.integers(-101, 101, rows)
    y = table[indices]
    assert np.array_equal(written(cmd.index_select(), [table, indices], y, backend), y)

    for axis, dy in enumerate([y[:1].copy(), y[:, :1].copy()]):
        found = written(cmd.reduce_sum(axis).backward, [dy], y, backend)
        assert np.array_equal(found, np.broadcast_to(dy, y.shape))

    picks, dx = np.r_[rng.integers(-rows, rows, 98), 5, 5, 6], np.zeros_like(y)
    np.add.at(dx, picks, table)
    found = written(cmd.index_select().backward, [table, None, picks], dx, backend)
    assert np.array_equal(found, dx)
