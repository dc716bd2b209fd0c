"""Replaces each weight by its smaller form, and a node that gives its readers floats again."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from nnc import cmd
from nnc.core.creation import as_tensor
from nnc.core.dtypes import Array, DType
from nnc.core.errors import error_context
from nnc.core.tensor import Tensor
from nnc.formats.data.casting import checked_cast, upcast_bfloat16
from nnc.ir.emitter import NameSupply
from nnc.ir.function import Function
from nnc.ir.interpreter import evaluate_stored
from nnc.ir.nodes import Node
from nnc.ir.quantized import Quantized
from nnc.ir.values import Kind, Value, variable_of
from nnc.ir.variables import Variable
from nnc.quantization import rounding
from nnc.quantization.weights import Weight, unused_name

# As in llama.cpp. Groups of this size keep a language model's outliers from spoiling whole rows.
DEFAULT_GROUP = 32


class Format(NamedTuple):
    """How weights are to be stored."""

    name: str
    group: int | None
    is_static: bool
    """Whether activations have fixed ranges. Integer products are then fastest without groups."""

    def bits(self, weight: Weight) -> int:
        """A language model's logits lose too much at 4 bits."""
        if self.name == "int4" and (self.group or not weight.gives_logits):
            return 4
        return 8 if self.name.startswith("int") else 16

    def group_of(self, weight: Weight) -> int | None:
        """The number of weights that share a scale, or None for a whole channel."""
        use, group = weight.main_use, self.group
        if group is None and (self.bits(weight) == 4 or not (self.is_static or use.is_convolution)):
            group = DEFAULT_GROUP
        depth = int(weight.value.shape[use.depth])
        is_ragged = use.is_convolution and group is not None and depth % group
        return None if is_ragged or (not use.is_convolution and depth <= (group or 0)) else group


def replace_weights(function: Function, weights: Iterable[Weight], form: Format) -> Function:
    """Returns `function` with the weights in this format. The old ones may remain, unread."""
    readers: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in function.nodes:
        for value in node.operands:
            readers[value].append(node)
    names, results = NameSupply(function.values), set(function.results)
    variables = {value: [value] for value in function.variables}
    replacements: dict[Value, Value] = {}
    decoders: list[Node] = []
    for weight in weights:
        old, bits = weight.value, form.bits(weight)
        if old.dtype == form.name or (weight.decoder and _bits(weight.decoder) <= bits):
            continue
        # A weight that is only read as another dtype is decoded straight to that.
        read = [] if old in results else _conversions(readers[old])
        spec = read[0].spec if read else old.spec
        with error_context(f"weight {old.name!r}"):
            if bits == 16:
                parts = [_narrowed(weight, DType(form.name))]
                if old.name in function.outputs:  # the output keeps its name and its dtype
                    parts[0].name = names.fresh(old.name)
                new = Value(names.fresh("datatype_conversion"), spec)
                decoders.append(Node(cmd.datatype_conversion(spec.dtype), (*parts,), (new,)))
            else:
                command, parts = _coded(weight, form, spec.dtype, function)
                new = Value(old.name, spec)
                decoders.append(Node(command, (*parts, None)[:3], (new,)))
        replacements.update(dict.fromkeys([old, *read], new))
        variables[old] = parts
    kept = [node for node in function.nodes if replacements.keys().isdisjoint(node.results)]
    function = dataclasses.replace(
        function,
        variables=[value for parts in variables.values() for value in parts],
        nodes=[*decoders, *kept],
    )
    return function.clone(lambda value: replacements.get(value, value))


def _bits(decoder: Node) -> int:
    assert isinstance(decoder.operation, cmd.dequantize)
    return decoder.operation.bits * decoder.operands[0].dtype.itemsize


def _conversions(readers: list[Node]) -> list[Value]:
    """Returns the readers' results, if all of them convert to the same float dtype."""
    if not all(isinstance(node.operation, cmd.datatype_conversion) for node in readers):
        return []
    converted = [node.results[0] for node in readers]
    is_uniform = len({value.dtype for value in converted}) == 1 and converted[0].dtype.is_float
    return converted if is_uniform else []


def _array(weight: Weight) -> Array:
    if weight.decoder is None:
        return variable_of(weight.value).tensor.to("cpu").numpy()
    return evaluate_stored([weight.decoder])[weight.value].numpy()


def _variable(name: str, tensor: Tensor, weight: Weight, trainable: bool = False) -> Value:
    kind = Kind.CONSTANT if weight.value.kind is Kind.CONSTANT else Kind.PARAMETER
    return Value(
        name, tensor.layout.spec, kind, Variable(tensor.read_only(), trainable, weight.aliases)
    )


def _narrowed(weight: Weight, dtype: DType) -> Value:
    tensor = as_tensor(checked_cast(upcast_bfloat16(_array(weight)), dtype))
    return _variable(weight.value.name, tensor, weight, weight.value.trainable)


def _coded(
    weight: Weight, form: Format, dtype: DType, function: Function
) -> tuple[cmd.dequantize, list[Value]]:
    use, bits, w = weight.main_use, form.bits(weight), _array(weight)
    quantized: Quantized
    if group := form.group_of(weight):
        quantized = rounding.quantize_groups(w, bits, use.depth, group, dtype.value)
    else:
        # An odd axis leaves half a byte unused, which for a depthwise filter's is every other half.
        axes = (use.depth, *range(w.ndim)) if use.is_convolution else (use.depth,)
        axis = min(axes, key=lambda each: w.shape[each] % 2 / w.shape[each])
        quantized = rounding.quantize_channels(w, bits, use.channels, axis, dtype.value)
    own = {value.name for value in weight.decoder.operands} if weight.decoder else set()
    taken = function.values.keys() - own
    parts = [
        _variable(unused_name(f"{weight.value.name}.{slot}", taken), tensor, weight)
        for slot, tensor in quantized.parts.items()
    ]
    return quantized.command, parts
