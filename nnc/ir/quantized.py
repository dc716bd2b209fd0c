"""A quantised weight: the arrays that it is stored in, and the node that decodes them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnc import cmd
from nnc.core.creation import as_tensor
from nnc.core.dtypes import Array
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec


class Quantized(NamedTuple):
    """In a graph, a weight `w` is the result of `command` on the variables `w.codes` and so on."""

    command: cmd.dequantize
    codes: Array
    scale: Array
    offset: Array | None = None

    @property
    def parts(self) -> dict[str, Tensor]:
        """The command's operands, by the names of their slots."""
        arrays = {"codes": self.codes, "scale": self.scale, "offset": self.offset}
        return {
            slot: as_tensor(np.require(array, requirements=("C", "W")))
            for slot, array in arrays.items()
            if array is not None
        }

    @property
    def spec(self) -> Spec:
        (spec,) = self.command.resolve([part.layout.spec for part in self.parts.values()]).outputs
        assert spec
        return spec

    def decoded(self) -> Tensor:
        result: Tensor = cmd_exec(self.command, list(self.parts.values()))[0]
        return result


def pack_nibbles(codes: Array, axis: int = -1) -> Array:
    """Puts two 4-bit codes in each byte, as `dequantize` takes them."""
    rows = np.moveaxis(codes, axis, -1)
    packed = rows[..., ::2] & 15
    packed[..., : rows.shape[-1] // 2] |= rows[..., 1::2] << 4
    return np.ascontiguousarray(np.moveaxis(packed, -1, axis))


def unpack_nibbles(packed: Array) -> Array:
    """Undoes `pack_nibbles` on the last axis."""
    halves = np.stack([packed << 4 >> 4, packed >> 4], -1)
    return halves.reshape(*packed.shape[:-1], 2 * packed.shape[-1])
