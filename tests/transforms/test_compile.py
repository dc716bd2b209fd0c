"""`nnc.compile` gives what the function itself gives, and traces it no more often than needed."""

import copy
import math

import numpy as np
import pytest

import nnc
from nnc import cmd, nn
from tests.transforms.helpers import assert_close, random, total

SHAPES = [(2, 3), (1, 3), (4, 3), (3, 3), (2, 5), (2, 3)]
WEIGHTS = random(3, 2)


def counted(function):
    """The compiled function, and a list that grows with each trace."""
    traces = []
    return nnc.compile(lambda *a, **k: traces.append(1) or function(*a, **k)), traces


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x * x + 1, 1),
        (lambda x: x.reshape(-1)[: x.shape[0]] / x.shape[1] ** 0.5, 1),
        (lambda x: x if x.shape[0] >= 0 else -x, 1),
        (lambda x: x if x.shape[0] == 1 else -x, 2),
        (lambda x: x if x.shape[0] != x.shape[1] else -x, 2),
        (lambda x: x if x.shape == (2, 3) else -x, 3),
        (lambda x: x if x.shape[0] > 2 else -x, 2),
        (lambda x: x if x.shape[0] % 2 else -x, 2),
        (lambda x: x if x.shape[0] in {1, 4} else -x, 4),
        (lambda x: x[: min(x.shape[0], 3)], 2),
        (lambda x: x / math.sqrt(x.shape[1]), 2),
        (lambda x: x.squeeze(), 2),
        (lambda x: sum(column for column in x.T) / len(x.T), 2),
        (lambda x: x * {"3": 1, "5": 2}[f"{x.shape[1]}"], 2),
        (lambda x: x.copy().__iadd__(x).__imul__(x.astype(x.dtype).__isub__(1)), 1),
        (lambda x: x.to(x.device) + nnc.arange(x.shape[1], device=x.device), 1),
        (lambda x: x * int(x.shape[1]), 2),
        (lambda x: sum(x[:, i] for i in range(x.shape[1])), 2),
        (lambda x: x * np.ones(x.shape[1], "float32"), 2),
        (lambda x: x * np.sqrt(x.shape[0]), 6),
        (nnc.grad(lambda x: total(cmd.sin()(x[1:] * x[:1]))), 1),
    ],
)
def test_sizes_stay_named_unless_python_needs_them(function, count):
    compiled, traces = counted(function)
    for shape in SHAPES:
        assert_close(compiled(random(*shape)), function(random(*shape)))
    assert len(traces) == count


def test_ranks_dtypes_and_other_arguments_are_traced_apart():
    compiled, traces = counted(lambda x, factor=1: x * factor)
    calls = [
        (random(2), {}),
        (random(2, 2), {}),
        (nnc.tensor([1, 2]), {"factor": 2}),
        (nnc.tensor([1, 2]), {"factor": 2.0}),
        (np.float32([1]), {"factor": 0.0}),
        (np.float32([1]), {"factor": -0.0}),
        (np.float32([1]), {"factor": math.nan}),
    ]
    for x, named in calls * 2:
        expected = nnc.tensor(x) * named.get("factor", 1)
        assert repr(compiled(x, **named)) == repr(expected)
    assert len(traces) == len(calls)


def test_results_keep_their_structure_and_are_never_overwritten():
    def f(tree):
        y = tree["a"][0] * 2
        return {"twice": (y, y), "same": tree["b"], "plain": [None, "text", y.shape, WEIGHTS]}

    compiled = nnc.compile(f)
    first, _ = (compiled({"a": [random(n)], "b": nnc.full(1, n)}) for n in (2, 3))
    assert_close(first["twice"], [2 * random(2)] * 2)
    assert (first["same"].tolist(), first["plain"][:3]) == ([2], [None, "text", (2,)])
    assert_close(first["plain"][3], WEIGHTS)


def test_outer_tensors_are_seen_with_their_current_contents():
    weights, array, limit = random(2, 3), np.float32([1, 2]), nnc.tensor(1)

    def f(x):
        scale = nnc.zeros(2)
        scale[0] = total(weights[0])
        return (x @ (weights.T.copy() * 2) + array + scale) * (1 if limit.item() else -1)

    (compiled, traces), x = counted(f), random(4, 3)
    for _ in range(2):
        assert_close(compiled(x), f(x))
        weights += 1
        array += 1
    assert len(traces) == 1
    limit[...] = 0
    assert_close(compiled(x), f(x))
    direct = nnc.compile(f)
    direct(x)
    weights = weights * 3
    assert_close(direct(x), f(x))


def test_writes_to_outer_tensors_happen_once_in_each_call():
    history, count = nnc.zeros((2, 3)), nnc.zeros((), "int64")

    def f(x):
        history[1] = history[0]
        history[0] += x
        count.__iadd__(1)
        return history * count

    compiled, x = nnc.compile(f), nnc.tensor([1.0, 2.0, 3.0])
    for calls in (1, 2, 3):
        result = compiled(x)
        assert (count.item(), history.tolist()) == (
            calls,
            [(x * n).tolist() for n in (calls, calls - 1)],
        )
        assert_close(result, history * calls)


def test_a_local_tensor_starts_afresh_in_each_call():
    def f(x):
        rows = nnc.zeros((2, x.shape[1]))
        rows += 1
        rows[0] += x[0] * x[1]
        return total(rows * rows)

    for function in (f, nnc.grad(f)):
        compiled = nnc.compile(function)
        for shape in SHAPES[2:]:
            assert_close(compiled(random(*shape)), function(random(*shape)))


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))


