"""Commands and backends of your own. docs/extending.md shows how these fit together."""

from pathlib import Path

from nnc.backends.cpu.foreign import Kernel
from nnc.commands.framework.parameters import Axes, Axis, Count, Flag, Number, between, one_of
from nnc.commands.framework.registry import register
from nnc.commands.framework.rules import broadcast_shape, common_dtype, require_shape
from nnc.core.shapes import Spec
from nnc.extend.declaration import Forward
from nnc.extend.implementations import backward, forward
from nnc.native import sources

__all__ = [
    "Axes",
    "Axis",
    "Count",
    "Flag",
    "Forward",
    "Kernel",
    "Number",
    "Spec",
    "backward",
    "between",
    "broadcast_shape",
    "common_dtype",
    "forward",
    "include_dir",
    "one_of",
    "register",
    "require_shape",
]


def include_dir() -> Path:
    """The folder that holds nnc_kernel.h."""
    return sources.ROOT / "include"
