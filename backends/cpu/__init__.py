"""The CPU backend: our C kernels, at the best instruction set that the processor has."""

from __future__ import annotations

import functools

from nnc.backends.base import Implementation
from nnc.backends.cpu import fusion, indexing
from nnc.backends.cpu.builder import CpuBuilder, DirectBuilder
from nnc.backends.cpu.library import Library, available_isas, chosen_isa
from nnc.backends.lowering import NativeBackend
from nnc.backends.threads import get_num_threads
from nnc.commands.framework.base import Forward
from nnc.commands.fusion import fused_elementwise, tied_embedding
from nnc.core.errors import DeviceError

__all__ = ["available_isas", "backend_for"]


class CpuBackend(NativeBackend):
    def __init__(self, isa: str, direct: bool) -> None:
        get_num_threads()  # the first call sets the size of the thread pool
        builder = DirectBuilder if direct else CpuBuilder
        super().__init__("cpu", "cpu", functools.partial(builder, Library(isa)))
        self.isa = isa

    def candidates(self, declaration: type[Forward], backward: bool) -> list[Implementation]:
        if declaration is fused_elementwise:
            return [functools.partial(fusion.emit, self)]
        if declaration is tied_embedding:
            return [indexing.gather_from_panels]
        return super().candidates(declaration, backward)

    def describe(self) -> dict[str, object]:
        return {"instruction set": self.isa}


@functools.cache
def backend_for(variant: str = "") -> CpuBackend:
    """Return the backend for a variant such as "avx2", "direct" or "avx2:direct".

    "direct" never uses Winograd convolution. `NNC_ISA` caps the default instruction set.
    """
    direct = variant.rpartition(":")[2] == "direct"
    isa = variant.rpartition(":")[0] if direct else variant
    if not isa:
        return backend_for(chosen_isa() + ":direct" * direct)
    if isa not in available_isas():
        raise DeviceError(f"this processor offers {', '.join(available_isas())}, not {isa!r}")
    return CpuBackend(isa, direct)
