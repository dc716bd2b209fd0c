"""Sharing memory with NumPy and, by DLPack, with other libraries."""

import ctypes
import weakref

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.samples.record import EVERY_DTYPE

VIEWS = {
    "dense": lambda a: a,
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, ::-2],
    "rank 0": lambda a: a[1, 2, ...],
    "empty": lambda a: a[:0],
    "broadcast": lambda a: np.broadcast_to(a[1], (2, 4)),
}
IMPORTS = pytest.mark.parametrize("to_nnc", [nnc.from_numpy, nnc.from_dlpack])
EXPORTS = pytest.mark.parametrize("to_numpy", [nnc.Tensor.numpy, np.asarray, np.from_dlpack])
READ_ONLY, IS_COPIED = 1, 2


def flags_of(capsule):
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    managed = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    return ctypes.c_uint64.from_address(managed + 24).value  # after the version and two pointers


class Legacy:
    """A producer from before DLPack 1.0."""

    def __init__(self, source):
        self.__dlpack__ = lambda: source.__dlpack__()


@IMPORTS
@EXPORTS
@pytest.mark.parametrize("view", VIEWS)
def test_round_trip_shares_memory(view, to_nnc, to_numpy):
    base = np.zeros((3, 4), np.float32)
    array = VIEWS[view](base)
    by_dlpack = to_nnc is nnc.from_dlpack or to_numpy is np.from_dlpack
    if by_dlpack and not array.flags.writeable and np.lib.NumpyVersion(np.__version__) < "2.1.0":
        pytest.skip("NumPy passes read-only arrays by DLPack from 2.1")
    tensor = to_nnc(array)
    back = to_numpy(tensor)
    base[...] = np.arange(12).reshape(3, 4)
    assert tensor.shape == back.shape == array.shape
    assert tensor.tolist() == back.tolist() == array.tolist()
    assert tensor.writable == array.flags.writeable
    assert array.flags.writeable or not back.flags.writeable


@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_dlpack_keeps_the_dtype(dtype):
    tensor = nnc.tensor([1, 0, 1], dtype)
    twin = nnc.from_dlpack(Legacy(tensor))
    assert (twin.dtype, twin.address) == (dtype, tensor.address)
    if dtype != "bfloat16":
        assert np.from_dlpack(tensor).dtype == dtype
        assert nnc.from_dlpack(np.ones(2, dtype)).dtype == dtype


@IMPORTS
@EXPORTS
def test_memory_lives_exactly_as_long_as_its_last_user(to_nnc, to_numpy):
    array = np.arange(5.0)
    alive = weakref.ref(array)
    user = to_numpy(to_nnc(array)[1:])
    del array
    assert alive() is not None
    assert user.tolist() == [1, 2, 3, 4]
    del user
    assert alive() is None


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_an_unused_capsule_releases_its_memory(version):
    array = np.arange(5.0)
    alive = weakref.ref(array)
    capsule = nnc.from_numpy(array).__dlpack__(max_version=version)
    del array
    assert alive() is not None
    del capsule
    assert alive() is None


def test_a_capsule_is_used_once():
    capsule = nnc.zeros(2).__dlpack__()
    producer = Legacy(None)
    producer.__dlpack__ = lambda: capsule
    assert nnc.from_dlpack(producer).shape == (2,)
    with pytest.raises(nnc.Error, match="unused DLPack capsule"):
        nnc.from_dlpack(producer)


def test_copies_on_request():
    tensor = nnc.zeros(3)
    np.array(tensor)[0] = 1
    assert tensor.tolist() == [0, 0, 0]
    producer = Legacy(None)
    producer.__dlpack__ = lambda: tensor.__dlpack__(copy=True)
    assert nnc.from_dlpack(producer).address != tensor.address


@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_a_capsule_says_whether_it_is_a_copy(view, copy):
    tensor = nnc.from_numpy(VIEWS[view](np.zeros((3, 4), np.float32)))
    expected = IS_COPIED if copy else 0 if tensor.writable else READ_ONLY
    assert flags_of(tensor.__dlpack__(max_version=(1, 0), copy=copy)) == expected


@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.parametrize("dtype", [None, "f4", "f8", ">f4", "i4", bool])
@pytest.mark.parametrize("view", VIEWS)
def test_conversion_to_an_array_copies_exactly_when_numpy_would(view, dtype, copy):
    array = VIEWS[view](np.arange(12, dtype=np.float32).reshape(3, 4))
    tensor = nnc.from_numpy(array)
    try:
        expected = np.asarray(array, dtype, copy=copy)
    except ValueError:
        with pytest.raises(ValueError, match="needs a copy") as refusal:
            np.asarray(tensor, dtype, copy=copy)
        assert isinstance(refusal.value, nnc.Error)
        return
    for found in (np.asarray(tensor, dtype, copy=copy), tensor.__array__(dtype, copy)):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert np.shares_memory(found, array) == np.shares_memory(expected, array)
        assert found.flags.writeable == expected.flags.writeable


def test_export_refusals_are_buffer_errors():
    with pytest.raises(BufferError, match="read-only"):
        nnc.zeros(2).read_only().__dlpack__()
    with pytest.raises(BufferError, match="is on cpu"):
        nnc.zeros(2).__dlpack__(dl_device=(2, 0))


@pytest.mark.parametrize("source", [[1.0], np.zeros(2, np.complex64)])
@IMPORTS
def test_import_refusals(source, to_nnc):
    with pytest.raises(nnc.Error, match=r"list|complex64|not supported"):
        to_nnc(source)


@pytest.mark.parametrize(
    "array",
    [np.zeros(3, ">f4"), np.zeros(13, np.uint8)[1:].view("f4"), np.zeros(3, "f4, u1")["f0"]],
    ids=["swapped", "misaligned", "field"],
)
def test_arrays_that_cannot_be_shared_are_read_but_not_written(array):
    array[...] = [-1, 2, 3]
    assert cmd.relu()(array, backend="reference").tolist() == [0, 2, 3]
    with pytest.raises(nnc.OperandError, match="cannot be shared"):
        nnc.from_numpy(array)
    with pytest.raises(nnc.OperandError, match="output 0"):
        nnc.cmd_exec(cmd.relu(), [nnc.zeros(3)], [array])


@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_pytorch_shares_memory_both_ways(dtype):
    torch = pytest.importorskip("torch")
    theirs = torch.zeros(2, 3, dtype=getattr(torch, dtype)).T
    ours = nnc.from_dlpack(theirs)
    torch.from_dlpack(ours[1:])[0, 1] = 1
    assert (ours.dtype, ours.strides) == (dtype, theirs.stride())
    assert ours.tolist() == theirs.tolist() == [[0, 0], [0, 1], [0, 0]]
