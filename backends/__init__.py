"""Backends turn a command and its operands' layouts into steps, without seeing any address."""

from nnc.backends.base import register_backend
from nnc.core.devices import register_driver

# These modules import the rest of the package, so the code below them knows them only by name.
for _name in ("cpu", "cuda", "reference"):
    register_backend(_name, f"{__name__}.{_name}")
register_driver("cuda", "nnc.backends.cuda.memory")
