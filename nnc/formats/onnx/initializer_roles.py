"""Infers the role of an initializer, such as weight or epsilon, from the nodes that read it."""

from __future__ import annotations

import enum
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnc.core.dtypes import Array
from nnc.formats.onnx.node_passes import OnnxNode
from nnc.formats.onnx.protos import TensorProto

# Attention masks hold -10,000, the lowest number of their dtype, or -inf.
_MASK_THRESHOLD = -9984  # -10,000 in bfloat16
_LARGEST_EPSILON = 0.02


class Role(enum.IntEnum):
    """The use that a node makes of an initializer. Of several roles, the greatest counts."""

    NONE = enum.auto()
    """An operand of a comparison or of Shape, which gets no gradient from it."""
    SETTING = enum.auto()
    """An exponent, an epsilon, a bound or the like."""
    STATISTIC = enum.auto()
    """A batch norm's running mean or variance."""
    OPERAND = enum.auto()
    """An operand of plain arithmetic, which may or may not have been learned."""
    WEIGHT = enum.auto()
    """The weight, scale, bias or slope of a layer."""


class Use(NamedTuple):
    node: OnnxNode
    position: int


class InitializerValue:
    """An initializer's value, read on demand because most weights never need inspecting."""

    def __init__(self, tensor: TensorProto, read: Callable[[], Array]) -> None:
        self.is_single = math.prod(tensor.dims) == 1
        self._read = read

    @functools.cached_property
    def array(self) -> Array:
        return self._read()

    @functools.cached_property
    def is_uniform(self) -> bool:
        """True if all elements are equal. Two such tensors can be equal by coincidence."""
        flat = self.array.reshape(-1)
        # The first few elements nearly always decide, which saves a pass over a large weight.
        return all(np.all(part == flat[:1]) for part in (flat[:64], flat))

    @property
    def is_additive_mask(self) -> bool:
        return bool(np.any(self.array <= _MASK_THRESHOLD))

    @property
    def is_binary_mask(self) -> bool:
        ones = np.count_nonzero(self.array == 1)
        return bool(0 < ones == np.count_nonzero(self.array) < self.array.size)

    @property
    def is_tiny(self) -> bool:
        return self.is_uniform and bool(np.all((self.array > 0) & (self.array < _LARGEST_EPSILON)))


