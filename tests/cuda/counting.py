"""Tells what a plan launches, and what the emulator has seen."""

import contextlib
import ctypes
import os
import types

import numpy as np

from benchmarks import cuda_budget
from nnc import cmd
from tests.cuda import emulation


def launches(graph, **sizes):
    """How often a run of `graph` on a GPU launches each kernel."""
    costs = cuda_budget.costs(graph.compile(optimize=False), sizes)
    return {
        name: cost.launches for name, cost in costs.items() if cost.launches and name != "upload"
    }


@contextlib.contextmanager
def counted():
    """Yields an object that afterwards has the `launches` and `waits` of the block."""
    library, seen = ctypes.CDLL(os.environ[emulation.VARIABLE]), types.SimpleNamespace()
    before = library.emulated_launches(), library.emulated_waits()
    yield seen
    seen.launches = library.emulated_launches() - before[0]
    seen.waits = library.emulated_waits() - before[1]


def floats(tensor):
    return cmd.datatype_conversion("float64")(tensor.to("cpu")).numpy()


def outputs(plan, feed):
    return {name: floats(each) for name, each in plan.run(feed).items()}


def assert_close(found, expected, tolerance):
    """`tolerance` is relative to the largest finite element. NaN must be in the same places."""
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, 0, tolerance * largest)
