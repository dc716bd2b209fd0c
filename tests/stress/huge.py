"""Tensors of more elements than int32 can count, written out in full. They need 7 GB."""

import numpy as np
import pytest

import nnc
from nnc import cmd

ROWS, COLUMNS = 2**15 + 1, 2**16
ROW = (np.arange(COLUMNS) % 11).astype(np.int8)
COLUMN = (np.arange(ROWS) % 13).astype(np.int8)[:, None]
# On both sides of element 2**31.
PROBES = [0, ROWS // 2, ROWS - 2, ROWS - 1]


@pytest.fixture(scope="module")
def table():
    return cmd.add()(COLUMN, ROW)


def test_broadcasting(table):
    assert table.size > 2**31
    assert np.array_equal(table.numpy()[PROBES], COLUMN[PROBES] + ROW)


def test_one_long_axis(table):
    flat = table.reshape(-1)
    assert np.array_equal(cmd.add()(flat, flat).numpy()[-COLUMNS:], 2 * (COLUMN[-1] + ROW))


def test_reduction(table):
    assert np.array_equal(cmd.reduce_max(axis=1)(table), COLUMN + ROW.max())


def test_gathering(table):
    assert np.array_equal(cmd.index_select()(table, np.array(PROBES)), COLUMN[PROBES] + ROW)


def test_a_graph_with_such_an_intermediate():
    g = nnc.Graph()
    total = g.add(
        cmd.add(), [g.input("column", (ROWS, 1), "int8"), g.input("row", COLUMNS, "int8")]
    )
    g.output("last", g.add(cmd.add(), [total[-1], total[-2]]))
    found = g.compile().run({"column": COLUMN, "row": ROW})["last"]
    assert np.array_equal(found, COLUMN[-1] + COLUMN[-2] + 2 * ROW)


def test_a_product():
    a, b = COLUMN.astype(np.float16), ROW.astype(np.float16)[None]
    assert np.array_equal(cmd.gemm()(a, b).numpy()[PROBES], a[PROBES] * b)
