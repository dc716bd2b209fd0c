"""The limits of the CPU's fused element-wise passes."""

from __future__ import annotations

from collections.abc import Sequence

from nnc.backends.base import Backend
from nnc.backends.cpu import maps as map_kernel
from nnc.backends.cpu.builder import CpuBuilder
from nnc.backends.lowering.primitives import Map, Primitives
from nnc.backends.lowering.recorder import Recorder
from nnc.backends.region import Region
from nnc.commands.fusion import fused_elementwise
from nnc.native import lib


class _CpuRecorder(Recorder, CpuBuilder):
    most_maps = lib.NNC_MAP_TILES

    def fits(self, maps: Sequence[Map], internal: set[int]) -> bool:
        return bool(len(internal) < lib.NNC_MAP_TILES - lib.NNC_LOOP_OPERANDS)

    def emit_pass(self, builder: Primitives, maps: Sequence[Map], internal: set[int]) -> None:
        map_kernel.emit(builder, maps, internal)


def emit(
    backend: Backend,
    builder: CpuBuilder,
    group: fused_elementwise,
    x: list[Region],
    y: list[Region],
) -> None:
    _CpuRecorder(builder.library, 0).fuse(backend, builder, group, x, y)
