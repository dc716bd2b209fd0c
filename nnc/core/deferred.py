"""Methods that a later layer implements, and that are imported when they are first looked up.

Tensors, symbols and commands lie below the expressions that compute on them, and `import nnc`
should not wait for those. So their classes only declare such methods, for type checkers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

Declared = TypeVar("Declared", bound=Callable[..., Any])


class Deferred:
    """A class attribute that replaces itself by a function, so that later calls cost no more."""

    # `nnc/__init__.py` sets this, so that no layer names one above it.
    import_module: ClassVar[Callable[[str], object]]

    def __init__(self, path: str) -> None:
        self._path = path

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        module, _, name = self._path.rpartition(".")
        function = getattr(Deferred.import_module(module), name)
        setattr(self._owner, self._name, function)
        return function.__get__(instance, owner)


def deferred(path: str) -> Callable[[Declared], Declared]:
    """Makes the declared method the function at `path`, such as "operators.add"."""
    method: Any = Deferred(path)
    return lambda declaration: method
