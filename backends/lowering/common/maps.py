"""Helpers for lowering a command to element-wise formulas, and for broadcast gradients."""

from __future__ import annotations

from collections.abc import Sequence

from nnc import cmd
from nnc.backends.base import Implementation
from nnc.backends.lowering.primitives import Activation, Primitives, compute_dtype
from nnc.backends.region import Region
from nnc.commands.framework.base import Forward
from nnc.core.dtypes import DType


def formula_of(command: Forward) -> tuple[str, list[float]]:
    """Returns the name and the scalars of a command's formula.

    The name joins the command's name and its text parameters, as in "gelu_tanh". The other
    parameters are the scalars, in their order.
    """
    values = command.params.values()
    name = "_".join([command.name, *(v for v in values if isinstance(v, str) and v != "none")])
    return name, [value for value in values if not isinstance(value, str)]


def activation_of(command: Forward | None, dtype: DType) -> Activation | None:
    """Returns the formula with which an epilogue applies `command` to results of `dtype`."""
    if isinstance(command, cmd.clamp):
        return Activation("clamp", command.bounds(dtype))
    if command is None:
        return None
    name, scalars = formula_of(command)
    return Activation(name, tuple(scalars))


def unbroadcast(
    builder: Primitives,
    gradient: Region,
    dy: Region,
    factor: float = 1,
    other: Region | None = None,
) -> None:
    """Writes `factor·dy·other` to `gradient`, summed where its input was broadcast."""
    gradient = gradient.reshape((1,) * (dy.rank - gradient.rank) + gradient.shape)
    if gradient.shape == dy.shape:
        builder.map("mul" if other else "scale", gradient, [dy, other] if other else [dy], factor)
        return
    total = gradient if factor == 1 else builder.like(gradient, compute_dtype(dy.dtype))
    builder.reduce("products" if other else "sum", total, dy, y=other)
    if total is not gradient:
        builder.map("scale", gradient, [total], factor)


def map_unbroadcast(
    builder: Primitives,
    formula: str,
    gradient: Region | None,
    inputs: Sequence[Region],
    *scalars: float,
) -> None:
    """Writes a formula's result to `gradient`, if that is wanted, and sums it like `unbroadcast`.

    The formula's first input is `dy`.
    """
    dy = inputs[0]
    if gradient and gradient.shape == dy.shape:
        builder.map(formula, gradient, inputs, *scalars)
    elif gradient:
        with builder.scope():
            terms = builder.mapped(formula, compute_dtype(dy.dtype), inputs, *scalars)
            unbroadcast(builder, gradient, terms)


def map_formula(builder: Primitives, command: Forward, y: Region, **inputs: Region) -> None:
    """Lowers a forward to the formula of its own name."""
    formula, scalars = formula_of(command)
    builder.map(formula, y, list(inputs.values()), *scalars)


def map_gradient_formula(
    builder: Primitives, command: Forward, dx: Region, **inputs: Region
) -> None:
    """Lowers a unary command's backward to the formula `<name>_gradient`."""
    formula, scalars = formula_of(command)
    builder.map(f"{formula}_gradient", dx, list(inputs.values()), *scalars)


def gradient_formulas(**gradients: tuple[str, ...]) -> Implementation:
    """Returns a backward that computes each input's gradient with one formula.

    `da=("divide", "b")` means `da = divide(dy, b)`, summed where `a` was broadcast.
    """

    def backward(builder: Primitives, command: Forward, dy: Region, **operands: Region) -> None:
        for name, (formula, *inputs) in gradients.items():
            map_unbroadcast(builder, formula, operands[name], [dy, *(operands[x] for x in inputs)])

    return backward
