"""The table in which each family's module registers its lowerings."""

from __future__ import annotations

from collections.abc import Callable

from nnc.backends.base import F, Implementations
from nnc.commands.framework.base import Forward

lowerings = Implementations()


def self_adjoint(declaration: type[Forward]) -> Callable[[F], F]:
    """Registers the lowering of a linear command whose backward applies the forward to `dy`."""

    def register(lower: F) -> F:
        lowerings.backward(declaration)(lambda *call, dy, dx: lower(*call, x=dy, y=dx))
        return lowerings.forward(declaration)(lower)

    return register
