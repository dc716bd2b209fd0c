"""The command that turns a number which a graph computes into a named dimension."""

from __future__ import annotations

from typing import Annotated

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import Expected, accepts
from nnc.commands.framework.registry import register
from nnc.core import dims
from nnc.core.dtypes import INDICES
from nnc.core.shapes import Spec

__all__ = ["dimension"]


@accepts(type="string")
def _dimension_name(value: object) -> str:
    if not isinstance(value, str) or not dims.is_name(value) or dims.parse(value) != value:
        raise Expected("a name of letters, digits and _")
    return str(value)


@register
class dimension(Forward):
    """`y = x`, for an integer of rank 0. In a graph, it also defines the named dimension `called`.

    Later nodes may use that name as they use the sizes of inputs. In each run it has the value of
    `x`, which must not be negative.
    """

    called: Annotated[str, _dimension_name]
    no_gradient = "x, y"
    flops_per_element = 0
    accepted_dtypes = INDICES

    @property
    def is_pure(self) -> bool:
        """The name that it defines is an effect, which merging or folding the node would lose."""
        return False

    @property
    def defined_dimensions(self) -> tuple[str]:
        return (self.called,)

    def infer(self, x: Spec) -> Spec:
        rules.common_dtype(self.accepted_dtypes, x=x)
        rules.require_shape("x", x, ())
        return x
