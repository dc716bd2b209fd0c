import pytest

from nnc import extend
from nnc.backends import base
from nnc.commands.framework import registry


@pytest.fixture(autouse=True)
def _forget_registrations(monkeypatch):
    """Other tests expect to find the built-in commands and backends alone."""
    built_in = dict(registry.registered)
    monkeypatch.setattr(base, "_added", {})
    yield
    registry._declarations.clear()
    registry._declarations.update(built_in)


@pytest.fixture
def declared():
    """A command with no implementation yet."""

    @extend.register
    class power(extend.Forward):
        """Raises `x` to a power."""

        exponent: extend.Number = 2
        backward_reads = "dy, x"

        def infer(self, x):
            return extend.Spec(x.shape, extend.common_dtype(x=x))

    return power


@pytest.fixture
def power(declared):
    """The same, defined in NumPy."""
    extend.forward(declared)(lambda command, x: x**command.exponent)
    extend.backward(declared)(
        lambda command, dy, x: dy * command.exponent * x ** (command.exponent - 1)
    )
    return declared
