"""Checks that every rank of a job runs, mostly against one process: `python -m ... DEVICE`."""

import contextlib
import functools
import itertools
import os
import re
import signal
import sys

import ml_dtypes
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import nnc
from nnc import cmd
from nnc.backends import distributed, threads
from nnc.backends.distributed import mpi
from nnc.backends.distributed.buckets import Buckets

DEVICE = sys.argv[1]
RANK, COUNT = nnc.rank(), nnc.rank_count()
BACKENDS = [None, "reference"] if DEVICE == "cpu" else [None]
# Several buckets, with gradients that straddle them.
mpi.MESSAGE_BYTES = 128
# For each step, the samples of each rank.
SHARES = [[4, 4, 4], [5, 2, 3], [0, 3, 2], [2, 0, 0]]
checks = []


def check(function):
    checks.append(function)
    return function


@contextlib.contextmanager
def raises(kind, pattern):
    try:
        yield
    except kind as error:
        message = str(error)
    else:
        message = "nothing was raised"
    assert re.search(pattern, message), message


def host(tensor):
    return tensor.to("cpu").numpy()


def gathered(value):
    return distributed.default_group().all_gather("a check", value)


def values(graph):
    return {name: host(tensor).copy() for name, tensor in graph.parameters.items()}


def assert_same_everywhere(graph):
    assert len(set(gathered(b"".join(v.tobytes() for v in values(graph).values())))) == 1


def network(head, seed=0, batch="batch", dtype="float32", middle=None):
    random = np.random.default_rng(seed)
    g = nnc.Graph()
    x, _ = g.input("x", (batch, 2, 3), dtype), g.input("label", (batch,), "int64")
    g.input("target", (batch, 4), dtype)
    for name, shape in {"w1": (6, 9), "b1": (9,), "w2": (9, 4), "unused": (2,)}.items():
        g.parameter(name, random.standard_normal(shape).astype(dtype) / 2)
    hidden = g.add(cmd.gemm(), [x.reshape(batch, -1), "w1", "b1"])
    hidden = g.add(cmd.tanh(), [middle(g, hidden) if middle else hidden])
    g.output("y", g.add(cmd.gemm(), [hidden, "w2"]))
    g.output("loss", head(g))
    return g


def entropy(g, **parameters):
    return g.add(cmd.softmax_crossentropy(**parameters), ["y", "label"])


def total(g, x, **parameters):
    return g.add(cmd.reduce_sum(keepdims=False, **parameters), [x])


def penalised(g, **parameters):
    return g.add(cmd.add(), [entropy(g, **parameters), total(g, g.add(cmd.mul(), ["w1", "w1"]))])


def masked_mean(g):
    mask = g.add(cmd.sigmoid(), ["target"])
    errors = g.add(cmd.mul(), [g.add(cmd.mse("none"), ["y", "target"]), mask])
    return g.add(cmd.ewdiv(), [total(g, errors), total(g, mask)])


def centred(g):
    mean = g.add(cmd.reduce_mean(axis=0), ["y"])
    return g.add(cmd.mse(), [g.add(cmd.add(beta=-1), ["y", mean]), "target"])


HEADS = {
    "mean": entropy,
    "sum": functools.partial(entropy, reduction="sum"),
    "each sample": functools.partial(entropy, reduction="none"),
    "ignored class": functools.partial(entropy, ignore_index=0),
    "mean with a penalty": penalised,
    "sum with a penalty": functools.partial(penalised, reduction="sum"),
    "mean plus sum": lambda g: g.add(cmd.add(), [entropy(g), total(g, "y")]),
    "root of a mean": lambda g: g.add(cmd.ewsqrt(), [g.add(cmd.mse(), ["y", "target"])]),
    "masked mean": masked_mean,
    "centred on the batch": centred,
}


def batches(step, shares, dtype="float32"):
    """All ranks' samples, and this rank's. Rank 0's labels are all 0 at step 1."""
    random, ends = np.random.default_rng(step), [0, *itertools.accumulate(shares[:COUNT])]
    whole = {
        "x": random.standard_normal((ends[-1], 2, 3)).astype(dtype),
        "label": random.integers(1, 4, ends[-1]),
        "target": random.standard_normal((ends[-1], 4)).astype(dtype),
    }
    whole["label"][: ends[1] if step == 1 else 1] = 0
    return whole, {name: array[ends[RANK] : ends[RANK + 1]] for name, array in whole.items()}


