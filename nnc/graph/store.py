"""Variables, and the order among the threads that read and write them."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar, TypeVarTuple

from nnc.core.errors import Error, GraphError
from nnc.core.tensor import Tensor

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Variable:
    """The one current value of a parameter, a constant, optimiser state or a bound tensor."""

    __slots__ = ("tensor", "trainable", "written")

    def __init__(self, tensor: Tensor, trainable: bool = False) -> None:
        self.tensor = tensor
        self.trainable = trainable
        self.written = 0
        """The version of its store that last changed it."""

    def __reduce__(self) -> tuple[Callable[..., Variable], tuple[Tensor, bool, bool]]:
        """A copy belongs to a new store, whose versions start again."""
        return _unpickle, (self.tensor, self.tensor.writable, self.trainable)


def _unpickle(tensor: Tensor, writable: bool, trainable: bool) -> Variable:
    return Variable(tensor if writable else tensor.read_only(), trainable)


class Store:
    """Guards the variables that a graph shares with its plans and trainers.

    Writers take turns. Readers take no lock, so they run side by side at no cost, and one that a
    write has overlapped reads again in a turn of its own.
    """

    def __init__(self) -> None:
        self.version = 0
        """How many writes have ended."""
        self.replacements = 0
        """How many of them came from outside a training step."""
        self._begun = 0
        self._writer: int | None = None
        self._make_locks()
        with _registry_lock:
            _stores.add(self)

    def read(self, action: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """`action(*arguments)`, on the values between two writes. It may be called twice."""
        version = self.version
        if self._begun == version:
            try:
                result = action(*arguments)
            except Error:
                if self._begun == version:
                    raise
            if self._begun == version:
                return result
        return self.hold(lambda: action(*arguments))

    def hold(self, action: Callable[[], T]) -> T:
        """`action()`, while no other thread writes."""
        # Locks are not fair: without the gate, a loop of steps could keep this waiting for ever.
        with contextlib.nullcontext() if self._is_writing() else self._gate, self._lock:
            return action()

    def write(self, variables: Iterable[Variable], action: Callable[[], T]) -> T:
        """`action()`, which may change `variables`: in place, or by replacing their tensors."""
        thread = threading.get_ident()
        if self._writer == thread:
            raise GraphError("parameters cannot be changed from inside a training step")
        with self._gate:
            pass
        with self._lock:
            version = self.version + 1
            # All is marked first, and Python handles no signal before the stores of this
            # `finally`. So wherever Ctrl-C lands, nobody goes on using what is out of date.
            try:
                self._writer, self._begun = thread, version
                self.mark(variables)
                return action()
            finally:
                self._writer = None
                self._begun = self.version = version

    def mark(self, variables: Iterable[Variable]) -> None:
        """Count `variables` among those that the write in progress changes."""
        for variable in variables:
            variable.written = self._begun

    def replace(self, tensors: dict[Variable, Tensor]) -> None:
        """Give variables new tensors, all or none."""
        variables, values = list(tensors), [tensor.read_only() for tensor in tensors.values()]
        # A loop that runs in C cannot be interrupted.
        stores = map(setattr, variables, ["tensor"] * len(variables), values)
        self.write(variables, lambda: list(stores))
        self.replacements += 1

    def __reduce__(self) -> tuple[type[Store], tuple[()]]:
        """A copy of a graph has variables of its own, and so locks of its own."""
        return Store, ()

    def _is_writing(self) -> bool:
        """Whether this thread is inside a write, as a schedule or a signal handler may be."""
        return self._writer == threading.get_ident()

    def _make_locks(self) -> None:
        self._lock, self._gate = threading.RLock(), threading.RLock()


_stores: weakref.WeakSet[Store] = weakref.WeakSet()
_registry_lock = threading.RLock()
_forking = threading.local()


def _hold_all() -> None:
    """A child process would keep for ever the half of a step that another thread had done."""
    _forking.held = held = contextlib.ExitStack()
    held.enter_context(_registry_lock)
    for store in _stores:
        if not store._is_writing():
            held.enter_context(store._gate)
            held.enter_context(store._lock)


def _release_all() -> None:
    _forking.held.close()


def _start_afresh() -> None:
    """Threads that were waiting for these locks do not exist in the child."""
    global _registry_lock
    _registry_lock = threading.RLock()
    for store in _stores:
        store._make_locks()


os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_start_afresh)
