"""The tensors that flow through a function, in static single assignment (SSA) form."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Literal, NamedTuple

from nnc.core.dtypes import DType
from nnc.core.shapes import Shape, Spec
from nnc.core.tensor import Tensor
from nnc.ir.variables import Variable


class Kind(enum.StrEnum):
    INPUT = "input"
    STATE = "state"
    """A tensor that a session keeps from one run to the next."""
    PARAMETER = "parameter"
    CONSTANT = "constant"
    BOUND = "bound"
    """A tensor that is captured by reference, so that each run sees its current contents."""
    UPDATED = "updated"
    """A parameter or optimiser state that each run overwrites, or the value that it then has."""
    COMPUTED = "computed"


class Origin(NamedTuple):
    """Identifies a value of an imported model, however nnc translates that model into nodes."""

    model: str
    """A digest of the model's file."""
    name: str
    """The value's name in the file. For a variable, the name of its initializer."""
    is_plain: bool
    """Whether every release has translated the model into the same nodes."""
    initial: Tensor | None = None
    """For an input that was a state before the model was exported, that state's first contents."""


class Value:
    """A tensor that is written once. Its sizes may be named, and it compares by identity."""

    __slots__ = ("kind", "name", "origin", "spec", "variable")

    def __init__(
        self,
        name: str,
        spec: Spec,
        kind: Kind = Kind.COMPUTED,
        variable: Variable | None = None,
        origin: Origin | None = None,
    ) -> None:
        self.name = name
        self.spec = spec
        self.kind = kind
        self.variable = variable
        self.origin = origin

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.spec.rank

    @property
    def trainable(self) -> bool:
        """Whether this is a parameter that `minimize` trains by default."""
        return self.variable is not None and self.variable.trainable

    if TYPE_CHECKING:  # tells type checkers that `value and x` is either None or x

        def __bool__(self) -> Literal[True]: ...

    def __repr__(self) -> str:
        return f"<symbol {self.name!r} {self.spec}>"


def variable_of(value: Value) -> Variable:
    assert value.variable, f"{value.name!r} has no storage"
    return value.variable
