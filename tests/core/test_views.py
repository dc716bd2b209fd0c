"""Views, checked against NumPy, and overlap, checked against a list of every element's place."""

import math
import random

import numpy as np
import pytest

import nnc
from nnc.core.layout import Layout


def numbered(*shape):
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def random_index(rng, shape):
    def bound(size):
        return rng.choice([None, None, rng.randint(-size - 2, size + 2)])

    entries = [
        rng.randrange(-size, size)
        if size and rng.random() < 0.2
        else slice(bound(size), bound(size), rng.choice([None, 1, -1, 2, -3]))
        for size in shape
    ]
    start = rng.randint(0, len(entries))
    entries[start : start + rng.randint(0, 2)] = [...]
    if rng.random() < 0.3:
        entries.insert(rng.randint(0, len(entries)), None)
    return tuple(entries)


def random_factors(rng, count):
    factors = [1] * rng.randint(0, 1)
    while count > 1:
        factors.append(rng.choice([n for n in range(2, count + 1) if count % n == 0]))
        count //= factors[-1]
    return rng.sample(factors, len(factors))


def random_layout(rng, dtype):
    shape = tuple(rng.randint(0, 4) for _ in range(rng.randint(0, 3)))
    return Layout(shape, tuple(rng.randint(-9, 9) for _ in shape), nnc.DType(dtype))


def places(layout):
    return [int(np.dot(index, layout.strides)) for index in np.ndindex(layout.shape)]


def assert_same_view(tensor, array):
    assert tensor.shape == array.shape
    assert tensor.tolist() == array.tolist()
    assert tensor.is_contiguous == array.flags.c_contiguous
    assert array.size == 0 or tensor.address == array.ctypes.data


def test_chains_of_slices_and_permutations():
    rng = random.Random(0)
    for _ in range(500):
        array = numbered(4, 5, 3, 6)
        tensor = nnc.from_numpy(array)
        for _ in range(3):
            index = random_index(rng, array.shape)
            axes = rng.sample(range(array[index].ndim), array[index].ndim)
            tensor, array = tensor[index].permute(*axes), array[index].transpose(axes)
            assert_same_view(tensor, array)


def test_reshape_is_a_view_exactly_when_numpy_finds_one():
    rng, outcomes = random.Random(1), set()
    for _ in range(2000):
        array = numbered(4, 6, 2, 3)[random_index(rng, (4, 6, 2, 3))]
        if rng.random() < 0.3:
            array = array.T
        shape = random_factors(rng, array.size) if array.size else [3, 0]
        expected = array.reshape(shape)
        is_view = array.size == 0 or np.shares_memory(expected, array)
        outcomes.add(is_view)
        if is_view:
            assert_same_view(nnc.from_numpy(array).reshape(shape), expected)
        else:
            with pytest.raises(nnc.ShapeError, match=r"call contiguous\(\) first"):
                nnc.from_numpy(array).reshape(shape)
    assert outcomes == {True, False}


def test_reshape_fills_in_one_size():
    assert nnc.zeros((2, 6)).reshape(3, -1, 2).shape == (3, 2, 2)
    assert nnc.zeros((0, 6)).reshape(-1, 2).shape == (0, 2)


def test_view_by_offset_and_strides():
    a = nnc.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
    assert a.view((2, 2), offset=1, strides=(4, 1)).tolist() == [[2, 3], [6, 7]]
    assert a.view((2, 2), offset=1).tolist() == [[2, 3], [4, 5]]
    assert a.view((2, 2), offset=(0, 2)).tolist() == [[3, 4], [7, 8]]
    assert a.view((2, 3), offset=7, strides=(0, -2)).tolist() == [[8, 6, 4]] * 2
    # Offsets count from the view's own first element, and may reach all of the storage.
    assert (a[1].offset, a[1].view(2, offset=-3).offset) == (4, 1)


def test_a_view_is_refused_exactly_when_it_leaves_its_storage():
    rng, storage = random.Random(2), nnc.tensor(np.arange(20))
    for _ in range(1000):
        layout, offset = random_layout(rng, "int64"), rng.randint(0, 20)
        elements = [offset + place for place in places(layout)]
        if all(0 <= element < 20 for element in elements):
            view = storage.view(layout.shape, offset, layout.strides)
            assert view.numpy().ravel().tolist() == elements
        else:
            with pytest.raises(nnc.ShapeError, match="of a storage of 20"):
                storage.view(layout.shape, offset, layout.strides)


