"""Eager gradients: arguments, writes, NumPy, threads and memory."""

import collections
import copy
import threading
import weakref

import numpy as np
import pytest

import nnc
from nnc import cmd, nn
from tests.transforms.helpers import assert_close, live, random, total


def square(x):
    return total(x * x)


def test_arguments_keep_their_structure():
    pair = collections.namedtuple("Pair", "left right")

    def f(tree, scale, power):
        return total(tree["a"][0] * tree["b"].left * scale) ** power, "aux"

    tree = {"a": [np.array([1.0, 2.0]), None], "b": pair(3, nnc.zeros(2))}
    (value, aux), (by_tree, by_scale) = nnc.value_and_grad(f, (0, 1), True)(tree, 2.0, power=1)
    assert (value.item(), aux, by_scale.item(), by_tree["a"][1]) == (18, "aux", 9, None)
    assert (by_tree["a"][0].tolist(), by_tree["a"][0].dtype) == ([6, 6], "float64")
    assert (by_tree["b"].left.item(), by_tree["b"].right.tolist()) == (6, [0, 0])
    assert nnc.grad(f, -1, has_aux=True)(tree, 2.0, 0.0)[1] == "aux"


def test_python_may_branch_loop_and_print():
    def f(x):
        while x < 100 and float(x) == x.item() and repr(x):
            x = x * 2 if x > 0 else -x
        return x

    assert [nnc.grad(f)(x).item() for x in (30.0, -60.0, 200.0)] == [4, -2, 1]


def test_other_uses_of_an_argument_are_constants():
    x = nnc.tensor([2.0, 3.0])
    assert nnc.grad(lambda a: total(a * x))(x).tolist() == [2, 3]
    assert_close(nnc.grad(lambda a, b: total(a * a * b), (0, 1))(x, x), ([8, 18], [4, 9]))
    assert nnc.grad(lambda a: a * nnc.grad(lambda b: a + b)(a))(5.0).item() == 1


def test_each_gradient_has_memory_of_its_own():
    a, b = nnc.grad(lambda a, b: total(a + b), (0, 1))(nnc.zeros(2), nnc.zeros(2))
    a += 1
    assert (a.tolist(), b.tolist()) == ([2, 2], [1, 1])


@pytest.mark.one_isa
@pytest.mark.native
@pytest.mark.parametrize(
    "move",
    [
        lambda x: x.copy(),
        lambda x: x.T.contiguous().T.read_only(),
        lambda x: x.to("cpu").to(x.device),
        lambda x: nnc.tensor(x, device=x.device),
        lambda x: x.astype("float64").astype("float32"),
        lambda x: nnc.cmd_exec(cmd.data_transfer(), [x], [nnc.empty((3, 2), device=x.device).T])[0],
        lambda x: x.view((2, 2, 3), offset=0, strides=(0, 3, 1))[1],
    ],
)
def test_copies_and_conversions_are_recorded(target, move):
    x = random(2, 3).to(target.device)
    gradient = nnc.grad(lambda x: square(move(x)).to("cpu") + square(x.to("cpu")))(x)
    assert gradient.device == x.device
    assert_close(gradient, 4 * x)


def test_dropout_has_the_gradient_of_its_own_mask():
    x = nnc.full(200, 1.0)
    y, gradient = nnc.value_and_grad(cmd.dropout(0.5))(x)
    assert set(y.tolist()) == {0, 2}
    assert gradient.tolist() == y.tolist()


def test_a_module_has_gradients_by_name_and_tracks_statistics():
    net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    net[0].bias.trainable = False
    x, graph = random(5, 3), nnc.Graph()
    found = nnc.grad(lambda net: cmd.sin()(net(x)))(net)
    assert list(found) == ["0.weight", "1.weight", "1.bias"]
    assert_close(net[1].running_mean, 0.1 * net[0](x).numpy().mean(0))
    y = cmd.batch_norm(True)(net[0](graph.input("x", (5, 3))), net[1].weight, net[1].bias)
    graph.output("dw", graph.backward(cmd.sin()(y), "weight")[0])
    assert_close(found["0.weight"], graph.compile().run({"x": x})["dw"])


