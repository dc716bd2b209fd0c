"""Reads an ONNX file and its external data, and decodes its tensors and dtypes."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from nnc.core import shapes
from nnc.core.dtypes import Array, DType
from nnc.core.errors import FileError, ParameterError, brief
from nnc.formats.files import attempt, check_readable

_DTYPES: dict[int, DType] = {helper.np_dtype_to_tensor_dtype(each.numpy): each for each in DType}


def read_file(path: Path) -> onnx.ModelProto:
    """Parses a model, without loading its external data."""
    check_readable(path)
    with attempt("read it", path):
        data = path.read_bytes()
    with attempt("read it as an ONNX model", path):
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
        if not (model.graph.output and model.opset_import):
            raise ValueError("it is cut short, or lacks outputs or an operator set")
    return model


def dtype_of(code: int) -> DType:
    """Converts a `TensorProto.DataType` to a dtype."""
    if code not in _DTYPES:
        names = {number: name.lower() for name, number in TensorProto.DataType.items()}
        raise ParameterError(f"dtype {names.get(code, code)} is not supported")
    return _DTYPES[code]


def array_of(tensor: TensorProto, model_path: Path) -> Array:
    """Returns a tensor's values, from the model's file or from its external data."""
    dtype = dtype_of(tensor.data_type)
    with attempt(f"read tensor {brief(tensor.name)}", model_path):
        shape = tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shapes.format_shape(shape)}")
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        data = _external_bytes(tensor, math.prod(shape) * dtype.itemsize, model_path)
        return np.frombuffer(data, dtype.numpy).reshape(shape)


def _external_bytes(tensor: TensorProto, nbytes: int, model_path: Path) -> bytes:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = fields.get("location", ""), int(fields.get("offset", 0))
    if int(fields.get("length", nbytes)) != nbytes:
        raise ValueError(f"its shape needs {nbytes} bytes, but its length is {fields['length']}")
    path = _inside_folder(location, model_path)
    if not path.is_file():
        raise ValueError(f"its data file {location!r} is missing")
    check_readable(path)
    with path.open("rb") as file:
        if not 0 <= offset <= os.fstat(file.fileno()).st_size - nbytes:
            raise ValueError(f"its data file {location!r} lacks {nbytes} bytes at offset {offset}")
        file.seek(offset)
        return file.read(nbytes)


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
