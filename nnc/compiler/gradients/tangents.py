"""Tangent rules, from which autodiff gets second derivatives.

A backward computes `dx = Jᵀ·dy`, where J is its forward's Jacobian. If `t` is the gradient that
reaches `dx`, then `⟨t, dx⟩ = ⟨J·t, dy⟩`. So the gradient for `dy` is the tangent `J·t` (a
Jacobian-vector product). The gradients for the forward's operands are those of that tangent, seeded
with `dy`. One rule, which builds `J·t` from ordinary nodes, therefore gives them all.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from nnc import cmd
from nnc.commands.convolution import ConvolutionBase
from nnc.commands.elementwise import Stepwise
from nnc.commands.framework import slots
from nnc.commands.framework.base import Command, Forward
from nnc.commands.indexing import Gather, Scatter
from nnc.commands.movement import Rearrangement
from nnc.core.errors import GraphError
from nnc.core.shapes import Spec
from nnc.ir.emitter import Emitter, NameSupply
from nnc.ir.nodes import Node, specs_of
from nnc.ir.values import Value
from nnc.ir.views import Expand, Reshape, View

PRODUCTS = (cmd.mul, cmd.cmul, cmd.gemm, ConvolutionBase)
"""Commands that are linear in each of their first two inputs."""

_LINEAR = (
    *(cmd.reduce_sum, cmd.reduce_mean, cmd.cumsum, cmd.average_pool, cmd.upsample, cmd.roi_align),
    *(cmd.concat, cmd.pad, cmd.tile, cmd.flip, cmd.trilu, cmd.strided_copy, Rearrangement, Gather),
    *(cmd.datatype_conversion, cmd.data_transfer, cmd.dft),
)
_PIECEWISE_LINEAR = (
    *(cmd.add, cmd.sub, cmd.ewsum, cmd.neg, cmd.scalar_mul, cmd.min, cmd.max, cmd.mod, cmd.abs),
    *(cmd.where, cmd.masked_fill, cmd.dropout, cmd.clamp, Stepwise),
    *(cmd.relu, cmd.leaky_relu, cmd.hard_sigmoid),
)
_PIECEWISE_LINEAR_REDUCTIONS = (cmd.reduce_max, cmd.reduce_min, cmd.reduce_norm1)


def has_no_curvature(command: Forward) -> bool:
    """Whether the backward depends on the forward's operands only in steps, if at all."""
    return _is_linear(command) or isinstance(
        command, _PIECEWISE_LINEAR + _PIECEWISE_LINEAR_REDUCTIONS
    )


def tangent(
    backward: Node, incoming: Iterable[Value | None], names: NameSupply
) -> tuple[list[Node], Value]:
    """Returns nodes that compute `J·t`, and their result. `incoming` has a `t` for each `dx`."""
    call = _Tangent(backward, incoming, names)
    result = call.build().broadcast_to(call.dy)
    return call.nodes, result.value


def _is_linear(command: Forward) -> bool:
    if isinstance(command, Scatter):
        return command.params["reduction"] in ("none", "add")
    return isinstance(command, _LINEAR)


Operand: TypeAlias = "_Term | float"


class _Term:
    """A value with operators, which append nodes, so that a rule can be written as a formula."""

    def __init__(self, emitter: Emitter, value: Value) -> None:
        self.emitter, self.value = emitter, value

    def through(self, command: Command, *others: Operand) -> _Term:
        """Applies `command` to this term and `others`."""
        values = [self.value, *(self.lift(other).value for other in others)]
        call = command.resolve(specs_of(values))
        (spec,) = call.outputs
        assert spec
        return _emit(self.emitter, command, slots.padded(values, call.input_slots, "inputs"), spec)

    def lift(self, operand: Operand) -> _Term:
        if isinstance(operand, _Term):
            return operand
        return _emit(self.emitter, cmd.set(operand), (), Spec((), self.value.dtype))

    def broadcast_to(self, spec: Spec) -> _Term:
        if self.value.spec == spec:
            return self
        return _emit(self.emitter, Expand(spec.shape), [self.value], spec)

    def select(self, test: Command, bound: float, if_true: Operand, if_false: Operand) -> _Term:
        """Chooses by a comparison of this term with `bound`."""
        condition = self.through(test, bound)
        return condition.through(cmd.where(), self.lift(if_true), self.lift(if_false))

    def __add__(self, other: Operand) -> _Term:
        return self.through(cmd.add(), other)

    def __sub__(self, other: Operand) -> _Term:
        return self.through(cmd.sub(), other)

    def __rsub__(self, other: float) -> _Term:
        return self.lift(other) - self

    def __mul__(self, other: Operand) -> _Term:
        return self.through(cmd.mul(), other)

    def __truediv__(self, other: Operand) -> _Term:
        return self.through(cmd.ewdiv(), other)

    def __rtruediv__(self, other: float) -> _Term:
        return self.lift(other) / self

    __radd__, __rmul__ = __add__, __mul__


