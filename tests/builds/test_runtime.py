"""The thread pool under ThreadSanitizer, and the runtime on a system that has only POSIX."""

import subprocess
from pathlib import Path

import pytest

from nnc.native import sources
from tests.builds.sanitizers import steady_addresses
from tests.promises.process import PATIENCE_SECONDS, run_python

HERE = Path(__file__).parent
RUNTIME = [
    f"runtime/{name}.c"
    for name in ("control", "foreign", "libraries", "overlap", "processor", "run", "thread_pool")
]
RACES = ["-D_GNU_SOURCE", "-fsanitize=thread"]


def run_pool(folder, flags, planted=""):
    """Builds pool.c and runs it. `planted` is C that goes before each source."""
    (folder / "planted.h").write_text(planted)
    command = ["cc", "-std=gnu11", "-O1", "-g1", "-pthread", "-Wall", "-Wextra", "-Werror", "-I."]
    command += [*flags, "-include", folder / "planted.h", HERE / "pool.c", *RUNTIME]
    subprocess.run([*command, "-ldl", "-o", folder / "pool"], cwd=sources.ROOT, check=True)
    command = ["env", "TSAN_OPTIONS=halt_on_error=1", *steady_addresses(), folder / "pool"]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)


def test_the_pool_has_no_race(tmp_path):
    finished = run_pool(tmp_path, RACES)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_a_join_that_orders_nothing_is_caught(tmp_path):
    fault = """
        #include <stdatomic.h>
        #undef atomic_fetch_sub
        #define atomic_fetch_sub(at, step) atomic_fetch_sub_explicit(at, step, memory_order_relaxed)
    """
    assert "ThreadSanitizer: data race" in run_pool(tmp_path, RACES, fault).stderr


def test_the_runtime_needs_only_posix(tmp_path):
    finished = run_pool(tmp_path, ["-include", HERE / "posix.h"])
    assert (finished.returncode, finished.stdout) == (0, f"{512 << 10}\n"), finished.stderr
    assert b"madvise" not in (tmp_path / "pool").read_bytes()


@pytest.mark.parametrize(("cores", "threads"), [(3, 3), (None, 1)])
def test_python_needs_only_posix(cores, threads, tmp_path):
    printed = run_python(f"""
        import os, sys
        import numpy as np

        for name in ("sched_getaffinity", "sched_setaffinity", "O_TMPFILE", "O_DIRECT"):
            vars(os).pop(name, None)
        os.cpu_count = lambda: {cores}

        def hide_linux(event, arguments):
            if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
                raise FileNotFoundError(arguments[0])

        sys.addaudithook(hide_linux)
        import nnc

        graph = nnc.Graph()
        graph.output("y", graph.add(nnc.cmd.reduce_sum(), [graph.parameter("w", np.ones(2**20))]))
        graph.save({str(tmp_path / "g.yaml")!r})
        plan = nnc.load({str(tmp_path / "g.yaml")!r}).compile()
        print(plan.run({{}})["y"].item(), nnc.get_num_threads())
    """)
    assert printed == f"{2**20}.0 {threads}"
