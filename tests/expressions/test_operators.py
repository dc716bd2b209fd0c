"""Operators: promotion, numbers and arrays as operands, equality, and what they add to a graph."""

import itertools
import math
import operator

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.core.dtypes import EVERY_DTYPE
from nnc.extend import Forward
from nnc.testing.sample_call import read

same = np.testing.assert_array_equal


@pytest.fixture
def x():
    return nnc.Graph().input("x", ("n", 3))


def run(y, **feed):
    y.graph.output("y", y)
    return y.graph.compile().run(feed)["y"].numpy()


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        ("float16", "float64", "float64"),
        ("float16", "bfloat16", "float32"),
        ("int64", "float16", "float16"),
        ("int8", "uint8", "int16"),
        ("uint16", "int8", "int32"),
        ("int64", "uint32", "int64"),
        ("uint8", "uint64", "uint64"),
        ("uint8", "int64", "int64"),
        ("bool", "int8", "int8"),
        ("float16", 2.5, "float16"),
        ("bfloat16", 2, "bfloat16"),
        ("float32", np.float64(2), "float32"),
        ("uint8", 2, "uint8"),
        ("int64", 2.5, "float32"),
        ("bool", 2, "int64"),
        ("bool", True, "bool"),
    ],
)
def test_promotion(a, b, dtype):
    other = nnc.full((), 1, b) if isinstance(b, str) else b
    assert (nnc.full(2, 1, a) * other).dtype == dtype
    assert (nnc.Graph().input("x", (2,), a) * other).dtype == dtype
    assert (other * nnc.Graph().input("x", (2,), a)).dtype == dtype


@pytest.mark.native
@pytest.mark.one_isa
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_numbers_lists_and_arrays_join_a_tensor_on_its_device(target, dtype):
    ones = target.tensor([1, 1], dtype)
    results = [ones + 2, 4 - ones, ones * [3, 3], ones / 2 * 6, ones + np.full(2, 2, "uint8")]
    assert [(y.device, y.tolist()) for y in results] == [(target.device, [3, 3])] * 5


def test_a_number_or_list_is_not_rounded_on_its_way():
    one = nnc.full(1, 1, "float64")
    assert (one * 0.1).tolist() == (one * [0.1]).tolist() == [0.1]
    assert (nnc.zeros(1, "int64") + (2**62 + 1)).item() == 2**62 + 1
    assert [math.copysign(1, (nnc.tensor(1.0) * zero).item()) for zero in (0.0, -0.0)] == [1, -1]


def test_a_number_out_of_range_is_refused_unless_it_is_compared():
    small = nnc.tensor([1, 200], "uint8")
    with pytest.raises(nnc.DTypeError, match="300 is out of range for uint8"):
        small + 300
    assert [y.tolist() for y in (small < 300, small > -1, small != 2**70)] == [[True, True]] * 3


@pytest.mark.native
@pytest.mark.one_isa
@pytest.mark.parametrize("function", [operator.floordiv, operator.mod, operator.pow, operator.le])
def test_special_floats(target, function):
    values = [0.0, 0.1, -0.1, 1, -1, 2, 7.5, np.inf, -np.inf, np.nan]
    a, b = np.array(list(itertools.product(values, values))).T
    with np.errstate(all="ignore"):
        expected = function(a, b)
    found = read(function(target.tensor(a), target.tensor(b)))
    np.testing.assert_allclose(found, expected, rtol=1e-14)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
@pytest.mark.parametrize("function", [operator.floordiv, operator.mod])
def test_integer_division(function, dtype):
    values = [np.iinfo(dtype).min, -7, -2, -1, 0, 1, 2, 7, np.iinfo(dtype).max]
    a, b = np.array(list(itertools.product(values, values)), dtype).T
    with np.errstate(all="ignore"):
        same(function(nnc.tensor(a), nnc.tensor(b)).numpy(), function(a, b), strict=True)


def test_a_single_element_serves_as_a_number():
    assert (f"{nnc.tensor([1.5]):.2f}", "abc"[nnc.tensor(1)]) == ("1.50", "b")
    assert f"{nnc.zeros(2)}" == repr(nnc.zeros(2))
    with pytest.raises(nnc.DTypeError, match="integer of rank 0"):
        range(nnc.tensor(1.0))


def test_forgotten_brackets_are_explained():
    a = nnc.tensor([1.0])
    with pytest.raises(nnc.DTypeError, match="comparisons need brackets"):
        assert a > 0 & a < 1


def test_numpy_gives_its_own_results():
    array = np.arange(6, dtype="float32").reshape(2, 3)
    functions = [np.sum, np.mean, np.max, np.argmax, np.exp, np.transpose, np.any, np.cumsum]
    functions += [lambda y: array + y, lambda y: array == y, lambda y: np.concatenate([y, y])]
    functions += [lambda y: np.clip(y, 1, 2), lambda y: y + np.ones(3, "complex64")]
    for function in functions:
        found, expected = function(nnc.tensor(array)), function(array)
        assert type(found) is type(expected)
        same(found, expected, strict=True)
    total = alias = np.ones((2, 3))
    total += nnc.tensor(array)
    assert total is alias
    same(total, array + 1)