def _emit(
    emitter: Emitter, operation: Command | View, inputs: Iterable[Value | None], spec: Spec
) -> _Term:
    result = emitter.value(operation.name, spec)
    emitter.nodes.append(Node(operation, tuple(inputs), (result,)))
    return _Term(emitter, result)


def _sum(terms: Iterable[_Term | None]) -> _Term:
    return functools.reduce(operator.add, filter(None, terms))


def _gelu_slope(x: _Term, command: cmd.gelu) -> _Term:
    if command.approximate == "none":
        density = (-0.5 * x * x).through(cmd.ewexp()) * (1 / math.sqrt(2 * math.pi))
        return 0.5 + 0.5 * (x * math.sqrt(0.5)).through(cmd.erf()) + x * density
    scale, cubic = math.sqrt(2 / math.pi), 0.044715
    tanh = (scale * x * (1 + cubic * x * x)).through(cmd.tanh())
    return 0.5 * (1 + tanh + x * (1 - tanh * tanh) * scale * (1 + 3 * cubic * x * x))


def _swish_slope(x: _Term, command: Forward) -> _Term:
    sigmoid = x.through(cmd.sigmoid())
    return sigmoid * (1 + x * (1 - sigmoid))


def _mish_slope(x: _Term, command: Forward) -> _Term:
    tanh = x.through(cmd.softplus()).through(cmd.tanh())
    return tanh + x * (1 - tanh * tanh) * x.through(cmd.sigmoid())


def _hard_swish_slope(x: _Term, command: Forward) -> _Term:
    return x.select(cmd.less_equal(), -3, 0, x.select(cmd.less(), 3, x / 3 + 0.5, 1))


def _elu_slope(x: _Term, command: cmd.elu) -> _Term:
    # The clamp keeps the branch that is not chosen finite, and so its gradient 0.
    below = command.alpha * x.through(cmd.clamp(max=0)).through(cmd.ewexp())
    return x.select(cmd.greater(), 0, 1, below)


# The derivative of each smooth function of one variable, from the operand that its backward reads.
_SLOPES: dict[type[Forward], Callable[[_Term, Any], _Term]] = {
    cmd.ewexp: lambda y, _: y,
    cmd.ewsqrt: lambda y, _: 0.5 / y,
    cmd.ewlog: lambda x, _: 1 / x,
    cmd.reciprocal: lambda y, _: -1 * y * y,
    cmd.erf: lambda x, _: 2 / math.sqrt(math.pi) * (-1 * x * x).through(cmd.ewexp()),
    cmd.sin: lambda x, _: x.through(cmd.cos()),
    cmd.cos: lambda x, _: -1 * x.through(cmd.sin()),
    cmd.tan: lambda y, _: 1 + y * y,
    cmd.atan: lambda x, _: 1 / (1 + x * x),
    cmd.asin: lambda x, _: 1 / ((1 - x) * (1 + x)).through(cmd.ewsqrt()),
    cmd.acos: lambda x, _: -1 / ((1 - x) * (1 + x)).through(cmd.ewsqrt()),
    cmd.sinh: lambda x, _: x.through(cmd.cosh()),
    cmd.cosh: lambda x, _: x.through(cmd.sinh()),
    cmd.asinh: lambda x, _: 1 / (1 + x * x).through(cmd.ewsqrt()),
    cmd.acosh: lambda x, _: 1 / ((x - 1) * (x + 1)).through(cmd.ewsqrt()),
    cmd.atanh: lambda x, _: 1 / ((1 - x) * (1 + x)),
    cmd.expm1: lambda x, _: x.through(cmd.ewexp()),
    cmd.log1p: lambda x, _: 1 / (1 + x),
    cmd.sigmoid: lambda y, _: y * (1 - y),
    cmd.tanh: lambda y, _: 1 - y * y,
    cmd.softplus: lambda x, _: x.through(cmd.sigmoid()),
    cmd.gelu: _gelu_slope,
    cmd.swish: _swish_slope,
    cmd.mish: _mish_slope,
    cmd.hard_swish: _hard_swish_slope,
    cmd.elu: _elu_slope,
}


