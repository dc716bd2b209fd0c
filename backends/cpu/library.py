"""The compiled kernels of one instruction set."""

from __future__ import annotations

import os

from nnc.backends.libraries import SharedLibrary
from nnc.core.dtypes import DType
from nnc.core.errors import DeviceError, suggestion
from nnc.native import EXTENSION_PATH, CData, ffi, lib, sources

ISAS = ("baseline", "avx2", "avx512")


def available_isas() -> tuple[str, ...]:
    """The instruction sets that this processor runs, the best one last."""
    return ISAS[: 1 + ISAS.index(ffi.string(lib.nnc_best_isa()).decode())]


def _cap() -> str:
    cap = os.environ.get("NNC_ISA", "").strip().lower() or ISAS[-1]
    if cap not in ISAS:
        raise DeviceError(
            f"NNC_ISA names an unknown instruction set {cap!r}{suggestion(cap, ISAS)}"
        )
    return cap


def chosen_isa() -> str:
    return available_isas()[: 1 + ISAS.index(_cap())][-1]


def available_features(isa: str) -> tuple[str, ...]:
    """The instructions that this processor adds to `isa`, such as those for dot products."""
    names = (name for name, feature in sources.FEATURES.items() if feature.isa == isa)
    return tuple(name for name in names if lib.nnc_has_feature(name.encode()))


def is_held_back() -> bool:
    """Return True if `NNC_ISA` names an instruction set below the last, and so only that set."""
    return _cap() != ISAS[-1]


class Library(SharedLibrary):
    def __init__(self, isa: str, features: tuple[str, ...] = ()) -> None:
        super().__init__(EXTENSION_PATH, isa)
        self._features = {sources.FEATURES[name].source: name for name in features}
        self.cache_bytes: int = lib.nnc_cache_bytes()

    def registers(self, real: DType) -> CData:
        return self.symbol("registers", real, "nnc_registers *")

    @property
    def multiplies_bfloat16(self) -> bool:
        return "bfloat16_microkernel" in self._features

    def dot_microkernels(self, bits: int) -> CData:
        """The microkernels for a B of 4-bit codes, of 8-bit codes, or with 16 bits of bfloat16."""
        feature = self._features.get("integer_microkernel", "plain")
        name = "bfloat16_microkernels" if bits == 16 else f"int{bits}_microkernels_{feature}"
        return self.symbol(name, DType.FLOAT32)

    def panel_columns(self, real: DType) -> int:
        """The width of the GEMM microkernel's register tile, and so of a packed panel of B."""
        registers = self.registers(real)
        return int(registers.lanes * registers.tile_vectors)
