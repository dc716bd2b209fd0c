"""Masks that are built from ranges give the same bits whether or not they are simplified."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.graph.helpers import assert_same_bits, operations, results

COMPARISONS = [cmd.less_equal(), cmd.less(), cmd.greater_equal(), cmd.greater()]


class Draft:
    """A mask as exporters write it, with random changes, of which some change its meaning."""

    def __init__(self, rng):
        self.rng, self.graph = rng, nnc.Graph()
        g = self.graph
        self.dtype = self.pick("float32", "float32", "float16", "float64")
        self.rows = self.pick("length", "length", "length", 1)
        self.padding = g.input("padding", ("batch", "total"), self.usually("int64", "float32"))
        g.input("sizes", ("past", "length", "other"))
        self.batch = self.counted("batch").reshape("batch", 1, 1, 1)
        self.keys = self.usually("past + length", "total")
        self.columns = self.counted(self.keys).reshape(1, 1, 1, self.keys)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def usually(self, usual, *others):
        return self.pick(*others) if self.rng.random() < 0.1 else usual

    def add(self, command, *inputs):
        return self.graph.add(command, inputs)

    def number(self, value, dtype="int64"):
        if isinstance(value, str):
            return self.graph.add(cmd.set(value), [], {"shape": (), "dtype": dtype})
        return self.graph.constant(f"number {len(self.graph.symbols)}", np.array(value, dtype))

    def counted(self, size):
        command = self.usually(cmd.arange(), cmd.arange(), cmd.arange(-1), cmd.arange(0, 0))
        return self.graph.add(command, [], {"shape": (size,), "dtype": "int64"})

    def tuples(self, *indices):
        shape = "batch", 1, 1, self.keys
        return self.add(cmd.concat(-1), *(x.expand(shape).reshape(*shape, 1) for x in indices))

    def padded(self):
        kept = self.add(cmd.datatype_conversion("bool"), self.padding)
        if self.pick(True, False):
            pair = self.usually((self.batch, self.columns), (self.batch, self.batch))
            return self.add(cmd.gather_nd(), kept, self.tuples(*pair))
        starts = self.add(cmd.mul(), self.batch, self.number(self.usually("total", 1, 0)))
        indices = self.add(self.usually(cmd.add(), cmd.sub()), self.columns, starts)
        return self.add(cmd.index_select(), kept.reshape("batch*total"), indices)

    def causal(self):
        rows = self.counted(self.rows).reshape(self.rows, 1)
        offset = self.number(self.usually("past", 0, -2, "other - 1"))
        rows = self.add(self.usually(cmd.add(), cmd.sub(), cmd.mul()), rows, offset)
        columns = self.usually(self.columns, self.number(0), self.number(1))
        index = self.rng.integers(4)
        pair = (columns, rows) if (index < 2) == self.usually(True, False) else (rows, columns)
        return self.add(COMPARISONS[index], *pair)

    def mask(self):
        terms = [self.padded, self.causal, lambda: self.number(self.usually(True, False), "bool")]
        chosen = self.pick([0, 1], [1, 0], [2, 1, 0], [1], [0, 2], [1, 1, 0])
        condition, *others = (terms[index]() for index in chosen)
        for term in others:
            condition = self.add(self.usually(cmd.logical_and(), cmd.logical_or()), condition, term)
        condition = self.usually(condition, condition.expand(("batch", 2, 1, 1)))
        if self.rng.random() < 0.25:
            return condition
        values = [self.number(n, self.dtype) for n in (self.pick(0, -0.0, 2), -np.inf)]
        return self.add(cmd.where(), condition, *self.usually(values, values[::-1]))

    def scattered(self):
        whole = self.padding.reshape("batch", 1, 1, "total")
        zero, new = self.number(0), self.add(cmd.neg(), whole)
        return self.add(
            cmd.scatter_nd(), whole, self.tuples(self.batch, zero, zero, self.columns), new
        )


def outcome(plan, feed):
    try:
        return results(plan, **feed)
    except nnc.Error:
        return None


@pytest.mark.native
@pytest.mark.one_isa
def test_simplification_changes_nothing(target):
    fused = refused = 0
    for seed in range(150):
        draft = Draft(rng := np.random.default_rng(seed))
        draft.graph.output("mask", draft.scattered() if draft.keys == "total" else draft.mask())
        plan, plain = (target.compile(draft.graph, optimize=each) for each in (True, False))
        fused += "fused_mask" in operations(plan)
        for batch, past, length, spare in [(2, 3, 4, 0), (1, 5, 1, 1), (2, 2, 2, -1), (2, 0, 0, 0)]:
            padding = rng.choice([0, 1, 1, 2**32], (batch, past + length + spare))
            feed = {
                "padding": padding.astype(draft.padding.dtype.value),
                "sizes": np.zeros((past, length, 2), np.float32),
            }
            found, expected = outcome(plan, feed), outcome(plain, feed)
            assert (found is None) == (expected is None), seed
            refused += expected is None
            assert_same_bits(found or {}, expected or {})
    assert 50 < fused < 140
    assert 50 < refused < 200


@pytest.mark.parametrize("columns", ["total", "past + length"])
def test_counting_indices_are_not_computed(columns):
    g = nnc.Graph()
    x = g.input("x", ("batch", "total"))
    g.input("sizes", ("past", "length"))
    counts = [
        g.add(cmd.arange(), [], {"shape": (n,), "dtype": "int64"}) for n in ("batch", columns)
    ]
    grids = counts[0].reshape("batch", 1), counts[1]
    parts = [each.expand(("batch", columns)).reshape("batch", columns, 1) for each in grids]
    indices = g.add(cmd.concat(-1), parts)
    y = g.add(cmd.neg(), [g.add(cmd.gather_nd(), [x, indices])])
    g.output("y", g.add(cmd.scatter_nd(), [x, indices, y]) if columns == "total" else y)
    plan, values = g.compile(), np.arange(6, dtype=np.float32).reshape(2, 3)
    assert set(operations(plan)) <= {"slice", "reshape", "neg"}
    found = results(plan, x=values, sizes=np.zeros((1, 1), np.float32))["y"]
    assert found.tolist() == (-values[:, : 3 if columns == "total" else 2]).tolist()


def test_layers_share_a_mask_that_each_of_them_builds():
    g = nnc.Graph()
    y = g.input("x", ("length", "length"))
    for _ in range(3):
        ranges = [g.add(cmd.arange(), [], {"shape": ("length",), "dtype": "int64"}) for _ in "ij"]
        is_diagonal = g.add(cmd.equal(), [ranges[0][:, None], ranges[1]])
        y = g.add(cmd.softmax(), [g.add(cmd.masked_fill(), [y, is_diagonal])])
    g.output("y", y)
    assert operations(g.compile()).count("equal") == 1


def test_a_constant_mask_is_still_folded(target):
    g = nnc.Graph()
    rows = g.add(cmd.arange(), [], {"shape": (2,), "dtype": "int64"})
    terms = [g.constant("always", np.array(True)), g.constant("kept", np.array([True, False]))]
    kept = g.add(cmd.logical_and(), terms)
    g.output("y", g.add(cmd.where(), [kept, g.input("x", (2,), "int64"), rows]))
    plan = target.compile(g)
    assert operations(plan) == ["arange", "where"]
    assert results(plan, x=np.array([7, 8]))["y"].tolist() == [7, 1]
