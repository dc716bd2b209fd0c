"""A weight is in memory once, as its packs, and everything that reads or writes it still works."""

import copy
import gc
import os
import pickle
import threading
import weakref

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.cpu import available_isas
from nnc.core.slabs import Slab
from nnc.runtime import constants

RNG = np.random.default_rng(0)
X = RNG.standard_normal((40, 64), np.float32)


def linear(use=lambda g, w: w, shape=(64, 100), dtype="float32"):
    """Returns a graph of one product, its weight, and a weak reference to the weight's memory."""
    g, weight = nnc.Graph(), nnc.tensor(RNG.standard_normal(shape), dtype).numpy()
    x = g.input("x", ("rows", 64), dtype)
    g.output("y", g.add(cmd.gemm(), [x, use(g, g.parameter("w", weight))]))
    return g, weight, memory_of(g)


def memory_of(g, name="w"):
    return weakref.ref(g.parameters[name].storage)


def run(plan):
    return plan.run({"x": X.astype(plan.inputs["x"].dtype.numpy)})["y"].numpy()


def assert_product(plan, weight):
    np.testing.assert_allclose(run(plan), X @ weight, rtol=1e-4, atol=1e-4)


@pytest.fixture
def packed(monkeypatch):
    """Weak references to the memory of each pack that has been made."""
    made, pack = [], constants.pack

    def counting(*arguments):
        made.append(weakref.ref((result := pack(*arguments)).storage))
        return result

    monkeypatch.setattr(constants, "pack", counting)
    return made


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("use", "shape"),
    [
        (lambda g, w: w, (64, 96)),
        (lambda g, w: w, (64, 101)),
        (lambda g, w: w, (64, 1000)),
        (lambda g, w: w, (3, 64, 50)),
        (lambda g, w: w.permute(1, 0), (101, 64)),
        (lambda g, w: w.reshape(64, 101)[::-1, ::-1], (101 * 64,)),
    ],
)
def test_a_packed_weight_is_dropped_and_comes_back_bit_for_bit(use, shape, optimize):
    g, weight, _ = linear(use, shape)
    bits = RNG.integers(0, 2**32, shape, np.uint32)
    bits.flat[:3] = 0x7F800001, 0x80000000, 1  # a signalling NaN, -0 and a subnormal
    g.assign("w", bits.view(weight.dtype))
    original, plan = memory_of(g), g.compile(optimize=optimize)
    run(plan)
    assert original() is None
    np.testing.assert_array_equal(g.parameters["w"].numpy().view(np.uint32), bits)
    assert memory_of(g)() is None


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_weights_of_other_dtypes_keep_every_bit(dtype):
    g, weight, _ = linear(shape=(64, 1030), dtype=dtype)
    bits = np.arange(weight.size).astype(f"u{weight.itemsize}").reshape(weight.shape)
    g.assign("w", bits.view(weight.dtype))
    run(plan := g.compile())
    np.testing.assert_array_equal(plan.graph.parameters["w"].numpy().view(bits.dtype), bits)


@pytest.mark.parametrize(
    ("ends", "is_dropped"),
    [([(0, 50), (50, 100)], True), ([(0, 50)], False), ([(0, 50), (25, 75)], False)],
)
def test_packs_of_slices_replace_a_weight_only_if_they_cover_it(ends, is_dropped):
    g, weight = nnc.Graph(), RNG.standard_normal((64, 100), np.float32)
    x, w = g.input("x", (40, 64)), g.parameter("w", weight)
    for start, stop in ends:
        g.output(f"y{start}", g.add(cmd.gemm(), [x, w[:, start:stop]]))
    original, plan = memory_of(g), g.compile()
    assert (original() is None) == is_dropped
    np.testing.assert_array_equal(plan.graph.parameters["w"], weight)


def test_plans_share_packs_and_a_pack_outlives_them(packed):
    g, weight, original = linear()
    plans = [g.compile(), g.compile(), g.compile(optimize=False)]
    for plan in plans:
        assert_product(plan, weight)
    del plans, plan
    gc.collect()
    assert_product(g.compile(), weight)
    assert (len(packed), original()) == (1, None)


