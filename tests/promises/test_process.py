"""The process is the user's: nnc gives memory back, and leaves its settings as they were."""

import gc
import threading

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.scratch import ScratchPool
from nnc.core.collector import collector_paused
from tests.promises.process import run_python


def kept(pool, sizes):
    """The sizes of the blocks that the pool hands to runs of these sizes, all at once."""
    taken = [pool.take(size, "cpu") for size in sizes]
    for each in taken:
        pool.give_back(*each)
    return sorted(block.nbytes for block, _ in taken)


def test_large_blocks_go_once_runs_have_stopped_needing_them():
    pool = ScratchPool()
    kept(pool, [1 << 20] * 4)
    assert kept(pool, [64] * 4) == [1 << 20] * 4
    for _ in range(130):
        kept(pool, [64])
    assert kept(pool, [64] * 4) == [64] * 4


def test_a_block_stays_while_some_runs_need_it():
    pool = ScratchPool()
    found = [kept(pool, [64 if run % 50 else 1 << 20]) for run in range(500)]
    assert found == [[1 << 20]] * 500


def test_release_memory_frees_spare_blocks():
    pool = ScratchPool()
    kept(pool, [1 << 20])
    nnc.release_memory()
    assert kept(pool, [64]) == [64]


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_ends_as_it_began(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(KeyboardInterrupt), collector_paused(), collector_paused():
            raise KeyboardInterrupt
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_the_collector_is_left_alone_while_there_are_other_threads(monkeypatch):
    g, switched = nnc.Graph(), []
    g.output("y", g.add(cmd.relu(), [g.input("x", ("n",))]))
    monkeypatch.setattr(gc, "disable", lambda: switched.append(True))
    thread = threading.Thread(target=lambda: g.compile().run({"x": np.ones(3, np.float32)}))
    thread.start()
    thread.join()
    assert not switched


def test_a_fork_waits_for_an_import_in_another_thread(tmp_path):
    (tmp_path / "slow.py").write_text("import __main__, time; __main__.begun.set(); time.sleep(.2)")
    printed = run_python(f"""
        import os, signal, sys, threading
        from nnc.core import lazy

        sys.path.append({str(tmp_path)!r})
        begun = threading.Event()
        threading.Thread(target=lazy.import_module, args=["slow"]).start()
        begun.wait()
        if not (child := os.fork()):
            signal.alarm(10)
            lazy.import_module("slow")
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """)
    assert printed == "0"


def test_a_view_of_a_symbol_warns_of_separate_sizes():
    x = nnc.Graph().input("x", (4,))
    with pytest.warns(UserWarning, match="offset of 2"):
        assert x.view(2, 2).shape == (2,)
