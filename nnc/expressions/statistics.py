"""Batch norm that moves its running statistics, as a layer does."""

from __future__ import annotations

from typing import Any

from nnc.commands.normalization import batch_norm
from nnc.core.shapes import Spec
from nnc.expressions.dispatch import apply
from nnc.ir.shared import SharedTensor, current_trace, keeps_writes


def tracked_batch_norm(command: batch_norm, x: Any, *others: Any) -> Any:
    """Returns `y`. In a graph the statistics are left to the trainer, which updates them itself."""
    statistics = others[2:]
    is_tracked = command.training and statistics and (keeps_writes() or not current_trace())
    if not is_tracked or not all(isinstance(each, SharedTensor) for each in statistics):
        return apply(command, x, *others)
    specs = [Spec(each.shape, each.dtype) for each in (x, *statistics)]
    y, *moved = apply(command, x, *others, out=specs)
    for statistic, new in zip(statistics, moved, strict=True):
        statistic[...] = new
    return y
