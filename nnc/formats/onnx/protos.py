"""ONNX's protobuf classes, loaded without the rest of the onnx package.

`import onnx` takes up to a second and 30 MB, mostly for its C++ extension and for ml_dtypes. The
module that protoc generated needs neither. protobuf keeps one class for each message, so these are
the very classes that the package offers.
"""

import importlib.util
import runpy
from pathlib import Path
from typing import TYPE_CHECKING

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "ModelProto",
    "NodeProto",
    "OperatorSetIdProto",
    "StringStringEntryProto",
    "TensorProto",
    "TensorShapeProto",
    "ValueInfoProto",
]

if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        StringStringEntryProto,
        TensorProto,
        TensorShapeProto,
        ValueInfoProto,
    )
else:
    _generated = Path(importlib.util.find_spec("onnx").origin).with_name("onnx_ml_pb2.py")
    _classes = runpy.run_path(str(_generated), run_name="onnx_ml_pb2")
    globals().update({name: _classes[name] for name in __all__})
