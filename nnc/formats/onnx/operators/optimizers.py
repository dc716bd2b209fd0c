"""The optimisers of ONNX's training preview.

Their rate and step count are tensors, and their formulas differ in small ways from those of nnc's
optimiser commands, so they are composed of arithmetic.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnc import cmd
from nnc.core.errors import OperandError
from nnc.formats.onnx.converter import Op, operator
from nnc.ir.symbols import Symbol

_DOMAIN = "ai.onnx.preview.training"


def _update_each(
    op: Op, inputs: Sequence[Symbol], states: int, update: Callable[..., Sequence[Symbol]]
) -> list[Symbol]:
    """Calls `update(x, gradient, *states)` for each tensor. ONNX lists all of one role together."""
    count, rest = divmod(len(inputs), 2 + states)
    if rest or len(op.outputs) != count * (1 + states):
        raise OperandError(f"each tensor needs {2 + states} inputs and {1 + states} outputs")
    regularise, results = cmd.add(op.attribute("norm_coefficient")), []
    for index in range(count):
        x, gradient, *own = inputs[index::count]
        results.append(update(x, op.apply(regularise, x, gradient), *own))
    return [each for role in zip(*results, strict=True) for each in role]


def _descend(op: Op, x: Symbol, rate: Symbol, direction: Symbol) -> Symbol:
    return op.apply(cmd.sub(), x, op.apply(cmd.mul(), op.cast(rate, x.dtype), direction))


def _over_root(op: Op, x: Symbol, squares: Symbol) -> Symbol:
    epsilon = op.constant(op.attribute("epsilon"), x.dtype)
    return op.apply(cmd.ewdiv(), x, op.apply(cmd.add(), op.apply(cmd.ewsqrt(), squares), epsilon))


def _after_first_step(op: Op, step: Symbol, later: Symbol, first: Symbol) -> Symbol:
    is_later = op.apply(cmd.greater(), step, op.constant(0, step.dtype))
    return op.apply(cmd.where(), is_later, later, first)


@operator(f"{_DOMAIN}.Adagrad")
def _adagrad(op: Op, rate: Symbol, step: Symbol, *inputs: Symbol) -> list[Symbol]:
    one, decay = op.constant(1, rate.dtype), cmd.add(beta=op.attribute("decay_factor"))
    rate = op.apply(cmd.ewdiv(), rate, op.apply(decay, one, op.cast(step, rate.dtype)))

    def update(x: Symbol, gradient: Symbol, squares: Symbol) -> Sequence[Symbol]:
        squares = op.apply(cmd.add(), squares, op.apply(cmd.mul(), gradient, gradient))
        return _descend(op, x, rate, _over_root(op, gradient, squares)), squares

    return _update_each(op, inputs, 1, update)


@operator(f"{_DOMAIN}.Momentum")
def _momentum(op: Op, rate: Symbol, step: Symbol, *inputs: Symbol) -> list[Symbol]:
    carry = cmd.add(op.attribute("alpha"))
    is_nesterov = op.choice("mode", "standard", "nesterov") == "nesterov"

    def update(x: Symbol, gradient: Symbol, velocity: Symbol) -> Sequence[Symbol]:
        push = _after_first_step(op, step, op.scaled(gradient, op.attribute("beta")), gradient)
        velocity = op.apply(carry, velocity, push)
        direction = op.apply(carry, velocity, gradient) if is_nesterov else velocity
        return _descend(op, x, rate, direction), velocity

    return _update_each(op, inputs, 1, update)


@operator(f"{_DOMAIN}.Adam")
def _adam(op: Op, rate: Symbol, step: Symbol, *inputs: Symbol) -> list[Symbol]:
    alpha, beta = op.attribute("alpha"), op.attribute("beta")
    count = op.widened(step)
    first, second = (
        op.apply(
            cmd.sub(),
            op.constant(1, count.dtype),
            op.apply(cmd.pow(), op.constant(decay, count.dtype), count),
        )
        for decay in (alpha, beta)
    )
    correction = op.cast(op.apply(cmd.ewdiv(), op.apply(cmd.ewsqrt(), second), first), rate.dtype)
    rate = _after_first_step(op, step, op.apply(cmd.mul(), rate, correction), rate)

    def update(x: Symbol, gradient: Symbol, mean: Symbol, squares: Symbol) -> Sequence[Symbol]:
        mean = op.apply(cmd.add(alpha, 1 - alpha), mean, gradient)
        squares = op.apply(
            cmd.add(beta, 1 - beta), squares, op.apply(cmd.mul(), gradient, gradient)
        )
        x = _descend(op, x, rate, _over_root(op, mean, squares))
        return op.scaled(x, 1 - op.attribute("norm_coefficient_post")), mean, squares

    return _update_each(op, inputs, 2, update)
