"""Element-wise commands in a row take one pass over memory, and give the same bits."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.graph.helpers import assert_same_bits, noise, operations, results
from tests.graph.random_graphs import ELEMENTWISE


def compiled(graph, **feed):
    """The optimised plan, once it has agreed with the plain one."""
    plan = graph.compile()
    assert_same_bits(results(plan, **feed), results(graph.compile(optimize=False), **feed))
    return plan


def passes(plan):
    return sum(len(part.subprogram.steps) for part in plan.schedule_for({}).program.parts)


def over(*shape, dtype="float32"):
    graph = nnc.Graph()
    return graph, graph.input("x", shape, dtype), lambda command, *x: graph.add(command, x)


@pytest.mark.parametrize("command", {c.name: c for c in ELEMENTWISE}.values(), ids=repr)
def test_every_elementwise_command_joins_its_neighbours(command):
    dtype = "float32" if "float32" in command.accepted_dtypes else command.accepted_dtypes[-1]
    graph, x, add = over(37, 20, dtype=dtype)
    h = add(cmd.max(), x, x[::-1])
    inputs = [h, x] if len(command.reads) > 1 or command.reads[0].variadic else [h]
    if command.name == "where":
        inputs.insert(0, add(cmd.less(), h, x[:, ::-1]))
    y = add(command, *inputs)
    graph.output("y", add(cmd.min(), y, y) if y.dtype == dtype else add(cmd.where(), y, h, x))
    plan = compiled(graph, x=(3 * noise(37, 20)).astype(dtype))
    assert passes(plan) == (3 if command.name == "cmul" else 1)


def test_a_gradient_sum_and_a_relu_backward_are_one_pass():
    graph, x, add = over(8, 8)
    h, w = add(cmd.relu(), add(cmd.softmax(), x)), graph.parameter("w", noise(8, 8))
    y = add(cmd.gemm(), add(cmd.add(), add(cmd.gemm(), h, w), h), w)
    graph.output("dx", graph.backward(y, x)[0])
    assert "add+relu'" in operations(graph.compile())


def test_a_value_with_several_readers_is_computed_once_and_kept_only_if_needed():
    graph, x, add = over(50, 50)
    h = add(cmd.ewexp(), x)
    gate = add(cmd.sigmoid(), h)
    graph.output("y", add(cmd.softmax(), add(cmd.mul(), h, gate)))
    graph.output("gate", gate)
    plan = compiled(graph, x=noise(50, 50))
    assert operations(plan) == ["ewexp+sigmoid+mul", "softmax"]
    assert len(plan.nodes[0].outputs) == 2
    assert 10_000 <= plan.arena_bytes < 20_000


def test_a_chain_does_not_reach_around_another_node():
    graph, x, add = over(6, 6)
    h = add(cmd.tanh(), x)
    graph.output("y", add(cmd.add(), add(cmd.neg(), h.permute(1, 0)), h))
    assert operations(compiled(graph, x=noise(6, 6))) == ["tanh", "permute", "neg+add"]


def test_work_on_a_broadcast_operand_is_not_repeated():
    graph, x, add = over(100, 7)
    row = add(cmd.ewexp(), add(cmd.neg(), graph.input("row", (7,))))
    graph.output("y", add(cmd.relu(), add(cmd.mul(), x, row)))
    plan = compiled(graph, x=noise(100, 7), row=noise(7))
    assert operations(plan) == ["neg+ewexp", "mul+relu"]


def test_a_sum_does_not_keep_its_terms_waiting():
    graph, x, add = over(1024)
    total = add(cmd.softmax(), x)
    for factor in range(2, 12):
        total = add(cmd.add(), total, add(cmd.softmax(), add(cmd.scalar_mul(factor), x)))
    graph.output("y", total)
    assert compiled(graph, x=noise(1024)).arena_bytes <= graph.compile(optimize=False).arena_bytes


def test_more_operands_or_links_than_a_pass_takes_need_several():
    graph, total, add = over(3000)
    feed = {f"x{index}": noise(3000, seed=index) for index in range(40)}
    for name in feed:
        total = add(cmd.add(0.5, 1), total, graph.input(name, (3000,)))
    graph.output("y", add(cmd.ewsum(), total, *graph.inputs.values()))
    assert 1 < passes(compiled(graph, x=noise(3000), **feed)) <= 10


def test_an_output_replaces_no_input_that_a_later_link_reads():
    graph, x, add = over(40, 40)
    source = add(cmd.softmax(), x)
    early = add(cmd.neg(), source)
    late = add(cmd.sub(), add(cmd.ewexp(), early), source)
    graph.output("y", add(cmd.gemm(), early, late))
    plan = compiled(graph, x=noise(40, 40))
    assert operations(plan) == ["softmax", "neg+ewexp+sub", "gemm"]
    assert plan.arena_bytes <= graph.compile(optimize=False).arena_bytes


def test_outputs_may_have_different_orders_of_axes():
    graph, x, add = over(2, 20, 9, 9)
    h = add(cmd.max_pool(1), x)
    graph.output("row major", returned := add(cmd.tanh(), h))
    graph.output("y", add(cmd.max_pool(2), add(cmd.mul(), returned, h)))
    assert operations(compiled(graph, x=noise(2, 20, 9, 9)))[1] == "tanh+mul"


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_narrow_intermediates_round_as_memory_would(dtype):
    graph, x, add = over(2, dtype=dtype)
    graph.output("y", add(cmd.max(), add(cmd.mul(), x, x), x))
    x = np.array([300, 3] if dtype == "float16" else [12, 3], dtype)
    expected = [np.inf, 9] if dtype == "float16" else [12, 9]
    assert results(compiled(graph, x=x), x=x)["y"].tolist() == expected


def test_sizes_that_disagree_are_refused_by_their_own_node():
    graph, x, add = over("n")
    total = graph.add(cmd.add(), [add(cmd.relu(), x), graph.input("other", ("m",))], "total")
    plan = graph.compile(outputs=add(cmd.tanh(), total))
    with pytest.raises(nnc.ShapeError, match="node 'total': "):
        plan.run({"x": noise(3), "other": noise(4)})


def test_the_reference_runs_each_link_alone():
    graph, x, add = over(3)
    plan = graph.compile(outputs=add(cmd.tanh(), add(cmd.relu(), x)), backend="reference")
    assert operations(plan) == ["relu", "tanh"]
