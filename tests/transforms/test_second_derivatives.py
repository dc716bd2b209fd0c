"""Each tangent rule agrees with finite differences of the command's own backward."""

import numpy as np
import pytest
import torch

import nnc
from nnc import cmd
from tests.transforms.helpers import assert_close, random, total

UNARY = """abs atan cos elu erf ewexp floor gelu hard_sigmoid hard_swish leaky_relu mish neg
    reciprocal relu sigmoid sin softplus swish tan tanh softmax log_softmax transpose trilu
    data_transfer reduce_sum reduce_mean reduce_norm2 sinh cosh asinh expm1"""
ROWS = nnc.tensor([2, 0, 2])
IMAGE = (2, 4, 5, 4)
CASES = [
    *((getattr(cmd, name)(), (3, 4)) for name in UNARY.split()),
    *((getattr(cmd, name)(), (3, 1), (2, 1, 4)) for name in ("sub", "ewdiv", "min", "max", "mod")),
    (cmd.atan2(), (3, 1), (4,)),
    (lambda x: nnc.asin(x / 9) * nnc.acos(x / 9) + nnc.atanh(x / 9) * nnc.log1p(x / 9), (5,)),
    (lambda x: nnc.acosh(x * x + 2), (5,)),
    (cmd.add(2, -3), (3, 1), (4,)),
    (cmd.mul(3), (3, 1), (4,)),
    (cmd.cmul(), (3, 4), (4,)),
    (cmd.ewsum(), (3, 1), (4,), ()),
    (cmd.ewprod(), (3, 1), (4,), ()),
    (cmd.prelu(), (3, 4), (4,)),
    (cmd.gelu("tanh"), (5,)),
    (cmd.scalar_mul(3), (5,)),
    (cmd.clamp(-0.5, 0.5), (9,)),
    (cmd.dropout(seed=1), (9,)),
    (cmd.gemm(), (2, 3, 4), (4, 5), (5,)),
    (cmd.gemm(True, True), (4, 3), (2, 5, 4)),
    (cmd.gemm(), (4,), (4,)),
    (cmd.convolution(2, 1, groups=2), IMAGE, (6, 2, 3, 3), (6,)),
    (cmd.convolution(layout="nhwc"), IMAGE, (3, 2, 2, 4), (3,)),
    (cmd.convolution_transpose(2, 1, 1), (2, 3, 4), (3, 2, 3), (2,)),
    (cmd.average_pool(2), IMAGE),
    (cmd.pad([(1, 2), (0, 1)], value=3), (3, 4)),
    (cmd.pad([(1, 2), (0, 1)], "reflect"), (3, 4)),
    (cmd.concat(1), (3, 1), (3, 2)),
    (cmd.tile((2, 1)), (3, 4)),
    (cmd.cumsum(1), (3, 4)),
    (cmd.flip(0), (3, 4)),
    (cmd.mse(), (3, 4), (3, 4)),
    (cmd.mse("row_sum"), (3, 4), (3, 4)),
    (cmd.mse("none"), (3, 4), (3, 4)),
    *((getattr(cmd, f"reduce_{name}")(1, False), (3, 4)) for name in ("max", "norm1", "norm2")),
    (lambda x: cmd.ewsqrt()(x * x + 1) + cmd.ewlog()(x * x + 1), (5,)),
    (lambda a, b: (a * a + 1) ** b, (3, 1), (4,)),
    (lambda x: cmd.ewdiv()(None, x), (5,)),
    (lambda a, b: cmd.where()(a > 0, a, b), (3, 1), (4,)),
    (lambda x: cmd.masked_fill(7)(x, x > 0), (3, 4)),
    (lambda x: x[ROWS] * x[ROWS, 1:2] + x[0] * x[1], (3, 4)),
    (lambda x: x.T.reshape(2, 2, 3).expand(5, 2, 2, 3), (3, 4)),
    (lambda x, new: cmd.scatter_elements()(x, ROWS[:2], new), (4,), (2,)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: getattr(case[0], "name", "expression"))
def test_hessian_times_a_vector(case):
    function, *shapes = case
    point, direction = (
        [random(*shape, seed=seed + i, dtype="float64") for i, shape in enumerate(shapes)]
        for seed in (0, 9)
    )
    # The sine makes the gradient that reaches the command depend on the operands too.
    gradient = nnc.grad(lambda operands: total(cmd.sin()(function(*operands))))

    def slope(operands):
        return sum(total(g * v) for g, v in zip(gradient(operands), direction, strict=True))

    after, before = (
        gradient([x + step * v for x, v in zip(point, direction, strict=True)])
        for step in (1e-7, -1e-7)
    )
    expected = [(a - b) / 2e-7 for a, b in zip(after, before, strict=True)]
    assert_close(nnc.grad(slope)(point), expected, 1e-5)


def test_a_third_derivative():
    assert nnc.grad(nnc.grad(nnc.grad(lambda x: x**4 + cmd.tanh()(x - 2))))(2.0).item() == 46


@pytest.mark.parametrize(("power", "expected"), [(0, 0), (1, 0), (2, 2), (3, 0)])
def test_powers_at_zero(power, expected):
    assert nnc.grad(nnc.grad(lambda x: x**power))(0.0).item() == expected


def test_the_norm_of_zeros_has_finite_derivatives():
    gradient = nnc.grad(cmd.reduce_norm2())
    assert nnc.grad(lambda x: total(gradient(x)))(nnc.zeros(3)).tolist() == [0, 0, 0]


def test_the_rest_is_refused_by_name():
    gradient = nnc.grad(lambda x: total(cmd.layer_norm()(x) * x))
    with pytest.raises(nnc.Error, match="layer_norm has no second derivative"):
        nnc.grad(lambda x: total(gradient(x)))(random(2, 3))


def test_a_graph_can_be_differentiated_twice():
    graph = nnc.Graph()
    x = graph.input("x", ("batch", 2))
    (first,) = graph.backward(cmd.sin()(x) * x[:1] * 0 + x * x * x, x)
    (second,) = graph.backward(first, x)
    graph.output("second", second)
    feed = random(3, 2)
    assert_close(graph.compile().run({"x": feed})["second"], 6 * feed)


@pytest.mark.one_isa
@pytest.mark.native
@pytest.mark.parametrize("transform", [lambda function: function, nnc.compile])
def test_a_gradient_penalty(target, transform):
    def critic(nn):
        layers = nn.Conv2d(2, 3, 3, 2, 1), nn.LeakyReLU(0.2), nn.Flatten(), nn.Linear(27, 4)
        return nn.Sequential(*layers, nn.Tanh(), nn.Linear(4, 1))

    def penalty(net, x):
        slopes = nnc.grad(net)(x).reshape(x.shape[0], -1)
        return cmd.reduce_mean(keepdims=False)((cmd.reduce_norm2(1)(slopes) - 1) ** 2)

    peer, net, x = critic(torch.nn), critic(nnc.nn), random(3, 2, 6, 6).numpy()
    net.load_state_dict({name: value.numpy() for name, value in peer.state_dict().items()})
    images = torch.tensor(x, requires_grad=True)
    (slopes,) = torch.autograd.grad(peer(images).sum(), images, create_graph=True)
    ((slopes.flatten(1).norm(dim=1) - 1) ** 2).mean().backward()
    expected = {
        name: np.zeros(value.shape) if value.grad is None else value.grad.numpy()
        for name, value in peer.named_parameters()
    }
    assert_close(transform(nnc.grad(penalty))(net.to(target.device), target.tensor(x)), expected)
