"""Writes a model's file, and its external data if it needs any, whole or not at all.

Protobuf would copy each weight twice, and hold all the copies at once. So it is given the model
without them, and each initializer is framed by hand and written straight from its tensor.
"""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nnc.formats import files
from nnc.formats.onnx.export.emitter import OnnxValue, stored_bytes
from nnc.formats.onnx.model_file import code_of
from nnc.formats.onnx.protos import GraphProto, ModelProto, TensorProto
from nnc.formats.onnx.wire_format import field_header

# Protobuf reads no message of 2 GiB or more.
LARGEST_FILE_BYTES = 2**31 - 1
# Shape inference reads small tensors, and cannot if they are external.
_SMALLEST_EXTERNAL_BYTES = 1024
# A runtime can map a tensor into memory if it starts on a page.
_PAGE_BYTES = 4096

_Piece = bytes | OnnxValue


def write_file(model: ModelProto, initializers: Sequence[OnnxValue], path: Path) -> None:
    whole = _pieces(model, initializers, {}, "")
    if _length(whole) <= LARGEST_FILE_BYTES:

        def write_whole(temporary: Path) -> None:
            with temporary.open("wb") as file:
                _write(file, whole)

        files.atomic_write(path, write_whole)
        return
    offsets, end = {}, 0
    for value in initializers:
        if stored_bytes(value) >= _SMALLEST_EXTERNAL_BYTES:
            offsets[value] = end + -end % _PAGE_BYTES
            end = offsets[value] + stored_bytes(value)

    def contents(location: str) -> bytes:
        _write(buffer := io.BytesIO(), _pieces(model, initializers, offsets, location))
        return buffer.getvalue()

    def write_data(temporary: Path) -> None:
        with temporary.open("wb") as file:
            for value, offset in offsets.items():
                _write(file, [bytes(offset - file.tell()), value])

    files.atomic_write_pair(path, contents, path.with_name(f"{path.name}.data"), write_data)


def _pieces(
    model: ModelProto,
    initializers: Sequence[OnnxValue],
    offsets: Mapping[OnnxValue, int],
    location: str,
) -> list[_Piece]:
    """The file's bytes in order, where a value stands for its data."""
    graph: list[_Piece] = [model.graph.SerializeToString()]
    for value in initializers:
        assert value.stored
        code = value.stored.four_bit_type or code_of(value.dtype)
        tensor = TensorProto(name=value.name, dims=value.stored.shape, data_type=code)
        data = []
        if value in offsets:
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": location, "offset": offsets[value], "length": stored_bytes(value)}
            for key, entry in place.items():
                tensor.external_data.add(key=key, value=str(entry))
        else:
            data = _framed(TensorProto.RAW_DATA_FIELD_NUMBER, [value])
        graph += _framed(GraphProto.INITIALIZER_FIELD_NUMBER, [tensor.SerializeToString(), *data])
    rest = ModelProto()
    rest.CopyFrom(model)
    rest.ClearField("graph")
    return [rest.SerializeToString(), *_framed(ModelProto.GRAPH_FIELD_NUMBER, graph)]


def _framed(number: int, pieces: list[_Piece]) -> list[_Piece]:
    return [field_header(number, _length(pieces)), *pieces]


def _length(pieces: Sequence[_Piece]) -> int:
    return sum(len(each) if isinstance(each, bytes) else stored_bytes(each) for each in pieces)


def _write(file: BinaryIO, pieces: Sequence[_Piece]) -> None:
    for piece in pieces:
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            assert piece.stored
            data = np.ascontiguousarray(piece.stored.read()).reshape(-1).view(np.uint8)
            assert data.size == stored_bytes(piece)
            file.write(data.data)
