"""Random expressions have PyTorch's first and second derivatives, eagerly and compiled."""

import functools

import numpy as np
import pytest
import torch

import nnc
from tests.expressions.random_expressions import as_view, generate
from tests.transforms.helpers import assert_close, total

pytestmark = [pytest.mark.one_isa, pytest.mark.native]


def loss_of(expression, convert):
    def loss(inputs):
        result = expression.evaluate(convert, inputs)
        return total(result * result + result)

    return loss


@functools.cache
def expected(seed):
    """The expression, its gradients, and the gradients of their squared norm."""
    expression = generate(seed, differentiable=True, dtype="float64")
    inputs = {name: torch.tensor(x, requires_grad=True) for name, x in expression.inputs.items()}
    gradients = functools.partial(
        torch.autograd.grad, inputs=list(inputs.values()), create_graph=True, materialize_grads=True
    )
    result = expression.evaluate(torch.tensor, inputs)
    first = gradients((result * result + result).sum())
    second = gradients(sum((each * each).sum() for each in first))
    arrays = ([each.detach().numpy() for each in found] for found in (first, second))
    return expression, *(dict(zip(inputs, found, strict=True)) for found in arrays)


@pytest.mark.parametrize("seed", range(50))
def test_gradients(target, seed):
    expression, first, _ = expected(seed)
    gradient = nnc.grad(loss_of(expression, target.tensor))
    for convert in (target.tensor, functools.partial(as_view, device=target.device, seed=seed)):
        inputs = {name: convert(x) for name, x in expression.inputs.items()}
        assert_close(gradient(inputs), first, 1e-9, str(expression))
    assert_close(nnc.compile(gradient)(inputs), first, 1e-9, str(expression))


@pytest.mark.parametrize("seed", range(50, 75))
def test_second_derivatives(target, seed):
    expression, _, second = expected(seed)
    gradient = nnc.grad(loss_of(expression, target.tensor))
    penalty = nnc.grad(lambda inputs: sum(total(x * x) for x in gradient(inputs).values()))
    inputs = {name: as_view(x, target.device, seed) for name, x in expression.inputs.items()}
    for function in (penalty, nnc.compile(penalty)):
        assert_close(function(inputs), second, 1e-9, str(expression))


@pytest.mark.parametrize("seed", range(20))
def test_writes_through_views(target, seed):
    random = np.random.default_rng(seed)
    places = ["[0]", "[:, 1]", "[2]", ".T[2]", "[..., 0]", ".reshape(9)[::4]", ".reshape(9)[2:5]"]

    def line():
        to, source = (f"{random.choice(['a', 'b'])}{random.choice(places)}" for _ in range(2))
        value = random.choice([f"{source} * x[1]", f"x[0] * {source}", "2.0", "x[:, 2]"])
        return f"{to} {random.choice(['=', '+=', '-='])} {value}"

    lines = "\n".join(line() for _ in range(6))

    def loss(x, zeros):
        names = {"x": x, "a": x * x, "b": zeros}
        exec(lines, names)
        return names["a"] * names["b"] + names["a"]

    array = random.normal(size=(3, 3))
    peer = torch.tensor(array, requires_grad=True)
    # PyTorch refuses a write to a saved tensor, unless it has saved a copy.
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        loss(peer, torch.zeros(3, 3, dtype=torch.float64)).sum().backward()
    found = nnc.grad(lambda x: loss(x, nnc.zeros((3, 3), "float64", target.device)))
    assert_close(found(target.tensor(array)), peer.grad.numpy(), 1e-12, lines)
