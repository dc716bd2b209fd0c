import copy
import pickle

import numpy as np
import pytest

import nnc
from tests.samples.record import EVERY_DTYPE


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (1.5, "float32"),
        ([[1, 2]], "int64"),
        ([1, 2.5], "float32"),
        ([True], "bool"),
        ([], "float32"),
        (np.zeros(2), "float64"),
        (np.float16(3), "float16"),
        (np.array([1, 2], ">i4"), "int32"),
    ],
)
def test_dtype_follows_the_data(data, dtype):
    tensor = nnc.tensor(data)
    assert (tensor.dtype, tensor.shape, tensor.device) == (dtype, np.shape(data), "cpu")
    assert tensor.tolist() == np.asarray(data).tolist()


def test_tensor_copies():
    array = np.ones(3)
    tensor = nnc.tensor(array)
    second = nnc.tensor(tensor)
    array[0] = tensor.numpy()[1] = 5
    assert (tensor.tolist(), second.tolist()) == ([1, 5, 1], [1, 1, 1])


@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_filled_tensors(dtype):
    assert nnc.zeros((2, 1), dtype).tolist() == [[0], [0]]
    ones = nnc.full(3, 1, dtype)
    assert ones.tolist() == [1, 1, 1]
    assert ones.dtype == dtype == ones.numpy().dtype.name
    assert ones.dtype != np.floating
    assert ones.nbytes == ones.numpy().nbytes
    assert ones.address % 64 == 0


def test_strides_count_elements_in_either_order():
    assert nnc.empty((2, 3, 4), "float64").strides == (12, 4, 1)
    fortran = nnc.tensor([[1, 2, 3], [4, 5, 6]], order="F")
    assert (fortran.strides, fortran.is_contiguous) == ((1, 2), False)
    assert fortran.view(6).tolist() == [1, 4, 2, 5, 3, 6]
    assert fortran.contiguous().view(6).tolist() == [1, 2, 3, 4, 5, 6]


def test_contiguous_and_to_copy_only_if_they_must():
    tensor = nnc.zeros((2, 3))
    assert tensor.contiguous() is tensor
    assert tensor.to("cpu") is tensor
    assert tensor.copy().address != tensor.address


def test_scalars_and_iteration():
    assert (float(nnc.tensor([[2.5]])), int(nnc.tensor(7)), bool(nnc.tensor(0))) == (2.5, 7, False)
    assert [row.tolist() for row in nnc.tensor([[1], [2]])] == [[1], [2]]
    with pytest.raises(nnc.ShapeError, match=r"single element, found shape \[2\]"):
        nnc.zeros(2).item()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("dtype", ["bfloat16", "int64"])
def test_pickled_view_is_an_independent_copy(duplicate, dtype):
    source = nnc.tensor([[1, 2, 3], [4, 5, 6]], dtype)
    twin = duplicate(source[::-1, 1:])
    source.numpy()[...] = 0
    assert (twin.tolist(), twin.dtype) == ([[5, 6], [2, 3]], dtype)


def test_repr():
    tensor = nnc.tensor([[1, 2], [3, 4]], "int32")
    assert repr(tensor) == "nnc.tensor([[1, 2],\n            [3, 4]], shape=(2, 2), dtype='int32')"
    assert repr(tensor[:, 0]) == "nnc.tensor([1, 3], shape=(2,), dtype='int32', strides=(2,))"
    assert len(repr(nnc.zeros(1).view((10**6, 10**6), strides=(0, 0)))) < 1000


@pytest.mark.parametrize(
    ("make", "kind", "pattern"),
    [
        (lambda: nnc.zeros((2, -1)), nnc.ShapeError, "must not be negative"),
        (lambda: nnc.zeros((1,) * 9), nnc.ShapeError, "at most 8, found 9"),
        (lambda: nnc.zeros(2.0), nnc.ShapeError, "whole number"),
        (lambda: nnc.zeros("batch"), nnc.ShapeError, "whole number"),
        (lambda: nnc.empty((2**32, 2**32)), nnc.ShapeError, "too many elements"),
        (lambda: nnc.empty(2**57), nnc.OutOfMemoryError, "cannot allocate"),
        (lambda: nnc.zeros(2, "flaot32"), nnc.DTypeError, "did you mean 'float32'"),
        (lambda: nnc.zeros(2, device="tpu"), nnc.DeviceError, "'tpu'"),
        (lambda: nnc.zeros(2, order="K"), nnc.ParameterError, "'C' or 'F'"),
        (lambda: nnc.full(2, [1, 2]), nnc.ParameterError, "one number"),
        (lambda: nnc.full(2, 300, "int8"), nnc.DTypeError, "300"),
        (lambda: nnc.tensor([float("nan")], "int32"), nnc.DTypeError, "nan"),
        (lambda: nnc.tensor([[1], [2, 3]]), nnc.DTypeError, "cannot make a tensor"),
        (lambda: nnc.tensor(["1"]), nnc.DTypeError, "real numbers"),
        (lambda: nnc.tensor([1j]), nnc.DTypeError, "real numbers"),
        (lambda: nnc.tensor([None], "float32"), nnc.DTypeError, "real numbers"),
        (lambda: nnc.tensor(np.zeros(2, np.longdouble)), nnc.DTypeError, "float128"),
    ],
)
def test_refusals(make, kind, pattern):
    with pytest.raises(kind, match=pattern):
        make()
