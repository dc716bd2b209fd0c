"""The base class of backends, and the registry that finds one by name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias, TypeVar

from nnc.backends.builder import Builder, Subprogram
from nnc.backends.queues import Queue
from nnc.backends.region import Region
from nnc.commands.framework.base import Call, Command, Forward, is_built_in
from nnc.commands.fusion import Fusion
from nnc.core import lazy, plugins
from nnc.core.errors import DeviceError, Error, brief, suggestion
from nnc.core.hooks import Hook
from nnc.core.layout import Layout

Layouts: TypeAlias = Sequence[Layout | None]
# Called with a builder, the forward command, and a region for each slot by name. It may
# decline the call by returning NotImplemented, before it has emitted anything.
Implementation: TypeAlias = Callable[..., object]
F = TypeVar("F", bound=Implementation)

ENTRY_POINTS = "nnc.backends"


class Implementations(dict[tuple[type[Forward], bool], Implementation]):
    """Maps a command and a direction (True for backward) to the function that emits its steps."""

    def forward(self, *declarations: type[Forward]) -> Callable[[F], F]:
        return self._decorator(declarations, False)

    def backward(self, *declarations: type[Forward]) -> Callable[[F], F]:
        return self._decorator(declarations, True)

    def _decorator(self, declarations: Sequence[type[Forward]], backward: bool) -> Callable[[F], F]:
        def register(implementation: F) -> F:
            self.update({(declaration, backward): implementation for declaration in declarations})
            return implementation

        return register


class Backend:
    is_traceable = False
    """True if its lowerings are nnc's own, and may be given traced numbers as sizes."""

    def __init__(
        self,
        name: str,
        device: str,
        builder: Callable[..., Builder],
        implementations: Implementations,
    ) -> None:
        """`device` is the kind of device whose memory this backend works on."""
        self.name, self.device = name, device
        self.builder, self.implementations = builder, implementations

    def supports(self, declaration: type[Forward], backward: bool = False) -> bool:
        return bool(self.candidates(declaration, backward))

    def candidates(self, declaration: type[Forward], backward: bool) -> list[Implementation]:
        """Returns the implementations to try for a call, in order, until one accepts it."""
        if own := self.implementations.get((declaration, backward)):
            return [own]
        # For another package's command, any CPU backend falls back to its NumPy definition.
        names = dict.fromkeys([self.name, "reference"] if self.device == "cpu" else [])
        return [each for name in names for each in _added_to(name, declaration, backward)]

    @property
    def multiplies_bfloat16(self) -> bool:
        """True if a product of two bfloat16 operands is faster than one of float32."""
        return False

    def describe(self) -> dict[str, object]:
        """Facts about this backend on this machine, for `nnc info`."""
        return {}

    def queue(self, device: str, own: bool = False) -> Queue:
        """Returns the device's synchronous queue or, with `own`, a new one for a stream."""
        return Queue()

    def preferred_order(self, command: Command, inputs: Layouts, rank: int) -> Sequence[int] | None:
        """The order of axes, outermost first, in which an output is fastest to write and use."""
        return None

    def prepare(
        self,
        call: Call,
        inputs: Layouts,
        outputs: Layouts,
        constants: Collection[int] = (),
        is_in_place: bool = False,
    ) -> Subprogram:
        """Lowers one call. `constants` lists the inputs that stay the same from run to run.

        `is_in_place` promises that the first output starts where the first input does. The two
        then share a buffer, so that a lowering can skip copying one to the other.
        """
        buffers = list(range(1, 1 + len(inputs) + len(outputs)))
        if is_in_place:
            buffers[len(inputs)] = buffers[0]
        operands = [
            layout and Region(buffer, 0, layout)
            for buffer, layout in zip(buffers, [*inputs, *outputs], strict=True)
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
        """Adds one call's steps to `builder`."""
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


class _PluginBackend(Backend):
    """Another package's backend. Calls that it lacks or declines fall back to the CPU backend."""

    def __init__(self, name: str) -> None:
        self._fallback = named_backend("cpu")
        super().__init__(name, "cpu", self._fallback.builder, Implementations())

    def supports(self, declaration: type[Forward], backward: bool = False) -> bool:
        """Excludes fused commands, which would hide calls from the package's implementations."""
        return not issubclass(declaration, Fusion) and super().supports(declaration, backward)

    def candidates(self, declaration: type[Forward], backward: bool) -> list[Implementation]:
        own = _added_to(self.name, declaration, backward)
        return own + self._fallback.candidates(declaration, backward)

    def preferred_order(self, command: Command, inputs: Layouts, rank: int) -> Sequence[int] | None:
        return self._fallback.preferred_order(command, inputs, rank)


_built_in: dict[str, str] = {}
_plugin_backend = functools.cache(_PluginBackend)
# The implementations from other packages, by backend, command and direction, the latest first.
_added: dict[str, dict[tuple[type[Forward], bool], list[Implementation]]] = {}
_implementations_changed = Hook()
# Takes the method that clears a cache of prepared steps, which a new implementation makes stale.
on_new_implementation = _implementations_changed.add


def register_backend(name: str, module: str) -> None:
    """Names the module of a built-in backend, which has a `backend_for(variant)`."""
    _built_in[name] = module


def add_implementation(
    backend: str, declaration: type[Forward], backward: bool, implementation: Implementation
) -> None:
    """Gives `implementation` priority over earlier ones. An unknown name makes a new backend."""
    earlier = _added_to(backend, declaration, backward)
    _added.setdefault(backend, {})[declaration, backward] = [implementation, *earlier]
    _implementations_changed.fire()


def _added_to(backend: str, declaration: type[Forward], backward: bool) -> list[Implementation]:
    return _added.get(backend, {}).get((declaration, backward), [])


def backend_names() -> list[str]:
    """Returns the names of the built-in backends, then those of other packages."""
    return list(_built_in | _added)


def named_backend(name: object) -> Backend:
    """The backend called `name`, which may end in a variant: "cpu", "cpu:avx2", "cuda:tf32"."""
    family, _, variant = name.partition(":") if isinstance(name, str) else ("", "", "")
    if family not in _built_in:
        if not isinstance(name, str) or not (name in _added or _load_plugin(name)):
            known = dict.fromkeys([*backend_names(), *plugins.offered(ENTRY_POINTS)])
            raise DeviceError(f"unknown backend {brief(name)}{suggestion(name, known)}")
        return _plugin_backend(name)
    backend: Backend = lazy.import_module(_built_in[family]).backend_for(variant)
    return backend


def _load_plugin(name: str) -> bool:
    try:
        found = plugins.load(ENTRY_POINTS, name)
    except Error:
        _added.pop(name, None)  # discard what its module registered before it failed
        raise
    if found and name not in _added:
        raise DeviceError(f"the entry point {name!r} registers nothing for a backend of that name")
    return found


def find_backend(name: str | None, device: str) -> Backend:
    """Returns the named backend, which must suit `device`, or else the device's default one."""
    kind = device.partition(":")[0]
    backend = named_backend(kind if name is None else name)
    if backend.device != kind:
        raise DeviceError(f"backend {name!r} needs operands on {backend.device}, found {device}")
    return backend
