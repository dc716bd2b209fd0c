"""The contract of a backend, and backends by name."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias, TypeVar

from nnc.backends.builder import Builder, Subprogram
from nnc.backends.queues import Queue
from nnc.backends.region import Region
from nnc.commands.framework.base import Call, Command, Forward, is_built_in
from nnc.commands.fusion import Fusion
from nnc.core import lazy, plugins
from nnc.core.errors import DeviceError, Error, brief, suggestion
from nnc.core.layout import Layout

Layouts: TypeAlias = Sequence[Layout | None]
# Called with a builder, the forward command, and a region for each slot by name. It may
# decline the call by returning NotImplemented, before it has emitted anything.
Implementation: TypeAlias = Callable[..., object]
F = TypeVar("F", bound=Implementation)

ENTRY_POINTS = "nnc.backends"


class Implementations(dict[tuple[type[Forward], bool], Implementation]):
    """A table from command and direction to the function that emits its steps."""

    def find(self, declaration: type[Forward], backward: bool) -> Implementation | None:
        return self.get((declaration, backward))

    def forward(self, *declarations: type[Forward]) -> Callable[[F], F]:
        return self._decorator(declarations, False)

    def backward(self, *declarations: type[Forward]) -> Callable[[F], F]:
        return self._decorator(declarations, True)

    def _decorator(self, declarations: Sequence[type[Forward]], backward: bool) -> Callable[[F], F]:
        def enter(implementation: F) -> F:
            self.update({(declaration, backward): implementation for declaration in declarations})
            return implementation

        return enter


class Backend:
    def __init__(
        self,
        name: str,
        device: str,
        builder: Callable[..., Builder],
        implementations: Implementations,
    ) -> None:
        self.name = name
        self.device = device
        """The kind of device whose memory this backend works on."""
        self.builder = builder
        self.implementations = implementations

    def supports(self, declaration: type[Forward], backward: bool = False) -> bool:
        return bool(self.candidates(declaration, backward))

    def candidates(self, declaration: type[Forward], backward: bool) -> list[Implementation]:
        """The implementations that a call is offered to, in turn."""
        if own := self.implementations.find(declaration, backward):
            return [own]
        # Another package's NumPy definition serves wherever NumPy can reach the operands.
        names = dict.fromkeys([self.name, "reference"] if self.device == "cpu" else [])
        return [each for name in names for each in _added_to(name, declaration, backward)]

    def describe(self) -> dict[str, object]:
        """Facts about this backend on this machine, for `nnc info`."""
        return {}

    def queue(self, device: str, own: bool = False) -> Queue:
        """The device's queue that finishes each program before it returns, or a stream's `own`."""
        return Queue()

    def preferred_order(self, command: Command, inputs: Layouts, rank: int) -> Sequence[int] | None:
        """The order of axes, outermost first, in which an output is fastest to write and use."""
        return None

    def prepare(
        self, call: Call, inputs: Layouts, outputs: Layouts, constants: Collection[int] = ()
    ) -> Subprogram:
        """The steps of one call. `constants` lists inputs that stay the same from run to run."""
        operands = [
            None if layout is None else Region(1 + index, 0, layout)
            for index, layout in enumerate([*inputs, *outputs])
        ]
        builder = self.builder(len(operands), frozenset(1 + index for index in constants))
        self.lower(builder, call, operands[: len(inputs)], operands[len(inputs) :])
        return builder.finish()

    def lower(
        self,
        builder: Builder,
        call: Call,
        inputs: Sequence[Region | None],
        outputs: Sequence[Region | None],
    ) -> None:
        """Add one call's steps to `builder`."""
        command = call.command
        candidates = self.candidates(type(command.forward), command.is_backward)
        if not candidates:
            on_host = self.device != "cpu" and not is_built_in(type(command.forward))
            raise DeviceError(
                f"{command.title}: backend {self.name!r} does not implement it"
                + ("; a command from another package needs its operands on cpu" if on_host else "")
            )
        if not any(output and (output.size or command.forward.checks_values) for output in outputs):
            return
        arguments = call.arguments(inputs, outputs)
        for implementation in candidates:
            with builder.scope():
                if implementation(builder, command.forward, **arguments) is not NotImplemented:
                    return
        operands = zip(call.input_slots, call.inputs, strict=True)
        found = ", ".join(f"{slot.name} {spec}" for slot, spec in operands if spec) or "the call"
        raise DeviceError(f"{command.title}: backend {self.name!r} declines {found}")