_PRODUCTS = (
    *("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"),
    *("com.microsoft.FusedConv", "com.microsoft.FusedGemm", "com.microsoft.FusedMatMul"),
    *("com.microsoft.Attention", "com.microsoft.GemmFastGelu", "com.microsoft.TransposeMatMul"),
)
_RECURRENT = ("GRU", "LSTM", "RNN")
NORMS = (
    "BatchNormalization",
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNormalization",
    "SimplifiedLayerNormalization",
)
_SKIP_NORMS = (
    "com.microsoft.SkipLayerNormalization",
    "com.microsoft.SkipSimplifiedLayerNormalization",
)
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual")
_REARRANGING = (
    *("Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_ROLE_TABLE = (  # a role, the operators that give it, and the positions of those inputs
    (Role.WEIGHT, _PRODUCTS, (0, 1, 2)),
    (Role.WEIGHT, NORMS, (1, 2)),
    (Role.WEIGHT, ("Gather",), (0,)),
    (Role.WEIGHT, _RECURRENT, (1, 2, 3, 7)),
    (Role.WEIGHT, ("PRelu",), (1,)),
    (Role.WEIGHT, ("DeformConv",), (1, 3)),
    (Role.WEIGHT, _SKIP_NORMS, (2, 3, 4)),
    (Role.WEIGHT, ("com.microsoft.EmbedLayerNormalization",), (2, 3, 4, 5, 6)),
    (Role.WEIGHT, ("com.microsoft.BiasGelu", "com.microsoft.FastGelu"), (1,)),
    (Role.WEIGHT, ("com.microsoft.MultiHeadAttention",), (3,)),
    (Role.WEIGHT, ("com.microsoft.GroupQueryAttention",), (11, 14, 15)),
    (Role.SETTING, ("com.microsoft.GroupQueryAttention",), (7, 8)),
    (Role.SETTING, ("com.microsoft.RotaryEmbedding",), (2, 3)),
    (Role.SETTING, ("MelWeightMatrix",), (3, 4)),
    (Role.SETTING, ("MaxRoiPool", "RoiAlign", "Upsample"), (1,)),
    (Role.SETTING, ("STFT",), (2,)),
    (Role.WEIGHT, ("CausalConvWithState",), (1, 2)),
    (Role.WEIGHT, ("GroupedMatMul",), (1, 3)),
    (Role.STATISTIC, ("BatchNormalization",), (3, 4)),
    (Role.SETTING, ("Dropout", "Mod", "Pow"), (1,)),
    (Role.SETTING, ("NegativeLogLikelihoodLoss", "Pad", "SoftmaxCrossEntropyLoss"), (2,)),
    (Role.SETTING, ("Clip", "OneHot", "Resize", "RotaryEmbedding"), (1, 2)),
    (Role.SETTING, ("Range",), (0, 1, 2)),
    (Role.NONE, (*_COMPARISONS, "Shape", "Size"), (0, 1)),
    (Role.NONE, ("CastLike",), (1,)),
)
_ROLES = {(name, i): role for role, names, slots in _ROLE_TABLE for name in names for i in slots}
_SINGULAR_AT_ZERO = (("Div", 1), ("Log", 0), ("Pow", 0), ("Reciprocal", 0), ("Sqrt", 0))
# The positions of the quantised operators' scales. The QLinear operators have no other floats.
_SCALES = {
    "DequantizeLinear": (1,),
    "DynamicQuantizeLSTM": (8, 10),
    "DynamicQuantizeMatMul": (2,),
    "GatherBlockQuantized": (2,),
    "MatMulIntegerToFloat": (2, 3),
    "MatMulNBits": (2, 3),
    "QAttention": (3, 4),
    "QEmbedLayerNormalization": range(8, 13),
    "QGemm": (1, 4, 7),
    "QuantizeLinear": (1,),
}


class Roles:
    def __init__(self, nodes: Sequence[OnnxNode], stored: Mapping[str, TensorProto]) -> None:
        """`stored` maps names to initializers."""
        self._stored = stored
        self._producers = {name: node for node in nodes for name in node.output if name}
        self.uses: defaultdict[str, list[Use]] = defaultdict(list)
        for node in nodes:
            for position, name in enumerate(node.input):
                self.uses[name].append(Use(node, position))

    @functools.cached_property
    def repeats_layers(self) -> bool:
        """True if several products read one weight matrix, as in an unrolled RNN."""
        products = (u for uses in self.uses.values() for u in uses if u.node.operator in _PRODUCTS)
        stored = (self._stored_behind(node.input[position]) for node, position in products)
        readers = Counter(tensor.name for tensor in stored if tensor and len(tensor.dims) > 1)
        return any(count > 1 for count in readers.values())

    def of(self, use: Use, value: InitializerValue) -> Role:
        """Returns the role of an initializer in `use`, looking through casts and reshapes."""
        roles = (self._direct_role(each, value) for each in self._consumers(use))
        return max(roles, default=Role.OPERAND)

    def is_scale(self, use: Use) -> bool:
        """Returns True if the node takes the value as the scale of quantised numbers."""
        node, position = use
        if node.op_type == "Mul":
            makers = filter(None, map(self._producers.get, node.input))
            return any(maker.op_type == "DynamicQuantizeLinear" for maker in makers)
        return node.op_type.startswith("QLinear") or position in _SCALES.get(node.op_type, ())

    def layer(self, use: Use) -> tuple[object, ...]:
        """Returns a key that is equal for the uses of an initializer by two calls of one layer."""
        node = self._product_before(use) or use.node
        stored = map(self._stored_behind, node.input) if node.op_type != "Add" else ()
        return tuple(tensor.name for tensor in stored if tensor)

    def _consumers(self, use: Use) -> Iterator[Use]:
        """Yields the uses that `use` leads to, past the nodes that only forward the value."""
        pending, seen = [use], set[str]()
        while pending:
            if not self._forwards(each := pending.pop()):
                yield each
                continue
            for name in set(filter(None, each.node.output)) - seen:
                seen.add(name)
                pending += self.uses[name]

    def _forwards(self, use: Use) -> bool:
        """Returns True if the node only casts, rearranges or inverts the value.

        A reciprocal counts because `x ** (1 / p)` makes `p` an exponent.
        """
        node, position = use
        if node.op_type == "Div":
            return position == 1 and self._is_literal(node.input[0])
        return position == 0 and node.op_type in ("Reciprocal", *_REARRANGING)

    def _is_literal(self, name: str) -> bool:
        if producer := self._producers.get(name):
            return producer.op_type == "Constant"
        return name in self._stored and set(self._stored[name].dims) <= {1}

    def _direct_role(self, use: Use, value: InitializerValue) -> Role:
        node, position = use
        if role := _ROLES.get((node.operator, position)):
            return role
        if node.op_type in ("Add", "Max") and self._feeds_singularity(node) and value.is_tiny:
            return Role.SETTING
        if node.op_type in (*_RECURRENT, "Loop", "Scan") and value.is_uniform:
            return Role.SETTING  # the zeros that an exporter stored as the initial state
        if product := self._product_before(use):
            shapes = [w.dims for w in map(self._stored_behind, product.input) if w]
            # A single number is a bias only where the product has a single feature.
            if any(not value.is_single or len(s) == 1 or 1 in s[:2] for s in shapes):
                return Role.SETTING if value.is_additive_mask else Role.WEIGHT
        return Role.OPERAND

    def _feeds_singularity(self, node: OnnxNode) -> bool:
        """Returns True if the result goes into a root, a logarithm or a divisor."""
        return any(
            (reader.node.op_type, reader.position) in _SINGULAR_AT_ZERO
            for name in node.output
            for first in self.uses[name]
            for reader in (first, *self._consumers(first))
        )

    def _product_before(self, use: Use) -> OnnxNode | None:
        """Returns the matrix product or convolution to whose result `use` is added, if any."""
        node, position = use
        if node.op_type != "Add" or len(node.input) != 2:
            return None
        producer = self._producers.get(node.input[1 - position])
        return producer if producer and producer.operator in _PRODUCTS else None

    def _stored_behind(self, name: str) -> TensorProto | None:
        """Returns the initializer that `name` is, or is a cast or rearrangement of."""
        while (node := self._producers.get(name)) and node.op_type in _REARRANGING and node.input:
            name = node.input[0]
        return self._stored.get(name)
