"""Reads the tensors of a GGUF file, the format of llama.cpp. The gguf package parses its header.

A Llama's tensors also answer to their names in Hugging Face's checkpoints, and under those names
have Hugging Face's order of rows. So one graph file serves both kinds of weights.
"""

from __future__ import annotations

import contextlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nnc.core import shapes
from nnc.core.dtypes import Array, DType
from nnc.core.errors import DTypeError, FileError
from nnc.core.layout import Layout
from nnc.core.tensor import Tensor
from nnc.formats.data import gguf_blocks
from nnc.formats.data.archive import Archive
from nnc.formats.files import read_tensor
from nnc.ir.quantized import Quantized

_PLAIN_TYPES = {"F32": DType.FLOAT32, "F16": DType.FLOAT16, "BF16": DType.BFLOAT16}
_LLAMA_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


@contextlib.contextmanager
def open_gguf(path: Path) -> Iterator[Archive]:
    with path.open("rb") as file:
        header = _read_header(path, file)
        entries = {entry.name: entry for entry in header.tensors}
        metadata = {key: str(f.contents()) for key, f in header.fields.items() if len(f.types) == 1}
        if int(metadata.get("split.count", 1)) > 1:
            raise ValueError("it is one of several parts: join them with llama-gguf-split --merge")
        is_llama = metadata.get("general.architecture") == "llama"
        aliases = {alias: name for name in entries if is_llama and (alias := _alias(name))}

        def read(name: str) -> Tensor | Quantized:
            if name in entries:
                return _read_entry(path, file, entries[name])
            entry = entries[aliases[name]]
            return _read_entry(path, file, entry, _heads(entry.name, metadata))

        yield Archive(path, dict.fromkeys(entries), read, metadata, aliases)


def _read_header(path: Path, file: BinaryIO) -> Any:
    try:
        import gguf
    except ImportError:
        raise FileError(f"{path}: GGUF files need the gguf package: pip install gguf") from None
    size = os.fstat(file.fileno()).st_size

    def require(end: int) -> None:
        if end > size:
            raise FileError(f"{path}: it is cut short: it has {size:,} bytes and needs more")

    class Reader(gguf.GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            """The package would take whatever is left of a truncated file."""
            require(int(offset) + int(count) * np.dtype(dtype).itemsize)
            return super()._get(offset, dtype, count, override_order)

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            """Skips lists. The package takes seconds to decode those of a tokenizer."""
            if self.byte_order != "I":
                raise ValueError("it is big-endian")
            if raw_type != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            require(end := orig_offs + 12)
            kind, count = struct.unpack_from("<IQ", data := self.data.data, orig_offs)
            if scalar := self.gguf_scalar_to_np.get(kind):
                end += count * np.dtype(scalar).itemsize
            elif kind == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    require(end + 8)
                    end += 8 + struct.unpack_from("<Q", data, end)[0]
            else:
                return super()._get_field_parts(orig_offs, raw_type)
            return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY, kind]

    require(4)
    return Reader(file)  # type: ignore[arg-type]


def _alias(name: str) -> str | None:
    if not (match := _NAME.fullmatch(name)) or match[2] not in _LLAMA_MODULES:
        return None
    layer = f"model.layers.{match[1]}." if match[1] else ""
    return f"{layer}{_LLAMA_MODULES[match[2]]}.{match[3]}"


def _heads(name: str, metadata: dict[str, str]) -> int | None:
    """Returns the number of heads of a query or key projection, and None for other tensors."""
    if ".attn_q." not in name and ".attn_k." not in name:
        return None
    key = "llama.attention.head_count"
    if ".attn_k." in name and f"{key}_kv" in metadata:
        key += "_kv"
    if key not in metadata:
        raise ValueError(f"the order of its rows depends on {key}, which the file does not state")
    return int(metadata[key])


def _read_entry(
    path: Path, file: BinaryIO, entry: Any, heads: int | None = None
) -> Tensor | Quantized:
    kind, shape = entry.tensor_type.name, shapes.concrete(entry.shape.tolist()[::-1])
    if kind not in _PLAIN_TYPES and kind not in gguf_blocks.TYPES:
        known = ", ".join([*_PLAIN_TYPES, *gguf_blocks.TYPES])
        raise DTypeError(f"{path}: {entry.name!r} has the type {kind}, but nnc reads only {known}")
    dtype = _PLAIN_TYPES.get(kind, DType.UINT8)
    data = Tensor.allocate(Layout.dense((entry.n_bytes,), DType.UINT8), "cpu")
    read_tensor(data, file.fileno(), entry.data_offset)
    if heads is not None:
        _pair_halves(data.numpy(), shape[0], heads)
    if kind in _PLAIN_TYPES:
        return Tensor(data.storage, Layout.dense(shape, dtype), 0, True)
    return gguf_blocks.from_blocks(kind, data.numpy(), shape)


def _pair_halves(data: Array, rows: int, heads: int) -> None:
    """llama.cpp rotates neighbouring features together, where Hugging Face pairs two halves."""
    if heads < 1 or rows % (2 * heads):
        raise ValueError(f"its {rows} rows do not make {heads} heads of an even size")
    data[:] = data.reshape(heads, rows // (2 * heads), 2, -1).swapaxes(1, 2).ravel()
