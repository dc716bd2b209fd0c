"""The CPU backend: our C kernels, at the best instruction set that the processor has."""

from __future__ import annotations

import functools

from nnc.backends.base import Implementation
from nnc.backends.cpu import fusion, indexing
from nnc.backends.cpu.builder import CpuBuilder, DirectBuilder
from nnc.backends.cpu.library import (
    Library,
    available_features,
    available_isas,
    chosen_isa,
    is_held_back,
)
from nnc.backends.lowering import NativeBackend
from nnc.backends.threads import get_num_threads
from nnc.commands.framework.base import Forward
from nnc.commands.fusion import QuantizedFusion, fused, fused_elementwise, tied_embedding
from nnc.commands.quantization import IntegerProduct, dynamic_quantize
from nnc.core import lazy
from nnc.core.errors import DeviceError

__all__ = ["available_isas", "backend_for"]


class CpuBackend(NativeBackend):
    def __init__(self, isa: str, direct: bool, features: tuple[str, ...]) -> None:
        get_num_threads()  # the first call sets the size of the thread pool
        builder = DirectBuilder if direct else CpuBuilder
        self._library = Library(isa, features)
        super().__init__("cpu", "cpu", functools.partial(builder, self._library))
        self.isa, self.features = isa, features

    def candidates(self, declaration: type[Forward], backward: bool) -> list[Implementation]:
        if declaration is fused_elementwise:
            return [functools.partial(fusion.emit, self)]
        if declaration is tied_embedding:
            return [indexing.gather_from_panels]
        shared = super().candidates(declaration, backward)
        is_narrow = issubclass(declaration, QuantizedFusion | IntegerProduct | dynamic_quantize)
        if not backward and (is_narrow or (declaration is fused and self.multiplies_bfloat16)):
            own = lazy.import_module(f"{__package__}.quantization").IMPLEMENTATIONS[declaration]
            return [own, *shared]
        return shared

    @property
    def multiplies_bfloat16(self) -> bool:
        return self._library.multiplies_bfloat16

    def describe(self) -> dict[str, object]:
        return {"instruction set": self.isa} | (
            {"features": ", ".join(self.features)} if self.features else {}
        )


@functools.cache
def backend_for(variant: str = "") -> CpuBackend:
    """Return the backend for a variant such as "avx2", "direct" or "avx512:plain:direct".

    "direct" never uses Winograd convolution, and "plain" no instructions that the processor adds to
    the instruction set. `NNC_ISA` caps the default instruction set.
    """
    isa, direct = _without("direct", variant)
    isa, plain = _without("plain", isa)
    if not isa:
        isa, plain = chosen_isa(), plain or is_held_back()
    if isa not in available_isas():
        raise DeviceError(f"this processor offers {', '.join(available_isas())}, not {isa!r}")
    return _backend(isa, direct, () if plain else available_features(isa))


def _without(option: str, variant: str) -> tuple[str, bool]:
    rest, _, last = variant.rpartition(":")
    return (rest, True) if last == option else (variant, False)


_backend = functools.cache(CpuBackend)