def test_tensors_are_found_in_lists_and_dicts_whatever_their_shapes():
    tensors = [nnc.zeros(shape) for shape in (2, 2, 3, (2, 1), 0, 1)]
    assert [[None, "x", [0, 0], *tensors].index(x) - 3 for x in tensors] == list(range(6))
    assert {x: place for place, x in enumerate(tensors)}[tensors[1]] == 1
    assert tensors[0] != tensors[1]
    assert (tensors[0] == tensors[1]).tolist() == (tensors[0] == [0, 0]).tolist() == [True, True]
    assert nnc.tensor([1.0, 2])[0] == 1
    assert nnc.tensor(1.0) == nnc.tensor([1])
    assert 0 in tensors[3]
    with pytest.raises(nnc.ShapeError, match="do not broadcast"):
        (tensors[0] == tensors[2]).tolist()


def test_looking_for_a_symbol_adds_no_node(x):
    others = [None, "x", x.graph.input("y", (7,)), nnc.zeros(5), nnc.Graph().input("x", (3,))]
    assert x not in others
    assert [*others, x].index(x) == len(others)
    assert all(x != other for other in others)
    assert (x.graph.nodes, list(x.graph)) == ((), ["x", "y"])


def test_symbols_compare_elements_once_the_result_is_used(x):
    equal = x == x[::-1]
    with pytest.raises(nnc.DTypeError):
        x.graph.add(cmd.sigmoid(), [equal])
    assert x.graph.producer(equal).operation is cmd.equal()
    same(run(equal, x=np.eye(2, 3, dtype="float32")), [[False, False, True]] * 2)


@pytest.mark.parametrize(
    "condition",
    [lambda x: x > 0, lambda x: x == 0, lambda x: ~(x == x), lambda x: (x > 0).any()],
)
def test_python_cannot_branch_on_a_condition(x, condition):
    with pytest.raises(nnc.GraphError, match=r"cannot branch.*nnc\.cond.*nnc\.where"):
        bool(condition(x))
    assert all([x, x + 1, x.astype("bool")])


def test_an_ordering_of_named_sizes_is_decided_or_refused(x):
    n = x.shape[0]
    assert [n >= 0, n < n + 1, n < 0, 2 * n + 1 > 0.5, n < math.inf] == [1, 1, 0, 1, 1]
    for undecided in (lambda: n > 0, lambda: n <= 2 * n - 1, lambda: max(n, 3), lambda: n / 2 < 1):
        with pytest.raises(nnc.ShapeError, match="unknown until the graph runs"):
            undecided()


def test_a_shape_rule_may_order_named_sizes(x):
    class at_most_four(Forward):  # noqa: N801
        def infer(self, x):
            if x.shape[0] > 4:
                raise nnc.ShapeError("too long")
            return x

    assert at_most_four()(x).shape == x.shape
    with pytest.raises(nnc.ShapeError, match="too long"):
        at_most_four()(x.graph.input("long", (5,)))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, n, table: x / n + (n - x) * n**-0.5,
        lambda x, n, table: x * (1 / n + n % 3 - n / 2) * (n > x),
        lambda x, n, table: x[n - 1] + table[:n] + table[n] / n,
    ],
)
def test_named_sizes_are_operands_and_are_saved(x, formula, tmp_path):
    table = np.arange(24, dtype="float32").reshape(8, 3)
    x.graph.output("y", formula(x, x.shape[0], nnc.tensor(table)))
    x.graph.save(tmp_path / "g.yaml")
    plan = nnc.load(tmp_path / "g.yaml").compile()
    for n in (2, 5):
        expected = formula(table[:n], n, table)
        np.testing.assert_allclose(plan.run({"x": table[:n]})["y"], expected, rtol=1e-6)


def test_a_tensor_beside_a_symbol_becomes_one_constant(x):
    bias = nnc.tensor([1.0, 2, 3])
    y = np.ones(3, "float32") - (x + bias) * bias
    bias += 1
    assert len(x.graph.constants) == 2
    same(run(y, x=np.zeros((1, 3), "float32")), [[0, -3, -8]])


def test_a_refused_operator_leaves_no_constant(x):
    with pytest.raises(nnc.ShapeError, match="do not broadcast"):
        x + nnc.zeros(2)
    assert (list(x.graph), dict(x.graph.constants)) == (["x"], {})


def test_a_command_called_on_symbols_adds_a_node(x):
    assert cmd.relu()(x, out="h") is x.graph["h"]
    with pytest.raises(nnc.OperandError, match="has no 'backend'"):
        cmd.relu()(x, backend="cpu")
    with pytest.raises(nnc.OperandError, match="add: expected a tensor"):
        cmd.add()(x, 1)


def test_a_subclass_of_tensor_computes_as_one():
    class Marked(nnc.Tensor):
        pass

    plain = nnc.tensor([1.0, 2])
    marked = Marked(plain.storage, plain.layout, 0, True)
    marked += marked
    assert (type(marked), (marked @ plain + marked[[1]]).tolist()) == (Marked, [24])
