"""What plans promise for branches and loops: memory, packing, Ctrl-C, state and errors."""

import copy
import pickle
import signal

import numpy as np
import pytest

import nnc
from nnc import cmd, nn
from tests.control.programs import random_program, results, traced

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(2, 16)


@pytest.mark.parametrize("body", [lambda x: x, nnc.negative], ids=["empty", "one step"])
def test_ctrl_c_stops_an_endless_loop(body):
    graph = traced(lambda on, x: nnc.while_loop(lambda _: on, body, x), np.array(True), X)
    plan = graph.compile()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            results(plan, np.array(True), X)
    finally:
        signal.signal(signal.SIGALRM, before)
    np.testing.assert_array_equal(results(plan, np.array(False), X)[0], X)


def test_a_body_is_fused_and_its_weights_are_folded_and_packed():
    layer = nn.Linear(16, 16)

    def function(x):
        def body(h, _):
            return cmd.relu()(h @ (layer.weight * 2).T + layer.bias) + nnc.exp(x), None

        return nnc.scan(body, x, length=3)[0]

    plan = traced(function, X).compile()
    before, loop = nnc.describe(plan).nodes
    assert before.command == "ewexp"
    assert [node.command for node in loop.bodies[0].nodes if "gemm" in node.command] == [
        "gemm + add + relu"
    ]
    assert any(constant.pack for constant in plan.schedule_for({}).constants)
    for _ in range(2):
        expected = function(nnc.tensor(X)).numpy()
        np.testing.assert_allclose(results(plan, X)[0], expected, rtol=1e-5, atol=1e-5)
        layer.weight[...] = layer.weight * 0.5


def test_branches_share_memory_and_rounds_take_none():
    def branch(x):
        return cmd.softmax()(nnc.outer(x, x)).sum(axis=0)

    def arena(branches, rounds):
        def body(x, _):
            return nnc.case(x.argmax() % branches, [branch] * branches, x), None

        graph = traced(lambda x: nnc.scan(body, x, length=rounds)[0], np.ones(100, np.float32))
        return graph.compile().arena_bytes

    assert arena(5, 1000) == arena(5, 2) < 1.1 * arena(1, 2)


def test_a_node_that_may_refuse_its_input_is_not_hoisted_from_a_loop_without_rounds():
    def function(table, index):
        return nnc.while_loop(lambda s: index < 2, lambda s: s + table[index].sum(), 0.0, 3)

    plan = traced(function, X, np.array(0)).compile()
    assert results(plan, X, np.array(9)) == [0]
    with pytest.raises(nnc.BoundsError, match="while_loop: body: node"):
        results(plan, X, np.array(-9))


@pytest.mark.one_isa
def test_a_session_keeps_what_a_loop_has_computed_and_a_stream_runs_it(target):
    graph = nnc.Graph()
    xs, total = graph.input("xs", ("time",)), graph.add_state("total", ())
    new, sums = nnc.scan(lambda h, x: (h + x, h + x + total), total, xs)
    graph.update(total, new)
    graph.output("sums", sums)
    session = target.compile(graph).session()
    with nnc.Stream(target.device) as stream:
        feeds = [{"xs": np.array(each, np.float32)} for each in ([1, 2], [], [4])]
        found = [session.run(feed, stream=stream)["sums"] for feed in feeds]
    assert [each.tolist() for each in found] == [[1, 3], [], [10]]


def test_a_graph_is_copied_inlined_and_called_under_a_tape():
    function, arrays = random_program(3)
    graph = traced(function, *arrays)
    value, gradient = nnc.value_and_grad(function)(*map(nnc.tensor, arrays))
    for other in (pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph), traced(graph, *arrays)):
        assert results(other.compile(), *arrays)[0] == pytest.approx(value.item(), rel=1e-10)
    np.testing.assert_allclose(nnc.grad(graph)(*arrays).numpy(), gradient.numpy(), rtol=1e-10)


def test_named_sizes_follow_a_graph_into_another_and_may_be_computed():
    inner = nnc.Graph()
    xs = inner.input("xs", ("n", "d"))
    inner.output("y", nnc.scan(lambda h, x: (h + x / xs.shape[0], None), xs[0] * 0, xs)[0])
    outer = nnc.Graph()
    x = outer.input("x", ("rows", 16))
    outer.output("y", inner(x[x[:, 0] > 0]))
    np.testing.assert_allclose(outer(X).numpy(), X[1])


def test_a_named_size_chooses_a_branch():
    graph = nnc.Graph()
    x = graph.input("x", ("n",))
    graph.output("y", nnc.cond(nnc.less(x.shape[0], 3), nnc.sum, nnc.max, x))
    assert [graph(nnc.arange(1.0, n)).item() for n in (3, 5)] == [3, 4]


