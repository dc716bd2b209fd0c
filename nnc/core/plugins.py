"""Finds and loads the entry points of installed packages, which takes a scan of the disk."""

from __future__ import annotations

import contextlib
import functools
import os
import sys

from nnc.core.errors import Error


def offered(group: str) -> list[str]:
    from importlib.metadata import entry_points

    return sorted(entry_points(group=group).names)


def likely_offered(group: str) -> list[str]:
    """Like `offered`, but first searches the packages' `entry_points.txt` files for the group.

    Usually none has it, and start-up is spared the import and scan of `importlib.metadata`.
    """
    return _offered_on(tuple(sys.path), group)


@functools.lru_cache(maxsize=1)
def _offered_on(folders: tuple[str, ...], group: str) -> list[str]:
    for folder in filter(os.path.isdir, (folder or "." for folder in folders)):
        for entry in os.listdir(folder) if os.access(folder, os.R_OK) else ():
            if entry.endswith("-info"):
                listing = os.path.join(folder, entry, "entry_points.txt")
                with contextlib.suppress(OSError), open(listing, "rb") as file:
                    if f"[{group}]".encode() in file.read():
                        return offered(group)
    return []


def load(group: str, name: str) -> bool:
    """Imports the entry point called `name`. Returns False if no package has one."""
    from importlib.metadata import entry_points

    found = {entry.value: entry for entry in entry_points(group=group, name=name)}
    if len(found) > 1:
        raise Error(f"several packages offer {name!r} in {group}: {', '.join(sorted(found))}")
    for entry in found.values():
        try:
            entry.load()
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise Error(f"cannot load {name!r} from {entry.value}: {reason}") from error
    return bool(found)
