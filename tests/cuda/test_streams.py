"""Streams and signals. The emulator runs queued work as late as it may."""

import threading

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.cuda.process import emulated_only
from tests.manual import run_examples
from tests.targets import CUDA, read

DOUBLE = cmd.scalar_mul(2)


@emulated_only
def test_a_call_only_queues():
    stream = nnc.Stream()
    DOUBLE(nnc.zeros(4, device="cuda"), stream=stream)
    signal = stream.signal()
    assert not signal.done
    signal.synchronize()
    assert signal.done


def test_a_signal_orders_two_streams():
    first, second, x = nnc.Stream(), nnc.Stream(), nnc.full(1000, 1, device="cuda")
    for _ in range(10):
        nnc.cmd_exec(DOUBLE, [x], [x], stream=second)
        first.wait(second.signal())
        nnc.cmd_exec(cmd.add(), [x, x[:1]], [x], stream=first)
        second.wait(first.signal())
    total = cmd.reduce_sum()(x, stream=second)
    second.synchronize()
    assert total.item() == 1000 * 4**10


def test_a_call_without_a_stream_waits_for_all():
    y = nnc.full(4, 1, device="cuda")
    for stream in [nnc.Stream() for _ in range(3)]:
        y = DOUBLE(DOUBLE(y, stream=stream))
    assert y.tolist() == [64] * 4


def test_queued_work_keeps_its_memory():
    stream, other = nnc.Stream(), nnc.Stream()
    x = nnc.full(777, 3, device="cuda")
    y = DOUBLE(x, stream=stream)
    del x
    with other:
        nnc.cmd_exec(cmd.set(9), [], [nnc.empty(777, device="cuda")], stream=other)
    assert set(y.tolist()) == {6}


def test_finished_work_lets_go_of_its_memory():
    with nnc.Stream() as stream:
        address = DOUBLE(nnc.empty(778, device="cuda"), stream=stream).address
    again = [nnc.empty(778, device="cuda") for _ in range(2)]
    assert address in [tensor.address for tensor in again]


def test_a_dropped_stream_finishes_its_work():
    assert DOUBLE(nnc.full(4, 1, device="cuda"), stream=nnc.Stream()).tolist() == [2] * 4


def test_one_plan_on_several_streams_and_threads():
    rng, graph = np.random.default_rng(0), nnc.Graph()
    h = graph.input("x", ("batch", 16))
    for layer in range(3):
        weights = graph.parameter(f"w{layer}", rng.standard_normal((16, 16), "f"))
        h = graph.add(cmd.tanh(), [graph.add(cmd.gemm(), [h, weights])])
    graph.output("y", h)
    plan, batches = (
        CUDA.compile(graph),
        [CUDA.tensor(rng.standard_normal((5, 16), "f")) for _ in range(8)],
    )
    expected, found = [read(plan.run({"x": x})["y"]) for x in batches], {}

    def work(name, stream):
        found[name] = [plan.run({"x": x}, stream=stream)["y"] for x in batches]

    shared = nnc.Stream()
    streams = [None, None, shared, shared, nnc.Stream()]
    threads = [threading.Thread(target=work, args=pair) for pair in enumerate(streams)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for name in range(len(streams)):
        np.testing.assert_array_equal(list(map(read, found[name])), expected)


def test_bad_streams():
    with pytest.raises(nnc.DeviceError, match="the stream is on cuda:0, but the work is on cpu"):
        DOUBLE(nnc.zeros(1), stream=nnc.Stream())
    with pytest.raises(nnc.DeviceError, match="expected a signal"):
        nnc.Stream().wait(nnc.Stream())


def test_the_manuals_examples():
    run_examples("docs/cuda.md", only="python")
