"""What the nodes of a model use an initialiser for."""

from __future__ import annotations

import enum
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from nnc.core.dtypes import Array

# Attention masks hold -10,000, the lowest number of their dtype, or -inf.
_HIDING = -9984  # -10,000 in bfloat16
_LARGEST_EPSILON = 0.02


class Role(enum.IntEnum):
    """Where a value has several roles, the greatest of them counts."""

    NONE = enum.auto()
    """It is only compared or measured, so no gradient comes this way."""
    SETTING = enum.auto()
    """An exponent, an epsilon, a bound or the like."""
    STATISTIC = enum.auto()
    """A batch norm's running mean or variance."""
    OPERAND = enum.auto()
    """An operand of plain arithmetic, which may or may not have been learned."""
    WEIGHT = enum.auto()
    """The weight, scale, bias or slope of a layer."""


class Use(NamedTuple):
    node: NodeProto
    position: int


class Value:
    """An initialiser's value. Most weights are never looked at, so it is read on demand."""

    def __init__(self, tensor: TensorProto, read: Callable[[], Array]) -> None:
        self.is_single = math.prod(tensor.dims) == 1
        self._read = read

    @functools.cached_property
    def array(self) -> Array:
        return self._read()

    @functools.cached_property
    def is_uniform(self) -> bool:
        """Tensors that are filled with one number can be equal without being related."""
        return not self.array.size or bool(np.all(self.array == self.array.flat[0]))

    @property
    def is_additive_mask(self) -> bool:
        return bool(np.any(self.array <= _HIDING))

    @property
    def is_binary_mask(self) -> bool:
        ones = np.count_nonzero(self.array == 1)
        return bool(0 < ones == np.count_nonzero(self.array) < self.array.size)

    @property
    def is_tiny(self) -> bool:
        return self.is_uniform and bool(np.all((self.array > 0) & (self.array < _LARGEST_EPSILON)))


_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
NORMS = (
    "BatchNormalization",
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNormalization",
)
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual")
_REARRANGING = (
    *("Cast", "CastLike", "Expand", "Flatten", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_ROLES: Mapping[tuple[str, int], Role] = {
    **{(name, slot): Role.WEIGHT for name in _PRODUCTS for slot in (0, 1, 2)},
    **{(name, slot): Role.WEIGHT for name in NORMS for slot in (1, 2)},
    ("Gather", 0): Role.WEIGHT,
    ("PRelu", 1): Role.WEIGHT,
    ("BatchNormalization", 3): Role.STATISTIC,
    ("BatchNormalization", 4): Role.STATISTIC,
    **{(name, 1): Role.SETTING for name in ("Dropout", "Mod", "Pow")},
    **{(name, 2): Role.SETTING for name in ("NegativeLogLikelihoodLoss", "Pad")},
    ("SoftmaxCrossEntropyLoss", 2): Role.SETTING,
    **{
        (name, slot): Role.SETTING
        for name in ("Clip", "OneHot", "Resize", "RotaryEmbedding")
        for slot in (1, 2)
    },
    **{("Range", slot): Role.SETTING for slot in (0, 1, 2)},
    **{(name, slot): Role.NONE for name in (*_COMPARISONS, "Shape", "Size") for slot in (0, 1)},
    ("CastLike", 1): Role.NONE,
}
_SINGULAR_AT_ZERO = (("Div", 1), ("Log", 0), ("Pow", 0), ("Reciprocal", 0), ("Sqrt", 0))


class Roles:
    def __init__(self, nodes: Sequence[NodeProto], stored: Mapping[str, TensorProto]) -> None:
        """`stored` has the initialisers by name."""
        self._stored = stored
        self._producers = {name: node for node in nodes for name in node.output if name}
        self.uses: defaultdict[str, list[Use]] = defaultdict(list)
        for node in nodes:
            for position, name in enumerate(node.input):
                self.uses[name].append(Use(node, position))

    @functools.cached_property
    def repeats_layers(self) -> bool:
        """Whether several products read one weight, as those of an unrolled RNN do."""
        products = (u for uses in self.uses.values() for u in uses if u.node.op_type in _PRODUCTS)
        stored = (self._stored_behind(node.input[position]) for node, position in products)
        readers = Counter(tensor.name for tensor in stored if tensor and len(tensor.dims) > 1)
        return any(count > 1 for count in readers.values())

    def of(self, use: Use, value: Value) -> Role:
        """The role of an initialiser in `use`, or in what reads it after it is rearranged."""
        return max((self._own(each, value) for each in self._final(use)), default=Role.OPERAND)

    def layer(self, use: Use) -> tuple[object, ...]:
        """A key that is equal for the uses of an initialiser by a layer that runs twice."""
        node = self._product_before(use) or use.node
        stored = map(self._stored_behind, node.input) if node.op_type != "Add" else ()
        return tuple(tensor.name for tensor in stored if tensor)

    def _final(self, use: Use) -> Iterator[Use]:
        pending, seen = [use], set[str]()
        while pending:
            if not self._passes_on(each := pending.pop()):
                yield each
                continue
            for name in set(filter(None, each.node.output)) - seen:
                seen.add(name)
                pending += self.uses[name]

    def _passes_on(self, use: Use) -> bool:
        """A reciprocal counts too, since `x ** (1 / p)` makes an exponent of `p`."""
        node, position = use
        if node.op_type == "Div":
            return position == 1 and self._is_fixed(node.input[0])
        return position == 0 and node.op_type in ("Reciprocal", *_REARRANGING)

    def _is_fixed(self, name: str) -> bool:
        if producer := self._producers.get(name):
            return producer.op_type == "Constant"
        return name in self._stored and set(self._stored[name].dims) <= {1}

    def _own(self, use: Use, value: Value) -> Role:
        node, position = use
        if role := _ROLES.get((node.op_type, position)):
            return role
        if node.op_type in ("Add", "Max") and self._guards(node) and value.is_tiny:
            return Role.SETTING
        if product := self._product_before(use):
            shapes = [w.dims for w in map(self._stored_behind, product.input) if w]
            # A single number is a bias only where the product has a single feature.
            if any(not value.is_single or len(s) == 1 or 1 in s[:2] for s in shapes):
                return Role.SETTING if value.is_additive_mask else Role.WEIGHT
        return Role.OPERAND

    def _guards(self, node: NodeProto) -> bool:
        """Whether its result goes into a root, a logarithm or a divisor, as an epsilon's does."""
        return any(
            (reader.node.op_type, reader.position) in _SINGULAR_AT_ZERO
            for name in node.output
            for first in self.uses[name]
            for reader in (first, *self._final(first))
        )

    def _product_before(self, use: Use) -> NodeProto | None:
        """The product to whose result `use` adds something."""
        node, position = use
        if node.op_type != "Add" or len(node.input) != 2:
            return None
        producer = self._producers.get(node.input[1 - position])
        return producer if producer and producer.op_type in _PRODUCTS else None

    def _stored_behind(self, name: str) -> TensorProto | None:
        """The initialiser that `name` is, or is a rearrangement of."""
        while (node := self._producers.get(name)) and node.op_type in _REARRANGING and node.input:
            name = node.input[0]
        return self._stored.get(name)
