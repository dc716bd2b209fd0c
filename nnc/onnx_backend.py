"""nnc as a backend of ONNX, in the interface of `onnx.backend`.

    outputs = nnc.onnx_backend.prepare(model).run(inputs)

Pass this module itself to `onnx.backend.test.BackendTest`, to run ONNX's own tests.
"""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from nnc.core.devices import as_device, devices
from nnc.core.dtypes import Array, as_dtype
from nnc.core.errors import DeviceError, Error, FileError, GraphError, brief
from nnc.core.shapes import Spec
from nnc.formats.files import attempt
from nnc.formats.onnx.constant_propagation import InputType, InputValues
from nnc.formats.onnx.diagnostics import DEPENDS_ON_DATA, NEEDS_A_RUN
from nnc.formats.onnx.four_bits import FOUR_BITS
from nnc.formats.onnx.importer import import_model
from nnc.formats.onnx.interface import input_tensors, output_value
from nnc.formats.onnx.model_file import ModelFile
from nnc.graph.graph import Graph
from nnc.graph.plan import Plan

__all__ = [
    "Backend",
    "PreparedModel",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

# How many imports a prepared model keeps. The least recently used one is dropped first.
_MOST_IMPORTS = 16


class _Fixed(NamedTuple):
    """The value of an input for which a model is imported, in a form that can be a cache's key."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    data: bytes


class PreparedModel(base.BackendRep):
    """A model that is ready to run. It may be used from several threads at once.

    Shapes and sizes are inputs like any others. But a graph has fixed ranks and attributes. So if
    an input gives one of those, as the axes of Squeeze do, the model is imported for each value.
    Likewise it is imported for the shapes in each sequence, and for an optional that is empty.
    """

    def __init__(self, model: onnx.ModelProto, device: str, options: Mapping[str, Any]) -> None:
        if not isinstance(model, onnx.ModelProto):
            raise GraphError(f"expected a model from onnx.load, found {brief(model)}")
        stored = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [value.name for value in model.graph.input if value.name not in stored]
        self._outputs = [value.name for value in model.graph.output]
        declared = (*model.graph.input, *model.graph.output)
        codes = {value.name: value.type.tensor_type.elem_type for value in declared}
        self._containers = {v.name for v in model.graph.input if not v.type.HasField("tensor_type")}
        # A graph holds these in 8 bits.
        self._four_bits = {name: code for name, code in codes.items() if code in FOUR_BITS}
        self._results = base.namedtupledict("Outputs", self._outputs)
        self._needed: set[str] = set()
        self._untyped: set[str] = set()
        asked = InputValues({}, self._needed, {}, self._untyped)
        self._plan = functools.lru_cache(_MOST_IMPORTS)(
            functools.partial(_compile, model.SerializeToString(), device, options, asked)
        )
        try:
            self._plan((), ())
        except FileError as error:
            _, *reasons = str(error).splitlines()
            if not reasons or not all(DEPENDS_ON_DATA in x or NEEDS_A_RUN in x for x in reasons):
                raise

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays in order or by name. The results can be indexed in both ways.

        A sequence is a list of arrays, and an empty optional is None.
        """
        feed = self._named(inputs)
        for name in self._four_bits.keys() & feed.keys():
            feed[name] = np.asarray(feed[name]).astype(FOUR_BITS[self._four_bits[name]].numpy)
        plan = self._plan_for(feed)
        results = {name: y.to("cpu").numpy() for name, y in plan.run(self._tensors(feed)).items()}
        for name in self._four_bits.keys() & results.keys():
            dtype = helper.tensor_dtype_to_np_dtype(self._four_bits[name])
            results[name] = results[name].astype(dtype)
        outputs: list[Any] = [output_value(name, results) for name in self._outputs]
        values: tuple[Any, ...] = self._results(*outputs)
        return values

    def _tensors(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        tensors = {name: x for name, x in feed.items() if name not in self._containers}
        for name in self._containers & feed.keys():
            tensors |= input_tensors(name, feed[name])
        return tensors

    def _named(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self._inputs):
                raise GraphError(f"the model has the inputs {self._inputs}, but got {len(listed)}")
            inputs = dict(zip(self._inputs, listed, strict=True))
        return {k: np.asarray(x) if isinstance(x, np.generic) else x for k, x in inputs.items()}

    def _plan_for(self, feed: Mapping[str, Any]) -> Plan:
        while True:
            asked = len(self._needed), len(self._untyped)
            tensors = self._tensors(feed)
            for name in sorted((self._untyped - feed.keys()) | (self._needed - tensors.keys())):
                if name in self._inputs:
                    raise GraphError(f"input {name!r} is missing")
            arrays = {name: np.asarray(tensors[name]) for name in sorted(self._needed & {*tensors})}
            fixed = tuple(_Fixed(name, x.dtype, x.shape, x.tobytes()) for name, x in arrays.items())
            types = tuple((name, self._type_of(name, feed[name])) for name in sorted(self._untyped))
            # The import may have got past one node only to find that a later one needs more.
            try:
                plan = self._plan(fixed, types)
            except FileError:
                if asked == (len(self._needed), len(self._untyped)):
                    raise
            else:
                if len(self._untyped) == asked[1]:
                    return plan

    def _type_of(self, name: str, value: Any) -> InputType:
        if name in self._containers and isinstance(value, list):
            return tuple(map(_spec_of, value))
        return None if value is None else _spec_of(value)


def _spec_of(value: Any) -> Spec:
    array = np.asarray(value)
    return Spec(array.shape, as_dtype(array.dtype))


def _compile(
    model: bytes,
    device: str,
    options: Mapping[str, Any],
    asked: InputValues,
    fixed: Sequence[_Fixed],
    types: Sequence[tuple[str, InputType]],
) -> Plan:
    """Notes in `asked` the inputs whose values or types the import asks for."""
    given = {x.name: np.frombuffer(x.data, x.dtype).reshape(x.shape) for x in fixed}
    path = Path("model")  # messages call it that, and external data lies in the current folder
    with contextlib.ExitStack() as stack:
        with attempt("read it as an ONNX model", path):
            file = stack.enter_context(tempfile.TemporaryFile())
            file.write(model)
            file.seek(0)
            source = ModelFile(path, file, stack)
        function = import_model(source, {}, asked._replace(given=given, types=dict(types)))
    return Graph.from_function(function).compile(device, **options)


class Backend(base.Backend):
    """Devices are written as ONNX writes them: "CPU", "CUDA" or "CUDA:1"."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        with contextlib.suppress(DeviceError):
            return _device(device) in devices()
        return False

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether `prepare` accepts the model. That says why, if it does not."""
        try:
            cls.prepare(model, device, **kwargs)
        except Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """`backend` and `optimize` go to `Graph.compile`. ONNX's test runner passes others too."""
        options = {name: value for name, value in kwargs.items() if name in ("backend", "optimize")}
        return PreparedModel(model, _device(device), options)

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Prepare the model, and run it once."""
        return super().run_model(model, inputs, device, **kwargs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Array, ...]:
        """Runs one node, in the opset `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise GraphError(f"the node has the inputs {names}, but got {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        feed = {name: np.asarray(x) for name, x in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        versions = {node.domain: 1, "": kwargs.get("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(
            helper.make_graph([node], "node", declared, results),
            opset_imports=[helper.make_opsetid(*each) for each in versions.items()],
        )
        return cls.prepare(model, device, **kwargs).run(feed)


def _device(device: object) -> str:
    return as_device(device.lower() if isinstance(device, str) else device)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
