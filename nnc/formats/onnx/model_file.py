"""Reads an ONNX file and its external data, and decodes its tensors and dtypes."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from nnc.core import shapes
from nnc.core.creation import as_tensor
from nnc.core.dtypes import Array, DType
from nnc.core.errors import FileError, ParameterError, brief
from nnc.core.layout import Layout
from nnc.core.slabs import Slab
from nnc.core.tensor import Tensor
from nnc.formats.files import attempt, check_readable, read_tensor, writable_bytes
from nnc.formats.onnx.four_bits import FOUR_BITS, four_bit_names
from nnc.formats.onnx.protos import ModelProto, TensorProto
from nnc.formats.onnx.wire_format import split_model
from nnc.ir.quantized import unpack_nibbles

_DTYPES = {
    TensorProto.DataType.Value(
        {"float32": "FLOAT", "float64": "DOUBLE"}.get(each, each.upper())
    ): each
    for each in DType
}
_CODES: dict[DType, int] = {dtype: code for code, dtype in _DTYPES.items()}
# The lists that hold values where there is no `raw_data`. All other dtypes are in `int32_data`.
_LISTS = {
    DType.FLOAT32: "float_data",
    DType.FLOAT64: "double_data",
    DType.INT64: "int64_data",
    DType.UINT32: "uint64_data",
    DType.UINT64: "uint64_data",
}
# The location of external data that lies in the model's own file. No file can have this name.
_OWN_FILE = "\0"


@contextlib.contextmanager
def open_model(path: Path) -> Iterator[ModelFile]:
    """Parses a model. Its large tensors are read on demand, as long as it is open."""
    check_readable(path)
    with contextlib.ExitStack() as stack:
        with attempt("read it", path):
            file = stack.enter_context(path.open("rb"))
        with attempt("read it as an ONNX model", path):
            model_file = ModelFile(path, file, stack)
        yield model_file


def dtype_of(code: int) -> DType:
    """Converts a `TensorProto.DataType` to a dtype."""
    if code not in _DTYPES:
        names = {number: name.lower() for name, number in TensorProto.DataType.items()}
        raise ParameterError(f"dtype {names.get(code, code)} is not supported")
    return _DTYPES[code]


def code_of(dtype: DType) -> int:
    """Undoes `dtype_of`."""
    return _CODES[dtype]


def held_as(code: int) -> DType:
    """Like `dtype_of`, for the inputs and stored tensors, which may also have 4 bits."""
    return FOUR_BITS.get(code) or dtype_of(code)


class ModelFile:
    def __init__(self, path: Path, file: BinaryIO, stack: contextlib.ExitStack) -> None:
        """`stack` closes the files of external data."""
        self.path, self._stack = path, stack
        # Files stay open, since another file may be renamed to their path meanwhile.
        self._files = {_OWN_FILE: file}
        data, spans = split_model(file)
        self.model: ModelProto = ModelProto.FromString(data)
        if not (self.model.graph.output and self.model.opset_import):
            raise ValueError("it is cut short, or lacks outputs or an operator set")
        initializers = self.model.graph.initializer
        for position, span in spans.items():
            if (stored := initializers[position]).data_location != TensorProto.EXTERNAL:
                stored.data_location = TensorProto.EXTERNAL
                for key, value in {"location": _OWN_FILE, **span._asdict()}.items():
                    stored.external_data.add(key=key, value=str(value))
        known = (each for each in initializers if each.data_type in _DTYPES)
        self._slab = Slab(sum(math.prod(t.dims) * _DTYPES[t.data_type].itemsize for t in known))

    @functools.cached_property
    def four_bit_names(self) -> set[str]:
        return four_bit_names(self.model.graph)

    def tensor(self, stored: TensorProto) -> Tensor:
        """Reads a tensor into new memory, from the model's file or from its external data."""
        if stored.data_type in FOUR_BITS:
            return as_tensor(self._unpacked(stored))
        dtype = dtype_of(stored.data_type)
        with attempt(f"read tensor {brief(stored.name)}", self.path):
            layout = Layout.dense(shapes.concrete(shapes.as_shape(_shape(stored))), dtype)
            if stored.data_location == TensorProto.EXTERNAL:
                file, offset = self._locate(stored, layout.nbytes)
                read_tensor(result := self._slab.allocate(layout), file.fileno(), offset)
            else:
                data = _inline_bytes(stored, dtype, layout.nbytes)
                writable_bytes(result := self._slab.allocate(layout))[:] = data
            return result

    def array(self, stored: TensorProto) -> Array:
        """As `tensor`, but quicker for the many small values of attributes."""
        if stored.data_location == TensorProto.EXTERNAL or stored.data_type in FOUR_BITS:
            return self.tensor(stored).numpy()
        dtype = dtype_of(stored.data_type)
        with attempt(f"read tensor {brief(stored.name)}", self.path):
            shape = _shape(stored)
            data = _inline_bytes(stored, dtype, math.prod(shape) * dtype.itemsize)
            return np.frombuffer(data, dtype.numpy).reshape(shape)

    def _unpacked(self, stored: TensorProto) -> Array:
        """Reads 4-bit integers, which lie two to a byte in row-major order."""
        with attempt(f"read tensor {brief(stored.name)}", self.path):
            count, dtype = math.prod(shape := _shape(stored)), FOUR_BITS[stored.data_type]
            if stored.data_location == TensorProto.EXTERNAL:
                file, offset = self._locate(stored, (count + 1) // 2)
                file.seek(offset)
                data = file.read((count + 1) // 2)
            else:
                data = _inline_bytes(stored, dtype, (count + 1) // 2)
            return unpack_nibbles(np.frombuffer(data, dtype.numpy))[:count].reshape(shape)

    def _locate(self, stored: TensorProto, nbytes: int) -> tuple[BinaryIO, int]:
        fields = {entry.key: entry.value for entry in stored.external_data}
        location, offset = fields.get("location", ""), int(fields.get("offset", 0))
        if int(fields.get("length", nbytes)) != nbytes:
            raise ValueError(
                f"its shape needs {nbytes} bytes, but its length is {fields['length']}"
            )
        if location not in self._files:
            path = _inside_folder(location, self.path)
            if not path.is_file():
                raise ValueError(f"its data file {location!r} is missing")
            check_readable(path)
            # A model may have a file for each tensor, which are too many to keep open.
            for other in self._files.keys() - {_OWN_FILE}:
                self._files.pop(other).close()
            self._files[location] = self._stack.enter_context(path.open("rb"))
        file = self._files[location]
        if not 0 <= offset <= os.fstat(file.fileno()).st_size - nbytes:
            raise ValueError(f"its data file {location!r} lacks {nbytes} bytes at offset {offset}")
        return file, offset


def _shape(stored: TensorProto) -> tuple[int, ...]:
    if min(shape := tuple(stored.dims), default=0) < 0:
        raise ValueError(f"its shape is {shapes.format_shape(shape)}")
    return shape


def _inline_bytes(stored: TensorProto, dtype: DType, nbytes: int) -> bytes:
    if stored.HasField("segment"):
        raise ValueError("it is stored in segments")
    if stored.HasField("raw_data"):
        data = stored.raw_data
    elif dtype in _LISTS:
        data = np.array(getattr(stored, _LISTS[dtype]), dtype.numpy).tobytes()
    else:  # each entry holds the bits of one element
        data = np.array(stored.int32_data, np.int32).astype(f"u{dtype.itemsize}").tobytes()
    if len(data) != nbytes:
        raise ValueError(f"its shape needs {nbytes} bytes, but its length is {len(data)}")
    return data


def _inside_folder(location: str, model_path: Path) -> Path:
    """Resolves `location`, and checks it, since a foreign model must not read the user's files."""
    path = (model_path.parent / location).resolve()
    # In a model hub's cache, the model and its data are both symlinks into one other folder.
    is_inside = path.is_relative_to(model_path.parent.resolve()) or (
        path.parent == model_path.resolve().parent and ".." not in Path(location).parts
    )
    if os.path.isabs(location) or not is_inside:
        raise FileError(f"{model_path}: external data {location!r} lies outside the model's folder")
    return path
