"""The optimisers, and gradient clipping.

Values that may change from step to step, such as the learning rate, reach a formula as tensors of
rank 0. A prepared step then serves every iteration.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from nnc import cmd
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.commands.optimizers import NORM_EPSILON, AdamBase, Optimizer, clipped, scheduled
from nnc.core.dtypes import DType

Regions: TypeAlias = list[Region]


class Factors(NamedTuple):
    """Mirrors `step_factors` in shared/optimizer_kernels.h."""

    gain: Region
    rate: Region
    undamped: Region
    m_boost: Region
    v_boost: Region
    pace: Region
    shrink: Region


@lowerings.forward(cmd.sgd, cmd.adam, cmd.adamw, cmd.lamb, cmd.rmsprop)
def _step(
    builder: Primitives, command: Optimizer, controls: Region | None = None, **operands: Any
) -> None:
    real = compute_dtype(operands["x"].dtype)
    update(builder, command, step_factors(builder, command, controls, real), operands)


def step_factors(
    builder: Primitives, command: Optimizer, controls: Region | None, real: DType
) -> Factors:
    """Derives the factors of one step, which serve all tensors that have the compute dtype."""
    params = command.params
    fields = {name: params.get(name, 0) for name in ("scale", "beta1", "beta2", "dampening")}
    fields["decay"] = params["decay"] if command.decouples_decay else 0
    if controls:
        fields["controls_stride"] = controls.strides[0]
    else:
        fields["controls"] = (params.get("step", 1), params["rate"], 1)
    table = builder.scratch((len(Factors._fields),), real)
    builder.for_each(
        "derive_step_factors", real, "nnc_step_settings", fields, 1, 1, table, controls
    )
    return Factors(*(table[index] for index in range(table.size)))


def update(
    builder: Primitives, command: Optimizer, factors: Factors, operands: Mapping[str, Any]
) -> None:
    inputs, outputs = (
        [region for slot in side if (region := operands.get(slot.name))]
        for side in (command.reads, command.writes)
    )
    _UPDATES[type(command)](builder, command, factors, inputs, outputs)


@lowerings.forward(scheduled)
def _scheduled(builder: Primitives, command: scheduled, **operands: Any) -> None:
    _step(builder, command.optimizer, **operands)


# Each of these takes the inputs [g, x, state...] and the outputs [new_x, new state...].


def _sgd(
    builder: Primitives, command: cmd.sgd, factors: Factors, inputs: Regions, outputs: Regions
) -> None:
    (g, x, *m), (new_x, *new_m) = inputs, outputs
    if not command.momentum and not new_m:
        builder.map("sgd", new_x, [g, x, factors.gain, factors.rate], command.decay)
        return
    m, new_m = m or [builder.filled((), x.dtype, 0)], new_m or [builder.like(new_x)]
    inputs = [g, x, *m, factors.gain, factors.rate, factors.undamped]
    scalars = (command.decay, command.momentum, command.nesterov)
    builder.map("momentum_sgd", [new_x, *new_m], inputs, *scalars)


def _moment_scalars(command: AdamBase) -> tuple[float, ...]:
    return command.beta1, 1 - command.beta1, command.beta2, 1 - command.beta2, command.epsilon


def _adam(
    builder: Primitives, command: cmd.adam, factors: Factors, inputs: Regions, outputs: Regions
) -> None:
    g, x, *state = inputs
    others = [*state, factors.gain, factors.pace, factors.v_boost]
    scalars = (0 if command.decouples_decay else command.decay, *_moment_scalars(command))
    if not command.amsgrad:
        builder.map("adam", outputs, [g, x, *others, factors.shrink], *scalars)
        return
    if command.decouples_decay and command.decay:
        # The formula has as many operands as a map can take, so this needs a pass of its own.
        x = builder.mapped("mul", factors.shrink.dtype, [x, factors.shrink], 1)
    builder.map("amsgrad", outputs, [g, x, *others], *scalars)


def _lamb(
    builder: Primitives, command: cmd.lamb, factors: Factors, inputs: Regions, outputs: Regions
) -> None:
    x, (new_x, *new_state) = inputs[1], outputs
    direction = builder.like(x, compute_dtype(x.dtype))
    inputs = [*inputs, factors.gain, factors.m_boost, factors.v_boost]
    scalars = (command.decay, *_moment_scalars(command))
    builder.map("lamb_direction", [direction, *new_state], inputs, *scalars)
    norms = [
        builder.reduced("squares", [1] * x.rank, DType.FLOAT64, values, root=True)
        for values in (x, direction)
    ]
    rate = builder.mapped("trusted_rate", direction.dtype, [*norms, factors.rate])
    builder.map("descend", new_x, [x, direction, rate])


def _rmsprop(
    builder: Primitives, command: cmd.rmsprop, factors: Factors, inputs: Regions, outputs: Regions
) -> None:
    scalars = (command.decay, command.alpha, 1 - command.alpha, command.momentum, command.epsilon)
    builder.map("rmsprop", outputs, [*inputs, factors.gain, factors.rate], *scalars)


_UPDATES: dict[type[Optimizer], Callable[..., None]] = {
    cmd.sgd: _sgd,
    cmd.adam: _adam,
    cmd.adamw: _adam,
    cmd.lamb: _lamb,
    cmd.rmsprop: _rmsprop,
}


@lowerings.forward(clipped)
def _clipped(
    builder: Primitives, command: clipped, controls: Region, g: list[Region], new_controls: Region
) -> None:
    squares = builder.scratch((len(g),), WIDE)
    for index, gradient in enumerate(g):
        builder.reduce("squares", squares[index].reshape([1] * gradient.rank), gradient)
    norm = builder.reduced("sum", (1,), WIDE, squares, root=True)
    bounds = builder.filled((2,), WIDE, command.limit)
    builder.map("add", bounds[1:], [norm, builder.filled((), WIDE, NORM_EPSILON)], 1, 1)
    builder.copy(new_controls[:2], controls[:2])
    builder.map(
        "divide", new_controls[2:], [bounds[:1], builder.reduced("max", (1,), WIDE, bounds)]
    )
