"""Splits the weights off an ONNX file, by walking the outer layers of protobuf's wire format.

Parsing a whole file would copy each weight three times before it reaches its tensor: into the
file's bytes, into the message, and out again. So protobuf is given the file without the data of its
large initializers, which are then read straight to where they stay.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from nnc.formats.onnx.protos import GraphProto, ModelProto, TensorProto

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_SMALLEST_SPLIT_BYTES = 4096


class Span(NamedTuple):
    offset: int
    length: int


class _Field(NamedTuple):
    number: int
    """0 for a field that is not length-delimited."""
    start: int
    payload: int
    end: int


def split_model(file: BinaryIO) -> tuple[bytes, dict[int, Span]]:
    """Returns the smaller model, and where the initializers' `raw_data` lie, by their position."""
    spans: dict[int, Span] = {}
    positions = itertools.count()

    def graph(field: _Field) -> bytes:
        number = GraphProto.INITIALIZER_FIELD_NUMBER
        return _framed(field.number, _edited(file, field.payload, field.end, number, initializer))

    def initializer(field: _Field) -> bytes:
        position = next(positions)
        if field.end - field.payload < _SMALLEST_SPLIT_BYTES:
            return _read(file, field.start, field.end)

        def raw_data(data: _Field) -> bytes:
            spans[position] = Span(data.payload, data.end - data.payload)
            return b""

        number = TensorProto.RAW_DATA_FIELD_NUMBER
        return _framed(field.number, _edited(file, field.payload, field.end, number, raw_data))

    size = os.fstat(file.fileno()).st_size
    return _edited(file, 0, size, ModelProto.GRAPH_FIELD_NUMBER, graph), spans


def _edited(
    file: BinaryIO, start: int, end: int, number: int, replace: Callable[[_Field], bytes]
) -> bytes:
    """Returns the message between two offsets, with each field of a given number replaced."""
    parts = []
    for field in _fields(file, start, end):
        if field.number == number:
            parts += [_read(file, start, field.start), replace(field)]
            start = field.end
    return b"".join([*parts, _read(file, start, end)])


def field_header(number: int, length: int) -> bytes:
    """What precedes a field's payload of `length` bytes."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(length)


def _framed(number: int, payload: bytes) -> bytes:
    return field_header(number, len(payload)) + payload


def _fields(file: BinaryIO, position: int, end: int) -> Iterator[_Field]:
    while (start := position) < end:
        file.seek(start)
        number, kind = divmod(_read_varint(file), 8)
        if number and kind == _LENGTH_DELIMITED:
            length = _read_varint(file)
        elif number and kind == _VARINT:
            _read_varint(file)
            number = length = 0
        elif number and kind in _FIXED_BYTES:
            number, length = 0, _FIXED_BYTES[kind]
        else:
            raise ValueError("it is damaged, or of another kind")
        payload = file.tell()
        if (position := payload + length) > end:
            raise ValueError("it is cut short or damaged")
        yield _Field(number, start, payload, position)


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("it is cut short or damaged")


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])
