"""Other packages' commands are differentiated eagerly, as the built-in ones are."""

import weakref

import pytest

import nnc
from nnc import cmd, extend
from tests.transforms.helpers import live, total


def test_the_first_derivative_works_and_the_second_is_refused(power):
    gradient = nnc.grad(power(3))
    assert gradient(2.0).item() == nnc.compile(gradient)(nnc.tensor(2.0)).item() == 12
    with pytest.raises(nnc.Error, match="power has no second derivative"):
        nnc.grad(gradient)(2.0)


def test_saved_tensors_are_freed_as_the_backward_goes():
    made, counts = [], []

    def backward(command, dy):
        counts.append(live(made))
        return dy

    @extend.register
    class probe(extend.Forward):
        backward_reads = "dy"

        def infer(self, x):
            return x

    extend.forward(probe)(lambda command, x: x)
    extend.backward(probe)(backward)

    def f(x):
        for _ in range(4):
            x = cmd.tanh()(probe()(x))
            made.append(weakref.ref(x.storage))
        return total(x)

    assert nnc.grad(f)(nnc.zeros(2)).tolist() == [1, 1]
    assert counts == [3, 2, 1, 0]
