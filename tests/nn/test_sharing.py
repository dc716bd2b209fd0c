"""A module and the graphs that it was called in have the same parameters, however they change."""

import copy
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nnc
from nnc import cmd, nn

X = np.random.default_rng(0).normal(size=(5, 24)).astype(np.float32)


def network():
    return nn.Sequential(nn.Linear(24, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 24)).eval()


def graph_of(function, shape=("batch", 24)):
    g = nnc.Graph()
    g.output("y", function(g.input("x", shape)))
    return g


def trainer_of(g, rate=0.5):
    return g.minimize(cmd.mse()(g["y"], g["x"]), cmd.sgd(rate)).compile()


def assert_close(found, expected):
    np.testing.assert_allclose(found.numpy(), np.asarray(expected), rtol=1e-4, atol=1e-5)


def ones(net):
    return {name: np.ones(p.shape, np.float32) for name, p in net.named_parameters()}


def scale_in_place(net):
    net[0].weight *= 2


def assign_to_a_view(net):
    net[0].weight.T[3:][::2] = 1


def add_to_a_row(net):
    net[3].weight[1] += 1


CHANGES = {
    "optimizer": lambda net: nnc.Optimizer(net, cmd.sgd(0.1)).step(ones(net)),
    "load_state_dict": lambda net: net.load_state_dict(network().state_dict()),
    "assign": lambda net: graph_of(net).assign("0.weight", np.eye(32, 24, dtype=np.float32)),
    "trainer": lambda net: trainer_of(graph_of(net)).run({"x": X}),
    "trainer of a part": lambda net: trainer_of(graph_of(lambda x: net[3](net[0](x)))).run(
        {"x": X}
    ),
    "statistics": lambda net: (net.train()(X), net.eval()),
    "buffer": lambda net: setattr(net[1], "running_mean", nnc.full(32, 1)),
    "init": lambda net: nn.init.xavier_uniform_(net[3].weight),
    "in place": scale_in_place,
    "view": assign_to_a_view,
    "row": add_to_a_row,
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_plan_sees_every_change(change):
    net = network()
    inner = graph_of(net)
    plans = [g.compile() for g in (inner, graph_of(net, X.shape), graph_of(inner))]
    before, view = [plan.run({"x": X})["y"] for plan in plans], net[0].weight.T
    (fast := nnc.compile(net))(X)
    CHANGES[change](net)
    expected = copy.deepcopy(net)(X)
    assert np.abs(expected.numpy() - before[0].numpy()).max() > 1e-3
    for found in (net(X), inner(X), fast(X), *(plan.run({"x": X})["y"] for plan in plans)):
        assert_close(found, expected)
    assert view.tolist() == net[0].weight.T.tolist()
    assert inner.parameters["0.weight"] is net[0].weight


@pytest.mark.parametrize(
    "write",
    [
        lambda p: p.numpy().fill(0),
        lambda p: nnc.cmd_exec(cmd.set(0), [], [p]),
        lambda p: nnc.cmd_exec(cmd.set(0), [], [p[0]]),
        lambda p: p.read_only().__imul__(0),
    ],
)
def test_writes_that_plans_would_miss_are_refused(write):
    with pytest.raises(ValueError, match="read-only"):
        write(nn.Linear(2, 2).weight)


def test_plans_of_separate_modules_stay_current_once_a_graph_joins_them():
    first, second = network(), network()
    plans = [graph_of(net).compile() for net in (first, second)]
    for _ in range(3):
        scale_in_place(second)
    for plan in plans:
        plan.run({"x": X})
    both = graph_of(lambda x: second(first(x)))
    assert list(both.parameters) == [
        *first.state_dict(),
        *(f"sequential_2.{n}" for n in second.state_dict()),
    ]
    trainer_of(both).run({"x": X})
    for net, plan in zip((first, second), plans, strict=True):
        assert_close(plan.run({"x": X})["y"], net(X))


def test_no_run_mixes_old_and_new_weights():
    net = nn.Sequential(nn.Linear(24, 24, bias=False), nn.Linear(24, 24, bias=False))
    states = [dict.fromkeys(net.state_dict(), sign * np.eye(24)) for sign in (1, -1)]
    net.load_state_dict(states[0])
    done = threading.Event()

    def flip():
        while not done.is_set():
            for state in states:
                net.load_state_dict(state)

    writer = threading.Thread(target=flip)
    writer.start()
    try:
        for _ in range(10):
            plan = graph_of(net).compile()
            assert all(np.array_equal(plan.run({"x": X})["y"], X) for _ in range(5))
    finally:
        done.set()
        writer.join()


class Derived(nn.Module):
    """Computes on its parameters before they meet the input."""

    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(0.5)
        self.table = nn.ParameterList([X, X[:2]])
        self.register_buffer("shift", X[0], persistent=False)

    def forward(self, x):
        rows = self.table[0][: x.shape[0]] + cmd.concat()(*self.table).T.T[:1]
        return x * cmd.ewexp()(self.log_scale) + rows * 2 - self.shift.copy()

    def twice(self, x):
        return self(x) + X[0] * self.table[0].T.contiguous()[:, 1]


@pytest.mark.parametrize("method", ["__call__", "forward", "twice"])
def test_expressions_of_parameters_alone_are_nodes_too(method):
    net = Derived()
    g = graph_of(getattr(net, method))
    assert list(g.parameters) == ["log_scale", "shift", "table.0", "table.1"]
    trainer_of(g, 0.1).run({"x": X[:3]})
    assert net.log_scale.item() != 0.5
    assert not np.array_equal(net.table[0], X)
    assert_close(g(X[:4]), getattr(net, method)(nnc.tensor(X[:4])))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda net, x: net.shift.__iadd__(1),
        lambda net, x: setattr(net, "shift", net.shift + 1),
        lambda net, x: float(net.log_scale),
        lambda net, x: net.shift.tolist(),
        lambda net, x: np.exp(net.shift),
    ],
)
def test_what_a_graph_cannot_repeat_is_refused(misuse):
    with pytest.raises(nnc.GraphError, match="a graph"):
        graph_of(type("Misuse", (Derived,), {"forward": misuse})())


