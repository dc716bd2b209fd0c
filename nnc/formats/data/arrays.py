"""Reads and writes npy, npz and safetensors files, sharded ones too. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import cast

import numpy as np
from numpy.lib import format as npy

from nnc.core import shapes
from nnc.core.dtypes import Array, DType
from nnc.core.errors import DTypeError, FileError, brief, error_context
from nnc.core.layout import Layout
from nnc.core.slabs import Slab
from nnc.core.tensor import Tensor
from nnc.formats.data.archive import Archive
from nnc.formats.data.casting import upcast_bfloat16
from nnc.formats.data.gguf_file import open_gguf
from nnc.formats.files import attempt, check_readable, read_tensor

# A dtype's code in a safetensors file is one of these, followed by its bits, as in F32.
_DTYPE_PREFIXES = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}


def read_array(path: Path, name: str, *, mapped: bool = False) -> Array:
    """Reads an npy file, or from an npz file the array called `name`, or else its only array.

    With `mapped`, an npy file is memory-mapped and not loaded.
    """
    if is_npz(path):
        with open_arrays(path) as arrays:
            if name not in arrays and len(arrays) != 1:
                raise FileError(f"{path}: expected an array called {name}, found {list(arrays)}")
            return arrays[name if name in arrays else next(iter(arrays))]
    check_readable(path)
    with attempt("read it as npy", path), path.open("rb") as file:
        npy.read_magic(file)  # numpy.load would report any other file as a pickle.
        return cast(Array, np.load(path, "r" if mapped else None, allow_pickle=False))


def is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[Archive]:
    """Opens an npz, safetensors or GGUF file, or an index of shards. Arrays are read on demand."""
    check_readable(path)
    kind, opener = {
        ".npz": ("npz", _open_npz),
        ".gguf": ("GGUF", open_gguf),
        ".json": ("an index of safetensors shards", _open_shards),
        ".safetensors": ("safetensors", _open_safetensors),
    }.get(path.suffix.lower(), ("safetensors (or else name it .npz or .gguf)", _open_safetensors))
    with contextlib.ExitStack() as stack:
        with attempt(f"read it as {kind}", path):
            arrays = stack.enter_context(opener(path))
        yield arrays


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an npz file. bfloat16, which it cannot hold, becomes float32."""
    import zipfile

    # numpy.savez takes the names as keyword arguments, so it cannot store one called `file`.
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, upcast_bfloat16(array), allow_pickle=False)


def write_safetensors(
    path: Path, arrays: Mapping[str, Array], metadata: dict[str, str] | None = None
) -> None:
    from safetensors.numpy import save_file

    # The library writes an array's raw memory and ignores its strides.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    save_file(dense, path, metadata)


def safetensors_key(name: str, taken: Container[str]) -> str:
    """Returns the key for one of the `taken` names. Safetensors reserves `__metadata__`."""
    key = name
    while name == "__metadata__" and key in taken:
        key += "_"
    return key


@contextlib.contextmanager
def _open_npz(path: Path) -> Iterator[Archive]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:

        def read(name: str) -> Array:
            # Ask for the member's full name, or an array called "a.npy" would be taken for "a".
            array = archive[f"{name}.npy" if f"{name}.npy" in archive else name]
            if not isinstance(array, np.ndarray):  # NumPy returns other members as bytes.
                raise ValueError("it is not in npy format")
            return array

        yield Archive(path, dict.fromkeys(archive.files), read)


@contextlib.contextmanager
def _open_safetensors(path: Path) -> Iterator[Archive]:
    """Opens a safetensors file. The library only validates it.

    Reading straight into a tensor's memory takes half as long as the library's own reading. The
    library's memory map would also let a later write to the file change what is read.
    """
    from safetensors import safe_open

    # Everything is read through `file`, since a save may rename another file to `path`.
    with path.open("rb") as file, safe_open(path, framework="numpy"):
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, metadata = file.tell(), header.pop("__metadata__", None)
        slab = Slab(os.fstat(file.fileno()).st_size)

        def read(name: str) -> Tensor:
            entry = header[name]
            if (dtype := _dtype_name(entry["dtype"])) not in list(DType):
                raise DTypeError(
                    f"{path}: {name!r} has dtype {dtype} ({entry['dtype']}), which nnc lacks: "
                    f"convert it to one of {', '.join(DType)}"
                )
            with error_context(f"{path}: {name!r}"):
                shape = shapes.concrete(shapes.as_shape(entry["shape"]))
                tensor = slab.allocate(Layout.dense(shape, DType(dtype)))
            read_tensor(tensor, file.fileno(), start + entry["data_offsets"][0])
            return tensor

        yield Archive(path, dict.fromkeys(sorted(header)), read, metadata or {})


def _dtype_name(code: str) -> str:
    """Translates a safetensors code to the name in NumPy and PyTorch: F8_E4M3 to float8_e4m3."""
    return re.sub("^[A-Z]+", lambda prefix: _DTYPE_PREFIXES.get(prefix[0], prefix[0]), code).lower()


@contextlib.contextmanager
def _open_shards(path: Path) -> Iterator[Archive]:
    """Opens Hugging Face's `model.safetensors.index.json`. Each shard is opened on first use."""
    places = weight_map(path)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def shard(place: str) -> Archive:
            return stack.enter_context(open_arrays(path.parent / place))

        def read(name: str) -> Tensor:
            with error_context(f"{path}: the shard that holds {name!r}"):
                arrays = shard(place := places[name])
            if name not in arrays:
                raise FileError(f"{path}: it says that {place} holds {name!r}, but it does not")
            return arrays.tensor(name)

        yield Archive(path, places, read)


def weight_map(path: Path) -> dict[str, str]:
    """Reads the shard of each tensor, as a path relative to the index's folder."""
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
