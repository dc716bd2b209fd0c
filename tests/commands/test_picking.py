"""Known answers of the commands that pick, place or mark by index."""

import numpy as np
import pytest

import nnc
from nnc import cmd

pytestmark = pytest.mark.one_isa


def test_one_hot_is_float32_without_values(target):
    marks = target.compute(cmd.one_hot(3), np.array([2, -3, 3]))
    assert marks.dtype == np.float32
    assert marks.tolist() == [[0, 0, 1], [1, 0, 0], [0, 0, 0]]


def test_top_k_ranks_nan_highest_and_int64_exactly(target):
    def best(values, **params):
        return target.execute(cmd.top_k(3, **params), [target.tensor(values)])[1].tolist()

    floats = np.array([1, np.nan, np.inf, -0.0, 0, np.nan])
    assert best(floats) == [1, 5, 2]
    assert best(floats, largest=False) == [3, 4, 0]
    assert best(2**62 + np.array([1, 3, 0, 2])) == [1, 3, 0]


def test_sums_of_many_small_terms_do_not_stall(target):
    """In float32, 2^24 + 1 is 2^24."""
    x, ones, start = np.array([2**24], "f"), np.ones(1000, "f"), np.zeros(1000, int)
    scatter = cmd.scatter_elements(reduction="add")
    assert target.compute(scatter, x, start, ones).tolist() == [2**24 + 1000]
    assert target.compute(cmd.cumsum(0), np.append(x, ones))[-1] == 2**24 + 1000


@pytest.mark.parametrize(
    ("command", "leading"), [(cmd.gather_elements(), 2), (cmd.gather_nd(), 2), (cmd.top_k(1), 4)]
)
def test_a_backward_refuses_a_bad_index_and_writes_nothing(command, leading, target):
    dx, dy = target.tensor(np.ones(3, "f")), np.ones((1,) * (command.name != "gather_nd"), "f")
    inputs = [target.tensor(dy), *[None] * (leading - 1), target.tensor([3])]
    with pytest.raises(nnc.BoundsError):
        target.execute(command.backward, inputs, [dx])
    assert dx.tolist() == [1, 1, 1]
