"""Long sums do not drift, and extreme values and sizes keep their meaning."""

import math
import mmap
import tracemalloc

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.targets import read

BEYOND_INT32 = 2**31 + 2**10


def repeated(target, value, shape, dtype="float32"):
    return target.tensor(value, dtype).view(shape, strides=[0] * len(shape))


@pytest.mark.parametrize("shape", [(10000,), (10000, 1), (10000, 3), (10000, 33)])
def test_sum_of_the_first_ten_thousand_numbers(shape, target):
    x = np.broadcast_to(np.arange(1, 10001, dtype=np.float32), shape[::-1]).T
    assert set(target.compute(cmd.reduce_sum(0), x).flat) == {50_005_000}


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "axis"), [((12_800_000,), 0), ((12_800_000, 2), 0), ((6400, 2, 2000), [0, 2])]
)
def test_millions_of_ones(shape, axis, target):
    ones = nnc.full(shape, 1, device=target.device)
    (total,) = target.execute(cmd.reduce_sum(axis), [ones])
    assert set(read(total).flat) == {12_800_000}


@pytest.mark.large
@pytest.mark.native
def test_more_ones_than_float32_can_count(target):
    for shape, axis in [((2**25, 3), 0), ((3, 2**25), 1)]:
        (mean,) = target.execute(cmd.reduce_mean(axis), [repeated(target, 1, shape)])
        assert set(read(mean).flat) == {1}


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1_000_003,), (333_337, 3), (30_011, 35)])
def test_tenths_do_not_drift(shape, dtype, target):
    x, count = np.full(shape, 0.1, dtype), shape[0]
    tenth = float(x.flat[0])
    # Adding in a row is off by thousands of epsilons here, and adding in a tree by a few.
    tolerance = math.log2(count) * np.finfo(dtype).eps
    for declaration, expected in [
        (cmd.reduce_sum, count * tenth),
        (cmd.reduce_mean, tenth),
        (cmd.reduce_norm1, count * tenth),
        (cmd.reduce_norm2, math.sqrt(count) * tenth),
    ]:
        found = target.compute(declaration(0), x)
        np.testing.assert_allclose(found, expected, rtol=tolerance, err_msg=declaration.name)


@pytest.mark.large
@pytest.mark.native
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("image", [(1_000_003,), (1024, 1025), (101, 102, 103)])
def test_a_large_window_does_not_drift(image, dtype, target):
    x = np.full((1, 2, *image), 0.1, dtype)
    x[0, 1].flat[5] = np.inf
    found = target.compute(cmd.average_pool(image), x).ravel()
    np.testing.assert_allclose(found, [x.flat[0], np.inf], rtol=20 * np.finfo(dtype).eps)


@pytest.mark.native
@pytest.mark.parametrize("declaration", [cmd.average_pool, cmd.max_pool])
def test_the_gradient_of_many_overlapping_windows_does_not_drift(declaration, target):
    command, x = declaration(2000, stride=1), np.zeros((1, 1, 3999), np.float32)
    x[..., 1999] = 1  # which every window covers
    y, dx = target.compute(command, x), target.tensor(x)
    inputs = [target.tensor(each) for each in (np.full_like(y, 0.1), x, y)]
    target.execute(command.backward, inputs, [dx])
    expected = 200 if declaration is cmd.max_pool else 0.1
    assert read(dx)[0, 0, 1999] == pytest.approx(expected, rel=2**-22)


@pytest.mark.one_isa
def test_a_sum_of_many_operands_does_not_drift(target):
    (total,) = target.execute(cmd.ewsum(), [target.tensor([0.1], "float32")] * 3000)
    assert total.item() == pytest.approx(300, rel=2**-21)


@pytest.mark.large
def test_a_very_long_product_does_not_drift():
    tenths = nnc.full(1024, 0.1).view((2**18, 1, 1024), strides=(0, 0, 1))
    ones, dw = nnc.full(1024, 1).view((2**18, 1024, 1), strides=(0, 1, 0)), nnc.zeros((1, 1))
    nnc.cmd_exec(cmd.gemm().backward, [ones, tenths.permute(0, 2, 1), dw.copy()], [None, dw])
    assert dw.item() == pytest.approx(0.1 * 2**28, rel=1e-5)


