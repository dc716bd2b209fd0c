"""Reads and writes tensors by name: safetensors files, sharded ones too, and npz files."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

from nnc.commands.framework.parameters import between, checked, integer
from nnc.core.creation import TensorLike, as_tensor
from nnc.core.devices import as_device
from nnc.core.dtypes import Array
from nnc.core.errors import Error, FileError, ParameterError, brief, error_context
from nnc.core.tensor import Tensor
from nnc.formats import PathLike, as_path
from nnc.formats.data.arrays import is_npz, open_arrays, weight_map, write_npz, write_safetensors
from nnc.formats.files import atomic_write, attempt, check_readable

_INDEX = ".safetensors.index.json"
_PICKLES = (".bin", ".ckpt", ".pkl", ".pt", ".pth")


def load_weights(path: PathLike, device: str = "cpu") -> dict[str, Tensor]:
    """The tensors in a safetensors or npz file, or in the shards that an index names.

    A folder stands for the one such file or index in it. A GGUF file serves too, and its quantised
    tensors are decoded to float32.
    """
    source, target = as_path(path), as_device(device)
    if source.suffix.lower() in _PICKLES and not _starts_as_safetensors(source):
        raise FileError(
            f"{source}: nnc reads no pickles, since they can run code: in PyTorch, convert it "
            "with safetensors.torch.save_file(torch.load(path), 'weights.safetensors')"
        )
    with open_arrays(_sole_file(source) if os.path.isdir(source) else source) as archive:
        tensors = {}
        for name in archive:
            try:
                tensors[name] = archive.tensor(name).to(target)
            except FileError:
                raise
            except Error as error:
                raise error.within(f"{source}: {name!r}") from None
        return tensors


def _starts_as_safetensors(path: Path) -> bool:
    """Its JSON header follows a length of eight bytes."""
    check_readable(path)
    with attempt("read it", path), path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def _sole_file(folder: Path) -> Path:
    for pattern in (f"*{_INDEX}", "*.safetensors", "*.npz"):
        if len(found := sorted(folder.glob(pattern))) == 1:
            return found[0]
        if found:
            names = brief([path.name for path in found])
            raise FileError(f"{folder}: it holds several files of weights, {names}: name one")
    raise FileError(f"{folder}: it holds no safetensors or npz file")


def save_weights(
    path: PathLike, weights: Mapping[str, TensorLike], *, shard_bytes: int = 5 * 10**9
) -> None:
    """Write tensors by name, whole or not at all. The ending of `path` chooses the format.

    That is ".safetensors", ".npz", or ".safetensors.index.json" for an index beside which lie
    shards of at most `shard_bytes`, or of one larger tensor.
    """
    if isinstance(path, Mapping):
        raise ParameterError("the path comes first: save_weights(path, weights)")
    target, arrays = as_path(path), _arrays(weights)
    limit = checked("shard_bytes", shard_bytes, between(1, 2**63, integer))
    if is_npz(target):
        atomic_write(target, lambda draft: write_npz(draft, arrays))
    elif "__metadata__" in arrays:
        raise ParameterError("safetensors reserves the name '__metadata__'")
    elif target.suffix.lower() == ".safetensors":
        atomic_write(target, functools.partial(write_safetensors, arrays=arrays))
    elif target.name.lower().endswith(_INDEX):
        _write_shards(target, arrays, limit)
    else:
        raise FileError(f"{target}: the name must end in .safetensors, .npz or {_INDEX}")


def _arrays(weights: object) -> dict[str, Array]:
    if not isinstance(weights, Mapping):
        raise ParameterError(
            "weights must map names to tensors, as a module's state_dict() does, "
            f"found {type(weights).__name__}"
        )
    arrays = {}
    for name, value in weights.items():
        if not isinstance(name, str):
            raise ParameterError(f"a name must be text, found {brief(name)}")
        with error_context(repr(name)):
            arrays[name] = as_tensor(value).to("cpu").numpy()
    return arrays


def _write_shards(index: Path, arrays: Mapping[str, Array], limit: int) -> None:
    """Writes shards under names that the old index does not use, and then replaces that index."""
    shards: list[dict[str, Array]] = []
    room = 0
    for name, array in arrays.items():
        if not shards or array.nbytes > room:
            shards.append({})
            room = limit
        shards[-1][name] = array
        room -= array.nbytes
    stem, tag = index.name[: -len(_INDEX)], os.urandom(4).hex()
    paths = [
        index.with_name(f"{stem}-{tag}-{number:05}-of-{len(shards):05}.safetensors")
        for number in range(1, len(shards) + 1)
    ]
    places = {name: path.name for path, shard in zip(paths, shards, strict=True) for name in shard}
    total = sum(array.nbytes for array in arrays.values())
    text = json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
    old = _own_shards(index, stem)
    try:
        for path, shard in zip(paths, shards, strict=True):
            atomic_write(path, functools.partial(write_safetensors, arrays=shard))
        atomic_write(index, lambda draft: draft.write_bytes(text.encode()))
    finally:
        # The index on disk tells which shards are in use, wherever the writing has stopped.
        for path in {*old, *paths} - _own_shards(index, stem):
            with contextlib.suppress(OSError):
                path.unlink()


def _own_shards(index: Path, stem: str) -> set[Path]:
    """Returns the shards that an index names, if `save_weights` has written them for it."""
    pattern = rf"{re.escape(stem)}-[0-9a-f]{{8}}-\d{{5,}}-of-\d{{5,}}\.safetensors"
    try:
        places = weight_map(index).values() if index.is_file() else ()
    except (Error, OSError, ValueError):
        return set()
    return {index.with_name(place) for place in places if re.fullmatch(pattern, place)}
