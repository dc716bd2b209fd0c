"""Arithmetic on named dimensions agrees with arithmetic on the numbers that they stand for."""

import itertools
import operator
import pickle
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


def test_simplifying_and_formatting_keep_the_value():
    rng = random.Random(0)
    for _ in range(2000):
        sizes = {"n": rng.randint(0, 19), "m": rng.randint(0, 9)}
        expression, value = random_expression(rng, 5, sizes)
        assert dims.evaluate(expression, sizes) == value, (expression, sizes)
        assert dims.evaluate(dims.parse(str(expression)), sizes) == value


def random_layer(rng, earlier):
    """A function of the latest size and some before it, which works on numbers and on names."""
    k, j, other = rng.randint(-4, 6), rng.randint(1, 4), rng.randrange(earlier)
    return rng.choice(
        [
            lambda s: dims.larger(s[-1] - j, k),
            lambda s: dims.smaller(s[-1] + k, 4 * j),
            lambda s: (s[-1] + k) // j,
            lambda s: s[-1] * (j - 2) + k,
            lambda s: s[-1] + s[other],
            lambda s: s[other] - s[-1],
            lambda s: dims.smaller(s[-1], s[other] + k),
            lambda s: dims.larger(s[-1] + k, s[other]),
            lambda s: s[-1] + s[other] * dims.below(s[-1], k),
            lambda s: dims.nonzero_or(s[-1], s[other]),
            lambda s: shapes.slice_length(slice(s[other], k), dims.larger(s[-1], 0)),
        ]
    )


def after(layers, *sizes):
    found = list(sizes)
    for layer in layers:
        found.append(layer(found))
    return found


NAMES = {name: dims.parse(name) for name in "nm"}


@pytest.mark.parametrize("names", ["n", "nm"])
def test_chains_of_layers_keep_their_value_at_every_size(names):
    rng, shared = random.Random(2), 0
    for _ in range(150):
        layers = [random_layer(rng, len(names) + index) for index in range(rng.randint(1, 14))]
        size = after(layers, *map(NAMES.get, names))[-1]
        read = dims.parse(str(size))
        assert read == size
        shared += str(size).startswith("let(")
        forms = [size, read, dims.evaluate(read, NAMES)]
        for n in [*range(12), 57, 10**9]:
            sizes = dict(zip(names, (n, rng.randint(0, 9)), strict=False))
            expected = after(layers, *sizes.values())[-1]
            assert [dims.evaluate(form, sizes) for form in forms] == [expected] * 3, (size, sizes)
    assert shared


def test_a_broadcast_is_right_wherever_its_operands_fit():
    rng, simplified = random.Random(3), 0
    for _ in range(600):
        layers = [random_layer(rng, 2 + index) for index in range(rng.randint(1, 4))]
        a, b = after(layers, NAMES["m"], NAMES["n"])[-2:]
        size = dims.broadcast(a, b)
        simplified += a != b and size in (a, b) and all(map(dims.mentioned, (a, b)))
        for n, m in itertools.product(range(14), range(3)):
            p, q = after(layers, m, n)[-2:]
            if min(p, q) >= 0 and (p == q or 1 in (p, q)):
                assert dims.evaluate(size, {"n": n, "m": m}) == (q if p == 1 else p), (a, b, n, m)
    assert simplified > 50


def test_a_size_that_does_not_simplify_grows_in_step_with_its_depth():
    def folded(size, other, depth):
        for _ in range(depth):
            size = dims.smaller(size * 3 // 2, size + other) - size // 3
        return size

    shallow, deep = (folded(NAMES["n"], NAMES["m"], depth) for depth in (20, 200))
    assert len(str(deep)) < 12 * len(str(shallow))
    for copy in (dims.parse(str(deep)), pickle.loads(pickle.dumps(deep))):
        assert dims.evaluate(copy, {"n": 1000, "m": 700}) == folded(1000, 700, 200)


def test_the_names_in_a_long_text_avoid_those_of_dimensions():
    def folded(size):
        for _ in range(12):
            size = size * 3 // 2 - size // 3
        return size

    text = str(folded(dims.parse("_1")))
    assert text.startswith("let(")
    assert dims.evaluate(dims.parse(text), {"_1": 99}) == folded(99)


def test_repeated_squaring_is_refused():
    squares = ", ".join(f"a{i + 1}=max(a{i}*a{i}, m)" for i in range(60))
    with pytest.raises(nnc.ShapeError, match="bits"):
        dims.evaluate(dims.parse(f"let(a60, {squares})"), {"a0": 3, "m": 1})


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
        ("min(n, 1) + max(n - 1, 0)", "n"),
        ("max(max(n - 1, 0) - 2, 0)", "max(0, n - 3)"),
        ("max(max(n - 1, 0)//2 - 1, 0)//2", "max(((n + 1)//4) - 1, 0)"),
        ("min(min(n + m, 8) + m, 8)", "min(2*m + n, 8)"),
        ("broadcast(max(n - 2, 0), n - 2)", "n - 2"),
        ("2*n or n*m", "2*n"),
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
    assert not any([dims.differ(n, 3), dims.differ(n, n + 1)])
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
        *["sqrt(n) + 1", "min(sqrt(n), 2)", "sqrt(n, n)", "let(a, **b)", "1 + let(a, a=n)"],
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
