"""The commands that the compiler's fusion passes make out of several others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from nnc.commands.framework import rules
from nnc.commands.framework.base import Call, Command, Forward, Specs
from nnc.commands.framework.parameters import unchecked
from nnc.commands.normalization import batch_norm
from nnc.commands.quantization import dequantize
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.core.shapes import Spec
from nnc.core.traced import cached_unless_traced


class Fusion(Forward):
    """The base of fused commands. The compiler uses one only if the backend supports it."""


class fused(Fusion):
    """Epilogue fusion: `activation(product(x, w, bias) + first + second)`.

    `product` is a GEMM or a convolution. The activation and both addends are optional. One of `x`
    and `w` may be a 16-bit float where the other is float32, and then counts as converted to that.
    With `widens`, both are bfloat16, and both count as converted.
    """

    product: Annotated[Forward, unchecked]
    activation: Annotated[Forward | None, unchecked] = None
    widens: Annotated[bool, unchecked] = False
    inputs = "x, w, bias?, first?, second?"
    in_place = "y=first, y=second"

    @property
    def title(self) -> str:
        return self.product.title

    def infer(self, x: Spec, w: Spec, bias: Spec | None, **addends: Spec | None) -> Spec:
        if self.widens or x.dtype is not w.dtype:
            x, w = (Spec(each.shape, DType.FLOAT32) for each in (x, w))
        (y,) = self.product.output_specs(self.product.reads, [x, w, bias])
        assert y is not None
        rules.broadcast_shape(y=y, **{name: spec for name, spec in addends.items() if spec})
        return y

    def count_flops(self, known: Mapping[str, Any]) -> int:
        y: Spec = known["y"]
        operands = zip(self.product.reads, (known["x"], known["w"], known["bias"]), strict=True)
        product = self.product.count_flops({"y": y} | {slot.name: spec for slot, spec in operands})
        after = bool(known["first"]) + bool(known["second"]) + bool(self.activation)
        return product + after * y.size


class expanded_depthwise(Fusion):
    """A 1×1 convolution and the depthwise one that alone reads it, each with its activation."""

    expansion: Annotated[fused, unchecked]
    depthwise: Annotated[fused, unchecked]
    inputs = "x, expansion_w, expansion_bias?, w, bias?"

    @property
    def title(self) -> str:
        return self.depthwise.title

    def expanded(self, x: Spec, w: Spec, bias: Spec | None = None) -> Spec:
        return self.expansion.infer(x, w, bias)

    def infer(
        self, x: Spec, expansion_w: Spec, expansion_bias: Spec | None, w: Spec, bias: Spec | None
    ) -> Spec:
        return self.depthwise.infer(self.expanded(x, expansion_w, expansion_bias), w, bias)

    def count_flops(self, known: Mapping[str, Any]) -> int:
        x, w, bias = known["x"], known["expansion_w"], known["expansion_bias"]
        expanded, addends = self.expanded(x, w), {"first": None, "second": None}
        first = self.expansion.count_flops({"x": x, "w": w, "bias": bias, "y": expanded} | addends)
        return first + self.depthwise.count_flops({**known, "x": expanded, **addends})


class fused_norm(Fusion):
    """A `norm` of `total`, which is a GEMM with a bias and a residual. Only `y` need be stored."""

    product: Annotated[fused, unchecked]
    norm: Annotated[Forward, unchecked]
    inputs = "x, w, bias?, first?, second?, scale?, shift?"
    outputs = "y, total?"

    @property
    def title(self) -> str:
        return f"{self.product.title} + {self.norm.title}"

    def infer(self, scale: Spec | None, shift: Spec | None, **operands: Any) -> Specs:
        total = self.product.infer(**operands)
        inputs = [total, scale, shift][: len(self.norm.reads)]
        return [*self.norm.output_specs(self.norm.reads, inputs), total]

    def count_flops(self, known: Mapping[str, Any]) -> int:
        y: Spec = known["y"]
        return self.product.count_flops(known) + self.norm.flops_per_element * y.size


class fused_batch_norm(Fusion):
    """`activation(norm(x) + residual)` for a batch norm in training, which cannot be folded."""

    norm: Annotated[batch_norm, unchecked]
    activation: Annotated[Forward | None, unchecked] = None
    inputs = "x, scale?, bias?, mean?, var?, residual?"
    outputs = batch_norm.outputs
    in_place = "y=x, y=residual, new_mean=mean, new_var=var"
    flops_per_element = batch_norm.flops_per_element + 2

    @property
    def title(self) -> str:
        return self.norm.title

    def infer(self, x: Spec, residual: Spec | None, **per_channel: Spec | None) -> Specs:
        if residual:
            rules.broadcast_shape(y=x, residual=residual)
        return self.norm.infer(x, **per_channel)


class tied_embedding(Fusion):
    """`index_select` of rows, from a constant table that a product also reads, transposed.

    The rows are taken from the product's packed copy, so that the plain table is not needed.
    """

    inputs = "x, indices"
    flops_per_element = 0

    @property
    def title(self) -> str:
        return "index_select"

    def infer(self, x: Spec, indices: Spec) -> Spec:
        return Spec((*indices.shape, x.shape[1]), x.dtype)

    def count_bytes(self, known: Mapping[str, Any]) -> int:
        return super().count_bytes({**known, "x": known["y"]})


class QuantizedWeight(NamedTuple):
    """How a fused command gets its `w` from the inputs `w`, `w_scale` and `w_offset`."""

    decoder: dequantize
    view: tuple[Layout, int] | None
    """The layout and the start of the part that is read, in the decoder's row-major result."""

    def spec(self, codes: Spec, scale: Spec, offset: Spec | None) -> Spec:
        return self.view[0].spec if self.view else self.decoder.infer(codes, scale, offset)


