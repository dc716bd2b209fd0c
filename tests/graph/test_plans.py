"""Plans: their inputs and outputs, their specialisations, and what the optimiser does to them."""

import gc

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.runtime.executor import MOST_SPECIALISATIONS
from tests.graph.helpers import noise, normalised, operations, results


def assert_optimised_to(graph, expected, target=None, **feed):
    plan = target.compile(graph) if target else graph.compile()
    assert operations(plan) == expected
    plain = results(graph.compile(optimize=False, backend="reference"), **feed)
    for name, values in results(plan, **feed).items():
        np.testing.assert_allclose(values, plain[name], 1e-4, 1e-5)


def features(shape=(2, 4, 5, 5)):
    graph = nnc.Graph()
    x, w = graph.input("x", shape), graph.parameter("w", noise(4, 4, 3, 3) / 4)
    return graph, x, graph.add(cmd.convolution(padding=1), [x, w], out="features")


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"a": noise(2, 3)}, "input 'b' is missing"),
        ({"a": noise(2, 3), "bb": noise(2)}, "did you mean 'b'"),
        ({"a": noise(2, 4), "b": noise(2, 1)}, r"input 'a' must have shape \[n, 3\]"),
        ({"a": noise(2, 3), "b": noise(5, 1)}, "'n' is 2 in input 'a', but 5 in input 'b'"),
        ({"a": noise(2, 3), "b": np.zeros((2, 1))}, "must be float32, found float64"),
        ({"a": noise(1, 3), "b": noise(1, 1)}, "node 'y': index 1 is out of range"),
    ],
)
def test_inputs_are_checked_by_each_run(feed, message):
    graph = nnc.Graph()
    total = graph.add(cmd.add(), [graph.input("a", ("n", 3)), graph.input("b", ("n", 1))])
    graph.add(nnc.ir.views.Slice(1), [total], "y")
    with pytest.raises(nnc.Error, match=message):
        graph.compile(outputs="y").run(feed)


def test_specialisations_are_bounded_and_share_their_packs():
    graph, w = nnc.Graph(), noise(64, 64)
    graph.output("y", graph.add(cmd.gemm(), [graph.input("x", ("n", 64)), graph.parameter("w", w)]))
    plan = graph.compile()
    for rows in range(20, 25 + MOST_SPECIALISATIONS):
        x = noise(rows, 64)
        np.testing.assert_allclose(results(plan, x=x)["y"], x @ w, atol=1e-4)
    gc.collect()
    assert plan.executor._specialisations.cache_info().currsize == MOST_SPECIALISATIONS
    packs = [plan.rehearsal({"x": noise(rows, 64)}).buffers[-1] for rows in (30, 40, 50)]
    assert len({pack.address for pack in packs}) == 1


def test_a_size_may_come_from_an_input_that_no_node_reads():
    graph = nnc.Graph()
    graph.output("ones", graph.add(cmd.set(1), out={"like": graph.input("x", ("n",))}))
    plan = graph.compile()
    assert results(plan, x=noise(3))["ones"].tolist() == [1, 1, 1]
    with pytest.raises(nnc.Error, match="input 'x' is missing"):
        plan.run()


def test_a_plan_keeps_the_graph_as_it_was_and_only_what_it_needs():
    graph = nnc.Graph()
    x, unused = graph.input("x", (2,)), graph.input("unused", (2,))
    graph.output("y", graph.add(cmd.add(), [graph.add(cmd.relu(), [x], "h"), unused]))
    plan = graph.compile(outputs=["h", x])
    graph.output("later", graph.add(cmd.tanh(), [x]))
    assert operations(plan) == ["relu"]
    assert {k: v.tolist() for k, v in plan.run({"x": [-1, 2]}).items()} == {
        "h": [0, 2],
        "x": [-1, 2],
    }


