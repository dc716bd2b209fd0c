"""Learning-rate schedules for `Graph.minimize`.

A schedule is any function from the step, counted from 1, to a factor on the optimiser's rate.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

from nnc.commands.framework.parameters import between, checked, integer
from nnc.core.errors import ParameterError, brief

__all__ = ["Schedule", "cosine", "linear", "step", "warmup"]

Schedule: TypeAlias = Callable[[int], float]
"""A function from the step, counted from 1, to a factor for the learning rate."""


def warmup(steps: int, then: Schedule | None = None) -> Schedule:
    """Linear warm-up to 1 at step `steps`. The schedule `then` follows, counting from 1 again."""
    steps = int(checked("warmup: steps", steps, between(0, math.inf, integer)))
    if then is not None and not callable(then):
        raise ParameterError(f"warmup: then must be a schedule, found {brief(then)}", "then")
    return functools.partial(_warmup, steps, then)


def step(every: int, factor: float = 0.1) -> Schedule:
    """Step decay: starts at 1, and is multiplied by `factor` after each `every` steps."""
    every = checked("step: every", every, between(1, math.inf, integer))
    factor = float(checked("step: factor", factor, between(0, math.inf)))
    return functools.partial(_step, every, factor)


def cosine(steps: int, floor: float = 0.0) -> Schedule:
    """Cosine annealing: falls from 1 at the first step, and stays at `floor` after `steps`."""
    steps = checked("cosine: steps", steps, between(1, math.inf, integer))
    floor = checked("cosine: floor", floor, between(0, 1))
    return functools.partial(_cosine, steps, floor)


def linear(steps: int, floor: float = 0.0) -> Schedule:
    """Linear decay: falls from 1 at the first step, and stays at `floor` after `steps`."""
    steps = checked("linear: steps", steps, between(1, math.inf, integer))
    floor = checked("linear: floor", floor, between(0, 1))
    return functools.partial(_linear, steps, floor)


# These are module-level functions and not closures, so that a trainer pickles with its schedule.
def _warmup(steps: int, then: Schedule | None, step: int) -> float:
    if step <= steps:
        return step / steps
    return 1.0 if then is None else then(step - steps)


def _step(every: int, factor: float, step: int) -> float:
    return factor ** ((step - 1) // every)


def _linear(steps: int, floor: float, step: int) -> float:
    return floor + (1 - floor) * max(1 - (step - 1) / steps, 0)


def _cosine(steps: int, floor: float, step: int) -> float:
    return floor + (1 - floor) * (1 + math.cos(math.pi * min((step - 1) / steps, 1))) / 2
