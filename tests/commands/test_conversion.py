"""Commands whose output has another dtype than their input."""

import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.core.shapes import Spec
from tests.commands.placement import STYLES, GuardedTensor
from tests.commands.trial import generator, poison, rounded
from tests.samples.record import EVERY_DTYPE, FLOATS
from tests.targets import REFERENCE, read


def on_views(target, command, x, shape, dtype):
    rng = generator(command, x.shape, x.dtype, dtype)
    source = GuardedTensor(x, target, STYLES[rng.integers(4)], rng)
    empty = poison(Spec(shape, nnc.DType(dtype)))
    result = GuardedTensor(empty, target, STYLES[rng.integers(4)], rng, written=True)
    target.execute(command, [source.tensor], [result.tensor])
    return result.result()


def test_every_pair_of_dtypes(target):
    values = generator().integers(0, 128, (5, 19)) / np.array([[1], [1], [2], [4], [128]])
    for source, dtype in itertools.product(EVERY_DTYPE, EVERY_DTYPE):
        x = rounded(values if "uint" in source + dtype else values * [*[1, -1] * 9, 0], source)
        expected = rounded(x.astype(np.float64), dtype)
        backward = cmd.datatype_conversion().backward
        for command in [cmd.datatype_conversion(), *[backward] * (dtype in FLOATS)]:
            found = on_views(target, command, x, x.shape, dtype)
            assert found.tolist() == expected.tolist(), f"{source} to {dtype}"


@pytest.mark.parametrize(
    ("source", "dtype", "power"),
    [
        *(("float64", dtype, 0) for dtype in FLOATS[:3]),
        *(("int64", dtype, 62) for dtype in FLOATS[1:]),
        ("int32", "bfloat16", 30),
    ],
)
def test_values_beside_a_tie_are_rounded_once(source, dtype, power, target):
    low = 2**power
    gap = low * Fraction(float(ml_dtypes.finfo(nnc.DType(dtype).numpy).eps))
    nudge, kind = (Fraction(1, 2**52), float) if source in FLOATS else (1, int)
    answers = {
        low + gap / 2 - nudge: low,
        low + gap / 2: low,
        low + gap / 2 + nudge: low + gap,
        low + 3 * gap / 2 - nudge: low + gap,
        low + 3 * gap / 2: low + 2 * gap,
        2 * low - nudge: 2 * low,
    }
    for sign in (1, -1):
        x = np.array([kind(sign * value) for value in answers], source)
        found = target.compute(cmd.datatype_conversion(dtype), x)
        assert found.astype(np.float64).tolist() == [sign * y for y in answers.values()]


def test_conversion_of_special_values(target):
    x = np.array([np.nan, -np.inf, 1e300, -0.0, 1e-300])
    for dtype in FLOATS[:3]:
        found = target.compute(cmd.datatype_conversion(dtype), x).astype(np.float64)
        np.testing.assert_array_equal(found, [np.nan, -np.inf, np.inf, 0, 0])
    assert target.compute(cmd.datatype_conversion(bool), x).tolist() == [1, 1, 1, 0, 1]


def test_conversion_keeps_the_shape(target):
    convert, wide, narrow = cmd.datatype_conversion(), np.ones(3), np.ones(2, np.float16)
    for command in (convert, convert.backward):
        with pytest.raises(nnc.ShapeError, match="must have shape"):
            target.execute(command, [target.tensor(wide)], [target.tensor(narrow)])
    with pytest.raises(nnc.ShapeError, match="cannot be inferred"):
        target.compute(convert, wide)


def test_conversion_in_a_saved_graph_with_gradients(target, tmp_path):
    graph = nnc.Graph()
    x = graph.input("x", ("n",), "float16")
    wide = graph.add(cmd.datatype_conversion(np.float64), [x])
    graph.output("dx", *graph.backward(graph.add(cmd.mul(), [wide, wide]), [x]))
    graph.save(tmp_path / "graph.yaml")
    plan = target.compile(nnc.load(tmp_path / "graph.yaml"))
    dx = read(plan.run({"x": target.tensor([1.5, -3], "float16")})["dx"])
    assert (dx.dtype, dx.tolist()) == (np.float16, [3, -6])


@pytest.mark.parametrize("shape", [(1, 1), (4, 8), (2, 3, 5, 7), (0, 5), (70, 67)])
def test_compression_lssc_round_trip(shape, target):
    x = generator(shape).standard_normal(shape).astype(np.float16)
    lssc = cmd.compression_lssc()
    expected = REFERENCE.compute(lssc, x)
    packed = on_views(target, lssc, x, expected.shape, "uint8")
    np.testing.assert_array_equal(packed, expected)

    unpacked = on_views(target, lssc.backward, packed, shape, "float16")
    np.testing.assert_array_equal(
        unpacked, on_views(REFERENCE, lssc.backward, packed, shape, "float16")
    )
    low, high = np.moveaxis(packed[..., :4].copy().view("<f2").astype(float), -1, 0)
    half_steps = np.kron(high - low, np.ones((4, 4)))[..., : shape[-2], : shape[-1]] / 6
    assert (abs(unpacked.astype(float) - x) <= half_steps + np.spacing(abs(unpacked))).all()


def test_compression_lssc_as_a_node(target):
    graph = nnc.Graph()
    x = graph.input("x", ("height", 3), "float16")
    packed = graph.add(cmd.compression_lssc(), [x])
    graph.output("y", graph.add(cmd.compression_lssc().backward, [packed], {"like": x}))
    levels = [[0, 1, 2], [3, 3, 0]]
    assert (
        target.compile(graph).run({"x": target.tensor(levels, "float16")})["y"].tolist() == levels
    )
    with pytest.raises(nnc.DTypeError, match="x must be float16"):
        target.compute(cmd.compression_lssc(), np.zeros((4, 4), np.float32))
