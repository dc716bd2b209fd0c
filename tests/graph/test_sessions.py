"""State between runs."""

import copy
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.core.storage import Storage
from tests.graph.decoders import VOCABULARY, cache_pairs, decoder
from tests.graph.helpers import assert_same_bits, copies, noise, results, total


def tokens(batch, length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, (batch, length))


def fed_in_pieces(session, ids, cuts):
    pieces = np.split(ids, cuts, axis=1)
    return np.concatenate([results(session, ids=piece)["logits"] for piece in pieces], axis=1)


def counter(shape=(4,), **options):
    """Adds "x" to "total", and returns the total from before."""
    graph = nnc.Graph()
    x, state = graph.input("x", shape), graph.add_state("total", shape, **options)
    graph.update(state, graph.add(cmd.add(), [state, x]))
    graph.output("before", graph.add(cmd.scalar_mul(1), [state]))
    return graph


def recorder():
    """Appends the rows of "x" to "rows"."""
    graph = nnc.Graph()
    x, rows = graph.input("x", ("n", 256)), graph.add_state("rows", ("count", 256))
    graph.update(rows, graph.add(cmd.concat(axis=0), [rows, x]))
    return graph


def table(count=1):
    """Writes "row" at "index" into each of some tables, and looks "wanted" up in the last."""
    graph = nnc.Graph()
    index, row = graph.input("index", (1, 1), "int64"), graph.input("row", (1, 8))
    for number in range(count):
        old = graph.add_state(f"table{number}", (1000, 8))
        graph.update(old, new := graph.add(cmd.scatter_nd(), [old, index, row]))
    graph.output("first", new[0])
    return graph


def written_bytes(plan, sizes):
    """What the steps of a run write, by the first operand of each."""
    parts = plan.schedule_for(sizes).program.parts
    firsts = (step.operands[0] for part in parts for step in part.subprogram.steps)
    return sum(region.layout.nbytes for region in firsts if region)


@pytest.mark.one_isa
@pytest.mark.parametrize("optimize", [False, True])
def test_a_run_reads_the_old_value_and_the_next_run_the_new_one(optimize, target):
    plan = target.compile(counter(), optimize=optimize)
    session, x = plan.session(), noise(4)
    for turn in range(4):
        np.testing.assert_allclose(results(session, x=x)["before"], turn * x, rtol=1e-6)
    np.testing.assert_allclose(session.state["total"].numpy(), 4 * x, rtol=1e-6)
    for _ in range(2):
        assert not results(plan, x=x)["before"].any()
    session.reset()
    assert not session.state["total"].numpy().any()
    assert not results(session, x=x)["before"].any()


@pytest.mark.one_isa
@pytest.mark.parametrize("cuts", [range(1, 40), [17], [1, 2, 30, 31], [5, 5, 39]])
def test_a_sequence_in_pieces_gives_what_it_gives_whole(cuts, target):
    plan, ids = target.compile(decoder()), tokens(2, 40)
    whole = results(plan, ids=ids)["logits"]
    np.testing.assert_allclose(fed_in_pieces(plan.session(), ids, cuts), whole, atol=2e-5)


@pytest.mark.one_isa
def test_carry_makes_a_decoder_stateful(target):
    graph, ids = decoder(stateful=False), tokens(3, 9)
    pairs = cache_pairs(graph)
    empty = dict.fromkeys(pairs, np.zeros((3, 2, 0, 8), "float32"))
    whole = results(target.compile(graph), ids=ids, **empty)
    graph.carry(dict(list(pairs.items())[:1]))
    graph.carry(dict(list(pairs.items())[1:]))
    assert ([*graph.inputs], [*graph.outputs], [*graph.states]) == (["ids"], ["logits"], [*pairs])
    session = target.compile(graph).session()
    np.testing.assert_allclose(fed_in_pieces(session, ids, [4, 5]), whole["logits"], atol=2e-5)
    for past, present in pairs.items():
        np.testing.assert_allclose(session.state[past].numpy(), whole[present], atol=2e-5)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"past.0.k": "present.0.k", "past.0.x": "present.0.v"}, "unknown input 'past.0.x'"),
        ({"past.0.k": "present.0.k", "past.0.v": "embedding"}, "unknown output 'embedding'"),
        ({"past.0.k": "present.0.k", "past.0.v": "logits"}, "state 'past.0.v' is float32"),
        ({"ids": "logits"}, "its update is float32"),
        ([("past.0.k", "present.0.k")], "expected a mapping"),
    ],
)
def test_a_refused_carry_changes_nothing(pairs, message):
    graph = decoder(stateful=False)
    before = [*graph.inputs], [*graph.outputs]
    with pytest.raises(nnc.Error, match=message):
        graph.carry(pairs)
    assert ([*graph.inputs], [*graph.outputs], graph.states) == (*before, {})