WRITES = [
    lambda y: y.__iadd__(5),
    lambda y: y.__setitem__(0, 7),
    lambda y: y[::-1][:1].__imul__(3),
    lambda y: nnc.cmd_exec(cmd.set(9), [], [y]),
]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_saved_tensor_is_safe(write):
    def f(x):
        y = cmd.ewexp()(x)  # its backward reads y
        loss = total(y * weights)
        write(y), write(weights)
        return loss

    weights = nnc.tensor([2.0, 3.0])
    assert nnc.grad(f)(nnc.zeros(2)).tolist() == [2, 3]


@pytest.mark.parametrize(
    "kind", ["array", "borrowed", "exported before", "exported after", "dlpack"]
)
def test_a_write_through_numpy_is_safe(kind):
    weights = np.float32([2, 3]) if kind in ("array", "borrowed") else nnc.tensor([2.0, 3.0])
    arrays = {"exported after": lambda _: None, "dlpack": np.from_dlpack}
    array = arrays.get(kind, np.asarray)(weights)
    operand = nnc.from_numpy(weights) if kind == "borrowed" else weights

    def f(x):
        loss = total(x * operand)
        (weights.numpy() if array is None else array)[:] = 0
        return loss

    assert nnc.grad(f)(nnc.zeros(2)).tolist() == [2, 3]
    assert weights.tolist() == [0, 0]


def test_an_optimiser_may_change_a_saved_tensor_but_no_argument():
    net = nn.Linear(2, 1, bias=False)
    optimizer, before = nnc.Optimizer(net, cmd.sgd(1.0)), net.weight.tolist()

    def f(x, net):
        y = net(x)
        optimizer.step({"weight": nnc.full((1, 2), 1.0)})
        return y

    assert nnc.grad(f)(random(1, 2), net).tolist() == before != net.weight.tolist()
    with pytest.raises(nnc.Error, match="whose gradient is being computed"):
        nnc.grad(f, 1)(random(1, 2), net)
    assert optimizer.steps == 1


@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_an_argument_is_refused(write):
    x = nnc.tensor([2.0, 3.0])
    for f in (write, lambda _: write(x)):
        with pytest.raises(nnc.Error, match="whose gradient is being computed"):
            nnc.grad(f)(x)
    assert x.tolist() == [2, 3]


def test_a_second_derivative_survives_a_write_to_a_saved_tensor():
    def f(x):
        y = x * x
        y *= y
        y[0] = y[1] * x[0]
        return total(y)

    slope = nnc.grad(lambda x: nnc.grad(f)(x)[1])
    assert slope(nnc.tensor([3.0, 2.0])).tolist() == [32, 192]


def relu_plan():
    graph = nnc.Graph()
    graph.output("y", cmd.relu()(graph.input("x", (2,))))
    return graph.compile()


@pytest.mark.parametrize(
    "escape",
    [
        np.sum,
        np.exp,
        np.asarray,
        np.from_dlpack,
        copy.deepcopy,
        lambda x: x[:1].numpy(),
        lambda x: nnc.tensor([x, x]),
        lambda x: nnc.cmd_exec(cmd.neg(), [x], [np.zeros(2, "float32")]),
        lambda x: relu_plan().run({"x": x}),
    ],
)
def test_a_gradient_is_never_lost_silently(escape):
    with pytest.raises(nnc.Error, match="being recorded"):
        nnc.grad(lambda x: [escape(x * 2), total(x)][1])(nnc.zeros(2))


def test_an_array_on_the_left_gives_a_tensor_only_while_recording():
    def f(x):
        array = np.float32([1, 2])
        array += np.float32(2) * x
        return np.float32([3, 4]) @ array

    assert nnc.grad(f)(nnc.zeros(2)).tolist() == [6, 8]
    assert type(np.float32([1, 2]) + nnc.zeros(2)) is np.ndarray


