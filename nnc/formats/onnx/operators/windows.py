"""The attributes that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnc.commands.geometry import windows
from nnc.core import dims
from nnc.core.dims import Size
from nnc.core.errors import ParameterError, ShapeError
from nnc.formats.onnx.converter import Op
from nnc.ir.symbols import Symbol


def per_axis(op: Op, name: str, x: Symbol, default: int = 1) -> list[int]:
    """Returns an attribute that has one number for each spatial axis."""
    windows.require_image("the input", x.spec)
    numbers = list(windows.per_axis(name, tuple(op.attribute(name, ())) or default, x.ndim - 2))
    if min(numbers) < default:
        raise ParameterError(f"{name} must be at least {default}, found {numbers}")
    return numbers


def compact(entries: Sequence[Any]) -> Any:
    """Collapses equal entries into one number, as a person would write the parameter."""
    entries = [e[0] if isinstance(e, tuple) and e[0] == e[1] else e for e in entries]
    is_uniform = isinstance(entries[0], int) and entries.count(entries[0]) == len(entries)
    return entries[0] if is_uniform else entries


def auto_pad(op: Op) -> str:
    mode: str = op.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    return mode


def explicit_pads(op: Op, x: Symbol) -> list[tuple[int, int]]:
    count = x.ndim - 2
    pads = op.attribute("pads") or [0] * 2 * count
    if len(pads) != 2 * count:
        raise ParameterError(f"pads must have {2 * count} entries, found {len(pads)}")
    if any(pads) and auto_pad(op) not in ("NOTSET", ""):
        raise ParameterError("pads and auto_pad cannot both be given")
    return list(zip(pads[:count], pads[count:], strict=True))


def halves(total: Size, larger_first: bool) -> tuple[int, int]:
    if not isinstance(total, int):
        raise ShapeError("padding that depends on a named size is not supported")
    return (total - total // 2, total // 2) if larger_first else (total // 2, total - total // 2)


def padding(
    op: Op, x: Symbol, kernel: Sequence[Size], strides: Sequence[int], dilations: Sequence[int]
) -> Any:
    """Returns the `padding` of a convolution or a pool, from `pads` and `auto_pad`."""
    pads, mode = explicit_pads(op, x), auto_pad(op)
    if mode != "SAME_LOWER":
        return "same" if mode == "SAME_UPPER" else compact(pads)
    totals = (
        dims.larger(((size + stride - 1) // stride - 1) * stride + (k - 1) * step + 1 - size, 0)
        for size, k, stride, step in zip(x.shape[2:], kernel, strides, dilations, strict=True)
    )
    return compact([halves(total, larger_first=True) for total in totals])
