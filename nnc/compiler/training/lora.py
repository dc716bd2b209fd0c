"""Low-rank adaptation (LoRA; Hu et al., 2021): a frozen weight `W` acts as `W + scale·B·A`.

Products, convolutions and lookups get a branch through `A` and `B` beside them, so that `W` stays
a constant of the plan and is packed once. Any other reader gets the sum itself, computed in each
run. Either way one `add` joins the branch to the model, with the model's value first. `merged`
relies on only that and on the adapters' names, so it also works on a graph read from a file.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.compiler.weight_uses import Use, WeightUses
from nnc.core.creation import tensor
from nnc.core.dtypes import DType
from nnc.core.errors import GraphError
from nnc.core.shapes import Spec, concrete
from nnc.core.tensor import Tensor
from nnc.ir.control import ControlFlow, OpenBody, all_nodes, inside_bodies, with_bodies
from nnc.ir.emitter import Emitter, NameSupply
from nnc.ir.function import Function
from nnc.ir.interpreter import dense_layout, evaluate
from nnc.ir.nodes import Node, specs_of
from nnc.ir.values import Kind, Value, variable_of
from nnc.ir.variables import Variable
from nnc.ir.views import Permute, Reshape, View

SUFFIXES = (".lora_A.weight", ".lora_B.weight", ".lora_scale")


class Adapter(NamedTuple):
    a: Value
    """[rank, inputs], or a filter with `rank` output channels."""
    b: Value
    """[outputs, rank]."""
    scale: Value


def adapter_names(weight: Value) -> list[str]:
    return [weight.name.removesuffix(".weight") + suffix for suffix in SUFFIXES]


def adapter_specs(weight: Value, output_axis: int, rank: int) -> list[Spec]:
    shape, dtype = list(weight.shape), _adapter_dtype(weight)
    outputs = shape.pop(output_axis if weight.ndim == 2 else 0)
    return [Spec((rank, *shape), dtype), Spec((outputs, rank), dtype), Spec((), dtype)]


def adapters_of(function: Function) -> dict[Value, Adapter]:
    """Maps each adapted weight to its adapter."""
    stored = {value.name: value for value in function.variables}
    if not any(name.endswith(SUFFIXES[-1]) for name in stored):
        return {}
    names = {weight: adapter_names(weight) for weight in WeightUses(function).names}
    return {
        weight: Adapter(*(stored[name] for name in parts))
        for weight, parts in names.items()
        if all(name in stored for name in parts)
    }


def adapted(function: Function, adapters: Mapping[Value, Adapter], dropout: float) -> Function:
    variables = [*function.variables, *(value for each in adapters.values() for value in each)]
    function = dataclasses.replace(function, variables=variables)
    branches = _Branches(function, adapters, dropout)
    return function.with_nodes(branches.added_to(function.nodes))


def merged(function: Function) -> Function:
    """Adds each adapter to its weight, which becomes a new variable, and removes the branches."""
    adapters = adapters_of(function)
    whole = OpenBody((), function.nodes, function.results)
    plain = _without_branches(whole, {each.b for each in adapters.values()}, WeightUses(function))
    function = function.with_nodes(plain.nodes)
    uses, weights = WeightUses(function), {}
    commands = [n for n in all_nodes(function.nodes) if not isinstance(n.operation, ControlFlow)]
    for weight, adapter in adapters.items():
        # Rounding the sum to the 16 bits that a weight was only stored in would lose most of B·A.
        readers = [node for node in commands if weight in node.inputs]
        widened = {
            node.results[0].dtype if isinstance(node.operation, cmd.datatype_conversion) else None
            for node in readers
        }
        dtype = _adapter_dtype(weight) if widened == {_adapter_dtype(weight)} else weight.dtype
        total = _sum(function, weight, adapter, uses.output_axes.get(weight, 0), dtype)
        variable = Variable(total.read_only(), True, uses.names[weight][2:])
        weights[weight] = Value(weight.name, total.layout.spec, Kind.PARAMETER, variable)
    kept = function.with_nodes(n for n in function.nodes if weights.keys().isdisjoint(n.outputs))
    computed = [weight for weight in weights if not weight.variable]
    kept = dataclasses.replace(kept, variables=[*kept.variables, *computed])
    kept = kept.clone(lambda value: weights.get(value, value))
    return kept.with_nodes(_closed_again(kept.nodes))


def _closed_again(nodes: Sequence[Node]) -> list[Node]:
    """Has the arguments of bodies follow their captures, whose dtypes may have changed."""
    return [inside_bodies(node, _closed_again) for node in nodes]


def _adapter_dtype(weight: Value) -> DType:
    return DType.FLOAT64 if weight.dtype is DType.FLOAT64 else DType.FLOAT32


def _sum(function: Function, weight: Value, adapter: Adapter, axis: int, dtype: DType) -> Tensor:
    a, b, scale = (variable_of(value).tensor.to("cpu") for value in adapter)
    a = cmd.mul()(a, scale).reshape((a.shape[0], math.prod(a.shape[1:])))
    is_transposed = weight.ndim == 2 and axis == 1
    delta = cmd.gemm(True, True)(a, b) if is_transposed else cmd.gemm()(b, a)
    base = cmd.datatype_conversion(delta.dtype)(_contents(function, weight))
    total = cmd.add()(base, delta.reshape(concrete(weight.shape)))
    return tensor(cmd.datatype_conversion(dtype)(total))


def _contents(function: Function, value: Value) -> Tensor:
    """Evaluates a value that follows from variables alone."""
    if value.variable:
        return value.variable.tensor.to("cpu")
    node = next(node for node in function.nodes if value in node.outputs)
    inputs = [each and _contents(function, each) for each in node.inputs]
    (result,) = evaluate(node, inputs, lambda v: Tensor.allocate(dense_layout(v), "cpu"), None)
    assert result is not None
    return result


def _without_branches(body: OpenBody, sources: Collection[Value], weights: WeightUses) -> OpenBody:
    """Removes what lies between `sources` and the additions that join it to the model."""
    branch, nodes = set(sources), []
    renamed: dict[Value, Value] = {}
    for node in body.nodes:
        weights.follow(node)
        if branch.isdisjoint(node.operands):
            nodes.append(node)
        elif isinstance(node.operation, ControlFlow):
            bodies = node.operation.opened(node.inputs)
            nodes.append(with_bodies(node, [_without_branches(b, branch, weights) for b in bodies]))
        elif isinstance(node.operation, cmd.add) and node.operands[0] not in branch:
            base, total = node.operands[0], node.results[0]
            renamed |= {total: base} if base in weights.uses else {base: total}
        else:
            branch.update(node.results)
    if stray := next((value for value in body.results if value in branch), None):
        raise GraphError(f"{stray.name!r} is computed from an adapter alone, so cannot be merged")
    return body._replace(nodes=nodes).renamed(renamed)


class _Branches(Emitter):
    """Copies nodes, and adds the adapters to those that read an adapted weight."""

    def __init__(self, function: Function, adapters: Mapping[Value, Adapter], p: float) -> None:
        super().__init__((), NameSupply({*function.values, *_inner_names(function)}))
        self._weights, self._adapters, self._p = WeightUses(function), adapters, p
        self._uses, self._sizes = self._weights.uses, function.dimensions
        self._sums: dict[Value, Value] = {}

    def added_to(self, nodes: Sequence[Node]) -> list[Node]:
        outer = self.nodes, self._sums
        self.nodes, self._sums = [], dict(self._sums)
        for node in nodes:
            self._weights.follow(node)
            self._add(node)
        added = self.nodes
        self.nodes, self._sums = outer
        return added

    def _add(self, node: Node) -> None:
        operation = node.operation
        operands = (
            operation.operands(node.inputs) if isinstance(operation, ControlFlow) else node.inputs
        )
        adapted = {
            position: value
            for position, value in enumerate(operands)
            if value in self._uses and self._uses[value].weight in self._adapters
        }
        if len(adapted) == 1:
            ((position, value),) = adapted.items()
            if self._uses[value].is_transposed is not None and _has_branch(node, position):
                self._add_branch(node, position, self._uses[value])
                return
        if not self._weights.is_derivation(node):
            inputs = (self._sum(x) if x and i in adapted else x for i, x in enumerate(node.inputs))
            node = node._replace(inputs=tuple(inputs))
        self.nodes.append(inside_bodies(node, self.added_to))

    def _add_branch(self, node: Node, position: int, use: Use) -> None:
        (result,) = node.results
        base = self.value(node.operation.name, result.spec)
        self.nodes.append(node._replace(outputs=(base,)))
        adapter = self._adapters[use.weight]
        a, b, scale = (self._converted(value, result.dtype) for value in adapter)
        # Whether the node sees the weight as (B·A)ᵀ.
        is_flipped = use.is_transposed != bool(self._weights.output_axes[use.weight])
        operation, x = node.operation, node.operands[1 - position]
        if isinstance(operation, cmd.index_select):
            rows = self._emit(cmd.index_select(int(is_flipped)), a if is_flipped else b, x)
            rows = self._emit(Permute([*range(1, rows.ndim), 0]), rows) if is_flipped else rows
            low = self._emit(cmd.mul(), rows, scale)
            term = self._emit(cmd.gemm(transpose_b=is_flipped), low, b if is_flipped else a, None)
        elif isinstance(operation, cmd.convolution):
            low = self._emit(cmd.mul(), self._emit(operation, self._dropped(x), a, None), scale)
            ones = (1,) * (a.ndim - 2)
            shape = (
                (*b.shape, *ones) if operation.layout == "nchw" else (b.shape[0], *ones, b.shape[1])
            )
            pointwise = cmd.convolution(layout=operation.layout)
            term = self._emit(pointwise, low, self._emit(Reshape(shape), b), None)
        else:
            assert isinstance(operation, cmd.gemm)
            term = self._product(
                operation, self._dropped(x), Adapter(a, b, scale), is_flipped, position
            )
        self.nodes.append(Node(cmd.add(), (base, term), (result,)))

    def _product(
        self, gemm: cmd.gemm, x: Value, adapter: Adapter, is_flipped: bool, position: int
    ) -> Value:
        """Multiplies `x` by the two factors of the weight at `position`, the nearer one first."""
        a, b, scale = adapter
        flip = is_flipped != (gemm.transpose_b if position else gemm.transpose_a)
        left, right = (a, b) if flip else (b, a)
        if position:
            low = self._emit(cmd.gemm(gemm.transpose_a, flip), x, left, None)
            return self._emit(cmd.gemm(False, flip), self._emit(cmd.mul(), low, scale), right, None)
        low = self._emit(cmd.gemm(flip, gemm.transpose_b), right, x, None)
        return self._emit(cmd.gemm(flip), left, self._emit(cmd.mul(), low, scale), None)

    def _sum(self, value: Value) -> Value:
        if value not in self._sums:
            delta = self._converted(self._delta(value), value.dtype)
            self._sums[value] = self._emit(cmd.add(), value, delta)
        return self._sums[value]

    def _delta(self, value: Value) -> Value:
        """`scale·B·A`, seen through the same views as `value` sees its weight."""
        weight, _, producer = self._uses[value]
        if producer:
            source = self._delta(producer.operands[0])
            return self._emit(producer.operation, source) if producer.operation.is_view else source
        a, b, scale = self._adapters[weight]
        a = self._emit(Reshape((a.shape[0], -1)), self._emit(cmd.mul(), a, scale))
        if weight.ndim == 2 and self._weights.output_axes[weight]:
            return self._emit(cmd.gemm(True, True), a, b, None)
        return self._emit(Reshape(weight.shape), self._emit(cmd.gemm(), b, a, None))

    def _dropped(self, x: Value) -> Value:
        return self._emit(cmd.dropout(self._p), x) if self._p else x

    def _converted(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self._emit(cmd.datatype_conversion(dtype), x)

    def _emit(self, operation: Command | View, *inputs: Value | None) -> Value:
        _, specs = operation.infer_node(specs_of(inputs), None, self._sizes)
        outputs = tuple(spec and self.value("lora", spec) for spec in specs)
        self.nodes.append(node := Node(operation, inputs, outputs))
        return node.results[0]


def _inner_names(function: Function) -> set[str]:
    return {value.name for node in all_nodes(function.nodes) for value in node.results}


def _has_branch(node: Node, position: int) -> bool:
    """Whether the weight at `position` can be replaced by its two factors, one after the other."""
    operation, weight = node.operation, node.inputs[position]
    if isinstance(operation, cmd.convolution):
        return position == 1 and operation.groups == 1
    if isinstance(operation, cmd.index_select):
        is_lookup = position == 0 and not node.operands[1].dtype.is_float
        return is_lookup and operation.axis in (0, -2) and weight is not None and weight.ndim == 2
    return (
        isinstance(operation, cmd.gemm) and position < 2 and weight is not None and weight.ndim == 2
    )
