"""The base of the backends that are built on the primitives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from nnc.backends.base import Backend, Implementation, Layouts
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.lowering.registry import lowerings
from nnc.commands.attention import scaled_dot_product_attention
from nnc.commands.convolution import ConvolutionBase
from nnc.commands.elementwise import Elementwise
from nnc.commands.framework.base import Command, Forward, is_built_in
from nnc.commands.fusion import (
    expanded_depthwise,
    fused,
    fused_elementwise,
    quantized_gradient,
    quantized_pool,
    quantized_product,
)
from nnc.commands.geometry.windows import channels_last
from nnc.commands.movement import concat
from nnc.commands.normalization import Norm, batch_norm
from nnc.commands.pooling import Pool
from nnc.commands.quantization import Coding, IntegerProduct, dynamic_quantize
from nnc.commands.random import dropout, keyed
from nnc.commands.resampling import upsample
from nnc.commands.rotary import rotary_embedding
from nnc.core import lazy
from nnc.core.layout import Layout
from nnc.core.shapes import concrete


def find_lowering(declaration: type[Forward], backward: bool = False) -> Implementation | None:
    """Returns a command's lowering, after importing the module named after its family."""
    if is_built_in(declaration):
        _import_family(declaration.__module__.rpartition(".")[2])
    return lowerings.get((declaration, backward))


def lower(builder: Primitives, command: Command, *operands: object) -> None:
    """Runs the lowering of a built-in command as part of another. Operands are in its order."""
    lowering = find_lowering(type(command.forward), command.is_backward)
    assert lowering is not None
    lowering(builder, command.forward, *operands)


@functools.cache
def _import_family(family: str) -> None:
    lazy.import_module(f"{__package__}.{family}")


class NativeBackend(Backend):
    is_traceable = True

    def __init__(self, name: str, device: str, builder: Callable[..., Primitives]) -> None:
        super().__init__(name, device, builder, lowerings)

    def candidates(self, declaration: type[Forward], backward: bool) -> list[Implementation]:
        lowering = find_lowering(declaration, backward)
        return [lowering] if lowering else super().candidates(declaration, backward)

    def preferred_order(self, command: Command, inputs: Layouts, rank: int) -> Sequence[int] | None:
        """Chooses channels-last for convolution and pooling, else mostly an input's order."""
        if isinstance(command, fused_elementwise):
            return self._order_of_group(command, inputs, rank)
        forward = command.forward
        if isinstance(command, fused | quantized_product | quantized_gradient | IntegerProduct):
            forward = command.product
        elif isinstance(command, expanded_depthwise):
            forward = command.depthwise.product
        elif isinstance(command, quantized_pool):
            forward = command.pool
        if isinstance(forward, ConvolutionBase | Pool):
            return channels_last(rank) if forward.params["layout"] == "nchw" and rank > 2 else None
        if command is forward and isinstance(
            forward, scaled_dot_product_attention | rotary_embedding | Coding | dynamic_quantize
        ):
            inputs = inputs[:1]  # follow q or x, so that a view can merge the heads again
        elif isinstance(forward, scaled_dot_product_attention):
            inputs = inputs[1:2]  # likewise for the gradients, where q comes after dy
        elif not isinstance(
            forward, Elementwise | Norm | batch_norm | concat | dropout | keyed | upsample
        ):
            return None
        peers = [x for x in inputs if x and len(x.shape) == rank and not x.is_broadcast]
        # A gradient takes the order of the forward's values, which are the last inputs.
        peers = peers[::-1] if command.is_backward else peers
        return max(peers, key=lambda layout: layout.size).order if peers else None

    def _order_of_group(
        self, group: fused_elementwise, inputs: Layouts, rank: int
    ) -> Sequence[int] | None:
        """Propagates layouts through a fusion group, and returns the last member's order."""
        layouts: dict[int | None, Layout | None] = dict(enumerate(inputs))
        calls = group.calls(tuple(layout.spec for layout in inputs if layout))
        for member, call in zip(group.members, calls, strict=True):
            order = self.preferred_order(
                member.command, list(map(layouts.get, member.inputs)), rank
            )
            for value, spec in zip(member.outputs, call.outputs, strict=True):
                layouts[value] = spec and Layout.dense(concrete(spec.shape), spec.dtype, order)
        return order
