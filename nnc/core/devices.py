"""Device names, and the drivers that manage the memory of every device but the CPU."""

from __future__ import annotations

import contextlib
import re
from typing import Protocol

from nnc.core import lazy
from nnc.core.errors import DeviceError, brief
from nnc.core.hooks import Hook
from nnc.native import calls


class Driver(Protocol):
    """Manages the memory of one kind of device. Its functions raise `nnc.Error`."""

    def device_count(self) -> int:
        """Returns at least 1, or raises an error that says why there is no device."""

    def allocate(self, nbytes: int, device: str) -> tuple[int, object]:
        """Returns an address, and an object that keeps the memory allocated."""

    def lend(self, owner: object, device: str) -> object:
        """Returns an object for another library to hold while it uses exported memory.

        `owner` stays alive until that object is gone and the library's queued work is done.
        """

    def copy(self, target: int, source: int, nbytes: int, device: str) -> None:
        """Copies bytes within `device`, or between it and any other, and waits for the copy."""

    def rearrange(self, target: object, source: object) -> None:
        """Copies one tensor into another on the same device, whatever their strides."""

    def synchronize(self, device: str) -> None: ...

    def release_cache(self) -> None: ...


memory_release = Hook()
_driver_modules: dict[str, str] = {}
_loaded: dict[str, Driver] = {}


def register_driver(kind: str, module: str) -> None:
    """Names the module that is the `Driver` of a kind of device. It is imported on first use."""
    _driver_modules[kind] = module


def driver_of(device: str) -> Driver:
    kind = device.partition(":")[0]
    if kind not in _loaded:
        _loaded[kind] = lazy.import_module(_driver_modules[kind])
    return _loaded[kind]


def as_device(name: object) -> str:
    """Checks that a device exists, and returns its canonical name, such as "cpu" or "cuda:0"."""
    if isinstance(name, str) and name == "cpu":
        return "cpu"
    parts = re.fullmatch(r"([a-z]+)(?::([0-9]{1,6}))?", name) if isinstance(name, str) else None
    if not parts or parts[1] not in _driver_modules:
        raise DeviceError(f"unknown device {brief(name)}; expected 'cpu', 'cuda' or 'cuda:N'")
    index, count = int(parts[2] or 0), driver_of(parts[1]).device_count()
    if index >= count:
        raise DeviceError(f"there is no device {name!r}: the last one is '{parts[1]}:{count - 1}'")
    return f"{parts[1]}:{index}"


def index_of(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def devices() -> list[str]:
    """The names of this machine's devices. `nnc info` says why a GPU is missing from them."""
    names = ["cpu"]
    for kind in _driver_modules:
        with contextlib.suppress(DeviceError):
            names += [f"{kind}:{index}" for index in range(driver_of(kind).device_count())]
    return names


def release_memory() -> None:
    """Free the working memory that plans and commands keep, and the memory cached for reuse."""
    memory_release.fire()
    calls.free_spare_blocks()
    for driver in _loaded.values():
        driver.release_cache()
