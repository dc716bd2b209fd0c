"""Files of arrays: npy, npz and safetensors, whole or in shards. None of them is ever unpickled."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from nnc.core.creation import empty
from nnc.core.dtypes import Array, DType
from nnc.core.errors import DTypeError, Error, FileError, brief
from nnc.formats.data.conversion import widened
from nnc.formats.files import attempt, check_readable, read_into

_SAFETENSORS_DTYPES = {
    "F16": DType.FLOAT16,
    "BF16": DType.BFLOAT16,
    "F32": DType.FLOAT32,
    "F64": DType.FLOAT64,
    "I8": DType.INT8,
    "U8": DType.UINT8,
    "I32": DType.INT32,
    "I64": DType.INT64,
    "BOOL": DType.BOOL,
}
_KINDS_OF_DTYPE = {"F": "float", "I": "int", "U": "uint", "C": "complex"}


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
def open_arrays(path: Path) -> Iterator[Archive]:
    """The arrays of an npz file, a safetensors file or an index of shards, by name.

    Each is read when it is asked for.
    """
    check_readable(path)
    kind, opener = {
        ".npz": ("npz", _npz),
        ".json": ("an index of safetensors shards", _shards),
        ".safetensors": ("safetensors", _safetensors),
    }.get(path.suffix.lower(), ("safetensors (the only other kind is npz)", _safetensors))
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
    with open_arrays(path) as archive:
        return archive.metadata


def write_safetensors(
    path: Path, arrays: Mapping[str, Array], metadata: dict[str, str] | None = None
) -> None:
    from safetensors.numpy import save_file

    # It stores an array's memory as it lies, whatever the strides.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    save_file(dense, path, metadata)


def safetensors_key(name: str, taken: Container[str]) -> str:
    """Returns the key for one of the `taken` names. Safetensors reserves `__metadata__`."""
    key = name
    while name == "__metadata__" and key in taken:
        key += "_"
    return key


class Archive(Mapping[str, Array]):
    """Each look-up reads a fresh array."""

    def __init__(
        self,
        path: Path,
        names: Iterable[str],
        read: Callable[[str], Array],
        metadata: dict[str, str] | None = None,
    ) -> None:
        self.metadata = metadata or {}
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

    # All is read through `file`, since `path` may come to name another file at any time.
    with path.open("rb") as file, safe_open(path, framework="numpy"):
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, metadata = file.tell(), header.pop("__metadata__", None)

        def read(name: str) -> Array:
            entry = header[name]
            if entry["dtype"] not in _SAFETENSORS_DTYPES:
                raise DTypeError(
                    f"{path}: {name!r} has dtype {_spell_dtype(entry['dtype'])}, which nnc lacks: "
                    f"convert it to one of {', '.join(_SAFETENSORS_DTYPES.values())}"
                )
            try:
                array = empty(entry["shape"], _SAFETENSORS_DTYPES[entry["dtype"]]).numpy()
            except Error as error:
                raise error.within(f"{path}: {name!r}") from None
            data = array.reshape(-1).view(np.uint8)
            read_into(data.data, file.fileno(), start + entry["data_offsets"][0])
            return array

        yield Archive(path, sorted(header), read, metadata)


def _spell_dtype(code: str) -> str:
    """The name that NumPy or PyTorch users know, and the file's own: `float8_e4m3 (F8_E4M3)`."""
    return f"{_KINDS_OF_DTYPE.get(code[0], code[0])}{code[1:].lower()} ({code})"


@contextlib.contextmanager
def _shards(path: Path) -> Iterator[Archive]:
    """Hugging Face's `model.safetensors.index.json`. A shard is opened once it is needed."""
    places = _weight_map(path)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def shard(place: str) -> Archive:
            return stack.enter_context(open_arrays(path.parent / place))

        def read(name: str) -> Array:
            place = places[name]
            try:
                held = shard(place)
            except Error as error:
                raise error.within(f"{path}: the shard that holds {name!r}") from None
            if name not in held:
                raise FileError(f"{path}: it says that {place} holds {name!r}, but it does not")
            return held[name]

        yield Archive(path, places, read)


def _weight_map(path: Path) -> dict[str, str]:
    """The shard of each tensor, as a path from the index's folder."""
    index = json.loads(path.read_bytes())
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(places, dict):
        raise FileError(
            f"{path}: expected an index of shards, whose 'weight_map' names their files"
        )
    for name, place in places.items():
        if not isinstance(place, str) or not place.lower().endswith(".safetensors"):
            raise FileError(
                f"{path}: the shard of {name!r} must be a .safetensors file, found {brief(place)}"
            )
        # Symbolic links may lead elsewhere, since Hugging Face's cache is made of them.
        if os.path.isabs(place) or os.pardir in place.split(os.sep):
            raise FileError(
                f"{path}: the shard of {name!r} must lie in the index's folder, found {place!r}"
            )
    return places
