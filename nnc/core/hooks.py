"""Lets caches listen for an event, such as a request to free memory, without staying alive."""

import weakref
from collections.abc import Callable


class Hook:
    """Holds bound methods by weak references to their objects, and calls them on `fire`."""

    def __init__(self) -> None:
        self._methods: dict[weakref.ref[object], str] = {}

    def add(self, method: Callable[[], None]) -> None:
        """Subscribes a bound method. An object can subscribe only one of its methods."""
        # `dict.pop` runs no Python code. The callback of `weakref.WeakMethod` does, and fails in
        # some orders of teardown.
        reference = weakref.ref(method.__self__, self._methods.pop)  # type: ignore[attr-defined]
        self._methods[reference] = method.__name__

    def fire(self) -> None:
        for reference, name in self._methods.copy().items():
            if (owner := reference()) is not None:
                getattr(owner, name)()
