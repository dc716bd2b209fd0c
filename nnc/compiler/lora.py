"""Low-rank adaptation (LoRA; Hu et al., 2021): a frozen weight `W` acts as `W + scale·B·A`.

Products, convolutions and lookups get a branch through `A` and `B` beside them, so that `W` stays
a constant of the plan and is packed once. Any other reader gets the sum itself, computed in each
run. Either way one `add` joins the branch to the model, with the model's value first. `merged`
relies on only that and on the adapters' names, so it also works on a graph read from a file.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from nnc import cmd
from nnc.commands.framework.base import Command
from nnc.compiler.weight_uses import WeightUses
from nnc.core.creation import tensor
from nnc.core.dtypes import DType
from nnc.core.errors import GraphError
from nnc.core.shapes import Spec, concrete
from nnc.core.tensor import Tensor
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
    return {
        weight: Adapter(*(stored[name] for name in names))
        for weight in WeightUses(function).names
        if all(name in stored for name in adapter_names(weight))
        for names in [adapter_names(weight)]
    }


def adapted(function: Function, adapters: Mapping[Value, Adapter], dropout: float) -> Function:
    variables = [*function.variables, *(value for each in adapters.values() for value in each)]
    function = dataclasses.replace(function, variables=variables)
    branches = _Branches(function, adapters, dropout)
    for node in function.nodes:
        branches.add(node)
    return function.with_nodes(branches.nodes)


def merged(function: Function) -> Function:
    """Adds each adapter to its weight, which becomes a new variable, and removes the branches."""
    adapters = adapters_of(function)
    function = _without_branches(function, {each.b for each in adapters.values()})
    uses, weights = WeightUses(function), {}
    for weight, adapter in adapters.items():
        # Rounding the sum to the 16 bits that a weight was only stored in would lose most of B·A.
        readers = [node for node in function.nodes if weight in node.inputs]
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
    return kept.clone(lambda value: weights.get(value, value))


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


def _without_branches(function: Function, sources: Collection[Value]) -> Function:
    """Removes what lies between `sources` and the additions that join it to the model."""
    branch: set[Value | None] = set(sources)
    uses, nodes = WeightUses(function).uses, []
    renamed: dict[Value, Value] = {}
    for node in function.nodes:
        if branch.isdisjoint(node.inputs):
            nodes.append(node)
        elif isinstance(node.operation, cmd.add) and node.inputs[0] not in branch:
            base, total = node.operands[0], node.results[0]
            renamed |= {total: base} if base in uses else {base: total}
        else:
            branch.update(node.results)
    if stray := next((v for v in function.results if v in branch), None):
        raise GraphError(f"{stray.name!r} is computed from an adapter alone, so cannot be merged")
    return function.with_nodes(node.renamed(renamed) for node in nodes)


class _Branches(Emitter):
    """Copies a function's nodes, and adds the adapters to those that read an adapted weight."""

    def __init__(self, function: Function, adapters: Mapping[Value, Adapter], p: float) -> None:
        super().__init__((), NameSupply(function.values))
        self._weights, self._adapters, self._p = WeightUses(function), adapters, p
        self._uses = {v: use for v, use in self._weights.uses.items() if use.weight in adapters}
        self._sizes = function.dimensions
        self._sums: dict[Value, Value] = {}

    def add(self, node: Node) -> None:
        adapted = [position for position, value in enumerate(node.inputs) if value in self._uses]
        if not adapted or self._weights.is_derivation(node):
            self.nodes.append(node)
            return
        use, (result, *_) = (
            next(self._uses[v] for v in node.operands if v in self._uses),
            node.results,
        )
        is_whole = len(adapted) == 1 and use.is_transposed is not None
        if not (is_whole and _has_branch(node, adapted[0])):
            sums = {value: self._sum(value) for value in node.operands if value in self._uses}
            self.nodes.append(node.renamed(sums))
            return
        base = self.value(node.operation.name, result.spec)
        self.nodes.append(node._replace(outputs=(base,)))
        adapter = self._adapters[use.weight]
        a, b, scale = (self._converted(value, result.dtype) for value in adapter)
        # Whether the node sees the weight as (B·A)ᵀ.
        is_flipped = use.is_transposed != bool(self._weights.output_axes[use.weight])
        operation, x = node.operation, node.operands[1 - adapted[0]]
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
                operation, self._dropped(x), Adapter(a, b, scale), is_flipped, adapted[0]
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
