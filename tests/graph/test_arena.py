import itertools

import numpy as np
import pytest

from nnc.compiler.arena import Block, place
from nnc.core.storage import ALIGNMENT, aligned


@pytest.mark.parametrize("seed", range(20))
def test_live_blocks_never_overlap_and_the_arena_is_near_their_peak(seed):
    rng = np.random.default_rng(seed)
    firsts = rng.integers(0, 100, 150).tolist()
    blocks = [
        Block(int(2 ** rng.uniform(0, 20)) - 1, first, first + int(rng.exponential(1 + seed)))
        for first in firsts
    ]
    size = place(blocks)
    for a, b in itertools.combinations(blocks, 2):
        if a.nbytes and b.nbytes and a.first <= b.last and b.first <= a.last:
            assert a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset
    assert all(b.offset % ALIGNMENT == 0 and b.offset + b.nbytes <= size for b in blocks)
    peak = max(sum(aligned(b.nbytes) for b in blocks if b.first <= t <= b.last) for t in firsts)
    assert peak <= size <= 1.15 * peak


def test_no_blocks_need_no_memory():
    assert place([]) == place([Block(0, 0, 5)]) == 0


def test_a_crowd_of_blocks_never_overlaps():
    rng = np.random.default_rng(0)
    lives = np.sort(rng.integers(0, 40, (1500, 2)))
    blocks = [Block(int(rng.integers(1, 2000)), *life) for life in lives.tolist()]
    size = place(blocks)
    for step in range(40):
        live = sorted((b.offset, b.nbytes) for b in blocks if b.first <= step <= b.last)
        starts, sizes = np.transpose([*live, (size, 0)])
        assert (starts[:-1] + sizes[:-1] <= starts[1:]).all()