class _Tangent(Emitter):
    """The operands of one backward node, and the nodes of its tangent."""

    def __init__(self, node: Node, incoming: Iterable[Value | None], names: NameSupply) -> None:
        super().__init__((), names)
        call = node.call()
        self._node, self._backward, self._forward = node, call.command, call.command.forward
        self._t = [value and _Term(self, value) for value in incoming]
        if self._forward.writes[0].variadic and len(call.inputs) > 3:
            raise self._refusal()
        assert node.inputs[0]
        self.dy = node.inputs[0].spec
        self._given = [
            x if spec else None for x, spec in zip(node.inputs, call.inputs, strict=False)
        ]
        self._given += [None] * (len(call.inputs) - len(self._given))
        self._first = (len(self._given) - len(call.outputs)) // 2
        self._t += [None] * (len(call.outputs) - len(self._t))
        self._read = [_Term(self, x) for x in self._given[self._first :] if x]
        """The forward's inputs and outputs, as far as the backward reads them."""

    def build(self) -> _Term:
        forward, read, t = self._forward, self._read, self._t
        if _is_linear(forward):
            return self._linear()
        if isinstance(forward, _PIECEWISE_LINEAR):
            return _sum(self._piecewise_linear(i, term) for i, term in enumerate(t) if term)
        if isinstance(forward, (*PRODUCTS, cmd.ewprod)):
            return _sum(self._product(i, term) for i, term in enumerate(t) if term)
        if len(t) == 1 and t[0]:
            return self._of_one_input(t[0])
        if isinstance(forward, cmd.ewdiv):
            b, y = read
            return _sum([t[0], t[1] and -1 * y * t[1]]) / b
        if isinstance(forward, cmd.pow):
            return _sum([t[0] and t[0] * _by_base(*read), t[1] and t[1] * _by_exponent(*read)])
        if isinstance(forward, cmd.atan2):
            a, b = read
            return _sum([t[0] and t[0] * b, t[1] and -1 * t[1] * a]) / (a * a + b * b)
        if isinstance(forward, cmd.prelu):
            x, slope = read
            by_x = t[0] and t[0] * x.select(cmd.greater(), 0, 1, slope)
            return _sum([by_x, t[1] and t[1] * x.select(cmd.greater(), 0, 0, x)])
        if isinstance(forward, cmd.mse):
            terms = 2 * (read[0] - read[1]) * _sum([t[0], t[1] and -1 * t[1]])
            axes = range(forward.kept_axes(terms.value.ndim), terms.value.ndim)
            total = cmd.reduce_mean if forward.averages else cmd.reduce_sum
            return terms.through(total(tuple(axes), keepdims=False)) if axes else terms
        raise self._refusal()

    def _of_one_input(self, t: _Term) -> _Term:
        forward, read = self._forward, self._read
        if slope := _SLOPES.get(type(forward)):
            return t * slope(read[0], forward)
        if isinstance(forward, cmd.softmax):
            return read[0] * (t - (t * read[0]).through(cmd.reduce_sum(forward.axis)))
        if isinstance(forward, cmd.log_softmax):
            return t - (t * read[0].through(cmd.ewexp())).through(cmd.reduce_sum(forward.axis))
        if isinstance(forward, _PIECEWISE_LINEAR_REDUCTIONS):
            ones = _emit(self, cmd.set(1), (), self.dy).value
            slopes = _emit(self, self._backward, [ones, *self._given[1:]], t.value.spec)
            return (t * slopes).through(cmd.reduce_sum(forward.axis, forward.keepdims))
        if isinstance(forward, cmd.reduce_norm2):
            x, y = read
            total = (t * x).through(cmd.reduce_sum(forward.axis, forward.keepdims))
            return y.select(cmd.equal(), 0, 0, total / y.select(cmd.equal(), 0, 1, y))
        raise self._refusal()

    def _linear(self) -> _Term:
        """Applies the forward itself, to zeros where an input has no tangent."""
        forward, inputs = self._forward, []
        if isinstance(forward, cmd.pad):
            forward = forward.replace(value=0)
        call = self._node.call()
        known = {slot.name: spec for slot, spec in zip(call.input_slots, call.inputs, strict=True)}
        inert = forward.no_gradient.replace(",", " ").split()
        for position, t in enumerate(self._t, self._first):
            name, given = call.input_slots[position].name, self._given[position]
            if name in inert or t:
                inputs.append(t.value if t else given)
            else:
                spec = given.spec if given else forward.implied_input(name, known)
                assert spec
                inputs.append(_emit(self, cmd.set(0), (), spec).value)
        return _emit(self, forward, inputs, self.dy)

    def _piecewise_linear(self, position: int, t: _Term) -> _Term:
        """Without broadcasting, an element-wise Jacobian is diagonal, and so its own transpose."""
        inputs = [t.broadcast_to(self.dy).value, *self._given[1:]]
        if source := inputs[self._first + position]:
            inputs[self._first + position] = _Term(self, source).broadcast_to(self.dy).value
        result = self.value("tangent", self.dy)
        outputs = tuple(result if i == position else None for i in range(len(self._t)))
        self.nodes.append(Node(self._backward, tuple(inputs), outputs))
        return _Term(self, result)

    def _product(self, position: int, t: _Term) -> _Term:
        forward, factors = self._forward, list(self._read)
        if position < len(factors):
            factors[position] = t
            return factors[0].through(forward, *factors[1:])
        if isinstance(forward, ConvolutionBase) and forward.params["layout"] == "nchw":
            shape = (*t.value.shape, *[1] * (self.dy.rank - 2))
            return _emit(self, Reshape(shape), [t.value], Spec(shape, self.dy.dtype))
        return t  # that of a bias

    def _refusal(self) -> GraphError:
        return GraphError(f"{self._forward.title} has no second derivative")


def _by_base(a: _Term, b: _Term) -> _Term:
    return b * a.through(cmd.pow(), b.select(cmd.equal(), 0, 1, b - 1))


def _by_exponent(a: _Term, b: _Term) -> _Term:
    return a.through(cmd.pow(), b) * a.select(cmd.equal(), 0, 1, a).through(cmd.ewlog())