def test_a_view_keeps_its_storage_alive():
    view = nnc.tensor(np.arange(1_000_000))[::-1][:2]
    assert view.tolist() == [999_999, 999_998]


def test_views_of_a_read_only_tensor_stay_read_only():
    tensor = nnc.zeros((2, 2)).read_only()
    for view in (tensor[0], tensor.view(4), tensor.reshape(4), tensor.permute(1, 0)):
        assert not view.writable
        assert not view.numpy().flags.writeable
    assert tensor.copy().writable


def test_overlap_with_itself_is_exact():
    rng = random.Random(3)
    for _ in range(3000):
        layout = random_layout(rng, "float32")
        assert layout.overlaps_itself() == (len(set(places(layout))) < layout.size), layout


def test_overlap_of_two_layouts_is_exact():
    def occupied(layout, start):
        width = layout.dtype.itemsize
        return {start + place * width + byte for place in places(layout) for byte in range(width)}

    rng = random.Random(4)
    for _ in range(2000):
        a, b = (random_layout(rng, rng.choice(["int8", "float32", "int64"])) for _ in range(2))
        distance = rng.randint(-40, 40)
        assert a.overlaps(b, distance) == bool(occupied(a, 0) & occupied(b, distance))


@pytest.mark.parametrize(
    ("make", "kind", "pattern"),
    [
        (lambda a: a[2], nnc.BoundsError, "index 2 is out of range for an axis of size 2"),
        (lambda a: a[0, -4], nnc.BoundsError, "index -4"),
        (lambda a: a[0, 0, 0], nnc.BoundsError, "too many for rank 2"),
        (lambda a: a[..., ...], nnc.ShapeError, "one ellipsis"),
        (lambda a: a[::0], nnc.ShapeError, "step must not be 0"),
        (lambda a: a[1.0], nnc.ShapeError, "must be a whole number"),
        (lambda a: a[True], nnc.ShapeError, "whole number"),
        (lambda a: a[(None,) * 7], nnc.ShapeError, "at most 8"),
        (lambda a: a.reshape(4), nnc.ShapeError, r"cannot reshape \[2, 3\] to \[4\]"),
        (lambda a: a.reshape(-1, -1), nnc.ShapeError, "cannot reshape"),
        (lambda a: a.reshape(-1, 0), nnc.ShapeError, "cannot reshape"),
        (lambda a: a.permute(0, 0), nnc.ShapeError, "twice"),
        (lambda a: a.permute(0), nnc.ShapeError, "all 2 axes"),
        (lambda a: a.view(2, strides=(1, 1)), nnc.ShapeError, "do not match"),
        (lambda a: a.view(2, offset=(1,)), nnc.ShapeError, "one index for each"),
        (lambda a: a.view(1, strides=2**62), nnc.ShapeError, "too large"),
        (lambda a: a.view(2, offset=2**63), nnc.ShapeError, "storage of 6"),
    ],
)
def test_refusals(make, kind, pattern):
    with pytest.raises(kind, match=pattern):
        make(nnc.zeros((2, 3)))


def test_a_view_written_as_for_pytorch_keeps_its_meaning_and_warns():
    x = nnc.tensor(numbered(8))
    with pytest.warns(UserWarning, match=r"shape \[2\] at an offset of 2.*reshape\(2, 2\)") as said:
        assert x.view(2, 2).tolist() == [2, 3]
    assert said[0].filename == __file__
    with pytest.warns(UserWarning, match=r"reshape\(2, 2, 2\)"):
        assert x.view(np.int64(2), 2, 2).tolist() == [2, 4]
    with pytest.warns(UserWarning, match=r"reshape\(-1, 4\)"), pytest.raises(nnc.ShapeError):
        x.view(-1, 4)
    # The suite turns any warning from these into an error.
    for unambiguous in (x.view(2, offset=2), x.view((2,), 2), x.view(2, 2, (1,)), x.view(2, (2,))):
        assert unambiguous.tolist() == [2, 3]
