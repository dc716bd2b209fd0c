"""Every command in plain NumPy and float64: the definition that other backends are tested by."""

from nnc.backends.base import Backend
from nnc.backends.builder import Builder
from nnc.backends.reference import (  # noqa: F401  (each registers its commands)
    activations,
    arithmetic,
    arranging,
    attention,
    clipping,
    communication,
    compression,
    conversion,
    convolution,
    detection,
    elementwise,
    histogram,
    indexing,
    logic,
    losses,
    matrix,
    movement,
    normalization,
    optimizers,
    pooling,
    random,
    recurrence,
    reduction,
    replication,
    resampling,
    views,
)
from nnc.backends.reference.adapter import implementations
from nnc.core.errors import DeviceError

_backend = Backend("reference", "cpu", Builder, implementations)


def backend_for(variant: str = "") -> Backend:
    if variant:
        raise DeviceError(f"the reference backend has no variant {variant!r}")
    return _backend
