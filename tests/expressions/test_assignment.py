"""Writes to tensors, and indices that are refused. Random indices have a test of their own."""

import numpy as np
import pytest

import nnc
from nnc.testing.sample_call import read
from tests.expressions.random_expressions import as_view

pytestmark = [pytest.mark.native, pytest.mark.one_isa]
SQUARE = np.arange(1, 10, dtype="float32").reshape(3, 3)


@pytest.mark.parametrize(
    "statement",
    [
        *(f"x {sign}= x.T" for sign in ("+", "-", "*", "/", "//", "%", "@")),
        "x **= 2",
        "x += x[0]",
        "x -= i",
        "x *= [1, 2, 3]",
        "x[1] += x[0]",
        "x[0] = 1",
        "x[1:] = x[:-1]",
        "x[...] = x.T",
        "x[0] = x[None, None, 1]",
        "x[x > 4] = 0",
        "x[x > 4] += 1",
        "x[x[:, 0] > 1] = x[0, 0]",
        "x[:, x[0] > 1] = [[7], [8], [9]]",
        "x[i] = x",
        "x[i, i] = i",
        "x[[0, 0], [1, 1]] = [5, 6]",
        "x[[]] = 1",
        "i[i] = i[::-1]",
        "i[0] = 1.7",
        "i //= -2",
    ],
)
def test_as_in_numpy(target, statement):
    arrays = {"x": SQUARE.copy(), "i": np.array([2, 0, 1])}
    tensors = {name: as_view(array, target.device) for name, array in arrays.items()}
    exec(statement, {**arrays})
    exec(statement, {**tensors})
    for name, array in arrays.items():
        np.testing.assert_array_equal(read(tensors[name]), array, strict=True)


@pytest.mark.parametrize(
    ("statement", "kind", "pattern"),
    [
        ("x.read_only()[0] = 1", nnc.OperandError, "read-only"),
        ("x = x.read_only(); x += x", nnc.OperandError, "read-only"),
        ("x = x[0].expand(2, 3); x += 1", nnc.OperandError, "overlaps itself"),
        ("x[[0, 3]] = 0", nnc.BoundsError, "found 3"),
        ("x[[0, 1], [0, -4]] = 0", nnc.BoundsError, "found -4"),
        ("x[x[0, :2] > 0] = 0", nnc.BoundsError, r"mask of shape \[2\]"),
        ("x[[0], [0], [0]]", nnc.BoundsError, "too many"),
        ("x[x > 4] = [1, 2]", nnc.ShapeError, r"shape \[2\] to elements of shape \[5\]"),
        ("x[0] += x", nnc.ShapeError, r"write `x = x \+ y`"),
        ("x[[0, 1], [0, 1, 2]]", nnc.ShapeError, "do not broadcast"),
        ("x[x[0]]", nnc.DTypeError, "integers or bools"),
        ("x[[0.5]]", nnc.DTypeError, "integers or bools"),
        ("i = x.astype('int32'); i /= 2", nnc.DTypeError, "result of float32"),
        ("x[0] = s", nnc.GraphError, "with a symbol"),
        ("x[: s.shape[0]] = 1", nnc.GraphError, "with the named size n"),
        ("s[0] = 1", nnc.GraphError, "written once"),
    ],
)
def test_a_refusal_changes_nothing(target, statement, kind, pattern):
    x = target.tensor(SQUARE)
    with pytest.raises(kind, match=pattern):
        exec(statement, {"x": x, "s": nnc.Graph().input("s", ("n",))})
    np.testing.assert_array_equal(read(x), SQUARE)


def test_beside_a_symbol_the_name_is_rebound():
    x = symbol = nnc.Graph().input("x", (3,))
    total = zeros = nnc.zeros(3)
    x += 1
    total += x
    assert (x is symbol, type(total), zeros.tolist()) == (False, nnc.Symbol, [0, 0, 0])