def test_a_compiled_function_takes_other_branches_and_lengths_with_one_trace():
    calls = []

    def function(xs, flip):
        calls.append(1)
        total, _ = nnc.scan(lambda c, x: ({"sum": c["sum"] + x}, None), {"sum": xs[0]}, xs)
        return nnc.cond(flip, nnc.negative, nnc.positive, total["sum"])

    fast = nnc.compile(function)
    assert [fast(nnc.ones(n), nnc.tensor(n % 2)).item() for n in (2, 3, 6)] == [3, -4, 7]
    assert len(calls) == 1


def leak(x):
    inside = []
    nnc.cond(x.sum() > 0, lambda: inside.append(x * 2) or x, lambda: x)
    return inside[0] + 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: nnc.cond(x > 0, abs, abs, x), "must have one element"),
        (lambda x: nnc.cond(x.sum() > 0, abs, nnc.sum, x), "else: result 0 must have shape"),
        (lambda x: nnc.cond(x.sum() > 0, abs, lambda x: (x, x), x), "must have the structure"),
        (lambda x: nnc.cond(x.sum() > 0, x, abs), "if_true must be a function"),
        (lambda x: nnc.case(x.sum(), [abs], x), "the index must be a whole number"),
        (lambda x: nnc.while_loop(nnc.any, lambda v: v[0], x), "carried value 0 must have shape"),
        (
            lambda x: nnc.while_loop(lambda v: v < 3, lambda v: v + x.sum(), nnc.tensor(0)),
            "starts as int64",
        ),
        (lambda x: nnc.while_loop(nnc.any, abs, x, -1), "max_rounds"),
        (lambda x: nnc.scan(lambda h, row: h, x, x), r"must return \(carried, y\)"),
        (lambda x: nnc.scan(lambda h, row: (h, h), x, (x, x.T)), "must have 2 rows"),
        (lambda x: nnc.scan(lambda h, row: (h, h), x, x.sum()), "needs a first axis"),
        (lambda x: nnc.grad(lambda v: nnc.while_loop(nnc.any, abs, v))(x), "needs max_rounds"),
        (lambda x: x if x.sum() > 0 else -x, "use nnc.cond"),
        (leak, "exists only inside a branch or a loop"),
    ],
)
def test_a_mistake_is_named(function, message):
    with pytest.raises(nnc.Error, match=message):
        traced(function, X)


def test_a_refused_loop_leaves_the_graph_as_it_was():
    graph, layer = nnc.Graph(), nn.Linear(16, 3)
    x = graph.input("x", (2, 16))
    with pytest.raises(nnc.ShapeError):
        nnc.while_loop(nnc.any, layer, x)
    assert (list(graph), graph.nodes) == (["x"], ())


def test_shapes_that_turn_out_to_differ_fail_the_run():
    graph = nnc.Graph()
    x = graph.input("x", ("n",))
    graph.output("y", nnc.while_loop(nnc.any, lambda v: nnc.concat([v, v]), x, 2))
    with pytest.raises(nnc.ShapeError, match="every branch and round must give the same shapes"):
        graph(nnc.ones(2))


@pytest.mark.parametrize("activations", [None, "int8"])
def test_the_weights_of_a_body_are_quantised(activations):
    layer = nn.Linear(16, 16)
    graph = traced(lambda x: nnc.scan(lambda h, _: (layer(h), None), x, length=2)[0], X)
    small = nnc.quantize(graph, activations=activations)
    assert "int8" in {x.dtype for x in (*small.parameters.values(), *small.constants.values())}
    np.testing.assert_allclose(small(X).numpy(), graph(X).numpy(), atol=0.02)


def test_a_compiled_body_cannot_write_to_a_tensor_from_before_it():
    def function(x):
        total = nnc.zeros(3)

        def body(v):
            total[...] = total + 1
            return v + total

        return nnc.while_loop(lambda v: v.sum() < 20, body, x)

    with pytest.raises(nnc.GraphError, match="cannot write to a tensor from outside"):
        nnc.compile(function)(nnc.ones(3))


def test_a_compiled_body_may_write_to_its_own_tensors():
    def body(v):
        step = nnc.zeros(3)
        step[1] = v[0]
        return v + step

    assert nnc.compile(lambda x: nnc.while_loop(nnc.any, body, x, 2))(nnc.ones(3)).tolist() == [
        1,
        3,
        1,
    ]


def test_a_parameter_chooses_a_branch_in_each_run():
    flag = nn.Parameter(np.float32(1))
    graph = traced(lambda x: nnc.cond(flag, lambda: x, lambda: -x), X)
    before = graph(X).numpy()
    flag[...] = 0
    np.testing.assert_array_equal([before, graph(X).numpy()], [X, -X])
