"""The command that the graph compiler makes of a product and what follows it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from nnc.commands import rules
from nnc.commands.base import Forward
from nnc.commands.parameters import unchecked
from nnc.core.shapes import Spec


class fused(Forward):
    """`activation(product(x, w, bias) + first + second)`, with at most two things to add."""

    product: Annotated[Forward, unchecked]
    activation: Annotated[Forward | None, unchecked] = None
    inputs = "x, w, bias?, first?, second?"
    in_place = "y=first, y=second"

    @property
    def title(self) -> str:
        return self.product.title

    def infer(self, x: Spec, w: Spec, bias: Spec | None, **addends: Spec | None) -> Spec:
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