@pytest.mark.parametrize(
    "view",
    [
        lambda p: p,
        lambda p: p.T,
        lambda p: p.reshape(2, 12, 24).permute(1, 0, 2).T.permute(1, 2, 0)[0],
        lambda p: p.reshape(1, 24, 24),
        lambda p: p[::-1],
        lambda p: p[3].expand(24, 24),
    ],
)
def test_a_bare_parameter_and_its_views_are_trained(view):
    p, other = nn.Parameter(np.eye(24, dtype=np.float32) / 2), nn.Parameter(0.0, name="shift")
    used = view(p)
    g = graph_of(
        lambda x: cmd.reduce_sum(keepdims=False)(x[:, : used.shape[-2]] @ used) * x + other
    )
    assert list(g.parameters) == ["parameter", "shift"]
    trainer_of(g, 0.01).run({"x": X})
    assert not np.array_equal(p, np.eye(24) / 2)
    assert_close(g(X), (X[:, : used.shape[-2]] @ view(p).numpy()).sum() * X + other.item())


def test_names_in_a_graph():
    layer, p, q = nn.Linear(24, 24), nn.Parameter(1.0), nn.Parameter(2.0)
    g = graph_of(lambda x: layer(layer(x)) * p + q)
    g.parameter("named", r := nn.Parameter(3.0), copy=False)
    g.parameter("copied", r)
    with pytest.raises(nnc.ShapeError):
        g.add(cmd.gemm(), [g["x"], nn.Parameter(X).T[1:]])
    assert list(g.parameters) == ["weight", "bias", "parameter", "parameter_2", "named", "copied"]
    assert g.parameters["named"] is r
    assert g.parameters["copied"] is not r
    assert len(g.nodes) == 4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_copies_share_with_each_other_and_not_with_the_original(clone):
    net = network()
    g = graph_of(net)
    before = g(X)
    twin, its_graph = clone((net, g))
    scale_in_place(twin)
    assert_close(its_graph(X), twin(X))
    assert not np.allclose(twin(X), before)
    assert g(X).tolist() == before.tolist()
    assert [name for name, _ in twin.named_buffers()] == ["1.running_mean", "1.running_var"]


def test_a_graph_outlives_its_module():
    net = network()
    g, expected = graph_of(net), net(X)
    del net
    gc.collect()
    assert_close(g(X), expected)
    g.assign("3.bias", g.parameters["3.bias"].numpy() + 1)
    assert_close(g(X), expected + 1)


def test_graphs_of_the_old_dtype_refuse_to_run():
    net = network()
    plan, optimizer, expected = graph_of(net).compile(), nnc.Optimizer(net, cmd.sgd(1)), net(X)
    weight, view = net[0].weight, net[0].weight[0]
    plan.run({"x": X})
    assert net.to("float64")[0].weight is weight
    assert_close(net(X.astype(np.float64)), expected)
    for use in (
        lambda: plan.run({"x": X}),
        lambda: optimizer.step(ones(net)),
        lambda: view.__imul__(2),
    ):
        with pytest.raises(nnc.GraphError, match="converted its parameters to float64"):
            use()


@pytest.fixture
def loaded(tmp_path):
    graph_of(network()).save(tmp_path / "g.yaml")
    return nnc.load(tmp_path / "g.yaml")


def test_a_loaded_graph_is_called_inside_another(loaded):
    expected = loaded(x=loaded(X).numpy().reshape(5, 24))
    # The outer graph's "batch" is another size than the inner one's.
    outer = graph_of(lambda x: loaded(loaded(x.reshape(-1, 24))), ("rows", "batch", 24))
    assert_close(outer(X[None]), expected)
    assert list(outer.parameters) == list(loaded.parameters)
    loaded.assign("3.bias", np.ones(24, np.float32))
    assert_close(outer(X[None]), loaded(loaded(X)))