@pytest.mark.one_isa
def test_a_copy_branches_off(target):
    plan, ids = target.compile(decoder()), tokens(1, 8)
    first = plan.session()
    first.run({"ids": ids[:, :5]})
    second, third = first.copy(), copy.deepcopy(first)
    second.run({"ids": tokens(1, 2, seed=1)})
    assert_same_bits(results(first, ids=ids[:, 5:]), results(third, ids=ids[:, 5:]))
    assert [each.state["past.1.v"].shape[2] for each in (first, second, third)] == [8, 7, 8]


def test_values_that_were_read_stay_as_they_were():
    session = counter().compile().session()
    outputs = session.run({"x": noise(4)})
    seen = session.state["total"]
    session.run({"x": noise(4)})
    np.testing.assert_array_equal(seen.numpy(), noise(4))
    assert not outputs["before"].numpy().any()
    assert not seen.writable
    with pytest.raises(nnc.GraphError, match="unknown name 'totl'"):
        session.state["totl"]


def test_sessions_on_threads_do_not_disturb_each_other():
    plan = decoder().compile()

    def converse(seed):
        return fed_in_pieces(plan.session(), tokens(1 + seed % 2, 60, seed), range(seed + 1, 60))

    with ThreadPoolExecutor(6) as threads:
        together = list(threads.map(converse, range(12)))
    for seed, found in enumerate(together):
        np.testing.assert_array_equal(found, converse(seed))


def test_a_run_counts_once_while_another_thread_assigns():
    graph = counter((1 << 16,))
    graph.parameter("unused", 0.0)
    session, ones = graph.compile().session(), np.ones(1 << 16, "float32")
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(lambda: [session.run({"x": ones}) and 0 for _ in range(300)])
        while not running.done():
            graph.assign("unused", 1.0)
    np.testing.assert_array_equal(session.state["total"].numpy(), 300 * ones)


@pytest.mark.native
@pytest.mark.one_isa
def test_appends_and_scatters_touch_only_what_is_new(target):
    assert written_bytes(target.compile(recorder()), {"n": 2, "count": 5000}) == 2 * 256 * 4
    assert written_bytes(target.compile(table(3)), {}) < 1000


def test_appends_allocate_rarely_and_updates_never(monkeypatch):
    sessions = recorder().compile().session(), counter((1, 256)).compile(outputs=[]).session()
    sizes, allocate = [], Storage.allocate
    monkeypatch.setattr(Storage, "allocate", lambda n, d: sizes.append(n) or allocate(n, d))
    for session, most in zip(sessions, (10, 1), strict=True):
        sizes.clear()
        for _ in range(500):
            session.run({"x": noise(1, 256)})
        assert sum(size >= 1024 for size in sizes) <= most


@pytest.mark.one_isa
def test_updates_that_read_each_other(target):
    graph = nnc.Graph()
    a, b, c = (graph.add_state(name, (2, 2), value=n) for n, name in enumerate("abc"))
    d, e = graph.add_state("d", (2, 2), value=[[1, 2], [3, 4]]), graph.add_state("e", (2, 2))
    x, same = graph.input("x", (2, 2)), graph.add_state("same", (), "int64", value=7)
    step = graph.add(cmd.add(), [c, x])
    for state, value in ((a, b), (b, a), (c, step), (e, step)):
        graph.update(state, value)
    graph.update(d, graph.add(cmd.add(), [d, d.permute(1, 0)]))
    graph.output("step", step)
    graph.output("old", c[0])
    graph.output("same", same)
    session, ones = target.compile(graph).session(), np.ones((2, 2), "float32")
    for turn in range(3):
        found = results(session, x=ones)
        assert (found["old"][0], found["step"][0, 0], found["same"]) == (2 + turn, 3 + turn, 7)
    state = {name: tensor.tolist() for name, tensor in session.state.items()}
    assert [state[name][0][0] for name in "abce"] == [1, 0, 5, 5]
    assert state["d"] == [[8, 20], [20, 32]]


