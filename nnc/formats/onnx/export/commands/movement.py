"""Commands that permute, pad, join, repeat or mask elements."""

from __future__ import annotations

import functools

from nnc import cmd
from nnc.commands.framework.base import Forward
from nnc.commands.movement import Rearrangement
from nnc.formats.onnx.export.converter import Op, converts
from nnc.formats.onnx.export.emitter import OnnxValue


@converts(cmd.transpose, cmd.permute, cmd.format_transform, widens=False)
def _rearrange(op: Op, command: Rearrangement, x: OnnxValue) -> OnnxValue:
    return op.permute(x, command.order(x.ndim))


@converts(cmd.detach, cmd.data_transfer, widens=False)
def _copy(op: Op, command: Forward, x: OnnxValue | list[OnnxValue]) -> OnnxValue | list[OnnxValue]:
    return x


@converts(cmd.concat, widens=False)
def _concat(op: Op, command: cmd.concat, x: list[OnnxValue]) -> OnnxValue:
    return op("Concat", *x, axis=command.axis)


@converts(cmd.tile, widens=False)
def _tile(op: Op, command: cmd.tile, x: OnnxValue) -> OnnxValue:
    return op("Tile", x, command.repeats) if x.ndim else x


@converts(cmd.flip, widens=False)
def _flip(op: Op, command: cmd.flip, x: OnnxValue) -> OnnxValue:
    return functools.reduce(op.flip, command.axes(x.ndim), x)


@converts(cmd.trilu, widens=False)
def _trilu(op: Op, command: cmd.trilu, x: OnnxValue) -> OnnxValue:
    return op("Trilu", x, command.k, upper=command.upper)


@converts(cmd.pad, widens=False)
def _pad(op: Op, command: cmd.pad, x: OnnxValue) -> OnnxValue:
    if command.mode == "constant":
        return op.pad(x, command.padding, command.value)
    if all(side == 0 for sides in command.padding for side in sides):
        return x
    pads = [sides[end] for end in (0, 1) for sides in command.padding]
    return op("Pad", x, pads, mode="edge" if command.mode == "replicate" else command.mode)
