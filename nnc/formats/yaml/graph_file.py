"""Opens a graph file with the weights that belong to it, even while another process saves both.

The writer's half of the protocol is `files.atomic_write_pair`. It orders its renames so that, at
every moment, the graph file on disk names weights that match it. It also stores the SHA-256 of the
graph's text in the metadata of the weights.

The reader's half is optimistic concurrency control, and takes no lock. It opens the graph file,
then the weights, and then checks that the path still names the graph file that it has open. If so,
no save came between. If not, the weights are still right if their stored digest is that of the text
which was read, and otherwise the reader starts again. A different digest alone is no error, since
people edit graphs and replace weights. Later saves do no harm, because they rename new files into
place and leave the open ones as they are.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from nnc.core.errors import FileError
from nnc.formats import Weights, files
from nnc.formats.data.arrays import open_arrays
from nnc.formats.yaml import document, limits
from nnc.formats.yaml.arguments import apply_file_arguments
from nnc.formats.yaml.blocks import GRAPH_KEYS
from nnc.formats.yaml.document import Map
from nnc.formats.yaml.syntax import VERSION

SECTIONS = (
    *("nnc", "arguments", "weights", "compute_dtype", "seed", "blocks"),
    *(*GRAPH_KEYS, "outputs", "train"),
)
DIGEST_KEY = "nnc.graph_sha256"
_MAX_ATTEMPTS = 200


@contextlib.contextmanager
def open_graph_file(
    path: Path, weights: Weights, arguments: Mapping[str, object]
) -> Iterator[tuple[Map, Mapping[str, object]]]:
    """Yields the file's top-level mapping and its weights.

    `weights` and `arguments` override the file's own.
    """
    for _ in range(_MAX_ATTEMPTS):
        with contextlib.ExitStack() as stack:
            with files.attempt("read it", path):
                file = stack.enter_context(path.open("rb"))
                text = file.read(limits.FILE_BYTES + 1)
            root = apply_file_arguments(_parse(text, path), arguments)
            if isinstance(weights, Path):
                weights = stack.enter_context(open_arrays(weights))
            elif weights is None and not (entry := root.get("weights")).is_null:
                source = path.parent / entry.name()
                try:
                    with entry.locate_errors():
                        own = stack.enter_context(open_arrays(source))
                except FileError:
                    if files.is_same_file(file, path):
                        raise
                    continue
                is_unchanged = files.is_same_file(file, path)
                if not is_unchanged and own.metadata.get(DIGEST_KEY) != digest(text):
                    continue
                weights = own
            del text
            yield root, {} if weights is None else weights
            return
    raise FileError(f"{path}: it was replaced {_MAX_ATTEMPTS} times in a row while being read")


def digest(text: bytes) -> str:
    import hashlib  # It takes milliseconds to import, and most loads need no digest.

    return hashlib.sha256(text).hexdigest()


def _parse(text: bytes, path: Path) -> Map:
    root = document.parse(text, str(path)).as_map()
    if "nnc" not in root:
        raise root.error(f"a graph file states its format's version: add `nnc: {VERSION}`")
    if (version := root["nnc"].count()) != VERSION:
        advice = ": upgrade nnc" if version > VERSION else ""
        raise root["nnc"].error(f"this nnc reads format version {VERSION}, not {version}{advice}")
    return root.check_keys(*SECTIONS)
