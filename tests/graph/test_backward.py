"""`Graph.backward`, on cases whose gradients are known."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.commands.trial import BACKWARDS, small_trials
from tests.graph.helpers import noise, operations, results, total
from tests.targets import read


def gradients(loss, wrt, target=None, **feed):
    graph = loss.graph
    outputs = graph.backward(loss, wrt)
    plan = target.compile(graph, outputs=outputs) if target else graph.compile(outputs=outputs)
    return list(results(plan, **feed).values())


@pytest.mark.one_isa
def test_fan_out_and_broadcasting(target):
    graph, value = nnc.Graph(), noise(3, 4)
    x, w = graph.input("x", ("n", 4)), graph.parameter("w", noise(4))
    square = graph.add(cmd.mul(), [x, x])
    loss = total(graph.add(cmd.add(), [graph.add(cmd.add(), [square, w]), x]))
    dx, dw, dsquare = gradients(loss, [x, "w", square], target, x=value)
    np.testing.assert_allclose(dx, 2 * value + 1, 1e-6)
    assert dw.tolist() == [3] * 4
    assert dsquare.tolist() == [[1] * 4] * 3


VIEWS = {
    "whole": lambda x: x[...],
    "reshape": lambda x: x.reshape(2, -1),
    "permute": lambda x: x.reshape(-1, 2, 3).permute(2, 0, -2),
    "reversed": lambda x: x[::-1, 4:0:-2],
    "row": lambda x: x[-2, None, 1:],
    "beyond": lambda x: x[-9:9, 9::-4],
    "empty": lambda x: x[7:],
    "huge step": lambda x: x[1 :: 2**62],
    "flat offset": lambda x: x.view((2, 5), 3),
    "corner": lambda x: x.view((2, 3), (1, 2)),
    "sliding": lambda x: x.view((20, 4), 1, (1, 1)),
    "repeated": lambda x: x.view((3, 2, 4), 9, (0, -6, 1)),
}


@pytest.mark.parametrize("rows", [4, "rows"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_sends_each_gradient_back_to_its_element(view, rows):
    positions = VIEWS[view](nnc.tensor(np.arange(24).reshape(4, 6))).numpy()
    weights = np.arange(1, 1 + positions.size, dtype=np.float32).reshape(positions.shape)
    graph = nnc.Graph()
    x = graph.input("x", (rows, 6))
    (dx,) = gradients(graph.add(cmd.mul(), [VIEWS[view](x), weights]), [x], x=noise(4, 6))
    assert np.array_equal(dx.ravel(), np.bincount(positions.ravel(), weights.ravel(), 24))


@pytest.mark.one_isa
def test_overlapping_views_with_named_strides(target):
    graph = nnc.Graph()
    x = graph.input("x", ("n", "n"))
    loss = graph.add(cmd.add(), [total(x.view("n", 0, ["n + 1"])), total(x[1:])])
    plan = target.compile(graph, outputs=graph.backward(loss, x))
    for n in (1, 3, 4):
        (dx,) = results(plan, x=noise(n, n)).values()
        assert np.array_equal(dx, np.eye(n) + (np.arange(n) > 0)[:, None])


def test_what_the_loss_does_not_depend_on_gets_zeros():
    graph = nnc.Graph()
    x, w = graph.input("x", (2,)), graph.parameter("w", noise(3))
    dw, dx, again = gradients(total(x), [w, x, x], x=noise(2))
    assert (dw.tolist(), dx.tolist(), again.tolist()) == ([0, 0, 0], [1, 1], [1, 1])


def test_an_unused_result_has_a_gradient_of_zero():
    graph = nnc.Graph()
    a, b = graph.parameter("a", noise(2)), graph.parameter("b", noise(3))
    _, used = graph.add(cmd.data_transfer(), [a, b])
    assert [g.tolist() for g in gradients(total(used), [a, b])] == [[0, 0], [1, 1, 1]]


def test_only_what_is_asked_for_is_computed_and_kept():
    graph = nnc.Graph()
    x = graph.input("x", (2, 3))
    frozen, w, bias = (
        graph.parameter(n, noise(*s)) for n, s in [("f", (3, 3)), ("w", (3, 3)), ("b", (3,))]
    )
    before = graph.add(cmd.gemm(), [graph.add(cmd.gemm(), [x, frozen]), w, bias])
    after, count = graph.add(cmd.relu(), [before]), len(graph.nodes)
    (dw,) = graph.backward(after, [w])
    _, relu, gemm = graph.nodes[count:]
    assert relu.inputs[1:] == (None, after)
    assert gemm.outputs == (None, dw, None)


def test_frozen_layers_keep_no_inputs_for_their_backward():
    graph = nnc.Graph()
    y = x = graph.input("x", (256, 64))
    for index in range(20):
        y = graph.add(cmd.gemm(), [y, graph.parameter(f"w{index}", noise(64, 64))])
    plan = graph.compile(outputs=graph.backward(graph.add(cmd.tanh(), [y]), x))
    assert plan.arena_bytes <= 3 * noise(256, 64).nbytes


@pytest.mark.parametrize("operation", BACKWARDS)
def test_each_gradient_of_each_command_can_be_asked_for_alone(operation):
    for trial in small_trials(operation.removesuffix(".backward"), "float64"):
        graph = nnc.Graph()
        operands = [
            None if array is None else graph.parameter(f"in{position}", array)
            for position, array in enumerate(trial.inputs)
        ]
        out = [spec and spec._asdict() for spec in trial.outputs]
        graph.add(trial.command, operands, out)
        y = next((y for y in graph.nodes[0].outputs if y and y.dtype.is_float), None)
        if y is None:
            continue
        loss = graph.add(cmd.mul(), [y, noise(*y.shape, dtype=y.dtype.numpy)])
        floats = [symbol for symbol in operands if symbol and symbol.dtype.is_float]
        together = graph.backward(loss, floats)
        alone = [graph.backward(loss, symbol)[0] for symbol in floats]
        found = graph.compile(outputs=[*together, *alone]).run()
        for a, b in zip(together, alone, strict=True):
            np.testing.assert_allclose(found[a.name], found[b.name], 1e-12, err_msg=trial.title)


def test_a_residual_sum_copies_no_gradient():
    graph = nnc.Graph()
    x = graph.input("x", (5,))
    y = graph.add(cmd.add(), [graph.add(cmd.tanh(), [x]), x])
    assert operations(graph.compile(outputs=graph.backward(y, x))) == ["set", "tanh+tanh'+add"]


def test_dropout_gets_the_mask_that_its_backward_needs(tmp_path):
    graph = nnc.Graph()
    x = graph.input("x", (200,))
    y = graph.output("y", graph.add(cmd.dropout(0.5, training=True), [x]))
    graph.output("dx", *graph.backward(y, x))
    graph.save(tmp_path / "graph.yaml")
    for plan in (graph.compile(), nnc.load(tmp_path / "graph.yaml").compile()):
        found = results(plan, x=np.ones(200, np.float32))
        assert set(found["y"]) == {0, 2}
        assert np.array_equal(found["dx"], found["y"])


def test_dropout_is_off_in_both_directions_outside_training():
    graph = nnc.Graph()
    x = graph.input("x", (50,))
    (dx,) = gradients(graph.add(cmd.dropout(), [x]), [x], x=noise(50))
    assert dx.tolist() == [1] * 50


def test_a_command_without_a_backward_may_supply_indices():
    graph = nnc.Graph()
    x = graph.parameter("x", [1.0, 5.0, 2.0])
    largest = graph.add(cmd.index_select(), [x, graph.add(cmd.argmax(0), [x])])
    assert gradients(largest, [x])[0].tolist() == [0, 1, 0]


def test_a_refusal_names_the_node_and_changes_nothing():
    graph = nnc.Graph()
    x = graph.input("x", (3,))
    slope = graph.add(cmd.layer_norm().backward, [x, x], out="slope")
    loss = total(graph.add(cmd.dropout(training=True), [slope]))
    indices = graph.add(cmd.argmax(0), [x], out="indices")
    before = graph.nodes, list(graph)
    for arguments, message in [
        ((loss, x), "node 'slope': layer_norm has no second derivative"),
        ((indices, x), "the loss 'indices' must be a float, found int64"),
        ((loss, indices), "wrt 'indices' must be a float"),
        ((loss, "slop"), "did you mean 'slope'"),
        ((loss, None), "unknown symbol None"),
        ((loss, nnc.Graph().input("x", (3,))), "another graph"),
    ]:
        with pytest.raises(nnc.Error, match=message):
            graph.backward(*arguments)
    assert (graph.nodes, list(graph)) == before


def test_a_bound_tensor_has_a_gradient_too():
    graph, bound = nnc.Graph(), nnc.tensor([1.0, 2.0])
    y = graph.add(cmd.mul(), [bound, graph.parameter("w", [3.0, 4.0])])
    plan = graph.compile(outputs=graph.backward(y, [graph.nodes[0].inputs[0], "w"]))
    bound.numpy()[:] = 7
    assert [read(tensor).tolist() for tensor in plan.run().values()] == [[3, 4], [7, 7]]
