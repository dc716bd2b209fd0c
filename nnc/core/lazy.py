"""Lazy imports that are safe against a `fork` in another thread.

A child that was forked in the middle of an import would wait for ever for that module's lock. So a
fork first waits for the imports that are in progress.
"""

from __future__ import annotations

import importlib
import os
import threading
from types import ModuleType

_importers: list[int] = []
_changed = threading.Condition()


def import_module(name: str) -> ModuleType:
    thread = threading.get_ident()
    with _changed:
        _importers.append(thread)
    try:
        return importlib.import_module(name)
    finally:
        with _changed:
            _importers.remove(thread)
            _changed.notify_all()


def _wait_for_imports() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_importers) <= {threading.get_ident()})


def _reset_in_child() -> None:
    global _changed
    _changed = threading.Condition()


os.register_at_fork(
    before=_wait_for_imports,
    after_in_parent=lambda: _changed.release(),
    after_in_child=_reset_in_child,
)
