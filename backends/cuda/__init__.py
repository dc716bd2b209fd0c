"""The CUDA backend: our own kernels, and cuBLAS for products. Nothing starts until it is used."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from nnc import cmd
from nnc.backends.base import Implementation, Layouts
from nnc.backends.cuda import fusion, normalization, quantization, runtime
from nnc.backends.cuda.builder import CudaBuilder
from nnc.backends.cuda.queues import CudaQueue, immediate_queue
from nnc.backends.lowering import NativeBackend
from nnc.backends.queues import Queue
from nnc.commands.framework.base import Command, Forward
from nnc.commands.fusion import fused_batch_norm, fused_elementwise, fused_horizontally, fused_norm
from nnc.core.errors import DeviceError


class CudaBackend(NativeBackend):
    def __init__(self, tf32: bool) -> None:
        super().__init__("cuda", "cuda", functools.partial(CudaBuilder, tf32))
        # One that returns NotImplemented leaves the call to the lowering that all devices share.
        self._own: dict[tuple[type[Forward], bool], Implementation] = {
            (fused_elementwise, False): functools.partial(fusion.emit_group, self),
            (fused_horizontally, False): functools.partial(fusion.emit_side_by_side, self),
            (fused_norm, False): normalization.product_and_norm,
            (fused_batch_norm, False): normalization.batch_norm_and_epilogue,
            (cmd.batch_norm, False): normalization.batch_norm,
            (cmd.batch_norm, True): normalization.batch_norm_backward,
            **{(each, False): own for each, own in quantization.IMPLEMENTATIONS.items()},
        }

    def candidates(self, declaration: type[Forward], backward: bool) -> list[Implementation]:
        own, shared = (
            self._own.get((declaration, backward)),
            super().candidates(declaration, backward),
        )
        return [own, *shared] if own else shared

    def preferred_order(self, command: Command, inputs: Layouts, rank: int) -> Sequence[int] | None:
        if isinstance(command, fused_batch_norm):
            return super().preferred_order(command.norm, inputs, rank)
        if command.is_backward and isinstance(command.forward, cmd.scaled_dot_product_attention):
            # The gradients follow q, so that a view can merge their heads again.
            return super().preferred_order(command.forward, inputs[1:], rank)
        return super().preferred_order(command, inputs, rank)

    @property
    def multiplies_bfloat16(self) -> bool:
        return True

    def describe(self) -> dict[str, object]:
        return runtime.diagnosis()

    def queue(self, device: str, own: bool = False) -> Queue:
        return CudaQueue(device, own=True) if own else immediate_queue(device)


@functools.cache
def backend_for(variant: str = "") -> CudaBackend:
    """The variant "tf32" lets float32 products round their factors to 10 bits of mantissa."""
    if variant not in ("", "tf32"):
        raise DeviceError(f"the cuda backend has no variant {variant!r}, only 'tf32'")
    return CudaBackend(tf32=variant == "tf32")
