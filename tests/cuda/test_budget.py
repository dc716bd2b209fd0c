"""Small versions of the models of `make cuda-budget` give the right results at the counted cost."""

import numpy as np
import pytest

import nnc
from benchmarks import budget_models, cuda_budget
from nnc import cmd
from tests.cuda.counting import assert_close, counted, floats
from tests.cuda.process import emulated_only

SIZES = {"layers": 2, "width": 128, "heads": 2, "kv_heads": 1}


def llama():
    rng, shapes = np.random.default_rng(0), budget_models.llama_shapes(2, 2, 1, 96, 50)
    weights = {
        name: nnc.tensor(rng.normal(0, 0.2, shape), "bfloat16") for name, shape in shapes.items()
    }
    return nnc.load(budget_models.EXAMPLES / "llama.yaml", weights=weights, arguments=SIZES)


def bert(dtype):
    rng = np.random.default_rng(0)

    def weight(name, shape):
        is_scale = len(shape) == 1 and name.endswith("weight")
        return nnc.tensor(rng.normal(is_scale, 0.05, shape), dtype)

    feed = {name: rng.integers(0, 2, (2, 16)) for name in ("words", "types", "positions")}
    feed |= {"mask": rng.random((2, 16)) > 0.2, "labels": np.array([0, 1])}
    return budget_models.bert_graph(weight, layers=1, heads=2, vocabulary=9), feed


def assert_costs(seen, plan, **sizes):
    counts = cuda_budget.total(cuda_budget.costs(plan, sizes))
    assert (seen.launches, seen.waits) == (counts.launches, counts.waits)


@pytest.mark.parametrize("weights", [None, "int8", "int4"])
def test_generation_agrees_with_the_cpu(weights):
    graph = nnc.quantize(llama(), weights) if weights else llama()
    here, there = (graph.compile(device).session() for device in ("cpu", "cuda:0"))
    for ids in ([[3, 1, 4, 1, 5, 9]], [[2]], [[6, 5]]):
        expected, found = (floats(each.run({"input_ids": ids})["logits"]) for each in (here, there))
        assert_close(found, expected, 1e-5)


@emulated_only
def test_a_token_waits_once():
    graph = llama()
    session = graph.compile("cuda:0").session()
    for ids in ([[3, 1, 4, 1, 5]], [[9]]):
        session.run({"input_ids": ids})
    with counted() as seen:
        session.run({"input_ids": [[2]]})
    assert seen.waits == 1
    assert_costs(seen, graph.compile(), batch=1, length=1, past=6)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_bad_token_is_named_and_leaves_the_session_as_it_was(streamed):
    session, stream = (
        llama().compile("cuda:0").session(),
        nnc.Stream("cuda:0") if streamed else None,
    )
    session.run({"input_ids": [[3, 1]]})
    twin = session.copy()
    for bad in (50, -(2**62)):
        with pytest.raises(nnc.BoundsError, match=r"index_select: indices must lie in \[-50, 50\)"):
            session.run({"input_ids": [[bad]]}, stream=stream)
    found, expected = (floats(each.run({"input_ids": [[4]]})["logits"]) for each in (session, twin))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("bad", [0, 1, 65, 69])
def test_the_first_bad_lookup_among_many_is_named(bad):
    graph = nnc.Graph()
    table = graph.parameter("table", np.eye(3, dtype="f"))
    for number in range(70):
        ids = graph.input(f"ids{number}", (1,), "int64")
        graph.output(f"y{number}", graph.add(cmd.index_select(), [table, ids], out=f"rows{number}"))
    feed = {f"ids{number}": [3 + number if number >= bad else 0] for number in range(70)}
    with pytest.raises(nnc.BoundsError, match=rf"rows{bad}\b.* found {3 + bad}"):
        graph.compile("cuda:0").run(feed)


def test_a_bad_index_overwrites_no_state():
    graph = nnc.Graph()
    total = graph.add_state("total", (1, 3))
    rows = cmd.index_select()(
        graph.parameter("table", np.eye(3, dtype="f")), graph.input("ids", (1,), "int64")
    )
    graph.update(total, total + cmd.ewexp()(rows))
    graph.output("y", rows)
    session = graph.compile("cuda:0").session()
    session.run({"ids": [1]})
    before = floats(session.state["total"])
    with pytest.raises(nnc.BoundsError):
        session.run({"ids": [3]})
    np.testing.assert_array_equal(floats(session.state["total"]), before)


def test_a_transformer_trains_as_on_the_cpu():
    def trained(device):
        graph, feed = bert("float32")
        budget_models.training_step(graph, cmd.sgd(0.5, momentum=0.9), device).run(feed)
        return {name: floats(each) for name, each in graph.parameters.items()}

    expected = trained("cpu")
    for name, found in trained("cuda:0").items():
        assert_close(found, expected[name], 1e-5)


@pytest.mark.parametrize("name", ["words", "labels"])
def test_a_refused_step_changes_nothing(name):
    graph, feed = bert("bfloat16")
    before = list(map(floats, graph.parameters.values()))
    with pytest.raises(nnc.BoundsError):
        budget_models.training_step(graph, cmd.adamw(), "cuda:0").run(feed | {name: feed[name] + 9})
    for found, expected in zip(graph.parameters.values(), before, strict=True):
        np.testing.assert_array_equal(floats(found), expected)


@emulated_only
def test_a_step_costs_what_is_counted():
    graph, feed = bert("bfloat16")
    plan = budget_models.training_step(graph, cmd.adamw(rate=1e-3), "cuda:0")
    plan.run(feed)
    with counted() as seen:
        second = plan.run(feed)
    assert_costs(seen, plan, batch=2, length=16)
    on_cpu = budget_models.training_step(bert("bfloat16")[0], cmd.adamw(rate=1e-3))
    on_cpu.run(feed)
    assert_close(floats(*second.values()), floats(*on_cpu.run(feed).values()), 2**-6)


def test_a_missed_target_fails(monkeypatch, capsys):
    sizes = {"batch": 1, "length": 1, "past": 6}
    plans = [("small", llama().compile(), sizes, cuda_budget.Target(launches=10))]
    monkeypatch.setattr(cuda_budget, "_plans", lambda: plans)
    monkeypatch.setattr("sys.argv", ["cuda_budget"])
    assert cuda_budget.main() == 1
    assert "MISSES 10" in capsys.readouterr().out
