"""Operands as random views of larger buffers."""

from nnc.testing.canaries import STYLES, GuardedTensor, check_on_views, place, run_on_views, tensors

__all__ = ["STYLES", "GuardedTensor", "check_on_views", "place", "run_on_views", "tensors"]
