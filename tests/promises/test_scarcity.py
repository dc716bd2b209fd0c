"""Memory and disk that really run out, and a real kill, each in a process of its own."""

import sys

import pytest

from tests.formats.test_refusals import EXCESSES
from tests.promises.process import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")

PRELUDE = """
import os, resource, signal, threading, time
import numpy as np
import nnc
from nnc import cmd

def leave_room(nbytes):
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + nbytes, resource.RLIM_INFINITY))

def outcome(action):
    try:
        action()
    except nnc.Error as error:
        return type(error).__name__
    return "done"

def filled(value):
    g = nnc.Graph()
    g.parameter("w", np.full(2**16 + value, value, np.float32))
    return g
"""


def run(code):
    return run_python(PRELUDE + code).split()


def test_files_past_the_limits_are_refused_in_little_memory(tmp_path):
    for index, (text, _) in enumerate(EXCESSES.values()):
        (tmp_path / f"{index}.yaml").write_text(text)
    printed = run(f"""
leave_room(256 << 20)
for entry in os.scandir({str(tmp_path)!r}):
    print(outcome(lambda: nnc.load(entry.path)))
""")
    assert printed == ["FileError"] * len(EXCESSES)


def test_allocations_that_fail_are_errors_and_leave_the_library_usable(tmp_path):
    (tmp_path / "g.yaml").write_text("{nnc: 1, parameters: {w: {shape: 999999999, init: normal}}}")
    printed = run(f"""
one = nnc.full(1, -1)
column, row = one.view((2**15, 1), strides=(0, 0)), one.view((1, 2**15), strides=(0, 0))
g = nnc.Graph()
outer = g.add(cmd.gemm(), [g.input("a", ("n", 1)), g.input("b", (1, "n"))])
g.output("y", g.add(cmd.reduce_sum(), [g.add(cmd.softmax(), [outer])]))
plan, square = g.compile(), one.view((2**15, 2**15), strides=(0, 0))
leave_room(512 << 20)
print(outcome(lambda: nnc.zeros(2**30)))
print(outcome(square.contiguous))
print(outcome(lambda: g.parameter("w", square)))
print(outcome(lambda: cmd.add()(column, row)))
print(outcome(lambda: plan.run({{"a": column, "b": row}})))
print(outcome(lambda: nnc.load({str(tmp_path / "g.yaml")!r})))
print(plan.run({{"a": column[:2], "b": row[:, :2]}})["y"].item())
""")
    assert printed == [*["OutOfMemoryError"] * 6, "2.0"]


def test_native_code_reports_the_memory_that_it_cannot_get():
    printed = run("""
x, y = nnc.full(4, 1), nnc.zeros(4)
relu = lambda: nnc.cmd_exec(cmd.relu(), [x], [y])
worker = threading.Thread(target=relu)  # prepares the call, but with its own working memory
worker.start()
worker.join()
leave_room(0)
hoard = []
try:
    while True:
        hoard.append(bytearray(2**20))
except MemoryError:
    print(outcome(relu))
leave_room(2**40)
print(outcome(relu))
""")
    assert printed == ["OutOfMemoryError", "done"]


def test_threads_that_cannot_start_leave_their_work_to_the_others():
    printed = run("""
x = nnc.full(2**20, 1)
nnc.set_num_threads(1)
cmd.reduce_sum()(x)
leave_room(6 << 20)
nnc.set_num_threads(64)
print(cmd.reduce_sum()(x).item())
""")
    assert printed == [f"{2**20}.0"]


def test_a_save_that_the_disk_refuses_keeps_the_earlier_pair(tmp_path):
    printed = run(f"""
os.chdir({str(tmp_path)!r})
filled(1).save("m.yaml")
resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
print(outcome(lambda: filled(2).save("m.yaml")), *sorted(os.listdir()))
print(nnc.load("m.yaml").parameters["w"][-1].item())
""")
    assert printed == ["FileError", "m.safetensors", "m.yaml", "1.0"]


def test_a_kill_during_saves_leaves_a_pair(tmp_path):
    printed = run(f"""
os.chdir({str(tmp_path)!r})
filled(0).save("m.yaml")
for trial in range(12):
    if (child := os.fork()) == 0:
        for value in range(10**4):
            filled(value).save("m.yaml")
        os._exit(0)
    time.sleep(0.02 + 0.003 * trial)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    w = nnc.load("m.yaml").parameters["w"].numpy()
    print((w == w.size - 2**16).all())
""")
    assert printed == ["True"] * 12