@pytest.mark.one_isa
def test_a_sliding_window(target):
    graph = nnc.Graph()
    x, recent = graph.input("x", (2, "n")), graph.add_state("recent", (2, "kept"))
    graph.update(recent, graph.add(cmd.concat(axis=1), [recent, x])[:, -5:])
    session, values = target.compile(graph).session(), noise(2, 12)
    for start in range(0, 12, 3):
        session.run({"x": values[:, start : start + 3]})
        expected = values[:, : start + 3][:, -5:]
        np.testing.assert_array_equal(session.state["recent"].numpy(), expected)


@pytest.mark.one_isa
def test_first_values(target):
    graph = nnc.Graph()
    x = graph.input("x", ("batch", 2))
    seen = graph.add_state("seen", ("batch", "count"), value=[[1, 2, 3]])
    graph.add_state("like", ("count",), "float16", value=0.5)
    graph.output("all", graph.add(cmd.concat(axis=1), [seen, x]))
    session = target.compile(graph).session()
    assert session.state["like"].tolist() == [0.5] * 3
    found = results(session, x=np.zeros((2, 2), "float32"))["all"]
    assert found.tolist() == [[1, 2, 3, 0, 0]] * 2


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda g: g.add_state("x", (2,)), "is taken"),
        (lambda g: g.add_state("s", ("n + 1",)), "state 's': a size must be"),
        (lambda g: g.add_state("s", (2,), value=[1, 2, 3]), r"have shape \[2\], found \[3\]"),
        (lambda g: g.update("x", "x"), "'x' is no state"),
        (lambda g: g.update("total", "x"), "has an update already"),
        (lambda g: g.update(g.add_state("s", ("n", 5)), "x"), r"its update is float32\[n, 4\]"),
        (lambda g: g.update(g.add_state("s", ("n",)), "x"), "only a named size"),
        (lambda g: g.update(g.add_state("s", ("n", 4), "int64"), "x"), "state 's' is int64"),
        (
            lambda g: g.update(
                g.add_state("s", ("n", 4)), g.add(cmd.concat(axis=0), ["x", g["x"][None, 0]])
            ),
            "only a named size that no input has may change",
        ),
    ],
)
def test_bad_declarations(action, message):
    with pytest.raises(nnc.Error, match=message):
        action(counter(("n", 4)))


def test_an_update_of_the_wrong_shape_loses_nothing():
    graph = nnc.Graph()
    x, y = graph.input("x", ("n",)), graph.input("y", ("m",))
    graph.update(graph.add_state("fixed", (3,)), x)
    for name, part in (("a", x), ("b", y)):
        state = graph.add_state(name, ("count",))
        graph.update(state, graph.add(cmd.concat(axis=0), [state, part]))
    session = graph.compile().session()
    session.run({"x": noise(3), "y": noise(3)})
    before = copies(session.state)
    for n, m, message in ((4, 4, r"'fixed' is float32\[3\].*\[4\]"), (3, 2, "is 6 in state 'a'")):
        with pytest.raises(nnc.ShapeError, match=message):
            session.run({"x": noise(n), "y": noise(m)})
        assert_same_bits(copies(session.state), before)


@pytest.mark.one_isa
def test_refused_inputs_lose_nothing(target):
    graph = table(2)
    calls = graph.add_state("calls", ())
    graph.update(calls, graph.output("count", graph.add(cmd.add(), [calls, nnc.tensor(1.0)])))
    wanted = graph.input("wanted", ("n",), "int64")
    looked_up = graph.add(cmd.index_select(), [graph["first"], wanted])
    graph.output("y", graph.add(cmd.add(), [looked_up, graph["count"]]))
    session = target.compile(graph).session()
    good = {"index": [[0]], "row": noise(1, 8), "wanted": [1]}
    session.run(good)
    before = copies(session.state)
    for bad in ({"index": [[1000]]}, {"wanted": [8]}, {"row": noise(2, 8)}, {"extra": 1}):
        with pytest.raises(nnc.Error):
            session.run(good | {"row": noise(1, 8, seed=1)} | bad)
        assert_same_bits(copies(session.state), before)
    assert results(session, **good)["count"] == 2


def test_another_batch_size_needs_a_reset():
    session = decoder().compile().session()
    session.run({"ids": tokens(2, 3)})
    with pytest.raises(nnc.ShapeError, match=r"is 1 in input 'ids', but 2 in state .*reset"):
        session.run({"ids": tokens(1, 3)})
    with pytest.raises(nnc.BoundsError):
        session.run({"ids": np.full((2, 300), VOCABULARY)})
    assert session.state["past.0.k"].shape == (2, 2, 3, 8)
    session.reset()
    assert results(session, ids=tokens(1, 3))["logits"].shape == (1, 3, VOCABULARY)


