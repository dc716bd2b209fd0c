"""Rotary embeddings in graphs, where all layers share one table of sines and cosines."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.graph.helpers import operations, results

X = np.random.default_rng(0).standard_normal((2, 3, 5, 8)).astype(np.float32)


def rotated(x, positions, base=10000):
    """RoPE as its paper states it: a product of complex numbers."""
    half = x.shape[-1] // 2
    turns = np.exp(1j * np.multiply.outer(positions, float(base) ** (-np.arange(half) / half)))
    z = (x[..., :half] + 1j * x[..., half:].astype(float)) * turns
    return np.concatenate([z.real, z.imag], -1)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_angles_are_accurate_at_late_positions(backend):
    y = cmd.rotary_embedding(base=500000, offset=987654)(X, backend=backend)
    np.testing.assert_allclose(y, rotated(X, 987654 + np.arange(5), 500000), atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_layers_share_their_tables_in_both_directions(dtype):
    g = nnc.Graph()
    x = y = g.input("x", ("batch", 3, "length", 8), dtype)
    g.input("cache", ("past",))
    for base in (10000, 10000, 50, 10000):
        y = g.add(cmd.rotary_embedding(base, offset="past"), [y])
    g.output("y", y)
    g.output("dx", g.backward(g.add(cmd.reduce_sum(), [y]), [x])[0])
    plan, plain = g.compile(), g.compile(optimize=False)
    assert [node.operation.name for node in plan.nodes].count("rotary_tables") == 2
    for past, length in ((0, 5), (5, 1), (6, 1)):
        feed = {"x": X[:, :, :length].astype(dtype), "cache": np.zeros(past, np.float32)}
        for name, expected in plain.run(feed).items():
            np.testing.assert_array_equal(plan.run(feed)[name], expected)


def test_constant_positions_leave_only_the_rotation(target):
    g = nnc.Graph()
    positions = g.constant("positions", np.array([4, 0, 9, 2, 70]))
    g.output("y", g.add(cmd.rotary_embedding(), [g.input("x", X.shape), positions]))
    plan = target.compile(g)
    assert operations(plan) == ["rotary_embedding"]
    expected = rotated(X, np.array([4, 0, 9, 2, 70]))
    np.testing.assert_allclose(results(plan, x=X)["y"], expected, atol=1e-6)


def test_a_session_counts_positions_from_the_length_of_its_cache():
    g = nnc.Graph()
    keys = g.add_state("keys", ("batch", 3, "past", 8))
    new = g.add(cmd.rotary_embedding(offset="past"), [g.input("x", ("batch", 3, "length", 8))])
    g.update(keys, g.add(cmd.concat(axis=2), [keys, new]))
    g.output("y", new)
    session = g.compile().session()
    for piece in np.split(X, [2, 3], axis=2):
        session.run({"x": piece})
    np.testing.assert_allclose(session.state["keys"], rotated(X, np.arange(5)), atol=1e-6)
