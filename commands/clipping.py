"""The command with which a training step limits the norm of its gradients."""

from __future__ import annotations

from nnc.commands.framework.base import Forward
from nnc.commands.framework.parameters import NonNegative
from nnc.core.shapes import Spec

# PyTorch's, added to the norm.
NORM_EPSILON = 1e-6


class clipped(Forward):
    """An optimiser's controls, with the factor that brings the norm of all `g` within `limit`."""

    limit: NonNegative
    inputs = "controls, g..."
    outputs = "new_controls"

    def infer(self, controls: Spec, g: list[Spec]) -> Spec:
        return controls
