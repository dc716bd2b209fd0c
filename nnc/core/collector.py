"""Keeps Python's cycle collector out of work that makes many objects and little garbage."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Looking for cycles would take most of a large file's time, and a twentieth of start-up.

    The switch belongs to the whole process, so it is left alone while there are other threads.
    They could set it themselves meanwhile, or fork a child in which nothing would restore it.
    """
    pauses = gc.isenabled() and threading.active_count() == 1
    try:
        if pauses:
            gc.disable()
        yield
    finally:
        if pauses:
            gc.enable()