class _Overlay(Backend):
    """Another package's backend. The CPU's takes whatever it lacks or declines."""

    def __init__(self, name: str) -> None:
        self._below = named_backend("cpu")
        super().__init__(name, "cpu", self._below.builder, Implementations())

    def supports(self, declaration: type[Forward], backward: bool = False) -> bool:
        """Fusion would hide calls from it."""
        return not issubclass(declaration, Fusion) and super().supports(declaration, backward)

    def candidates(self, declaration: type[Forward], backward: bool) -> list[Implementation]:
        own = _added_to(self.name, declaration, backward)
        return own + self._below.candidates(declaration, backward)

    def preferred_order(self, command: Command, inputs: Layouts, rank: int) -> Sequence[int] | None:
        return self._below.preferred_order(command, inputs, rank)


_built_in: dict[str, str] = {}
_overlay = functools.cache(_Overlay)
# What other packages have given each backend, for each command and direction, the latest first.
_added: dict[str, dict[tuple[type[Forward], bool], list[Implementation]]] = {}
_forgetters: list[Callable[[], None]] = []
_forgetting_methods: dict[weakref.ref[object], Callable[[object], None]] = {}


def register_backend(name: str, module: str) -> None:
    """Names the module of a built-in backend, which has a `backend_for(variant)`."""
    _built_in[name] = module


def add_implementation(
    backend: str, declaration: type[Forward], backward: bool, implementation: Implementation
) -> None:
    """Offer calls to `implementation` first from now on. An unknown name makes a new backend."""
    earlier = _added_to(backend, declaration, backward)
    _added.setdefault(backend, {})[declaration, backward] = [implementation, *earlier]
    for forget in _forgetters:
        forget()
    for reference, method in _forgetting_methods.copy().items():
        if (owner := reference()) is not None:
            method(owner)


def on_new_implementation(forget: Callable[[], None]) -> None:
    """`forget` drops prepared steps when they go stale. A method's object is not kept alive."""
    if inspect.ismethod(forget):
        # The callback runs no Python code. WeakMethod's does, and fails in some orders of teardown.
        reference = weakref.ref(forget.__self__, _forgetting_methods.pop)
        _forgetting_methods[reference] = forget.__func__
    else:
        _forgetters.append(forget)


def _added_to(backend: str, declaration: type[Forward], backward: bool) -> list[Implementation]:
    return _added.get(backend, {}).get((declaration, backward), [])


def backend_names() -> list[str]:
    """The built-in ones, then those that have been added."""
    return list(_built_in | _added)


def named_backend(name: object) -> Backend:
    """The backend called `name`, which may end in a variant: "cpu", "cpu:avx2", "cuda:tf32"."""
    family, _, variant = name.partition(":") if isinstance(name, str) else ("", "", "")
    if family not in _built_in:
        if not isinstance(name, str) or not (name in _added or _load(name)):
            known = dict.fromkeys([*backend_names(), *plugins.offered(ENTRY_POINTS)])
            raise DeviceError(f"unknown backend {brief(name)}{suggestion(name, known)}")
        return _overlay(name)
    backend: Backend = lazy.import_module(_built_in[family]).backend_for(variant)
    return backend


def _load(name: str) -> bool:
    try:
        found = plugins.load(ENTRY_POINTS, name)
    except Error:
        _added.pop(name, None)  # its module stopped halfway
        raise
    if found and name not in _added:
        raise DeviceError(f"the entry point {name!r} registers nothing for a backend of that name")
    return found


def find_backend(name: str | None, device: str) -> Backend:
    """The backend called `name`, if it can work on `device`, or without a name the device's own."""
    kind = device.partition(":")[0]
    backend = named_backend(kind if name is None else name)
    if backend.device != kind:
        raise DeviceError(f"backend {name!r} needs operands on {backend.device}, found {device}")
    return backend
