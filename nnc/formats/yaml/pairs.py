"""Keeps a graph file and its weights together while other processes save over them.

A save replaces both so that, at every moment, the graph file in place names its own weights. A load
opens one after the other, so it checks that no save came between, and starts again if one did.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from nnc.core.errors import FileError
from nnc.formats import files
from nnc.formats.data.arrays import open_arrays
from nnc.formats.yaml import limits
from nnc.formats.yaml.document import Table

Weights: TypeAlias = Path | Mapping[str, object] | None

_DIGEST_KEY = "nnc.graph_sha256"
_MOST_ATTEMPTS = 200


def metadata_for(text: bytes) -> dict[str, str]:
    """What ties weights to the graph file of this text."""
    return {_DIGEST_KEY: _digest(text)}


@contextlib.contextmanager
def opened(
    path: Path, weights: Weights, parse: Callable[[bytes, Path], Table]
) -> Iterator[tuple[Table, Mapping[str, object]]]:
    """The top level of a graph file, and its weights or those that take their place."""
    for _ in range(_MOST_ATTEMPTS):
        with contextlib.ExitStack() as stack:
            with files.attempt("read it", path):
                file = stack.enter_context(path.open("rb"))
                text = file.read(limits.FILE_BYTES + 1)
            root = parse(text, path)
            if isinstance(weights, Path):
                weights = stack.enter_context(open_arrays(weights))
            elif weights is None and not (entry := root.get("weights")).is_null:
                source = path.parent / entry.name()
                try:
                    with entry.blame():
                        own = stack.enter_context(open_arrays(source))
                except FileError:
                    if files.is_in_place(file, path):
                        raise
                    continue
                # Weights that were saved with this very text are as good as those it had. Another
                # digest is no fault in itself, since people edit graphs and replace weights.
                if not (
                    files.is_in_place(file, path) or own.metadata.get(_DIGEST_KEY) == _digest(text)
                ):
                    continue
                weights = own
            del text
            yield root, {} if weights is None else weights
            return
    raise FileError(f"{path}: it was replaced {_MOST_ATTEMPTS} times in a row while being read")


def _digest(text: bytes) -> str:
    import hashlib  # It takes milliseconds to import, and most loads need no digest.

    return hashlib.sha256(text).hexdigest()