def test_a_state_that_outgrows_memory_loses_nothing():
    session = recorder().compile().session()
    session.run({"x": noise(3, 256)})
    huge = np.broadcast_to(noise(1, 256), (2**40, 256))
    with pytest.raises(nnc.OutOfMemoryError, match="state 'rows': cannot allocate"):
        session.run({"x": huge})
    session.run({"x": noise(1, 256)})
    expected = np.concatenate([noise(3, 256), noise(1, 256)])
    np.testing.assert_array_equal(session.state["rows"].numpy(), expected)


@pytest.mark.parametrize("overwrites", [False, True])
def test_after_ctrl_c_a_session_is_unchanged_or_needs_a_reset(overwrites):
    graph = nnc.Graph()
    x = graph.input("x", (256, 256))
    state = graph.add_state("s", (256, 256) if overwrites else ("count", 256))
    y = graph.add(cmd.add() if overwrites else cmd.concat(axis=0), [state, x])
    graph.update(state, y)
    for _ in range(4000):
        y = graph.add(cmd.gemm(), [y, x])
    graph.output("y", y)
    plan, feed = graph.compile(), {"x": np.eye(256, dtype="float32")}
    session = plan.session()
    plan.schedule_for({"count": 0})
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            session.run(feed)
    finally:
        signal.signal(signal.SIGALRM, previous)
    try:
        size = session.state["s"].numpy().sum()
    except nnc.GraphError:
        assert overwrites
        with pytest.raises(nnc.GraphError, match="call reset"):
            session.run(feed)
    else:
        assert size == 0
    session.reset()
    assert not session.state["s"].numpy().any()


def test_a_trainer_keeps_state_between_its_steps():
    graph = nnc.Graph()
    w, hidden = graph.parameter("w", np.float32([2])), graph.add_state("hidden", (1,), value=1)
    graph.update(hidden, new := graph.add(cmd.mul(), [hidden, w]))
    loss = graph.output("loss", total(new))
    session = graph.minimize(loss, cmd.sgd(rate=0.25)).compile().session()
    assert [session.run()["loss"].item() for _ in range(3)] == [2, 3.5, 4.375]
    assert graph.parameters["w"].item() == 2 - 0.25 * (1 + 2 + 3.5)


def test_copies_of_a_graph_keep_the_state_that_they_need():
    graph, ids = decoder(), tokens(1, 6)
    calls = graph.add_state("calls", ())
    graph.update(calls, graph.add(cmd.ewexp(), [calls]))
    expected = fed_in_pieces(graph.compile().session(), ids, [3])
    part = nnc.subgraph(graph, "logits")
    graph.prune()
    assert set(graph.states) - set(part.states) == {"calls"}
    for each in (part, graph, pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph)):
        np.testing.assert_array_equal(fed_in_pieces(each.compile().session(), ids, [3]), expected)


@pytest.mark.one_isa
def test_a_session_on_a_stream(target):
    plan, ids = target.compile(decoder()), tokens(1, 6)
    session = plan.session()
    with nnc.Stream(target.device) as stream:
        for piece in np.split(ids, 6, axis=1):
            last = session.run({"ids": piece}, stream=stream)["logits"]
    expected = results(plan, ids=ids)["logits"][:, -1:]
    np.testing.assert_allclose(last.to("cpu").numpy(), expected, atol=2e-5)


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_a_carried_state_takes_the_batch_that_it_is_broadcast_with(axes):
    graph = nnc.Graph()
    x = graph.input("x", ("batch", 3)).permute(axes)
    hidden = graph.input("hidden", [("rows", 3)[axis] for axis in axes])
    graph.output("next", graph.output("y", graph.add(cmd.add(), [hidden, x])))
    graph.carry({"hidden": "next"})
    assert list(graph.dimensions) == ["batch"]
    session = graph.compile().session()
    sums = [session.run({"x": np.ones((2, 3), np.float32)})["y"] for _ in range(2)]
    assert sums[-1].permute(axes).tolist() == [[2] * 3] * 2


def test_a_carried_state_that_follows_its_update_keeps_its_own_size():
    graph = nnc.Graph()
    x, previous = graph.input("x", ("length",)), graph.input("previous", ("earlier",))
    graph.output("y", graph.add(cmd.concat(), [previous, x]))
    graph.output("next", graph.add(cmd.neg(), [x]))
    graph.carry({"previous": "next"})
    session = graph.compile().session()
    found = [session.run({"x": x})["y"].tolist() for x in ([1, 2], [3], [4, 5])]
    assert found == [[1, 2], [-1, -2, 3], [-3, 4, 5]]
