"""What makes eager code fast: remembered arguments, and blocks of memory that are used again."""

import tracemalloc

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.native import calls

MEGABYTE = 1 << 20


def test_only_the_same_plain_values_share_a_key():
    values = [1, True, 1.0, "1", 0.0, -0.0, None, ..., (1,), [1], ((1,),), (), slice(1), {"1": 1}]
    values += [slice(1, None), ("a", "b"), ("ab",), (1, (2,), 3), (1, (2, 3))]
    keys = list(map(calls.plain_key, values))
    assert len({*keys, None}) == len(values) + 1
    endless = []
    endless.append(endless)
    others = [2**64, np.int64(1), (object(),), slice(nnc.tensor(1)), endless, [0] * 99, "\ud800"]
    assert list(map(calls.plain_key, others)) == [None] * len(others)


def test_a_remembered_argument_does_not_stand_for_an_equal_one():
    x, stop = nnc.tensor([1, 2, 3]), nnc.tensor(1)
    assert x[:1].tolist() == x[:stop].tolist() == [1]
    stop += 1
    assert x[:stop].tolist() == [1, 2]
    with pytest.raises(nnc.ShapeError, match="whole number"):
        x[:1.0]
    assert cmd.scalar_mul(0.0) is not cmd.scalar_mul(-0.0)


def test_a_cached_call_still_reports_failures_and_stages_overlaps():
    x = nnc.tensor([1.0, 2, 3, 4])
    assert x[nnc.tensor([3])].tolist() == [4]
    with pytest.raises(nnc.BoundsError, match=r"index_select: .* found 4"):
        x[nnc.tensor([4])]
    nnc.cmd_exec(cmd.neg(), [x[:3]], [nnc.zeros(3)])
    nnc.cmd_exec(cmd.neg(), [x[:3]], [x[1:]])
    assert x.tolist() == [1, -1, -2, -3]


@pytest.fixture
def traced_megabytes():
    nnc.release_memory()
    tracemalloc.start()
    yield lambda: [size / MEGABYTE for size in tracemalloc.get_traced_memory()]
    tracemalloc.stop()


def test_a_result_is_used_again_only_once_nothing_can_read_it():
    x = nnc.zeros(MEGABYTE // 4)
    array = (x + 1)[::2].numpy()
    address = (x + 2).address
    assert (x + 3).address == address
    assert (array == 1).all()


def test_spare_blocks_are_bounded_and_released(traced_megabytes):
    x = nnc.zeros(()).expand(MEGABYTE)
    for size in range(MEGABYTE - 40, MEGABYTE):
        assert (x[:size] + 1).nbytes > 3 * MEGABYTE
    held, peak = traced_megabytes()
    nnc.release_memory()
    assert held - traced_megabytes()[0] > 3
    assert peak < 12
