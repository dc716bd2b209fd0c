"""The parameter store: keeps runs consistent while other threads change parameters.

A graph shares its variables with all its plans and trainers, and a training step overwrites them in
place. The store works as a sequence lock (seqlock). A writer takes the lock, announces the next
version, writes, and then publishes that version. A reader takes no lock: it notes the version,
runs, and checks afterwards that no write has begun since. If one has, the reader discards its
result and runs again under the lock. Readers therefore run side by side at no cost, and never
return a result that mixes old and new weights.

Each variable also records the version that last wrote it. From that, a plan can tell which of its
folded and packed constants are out of date.

A variable belongs to one store. When graphs come to share a variable, as those of one module do,
their stores merge: one takes over, and the others forward every call to it (union-find).
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, TypeVar, TypeVarTuple

from nnc.commands.communication import data_transfer
from nnc.core import recording
from nnc.core.errors import Error, GraphError
from nnc.core.interrupts import ctrl_c_deferred
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec
from nnc.ir.variables import Contents, Variable

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")
# All stores count their versions together, so that those of merged stores can be compared.
_versions = itertools.count(1)


class ParameterStore:
    def __init__(self) -> None:
        self.version = 0
        """The version that the last write published."""
        self.begun = 0
        """The version of the write in progress, or else `version`."""
        self.replacements = 0
        """How many writes came from outside a training step."""
        self.derived: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        """The folded and packed constants that any plan holds, for the others to share."""
        self._writer: int | None = None
        self._successor: ParameterStore | None = None
        self._merged_count = 1
        self.reset_locks()
        with _registry_lock:
            _stores.add(self)

    @property
    def root(self) -> ParameterStore:
        """The store that stands for this one after all merges. Only its attributes are current."""
        return self if self._successor is None else self._successor.root

    def adopt(self, variables: Iterable[Variable]) -> None:
        """Takes charge of `variables`, and merges with the stores that some of them have."""
        for variable in variables:
            if variable.store is None:
                with _registry_lock:
                    variable.store = variable.store or self
            while (mine := self.root) is not (other := variable.store.root):
                ParameterStore._merge(mine, other)

    def read(self, action: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Calls `action` on a consistent state of the variables, which may take two calls."""
        version = self.version
        if self.begun == version:
            try:
                result = action(*arguments)
            except Error:
                if self.begun == version:
                    raise
            if self.begun == version:
                return result
        if self._successor is not None:
            return self._successor.read(action, *arguments)
        return self.hold(lambda: action(*arguments))

    def hold(self, action: Callable[[], T]) -> T:
        """Calls `action` while no other thread writes."""
        with self._turn(), self._lock:
            if self._successor is None:
                return action()
        return self._successor.hold(action)

    def write(self, variables: Iterable[Variable], action: Callable[[], T]) -> T:
        """Calls `action`, which may overwrite or replace the tensors of adopted `variables`."""
        thread = threading.get_ident()
        if self._writer == thread:
            raise GraphError("parameters cannot be changed from inside a training step")
        if recorder := recording.current():
            for variable in (variables := list(variables)):
                recorder.before_write(variable.tensor, "an update of parameters")
        with self._gate:
            pass
        with self._lock:
            if self._successor is None:
                version = next(_versions)
                # The variables are marked before they change, and Python handles no signal between
                # the assignments in `finally`. So Ctrl-C never leaves a stale constant.
                try:
                    self._writer, self.begun = thread, version
                    self.mark(variables)
                    return action()
                finally:
                    self._writer = None
                    self.begun = self.version = version
        return self._successor.write(variables, action)

    def mark(self, variables: Iterable[Variable]) -> None:
        """Count `variables` among those that the write in progress may change in place."""
        version, recorder = self.root.begun, recording.current()
        for variable in variables:
            if recorder and variable.owner is not None:  # a tape may have saved the old values
                recorder.before_write(variable.tensor, "an update of a parameter")
            variable.pin()
            variable.written = version

    def overwrite(self, variables: Collection[Variable], action: Callable[[], T]) -> T:
        """A `write` that is no training step."""
        self.adopt(variables)
        try:
            return self.write(variables, action)
        finally:
            self.root.replacements += 1

    def replace(self, tensors: dict[Variable, Tensor]) -> None:
        """Give variables new values, all or none. Those of a `Parameter` keep their memory."""
        self.adopt(tensors)

        def exchange() -> None:
            owned = {
                v: new.to(v.tensor.device) for v, new in tensors.items() if v.owner is not None
            }
            others = {v: Contents(new.read_only()) for v, new in tensors.items() if v not in owned}
            self.mark(owned)
            for variable in others:
                variable.written = self.root.begun
            with ctrl_c_deferred() if owned else contextlib.nullcontext(), recording.using(None):
                for variable, new in owned.items():
                    cmd_exec(data_transfer(), [new], [writable_alias(variable.tensor)])
                # A loop that runs in C cannot be interrupted.
                list(map(setattr, others, ["contents"] * len(others), others.values()))

        self.overwrite((), exchange)

    def __reduce__(self) -> tuple[type[ParameterStore], tuple[()]]:
        """A copy of a graph has variables of its own, and so locks of its own."""
        return ParameterStore, ()

    def lock_into(self, stack: contextlib.ExitStack) -> None:
        """Whoever locks several stores does so in the order of their `id`, to avoid deadlock."""
        stack.enter_context(self._turn())
        stack.enter_context(self._lock)

    def _merge(self, other: ParameterStore) -> None:
        """Makes one of two stores forward to the other, unless another thread has merged either."""
        with contextlib.ExitStack() as stack:
            for store in sorted((self, other), key=id):
                store.lock_into(stack)
            if self._successor is None and other._successor is None:
                # A write in progress must publish its version in the store that remains.
                if (self._is_writing(), self._merged_count) > (
                    other._is_writing(),
                    other._merged_count,
                ):
                    other._forward_to(self)
                else:
                    self._forward_to(other)

    def _forward_to(self, root: ParameterStore) -> None:
        if self._is_writing():
            raise GraphError("graphs cannot come to share parameters inside their training steps")
        root._merged_count += self._merged_count
        root.replacements = max(root.replacements, self.replacements)
        if not root._is_writing() and root.version < self.version:
            root.begun = root.version = self.version
        # No version equals -1, which sends all readers on, also those that are running now.
        self._successor, self.begun = root, -1

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        """Stops new writers from competing for the lock.

        Python's locks are not fair, so a loop of training steps could starve another thread.
        """
        return contextlib.nullcontext() if self._is_writing() else self._gate

    def _is_writing(self) -> bool:
        """Whether this thread is inside a write, as a schedule or a signal handler may be."""
        return self._writer == threading.get_ident()

    def reset_locks(self) -> None:
        self._lock, self._gate = threading.RLock(), threading.RLock()


def store_of(variable: Variable) -> ParameterStore:
    if variable.store is None:
        ParameterStore().adopt([variable])
    store: ParameterStore = variable.store
    return store


def writable_alias(tensor: Tensor) -> Tensor:
    """The memory of a variable, for a caller that is inside a write of its store."""
    return Tensor(tensor.storage, tensor.layout, tensor.offset, True)


_stores: weakref.WeakSet[ParameterStore] = weakref.WeakSet()
_registry_lock = threading.RLock()
_forking = threading.local()


def _hold_all() -> None:
    """Waits for all writes before a fork, or the child would inherit half of a training step."""
    _forking.held = held = contextlib.ExitStack()
    held.enter_context(_registry_lock)
    for store in sorted(_stores, key=id):
        store.lock_into(held)


def _release_all() -> None:
    _forking.held.close()


def _reset_in_child() -> None:
    """Threads that were waiting for these locks do not exist in the child."""
    global _registry_lock
    _registry_lock = threading.RLock()
    for store in _stores:
        store.reset_locks()


os.register_at_fork(before=_hold_all, after_in_parent=_release_all, after_in_child=_reset_in_child)
