"""Arithmetic on named dimensions agrees with arithmetic on the numbers that they stand for."""

import itertools
import operator
import random

import pytest

import nnc
from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.shapes import Spec

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv]


def random_expression(rng, depth, sizes):
    """An expression in names, and its value for these sizes."""
    if depth == 0:
        leaf = rng.choice([*sizes, *sizes, 1, 2, 3, 4])
        return dims.parse(str(leaf)), sizes.get(leaf, leaf)
    (a, left), (b, right) = (random_expression(rng, rng.randrange(depth), sizes) for _ in range(2))
    operation = rng.choice([*OPERATIONS, dims.smaller, dims.larger, dims.below])
    if operation is operator.floordiv and right == 0:
        return a, left
    return operation(a, b), operation(left, right)


def test_simplifying_and_spelling_keep_the_value():
    rng = random.Random(0)
    for _ in range(2000):
        sizes = {"n": rng.randint(0, 19), "m": rng.randint(0, 9)}
        expression, value = random_expression(rng, 5, sizes)
        assert dims.evaluate(expression, sizes) == value, (expression, sizes)
        assert dims.evaluate(dims.parse(str(expression)), sizes) == value


@pytest.mark.parametrize(
    ("text", "simplified"),
    [
        ("n + 1 - n", 1),
        ("1 + m*n + n*m", "2*m*n + 1"),
        ("(n + 1) * (n - 1)", "n*n - 1"),
        ("6*n*m // (2*m)", "3*n"),
        ("(4*n + 3) // 2", "2*n + 1"),
        ("(n + 1) * m // (n + 1)", "m"),
        ("((n - 1)//2 + 1 - 1)//2 + 1", "((n + 3)//4)"),
        ("n + (7 - (n - n//7*7)) - (7 - (n - n//7*7))//7*7", "7*((n + 6)//7)"),
        ("max(n//4 - n//28*7, 0)", "-7*(n//28) + (n//4)"),
        ("min(n + m, n)", "n"),
        ("broadcast(min(512, n), n)", "n"),
        ("max(n, n)", "n"),
        ("broadcast(n, 1)", "n"),
        ("broadcast(n, 5)", 5),
        ("broadcast(broadcast(n, m), n)", "broadcast(m, n)"),
    ],
)
def test_simplification(text, simplified):
    assert dims.evaluate(dims.parse(text), {name: dims.parse(name) for name in "nm"}) == simplified


@pytest.mark.parametrize("text", ["((n - 1)//2)", "-1*m + n", "max(0, n)", "(((n//2))//2)"])
def test_text_that_a_checkpoint_may_hold_is_kept(text):
    assert str(dims.parse(text)) == text


def test_a_name_is_never_known_to_be_wrong():
    n = dims.parse("n")
    assert not any([n < 1, n > 1, n <= 1, n >= 1, dims.differ(n, 3), dims.differ(n, n + 1)])
    assert dims.differ(2, 3)


def test_what_is_known_of_an_order_holds():
    rng, decided = random.Random(1), 0
    for _ in range(2000):
        sizes = {"n": rng.randint(0, 19), "m": rng.randint(0, 9)}
        (a, left), (b, right) = (random_expression(rng, 4, sizes) for _ in range(2))
        if dims.at_most(a, b):
            decided += dims.mentioned((a, b))
            assert left <= right, (a, b, sizes)
    assert decided > 200


def test_slices_of_a_named_axis():
    bounds = [None, -7, -2, -1, 0, 1, 3, 7]
    for part in itertools.starmap(slice, itertools.product(bounds, bounds, [None, 2, -1, -3])):
        length = shapes.slice_length(part, dims.parse("n"))
        for size in range(6):
            assert dims.evaluate(length, {"n": size}) == len(range(size)[part]), (part, size)


@pytest.mark.parametrize(
    ("command", "others"),
    [
        (cmd.convolution(stride=2, padding=1, dilation=2), [(4, 3, 3)]),
        (cmd.convolution(stride=3, padding="same"), [(4, 3, 2)]),
        (cmd.convolution_transpose(stride=2, output_padding=1), [(3, 4, 3)]),
        (cmd.max_pool(2, stride=3, padding=1, ceil_mode=True), []),
        (cmd.reduce_sum(1, keepdims=False), []),
        (cmd.gemm(transpose_a=True), [(3, 2)]),
        (cmd.add(), [(3, 1)]),
    ],
    ids=str,
)
def test_inferred_shapes_hold_for_every_size(command, others):
    def inferred(*shape):
        specs = [Spec(each, nnc.DType.FLOAT32) for each in (shape, *others)]
        return command.resolve(specs).outputs[0].shape

    named = inferred(dims.parse("batch"), 3, dims.parse("n"))
    for n in range(5, 12):
        found = tuple(dims.evaluate(size, {"batch": 2, "n": n}) for size in named)
        assert found == inferred(2, 3, n)


@pytest.mark.parametrize(
    "text",
    [
        *["", "n +", "1.5", "True", "n / 2", "n ** 2", "n.real", "'n'", "exit(1, 2)", "min(n)"],
        *["1 // 0", "n // 0", "n // (m - m)", "\0", "(" * 500 + "n", "-" * 100_000 + "n"],
        "*".join(f"(a{i} + b{i})" for i in range(40)),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_other_text_is_refused(text):
    with pytest.raises(nnc.ShapeError):
        dims.parse(text)


def test_unknown_name_gets_a_suggestion():
    with pytest.raises(nnc.ShapeError, match="did you mean 'batch'"):
        dims.evaluate(dims.parse("2*bacth"), {"batch": 1})
