"""A linear layer's gradients skip rows of zeros on the CPU, and come out as if they had not."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends import cpu

# Rows, input features and output features.
SHAPES = {
    "one block": (70, 64, 80),
    "several blocks of the depth": (1100, 200, 70),
    "a copied x": (600, 96, 400),
    "split sums for dw": (9001, 64, 65),
    "split sums for dx": (66, 70, 9000),
    "a w that is packed whole": (1700, 67, 64),
}
# Which of so many rows have a gradient.
PATTERNS = {
    "all": lambda rows: rows >= 0,
    "none": lambda rows: rows < 0,
    "the last": lambda rows: rows == rows[-1],
    "padded sentences": lambda rows: rows % 64 < 5 + rows // 64 * 7 % 59,
    "every other": lambda rows: rows % 2 == 1,
    "the first half": lambda rows: 2 * rows < rows.size,
}
ISAS = pytest.mark.parametrize("isa", cpu.available_isas())


def operands(shape, pattern, dtype="float32"):
    (rows, inputs, outputs), rng = shape, np.random.default_rng(0)
    shapes = (rows, outputs), (rows, inputs), (inputs, outputs)
    dy, x, w = (rng.integers(-4, 5, each).astype(dtype) for each in shapes)
    return dy * PATTERNS[pattern](np.arange(rows))[:, None], x, w


def gradients(dy, x, w, isa, transposed=False):
    """The outputs start as NaN, so that a row which is left out shows."""
    w = np.ascontiguousarray(w.T) if transposed else w
    dx, dw = (nnc.from_numpy(np.full_like(each, np.nan)) for each in (x, w))
    command = cmd.gemm(transpose_b=transposed).backward
    nnc.cmd_exec(command, [dy, x, w], [dx, dw], backend=f"cpu:{isa}")
    return dx.numpy(), dw.numpy().T if transposed else dw.numpy()


@ISAS
@pytest.mark.parametrize("name", SHAPES)
def test_sums_are_exact(name, isa):
    for index, pattern in enumerate(PATTERNS):
        dy, x, w = operands(SHAPES[name], pattern, "float64" if index == 4 else "float32")
        for transposed in (False, True):
            dx, dw = gradients(dy, x, w, isa, transposed)
            np.testing.assert_array_equal(dx, dy @ w.T, pattern)
            np.testing.assert_array_equal(dw, x.T @ dy, pattern)


@ISAS
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(3), ids=["dy", "x", "w"])
def test_what_is_not_finite_spreads_through_zeros(operand, bad, isa):
    dy, x, w = arrays = operands((150, 70, 67), "the first half")
    arrays[operand][-2, -1] = bad
    with np.errstate(invalid="ignore"):
        expected = np.einsum("ro,io->ri", dy, w), np.einsum("ri,ro->io", x, dy)
    for found, wanted in zip(gradients(dy, x, w, isa), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


@ISAS
@pytest.mark.parametrize("name", SHAPES)
def test_skipping_changes_no_bit(name, isa, set_threads):
    """Where x is zero, a row of dy adds nothing to dw whether it is skipped or not."""
    dy, x, w = (each / 7 for each in operands(SHAPES[name], "padded sentences"))
    is_kept = dy.any(1)
    x[~is_kept] = 0
    set_threads(1)
    whole_dx, whole_dw = gradients(np.where(is_kept[:, None], dy, np.float32(1)), x, w, isa)
    set_threads(3)
    dx, dw = gradients(dy, x, w, isa)
    assert dw.tobytes() == whole_dw.tobytes()
    assert dx[is_kept].tobytes() == whole_dx[is_kept].tobytes()


def test_rows_may_be_strided_and_in_batches():
    dy, x, w = operands((4 * 50, 140, 130), "padded sentences")
    dy, x, w = dy.reshape(4, 50, 130)[..., :65], x.reshape(4, 50, 140)[..., 70:], w[:70, :65]
    for rows in (slice(None), slice(None, None, -1), slice(40)):
        dx, dw = gradients(dy[:, rows], x[:, rows], w, cpu.available_isas()[-1])
        np.testing.assert_array_equal(dx, dy[:, rows] @ w.T)
        np.testing.assert_array_equal(dw, np.einsum("bri,bro->io", x[:, rows], dy[:, rows]))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("operand", range(3), ids=["dy", "x", "w"])
def test_operands_may_be_broadcast(operand, axis):
    arrays = list(operands((90, 80, 70), "the last"))
    arrays[operand] = np.broadcast_to(arrays[operand].take([0], axis), arrays[operand].shape)
    dy, x, w = arrays
    dx, dw = nnc.cmd_exec(cmd.gemm().backward, arrays)[:2]
    np.testing.assert_array_equal(dx.numpy(), dy @ w.T)
    np.testing.assert_array_equal(dw.numpy(), x.T @ dy)
