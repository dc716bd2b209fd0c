"""Sizes that depend on data, on their own and together with everything else that graphs do."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.targets import read

RNG = np.random.default_rng(0)


def graph_of(function, **specs):
    g = nnc.Graph()
    results = function(*(g.input(name, *spec) for name, spec in specs.items()))
    for position, y in enumerate(results if isinstance(results, tuple) else [results]):
        g.output(f"y{position}", y)
    return g


def positives():
    return graph_of(lambda x: x[x > 0], x=[("n",)])


def assert_same(found, expected):
    expected = expected if isinstance(expected, tuple) else [expected]
    for y, wanted in zip(found, expected, strict=True):
        assert y.shape == np.shape(wanted)
        np.testing.assert_array_equal(read(y), wanted)


SELECTIONS = [
    "m.nonzero(x)",
    "m.flatnonzero(x > 0), m.argwhere(x), m.argwhere(x.sum()), m.compress(x[:, 0] > 0, x, 0)",
    "x[x > 0], x[x[:, 1] < 0], x[:, x.sum(0) > 0], x[x[:, 0] > 0, 1:], x[x.sum() > 0]",
    "x[x > 0][x[x > 0] < 2] * x[x > 0].sum(), x[x > 0] + x[x >= 1], x[x > 9]",
    "m.unique(x, True, True, True)",
    "m.unique(x > 0, True, True, True, axis=0)",
    "(*m.unique_all(x), *m.unique_counts(x), *m.unique_inverse(x))",
]


@pytest.mark.one_isa
@pytest.mark.parametrize("text", SELECTIONS)
def test_selections_give_numpys_values(text, target):
    def compute(m, x):
        return eval(text, {"m": m, "x": x})

    plan = target.compile(graph_of(lambda x: compute(nnc, x), x=[("n", 3)]))
    for rows in (7, 1, 0, 12):
        x = RNG.integers(-2, 3, (rows, 3)).astype("f4")
        assert_same(plan.run({"x": x}).values(), compute(np, x))
        assert_same(compute(nnc, target.tensor(x)), compute(np, x))


def test_unique_on_nan_zeros_and_first_occurrences():
    x = np.array([3, np.nan, 0, -0.0, np.nan, 3, -1], "f4")
    assert_same(nnc.unique(x, True, True, True), np.unique(x, True, True, True))
    assert_same([nnc.unique_values(x)], np.array([-1, 0, 3, np.nan, np.nan]))
    expected = [3, np.nan, 0, -1], [0, 1, 2, 6], [0, 1, 2, 2, 1, 0, 3], [2, 2, 2, 1]
    assert_same(nnc.unique(x, True, True, True, sorted=False), expected)


def test_suppression_returns_only_the_kept_boxes():
    boxes = np.array([[0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]], "f4")
    scores = np.array([0.5, 0.9, 0.7], "f4")
    plan = graph_of(nnc.nms, boxes=[("n", 4)], scores=[("n",)]).compile()
    assert plan.run({"boxes": boxes, "scores": scores})["y0"].tolist() == [1, 2]
    assert plan.run({"boxes": boxes[:0], "scores": scores[:0]})["y0"].tolist() == []
    assert nnc.nms(boxes, scores, 0.99).tolist() == [1, 2, 0]


@pytest.mark.parametrize("optimize", [False, True])
def test_a_computed_size_serves_wherever_a_named_one_does(optimize):
    def compute(x, k):
        n = nnc.dimension(k)
        rearranged = x[:n], x[n:], x.reshape(n, -1), x.expand(n, 12), nnc.tile(x, n)
        made = nnc.arange(n), nnc.ones((n, 2)), x * n, nnc.pad(x, [(n, 1)])
        return *rearranged, *made, *nnc.top_k(x, n)

    plan = graph_of(compute, x=[(12,)], k=[(), "int32"]).compile(optimize=optimize)
    x = nnc.tensor(RNG.standard_normal(12, "f4"))
    for k in (3, 1, 12, 3):
        expected = tuple(map(read, compute(x, nnc.tensor(k, "int32"))))
        assert_same(plan.run({"x": x, "k": k}).values(), expected)
    with pytest.raises(nnc.ShapeError, match="'size_1' must not be negative, found -1"):
        plan.run({"x": x, "k": -1})
    with pytest.raises(nnc.ShapeError, match=r"cannot reshape \[12\] to \[5, -1\]"):
        plan.run({"x": x, "k": 5})


def test_symbols_serve_as_bounds_and_sizes():
    def compute(m, x, k):
        return x[:k], x[k:], x[k : k + 2], x[k::-2], m.arange(k), m.arange(k, 3, 2)

    plan = graph_of(lambda x, k: compute(nnc, x, k), x=[("n",)], k=[(), "int64"]).compile()
    x = np.arange(6, dtype="f4")
    for k in (0, 2, -1, -2, 9, -9):
        assert_same(plan.run({"x": x, "k": k}).values(), compute(np, x, k))
    folded = nnc.compile(lambda x, k: x.reshape(k, -1) + x[:1].expand(k, 1))
    largest = nnc.compile(lambda x, k: nnc.top_k(x, k)[0] + nnc.ones(k))
    assert largest(x, nnc.tensor(2)).tolist() == [6, 5]
    assert [folded(x, nnc.tensor(k)).shape for k in (2, 3)] == [(2, 3), (3, 2)]


def test_stages_are_as_few_as_the_dependencies_allow():
    def stages(function):
        return len(graph_of(function, x=[("n",)]).compile().executor.stages)

    assert stages(lambda x: x + 1) == 0
    assert stages(lambda x: (x[x > 0], x + 1)[1]) == 0
    assert stages(lambda x: (x[x > 0], x[x < 0], nnc.unique(x))) == 2
    assert stages(lambda x: (nnc.unique(x[x > 0]), x[x < 0])) == 3


def test_uses_of_one_mask_share_a_dimension():
    g = nnc.Graph()
    x = g.input("x", ("n",))
    mask = x == 1
    assert (x[mask] + (2 * x)[mask]).shape == ("nonzero_1",)
    g.output("y", x)
    g.prune()
    g.output("z", x[x == 1])
    assert pickle.loads(pickle.dumps(g))([1.0, 2])[1].tolist() == [1]


def test_bad_definitions_are_refused():
    g = nnc.Graph()
    x, k = g.input("x", ("n",)), g.input("k", (), "int64")
    assert nnc.dimension(k, "kept") == "kept"
    for attempt, message in [
        (lambda: nnc.dimension(k, "n"), "has a dimension 'n' already"),
        (lambda: nnc.nonzero(x, name="kept"), "has a dimension 'kept' already"),
        (lambda: nnc.dimension(k, "a+b"), "must be a name"),
        (lambda: nnc.dimension(x.sum()), "must be an integer"),
        (lambda: nnc.dimension(k.expand(2)), "must be one number"),
        (lambda: g.input("z", ("kept",)), "computed in each run"),
    ]:
        with pytest.raises(nnc.Error, match=message):
            attempt()
    assert list(g.dimensions) == ["n", "kept"]
    g.output("y", x + 1)
    g.prune()
    assert list(g.dimensions) == ["n"]


@pytest.mark.parametrize("shape", [(3, 2), (1, 3), (6, 1)])
def test_a_run_refuses_a_mask_of_another_shape(shape):
    plan = graph_of(lambda x, m: x[m], x=[("a", "b")], m=[("c", "d"), "bool"]).compile()
    x = np.ones((2, 3), "f4")
    assert plan.run({"x": x, "m": x > 0})["y0"].shape == (6,)
    with pytest.raises(nnc.ShapeError):
        plan.run({"x": x, "m": np.ones(shape, bool)})


def test_files_define_and_keep_dimensions(tmp_path):
    (tmp_path / "g.yaml").write_text(
        """
        nnc: 1
        inputs: {x: {shape: [n]}, k: {shape: [], dtype: int64}}
        nodes:
          - {cmd: dimension, in: k, called: kept}
          - {view: slice, in: x, index: ":2*kept", out: y}
        outputs: [y]
        """
    )
    feed = {"x": np.arange(9, dtype="f4"), "k": 2}
    assert nnc.load(tmp_path / "g.yaml").compile().run(feed)["y"].tolist() == [0, 1, 2, 3]
    graph_of(lambda x: nnc.unique(x[x > 0]), x=[("n",)]).save(tmp_path / "saved.yaml")
    loaded = nnc.subgraph(nnc.load(tmp_path / "saved.yaml"), "y0")
    assert loaded([2.0, -1, 1, 2]).tolist() == [1, 2]


def test_gradients_of_a_graph_a_tape_and_a_compiled_function_agree():
    def loss(x):
        return (x[x > 0] ** 2).mean() + nnc.unique(x).sum()

    g = graph_of(loss, x=[("n",)])
    g.output("dx", g.backward("y0", "x")[0])
    x = nnc.tensor([1.0, -2, 3, -2])
    expected = [2, 1, 4, 0]
    assert g.compile().run({"x": x})["dx"].tolist() == expected
    assert nnc.grad(loss)(x).tolist() == nnc.compile(nnc.grad(loss))(x).tolist() == expected
    assert nnc.grad(lambda x: positives()(x).sum())(x).tolist() == [1, 0, 1, 0]


def test_a_trainer_learns_from_chosen_rows_and_a_refused_step_changes_nothing():
    g = nnc.Graph()
    x, y, k = g.input("x", ("n", 2)), g.input("y", ("n",)), g.input("k", (), "int64")
    w, labelled = g.parameter("w", np.zeros(2, "f4")), ~nnc.isnan(y)
    errors = nnc.top_k((x[labelled] @ w - y[labelled]) ** 2, nnc.dimension(k))[0]
    trainer = g.minimize(g.output("loss", errors.mean()), cmd.sgd(0.1))
    plan = trainer.compile()
    for _ in range(80):
        rows = RNG.standard_normal((16, 2), "f4")
        labels = np.where(RNG.random(16) < 0.2, np.nan, rows @ [2, -1]).astype("f4")
        plan.run({"x": rows, "y": labels, "k": 4})
    learnt = g.parameters["w"].tolist()
    np.testing.assert_allclose(learnt, [2, -1], atol=1e-3)
    with pytest.raises(nnc.ShapeError, match="fewer than 17"):
        plan.run({"x": rows, "y": labels, "k": 17})
    assert (trainer.step, g.parameters["w"].tolist()) == (80, learnt)


def test_a_state_grows_by_a_computed_size_and_survives_a_refusal():
    g = nnc.Graph()
    x, seen, runs = g.input("x", ("n",)), g.add_state("seen", ("m",)), g.add_state("runs", ())
    g.update(runs, runs + 1)
    g.update(seen, nnc.concat([seen, x[x > 0].reshape(-1, 2).sum(1)]))
    session = g.compile().session()
    session.run({"x": [1, -1, 2]})
    with pytest.raises(nnc.ShapeError):
        session.run({"x": [1, -1, -2]})
    session.run({"x": [3, 4, 5, 6]})
    assert (session.state["seen"].tolist(), session.state["runs"].item()) == ([3, 7, 11], 2)


@pytest.mark.one_isa
def test_states_stay_in_place_whichever_stage_updates_them(target):
    g = nnc.Graph()
    x, total = g.input("x", (2, "n")), g.add_state("total", (2,))
    cache, kept = g.add_state("cache", (2, "past")), g.add_state("kept", ("m",))
    longer = nnc.concat([cache, x], 1)  # the first stage needs this append
    chosen = longer[longer > 0].reshape(-1, 2).sum(1)
    g.update(cache, longer)
    g.update(kept, nnc.concat([kept, chosen]))
    g.update(total, total + chosen.sum())
    g.output("chosen", chosen)
    plan = target.compile(g)
    assert [slot.output for slot in plan.executor.states] == [None] * 3
    session, seen, sums = plan.session(), np.zeros((2, 0), "float32"), []
    for step in range(12):
        with pytest.raises(nnc.ShapeError):
            session.run({"x": np.float32([[1], [-1]])})
        new = np.float32([[step + 1, -1], [-2, 2 * step + 1]])
        seen = np.concatenate([seen, new], 1)
        sums.append(seen[seen > 0].reshape(-1, 2).sum(1))
        assert read(session.run({"x": new})["chosen"]).tolist() == sums[-1].tolist()
    assert session.state["cache"].tolist() == seen.tolist()
    assert session.state["kept"].tolist() == np.concatenate(sums).tolist()
    assert session.state["total"].tolist() == [np.concatenate(sums).sum()] * 2
    assert nnc.profile(plan, {"x": new}, runs=1).nodes


def test_a_state_that_a_loop_hands_on_is_not_overwritten_under_it():
    g = nnc.Graph()
    count = g.add_state("count", (3,), value=-1)
    rest = nnc.while_loop(lambda r: r.sum() > 0, lambda r: r[1:], count, varying_shapes=True)
    g.update(count, count - 1)
    g.output("y", rest + (count - 1).sum())
    session = g.compile().session()
    assert [session.run()["y"].tolist() for _ in range(2)] == [[-7] * 3, [-11] * 3]


def test_compiled_functions_trace_once_and_return_sizes():
    traces, outer = [], nnc.tensor([1.0, 0, 2])

    @nnc.compile
    def chosen(x):
        traces.append(y := x[x > 0])
        return (y == y) * y, y.shape[0], nnc.flatnonzero(outer)

    for x, kept in ([1.0, -1], [1]), ([3.0, 2, -1], [3, 2]), ([-1.0], []):
        outer[0] = len(kept)
        y, count, positions = chosen(nnc.tensor(x))
        assert (y.tolist(), count) == (kept, len(kept))
        assert positions.tolist() == ([0, 2] if kept else [2])
    assert len(traces) == 1
    with pytest.raises(nnc.GraphError, match="depends on the values of tensors"):
        nnc.compile(lambda x: x if len(x[x > 0]) else -x)(outer)


def test_a_graph_is_called_twice_inside_another():
    inner = positives()
    outer = graph_of(lambda x: nnc.concat([inner(x), inner(-x)]), x=[("m",)])
    assert outer([1.0, -2, 3]).tolist() == [1, 3, 2]


def test_inspection_knows_the_sizes():
    g = graph_of(lambda x: nnc.sqrt(x[x != 0]), x=[("n",)])
    feed = {"x": np.array([0, 4, -1, 0], "f4")}
    assert "float32[nonzero_1]" in str(nnc.describe(g))
    assert nnc.describe(g, sizes={"n": 9, "nonzero_1": 5}).nodes[-1].flops == 5
    assert nnc.profile(g, feed, runs=1).sizes == {"n": 4, "nonzero_1": 2}
    assert nnc.find_nan(g, feed).index == (1,)

    def spoilt(x):
        return x.reshape(nnc.dimension(nnc.sqrt(x).sum().astype("int64")), 7)

    assert nnc.find_nan(graph_of(spoilt, x=[("n",)]), feed).command == "ewsqrt"


@pytest.mark.native
@pytest.mark.one_isa
def test_threads_and_streams_share_a_plan(target):
    plan = target.compile(positives())

    def work(seed):
        rng, stream = np.random.default_rng(seed), nnc.Stream(target.device) if seed % 2 else None
        for x in rng.standard_normal((10, 30), "f4"):
            results = plan.run({"x": x}, stream=stream)
            if stream:
                stream.synchronize()
            assert_same(results.values(), x[x > 0])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_weight_that_two_stages_read_is_packed_once():
    g = nnc.Graph()
    x, w = g.input("x", ("n", 64)), g.parameter("w", RNG.standard_normal((64, 64), "f4"))
    hidden = x @ w.T
    g.output("y", hidden[hidden[:, 0] > 0] @ w.T)
    plan, weights = g.compile(), g.parameters["w"].numpy().copy()
    packs = set()
    for rows in (40, 50, 60):
        x = RNG.standard_normal((rows, 64), "f4")
        hidden = x @ weights.T
        expected = hidden[hidden[:, 0] > 0] @ weights.T
        np.testing.assert_allclose(plan.run({"x": x})["y"], expected, atol=1e-3)
        derived = (y for y in g.store.root.derived.values() if isinstance(y, nnc.Tensor))
        packs |= {y.address for y in derived if y.nbytes >= weights.nbytes}
    assert len(packs) == 1