def compare(build, optimizer, shares=SHARES, backend=None, tolerance=1e-5, **options):
    """`build(seed, is_alone)` gives a graph. Each rank starts from weights of its own."""
    alone, together = build(0, True), build(RANK, False)
    expected = alone.minimize("loss", optimizer, **options).compile()
    trainer = together.minimize("loss", optimizer, data_parallel=True, **options)
    assert_same_everywhere(together)
    plan = trainer.compile(DEVICE, backend=backend)
    for step, counts in enumerate(shares):
        whole, own = batches(step, counts, alone["x"].dtype.numpy)
        wanted, found = expected.run(whole), plan.run(own)
        assert found["y"].shape == (counts[RANK], 4)
        if not alone["loss"].ndim:
            assert_allclose(host(found["loss"]).item(), wanted["loss"].item(), tolerance, tolerance)
    assert_same_everywhere(together)
    for name, value in values(alone).items():
        found = values(together)[name]
        assert_allclose(found.astype(float), value.astype(float), 0, tolerance, err_msg=name)


@check
def every_kind_of_loss_trains_as_in_one_process():
    for name, head in HEADS.items():
        try:
            compare(lambda seed, _, h=head: network(h, seed), cmd.sgd(0.05, momentum=0.9))
        except AssertionError as error:
            error.add_note(name)
            raise


@check
def clipping_schedules_and_backends():
    options = {"clip_norm": 0.3, "schedule": nnc.schedules.warmup(3)}
    for backend, head in itertools.product(BACKENDS, ("ignored class", "sum with a penalty")):
        build = lambda seed, _, head=head: network(HEADS[head], seed)  # noqa: E731
        compare(build, cmd.adamw(rate=0.01), backend=backend, **options)
        compare(build, cmd.sgd(0.5), backend=backend, wrt=["w2"], **options)


@check
def filters_and_gradients_that_are_shared_or_views():
    def middle(g, x):
        random = np.random.default_rng(0)
        for name, shape in {
            "f": (4, 2, 2, 2),
            "p": (9,),
            "q": (9,),
            "r": (9,),
            "t": (4, 9),
        }.items():
            g.parameter(name, random.standard_normal(shape).astype(np.float32) / 3)
        image = g.add(cmd.gemm(), [x, g.constant("lift", np.eye(9, 8, dtype=np.float32))])
        features = g.add(cmd.convolution(), [image.reshape("batch", 2, 2, 2), "f"])
        # `p`'s gradient is the same value as the sum's, and `r`'s repeats the square's.
        square = g.add(cmd.mul(), ["q", "q"])
        halves = [g.add(cmd.scalar_mul(0.5), [term]) for term in ("r", square)]
        bias = g.add(cmd.add(), ["p", g.add(cmd.add(), halves)])
        return g.add(
            cmd.gemm(), [features.reshape("batch", 4), g["t"].reshape(9, 4).permute(1, 0), bias]
        )

    compare(lambda seed, _: network(entropy, seed, middle=middle), cmd.sgd(0.5, momentum=0.9))


@check
def a_loop_may_take_means_over_the_batch_but_no_sums():
    def looping(reduce):
        def step(carried, _):
            h = nnc.tanh(carried[0])
            return (h, carried[1] + reduce(h * h)), None

        return lambda g: nnc.scan(step, (g["y"], 0.0), length=3)[0][1]

    compare(lambda seed, _: network(looping(nnc.mean), seed), cmd.sgd(0.1))
    with raises(nnc.GraphError, "a sum over the batch inside a branch or a loop"):
        network(looping(nnc.sum)).minimize("loss", cmd.sgd(0.1), data_parallel=True)


@check
def a_selection_from_the_batch_is_part_of_the_batch():
    def loss(g):
        y = g["y"]
        chosen = y[y[:, 0] > y.mean()]
        return (chosen * chosen).sum() / 50 + nnc.tanh(chosen[chosen > 0]).mean() + y.mean()

    compare(lambda seed, _: network(loss, seed), cmd.sgd(0.1))


@check
def batches_of_fixed_and_unequal_sizes():
    counts = SHARES[1][:COUNT]
    for head in (entropy, HEADS["sum with a penalty"], HEADS["each sample"], centred):

        def build(seed, is_alone, head=head):
            return network(head, seed, sum(counts) if is_alone else counts[RANK])

        compare(build, cmd.sgd(0.05), [counts] * 2)


@check
def other_dtypes():
    # For 16 bits, two roundings of a weight between 1 and 2.
    for dtype, tolerance in (("float64", 1e-13), ("float16", 2**-9), (ml_dtypes.bfloat16, 2**-6)):
        build = lambda seed, _, dtype=dtype: network(entropy, seed, dtype=dtype)  # noqa: E731
        compare(build, cmd.sgd(0.5), SHARES[1:2], tolerance=tolerance)