@pytest.mark.parametrize(("dtype", "centre"), [("float32", 2.0**20), ("float64", 2.0**45)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_variance_is_taken_about_the_mean(dtype, centre, order, target):
    x = (centre + np.tile([[-1], [1]], (2500, 3))).astype(dtype)
    x = nnc.tensor(x, device=target.device, order=order)
    (variance,) = target.execute(cmd.reduce_var(0, correction=0), [x])
    (normalised,) = target.execute(cmd.batch_norm(training=True, epsilon=0), [x])
    for ones in (read(variance), abs(read(normalised))):
        np.testing.assert_allclose(ones, 1, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [("float16", 12), ("float32", 120), ("float32", -120), ("float64", 1000), ("float64", -1000)],
)
def test_norm_whose_squares_are_out_of_range(dtype, exponent, target):
    x = np.ldexp([3.0, -4.0], exponent).astype(dtype)
    norm = float(target.compute(cmd.reduce_norm2(), x)[0])
    assert math.ldexp(norm, -exponent) == pytest.approx(5, rel=2 * float(np.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (cmd.reduce_sum(1), [np.inf, -np.inf, np.nan]),
        (cmd.reduce_mean(1), [np.inf, -np.inf, np.nan]),
        (cmd.reduce_norm1(1), [np.inf] * 3),
        (cmd.reduce_norm2(1), [np.inf] * 3),
        (cmd.reduce_max(1), [np.inf, -np.inf, np.inf]),
        (cmd.reduce_min(1), [1, -np.inf, -np.inf]),
        (cmd.argmax(1), [1, 0, 0]),
        (cmd.argmin(1), [0, 0, 1]),
        (cmd.tanh(), [np.tanh(1), 1, -1, -1, 1, -1]),
        (cmd.relu(), [1, np.inf, 0, 0, np.inf, 0]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_infinities(command, expected, dtype, target):
    x = np.array([[1, np.inf], [-np.inf, -np.inf], [np.inf, -np.inf]], dtype)
    found = target.compute(command, x).ravel()
    np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(dtype).eps)


def test_padding_never_wins_against_minus_infinity(target):
    pool, x = cmd.max_pool(2, padding=1), np.full((1, 1, 4), -np.inf)
    y = target.compute(pool, x)
    assert y.tolist() == [[[-np.inf] * 3]]
    assert target.compute(pool.backward, np.array([[[1.0, 2, 3]]]), x, y).tolist() == [
        [[1, 2, 0, 3]]
    ]


def test_int64_keeps_all_its_bits(target):
    odd = 2**62 + 1
    assert target.compute(cmd.scalar_mul(odd), np.array([1, -1])).tolist() == [odd, -odd]
    assert target.compute(cmd.argmax(0), np.array([odd - 1, odd])).tolist() == [1]
    y = nnc.empty(2, "int64", target.device)
    target.execute(cmd.set(odd), [], [y])
    assert y.tolist() == [odd, odd]


@pytest.mark.large
def test_more_elements_than_int32_can_count_are_read_in_place():
    row = nnc.full(2**10, 1)
    x = row.view((BEYOND_INT32 // row.size, row.size), strides=(0, 1))
    tracemalloc.start()
    try:
        assert cmd.reduce_sum()(x).item() == BEYOND_INT32
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 100
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def untouched():
    """Zeros beyond the reach of int32, whose pages take no memory until they are written."""
    return np.frombuffer(mmap.mmap(-1, BEYOND_INT32, flags=mmap.MAP_PRIVATE), np.int8)


@pytest.mark.large
def test_positions_beyond_int32(untouched):
    untouched[-3] = 7
    assert cmd.argmax(0)(untouched).item() == BEYOND_INT32 - 3
    assert cmd.index_select()(untouched, np.array([BEYOND_INT32 - 3, 5, -3])).tolist() == [7, 0, 7]


@pytest.mark.large
def test_strides_beyond_int32(untouched):
    ends = nnc.from_numpy(untouched).view((2, 4), strides=(2**31, 1))
    nnc.cmd_exec(cmd.data_transfer(), [np.array([[1] * 4, [2] * 4], np.int8)], [ends])
    assert untouched[2**31] == 2
    assert cmd.reduce_sum(0)(ends[::-1]).tolist() == [[3] * 4]


@pytest.mark.native
def test_a_long_sum_counts_terms_along_which_no_factor_varies(target):
    x = target.tensor(np.ones(9000, "f")).view((3, 1, 9000), strides=(0, 0, 1))
    dy = target.tensor(np.ones(9000, "f")).view((3, 9000, 1), strides=(0, 1, 0))
    dw = target.tensor(np.zeros((1, 1), "f"))
    operands = [dy, x.permute(0, 2, 1), dw.copy()]
    target.execute(cmd.gemm().backward, operands, [None, dw])
    assert dw.item() == 27000


@pytest.mark.parametrize("shape", [(2, 200_000), (200_000, 16)])
def test_variance_of_data_that_opens_with_an_outlier(shape, target):
    x, axis = np.random.default_rng(0).standard_normal(shape, np.float32) + 1000, np.argmax(shape)
    np.moveaxis(x, axis, 0)[0] = 1e9
    found = target.compute(cmd.reduce_var(int(axis), keepdims=False), x)
    np.testing.assert_allclose(found, x.var(axis, np.float64, ddof=1), rtol=2**-23)


def test_running_mean_of_a_batch_that_opens_with_infinity(target):
    x, mean = target.tensor([[np.inf], [1], [2]], "float32"), target.tensor([0], "float32")
    command = cmd.batch_norm(training=True)
    target.execute(command, [x, None, None, mean], [x.copy(), new_mean := mean.copy()])
    assert read(new_mean).tolist() == [np.inf]