def test_what_follows_from_parameters_is_computed_ahead():
    graph, bound = nnc.Graph(), noise(3)
    w = graph.add(cmd.tanh(), [graph.parameter("w", noise(3))[::-1]])
    graph.output("y", graph.add(cmd.add(), [w, graph.add(cmd.relu(), [bound])]))
    assert_optimised_to(graph, ["relu+add"])


def test_random_nodes_draw_in_every_run():
    graph = nnc.Graph()
    ones = graph.parameter("ones", np.ones(200, np.float32))
    graph.output("dropped", graph.add(cmd.dropout(training=True), [ones]))
    graph.output(
        "drawn", graph.add(cmd.tanh(), [graph.add(cmd.random_normal(), out={"like": ones})])
    )
    plan = graph.compile()
    first, second = results(plan), results(plan)
    assert not any(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.native
@pytest.mark.one_isa
def test_a_residual_block_becomes_one_node_through_aliases_and_idle_dropout(target):
    graph, x, y = features()
    y = graph.add(cmd.dropout(), [normalised(y[...], "bn", 4)[:, :]])
    graph.output("y", graph.add(cmd.relu(), [graph.add(cmd.add(), [x, y])])[...])
    assert_optimised_to(graph, ["fused"], target, x=noise(*x.shape))


@pytest.mark.parametrize("transposed", [False, True])
def test_batch_norm_folds_into_a_matrix_product(transposed):
    graph = nnc.Graph()
    operands = [
        graph.input("x", (3, 4)),
        graph.parameter("w", noise(4, 4)),
        graph.constant("b", noise(4)),
    ]
    graph.output("y", normalised(graph.add(cmd.gemm(transpose_b=transposed), operands), "bn", 4))
    assert_optimised_to(graph, ["gemm"], x=noise(3, 4))


@pytest.mark.native
@pytest.mark.one_isa
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("command", [cmd.convolution, cmd.convolution_transpose])
def test_layers_that_are_folded_in_turn_keep_their_own_weights(command, layout, target):
    graph = nnc.Graph()
    y = graph.input("x", (2, 4, 4, 4))
    for layer in range(3):
        w = graph.parameter(f"w{layer}", noise(4, 4, 4, 4, seed=layer) / 8)
        y = graph.add(command(padding=1, layout=layout), [y, w])
        y = normalised(y, f"bn{layer}", 4, axis=layout.index("c"))
    graph.output("y", y)
    assert_optimised_to(graph, [command.name] * 3, target, x=noise(2, 4, 4, 4))


@pytest.mark.parametrize("options", [{"training": True}, {"axis": 2}])
def test_batch_norm_stays_where_weights_cannot_express_it(options):
    graph, x, y = features((2, 4, 4, 4))
    graph.output("y", normalised(y, "bn", 4, **options))
    assert_optimised_to(graph, ["convolution", "batch_norm"], x=noise(*x.shape))


def test_a_value_that_is_wanted_elsewhere_is_not_fused_away():
    graph, x, y = features()
    graph.output("features")
    graph.output("y", graph.add(cmd.relu(), [y]))
    assert_optimised_to(graph, ["convolution", "relu"], x=noise(*x.shape))


def test_a_chain_runs_in_place():
    graph = nnc.Graph()
    y = graph.input("x", (1024,))
    for _ in range(20):
        y = graph.add(cmd.tanh(), [y])
    assert graph.compile(outputs=y, optimize=False).arena_bytes == 4096


def test_nothing_is_overwritten_that_a_view_still_reads():
    graph, x = nnc.Graph(), noise(64, 64)
    h = graph.add(cmd.relu(), [graph.input("x", x.shape)])
    mixed = graph.add(cmd.add(), [h, h.permute(1, 0)])
    row = mixed[0]
    graph.output("y", graph.add(cmd.add(), [graph.add(cmd.scalar_mul(2), [mixed]), row]))
    expected = np.maximum(x, 0) + np.maximum(x, 0).T
    assert np.array_equal(results(graph.compile(), x=x)["y"], 2 * expected + expected[0])
    assert np.array_equal(x, noise(64, 64))