def test_a_graph_may_be_called():
    graph = nnc.Graph()
    graph.output("y", graph.input("x", (2,)) * graph.parameter("w", [2.0, 3.0]))
    assert nnc.grad(graph)(nnc.zeros(2)).tolist() == [2, 3]


@pytest.mark.parametrize("transform", [lambda function: function, nnc.compile])
def test_parameters_are_followed_wherever_they_are_used(transform):
    first, second, x = nn.Linear(2, 1, bias=False), nn.Linear(2, 1, bias=False), nnc.ones((1, 2))
    second.weight = first.weight
    by_modules = transform(nnc.grad(lambda a, b: a(x) + 2 * b(x), (0, 1)))
    assert_close(by_modules(first, second), [{"weight": [[3, 3]]}] * 2)
    by_parameters = transform(nnc.grad(lambda given: first(x) + given[0].sum()))
    assert_close(by_parameters(list(first.parameters())), [[[2, 2]]])


def test_parameters_may_lie_in_one_block():
    graph, block = nnc.Graph(), nnc.tensor([[2.0], [3.0]])
    a, b = (graph.parameter(name, row, copy=False) for name, row in zip("ab", block, strict=True))
    graph.output("y", a * b * graph.input("x", (1,)))
    gradient = nnc.grad(lambda graph: graph(nnc.ones(1)))
    for function in (gradient, nnc.compile(gradient)):
        assert_close(function(graph), {"a": [3], "b": [2]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nnc.grad(3), "expected a function"),
        (lambda: nnc.grad(square, "x"), "argnums"),
        (lambda: nnc.grad(square, 1)(1.0), "has 1 positional"),
        (lambda: nnc.grad(square, (0, -1))(1.0), "twice"),
        (lambda: nnc.grad(square)(nnc.tensor([1])), "by floats"),
        (lambda: nnc.grad(square)("x"), "found 'x'"),
        (lambda: nnc.grad(float)(1.0), "a number has no gradient"),
        (lambda: nnc.grad(lambda x: (x, x))(1.0), "has_aux=True"),
        (lambda: nnc.grad(square, has_aux=True)(1.0), "must return a pair"),
        (lambda: nnc.grad(lambda x: x > 0)(1.0), "must return floats"),
        (lambda: nnc.grad(lambda x: nnc.cmd_exec("relu", [x]))(1.0), "expected a command"),
        (lambda: nnc.grad(cmd.leaky_relu(-1))(1.0), "negative_slope"),
    ],
)
def test_errors_are_clear_and_end_the_recording(call, message):
    with pytest.raises(nnc.Error, match=message):
        call()
    assert not nnc.core.recording.recorders


def test_an_inner_exception_leaves_the_outer_tape_working():
    def f(x):
        with pytest.raises(ZeroDivisionError):
            nnc.grad(lambda y: y * x * (1 / 0))(x)
        return x * x

    assert nnc.grad(f)(3.0).item() == 6


def test_tapes_belong_to_their_threads():
    net, barrier, found = nn.Linear(1, 1), threading.Barrier(2, timeout=30), {}

    def work(scale):
        def f(net):
            barrier.wait()
            y = net(nnc.full((1, 1), scale))
            barrier.wait()
            return y

        found[scale] = nnc.grad(f)(net)["weight"].item()

    threads = [threading.Thread(target=work, args=(scale,)) for scale in (2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {2: 2, 3: 3}


def test_what_no_backward_reads_is_not_kept():
    made, weights = [], random(4, 4)

    def f(x):
        for _ in range(5):
            for step in (lambda x: x + 1, lambda x: x * 0.5, lambda x: x @ weights):
                x = step(x)
                made.append(weakref.ref(x.storage))
        assert live(made) == 1
        return x

    nnc.grad(f)(random(4))
    assert live(made) == 0
