"""Variables: the storage of parameters, constants, optimiser state and captured tensors.

A weight that plans read only in packed form need not be in memory twice. Once packs hold all its
elements, its variable keeps those in place of the plain tensor. That tensor then lives only as long
as a user or a plan holds it, and is rebuilt from the packs when it is asked for again.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from nnc.core.storage import Storage
from nnc.core.tensor import Tensor


class Packed(Protocol):
    """Packs that together hold every element of a tensor."""

    @property
    def is_used(self) -> bool:
        """Whether a plan still reads them."""

    def unpack(self) -> Tensor: ...


class Owner(Protocol):
    def follow_variable(self) -> None:
        """Is called when the variable has moved to other memory."""


class Contents:
    """What a variable holds from one assignment to the next.

    A thread that packs works on the contents that it found at the start. A writer installs new
    ones, so packs that were made meanwhile can never take the place of the newer values.
    """

    __slots__ = ("_layout", "_storage", "_tensor", "is_pinned", "kept")

    def __init__(self, tensor: Tensor, is_pinned: bool = False) -> None:
        self.kept: Tensor | Packed = tensor
        """The tensor, or packs that were made from it."""
        self.is_pinned = is_pinned
        """True if the tensor may be overwritten in place, and so must stay."""
        self._layout = tensor.layout
        self._track(tensor)

    @property
    def tensor(self) -> Tensor:
        """The plain tensor. All who hold it at one time hold the same memory."""
        if isinstance(kept := self.kept, Tensor):
            return kept
        if (alive := self._alive()) is not None:
            return alive
        rebuilt = kept.unpack().read_only()
        with _lock:
            if (alive := self._alive()) is not None:
                return alive
            self._track(rebuilt)
        return rebuilt

    def drop_unused_packs(self) -> None:
        """Goes back to the plain tensor, if that is in memory and no plan reads the packs."""
        kept, alive = self.kept, self._alive()
        if alive is not None and not isinstance(kept, Tensor) and not kept.is_used:
            self.kept = alive

    def _track(self, tensor: Tensor) -> None:
        self._storage: tuple[weakref.ref[Storage], int] = weakref.ref(tensor.storage), tensor.offset
        self._tensor = weakref.ref(tensor)

    def _alive(self) -> Tensor | None:
        if (tensor := self._tensor()) is not None:
            return tensor
        # A view or a NumPy array holds the storage alone.
        reference, offset = self._storage
        storage = reference()
        return None if storage is None else Tensor(storage, self._layout, offset, False)


class Variable:
    """Copies of a value share its variable, which is how plans see the effects of training."""

    __slots__ = ("_owner", "aliases", "contents", "store", "trainable", "written")

    def __init__(
        self, tensor: Tensor, trainable: bool = False, aliases: tuple[str, ...] = ()
    ) -> None:
        self.contents = Contents(tensor)
        self.aliases = aliases
        """Other names that patterns may match, such as those of an imported weight's nodes."""
        self.trainable = trainable
        self.written = 0
        """The version of the parameter store in which the tensor last changed."""
        self.store: Any = None
        """The parameter store that orders its writes, from the first read or write on."""
        self._owner: weakref.ref[Owner] | None = None

    @property
    def owner(self) -> Owner | None:
        """The `Parameter` that stands for this variable outside graphs, if there is one."""
        return None if self._owner is None else self._owner()

    @owner.setter
    def owner(self, owner: Owner | None) -> None:
        self.pin()
        self._owner = None if owner is None else weakref.ref(owner)

    @property
    def tensor(self) -> Tensor:
        """The plain tensor. Rebuilding it costs a copy, so take shapes from the value instead."""
        return self.contents.tensor

    @tensor.setter
    def tensor(self, tensor: Tensor) -> None:
        self.contents = Contents(tensor, is_pinned=True)
        if (owner := self.owner) is not None:
            owner.follow_variable()

    def pin(self) -> None:
        """Keeps the plain tensor from now on, for a writer that is about to overwrite it."""
        if not self.contents.is_pinned:
            self.tensor = self.contents.tensor

    def __reduce__(self) -> tuple[Callable[..., Variable], tuple[Any, ...]]:
        """Leaves out `written`, since a copy belongs to a new store, whose versions start at 0."""
        tensor = self.tensor
        return _unpickle, (tensor, tensor.writable, self.trainable, self.aliases, type(self))


def _unpickle(
    tensor: Tensor,
    writable: bool,
    trainable: bool,
    aliases: tuple[str, ...] = (),
    kind: type[Variable] = Variable,
) -> Variable:
    return kind(tensor if writable else tensor.read_only(), trainable, aliases)


def _reset_lock() -> None:
    """The thread that held the lock does not exist in a forked child."""
    global _lock
    _lock = threading.RLock()


_lock = threading.RLock()
os.register_at_fork(after_in_child=_reset_lock)
