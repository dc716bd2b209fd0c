"""What backends that are built on the primitives have in common."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable, Sequence

from nnc.backends.base import Backend, Implementation, Implementations, Layouts
from nnc.backends.lowering.primitives import Primitives
from nnc.backends.region import Region
from nnc.commands.arranging import concat
from nnc.commands.attention import scaled_dot_product_attention
from nnc.commands.convolution import ConvolutionBase
from nnc.commands.elementwise import Elementwise
from nnc.commands.framework.base import Command, Forward
from nnc.commands.fusion import fused, fused_elementwise
from nnc.commands.normalization import Norm, batch_norm
from nnc.commands.pooling import Pool
from nnc.commands.random import dropout, keyed
from nnc.commands.resampling import upsample
from nnc.commands.windows import channels_first
from nnc.core import lazy
from nnc.core.layout import Layout
from nnc.core.shapes import concrete


class _Lowerings(Implementations):
    """Imports the modules of this package one by one, until it holds what is asked for."""

    def find(self, declaration: type[Forward], backward: bool) -> Implementation | None:
        for module in _likeliest_modules(declaration):
            if (declaration, backward) in self:
                break
            lazy.import_module(f"{__package__}.{module}")
        if found := self.get((declaration, backward)):
            lazy.import_module(found.__module__)  # waits, if another thread is still at it
        return found

    def __missing__(self, key: tuple[type[Forward], bool]) -> Implementation:
        if found := self.find(*key):
            return found
        raise KeyError(key)


def _likeliest_modules(declaration: type[Forward]) -> list[str]:
    family = declaration.__module__.rpartition(".")[2]
    return sorted(_MODULES, key=lambda module: (module != family, module != "elementwise"))


_MODULES = [module.name for module in pkgutil.iter_modules([os.path.dirname(__file__)])]
lowerings = _Lowerings()


class NativeBackend(Backend):
    def __init__(self, name: str, device: str, builder: Callable[..., Primitives]) -> None:
        super().__init__(name, device, builder, lowerings)

    def preferred_order(self, command: Command, inputs: Layouts, rank: int) -> Sequence[int] | None:
        if isinstance(command, fused_elementwise):
            return self._order_of_group(command, inputs, rank)
        forward = command.product if isinstance(command, fused) else command.forward
        if isinstance(forward, ConvolutionBase | Pool):
            return channels_last(rank) if forward.params["layout"] == "nchw" and rank > 2 else None
        if command is forward and isinstance(forward, scaled_dot_product_attention):
            inputs = inputs[:1]  # heads that were split off by a view are then joined by one
        elif not isinstance(
            forward, Elementwise | Norm | batch_norm | concat | dropout | keyed | upsample
        ):
            return None
        peers = [x for x in inputs if x and len(x.shape) == rank and not x.is_broadcast]
        # A gradient goes back to the order of the forward's values, which come last.
        peers = peers[::-1] if command.is_backward else peers
        return max(peers, key=lambda layout: layout.size).order if peers else None

    def _order_of_group(
        self, group: fused_elementwise, inputs: Layouts, rank: int
    ) -> Sequence[int] | None:
        """That which its links would hand on, one after the other."""
        layouts: dict[int | None, Layout | None] = dict(enumerate(inputs))
        calls = group.calls(tuple(layout.spec for layout in inputs if layout))
        for member, call in zip(group.members, calls, strict=True):
            order = self.preferred_order(
                member.command, list(map(layouts.get, member.inputs)), rank
            )
            for value, spec in zip(member.outputs, call.outputs, strict=True):
                layouts[value] = spec and Layout.dense(concrete(spec.shape), spec.dtype, order)
        return order


def as_image(command: Forward, region: Region) -> Region:
    """An operand in the command's `layout`, seen as [N, C, *spatial]."""
    return region.permute(channels_first(command.params["layout"], region.rank))


def channels_last(rank: int) -> tuple[int, ...]:
    """The order in memory, of an image's axes [N, C, *spatial], that windows slide over best."""
    return (0, *range(2, rank), 1)


def formula_of(command: Forward) -> tuple[str, list[float]]:
    """The formula named after a command and its text parameters, and the others in their order."""
    values = command.params.values()
    name = "_".join([command.name, *(v for v in values if isinstance(v, str) and v != "none")])
    return name, [value for value in values if not isinstance(value, str)]
