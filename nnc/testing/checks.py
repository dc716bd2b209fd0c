"""The gradient check and the comparison of a backend with the reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from nnc.commands.framework.base import Command, Specs
from nnc.core.creation import as_tensor
from nnc.core.dtypes import Array, as_dtype
from nnc.core.errors import OperandError, brief
from nnc.core.shapes import Spec
from nnc.execute import Operands
from nnc.testing.arrays import generator, spec_of, wide, widened
from nnc.testing.canaries import STYLES, check_on_views
from nnc.testing.sample_call import SampleCall, Target, read


def check_gradient(
    command: Command,
    inputs: Operands,
    outputs: Specs | None = None,
    *,
    backend: str | None = None,
    device: str = "cpu",
    step: float = 1e-6,
    tolerance: float = 1e-7,
) -> int:
    """Check in float64 that the backward is the derivative of the forward at `inputs`.

    Each gradient must agree with a central difference along a random direction, which is off by
    about `step`² from curvature and by 1e-16 / `step` from rounding. `outputs` gives specs where
    the required outputs are not the ones to check. Returns the number of elements checked.
    """
    given, target = _sample_of(command, inputs, outputs), Target(backend, device)
    sample = given.replace(
        inputs=list(map(widened, given.inputs)),
        outputs=[y and Spec(y.shape, as_dtype(wide(y.dtype))) for y in given.outputs],
    )
    backward, checked = sample.backward(sample.run(target)), 0
    for position, gradient in enumerate(backward.run(target)):
        if gradient is None:
            continue
        direction = generator(sample.title, position).standard_normal(gradient.shape)
        changes = _central_differences(sample, target, position, step * direction, backward.inputs)
        terms = changes / (2 * step)
        claimed = (gradient * direction).sum()
        if not abs(terms.sum() - claimed) <= tolerance * (1 + abs(terms).sum()):
            raise AssertionError(
                f"{sample.title}: {backward.call.output_slots[position].name} gives a slope of "
                f"{claimed} where finite differences give {terms.sum()}"
            )
        checked += gradient.size
    return checked


def _central_differences(
    sample: SampleCall, target: Target, position: int, move: Array, weights: Sequence[Array | None]
) -> Array:
    """Returns the terms of Σ weights·(f(x + move) - f(x - move)), where x is one input."""
    above, below = (
        sample.with_input(position, np.asarray(sample.inputs[position] + sign * move)).run(target)
        for sign in (1, -1)
    )
    with np.errstate(invalid="ignore"):
        terms = [
            np.ravel(weight * (high - low))
            for weight, high, low in zip(weights, above, below, strict=False)
            if weight is not None and high is not None and low is not None
        ]
    return np.concatenate(terms)


def compare_backends(
    command: Command,
    inputs: Operands,
    outputs: Specs | None = None,
    *,
    backend: str | None = None,
    device: str = "cpu",
    backward: bool = False,
    magnitude: Callable[[int], ArrayLike] | None = None,
) -> None:
    """Check that a backend gives the reference's values, on dense operands and on random views.

    It must also leave its inputs, and the memory around its outputs, as they were. With `backward`,
    the command's backward is checked instead, on random gradients. Integers must be equal. A float
    may be off by a few roundings of `magnitude(output's position)`, the size of the terms that it
    is summed from: by default the largest value among the inputs and that output.
    """
    sample = _sample_of(command, inputs, outputs).replace(given_magnitude=magnitude)
    sample = sample.backward() if backward else sample
    for styles in (["dense"], ["scattered"], STYLES):
        check_on_views(sample, Target(backend, device), *styles)


def _sample_of(command: Command, inputs: Operands, outputs: Specs | None) -> SampleCall:
    if not isinstance(command, Command) or not isinstance(inputs, list | tuple):
        found = f"{brief(command)} and {brief(inputs)}"
        raise OperandError(f"expected a command and a list of operands, found {found}")
    arrays = [None if operand is None else read(as_tensor(operand)) for operand in inputs]
    call = command.resolve(list(map(spec_of, arrays)), outputs)
    title = f"{command} on {', '.join(str(spec_of(array)) for array in arrays)}"
    return SampleCall(title, command, arrays, list(call.outputs))
