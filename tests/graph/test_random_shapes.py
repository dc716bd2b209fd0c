"""Random graphs over named sizes, with state, run on one shape after another."""

import random

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.graph.helpers import assert_same_bits, noise, results
from tests.targets import REFERENCE

STATES = {"fixed": (4, 4), "other": (4, 4), "log": ("count", 4), "wide": (4, "count")}


def random_graph(seed, stateful):
    """Without state, the graph takes each state as an input, and returns it as "next.NAME"."""
    rng, graph = random.Random(seed), nnc.Graph()
    declare = graph.add_state if stateful else graph.input
    x, y = graph.input("x", ("n", 4)), graph.input("y", ("m", 4))
    index = graph.input("index", (1, 1), "int64")
    states = {name: declare(name, shape) for name, shape in STATES.items()}
    pool = [x, y, graph.parameter("w", noise(4, 4)), *states.values()]
    sizes = [1, 2, *graph.dimensions.values()]

    def add(command, *inputs):
        return graph.add(command, list(inputs))

    def partner(fits):
        return rng.choice([symbol for symbol in pool if fits(symbol.shape)])

    def elementwise(a):
        b = partner(lambda shape: all(n in (1, m) for n, m in zip(shape, a.shape, strict=True)))
        return add(rng.choice([cmd.add(), cmd.mul(), cmd.max()]), a, b)

    makers = [
        elementwise,
        elementwise,
        lambda a: add(rng.choice([cmd.tanh(), cmd.relu()]), a),
        lambda a: add(cmd.gemm(transpose_b=True), a, partner(lambda b: b[1] == a.shape[1])),
        lambda a: add(cmd.gemm(transpose_a=True), a, partner(lambda b: b[0] == a.shape[0])),
        lambda a: add(cmd.concat(axis=0), a, partner(lambda b: b[1] == a.shape[1])),
        lambda a: add(cmd.reduce_sum(axis=rng.randrange(2)), a),
        lambda a: add(cmd.scatter_nd(), states["fixed"], index, add(cmd.reduce_sum(axis=0), x)),
        lambda a: a.permute(1, 0),
        lambda a: a.reshape(1, a.shape[0] * a.shape[1]),
        lambda a: a[rng.choice(sizes) :],
        lambda a: a[:, : rng.choice(sizes)],
        lambda a: a[::-1],
    ]
    while len(pool) < 30:
        pool.append(rng.choice(makers)(rng.choice(pool)))
    squares = [symbol for symbol in pool if symbol.shape == (4, 4)]
    updates = {
        "fixed": rng.choice(squares),
        "other": add(cmd.add(), states["other"], add(cmd.tanh(), rng.choice(squares))),
        "log": add(cmd.concat(axis=0), states["log"], x),
        "wide": add(cmd.concat(axis=1), states["wide"], x.permute(1, 0)),
    }
    for number, symbol in enumerate(rng.sample(pool[7:], 5)):
        graph.output(f"y{number}", add(cmd.tanh(), symbol) if number % 2 else symbol)
    for name, update in updates.items():
        graph.update(name, update) if stateful else graph.output(f"next.{name}", update)
    return graph


@pytest.mark.parametrize("seed", range(20))
def test_a_session_gives_what_new_plans_without_state_give(seed):
    rng, plain = random.Random(seed), random_graph(seed, stateful=False)
    session, plan = random_graph(seed, stateful=True).compile().session(), plain.compile()
    state = {name: session.state[name].numpy() for name in STATES}
    accepted = 0
    for turn in range(8):
        n, m = (rng.choice([0, 1, 2, 4, 4, 7]) for _ in "nm")
        feed = {"x": noise(n, 4, seed=turn), "y": noise(m, 4), "index": [[rng.randrange(5)]]}
        try:
            expected = results(REFERENCE.compile(plain, optimize=False), **feed, **state)
        except nnc.BoundsError:
            with pytest.raises(nnc.BoundsError):
                session.run(feed)
        else:
            accepted += 1
            fresh = results(plain.compile(), **feed, **state)
            assert_same_bits(results(plan, **feed, **state), fresh)
            found = results(session, **feed)
            state = {name: session.state[name].numpy() for name in STATES}
            for name, value in (found | {f"next.{n}": v for n, v in state.items()}).items():
                scale = np.abs(expected[name]).max(initial=1)
                np.testing.assert_allclose(value, expected[name], 0, 1e-4 * scale, err_msg=name)
        for name, value in state.items():
            np.testing.assert_array_equal(session.state[name].numpy(), value)
    assert accepted
