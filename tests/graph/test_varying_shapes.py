"""Branches and loops whose shapes vary as they run give what they give on tensors."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.ir import bodies
from tests.graph.test_computed_dimensions import assert_same, graph_of
from tests.targets import read

SAMPLES = [[3, -1, 4, 1, 5, 9], [-2, -7, 1], [8], [2, 2, 6, -20, 3, 3, 1]]


def branch_that_selects(x):
    y = nnc.cond(x.sum() > 0, lambda x: x[x > 2] * 2, lambda x: x - 1, x)
    return y, nnc.arange(y.shape[0]) + y.sum()


def size_that_stays_inside(x):
    return nnc.scan(lambda total, row: (total + x[x > row].sum(), total), 0.0, x)


def size_from_outside(x):
    kept = x[x > 0]
    return nnc.while_loop(lambda y: y.sum() + 1 < 9, lambda y: y + kept + 9, kept * 0, 5)


def shrinking(x):
    return nnc.while_loop(lambda y: y.sum() > 9, lambda y: y[y > y.mean()] - 1, x)


def branches_of_two_shapes(x):
    parts = [lambda x: x[:1], lambda x: nnc.concat([x, x])]
    return nnc.case((x > 0).sum() % 3 - 1, parts, x, varying_shapes=True) + 1


def growing(x):
    def body(carried):
        keys, values, twice = carried
        new = (keys * values).sum()[None] % 5 + 1
        return nnc.concat([keys, new]), nnc.concat([values, new]), nnc.concat([twice, new, new])

    return nnc.while_loop(lambda c: c[0].sum() < 20, body, (x, -x, x), varying_shapes=True)


def nested(x):
    def body(seen, row):
        longer = nnc.cond(row > 2, lambda: nnc.unique(nnc.concat([seen, row[None]])), lambda: seen)
        return longer, longer.sum()

    seen, sums = nnc.scan(body, x[:0], x)
    return shrinking(seen), sums


FUNCTIONS = [
    *(branch_that_selects, size_that_stays_inside, size_from_outside, shrinking),
    *(branches_of_two_shapes, growing, nested),
]


def assert_runs_as(run, function):
    for x in map(np.float32, SAMPLES):
        expected = function(nnc.tensor(x))
        expected = tuple(map(read, expected)) if isinstance(expected, tuple) else read(expected)
        assert_same(run({"x": x}).values(), expected)


@pytest.mark.one_isa
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_plan_agrees_with_tensors(function, target):
    assert_runs_as(target.compile(graph_of(function, x=[("n",)])).run, function)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_saved_described_and_called_twice(function, tmp_path):
    inner = graph_of(function, x=[("n",)])
    inner.save(tmp_path / "inner.yaml")
    inner = nnc.load(tmp_path / "inner.yaml")
    assert "y0" in str(nnc.describe(inner))

    def twice(call, x):
        return tuple(nnc.concat([y.reshape(-1) for y in listed(call(each))]) for each in (x, -x))

    outer = graph_of(lambda x: twice(inner, x), x=[("m",)])
    assert_runs_as(outer.compile(optimize=False).run, lambda x: twice(function, x))


def listed(results):
    return results if isinstance(results, tuple) else [results]


def test_axes_that_grow_alike_share_a_dimension():
    shapes = [y.shape for y in graph_of(growing, x=[("n",)]).outputs.values()]
    assert shapes == [("varying_1",), ("varying_1",), ("varying_2",)]


def test_only_varying_shapes_leave_the_native_loop():
    assert len(graph_of(size_from_outside, x=[("n",)]).compile().executor.stages) == 2
    with pytest.raises(nnc.ShapeError, match="result 0"):
        graph_of(lambda x: nnc.cond(x[0], lambda: x[:1], lambda: x), x=[(3,)])


def test_stacks_may_have_as_many_rows_as_there_were_rounds(tmp_path):
    def halves(x):
        last, rows = bodies.add_loop(
            x.graph, lambda y: [y[0] / 2, y[0]], [x], test=lambda y: [y[0] > 1], rounds="steps"
        )
        return nnc.concat([rows, last[None]])

    graph_of(halves, x=[()]).save(tmp_path / "halves.yaml")
    g = nnc.load(tmp_path / "halves.yaml")
    assert (g(8.0).tolist(), g(0.5).tolist()) == ([8, 4, 2, 1], [0.5])


def test_bodies_follow_the_weights_and_a_trainer_may_read_their_results():
    g = nnc.Graph()
    x, w = g.input("x", ("n", 2)), g.parameter("w", np.float32([[0, 1], [2, 0]]))
    y = g.output("y", nnc.cond(x.sum() > 0, lambda: x[x[:, 0] > 0] @ w.T, lambda: x))
    plan, feed = g.compile(), {"x": np.float32([[1, 3], [-1, 0]])}
    assert plan.run(feed)["y"].tolist() == [[3, 2]]
    g.assign("w", np.eye(2, dtype="f4"))
    results = plan.run(feed, stream=(stream := nnc.Stream("cpu")))
    stream.synchronize()
    assert results["y"].tolist() == [[1, 3]]
    assert nnc.grad(lambda x: g(x).sum())(nnc.tensor(feed["x"])).tolist() == [[1, 1], [0, 0]]
    g.minimize((y.detach() * w[0]).sum(), cmd.sgd(1)).compile().run(feed)
    assert plan.run(feed)["y"].tolist() == [[-9, 3]]


def test_inspection_enters_a_branch_that_the_host_drives():
    def roots(x):
        return nnc.cond(x[0] > 0, lambda: nnc.sqrt(x[x != 0]), lambda: x[1:]) * 2

    g, feed = graph_of(roots, x=[("n",)]), {"x": np.float32([1, 0, -1])}
    found = nnc.find_nan(g, feed)
    assert (found.command, found.index, len(found.inside)) == ("ewsqrt", (1,), 1)
    assert nnc.find_nan(g, {"x": np.float32([1, 0, 4])}) is None
    profile = nnc.profile(g, feed, runs=1)
    assert [str(node.output) for node in profile.nodes if node.command == "cond"] == ["float32[2]"]
    assert [(n.calls, len(n.inside)) for n in profile.nodes if n.command == "ewsqrt"] == [(1, 1)]
    assert nnc.describe(g).flops is None


def test_inspection_counts_the_rounds_of_a_loop_that_the_host_drives(tmp_path):
    g = nnc.Graph()
    x, w = g.input("x", ("n",)), g.parameter("w", np.float32([1]))

    def shrink(rest):
        return nnc.where(nnc.log(rest[1:] - w) > 9, 0, rest[1:] - w)

    g.output("y", nnc.while_loop(lambda r: r.sum() > 0, shrink, x, varying_shapes=True))
    # The NaN never leaves the body.
    found = nnc.find_nan(g, {"x": np.float32([9, 9, 9, 9, 2.5])})
    assert (found.command, found.index) == ("ewlog", (1,))
    assert "round 2" in str(found)
    profile = nnc.profile(g, {"x": np.float32([9, 9, 9, 9])}, runs=2)
    assert [node.calls for node in profile.nodes if "ewlog" in node.commands] == [4]
    assert [node.calls for node in profile.nodes if "reduce_sum" in node.commands] == [5]
    assert profile.stamps.shape == (2, len(profile.nodes) + 1)
    assert (np.diff(profile.stamps) >= 0).all()
    profile.save_trace(tmp_path / "trace.json")
