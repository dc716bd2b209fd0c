"""Steps, working memory and planning grow with the work, for any count of operands or geometry."""

import cProfile
import pstats
import tracemalloc

import numpy as np
import pytest

import nnc
from nnc import cmd
from nnc.backends.base import find_backend
from nnc.core.layout import Layout
from nnc.core.shapes import Spec
from tests.targets import read

pytestmark = pytest.mark.one_isa

VARIADIC = [cmd.concat(), cmd.ewsum(), cmd.ewprod(), cmd.data_transfer(), cmd.comm_allreduce()]


def python_calls(function, *arguments):
    profile = cProfile.Profile()
    profile.runcall(function, *arguments)
    return pstats.Stats(profile).total_calls


def assert_linear(function):
    """Four times the operands would take sixteen times the calls if all pairs were visited."""
    function(3)  # imports what is needed
    assert python_calls(function, 240) < 6 * python_calls(function, 60)


def operands(target, count, placing):
    """So many tensors of shape [2, 3], which lie apart or are parts of one."""
    whole = target.tensor(np.ones(6 * count, np.float32))
    if placing == "columns":
        return [whole.reshape(2, count, 3)[:, index] for index in range(count)]
    if placing == "tiles":
        return [whole.reshape(-1, 2, 3, 3)[index // 3, :, index % 3] for index in range(count)]
    return [whole.reshape(count, 2, 3)[index].copy() for index in range(count)]


@pytest.mark.parametrize("placing", ["apart", "columns", "tiles", "over the inputs"])
@pytest.mark.parametrize("command", VARIADIC, ids=repr)
def test_variadic_commands(command, placing, target):
    def both_directions(count):
        x = operands(target, count, "columns")
        y = target.execute(command, x)
        dx = x[1:] + x[:1] if placing == "over the inputs" else operands(target, count, placing)
        target.execute(command.backward, [*y, *x], dx)

    assert_linear(both_directions)


@pytest.mark.parametrize("command", VARIADIC, ids=repr)
def test_variadic_nodes(command, target):
    def gradients(count):
        g = nnc.Graph()
        parts = [g.input(f"x{index}", ("batch", 3)) for index in range(count)]
        y = g.add(command, [g.add(cmd.neg(), [x]) for x in parts])
        y = g.add(cmd.concat(), list(y)) if isinstance(y, tuple | list) else y
        plan = target.compile(g, outputs=g.backward(g.add(cmd.tanh(), [y]), wrt=parts))
        plan.run({x.name: target.tensor(np.ones((2, 3), np.float32)) for x in parts})

    assert_linear(gradients)


@pytest.mark.native
@pytest.mark.parametrize("command", [cmd.ewsum(), cmd.ewprod()], ids=repr)
def test_a_wide_link_of_a_chain(command, target):
    def gradients(count):
        g = nnc.Graph()
        parts = [g.input(f"x{index}", (5,)) for index in range(count)]
        y = g.add(cmd.neg(), [g.add(command, parts)])
        plan = target.compile(g, outputs=g.backward(g.add(cmd.ewexp(), [y]), wrt=parts))
        feed = {x.name: target.tensor(np.ones(5, np.float32)) for x in parts}
        total = count if isinstance(command, cmd.ewsum) else 1
        for gradient in plan.run(feed).values():
            assert read(gradient) == pytest.approx(-np.exp(-total), rel=1e-6, abs=1e-30)

    assert_linear(gradients)


def routine(target, command, shapes, outputs=None):
    call = command.resolve([Spec(shape, nnc.DType.FLOAT32) for shape in shapes], outputs)
    sides = ([s and Layout.dense(*s) for s in side] for side in (call.inputs, call.outputs))
    return find_backend(target.backend, target.device).prepare(call, *sides)


@pytest.mark.native
def test_the_gradient_of_a_wide_product_takes_two_steps_a_factor_and_no_more_memory(target):
    few, many = (routine(target, cmd.ewprod().backward, [(64,)] * (1 + n)) for n in (20, 500))
    assert len(many.steps) - len(few.steps) == 2 * (500 - 20)
    assert many.scratch_bytes == few.scratch_bytes


def routines(target, command, x, w):
    """The forward and each gradient."""
    y = command.resolve([Spec(shape, nnc.DType.FLOAT32) for shape in (x, w)]).outputs[0].shape
    gradients = ([True, None], [None, True])
    backwards = [routine(target, command.backward, [y, x, w], wanted) for wanted in gradients]
    return [routine(target, command, [x, w]), *backwards]


@pytest.mark.native
@pytest.mark.parametrize("declaration", [cmd.convolution, cmd.convolution_transpose])
@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize(
    ("rank", "stride", "kernel", "dilation"),
    [(1, 500, 1000, 1), (2, 32, 64, 1), (2, 32, 45, 3), (2, 40, 3, 1), (3, 8, 12, 1)],
)
def test_large_strides_take_few_steps(declaration, groups, rank, stride, kernel, dilation, target):
    side = 4 if declaration is cmd.convolution_transpose else 3 * stride + kernel * dilation
    command = declaration(stride, padding=stride // 2, dilation=dilation, groups=groups)
    x, w = (1, 4, *[side] * rank), (4, 4 // groups, *[kernel] * rank)
    assert max(len(each.steps) for each in routines(target, command, x, w)) < 60


SPARSE = [
    {"dilation": 1000, "padding": 1000},
    {"dilation": [1, 10**6], "padding": [1, 10**6]},
    {"dilation": 1001, "padding": 1001, "stride": 2},
]


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize(
    "command",
    [
        *(kind(**each) for kind in (cmd.convolution, cmd.convolution_transpose) for each in SPARSE),
        cmd.convolution(stride=1000, padding=1000),
    ],
    ids=repr,
)
def test_padding_that_no_window_reads_takes_no_memory(command, groups, target):
    command = command.replace(groups=groups)
    shapes = (1, 16, 32, 32), (16, 16 // groups, 3, 3)
    if target.backend != "reference":
        assert max(each.scratch_bytes for each in routines(target, command, *shapes)) < 4 << 20
    x, w = (target.tensor(np.ones(shape, np.float32)) for shape in shapes)
    tracemalloc.start()
    try:
        (y,) = target.execute(command, [x, w])
        dx, dw = target.execute(command.backward, [y, x, w])
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    # The sum of y² is that of y·dy, and so of x·dx and of w·dw.
    assert read(dx).sum(dtype=float) == read(dw).sum(dtype=float) == (read(y) ** 2).sum(dtype=float)
    assert read(y).any()


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize(
    ("command", "w"),
    [
        (cmd.convolution(padding=1000), (1, 256, 3, 3)),
        (cmd.convolution(padding=2000, dilation=1000), (1, 256, 3, 3)),
        (cmd.convolution_transpose(dilation=1000), (256, 1, 3, 3)),
    ],
    ids=repr,
)
def test_a_large_output_of_a_small_image_goes_in_slabs(command, w, target):
    slab_bytes = find_backend(target.backend, target.device).builder(0).slab_bytes
    for each in routines(target, command, (1, 256, 32, 32), w):
        assert each.scratch_bytes < 5 * slab_bytes


@pytest.mark.parametrize("declaration", [cmd.max_pool, cmd.average_pool])
def test_pools_never_visit_their_padding(declaration, target):
    command = declaration(3, stride=1, padding=10**9, dilation=10**9)
    x = np.arange(12.0).reshape(1, 1, 3, 4)
    share = 9 if declaration is cmd.average_pool else 1
    np.testing.assert_allclose(y := target.compute(command, x), x / share)
    dx = nnc.empty(x.shape, "float64", target.device)
    target.execute(command.backward, [target.tensor(each) for each in (x, x, y)], [dx])
    np.testing.assert_allclose(read(dx), x / share)
