"""Every command in plain NumPy and float64: the definition that other backends are tested by."""

import pkgutil

from nnc.backends.base import Backend
from nnc.backends.builder import Builder
from nnc.backends.reference.adapter import implementations
from nnc.core import lazy
from nnc.core.errors import DeviceError

# Each family's module registers its commands when it is imported.
for _module in pkgutil.iter_modules(__path__):
    lazy.import_module(f"{__name__}.{_module.name}")

_backend = Backend("reference", "cpu", Builder, implementations)


def backend_for(variant: str = "") -> Backend:
    if variant:
        raise DeviceError(f"the reference backend has no variant {variant!r}")
    return _backend
