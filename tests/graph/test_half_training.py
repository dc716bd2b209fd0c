"""Parameters of 16 bits are trained through float32 master copies and float32 state."""

import ml_dtypes
import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.graph.helpers import copies, noise, same
from tests.targets import read

HALVES = [np.float16, ml_dtypes.bfloat16]
OPTIMIZERS = [
    cmd.sgd(1e-2, momentum=0.9),
    cmd.adam(rate=1e-4),
    cmd.adamw(rate=1e-4, amsgrad=True),
    cmd.lamb(rate=1e-4),
    cmd.rmsprop(1e-4),
]


def linear(dtype):
    """Its gradient is the input, so the precision of the weights does not affect that."""
    g = nnc.Graph()
    w = g.parameter("w", np.ones(5, dtype))
    g.output("loss", g.add(cmd.mul(), [w, g.input("x", (5,), w.dtype)]))
    return g


def run(step, dtype, times):
    for time in times:
        gradient = np.array([2**-9 * (time == 0), 2**-12, -(2**-7), 300, 0], dtype)
        step.run({"x": gradient})


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
def test_the_weights_are_those_of_float32_training_rounded(optimizer, dtype, target):
    found = {}
    for kind in (dtype, np.float32):
        g = linear(kind)
        trainer = g.minimize("loss", optimizer, clip_norm=1000)
        run(target.compile(trainer), kind, range(40))
        found[kind] = read(g.parameters["w"]), copies(trainer.state())
    (narrow, state), (wide, wide_state) = found.values()
    assert same(state, wide_state | {"w/master": wide})
    assert narrow.tobytes() == wide.astype(dtype).tobytes()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("restores_first", [False, True])
def test_a_restored_trainer_ends_on_the_same_bits(dtype, restores_first):
    g, other = linear(dtype), linear(dtype)
    trainer, resumed = (each.minimize("loss", cmd.adam(rate=1e-4)) for each in (g, other))
    run(trainer.compile(), dtype, range(30))
    moves = [lambda: other.assign("w", g.parameters["w"]), lambda: resumed.restore(trainer.state())]
    for move in moves[::-1] if restores_first else moves:
        move()
    for each in (trainer, resumed):
        run(each.compile(), dtype, range(30, 40))
    assert same(copies(trainer.state()), copies(resumed.state()))


def test_masters_follow_assignments_and_other_trainers():
    g, feed = linear(np.float16), {"x": np.ones(5, np.float16)}
    first, second = (g.minimize("loss", cmd.sgd(rate)).compile() for rate in (0.25, 2))
    first.run(feed)
    g.assign("w", [8] * 5)
    for step in (first, second, first):
        step.run(feed)
    assert g.parameters["w"].tolist() == [5.5] * 5


@pytest.mark.parametrize("dtype", HALVES)
def test_running_statistics_move_by_less_than_their_precision(dtype, target):
    g, x = nnc.Graph(), (1.25 + noise(64, 3) / 8).astype(dtype)
    per_channel = [g.parameter(name, np.ones(3, dtype)) for name in ("w", "b", "mean", "var")]
    norm = cmd.batch_norm(momentum=1e-3)
    y, mean = g.add(norm, [g.input("x", x.shape, x.dtype), *per_channel], ["y", "new_mean"])
    step = target.compile(g.minimize(y, cmd.sgd(0)), outputs=[mean])
    for _ in range(200):
        last = step.run({"x": x})["new_mean"]
    expected = 1 + (x.astype(np.float64).mean(0) - 1) * (1 - 0.999**200)
    found = read(g.parameters["mean"])
    np.testing.assert_allclose(
        found.astype(np.float64), expected, float(ml_dtypes.finfo(dtype).eps)
    )
    assert read(last).tobytes() == found.tobytes()


def test_a_released_state_whose_squares_underflowed_takes_no_huge_step():
    g = linear(np.float16)
    trainer = g.minimize("loss", cmd.adam(rate=0.01))
    m, v = np.full(5, 2e-4, np.float16), np.zeros(5, np.float16)
    trainer.restore({"step": np.array(1), "w/m": m, "w/v": v})
    assert trainer.state()["w/master"].tolist() == [1] * 5
    trainer.compile().run({"x": np.zeros(5, np.float16)})
    assert all(0.98 < weight < 1 for weight in g.parameters["w"].tolist())
