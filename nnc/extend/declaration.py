"""The base class for commands that other packages declare."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from nnc.commands.framework import base, slots
from nnc.commands.framework.slots import Slot
from nnc.core.dtypes import DType, as_dtype
from nnc.core.errors import ShapeError, brief
from nnc.core.shapes import Spec, as_shape


class Forward(base.Forward):
    """The base of a declaration. Annotated fields are the command's parameters.

    It adds one thing to the base of the built-in commands: what `infer` returns is checked, and
    may give shapes and dtypes as `nnc.zeros` takes them.
    """

    accepted_dtypes: ClassVar[Sequence[DType]] = ()
    """Shown by `nnc commands`, which says "unknown" unless the declaration lists them."""

    def output_specs(self, input_slots: Sequence[Slot], inputs: base.Specs) -> list[Spec | None]:
        """The shape and dtype of each output, for these inputs."""
        found = self.infer(**slots.by_name(input_slots, inputs))
        specs: list[Any] = list(found) if type(found) in (list, tuple) else [found]
        if not all(spec is None or isinstance(spec, Spec) for spec in specs):
            raise ShapeError(f"infer must return a Spec for each output, found {brief(found)}")
        return [spec and Spec(as_shape(spec.shape), as_dtype(spec.dtype)) for spec in specs]
