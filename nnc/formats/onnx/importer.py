"""Imports a model: declares its inputs and variables, and has its nodes translated."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping

from nnc.commands.framework import rules
from nnc.compiler.passes.dead_code import remove_unused
from nnc.core import dims
from nnc.core.creation import as_tensor
from nnc.core.dtypes import Array
from nnc.core.errors import Error, FileError, ParameterError
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.formats.data.archive import Archive
from nnc.formats.onnx import own_metadata
from nnc.formats.onnx.builder import Builder
from nnc.formats.onnx.class_loops import batch_class_loops
from nnc.formats.onnx.constant_propagation import InputValues
from nnc.formats.onnx.diagnostics import NEEDS_A_RUN, Diagnostics, Problem
from nnc.formats.onnx.digest import has_stable_translation, model_digest
from nnc.formats.onnx.initializers import Initializers, VariableSpec
from nnc.formats.onnx.inlining import inline_calls
from nnc.formats.onnx.input_specs import InputSpecs
from nnc.formats.onnx.interface import add_input, output_tensors
from nnc.formats.onnx.model_file import ModelFile, held_as
from nnc.formats.onnx.node_passes import (
    prune_and_sort,
    walk,
)
from nnc.formats.onnx.protos import TensorProto, ValueInfoProto
from nnc.formats.onnx.sequences import OnnxValue
from nnc.formats.onnx.translator import Translator
from nnc.formats.onnx.weight_aliases import WeightAliases
from nnc.ir.function import Function
from nnc.ir.states import initial_value
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Origin


def import_model(
    file: ModelFile, weights: Mapping[str, object], inputs: InputValues | None = None
) -> Function:
    """Where an If on a named size has branches of different ranks, it takes the `then` branch.

    It takes the `else` branch if only that suits the nodes and the outputs that follow.
    """
    importers: list[_Importer] = []

    def attempt(assumes: bool) -> Function:
        diagnostics = Diagnostics(file.path)
        with diagnostics.whole_model():
            importers.append(_Importer(file, diagnostics, inputs, assumes))
            return importers[-1].run(weights)

    first: Function | FileError
    try:
        first = attempt(True)
    except FileError as error:
        first = error
    if importers and importers[0].has_assumed and not importers[0].has_declared_ranks:
        with contextlib.suppress(FileError):
            second = attempt(False)
            if isinstance(first, FileError) or importers[1].has_declared_ranks:
                return second
    if isinstance(first, FileError):
        raise first
    return first


class _Importer:
    def __init__(
        self, file: ModelFile, diagnostics: Diagnostics, inputs: InputValues | None, assumes: bool
    ) -> None:
        self._file, self._diagnostics = file, diagnostics
        self._inputs = inputs or InputValues({}, set())
        self._model = model = file.model
        self._source = source = model.graph
        outputs = [value.name for value in source.output]
        self._steps = prune_and_sort(inline_calls(model), outputs)
        self._nodes = nodes = list(walk(self._steps))
        graphs = [graph for node in nodes for graph in node.graphs.values()]
        self._inner = {tensor.name: tensor for graph in graphs for tensor in graph.initializers}
        """The initializers of sub-graphs, which become variables like the others."""
        self._initializers = Initializers(
            model, nodes, [*source.initializer, *self._inner.values()]
        )
        self._own = own_metadata.read(model)
        self._input_specs = InputSpecs(source.input)
        self._declared = {v.name: v for v in (*source.value_info, *source.output, *source.input)}
        self._builder = Builder({name for node in nodes for name in node.output}, inputs, assumes)
        self._graph = self._builder.graph
        self._readers = Counter(name for node in nodes for name in node.input)
        self._readers.update([*outputs, *(name for graph in graphs for name in graph.outputs)])
        self._translator = Translator(file, self._builder, self._readers, self._stand_in)
        self._values = self._translator.values
        self._stored_as: dict[str, str] = {}
        """The name of the initializer that each variable starts from."""

    @property
    def has_assumed(self) -> bool:
        return bool(self._builder.assumed)

    @property
    def has_declared_ranks(self) -> bool:
        """True if the graph has got its outputs, and none differs in rank from the model's."""
        declared = {v.name: v.type.tensor_type.shape.dim for v in self._source.output}
        outputs = self._graph.outputs
        return bool(outputs) and all(
            y.ndim == len(declared[name]) for name, y in outputs.items() if declared.get(name)
        )

    def run(self, weights: Mapping[str, object]) -> Function:
        self._add_variables(weights)
        stored = [self._graph[name] for name, source in self._stored_as.items() if name == source]
        digest = model_digest(self._model, stored)
        steps, outputs = self._initializers.rewire(self._steps), self._source.output
        steps = batch_class_loops(steps, self._source.initializer, [each.name for each in outputs])
        for problem in self._translator.translate(steps):
            self._diagnostics.add(*problem)
        for output in self._source.output:
            if output.name not in self._values:
                self._diagnostics.add("no node makes it", f"output {output.name!r}")
        if self._inputs.untyped is not None:  # the caller has a run's shapes, so nothing is assumed
            for name, x in self._graph.inputs.items():
                if dims.names(x.shape) & self._builder.assumed:
                    self._inputs.untyped.add(name)
        self._diagnostics.raise_if_any()
        for output in self._source.output:
            value = self._values[output.name]
            assert value is not None
            for name, symbol in output_tensors(self._builder, output.name, value).items():
                self._graph.output(name, symbol)
        self._record_origins(digest)
        self._record_aliases()
        self._restore_inputs(digest)
        return remove_unused(self._graph.function())

    def _record_origins(self, digest: str) -> None:
        """Tags symbols with their names in the model, by which checkpoints identify them."""
        is_plain = has_stable_translation(self._model, len(self._steps))
        # Outputs come last and win, because every translation keeps their names.
        for name, symbol in (*self._graph.symbols.items(), *self._graph.outputs.items()):
            if name in self._values and symbol.kind is not Kind.INPUT:
                source = self._stored_as.get(symbol.name, name)
                symbol.origin = Origin(digest, source, is_plain)

    def _record_aliases(self) -> None:
        aliases = WeightAliases(self._nodes)
        for name, source in self._stored_as.items():
            if (symbol := self._graph[name]).variable:
                symbol.variable.aliases = aliases.of(source, symbol.ndim)
                if name in self._own.parameters:
                    symbol.variable.aliases = tuple(self._own.parameters[name]["aliases"])

    def _restore_inputs(self, digest: str) -> None:
        """Gives the inputs of a model that nnc exported their preprocessing and initial values."""
        defaults = {tensor.name: tensor for tensor in self._source.initializer}
        for name, symbol in self._graph.inputs.items():
            if name in self._own.preprocessing:
                self._graph.preprocess(name, **self._own.preprocessing[name])
            given = self._own.states.get(name, {}).get("initial")
            given = self._file.tensor(defaults[name]) if name in defaults else given
            if given is not None:
                symbol.origin = Origin(digest, name, False, initial_value(symbol.spec, given))

    @contextlib.contextmanager
    def _reporting(self, role: str, name: str) -> Iterator[None]:
        """Records an error in the declaration of an input or an initializer, and carries on."""
        try:
            yield
        except FileError:
            raise
        except Error as error:
            if name in self._inner:
                self._translator.deferred[name] = Problem(error, f"{role} {name!r}")
            else:
                self._diagnostics.add(error, f"{role} {name!r}")
            self._translator.lose(name)

    def _add_variables(self, weights: Mapping[str, object]) -> None:
        stored = {tensor.name for tensor in self._source.initializer} - self._own.states.keys()
        for value in self._source.input:
            if value.name not in stored:
                with self._reporting("input", value.name):
                    self._values[value.name] = self._add_input(value)
        for tensor in (*self._source.initializer, *self._inner.values()):
            if tensor.name in self._readers and tensor.name not in self._own.states:
                with self._reporting("initialiser", tensor.name):
                    self._add_initializer(tensor, weights)
        for sparse in self._source.sparse_initializer:
            if sparse.values.name in self._readers:
                with self._reporting("initialiser", sparse.values.name):
                    raise ParameterError("sparse tensors are not supported")

    def _add_input(self, value: ValueInfoProto) -> OnnxValue:
        name, kind, untyped = value.name, value.type.WhichOneof("value"), self._inputs.untyped
        if name in self._inputs.types:
            return add_input(self._builder, name, self._inputs.types[name])
        is_tensor = kind == "tensor_type"
        if kind in ("sequence_type", "optional_type") or (
            is_tensor and untyped is not None and not value.type.tensor_type.HasField("shape")
        ):
            if untyped is not None:
                untyped.add(name)
            what = "has no rank" if is_tensor else "is a sequence or an optional"
            raise ParameterError(f"an input that {what} {NEEDS_A_RUN}")
        return self._graph.input(name, *self._input_specs.spec_of(value))

    def _add_initializer(self, tensor: TensorProto, weights: Mapping[str, object]) -> None:
        spec = Spec(tuple(tensor.dims), held_as(tensor.data_type))
        stored = functools.cache(lambda: self._file.tensor(tensor))

        def replacement(name: str) -> Tensor:
            value = (
                weights.tensor(name) if isinstance(weights, Archive) else as_tensor(weights[name])
            )
            about = "its replacement" if name == tensor.name else f"the replacement of {name!r}"
            rules.require_spec(about, value.layout.spec, spec)
            return value

        def exported() -> Array:
            """Returns the file's own value, so that `weights` cannot change how tensors are untied.

            The replacement serves only if the file's data is missing.
            """
            with contextlib.suppress(FileError):
                return stored().numpy()
            return value.to("cpu").numpy()

        value = replacement(tensor.name) if tensor.name in weights else stored()
        variables = [VariableSpec(tensor.name, is_trainable=False, is_constant=True)]
        if recorded := self._own.parameters.get(tensor.name):
            variables = [VariableSpec(tensor.name, recorded["trainable"], is_constant=False)]
        elif spec.dtype.is_float and tensor.name not in self._own.constants:
            variables = self._initializers.untie(tensor, exported)
        for name, is_trainable, is_constant in variables:
            own = replacement(name) if name in weights and name != tensor.name else value
            # One variable takes over what was read from a file. A user's own array may change.
            copy = name != tensor.name or (name in weights and not isinstance(weights, Archive))
            self._values[name] = (
                self._graph.constant(name, own, copy=copy)
                if is_constant
                else self._graph.parameter(name, own, copy=copy, trainable=is_trainable)
            )
            self._stored_as[name] = tensor.name

    def _stand_in(self, name: str) -> Symbol | None:
        with contextlib.suppress(Error, KeyError):
            return self._graph.input(name, *self._input_specs.spec_of(self._declared[name]))
        return None