def test_plans_share_what_batch_norm_folding_makes(packed):
    g = nnc.Graph()
    w = g.parameter("w", RNG.standard_normal((64, 100), np.float32))
    y = g.add(cmd.gemm(), [g.input("x", ("rows", 64)), w])
    norm = [g.parameter(name, np.full(100, 2, np.float32)) for name in "abcd"]
    g.output("y", g.add(cmd.batch_norm(training=False), [y, *norm]))
    first, second = g.compile(), g.compile()
    before = run(first)
    np.testing.assert_array_equal(run(second), before)
    assert len(packed) == 1
    g.assign("a", np.zeros(100, np.float32))
    assert (run(second) == 2).all()
    assert (run(first) == 2).all()
    assert [each() is not None for each in packed] == [False, True]


def tied(rows, dtype="float32", is_view=False, shape=("batch", 2), index_dtype="int64"):
    g, table = nnc.Graph(), nnc.tensor(RNG.standard_normal((rows, 20)), dtype).numpy()
    w = g.parameter("w", table)
    g.output("rows", g.add(cmd.index_select(), [w, g.input("ids", shape, index_dtype)]))
    product = cmd.gemm(transpose_b=not is_view)
    g.output(
        "y", g.add(product, [g.input("x", (40, 20), dtype), w.permute(1, 0) if is_view else w])
    )
    return g, table, {"x": np.eye(40, 20).astype(table.dtype)}


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize(("rows", "is_view"), [(96, False), (101, True), (137, False), (190, True)])
def test_a_tied_embedding_is_resident_once(rows, is_view, dtype, isa, packed):
    g, table, feed = tied(rows, dtype, is_view)
    original, plan = memory_of(g), g.compile(backend=f"cpu:{isa}")
    for ids in (np.arange(-rows, rows).reshape(-1, 2), np.zeros((0, 2), np.int64)):
        found = plan.run({"ids": ids, **feed})
        assert found["rows"].numpy().tobytes() == table[ids].tobytes()
        np.testing.assert_array_equal(found["y"].numpy()[:20], table.T)
    assert (len(packed), original()) == (1, None)
    with pytest.raises(nnc.BoundsError, match="indices"):
        plan.run({"ids": np.array([[0, rows]]), **feed})


@pytest.mark.parametrize("rows", [1, 3, 50])
@pytest.mark.parametrize("index_dtype", ["int32", "float32"])
def test_a_tied_embedding_takes_any_index_and_follows_assign(rows, index_dtype):
    g, table, feed = tied(rows, shape=(), index_dtype=index_dtype)
    plan, feed["ids"] = g.compile(), np.array(rows - 1, index_dtype)
    np.testing.assert_array_equal(plan.run(feed)["rows"], table[-1])
    g.assign("w", -table)
    np.testing.assert_array_equal(plan.run(feed)["rows"], -table[-1])


def test_other_backends_and_instruction_sets_read_the_same_weight():
    g, weight, _ = linear()
    backends = [*(f"cpu:{isa}" for isa in available_isas()), "reference"]
    plans = [g.compile(backend=backend) for backend in backends]
    for plan in plans * 2:
        assert_product(plan, weight)


def test_packs_that_no_plan_reads_give_way_to_the_plain_weight(packed):
    g, weight, _ = linear()
    run(g.compile())
    run(plain := g.compile(backend="reference"))
    assert packed[0]() is None
    run(fast := g.compile())
    del fast
    nnc.release_memory()
    assert packed[1]() is None
    assert_product(plain, weight)


def test_assign_frees_the_old_weight_and_its_packs(packed):
    g, weight, _ = linear()
    plans = g.compile(), g.compile(backend="reference")
    for factor in (1, 2, 3):
        before = memory_of(g)
        g.assign("w", factor * weight)
        for plan in plans:
            assert_product(plan, factor * weight)
        assert before() is None
    assert [each() is not None for each in packed] == [False, False, True]


