"""The calling conventions of `cmd_exec`."""

import functools

import numpy as np
import pytest

import nnc
from nnc import cmd

X = nnc.tensor([[1, -2, 3], [-4, 5, -6]], "float32")
RECTIFIED = [[1, 0, 3], [0, 5, 0]]


def test_three_ways_to_call():
    given = nnc.empty((2, 3))
    assert nnc.cmd_exec(cmd.relu(), [X], [given])[0] is given
    (allocated,) = nnc.cmd_exec(cmd.relu(), (X,))
    assert given.tolist() == allocated.tolist() == cmd.relu()(X).tolist() == RECTIFIED


def test_arrays_serve_as_operands_and_lists_are_left_alone():
    inputs, outputs = [X.numpy().T], [np.empty((2, 3), np.float32).T]
    nnc.cmd_exec(cmd.relu(), inputs, outputs)
    assert outputs[0].T.tolist() == RECTIFIED
    assert type(inputs[0]) is type(outputs[0]) is np.ndarray
    assert cmd.mul()(X, np.float32(2)).tolist() == [[2, -4, 6], [-8, 10, -12]]


def test_only_required_outputs_are_allocated():
    assert len(nnc.cmd_exec(cmd.batch_norm(training=True), [X])) == 1
    da, db = cmd.gemm(transpose_b=True).backward(nnc.zeros((2, 2)), X, X)
    assert da.shape == db.shape == X.shape


def test_an_absent_gradient_output_is_skipped():
    db = nnc.empty(3)
    nnc.cmd_exec(cmd.add().backward, [X], [None, db])
    assert db.tolist() == [-3, 3, -3]


def test_a_cached_plan_serves_any_overlap(target):
    for shift in (9, 0, 1, 2, 9, 1):
        buffer = target.tensor(np.arange(20.0))
        target.execute(cmd.scalar_mul(2), [buffer[:8]], [buffer[shift : shift + 8]])
        assert buffer[shift : shift + 8].tolist() == list(range(0, 16, 2))


def test_plans_that_fall_out_of_the_cache_are_made_again(monkeypatch):
    small_cache = functools.lru_cache(maxsize=4)(nnc.execute._cache_entry.__wrapped__)
    monkeypatch.setattr(nnc.execute, "_cache_entry", small_cache)
    for size in [*range(12), *range(12)]:
        assert cmd.reduce_sum()(nnc.full(size, 1)).item() == size


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (
            lambda: nnc.cmd_exec(cmd.relu(), [X], [nnc.empty((3, 2))]),
            nnc.ShapeError,
            "relu: y must have shape [2, 3], found [3, 2]",
        ),
        (
            lambda: cmd.add()(X, nnc.zeros(3, "float64")),
            nnc.DTypeError,
            "add: b must be float32 like a, found float64",
        ),
        (lambda: cmd.gemm()(X), nnc.OperandError, "gemm: operand b (position 1) is required"),
        (lambda: cmd.relu()(X, X), nnc.OperandError, "relu: expected at most 1 inputs (x), found"),
        (lambda: cmd.relu()([1.0]), nnc.OperandError, "relu: input 0: expected a tensor"),
        (lambda: cmd.relu().backward(X, X), nnc.OperandError, "relu backward: operand y"),
        (lambda: cmd.reduce_sum().backward(X), nnc.ShapeError, "shape of dx cannot be inferred"),
        (lambda: cmd.set()(), nnc.ShapeError, "set: the shape of y cannot be inferred"),
        (
            lambda: nnc.cmd_exec(cmd.set(300), [], [nnc.empty(1, "int8")]),
            nnc.ParameterError,
            "set: value 300 is out of range for int8",
        ),
        (lambda: nnc.cmd_exec(cmd.relu(), X), nnc.OperandError, "inputs must be a list"),
        (lambda: nnc.cmd_exec("relu", [X]), nnc.OperandError, "expected a command"),
        (lambda: nnc.cmd_exec(cmd.relu, [X]), nnc.OperandError, "such as cmd.relu()"),
        (lambda: cmd.relu()(X, backend="refrence"), nnc.DeviceError, "did you mean 'reference'?"),
        (lambda: cmd.relu()(X, stream=1), nnc.DeviceError, "stream"),
    ],
)
def test_messages(call, kind, message):
    with pytest.raises(kind) as refusal:
        call()
    assert message in str(refusal.value)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_masked_fill_rounds_what_it_seeks_to_the_mask(dtype, target):
    x, mask = target.tensor([1.0] * 4), target.tensor([0.1, 0.2, 0, np.inf], dtype)
    for equals, expected in [
        (0.1, [7, 1, 1, 1]),
        (np.inf, [1, 1, 1, 7]),
        (1e300, [1] * 4),
        (1e-300, [1] * 4),
    ]:
        (y,) = target.execute(cmd.masked_fill(7, equals), [x, mask])
        assert y.tolist() == expected


def test_variadic_backwards_infer_their_outputs(target):
    dy, *terms = (target.tensor(values) for values in ([1.0, 10.0], [2.0, 3.0], [5.0], [0.0, 1.0]))
    for tail in ([], [None]):
        gradients = target.execute(cmd.ewsum().backward, [dy, *terms, *tail])
        assert [dx.tolist() for dx in gradients] == [[1, 10], [11], [1, 10]]
        gradients = target.execute(cmd.ewprod().backward, [dy, *terms, *tail])
        assert [dx.tolist() for dx in gradients] == [[0, 50], [30], [10, 150]]
