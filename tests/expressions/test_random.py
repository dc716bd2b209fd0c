"""One seed governs every draw, and draws have the distributions that they promise."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.ir.shared import tracing


@pytest.fixture(autouse=True)
def seeded():
    nnc.seed(0)
    yield
    nnc.seed(None)


def draws(device):
    x = nnc.ones((40,), device=device)
    results = [
        nnc.random.normal(size=8, device=device),
        nnc.random.uniform(size=8, device=device),
        nnc.random.integers(1000, size=8, device=device),
        nnc.random.permutation(20, device=device),
        nnc.random.categorical(x, samples=8),
        cmd.dropout()(x),
        *nnc.cmd_exec(cmd.dropout(), [x]),
    ]
    return [y.tolist() for y in results]


def test_a_seed_repeats_every_draw_on_any_device(target):
    device = target.device
    first, second = draws("cpu"), draws("cpu")
    nnc.random.seed(0)
    for found, expected in zip(draws(device), first, strict=True):
        assert found == pytest.approx(expected, abs=1e-5)
    for seed in (1, None):
        nnc.seed(seed)
        assert all(a != b != c != a for a, b, c in zip(draws(device), first, second, strict=True))


def test_the_reference_draws_from_the_same_generator():
    x = nnc.ones((100,))
    expected = [cmd.dropout()(x).tolist() for _ in range(2)]
    nnc.seed(0)
    assert [cmd.dropout()(x, backend=name).tolist() for name in ("reference", "cpu")] == expected


def test_a_draw_in_a_graph_is_new_in_each_run():
    g = nnc.Graph()
    x = g.input("x", ("n", 50))
    g.output("noise", nnc.random.normal(size=x.shape))
    g.output("rows", nnc.random.integers(x.shape[0], size=30))
    g.output("shuffled", nnc.random.permutation(x))
    g.output("classes", nnc.random.categorical(logits=x * 0))
    with tracing(g):
        g.output("fixed_size", nnc.random.uniform(size=3))
    plan, feed = g.compile(), {"x": nnc.arange(500.0).reshape(10, 50)}
    first, second = ({k: y.tolist() for k, y in plan.run(feed).items()} for _ in range(2))
    assert all(first[name] != second[name] for name in first)
    assert sorted(first["shuffled"]) == feed["x"].tolist()
    assert set(first["rows"]) <= set(range(10))
    nnc.seed(0)
    assert {k: y.tolist() for k, y in plan.run(feed).items()} == first


def test_distributions():
    count = 20000
    normal = nnc.random.normal(3, 2, count)
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((3, 2), abs=0.05)
    assert nnc.random.normal().shape == ()
    integers = nnc.random.integers(-2, 2, count).numpy()
    assert np.bincount(integers + 2) / count == pytest.approx([0.25] * 4, abs=0.015)
    weights = nnc.tensor([[1, 0, 3, 4], [0, 0, 0, 2]])
    for found in (
        nnc.random.categorical(weights, samples=count),
        nnc.random.categorical(logits=nnc.broadcast_to(nnc.log(weights), (count, 2, 4))).T,
    ):
        shares = nnc.one_hot(found, 4).mean(1).numpy()
        np.testing.assert_allclose(shares, [[1 / 8, 0, 3 / 8, 1 / 2], [0, 0, 0, 1]], atol=0.015)
        assert not shares[0, 1]
    assert sorted(nnc.random.categorical(weights[0], samples=3, replace=False).tolist()) == [
        0,
        2,
        3,
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed(-1)", "seed must"),
        ("normal((2, 3))", r"normal\(size=\(2, 3\)\)"),
        ("normal(shape=3)", "did you mean 'size'"),
        ("integers(3, 3)", "must hold from 1"),
        ("integers(300, dtype='uint8')", "out of range for uint8"),
        ("categorical([1, -1])", "logits="),
        ("categorical([0, 0])", "fewer than 1"),
        ("categorical(logits=[0, float('nan')])", "below infinity"),
        ("categorical([1, 0], samples=2, replace=False)", "fewer than 2"),
        ("categorical()", "either weights or logits"),
    ],
)
def test_bad_arguments_are_refused(text, message):
    with pytest.raises(nnc.Error, match=message):
        eval(text, dict(vars(nnc.random)))
