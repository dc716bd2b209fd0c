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
    """The function that a graph's node applies to its inputs. Equal operations compute the same."""

    name: ClassVar[str]
    is_backward: ClassVar[bool] = False
    is_view: ClassVar[bool]
    """True if the only output aliases the memory of the only input, so that nothing runs."""

    @property
    def title(self) -> str:
        """The name of this operation in messages."""
        return self.name

    @property
    def is_pure(self) -> bool:
        """True if the outputs depend on the inputs alone, and there is no side effect."""
        return True

    @property
    def is_random(self) -> bool:
        """True if this operation draws random numbers."""
        return False

    @property
    def defined_dimensions(self) -> Sequence[str]:
        """The named dimensions that get their sizes when a node with this operation runs."""
        return ()

    def is_identity(self, x: Spec) -> bool:
        """Returns True if the first output always equals the first input, whose spec is `x`."""
        return False

    def infer_node(
        self, inputs: Specs, outputs: Wanted | None, sizes: Sizes
    ) -> tuple[Specs, Specs]:
        """Checks a node, and returns the specs of the inputs that it uses and of its outputs.

        `sizes` holds the named dimensions of the node's graph.
        """
        raise NotImplementedError