@check
def gradients_are_summed_in_float32():
    g = nnc.Graph()
    w = g.parameter("w", np.zeros(1, np.float16))
    y = g.add(cmd.mul(), [g.input("x", ("batch", 1), "float16"), w])
    trainer = g.minimize(g.add(cmd.reduce_mean(), [y]), cmd.sgd(1), data_parallel=True)
    trainer.compile(DEVICE, outputs=[]).run({"x": np.full((1, 1), 60000, np.float16)})
    assert_allclose(values(g)["w"], -60000, 2**-10)


@check
def buckets_start_before_the_backward_pass_ends():
    started, fill = [], Buckets.fill

    def noting(self, position):
        fill(self, position)
        started.append(self._started)
        assert len(self._in_flight) <= 2

    plan = network(entropy).minimize("loss", cmd.sgd(0.1), data_parallel=True).compile(DEVICE)
    Buckets.fill = noting
    plan.run(batches(0, SHARES[0])[1])
    Buckets.fill = fill
    assert started[0] > 0
    operations = [node.operation.title for node in plan.nodes]
    assert operations.index("contributed") < operations.index("tanh backward")


@check
def running_statistics_are_averaged_by_samples():
    def normalised(g, x):
        for name, value in (("mean", 0), ("var", 1)):
            g.parameter(name, np.full(9, value, np.float32))
        g.output("hidden", x)
        return g.add(cmd.batch_norm(momentum=1), [x, None, None, "mean", "var"])

    g = network(entropy, middle=normalised)
    plan = g.minimize("loss", cmd.sgd(0.1), data_parallel=True).compile(DEVICE)
    for step, counts in enumerate(SHARES):
        parts = gathered(host(plan.run(batches(step, counts)[1])["hidden"]))
        parts = [part for part in parts if len(part)]
        variance = np.average([p.var(0, ddof=1) for p in parts], 0, list(map(len, parts)))
        assert_allclose(values(g)["mean"], np.concatenate(parts).mean(0), 1e-5, 1e-6)
        assert_allclose(values(g)["var"], variance, 1e-5, 1e-6)
        assert_same_everywhere(g)


@check
def each_rank_draws_its_own_numbers_and_again_from_the_same_seed():
    def masks():
        g = network(entropy, middle=lambda g, x: g.output("kept", g.add(cmd.dropout(), [x])))
        plan = g.minimize("loss", cmd.sgd(0.1), seed=3, data_parallel=True).compile(DEVICE)
        whole, _ = batches(0, SHARES[0])
        return [(host(plan.run(whole)["kept"]) != 0).tobytes() for _ in range(2)]

    first = masks()
    assert first == masks()
    assert len({mask for each in gathered(first) for mask in each}) == 2 * COUNT


@check
def a_step_that_fails_on_one_rank_changes_nothing_on_any():
    is_culprit, factors = RANK == COUNT - 1, [1]
    g = network(entropy)
    trainer = g.minimize("loss", cmd.adam(), schedule=lambda _: factors[0], data_parallel=True)
    plan, (_, good) = trainer.compile(DEVICE), batches(0, SHARES[0])
    fill = Buckets.fill

    def attempt(inputs, kind, pattern):
        before = values(g)
        kind = kind if is_culprit else nnc.RankError
        with raises(kind, pattern if is_culprit else f"rank {COUNT - 1}.*{pattern}"):
            plan.run(inputs if is_culprit else good)
        assert trainer.step == 0
        for name, value in values(g).items():
            assert_array_equal(value, before[name])

    def failing(self, position):
        fill(self, position)
        if is_culprit and position == 1:
            raise OSError("halfway")

    attempt(good | {"label": good["label"] + 9}, nnc.BoundsError, "labels must lie")
    attempt({"x": good["x"]}, nnc.GraphError, "'label' is missing")
    attempt(good | {"x": np.float32(1)}, nnc.ShapeError, "input 'x'")
    Buckets.fill = failing
    attempt(good, OSError, "halfway")
    Buckets.fill, factors[0] = fill, 2 if is_culprit else 1
    attempt(good, nnc.RankError, "step 1 at rate 0.002")
    factors[0] = 1
    with raises(nnc.ShapeError, "every rank's batch is empty"):
        plan.run(batches(0, [0, 0, 0])[1])

    def interrupting(self, position):
        fill(self, position)
        if is_culprit:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    Buckets.fill = interrupting
    with raises(KeyboardInterrupt, "^$") if is_culprit else contextlib.nullcontext():
        plan.run(good)
    Buckets.fill = fill
    assert trainer.step == 1
    assert_same_everywhere(g)
    plan.run(good)
    assert trainer.step == 2


@check
def what_rank_0_assigns_or_restores_reaches_all():
    g = network(entropy)
    trainer = g.minimize("loss", cmd.adam(), data_parallel=True)
    plan, (_, own), start = trainer.compile(DEVICE), batches(0, SHARES[0]), trainer.state()
    plan.run(own)
    if RANK == 0:
        g.assign("unused", [7, 8])
        trainer.restore(start)
    plan.run(own)
    assert (trainer.step, values(g)["unused"].tolist()) == (1, [7, 8])
    assert_same_everywhere(g)


