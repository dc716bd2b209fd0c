"""Optimisers, each of which updates one tensor by one step, and gradient clipping."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from nnc.commands.framework import rules, slots
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import (
    DecayRate,
    Flag,
    Fraction,
    NonNegative,
    Number,
    Step,
    unchecked,
)
from nnc.commands.framework.registry import register
from nnc.commands.framework.slots import Slot
from nnc.core.dtypes import DType
from nnc.core.errors import OperandError, ParameterError
from nnc.core.shapes import Spec

if TYPE_CHECKING:
    from nnc.core.operands import Operand, R

__all__ = ["adam", "adamw", "lamb", "rmsprop", "sgd"]

# Clipping adds this to the norm before it divides, as PyTorch does.
NORM_EPSILON = 1e-6


class Optimizer(Forward):
    """Takes a gradient `g`, the weights `x` and their state. Returns the new weights and state."""

    inputs = "g, x, m, v"
    outputs = "new_x, new_m, new_v"
    in_place = "new_x=x, new_m=m, new_v=v"
    flops_per_element = 10
    decouples_decay: ClassVar[bool] = False
    """True for decoupled weight decay. Otherwise `decay·x` is added to the gradient."""

    if TYPE_CHECKING:

        def __call__(self, *inputs: Operand[R] | None, **options: Any) -> Any: ...

    @property
    def state_slots(self) -> tuple[str, ...]:
        """The state that these parameters need, as the slots after `g` and `x`. It starts at 0."""
        return ("m", "v")

    def infer(self, g: Spec, x: Spec, **state: Spec | None) -> Specs:
        return _updated_specs(x, g=g, **state)


def _updated_specs(x: Spec, g: Spec, **state: Spec | None) -> Specs:
    rules.common_dtype(x=x, g=g, **state)
    for name, spec in {"g": g, **state}.items():
        rules.require_shape(name, spec, x.shape)
    return [x] * (1 + len(state))


@register
class sgd(Optimizer):
    """Gradient descent, with momentum if asked.

    With `g = scale·g + decay·x`: `new_m = momentum·m + (1 - dampening)·g`, and
    `new_x = x - rate·new_m`, or `x - rate·(g + momentum·new_m)` with `nesterov`. An absent `m`
    counts as zeros. PyTorch does not dampen its first step, so pass `dampening=0` for that step to
    match it.
    """

    rate: NonNegative
    scale: Number = 1
    decay: NonNegative = 0
    momentum: NonNegative = 0
    dampening: Fraction = 0
    nesterov: Flag = False
    inputs = "g, x, m?"
    outputs = "new_x, new_m?"
    in_place = "new_x=x, new_m=m"

    def check_parameters(self) -> None:
        if self.dampening and (self.nesterov or not self.momentum):
            raise ParameterError("dampening needs momentum, and no nesterov", "dampening")

    @property
    def state_slots(self) -> tuple[str, ...]:
        return ("m",) if self.momentum else ()


class AdamBase(Optimizer):
    """An optimiser with running means of the gradient and its square, bias-corrected by `step`."""

    step: Step = None
    rate: NonNegative = 1e-3
    scale: Number = 1
    decay: NonNegative = 0
    beta1: DecayRate = 0.9
    beta2: DecayRate = 0.999
    epsilon: NonNegative = 1e-8

    @property
    def least_v(self) -> float:
        """A lower bound on `v / m²`, from the Cauchy-Schwarz inequality."""
        slack = 1 - self.beta1**2 / self.beta2 if self.beta2 else 0
        return max(slack, 0) * (1 - self.beta2) / (1 - self.beta1) ** 2

    def infer(self, g: Spec, x: Spec, **state: Spec | None) -> Specs:
        if self.step is None:
            raise ParameterError("step is required, except in Graph.minimize", "step")
        return super().infer(g, x, **state)


@register
class adam(AdamBase):
    """Adam, at a `step` that counts from 1.

    With `g = scale·g + decay·x`: `new_m = beta1·m + (1 - beta1)·g`, `new_v` likewise from `beta2`
    and `g²`, and `new_x = x - rate·m̂ / (√v̂ + epsilon)`, where `m̂ = new_m / (1 - beta1^step)` and
    `v̂` likewise. With `amsgrad`, `new_vmax = max(vmax, new_v)` takes the place of `new_v` in `v̂`.
    """

    amsgrad: Flag = False
    inputs = "g, x, m, v, vmax?"
    outputs = "new_x, new_m, new_v, new_vmax?"
    in_place = "new_x=x, new_m=m, new_v=v, new_vmax=vmax"

    @property
    def state_slots(self) -> tuple[str, ...]:
        return ("m", "v", "vmax") if self.amsgrad else ("m", "v")

    @property
    def reads(self) -> tuple[Slot, ...]:
        return slots.parse(self.inputs.rstrip("?") if self.amsgrad else self.inputs)

    @property
    def writes(self) -> tuple[Slot, ...]:
        return slots.parse(self.outputs.rstrip("?") if self.amsgrad else self.outputs)

    def check_outputs(self, known: Mapping[str, Any]) -> None:
        if not self.amsgrad and (known["vmax"] or known["new_vmax"]):
            raise OperandError("vmax and new_vmax need amsgrad")


@register
class adamw(adam):
    """Adam with decoupled weight decay: `decay` multiplies `x` by `1 - rate·decay`.

    It is not added to the gradient. Everything else is as in `adam`.
    """

    decay: NonNegative = 0.01
    decouples_decay = True


@register
class lamb(AdamBase):
    """LAMB: Adam's update, rescaled in proportion to the norm of the weights.

    With the moments of `adamw`: `u = m̂ / (√v̂ + epsilon) + decay·x`, and
    `new_x = x - rate·u·‖x‖/‖u‖`. The ratio of the 2-norms is 1 if either is 0.
    """

    epsilon: NonNegative = 1e-6
    decouples_decay = True


@register
class rmsprop(Optimizer):
    """RMSprop: divides the gradient by its running root mean square.

    With `g = scale·g + decay·x`: `new_v = alpha·v + (1 - alpha)·g²`,
    `new_m = momentum·m + g / (√new_v + epsilon)`, and `new_x = x - rate·new_m`.
    """

    rate: NonNegative = 0.01
    scale: Number = 1
    decay: NonNegative = 0
    alpha: Fraction = 0.99
    momentum: NonNegative = 0
    epsilon: NonNegative = 1e-8


class scheduled(Forward):
    """An optimiser that reads its changing hyperparameters from a tensor at run time.

    `controls` holds the step number, counted from 1, the learning rate, and a factor that
    multiplies the gradient in addition to `scale`. The first two replace the optimiser's own
    parameters. Step 1 is not dampened.

    The gradient may have another precision than the weights, as with float32 master weights.
    """

    optimizer: Annotated[Optimizer, unchecked]
    in_place = adam.in_place
    flops_per_element = Optimizer.flops_per_element

    @property
    def title(self) -> str:
        return self.optimizer.title

    @property
    def reads(self) -> tuple[Slot, ...]:
        return tuple(map(Slot, ("controls", "g", "x", *self.optimizer.state_slots)))

    @property
    def writes(self) -> tuple[Slot, ...]:
        return tuple(Slot(f"new_{name}") for name in ("x", *self.optimizer.state_slots))

    def infer(self, controls: Spec, g: Spec, x: Spec, **state: Spec) -> Specs:
        rules.require_spec("controls", controls, Spec((3,), DType.FLOAT64))
        return _updated_specs(x, g._replace(dtype=x.dtype), **state)


class clipped(Forward):
    """Gradient clipping by the global norm.

    Copies the `controls` of `scheduled`, and sets their factor so that the norm of all `g` together
    is at most `limit`.
    """

    limit: NonNegative
    inputs = "controls, g..."
    outputs = "new_controls"

    def infer(self, controls: Spec, g: list[Spec]) -> Spec:
        return controls