@pytest.mark.one_isa
@pytest.mark.native
def test_training_matches_eager_training(target):
    def loss(net, x):
        return total(net(x) ** 2) + total(net[0].weight ** 2)

    ours = network().to(target.device)
    eager, (step, traces) = copy.deepcopy(ours), counted(nnc.value_and_grad(loss))
    runs = [(ours, step), (eager, nnc.value_and_grad(loss))]
    optimizers = [nnc.Optimizer(net, cmd.sgd(0.01)) for net, _ in runs]
    for batch in (5, 7, 5):
        x = random(batch, 3).to(target.device)
        results = [function(net, x) for net, function in runs]
        assert_close(*results, 1e-4)
        for optimizer, (_, gradients) in zip(optimizers, results, strict=True):
            optimizer.step(gradients)
    assert_close(ours.state_dict(), eager.state_dict(), 1e-4)
    assert len(traces) == 1


def test_a_module_is_followed_as_it_changes():
    net, x = network(), random(5, 3)
    twin, (compiled, traces) = copy.deepcopy(net), counted(lambda x: net(x))
    for mode in (True, False, True, False):
        assert_close(compiled(x), twin.train(mode)(x)) if net.train(mode) else None
    assert len(traces) == 2
    net[0].weight *= 2
    assert_close(compiled(x), net(x))
    net[3].bias = nn.Parameter([5.0, 6.0])
    assert_close(compiled(x), net(x))
    gradient = nnc.compile(nnc.grad(lambda net: net(x)))
    assert "0.bias" in gradient(net)
    net[0].bias.trainable = False
    assert_close(gradient(net), nnc.grad(lambda net: net(x))(net))


def test_dropout_draws_a_new_mask_in_each_run():
    layer, x = nn.Dropout(), nnc.full(200, 1.0)
    for function in (layer, lambda _: cmd.dropout()(x)):
        compiled = nnc.compile(nnc.value_and_grad(lambda x, f=function: f(x) * x))
        (first, _), (second, _) = compiled(x), compiled(x)
        assert first.tolist() != second.tolist()
    y, gradient = nnc.compile(nnc.value_and_grad(layer))(x)
    assert y.tolist() == gradient.tolist()
    assert nnc.compile(layer.eval())(x).tolist() == x.tolist()


def test_a_whole_step_may_update_parameters_in_place():
    def step(net, x):
        for name, gradient in nnc.grad(lambda net: net(x) ** 2)(net).items():
            net.state_dict()[name] -= 0.1 * gradient
        return net(x)

    net, x, compiled = nn.Linear(3, 2), random(4, 3), nnc.compile(step)
    twin = copy.deepcopy(net)
    for _ in range(3):
        assert_close(compiled(net, x), step(twin, x))


def test_compiled_functions_and_gradients_nest():
    net, x = nn.Linear(3, 3), random(2, 3)
    inner = nnc.compile(net)

    def f(net, x):
        hidden = net(x)  # a constant for the gradient below
        return nnc.grad(lambda net, a: total(cmd.sin()(inner(hidden * a) * x)), (0, 1))(net, x)

    assert_close(nnc.compile(f)(net, x), f(net, x))
    graph = nnc.Graph()
    graph.output("dx", f(net, graph.input("x", ("n", 3)))[1])
    assert_close(graph.compile().run({"x": x})["dx"], f(net, x)[1])


def write_to_a_view(x):
    row = x[0]
    row += 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.__iadd__(1), "cannot write to its arguments"),
        (write_to_a_view, "cannot write to its arguments"),
        (lambda x: write_to_a_view(x * 2), "under another name or through a view"),
        (lambda x: x if total(x) > 0 else -x, "cannot branch"),
        (lambda x: x if total(x) else -x, "cannot branch"),
        (lambda x: x if x[:1, 0] == x[1:, 0] else -x, "cannot branch"),
        (lambda x: x * float(total(x)), "cannot branch on one or read it"),
        (lambda x: np.asarray(x), "cannot branch on one or read it"),
        (lambda x: x * total(WEIGHTS).item(), "cannot read it"),
        (lambda x: x @ x, "2 is not 3|3 is not 2"),
        (lambda x: object(), "returns tensors"),
    ],
)
def test_what_a_trace_cannot_keep_is_an_error(function, message):
    x = random(2, 3)
    with pytest.raises(nnc.Error, match=message):
        nnc.compile(function)(x)
    assert_close(x, random(2, 3), 0)


def test_an_optimiser_cannot_step_in_a_trace():
    net = nn.Linear(3, 1)
    optimizer, x = nnc.Optimizer(net, cmd.sgd(0.1)), random(2, 3)
    gradients = nnc.grad(lambda net: net(x))
    fixed = gradients(net)
    for step in (lambda: optimizer.step(gradients(net)), lambda: optimizer.step(fixed)):
        with pytest.raises(nnc.Error, match="outside"):
            nnc.compile(step)()
    assert optimizer.steps == 0


def test_an_unhashable_argument_is_named():
    with pytest.raises(nnc.Error, match=r"found \{1\}"):
        nnc.compile(lambda x: x)({1})


def test_a_star_import_leaves_the_built_in_alone():
    names = {}
    exec("from nnc import *", names)
    assert "compile" not in names
