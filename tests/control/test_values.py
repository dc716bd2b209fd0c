"""Branches and loops give the right values and gradients, at once and in graphs."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.control.programs import random_program, results, run, traced

pytestmark = pytest.mark.one_isa


def repeated(times, step, x):
    return nnc.while_loop(lambda c: c[0] < times, lambda c: (c[0] + 1, step(c[1])), (0, x), 8)[1]


def piecewise(x):
    index = nnc.where(x < 0, 0, nnc.where(x < 1, -1, nnc.where(x < 2, 1, 2)))
    branches = [nnc.zeros_like, lambda x: x / 2 + 0.5, lambda x: nnc.full_like(x, 1.5)]
    return nnc.case(index, branches, x)


# The function, its inputs, its result, and its gradients by the inputs' positions.
CCV = [
    (lambda x, y, z: repeated(5, lambda z: z * x, z) * y + z, (0.92, 3.2, 1.2), 3.73087305, {}),
    (lambda x, y: repeated(5, lambda x: y * x, x), (0.34, 1.11), 0.57291977, {0: 1.68505816}),
    (
        lambda x, y: 0.22 * repeated(5, lambda x: nnc.log(x * y), x),
        (1, 3.2),
        0.34877815,
        {1: 0.1896006},
    ),
    (piecewise, (-1,), 0, {0: 0}),
    (piecewise, (0.76,), 0.76, {0: 1}),
    (piecewise, (1.226,), 1.113, {0: 0.5}),
    (piecewise, (2.1,), 1.5, {0: 0}),
    (lambda x: 0.3 * repeated(4, lambda x: piecewise(0.8 * x), x), (2.5,), 0.2112, {}),
]


@pytest.mark.parametrize(("function", "inputs", "value", "slopes"), CCV)
def test_values_from_ccv_in_a_graph(target, function, inputs, value, slopes):
    arrays = [np.array([x], np.float32) for x in inputs]
    found, *gradients = run(function, *arrays, target=target, gradients=True)
    assert found == pytest.approx(value, rel=1e-6)
    assert {i: gradients[i].item() for i in slopes} == pytest.approx(slopes, rel=1e-6)


@pytest.mark.parametrize("wrap", [lambda f: f, nnc.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(("function", "inputs", "value", "slopes"), CCV)
def test_values_from_ccv_on_tensors(wrap, function, inputs, value, slopes):
    tensors = [nnc.tensor([float(x)]) for x in inputs]
    found, gradients = wrap(nnc.value_and_grad(function, range(len(inputs))))(*tensors)
    assert found.item() == pytest.approx(value, rel=1e-6)
    assert {i: gradients[i].item() for i in slopes} == pytest.approx(slopes, rel=1e-6)


def check_random_program(seed, target=None):
    function, arrays = random_program(seed)
    graph = traced(function, *arrays, gradients=True)
    options = {"device": target.device, "backend": target.backend} if target else {}
    plan = graph.compile(**options)
    found = results(plan, *arrays)
    plain = results(graph.compile(optimize=False, **options), *arrays)
    value, gradients = nnc.value_and_grad(function, (0, 1, 2))(*map(nnc.tensor, arrays))
    for optimised, unoptimised, eager in zip(found, plain, (value, *gradients), strict=True):
        np.testing.assert_allclose(optimised, unoptimised, rtol=1e-10, atol=1e-12)
        np.testing.assert_allclose(optimised, eager.numpy(), rtol=1e-10, atol=1e-12)
    steps = [np.random.default_rng(seed).normal(size=x.shape) * 1e-6 for x in arrays]
    ahead, behind = (
        results(plan, *(x + sign * step for x, step in zip(arrays, steps, strict=True)))[0]
        for sign in (1, -1)
    )
    change = sum((dx * step).sum() for dx, step in zip(found[1:], steps, strict=True))
    assert (ahead - behind) / 2 == pytest.approx(change, rel=1e-5, abs=1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_agree_with_tensors_and_finite_differences(seed):
    check_random_program(seed)


def test_a_random_program_on_each_backend(target):
    check_random_program(20, target)


@pytest.mark.parametrize("optimize", [False, True])
def test_carried_values_may_swap_rotate_and_be_transposed(target, optimize):
    def function(a, b, c):
        return nnc.scan(lambda v, _: ((v[1], v[2].T, v[0] + v[1]), v[0]), (a, b, c), length=5)

    arrays = list(np.arange(12, dtype=np.float32).reshape(3, 2, 2))
    (a, b, c), rows = arrays, []
    for _ in range(5):
        rows.append(a)
        a, b, c = b, c.T, a + b
    found = run(
        lambda *x: (*(y := function(*x))[0], y[1]), *arrays, target=target, optimize=optimize
    )
    for each, expected in zip(found, (a, b, c, rows), strict=True):
        np.testing.assert_array_equal(each, expected)


def test_a_value_from_before_the_loop_survives_its_last_use_in_a_round(target):
    def function(x):
        before = nnc.exp(x)
        return repeated(4, lambda h: nnc.sin(nnc.cos((h + before)[::-1].cumsum(axis=0))), x)

    x = np.linspace(0, 1, 64, dtype=np.float32)
    (found,) = run(function, x, target=target, optimize=False)
    np.testing.assert_allclose(found, function(nnc.tensor(x)).numpy(), atol=1e-2)


def test_a_scan_over_a_named_length_with_any_number_of_rounds(target):
    graph = nnc.Graph()
    xs = graph.input("xs", ("time", "batch"))
    total, ys = nnc.scan(lambda h, x: (h + x * x, h), xs.sum(axis=0), xs)
    (gradient,) = graph.backward(total, [xs])
    plan = graph.compile(target.device, [total, ys, gradient], backend=target.backend)
    for shape in [(3, 2), (0, 2), (1, 1), (7, 4), (2, 0), (5, 3)]:
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        found = [y.to("cpu").numpy() for y in plan.run({"xs": x}).values()]
        expected = x.sum(0) + (x * x).sum(0), x.sum(0) + (x * x).cumsum(0) - x * x, 1 + 2 * x
        for each, right in zip(found, expected, strict=True):
            np.testing.assert_array_equal(each, right, strict=True)


def test_a_scan_of_no_rows_on_tensors_knows_the_shape_of_its_stack():
    carried, ys = nnc.scan(lambda h, x: (h, nnc.outer(x, x)), 1.0, nnc.zeros((0, 3)))
    assert (carried.item(), ys.shape) == (1, (0, 3, 3))


def test_second_derivatives_pass_through_loops_and_branches():
    def slope(x):
        def power(x):
            return repeated(3, lambda h: nnc.cond(h > 0, lambda: h * x, lambda: -h), x)

        return nnc.grad(power)(x)

    first, second = run(slope, np.array(1.5, np.float32), gradients=True)
    assert (first, second) == (4 * 1.5**3, 12 * 1.5**2)


def test_a_gradient_may_be_taken_inside_a_body():
    def descend(x):
        return repeated(3, lambda h: h - 0.25 * nnc.grad(lambda v: (v * v).sum())(h), x)

    value, slope = run(descend, np.array([8], np.float32), gradients=True)
    assert (value, slope) == (1, 0.125)


def test_functions_of_tensors_that_use_a_symbol_from_outside_become_nodes():
    def function(x):
        counted = nnc.while_loop(lambda i: i < x, lambda i: i + 1, 0.0)
        return counted, nnc.scan(lambda h, row: (h + row * x, None), 0.0, nnc.ones(4))[0]

    assert run(function, np.array(2.5, np.float32)) == [3, 10]


def test_a_round_scatters_into_a_carried_value_without_copying_it(target):
    def function(table, rows):
        def body(table, row):
            return cmd.scatter_nd()(table, row.reshape(1, 1), nnc.ones((1, 50))), None

        return nnc.scan(body, table, rows)[0]

    arrays = np.zeros((200, 50), np.float32), np.array([3, 7, 3])
    plan = traced(function, *arrays).compile(target.device, backend=target.backend)
    (found,) = results(plan, *arrays)
    assert (found[3, 0], found[7, 0], found.sum()) == (1, 1, 100)
    assert plan.arena_bytes < 1.5 * arrays[0].nbytes


def test_an_index_past_the_last_branch_fails_the_run_and_not_the_plan(target):
    def function(index, x):
        return nnc.case(index, [nnc.negative, nnc.square], x)

    x = np.array(3, np.float32)
    plan = traced(function, np.array(0), x).compile(target.device, backend=target.backend)
    with pytest.raises(nnc.BoundsError, match=r"case: the index must be less than 2.*found 2"):
        results(plan, np.array(2), x)
    assert [results(plan, np.array(i), x)[0] for i in (-5, 0, 1)] == [3, -3, 9]
    with pytest.raises(nnc.BoundsError, match=r"case: the index must be less than 2.*found 2"):
        function(nnc.tensor(2), x)
