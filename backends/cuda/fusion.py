"""Lowers fusion groups: element-wise ones, and those of independent commands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from nnc.backends.base import Backend
from nnc.backends.cuda import maps as map_kernels
from nnc.backends.cuda.builder import CudaBuilder
from nnc.backends.lowering import optimizers
from nnc.backends.lowering.primitives import Map, Primitives, compute_dtype
from nnc.backends.lowering.recorder import Recorder
from nnc.backends.region import Region
from nnc.commands.framework.base import Call
from nnc.commands.fusion import GroupMember, fused_elementwise, fused_horizontally
from nnc.commands.optimizers import scheduled
from nnc.native import lib


class _CudaRecorder(Recorder, CudaBuilder):
    most_maps = lib.NNC_CUDA_FUSED_STEPS

    def fits(self, maps: Sequence[Map], internal: set[int]) -> bool:
        return map_kernels.fits_one_pass(maps, internal)

    def emit_pass(self, builder: Primitives, maps: Sequence[Map], internal: set[int]) -> None:
        if len(maps) == 1:
            builder.emit_map(maps[0])
        else:
            map_kernels.emit_pass(builder, maps, internal)


def emit_group(
    backend: Backend,
    builder: CudaBuilder,
    group: fused_elementwise,
    x: list[Region],
    y: list[Region],
) -> None:
    _CudaRecorder(builder.tf32, 0).fuse(backend, builder, group, x, y)


def emit_side_by_side(
    backend: Backend,
    builder: CudaBuilder,
    group: fused_horizontally,
    x: list[Region],
    y: list[Region],
) -> None:
    regions = [*x, *y]
    factors_of = functools.cache(functools.partial(optimizers.step_factors, builder))

    def lowering(member: GroupMember, call: Call) -> Callable[[], None]:
        inputs, outputs = (
            [None if value is None else regions[value] for value in side]
            for side in (member.inputs, member.outputs)
        )
        if not isinstance(member.command, scheduled):
            return functools.partial(backend.lower, builder, call, inputs, outputs)
        optimizer, operands = member.command.optimizer, call.arguments(inputs, outputs)
        factors = factors_of(optimizer, operands["controls"], compute_dtype(operands["x"].dtype))
        return functools.partial(optimizers.update, builder, optimizer, factors, operands)

    calls = group.calls([region.layout.spec for region in x])
    # A list derives all factors first, so that they outlast every member's scratch memory.
    builder.side_by_side(list(map(lowering, group.members, calls)))
