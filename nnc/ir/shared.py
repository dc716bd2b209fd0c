"""Tensors that graphs share rather than copy: parameters of modules, and views of those.

An expression such as `self.scale * 2` has no symbol in it, and would be computed only once. So
while a module is called on symbols, its thread has a trace, whose graph gets such nodes too.
Anywhere else the result is marked, and a graph refuses it rather than lose its gradient.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nnc.core.errors import GraphError, OperandError
from nnc.core.storage import Derived, Storage
from nnc.core.tensor import Tensor
from nnc.ir.values import Kind, Value
from nnc.ir.variables import Variable
from nnc.ir.view_matching import views_between
from nnc.ir.views import View


class SharedTensor(Tensor):
    """Some or all of the elements of a variable."""

    __slots__ = ()
    variable: Variable
    name: str | None
    """What a graph calls the variable, unless a module gives it a name."""

    def whole(self) -> Tensor:
        """The variable's tensor, of which this one is a view."""
        whole = self.variable.tensor
        if whole.storage is not self.storage:
            raise OperandError("this view is of a parameter that has moved since: take it again")
        return whole

    def as_value(self, name: str) -> Value:
        """The whole variable as a graph's parameter."""
        return Value(name, self.whole().layout.spec, Kind.PARAMETER, self.variable)

    def as_views(self) -> tuple[View, ...]:
        """The views that lead from the whole tensor to this one."""
        whole = self.whole()
        return views_between(whole.layout, self.layout, self.offset - whole.offset)


def mark_derived(operands: Iterable[object], results: Iterable[Tensor | None]) -> None:
    """Marks the float results of a command that has run at once, if a parameter went into them."""
    for x in operands:
        if isinstance(x, Tensor) and (
            x.variable.trainable if isinstance(x, SharedTensor) else type(x.storage) is Derived
        ):
            for y in results:
                if y is not None and type(y.storage) is Storage and y.dtype.is_float:
                    y.storage.__class__ = Derived
            return


def require_underived(x: Tensor) -> Tensor:
    if type(x.storage) is Derived:
        raise GraphError(
            "this tensor was computed from a parameter outside the graph, so the graph would miss "
            "that parameter's gradient and its changes: compute it in a module's method or from "
            'the parameter\'s symbol, as in graph["weight"] ** 2, or call detach() for a constant'
        )
    return x


class Trace(NamedTuple):
    graph: Any
    follows_modes: bool
    """True if layers follow `train()` and `eval()`. Otherwise the graph's plan sets their mode."""


# By thread. It is nearly always empty, which is cheaper to test than a thread-local variable.
traces: dict[int, Trace] = {}


def current_trace() -> Trace | None:
    return traces.get(threading.get_ident()) if traces else None


def keeps_writes() -> bool:
    """Whether `nnc.compile` is tracing, which repeats a function's writes after each run."""
    trace = current_trace()
    return trace is not None and trace.follows_modes


@contextlib.contextmanager
def tracing(graph: Any, follows_modes: bool = False) -> Iterator[None]:
    """Has this thread add its operations on parameters to `graph`."""
    thread, outer = threading.get_ident(), current_trace()
    try:
        traces[thread] = Trace(graph, follows_modes)
        yield
    finally:
        if outer is None:
            traces.pop(thread, None)
        else:
            traces[thread] = outer


def _forget_other_threads() -> None:
    """A forked child reuses the identifiers of the threads that it did not inherit."""
    for thread in traces.keys() - {threading.get_ident()}:
        del traces[thread]


os.register_at_fork(after_in_child=_forget_other_threads)
