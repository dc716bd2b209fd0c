"""A process ends without a word, in whatever order the interpreter lets go of things."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

from nnc.backends.base import on_new_implementation
from tests.promises.process import PATIENCE_SECONDS

# Everything that has a finaliser or a weak reference, in a cycle.
LIVE_OBJECTS = """
import builtins, os, sys
import numpy as np, nnc

g = nnc.Graph()
y = g.add(nnc.cmd.gemm(), [g.input("x", ("batch", 2)), g.parameter("w", np.ones((2, 2), "f"))])
loss = g.output("loss", g.add(nnc.cmd.reduce_mean(), [y]))
plans = [g.compile(device), g.minimize(loss, nnc.cmd.sgd(0.1)).compile(device)]
x, stream = nnc.zeros((3, 2), device=device), nnc.Stream(device)
live = [plans, plans[1].run({"x": x}), plans[0].run({"x": x}, stream=stream), stream.signal()]
live += [stream, x.__dlpack__(), np.from_dlpack(x.to("cpu")), nnc.from_dlpack(np.ones(2)), live]
del g, y, loss, plans, x, stream
"""
ENDINGS = [
    "",
    "sys.kept = sys.modules['nnc.backends.base']",
    "sys.kept = vars(sys.modules['nnc.backends.base'])",
    "sys.kept = live",
    "builtins.kept = live",
    "os.register_at_fork(before=live.copy)",
    "for name in [name for name in sys.modules if name.startswith('nnc')]: del sys.modules[name]",
]


@pytest.mark.parametrize("ending", ENDINGS)
def test_nothing_is_printed_at_exit(ending):
    finished = subprocess.run(
        [sys.executable, "-c", f"device = 'cpu'{LIVE_OBJECTS}{ending}"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert (finished.returncode, finished.stderr) == (0, "")


def test_an_object_may_be_collected_together_with_its_class(monkeypatch):
    """As a plan is at exit."""

    class Cache:
        def forget(self):
            pass

    cache, complaints = Cache(), []
    cache.itself = cache
    on_new_implementation(cache.forget)
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)
    alive = weakref.ref(cache)
    del Cache, cache
    gc.collect()
    assert (alive(), complaints) == (None, [])
