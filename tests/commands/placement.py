"""Operands as random views of larger buffers."""

from nnc.testing.canaries import STYLES, GuardedTensor, check_on_views, run_on_views

__all__ = ["STYLES", "GuardedTensor", "check_on_views", "run_on_views"]
