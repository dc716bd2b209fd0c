"""Watches one metric of the log, to keep the best model and to stop early.

Both follow from the log alone, so a resumed run comes to the same decisions.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nnc.core.errors import ParameterError, brief, suggestion
from nnc.training.metrics import Epoch


class Monitor(NamedTuple):
    metric: str
    mode: str

    @staticmethod
    def of(metric: str | None, mode: str | None, logged: Collection[str]) -> Monitor:
        if metric is None:
            metric = "validation_loss" if "validation_loss" in logged else "loss"
        if not isinstance(metric, str) or metric not in logged:
            raise ParameterError(
                f"the log has no metric {brief(metric)}{suggestion(metric, logged)}"
            )
        mode = mode or {"loss": "min", "accuracy": "max"}.get(metric.rpartition("_")[2])
        if mode is None:
            raise ParameterError(f"state by `mode` whether the best {metric!r} is 'min' or 'max'")
        return Monitor(metric, mode)

    def best(self, history: Sequence[Epoch]) -> Epoch:
        """The earliest of the best epochs. One that has no number is the worst."""

        def badness(epoch: Epoch) -> float:
            value = epoch.columns().get(self.metric)
            if value is None or math.isnan(value):
                return math.inf
            return value if self.mode == "min" else -value

        return min(history, key=badness)