@pytest.mark.parametrize("hold", [lambda t: t, lambda t: t[:], lambda t: t.numpy()])
@pytest.mark.parametrize("is_taken_early", [True, False])
def test_a_held_parameter_sees_training(hold, is_taken_early):
    g, weight, _ = linear()
    plan = g.compile()
    if not is_taken_early:
        run(plan)
    held = hold(g.parameters["w"])
    run(plan)
    step = g.minimize("y", cmd.sgd(rate=0.5)).compile()
    for count in (1, 2):
        step.run({"x": X})
        expected = weight - 0.5 * count * X.sum(0)[:, None]
        np.testing.assert_allclose(np.asarray(held), expected, rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(run(plan), X @ expected, rtol=1e-3, atol=1e-3)


def test_a_frozen_weight_is_resident_once_while_others_train():
    g, weight, original = linear()
    g.output("z", g.add(cmd.add(), ["y", g.parameter("bias", np.zeros(100, np.float32))]))
    step = g.minimize("z", cmd.sgd(rate=1), wrt="bias").compile()
    step.run({"x": X})
    assert original() is None
    np.testing.assert_array_equal(g.parameters["w"], weight)
    np.testing.assert_array_equal(g.parameters["bias"], np.full(100, -len(X)))


def test_copies_and_files_hold_a_dropped_weight(tmp_path):
    g, weight, _ = linear()
    run(plan := g.compile())
    g.save(tmp_path / "g.yaml")
    loaded = nnc.load(tmp_path / "g.yaml")
    (tmp_path / "g.safetensors").write_bytes(bytes(100_000))
    for other in (loaded, copy.deepcopy(g), pickle.loads(pickle.dumps(g)), nnc.subgraph(g, "y")):
        np.testing.assert_array_equal(other.parameters["w"], weight)
        other.assign("w", 0 * weight)
    assert memory_of(g)() is None
    assert_product(plan, weight)


def test_a_write_during_packing_is_not_lost(monkeypatch):
    g, weight, _ = linear()
    pack = constants.pack

    def overtaken(*arguments):
        monkeypatch.undo()
        writer = threading.Thread(target=g.assign, args=("w", 2 * weight))
        writer.start()
        writer.join()
        return pack(*arguments)

    monkeypatch.setattr(constants, "pack", overtaken)
    assert_product(g.compile(), 2 * weight)
    np.testing.assert_array_equal(g.parameters["w"], 2 * weight)


def test_ctrl_c_during_packing_loses_nothing(monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    g, weight, _ = linear()
    plan = g.compile()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "pack", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(plan)
    assert_product(plan, weight)


def test_threads_that_rebuild_a_weight_get_the_same_memory():
    g, _, _ = linear(shape=(64, 20_000))
    run(g.compile())
    held, barrier = [], threading.Barrier(4)

    def read():
        barrier.wait()
        held.append(g.parameters["w"])

    threads = [threading.Thread(target=read) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(held) == 4
    assert len({tensor.address for tensor in held}) == 1


def test_a_forked_child_frees_only_its_own_pages():
    slab, layout = Slab(4 << 20), nnc.empty(300_001).layout
    first, second = slab.allocate(layout).numpy(), slab.allocate(layout).numpy()
    first[:], second[:] = 1, 2
    if not (child := os.fork()):
        del first
        os._exit(int((second != 2).any()))
    assert os.waitpid(child, 0)[1] == 0
    del second
    assert (first == 1).all()


def test_a_finaliser_can_still_read_a_weight_that_dies_with_it():
    class Owner:
        def __init__(self, weight):
            self.weight, self.cycle = weight, self

        def __del__(self):
            sums.append(self.weight.numpy().sum())

    sums, weight = [], Slab(0).allocate(nnc.empty(100_000).layout)
    weight.numpy()[:] = 1
    Owner(weight)
    del weight
    gc.collect()
    assert sums == [100_000]
