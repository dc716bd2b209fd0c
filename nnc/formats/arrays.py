"""Files of arrays: npy, npz and safetensors. None of them is ever unpickled."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from nnc.core.creation import empty
from nnc.core.dtypes import Array, DType
from nnc.core.errors import FileError
from nnc.core.shapes import MAX_RANK
from nnc.formats.conversion import widened
from nnc.formats.files import attempt, check_readable, read_into

_SAFETENSORS_FLOATS = {
    "F16": DType.FLOAT16,
    "BF16": DType.BFLOAT16,
    "F32": DType.FLOAT32,
    "F64": DType.FLOAT64,
}


def read_array(path: Path, name: str, *, mapped: bool = False) -> Array:
    """The array in an npy file, or the one called `name` in an npz file, or its only one.

    A `mapped` npy file stays on disk, and is read as far as it is used.
    """
    if is_npz(path):
        with open_arrays(path) as held:
            if name not in held and len(held) != 1:
                raise FileError(f"{path}: expected an array called {name}, found {list(held)}")
            return held[name if name in held else next(iter(held))]
    check_readable(path)
    with attempt("read it as npy", path):
        if mapped:
            return npy.open_memmap(path, mode="r")
        with path.open("rb") as file:
            return npy.read_array(file, allow_pickle=False)


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[Mapping[str, Array]]:
    """The arrays of an npz or safetensors file by name. Each is read when it is asked for."""
    check_readable(path)
    kind, opener = ("npz", _npz) if is_npz(path) else ("safetensors", _safetensors)
    if kind not in path.suffix.lower():
        kind += " (the only other kind is npz)"
    with contextlib.ExitStack() as stack:
        with attempt(f"read it as {kind}", path):
            arrays = stack.enter_context(opener(path))
        yield arrays


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """bfloat16, which npy cannot hold, is widened to float32."""
    import zipfile

    # numpy.savez takes names as keywords, and mistakes some for its own.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, widened(array), allow_pickle=False)


def read_metadata(path: Path) -> dict[str, str]:
    """The text that a safetensors file holds beside its arrays."""
    from safetensors import safe_open

    check_readable(path)
    with attempt("read it as safetensors", path), safe_open(path, framework="numpy") as archive:
        return archive.metadata() or {}


def write_safetensors(
    path: Path, arrays: Mapping[str, Array], metadata: dict[str, str] | None = None
) -> None:
    from safetensors.numpy import save_file

    # It stores an array's memory as it lies, whatever the strides.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    save_file(dense, path, metadata)


class Archive(Mapping[str, Array]):
    """Each look-up reads a fresh array."""

    def __init__(self, path: Path, names: Iterable[str], read: Callable[[str], Array]) -> None:
        self._path = path
        self._names = dict.fromkeys(names)
        self._read = read

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        with attempt(f"read {name!r}", self._path):
            return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@contextlib.contextmanager
def _npz(path: Path) -> Iterator[Archive]:
    import zipfile

    with zipfile.ZipFile(path) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}

        def read(name: str) -> Array:
            with archive.open(members[name]) as member:
                return npy.read_array(member, allow_pickle=False)

        yield Archive(path, members, read)


@contextlib.contextmanager
def _safetensors(path: Path) -> Iterator[Archive]:
    """The library checks the file. Reading straight into a tensor's memory then takes half as
    long as its own reading, and a mapping would not survive the file's being overwritten.
    """
    from safetensors import safe_open

    with path.open("rb") as file, safe_open(path, framework="numpy") as archive:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()

        def read(name: str) -> Array:
            entry = header[name]
            dtype = _SAFETENSORS_FLOATS.get(entry["dtype"])
            if dtype is None or len(entry["shape"]) > MAX_RANK:
                array: Array = archive.get_tensor(name)
                return array
            array = empty(entry["shape"], dtype).numpy()
            data = array.reshape(-1).view(np.uint8)
            read_into(data.data, file.fileno(), start + entry["data_offsets"][0])
            return array

        yield Archive(path, archive.keys(), read)
