"""The compiled kernels of one instruction set."""

from __future__ import annotations

import os

from nnc.backends.libraries import SharedLibrary
from nnc.core.dtypes import DType
from nnc.core.errors import DeviceError, suggestion
from nnc.native import EXTENSION_PATH, CData, ffi, lib

ISAS = ("baseline", "avx2", "avx512")


def available_isas() -> tuple[str, ...]:
    """The instruction sets that this processor runs, the best one last."""
    return ISAS[: 1 + ISAS.index(ffi.string(lib.nnc_best_isa()).decode())]


def chosen_isa() -> str:
    cap = os.environ.get("NNC_ISA", "").strip().lower() or ISAS[-1]
    if cap not in ISAS:
        raise DeviceError(
            f"NNC_ISA names an unknown instruction set {cap!r}{suggestion(cap, ISAS)}"
        )
    return available_isas()[: 1 + ISAS.index(cap)][-1]


class Library(SharedLibrary):
    def __init__(self, isa: str) -> None:
        super().__init__(EXTENSION_PATH, isa)
        self.cache_bytes: int = lib.nnc_cache_bytes()

    def registers(self, real: DType) -> CData:
        return self.symbol("registers", real, "nnc_registers *")

    def panel_columns(self, real: DType) -> int:
        """The width of the GEMM microkernel's register tile, and so of a packed panel of B."""
        registers = self.registers(real)
        return int(registers.lanes * registers.tile_vectors)
