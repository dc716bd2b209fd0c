"""Python numbers and dicts as the values of branches and loops."""

import numpy as np
import pytest

import nnc


def at_once(f, x):
    return [each.numpy() for each in f(nnc.tensor(x))]


def in_graph(f, x):
    g = nnc.Graph()
    for position, y in enumerate(f(g.input("x", x.shape, str(x.dtype)))):
        g.output(f"y{position}", y)
    return [each.numpy() for each in g.compile().run({"x": x}).values()]


def compiled(f, x):
    return [each.numpy() for each in nnc.compile(f)(nnc.tensor(x))]


everywhere = pytest.mark.parametrize("run", [at_once, in_graph, compiled])


@everywhere
@pytest.mark.parametrize("shape", [(), (1,)])
def test_numbers_in_branches_take_the_dtype_of_the_other_branches(run, shape):
    def f(x):
        index = (x >= 0).astype("int32") + (x >= 2)
        return nnc.case(index, [lambda x: 0, lambda x: x / 2, lambda x: 0.1], x)

    for x, expected in [(-1, [0, 0]), (1, [0.5, 0.5]), (3, [0.1, 0])]:
        found = run(nnc.value_and_grad(f), np.full(shape, x, np.float64))
        assert [(y.dtype, y.shape) for y in found] == [(np.float64, shape)] * 2
        assert [y.item() for y in found] == expected


def test_a_float_promotes_the_integers_of_other_branches():
    def f(x):
        return nnc.cond(x > 0, lambda: (x, x, 1, True), lambda: (0.5, -1, 2.5, 7))

    for x, expected in [(3, [3, 3, 1, 1]), (-3, [0.5, -1, 2.5, 7])]:
        found = in_graph(f, np.array(x, np.int8))
        assert [y.dtype for y in found] == ["float32", "int8", "float32", "int64"]
        assert [y.item() for y in found] == expected


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda x: x[0].astype("float32"), "must be int8, found float32"),
        (lambda x: 300, "out of range for int8"),
    ],
)
def test_what_cannot_take_the_other_dtype_is_refused(other, message):
    with pytest.raises(nnc.DTypeError, match=message):
        in_graph(lambda x: [nnc.cond(x[0] > 0, lambda x: x[0], other, x)], np.ones(2, np.int8))


@everywhere
@pytest.mark.parametrize(("start", "dtype"), [(0, np.float32), (0.1, np.float64)])
def test_a_carried_number_takes_the_dtype_that_the_body_gives_it(run, start, dtype):
    def f(x):
        (total, before), sums = nnc.scan(lambda c, v: ((c[0] + v, c[0]), c[0]), (start, 0), x)
        return total, before, sums

    found = run(f, np.array([0.5, 2], dtype))
    assert [y.dtype for y in found] == [dtype] * 3
    assert [y.tolist() for y in found] == [start + 0.5 + 2, start + 0.5, [start, start + 0.5]]


@everywhere
def test_a_sum_that_starts_as_a_number_has_a_gradient(run):
    def f(x):
        def body(carried):
            count, total = carried
            count += 1
            return count, total + x * count

        return nnc.while_loop(lambda c: c[0] < 3, body, (0, 0), max_rounds=5)[1]

    assert run(nnc.value_and_grad(f), np.array(0.5, np.float32)) == [3, 6]


@everywhere
def test_a_sum_in_place_leaves_the_earlier_rows_as_they_were(run):
    def body(total, x):
        total += x
        return total, total

    total, sums = run(lambda x: nnc.scan(body, 0.0, x), np.array([1, 2, 3], np.float32))
    assert (total, sums.tolist()) == (6, [1, 3, 6])


@everywhere
def test_a_sum_in_place_that_starts_as_an_integer_is_promoted_or_refused(run):
    def body(total, x):
        total += x
        return total, None

    x = np.array([0.5, 0.25], np.float32)
    if run is at_once:
        with pytest.raises(nnc.DTypeError):
            nnc.scan(body, 0, nnc.tensor(x))
    else:
        assert run(lambda x: nnc.scan(body, 0, x)[:1], x) == [0.75]


@everywhere
def test_a_dtype_that_never_settles_is_refused(run):
    def body(c, _):
        return c.astype("float64" if c.dtype == "float32" else "float32"), None

    with pytest.raises(nnc.DTypeError, match="carried value 0 starts as"):
        run(lambda x: nnc.scan(body, 0, x)[:1], np.ones(2))


@everywhere
def test_a_huge_unsigned_index_is_past_the_last_branch(run):
    with pytest.raises(nnc.BoundsError, match="less than 1"):
        run(lambda x: [nnc.case(x, [abs], x)], np.array(2**63 + 5, np.uint64))


@everywhere
def test_the_keys_of_a_dict_may_come_in_any_order(run):
    def f(x):
        def body(c):
            same = {"count": c["count"] + 1, "x": c["x"]}
            doubled = {"x": c["x"] * 2, "count": c["count"] + 1}
            return nnc.cond(c["count"] > 0, lambda: doubled, lambda: same)

        last = nnc.while_loop(lambda c: c["count"] < 3, body, {"count": 0, "x": x})
        return last["count"], last["x"]

    assert run(f, np.array(5, np.float32)) == [3, 20]
