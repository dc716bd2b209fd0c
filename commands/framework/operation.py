"""The protocol that commands and views share, so that a pass need not tell them apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeAlias

from nnc.core.dims import Size
from nnc.core.shapes import Spec

Specs: TypeAlias = Sequence[Spec | None]
# For each output: its spec if the caller has one, True to have it inferred, None to skip it.
Wanted: TypeAlias = Sequence[Spec | bool | None]
Sizes: TypeAlias = Mapping[str, Size]


class Operation:
    """What a node of a graph applies to its inputs. Equal operations compute the same."""

    name: ClassVar[str]
    is_backward: ClassVar[bool] = False
    is_view: ClassVar[bool]
    """Whether the one output aliases the memory of the one input, so that nothing runs."""

    @property
    def title(self) -> str:
        """What messages call this operation."""
        return self.name

    @property
    def is_pure(self) -> bool:
        """Whether the outputs depend on the inputs alone, and there is no other effect."""
        return True

    @property
    def is_random(self) -> bool:
        """Whether this operation draws random numbers."""
        return False

    def is_identity(self, x: Spec) -> bool:
        """Whether the first output always equals the first input, which has the spec `x`."""
        return False

    def infer_node(
        self, inputs: Specs, outputs: Wanted | None, sizes: Sizes
    ) -> tuple[Specs, Specs]:
        """Checks a node, and returns the specs of the inputs that it uses and of its outputs.

        `sizes` holds the named dimensions of the node's graph.
        """
        raise NotImplementedError
