"""Answers a traced function that asks for the value of a named size.

`nnc.compile` traces with named sizes, but knows those of the call at hand. When the function
branches on a size or converts it to a number, it gets the answer for that call, and the trace notes
a guard: a condition that later calls must meet to use the same trace.
"""

from __future__ import annotations

import contextvars
import operator
import sys
from collections.abc import Callable
from typing import Any, Protocol


class Observer(Protocol):
    def decide(self, relation: Callable[[Any, Any], bool], size: Any, other: Any) -> bool: ...

    def value_of(self, size: Any) -> Any: ...


observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)
in_shape_rule = contextvars.ContextVar("in_shape_rule", default=False)


def is_called_by_nnc(depth: int) -> bool:
    """Looks at the code that is `depth` calls above the caller.

    nnc's checks have too many entry points to mark them all, so their module tells them apart.
    """
    module: str = sys._getframe(depth + 1).f_globals.get("__name__", "")  # noqa: SLF001
    return module.startswith("nnc.")


def asked_observer() -> Observer | None:
    """The observer, if a traced function has called the method of `Dim` that calls this.

    Checks and shape rules need none, since they run again on real sizes.
    """
    found = observer.get()
    return None if found is None or in_shape_rule.get() or is_called_by_nnc(2) else found


def equal(size: Any, number: int) -> bool:
    """`size == number`, for nnc's own code whose result depends on the answer."""
    if isinstance(size, int) or (found := observer.get()) is None:
        return bool(size == number)
    return found.decide(operator.eq, size, number)


def traced_value(size: Any) -> Any:
    """The value of a named size for nnc's own code, or outside a trace the size itself."""
    found = observer.get()
    return size if found is None else found.value_of(size)
