"""Keeps Python's cycle collector out of work that makes many objects and little garbage."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Disables the garbage collector inside the block.

    Collections would take most of the time of loading a large file, and a twentieth of start-up.
    The setting is global, so it is left alone while there are other threads. They could change it
    meanwhile, or fork a child in which nothing would restore it.
    """
    pauses = gc.isenabled() and threading.active_count() == 1
    try:
        if pauses:
            gc.disable()
        yield
    finally:
        if pauses:
            gc.enable()