class QuantizedFusion(Fusion):
    """The base of the commands that have taken in a `dequantize` to float32."""


class quantized_product(QuantizedFusion):
    """`fused` with a quantised `w`. With a `source` that decodes it, `x` is 8-bit codes too.

    The other scales and offsets are single numbers. With a scale, `second` is codes, and with
    `rounding`, the sum is rounded to codes of that dtype before `second` joins it. With `result`,
    `y` is codes of that dtype. At most two of `bias`, `first` and `second` are given.
    """

    product: Annotated[Forward, unchecked]
    weight: Annotated[QuantizedWeight, unchecked]
    source: Annotated[dequantize | None, unchecked] = None
    rounding: Annotated[DType | None, unchecked] = None
    activation: Annotated[Forward | None, unchecked] = None
    result: Annotated[DType | None, unchecked] = None
    inputs = (
        "x, x_scale?, x_offset?, w, w_scale, w_offset?, bias?, first?, rounding_scale?, "
        "rounding_offset?, second?, second_scale?, second_offset?, y_scale?, y_offset?"
    )
    in_place = "y=first, y=second"

    @property
    def title(self) -> str:
        return self.product.title

    def infer(self, **inputs: Spec | None) -> Spec:
        (y,) = self.product.output_specs(self.product.reads, self._operands(inputs))
        assert y is not None
        addends = {name: spec for name in ("first", "second") if (spec := inputs[name])}
        rules.broadcast_shape(y=y, **addends)
        return Spec(y.shape, self.result or y.dtype)

    def count_flops(self, known: Mapping[str, Any]) -> int:
        names = (slot.name for slot in self.product.reads)
        operands = dict(zip(names, self._operands(known), strict=True))
        return self.product.count_flops({"y": known["y"], **operands})

    def _operands(self, known: Mapping[str, Any]) -> Specs:
        w = self.weight.spec(known["w"], known["w_scale"], known["w_offset"])
        return [Spec(known["x"].shape, DType.FLOAT32), w, known["bias"]]


class quantized_gradient(QuantizedFusion):
    """The backward of `product` for its first operand and its bias. The caller gives both."""

    product: Annotated[Forward, unchecked]
    weight: Annotated[QuantizedWeight, unchecked]
    inputs = "dy, w, w_scale, w_offset?"
    outputs = "dx, dbias?"

    @property
    def title(self) -> str:
        return self.product.backward.title

    def infer(self, **inputs: Spec | None) -> Specs:
        return [None, None]

    def count_flops(self, known: Mapping[str, Any]) -> int:
        w = self.weight.spec(known["w"], known["w_scale"], known["w_offset"])
        names = (slot.name for slot in self.product.reads)
        operands = dict(zip(names, (known["dx"], w, None), strict=True))
        return self.product.count_flops({"y": known["dy"], **operands})


class quantized_embedding(QuantizedFusion):
    """`index_select` of rows from a quantised table, of which only those rows are decoded."""

    weight: Annotated[QuantizedWeight, unchecked]
    inputs = "indices, w, w_scale, w_offset?"
    flops_per_element = 0

    @property
    def title(self) -> str:
        return "index_select"

    def infer(self, indices: Spec, w: Spec, w_scale: Spec, w_offset: Spec | None) -> Spec:
        table = self.weight.spec(w, w_scale, w_offset)
        return Spec((*indices.shape, table.shape[1]), table.dtype)

    def count_bytes(self, known: Mapping[str, Any]) -> int:
        read = Spec(known["y"].shape, known["w"].dtype)
        return super().count_bytes({"indices": known["indices"], "w": read, "y": known["y"]})


