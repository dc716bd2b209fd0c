"""Norms of 16-bit data take float32 parameters and statistics, and never round them to 16 bits."""

import numpy as np
import pytest

import nnc
from nnc import cmd
from tests.targets import read

pytestmark = [pytest.mark.one_isa, pytest.mark.parametrize("half", ["float16", "bfloat16"])]


def run(target, command, inputs, dtypes, shapes):
    outputs = [d and nnc.empty(s, d, target.device) for d, s in zip(dtypes, shapes, strict=True)]
    target.execute(command, [x if x is None else target.tensor(x) for x in inputs], outputs)
    return [y if y is None else read(y) for y in outputs]


def assert_as_in_float64(target, command, inputs, dtypes, shapes):
    """Each output is right to the precision of its own dtype."""
    found = run(target, command, inputs, dtypes, shapes)
    expected = [d and nnc.empty(s, "float64") for d, s in zip(dtypes, shapes, strict=True)]
    wide = [x if x is None else x.astype(np.float64) for x in inputs]
    nnc.cmd_exec(command, wide, expected, backend="reference")
    for y, exact, dtype in zip(found, expected, dtypes, strict=True):
        if dtype:
            exact = exact.numpy()
            tolerance = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-20}[dtype]
            assert y.dtype.name == dtype
            assert abs(y.astype(np.float64) - exact).max() <= tolerance * abs(exact).max()


def draw(shape, dtype, size=1.0):
    values = np.random.default_rng([*shape, int(size)]).standard_normal(shape)
    return (size * values).astype(nnc.DType(dtype).numpy)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("wide", ["mean var", "scale bias", "scale bias mean var", "bias var"])
@pytest.mark.parametrize("axis", [1, -1])
def test_batch_norm(training, wide, axis, half, target):
    shape, command = (6, 5, 7, 5), cmd.batch_norm(training=training, axis=axis)
    dtypes = ["float32" if name in wide else half for name in ("scale", "bias", "mean", "var")]
    # A variance of this size is infinite in float16.
    deviation = 400 if "var" in wide else 30
    x, dy = draw(shape, half, deviation), draw(shape, half)
    scale, bias, mean = (draw((5,), dtype, size) for size, dtype in enumerate(dtypes[:3], 1))
    var = (deviation**2 * np.linspace(0.7, 1.3, 5)).astype(nnc.DType(dtypes[3]).numpy)
    inputs, shapes = [x, scale, bias, mean, var], [shape, (5,), (5,)]
    assert_as_in_float64(target, command, inputs, [half, *dtypes[2:]], shapes)
    assert_as_in_float64(
        target, command.backward, [dy, None, None, *inputs], [half, *dtypes[:2]], shapes
    )


@pytest.mark.parametrize("command", [cmd.layer_norm(), cmd.rmsnorm(), cmd.group_norm(2)], ids=repr)
@pytest.mark.parametrize("shape", [(9, 4, 4), (3, 64, 64)])
def test_norms_without_running_statistics(command, shape, half, target):
    x, dy, count = draw(shape, half, 400), draw(shape, half), len(command.reads) - 1
    affine = [draw(shape[-1:], "float32", size) for size in (1, 2)][:count]
    assert_as_in_float64(target, command, [x, *affine], [half], [shape])
    dtypes, shapes = [half, *["float32"] * count], [shape, *[shape[-1:]] * count]
    assert_as_in_float64(target, command.backward, [dy, x, *affine], dtypes, shapes)


def test_other_mixtures_are_refused(half):
    other = "bfloat16" if half == "float16" else "float16"
    for x, scale in [(half, other), (half, "float64"), ("float32", half), ("float64", "float32")]:
        for command in (cmd.batch_norm(training=True), cmd.layer_norm(), cmd.group_norm(1)):
            with pytest.raises(nnc.DTypeError, match=f"scale must be {x} like x.* found {scale}"):
                command(nnc.zeros((2, 3), x), nnc.zeros(3, scale))


def test_new_statistics_have_the_dtype_of_the_old(half):
    x, mean = nnc.zeros((2, 3), half), nnc.zeros(3, "float32")
    with pytest.raises(nnc.DTypeError, match=f"new_mean must be float32, found {half}"):
        nnc.cmd_exec(cmd.batch_norm(training=True), [x, None, None, mean], [x, nnc.zeros(3, half)])


def test_gradients_in_a_graph_have_the_dtypes_of_their_parameters(half):
    g = nnc.Graph()
    x, bias = g.input("x", ("batch", 3), half), g.parameter("bias", np.zeros(3, np.float32))
    y = g.add(cmd.batch_norm(training=True), [x, None, bias])
    (gradient,) = (
        g.compile(outputs=g.backward(y, wrt=[bias])).run({"x": draw((4099, 3), half)}).values()
    )
    assert (gradient.dtype, gradient.tolist()) == ("float32", [4099] * 3)
