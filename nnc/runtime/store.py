"""The parameter store: keeps runs consistent while other threads change parameters.

A graph shares its variables with all its plans and trainers, and a training step overwrites them in
place. The store works as a sequence lock (seqlock). A writer takes the lock, announces the next
version, writes, and then publishes that version. A reader takes no lock: it notes the version,
runs, and checks afterwards that no write has begun since. If one has, the reader discards its
result and runs again under the lock. Readers therefore run side by side at no cost, and never
return a result that mixes old and new weights.

Each variable also records the version that last wrote it. From that, a plan can tell which of its
folded and packed constants are out of date.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, TypeVarTuple

from nnc.core.errors import Error, GraphError
from nnc.core.tensor import Tensor
from nnc.ir.variables import Contents, Variable

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class ParameterStore:
    def __init__(self) -> None:
        self.version = 0
        """How many writes have ended."""
        self.replacements = 0
        """How many of those writes came from outside a training step."""
        self.derived: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        """The folded and packed constants that any plan holds, for the others to share."""
        self._begun = 0
        self._writer: int | None = None
        self.reset_locks()
        with _registry_lock:
            _stores.add(self)

    def read(self, action: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Calls `action` on a consistent state of the variables, which may take two calls."""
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
        """Calls `action` while no other thread writes."""
        # Python's locks are not fair, so a loop of training steps could starve this thread.
        # Holding the gate stops new writers from competing for the lock.
        with contextlib.nullcontext() if self._is_writing() else self._gate, self._lock:
            return action()

    def write(self, variables: Iterable[Variable], action: Callable[[], T]) -> T:
        """Calls `action`, which may overwrite the tensors of `variables` or replace them."""
        thread = threading.get_ident()
        if self._writer == thread:
            raise GraphError("parameters cannot be changed from inside a training step")
        with self._gate:
            pass
        with self._lock:
            version = self.version + 1
            # The variables are marked before they change, and Python handles no signal between the
            # assignments in `finally`. So wherever Ctrl-C lands, no stale constant survives.
            try:
                self._writer, self._begun = thread, version
                self.mark(variables)
                return action()
            finally:
                self._writer = None
                self._begun = self.version = version

    def mark(self, variables: Iterable[Variable]) -> None:
        """Count `variables` among those that the write in progress may change in place."""
        for variable in variables:
            variable.pin()
            variable.written = self._begun

    def replace(self, tensors: dict[Variable, Tensor]) -> None:
        """Give variables new tensors, all or none."""
        contents = [Contents(tensor.read_only()) for tensor in tensors.values()]

        def exchange() -> None:
            for variable in tensors:
                variable.written = self._begun
            # A loop that runs in C cannot be interrupted.
            list(map(setattr, tensors, ["contents"] * len(tensors), contents))

        self.write((), exchange)
        self.replacements += 1

    def __reduce__(self) -> tuple[type[ParameterStore], tuple[()]]:
        """A copy of a graph has variables of its own, and so locks of its own."""
        return ParameterStore, ()

    def lock_for_fork(self, stack: contextlib.ExitStack) -> None:
        if not self._is_writing():
            stack.enter_context(self._gate)
            stack.enter_context(self._lock)

    def _is_writing(self) -> bool:
        """Whether this thread is inside a write, as a schedule or a signal handler may be."""
        return self._writer == threading.get_ident()

    def reset_locks(self) -> None:
        self._lock, self._gate = threading.RLock(), threading.RLock()


_stores: weakref.WeakSet[ParameterStore] = weakref.WeakSet()
_registry_lock = threading.RLock()
_forking = threading.local()


def _hold_all() -> None:
    """Waits for all writes before a fork, or the child would inherit half of a training step."""
    _forking.held = held = contextlib.ExitStack()
    held.enter_context(_registry_lock)
    for store in _stores:
        store.lock_for_fork(held)


def _release_all() -> None:
    _forking.held.close()


def _reset_in_child() -> None:
    """Threads that were waiting for these locks do not exist in the child."""
    global _registry_lock
    _registry_lock = threading.RLock()
    for store in _stores:
        store.reset_locks()


os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_reset_in_child)
