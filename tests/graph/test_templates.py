"""A plan meets new shapes by reusing its schedules."""

import itertools

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.compiler import arena
from nnc.compiler.queries import CommandQuery
from nnc.runtime import specialisation
from tests.graph.decoders import cache_pairs, decoder
from tests.graph.helpers import assert_same_bits, batch, classifier, noise, results


@pytest.fixture
def schedules(monkeypatch):
    """Has an entry for each time that a function is scheduled node by node."""
    calls, schedule = [], specialisation.schedule
    monkeypatch.setattr(specialisation, "schedule", lambda *a: calls.append(0) or schedule(*a))
    return calls


def feed_for(graph, batch, length, past):
    cache = {name: noise(batch, 2, past, 8, seed=n) for n, name in enumerate(cache_pairs(graph))}
    return {"ids": np.arange(batch * length).reshape(batch, length) % 7, **cache}


def assert_blocks_lie_apart(executable):
    for a, b in itertools.combinations(executable.blocks, 2):
        if a.first <= b.last and b.first <= a.last:
            assert a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset
    assert all(block.offset + block.nbytes <= executable.arena_bytes for block in executable.blocks)


@pytest.mark.one_isa
def test_results_do_not_depend_on_earlier_shapes(target):
    graph, rng = decoder(stateful=False), np.random.default_rng(0)
    plan = target.compile(graph)
    for _ in range(20):
        feed = feed_for(graph, *(rng.choice([low, 1, 2, 8, 16, 33]) for low in (1, 1, 0)))
        if rng.random() < 0.3:
            feed["past.1.k"] = np.asfortranarray(feed["past.1.k"])
        assert_same_bits(results(plan, **feed), results(target.compile(graph), **feed))


def test_steps_on_batches_of_any_size_train_as_new_plans_do():
    models = classifier(), classifier()
    trainers = [model.minimize("loss", cmd.adam(rate=0.01)) for model in models]
    plan = trainers[0].compile()
    for size in (8, 2, 1, 4, 64, 3, 16, 5):
        feed = batch(size, size)
        assert_same_bits(results(plan, **feed), results(trainers[1].compile(), **feed))


def test_sizes_that_were_equal_by_chance_may_part():
    graph = nnc.Graph()
    x, y = graph.input("x", ("n", "m")), graph.input("y", ("k", "m"))
    both = graph.add(cmd.ewexp(), [graph.add(cmd.concat(axis=0), [x, y])])
    top = graph.add(cmd.neg(), [both[: graph.dimensions["n"]]])
    graph.output("z", graph.add(cmd.reduce_sum(axis=0), [top.permute(1, 0).reshape(-1)]))
    graph.output(
        "w", graph.add(cmd.tanh(), [graph.add(cmd.sin(), [both[graph.dimensions["k"] :]])])
    )
    for sizes in itertools.permutations([(1, 1, 0), (3, 4, 0), (3, 1, 2), (0, 2, 2), (5, 3, 4)], 2):
        plan = graph.compile()
        for n, m, k in sizes:
            feed = {"x": noise(n, m), "y": noise(k, m)}
            assert_same_bits(results(plan, **feed), results(graph.compile(), **feed))


@pytest.mark.parametrize("stateful", [False, True])
def test_a_new_length_costs_the_same_however_deep_the_model(stateful, schedules, monkeypatch):
    lowerings, asked, request = [], [], CommandQuery.request
    monkeypatch.setattr(CommandQuery, "request", lambda *a: asked.append(0) or request(*a))
    for layers in (2, 12):
        graph = decoder(layers, stateful)
        session = graph.compile().session()
        for past in range(200):
            if past == 100:
                asked.clear()
                schedules.clear()
            feed = feed_for(graph, 1, 1, past)
            session.run(feed)
        lowerings.append(len(asked))
        assert not schedules
    assert lowerings[0] == lowerings[1] > 0


def test_arenas_follow_the_sizes():
    plan, rng = decoder(4, stateful=False).compile(), np.random.default_rng(0)
    for _ in range(30):
        sizes = dict(
            zip(("batch", "length", "past"), rng.integers(1, 200, 3).tolist(), strict=True)
        )
        executable = plan.schedule_for(sizes)
        assert_blocks_lie_apart(executable)
        assert executable.arena_bytes <= 1.25 * arena.peak(executable.blocks) + (256 << 10)


def test_a_shape_that_does_not_fit_names_its_node():
    plan = decoder().compile()
    plan.run({"ids": np.zeros((1, 5), "int64")})
    with pytest.raises(nnc.ShapeError, match=r"node 'add#\d+': add: "):
        plan.run({"ids": np.zeros((1, 401), "int64")})
