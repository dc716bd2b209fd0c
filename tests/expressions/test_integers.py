"""The 16-bit and unsigned integers, above all the half of uint64 that int64 cannot hold."""

import operator

import numpy as np
import pytest

import nnc
from nnc import cmd

TOP = 2**64 - 1
LARGE = [TOP, 2**63, 3, 2**63 + 1, 0, 2**63 - 1, TOP - 1]
NEW_DTYPES = ["int16", "uint16", "uint32", "uint64"]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, 1, limits.max // 2 + 1, limits.max - 1, limits.max], dtype)


@pytest.mark.one_isa
def test_large_values_in_a_fused_graph(target):
    g = nnc.Graph()
    x = g.input("x", ("n",), "uint64")
    cases = [
        (x // (2**63 + 1) + x % 10, [v // (2**63 + 1) + v % 10 for v in LARGE]),
        (x // TOP, [v // TOP for v in LARGE]),
        ((x >> 62) ^ ~x, [(v >> 62) ^ (TOP - v) for v in LARGE]),
        (abs(x) + nnc.sign(x), [(v + (v > 0)) % 2**64 for v in LARGE]),
        (x.clip(5, TOP - 1), [min(max(v, 5), TOP - 1) for v in LARGE]),
        (nnc.maximum(x, 2**63), [max(v, 2**63) for v in LARGE]),
        (3**x, [pow(3, v, 2**64) for v in LARGE]),
        (nnc.sort(x), sorted(LARGE)),
        (nnc.stack([x.max(), x.min(), x[1:3].sum()]), [TOP, 0, 2**63 + 3]),
        (x[1:].argmax(), 5),
        (x.astype("float64"), list(map(float, LARGE))),
        (x.astype("float32").astype("float64"), [float(np.float32(v)) for v in LARGE]),
        (x[:2].astype("bfloat16").astype("float64"), [2.0**64, 2.0**63]),
        ((x[1:3].astype("float64") * 1.5).astype("uint64"), [3 * 2**62, 4]),
        (cmd.masked_fill(TOP, equals=2**63)(x, x), [TOP if v == 2**63 else v for v in LARGE]),
        (nnc.pad(x[:1], 1, constant_values=TOP - 2), [TOP - 2, TOP, TOP - 2]),
    ]
    for index, (symbol, _) in enumerate(cases):
        g.output(f"y{index}", symbol)
    found = target.compile(g).run({"x": np.array(LARGE, np.uint64)})
    assert [y.tolist() for y in found.values()] == [expected for _, expected in cases]


@pytest.mark.parametrize("compare", COMPARISONS)
def test_integers_compare_by_value(compare):
    x, signed = nnc.tensor(LARGE, "uint64"), [-1, 2**63 - 1, 3, -(2**63), 0, 2**63 - 1, -2]
    assert compare(x, nnc.tensor(signed)).tolist() == list(map(compare, LARGE, signed))
    assert compare(nnc.tensor(signed), x).tolist() == list(map(compare, signed, LARGE))
    assert compare(x, signed).tolist() == list(map(compare, LARGE, signed))
    for number in (-1, 2**63, TOP, 2**64, -(2**63) - 1, 10**400):
        assert compare(x, number).tolist() == [compare(v, number) for v in LARGE]
        assert compare(nnc.tensor(signed), number).tolist() == [compare(v, number) for v in signed]


def test_what_no_dtype_holds_is_refused():
    x = nnc.tensor(LARGE, "uint64")
    with pytest.raises(nnc.DTypeError, match="no dtype holds both uint64 and int8"):
        x + nnc.tensor(1, "int8")
    for negative in (-1, [-1]):
        with pytest.raises(nnc.DTypeError, match="-1"):
            x + negative
    with pytest.raises(nnc.ParameterError, match="must be whole for int64"):
        cmd.scalar_mul(2**63)(nnc.tensor([1]))


@pytest.mark.parametrize("dtype", NEW_DTYPES)
def test_indices_do_not_wrap_around(dtype):
    x, largest = nnc.tensor([5, 6, 7]), extremes(dtype)[-1:]
    assert x[nnc.tensor([2, 0], dtype)].tolist() == [7, 5]
    for index in (largest, nnc.tensor(largest), largest.tolist()):
        for pick in (operator.getitem, nnc.take, lambda x, i: x.__setitem__(i, 0)):
            with pytest.raises(nnc.BoundsError):
                pick(x, index)


def test_lists_and_ranges_of_large_numbers():
    assert nnc.tensor([1, TOP]).tolist() == [1, TOP]
    assert nnc.arange(TOP - 2, TOP + 1, dtype="uint64").tolist() == [TOP - 2, TOP - 1, TOP]
    assert nnc.full(2, TOP, "uint64").tolist() == [TOP] * 2
    assert nnc.unique(nnc.tensor(LARGE * 2, "uint64")).tolist() == sorted(LARGE)


@pytest.mark.parametrize("dtype", NEW_DTYPES)
def test_files_and_other_libraries_keep_every_value(dtype, tmp_path):
    values = extremes(dtype)
    g = nnc.Graph()
    x = g.input("x", (5,), dtype)
    g.output("y", nnc.minimum(x, g.constant("c", values[::-1])).clip(max=int(values[-2])))
    g.save(tmp_path / "g.yaml")
    graph = nnc.load(tmp_path / "g.yaml")
    np.save(tmp_path / "x.npy", values)
    (tmp_path / "x.csv").write_text("".join(f"{v}\n" for v in values))
    sources = [nnc.read_input(graph, "x", tmp_path / name) for name in ("x.npy", "x.csv")]
    for source in (*sources, nnc.from_dlpack(values)):
        y = np.from_dlpack(graph.compile().run({"x": source})["y"])
        np.testing.assert_array_equal(y, np.minimum(values, values[::-1]), strict=True)


def test_shifts_in_place_also_when_compiled():
    def hashed(x):
        y = x ^ (x >> 3)
        y <<= 5
        y >>= 1
        return 1 << (y & 7) | y

    values = extremes("uint32")
    for function in (hashed, nnc.compile(hashed)):
        np.testing.assert_array_equal(function(nnc.tensor(values)), hashed(values), strict=True)
    with pytest.raises(nnc.DTypeError, match="`<<` takes integers or bools"):
        nnc.tensor(1.0) << 1
