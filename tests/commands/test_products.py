"""Each way in which the CPU planner can cut up a product gives the same sums."""

import numpy as np
import pytest

from nnc import cmd
from nnc.backends import cpu

# Rows, columns and depth.
SHAPES = {
    "short splits with a remainder": (37, 43, 3079),
    "splits of a B that is read in place": (5, 1100, 1543),
    "splits of one row": (1, 300, 1601),
    "panels that threads do not divide": (163, 448, 530),
    "a tall block": (1700, 200, 20),
    "a compact B in place": (14, 32, 700),
    "a shallow B": (60, 640, 24),
    "blocks in the first-level cache": (15, 333, 301),
    "a shallow B that is packed whole": (200, 90, 31),
    "narrow panels and a depth with a remainder": (47, 109, 203),
    "steps of A a page apart": (1024, 130, 70),
    "several blocks of a transposed A": (700, 100, 530),
    "inner products": (130, 7, 450),
}


@pytest.mark.parametrize("isa", cpu.available_isas())
@pytest.mark.parametrize("name", SHAPES)
def test_exact_sums_and_same_bits_for_any_threads(name, isa, set_threads):
    (m, n, k), rng, backend = SHAPES[name], np.random.default_rng(0), f"cpu:{isa}"
    a, b, bias = (rng.integers(-8, 9, shape).astype("float32") for shape in ((m, k), (k, n), n))
    expected, gemm = a @ b + bias, cmd.gemm()
    for left, right in ((a, b), (np.asfortranarray(a), b), (a, np.asfortranarray(b))):
        np.testing.assert_array_equal(gemm(left, right, bias, backend=backend).numpy(), expected)
        rounded = set()
        for threads in (1, 3):
            set_threads(threads)
            rounded.add(gemm(left / 7, right, backend=backend).numpy().tobytes())
        assert len(rounded) == 1