def test_a_loaded_graph_is_a_child(loaded):
    expected = loaded(X)
    net, twin = nn.Sequential(loaded, nn.Identity()), network()
    twin.load_state_dict(loaded.parameters)
    assert list(net.state_dict()) == [f"0.{name}" for name in twin.state_dict()]
    assert [name for name, _ in net.named_buffers()] == ["0.1.running_mean", "0.1.running_var"]
    assert_close(net.eval()(X), expected)
    assert_close(net.train()(X), twin.train()(X))
    for each in (net, twin):
        trainer_of(graph_of(each)).run({"x": X})
    assert_close(loaded(X), twin.eval()(X))
    assert_close(copy.deepcopy(net).eval()(X), twin(X))
    with pytest.raises(nnc.DTypeError, match="0 is a graph, whose dtypes are fixed"):
        net.to("float16")


def test_bad_calls_of_a_graph(loaded):
    for arguments, named, message in [
        ((), {}, "input 'x' is missing"),
        ((X, X), {}, "but got 2"),
        ((X,), {"x": X}, "twice"),
        ((), {"z": X}, "unknown input 'z'"),
        ((nnc.Graph().input("x", ("batch", 3)),), {}, "input 'x' must have shape"),
    ]:
        with pytest.raises(nnc.Error, match=message):
            loaded(*arguments, **named)
    with pytest.raises(nnc.GraphError, match="call its model"):
        trainer_of(loaded).graph(X)
    loaded.add_state("total", ())
    with pytest.raises(nnc.GraphError, match="forget the state 'total'"):
        loaded(X)


def test_gradients_pass_through_a_loaded_graph(loaded):
    twin = network()
    twin.load_state_dict(loaded.parameters)
    assert_close(nnc.grad(loaded)(X), nnc.grad(twin)(X))
    found, expected = (
        nnc.grad(lambda net: net(X) * X)(net.train()) for net in (nn.GraphModule(loaded), twin)
    )
    assert list(found) == list(expected)
    for name in found:
        assert_close(found[name], expected[name])
    assert_close(loaded(X), twin.eval()(X))


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_under_a_tape_gives_no_wrong_gradient(change):
    net = network()
    expected = nnc.grad(net)(X)

    def changing(x):
        y = net(x)
        CHANGES[change](net)
        return y

    assert nnc.grad(changing)(X).tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["encoder-dynamo", "layers-script"])
def test_an_imported_model_is_called(name):
    model = nnc.load(Path(__file__).parents[1] / "onnx" / "untrained" / f"{name}.onnx")
    ((_, declared),) = model.inputs.items()
    shape = [size if isinstance(size, int) else 3 for size in declared.shape]
    x = np.random.default_rng(0).uniform(0, 4, shape).astype(declared.dtype.numpy)
    outer = nnc.Graph()
    outer.output("y", model(outer.input("x", shape, declared.dtype)))
    value, gradients = nnc.value_and_grad(lambda net: net(x))(nn.GraphModule(model).eval())
    assert_close(outer(x), model(x))
    assert_close(value, model(x))
    expected = outer.compile(outputs=outer.backward("y", list(gradients))).run({"x": x})
    for found, wanted in zip(gradients.values(), expected.values(), strict=True):
        assert_close(found, wanted)


def test_a_loaded_graph_is_trained_eagerly(loaded):
    twin = network()
    twin.load_state_dict(loaded.parameters)
    for model in (loaded, twin):
        nnc.Optimizer(model, cmd.sgd(0.01)).step(nnc.grad(lambda model: model(X) ** 2)(model))
    assert_close(loaded(X), twin(X))


@pytest.mark.native
@pytest.mark.one_isa
def test_a_module_follows_its_trainer_to_a_device(target):
    net, x = network(), nnc.tensor(X, device=target.device)
    twin, g = copy.deepcopy(net), graph_of(net)
    plan = g.compile()
    plan.run({"x": X})
    g.minimize(cmd.mse()(g["y"], g["x"]), cmd.sgd(0.5)).compile(target.device).run({"x": X})
    trainer_of(graph_of(twin)).run({"x": X})
    assert {p.device for p in net.state_dict().values()} == {target.device}
    for module, feed in ((net.train(), x), (twin.train(), X)):
        scale_in_place(module)
        module.load_state_dict({"3.bias": X[0]}, strict=False)
        nnc.Optimizer(module, cmd.sgd(0.01)).step(nnc.grad(lambda m, x: m(x) * x)(module, feed))
    expected = twin.eval()(X)
    for found in (net.eval()(x), g(x), plan.run({"x": X})["y"], net.to("cpu")(X)):
        assert_close(found.to("cpu"), expected)


def test_threads_that_join_the_same_modules_in_any_order_do_not_deadlock():
    layers = [nn.Linear(24, 24) for _ in range(6)]

    def train(start):
        for step in (1, 2, 3):
            pair = nn.Sequential(layers[start], layers[start - step])
            plan = (g := graph_of(pair)).compile()
            trainer_of(g, 0.01).run({"x": X})
            plan.run({"x": X})
        return pair, plan

    with ThreadPoolExecutor(6) as pool:
        for pair, plan in list(pool.map(train, range(6), timeout=60)):
            assert_close(plan.run({"x": X})["y"], pair(X))