@check
def different_graphs_are_refused_with_the_difference():
    def constant(g, x):
        return g.add(cmd.mul(), [x, g.constant("gain", np.float32(RANK == 1))])

    for g, optimizer, pattern in (
        (network(entropy, dtype="float64" if RANK else "float32"), cmd.sgd(0.1), "'w1'.*float64"),
        (
            network(HEADS["sum" if RANK == 1 else "mean"]),
            cmd.sgd(0.1),
            "rank 1 has.*reduction='sum'",
        ),
        (network(entropy), cmd.sgd(0.5 if RANK == 1 else 0.1), "rank 1 has.*rate=0.5"),
        (network(entropy, middle=constant), cmd.sgd(0.1), "rank 1 has constant 'gain'"),
    ):
        with raises(nnc.RankError, f"the ranks differ: .*{pattern}"):
            g.minimize("loss", optimizer, data_parallel=True)
    with raises(nnc.Error, "unknown symbol 'lost'"):
        network(entropy).minimize("lost" if RANK else "loss", cmd.sgd(0.1), data_parallel=True)


def term(rank, dtype="float32"):
    return (np.arange(72).reshape(8, 9) % 5 * (rank + 1)).astype(dtype)


@check
def collectives_span_ranks_in_both_directions():
    everyone, root = sum(map(term, range(COUNT))), COUNT - 1
    at_root = everyone * (root == RANK)
    cases = {
        cmd.comm_allreduce(): everyone,
        cmd.comm_allreduce().backward: everyone,
        cmd.comm_broadcast(): term(0),
        cmd.comm_broadcast(root): term(root),
        cmd.comm_broadcast(root).backward: at_root,
        cmd.comm_reduce(root): at_root,
        cmd.comm_reduce(root).backward: term(root),
    }
    dtypes = ("float32", "float64", "float16", ml_dtypes.bfloat16)
    for (command, expected), dtype, backend in itertools.product(cases.items(), dtypes, BACKENDS):
        # Ranks need not agree on the order in memory.
        x = nnc.tensor(term(RANK, dtype).T, device=DEVICE).permute(1, 0)
        x = x.contiguous() if RANK else x
        assert_array_equal(host(command(x, backend=backend)).astype(float), expected)
        nnc.cmd_exec(command, [x], [x], backend=backend)
        assert_array_equal(host(x).astype(float), expected)
    shards = [nnc.tensor(term(RANK), device=device) for device in (DEVICE, "cpu")]
    for y in cmd.comm_allreduce()(*shards):
        assert_array_equal(host(y), 2 * everyone)
    assert cmd.comm_allreduce()(np.float32(1)).item() == COUNT
    with raises(nnc.RankError, r"rank 0 has comm_allreduce\(\) of float32 \[2\], but .*\[3\]"):
        cmd.comm_allreduce()(nnc.zeros(2 + RANK, device=DEVICE))
    with raises(nnc.ParameterError, f"root must be below the number of ranks, {COUNT}"):
        cmd.comm_reduce(COUNT)(term(0))


@check
def collectives_in_graphs_have_gradients_and_are_never_folded():
    g = nnc.Graph()
    w, x = g.parameter("w", term(RANK)), g.input("x", (8, 9))
    y = g.output("y", g.add(cmd.mul(), [g.add(cmd.comm_broadcast(), [w]), x]))
    loss = g.output("sum", g.add(cmd.comm_allreduce(), [y]))
    g.output("dw", *g.backward(loss, [w]))
    plan, everyone = g.compile(DEVICE), sum(map(term, range(COUNT)))
    for scale in (1, 2):
        found = plan.run({"x": term(RANK)})
        assert_array_equal(host(found["sum"]), scale * term(0) * everyone)
        assert_array_equal(host(found["dw"]), COUNT * everyone * (RANK == 0))
        if RANK == 0:
            g.assign("w", 2 * term(0))


@check
def ranks_divide_the_cores_and_gpus_of_their_host():
    assert nnc.get_num_threads() == max(threads.usable_cores() // COUNT, 1)
    if DEVICE == "cuda":
        gpus = nnc.devices()[1:]
        plan = network(entropy).minimize("loss", cmd.sgd(0.1), data_parallel=True).compile("cuda")
        assert plan.device == gpus[RANK % len(gpus)]


if __name__ == "__main__":
    if library := os.environ.get("NNC_TEST_EMULATOR"):
        from tests.cuda import emulation

        emulation.install(library)
    for each in checks:
        each()
    print("passed")