class quantized_pool(QuantizedFusion):
    """A pool of 8-bit codes, or the mean of each of their channels.

    With `result`, `y` is codes of that dtype. The scales and offsets are single numbers.
    """

    pool: Annotated[Forward, unchecked]
    result: Annotated[DType | None, unchecked] = None
    inputs = "x, x_scale?, x_offset?, y_scale?, y_offset?"

    @property
    def title(self) -> str:
        return self.pool.title

    def infer(self, x: Spec, **entries: Spec | None) -> Spec:
        (y,) = self.pool.output_specs(self.pool.reads, [Spec(x.shape, DType.FLOAT32)])
        assert y is not None
        return Spec(y.shape, self.result or y.dtype)


class fused_mask(Fusion):
    """An attention mask: `x` where a query sees a key, and else `fill`. The caller gives `y`.

    Row `i` sees column `j` where `keep` is not zero and, if there is an `offset`, `j ≤ i + offset`.
    """

    fill: Annotated[float, unchecked]
    offset: Annotated[Any, unchecked]
    inputs = "x, keep?"

    def infer(self, x: Spec, keep: Spec | None) -> Specs:
        return [None]


class GroupMember(NamedTuple):
    """One command of an element-wise fusion group.

    Its operands are value numbers. The group's inputs come first, then the members' outputs.
    """

    command: Command
    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    dtypes: tuple[DType | None, ...]
    """The dtype of each output."""


class fused_elementwise(Fusion):
    """A fusion group: element-wise commands, forward or backward, whose outputs have one shape."""

    members: Annotated[tuple[GroupMember, ...], unchecked]
    results: Annotated[tuple[int, ...], unchecked]
    """The numbers of the values that are the group's outputs."""
    inputs = "x..."
    outputs = "y..."

    @property
    def title(self) -> str:
        return " + ".join(member.command.title for member in self.members)

    def calls(self, x: tuple[Spec, ...]) -> tuple[Call, ...]:
        """Returns the checked call of each member."""
        return _calls(self, x)

    def infer(self, x: list[Spec]) -> Specs:
        made = {
            value: spec
            for member, call in zip(self.members, self.calls(tuple(x)), strict=True)
            for value, spec in zip(member.outputs, call.outputs, strict=True)
        }
        return [made[value] for value in self.results]

    def may_share(self, call: Call, output: int, source: int) -> bool:
        """Returns True if the input is dead when the output is written, or may be overwritten then.

        If the input's last reader also writes the output, that member's own rule decides.
        """
        result, calls = self.results[output], self.calls(tuple(filter(None, call.inputs)))
        last = max(index for index, member in enumerate(self.members) if source in member.inputs)
        if result not in (member := self.members[last]).outputs:
            return any(result in later.outputs for later in self.members[last:])
        positions = (position for position, value in enumerate(member.inputs) if value == source)
        return all(calls[last].may_share(member.outputs.index(result), p) for p in positions)

    def count_flops(self, known: Mapping[str, Any]) -> int:
        return sum(call.flops for call in self.calls(tuple(known["x"])))


class fused_horizontally(Fusion):
    """Horizontal fusion: commands that do not depend on each other, and may share their launches.

    Operands are numbered as in `fused_elementwise`. Each output has a shape of its own, which the
    caller gives.
    """

    members: Annotated[tuple[GroupMember, ...], unchecked]
    inputs = "x..."
    outputs = "y..."

    @property
    def title(self) -> str:
        counts = Counter(member.command.title for member in self.members)
        return " + ".join(f"{count} × {title}" for title, count in counts.items())

    def calls(self, x: Sequence[Spec]) -> Iterator[Call]:
        """Yields the checked call of each member."""
        for command, inputs, _, _ in self.members:
            yield command.resolve([None if value is None else x[value] for value in inputs], None)

    def infer(self, x: list[Spec]) -> Specs:
        return [spec for call in self.calls(x) for spec in call.outputs]

    def count_flops(self, known: Mapping[str, Any]) -> int:
        return sum(call.flops for call in self.calls(known["x"]))


@cached_unless_traced(1024)
def _calls(group: fused_elementwise, x: tuple[Spec, ...]) -> tuple[Call, ...]:
    shape = rules.broadcast_shape(**{f"x[{index}]": spec for index, spec in enumerate(x)})
    specs: dict[int | None, Spec | None] = dict(enumerate(x))
    calls = []
    for command, inputs, outputs, dtypes in group.members:
        wanted = [Spec(shape, dtype) if dtype else None for dtype in dtypes]
        calls.append(command.resolve([specs.get(value) for value in inputs], wanted))
        specs.update(zip(outputs, wanted, strict=True))
    return tuple(calls)
