"""Long use holds memory flat."""

import gc
import itertools
import random
import resource

import numpy as np

import nnc
from nnc import cmd
from tests.graph.decoders import decoder
from tests.graph.random_graphs import random_graph

MOST_GROWTH_BYTES = 8 << 20


def assert_flat(work, count):
    """The peak after half of the work must suffice for the other half."""
    peaks = []
    for half in (range(count // 2), range(count // 2, count)):
        for index in half:
            work(index)
        gc.collect()
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
    print(f"peak resident memory: {peaks[0] / 2**20:.1f} MiB, then {peaks[1] / 2**20:.1f} MiB")
    assert peaks[1] - peaks[0] < MOST_GROWTH_BYTES


def test_a_thousand_compiles():
    def compile_and_run(index):
        # Graphs recur, since ever new ones would go on filling the bounded caches of routines.
        graph, feed = random_graph(index % 200, length=8)
        assert np.isfinite(graph.compile().run(feed)["loss"].item())

    assert_flat(compile_and_run, 1000)


def test_a_million_calls_over_changing_shapes():
    rng, ones = random.Random(0), nnc.full(2**16, 1)
    commands = itertools.cycle([(cmd.add(), 2), (cmd.relu(), 1), (cmd.softmax(), 1)])

    def call(index):
        # 20,000 draws of a shape are several times what any cache keeps.
        x = ones.view((rng.randint(1, 200), rng.randint(1, 200)))
        command, count = next(commands)
        (y,) = nnc.cmd_exec(command, [x] * count)
        for _ in range(49):
            nnc.cmd_exec(command, [x] * count, [y] if index % 2 else None)
        assert y[-1, -1].item() > 0

    assert_flat(call, 20_000)


def test_a_hundred_thousand_runs_over_changing_shapes():
    rng, plan = random.Random(0), decoder().compile()
    sessions = {batch: plan.session() for batch in (1, 2, 3)}
    lengths = dict.fromkeys(sessions, 0)

    def run(index):
        batch, length = rng.randint(1, 3), rng.choice([1, 1, 1, rng.randint(2, 40)])
        if lengths[batch] + length > 400:
            sessions[batch].reset()
            lengths[batch] = 0
        lengths[batch] += length
        logits = sessions[batch].run({"ids": np.ones((batch, length), "int64")})["logits"]
        assert np.isfinite(logits[-1, -1, -1].item())

    assert_flat(run, 100_000)
