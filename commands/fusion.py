"""The commands that the compiler's fusion passes make out of several others."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from nnc.commands.framework import rules
from nnc.commands.framework.base import Call, Command, Forward, Specs
from nnc.commands.framework.parameters import unchecked
from nnc.core.dtypes import DType
from nnc.core.shapes import Spec


class Fusion(Forward):
    """The base of fused commands. The compiler uses one only if the backend supports it."""


class fused(Fusion):
    """Epilogue fusion: `activation(product(x, w, bias) + first + second)`.

    `product` is a GEMM or a convolution. The activation and both addends are optional. One of `x`
    and `w` may be a 16-bit float where the other is float32, and then counts as converted to that.
    """

    product: Annotated[Forward, unchecked]
    activation: Annotated[Forward | None, unchecked] = None
    inputs = "x, w, bias?, first?, second?"
    in_place = "y=first, y=second"

    @property
    def title(self) -> str:
        return self.product.title

    def infer(self, x: Spec, w: Spec, bias: Spec | None, **addends: Spec | None) -> Spec:
        if x.dtype is not w.dtype:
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


@functools.lru_cache(maxsize=1024)
def _calls(group: fused_elementwise, x: tuple[Spec, ...]) -> tuple[Call, ...]:
    shape = rules.broadcast_shape(**{f"x[{index}]": spec for index, spec in enumerate(x)})
    specs: dict[int | None, Spec | None] = dict(enumerate(x))
    calls = []
    for command, inputs, outputs, dtypes in group.members:
        wanted = [Spec(shape, dtype) if dtype else None for dtype in dtypes]
        calls.append(command.resolve([specs.get(value) for value in inputs], wanted))
        specs.update(zip(outputs, wanted, strict=True))
    return tuple(calls)
