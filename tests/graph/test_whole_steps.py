"""Nobody ever sees part of a step: not after an error or Ctrl-C, nor from a thread or a fork."""

import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.base import find_backend
from nnc.backends.program import Code, Program, assemble
from nnc.backends.queues import Queue
from tests.graph.helpers import batch, classifier, copies, results, same, total
from tests.promises.process import run_python
from tests.targets import REFERENCE


class Counters:
    """Parameters that each step raises by 1, and a plan that reads them all through packs."""

    def __init__(self, count=12, width=256, backend=None):
        self.graph = graph = nnc.Graph()
        x = graph.input("x", (16, width))
        self.feed = {"x": np.eye(16, width, dtype=np.float32)}
        loss = graph.constant("zero", np.zeros((), np.float32))
        for index in range(count):
            w = graph.parameter(f"w{index}", np.zeros((width, width), np.float32))
            graph.output(f"y{index}", graph.add(cmd.gemm(), [x, w]))
            loss = graph.add(cmd.add(beta=-1), [loss, total(w)])
        self.trainer = graph.minimize(loss, cmd.sgd(1))
        self.step = self.trainer.compile(outputs=[], backend=backend).run
        self.evaluation = graph.compile()

    def seen(self):
        return set(np.unique(list(results(self.evaluation, **self.feed).values())))

    def assert_whole(self):
        stored = set(np.unique(list(copies(self.graph.parameters).values())))
        assert stored == self.seen() == {self.trainer.step}


@pytest.mark.one_isa
def test_an_error_leaves_no_update(target):
    graph, factors = classifier(), [1]
    trainer = graph.minimize("loss", cmd.adam(), schedule=lambda step: factors[-1])
    plan = target.compile(trainer)
    plan.run(batch())
    before = copies({**graph.parameters, **trainer.state()})
    with pytest.raises(nnc.BoundsError):
        plan.run(batch() | {"labels": np.arange(8)})
    with pytest.raises(nnc.ShapeError):
        plan.run(batch() | {"labels": np.arange(2)})
    factors.append(float("nan"))
    with pytest.raises(nnc.ParameterError, match="factor at step 2"):
        plan.run(batch())
    assert same(copies({**graph.parameters, **trainer.state()}), before)


@pytest.mark.parametrize("backend", ["cpu", REFERENCE.backend])
def test_ctrl_c_at_any_moment_leaves_whole_steps(backend):
    counters = Counters(count=2, width=16, backend=backend)
    counters.step()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupted_at(remaining):
        def count(frame, event, argument):
            nonlocal remaining
            # Where Python gives signal handlers their turn. Closing a generator is no such call.
            if event == "c_return" or (event == "call" and frame.f_code.co_name != "<genexpr>"):
                remaining -= 1
                if remaining == 0:
                    signal.raise_signal(signal.SIGINT)

        try:
            sys.setprofile(count)
            counters.step()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return remaining <= 0

    try:
        moment = 1
        while interrupted_at(moment):
            counters.assert_whole()
            moment += 1 if backend == "cpu" else 7
    finally:
        signal.signal(signal.SIGINT, previous)
    assert 2 < counters.trainer.step < moment


@pytest.mark.parametrize("stoppable", [True, False])
def test_signals_wait_for_the_end_of_steps_that_must_not_stop(stoppable):
    count = np.zeros(1 << 18, np.float32)
    layout, turns = nnc.from_numpy(count).layout, set()
    call, one = cmd.add().resolve([layout.spec] * 2), nnc.full(count.shape, 1)
    subprogram = find_backend("cpu", "cpu").prepare(call, [layout] * 2, [layout])
    once = assemble(subprogram)
    previous = signal.signal(signal.SIGALRM, lambda *_: turns.add(count[0]))
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    try:
        # The runs grow until one is long enough to look for signals, however fast the machine is.
        for length in (2**power for power in itertools.count(10)):
            program = Program(
                Code(once.steps * length, once.operands * length),
                list,
                stoppable_steps=None if stoppable else 0,
            )
            count[:], started = 0, time.monotonic()
            turns.clear()
            program.run([0, count.ctypes.data, one.address, count.ctypes.data], Queue())
            if time.monotonic() - started > 0.25:
                break
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert any(0 < turn < length for turn in turns) == stoppable


def test_a_step_cannot_be_changed_from_inside():
    graph = classifier()

    def meddle(step):
        assert (trainer.step, trainer.state()["step"].item()) == (0, 0)
        graph.assign("fc.bias", [0, 0, 0])

    trainer = graph.minimize("loss", cmd.adam(), schedule=meddle)
    with pytest.raises(nnc.GraphError, match="inside a training step"):
        trainer.compile().run(batch())


def test_threads_take_turns_and_never_see_half_a_step(tmp_path):
    counters, finished = Counters(), threading.Event()

    def saved():
        counters.graph.save(tmp_path / "graph.yaml")
        return set(np.unique(list(copies(nnc.load(tmp_path / "graph.yaml").parameters).values())))

    def watch(look):
        while not finished.is_set():
            assert len(look()) == 1

    with ThreadPoolExecutor(6) as pool:
        watchers = [pool.submit(watch, look) for look in (counters.seen, counters.seen, saved)]
        try:
            list(pool.map(lambda _: counters.step(), range(90)))
        finally:
            finished.set()
        for watcher in watchers:
            watcher.result()
    assert counters.trainer.step == 90
    counters.assert_whole()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot fork beside threads")
def test_a_child_forked_amid_steps_has_whole_ones_and_can_go_on():
    printed = run_python("""
        import os, threading
        from tests.graph.test_whole_steps import Counters

        counters = Counters()

        def train():
            while not finished.is_set():
                counters.step()

        finished, threads = threading.Event(), [threading.Thread(target=train) for _ in range(2)]
        for thread in threads:
            thread.start()
        for _ in range(6):
            if not (child := os.fork()):
                try:
                    counters.assert_whole()
                    counters.step()
                    counters.assert_whole()
                    os._exit(0)
                finally:
                    os._exit(1)
            print(os.waitpid(child, 0)[1], end="", flush=True)
        finished.set()
    """)
    assert printed == "000000"
