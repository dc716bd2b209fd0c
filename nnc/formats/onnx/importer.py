"""Translates a model's nodes in order. It continues after an error, to report them all at once."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from nnc.commands.framework import rules
from nnc.compiler.passes.dead_code import remove_unused
from nnc.core.creation import as_tensor
from nnc.core.dtypes import Array
from nnc.core.errors import Error, FileError, GraphError, OperandError, ParameterError
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.formats.data.archive import Archive
from nnc.formats.onnx import operators, patterns  # noqa: F401
from nnc.formats.onnx.builder import Builder
from nnc.formats.onnx.constant_propagation import InputValues
from nnc.formats.onnx.converter import OPERATORS, Op
from nnc.formats.onnx.diagnostics import Diagnostics, describe_unexpected
from nnc.formats.onnx.digest import has_stable_translation, model_digest
from nnc.formats.onnx.initializers import Initializers, VariableSpec
from nnc.formats.onnx.input_specs import InputSpecs
from nnc.formats.onnx.model_file import ModelFile, held_as
from nnc.formats.onnx.node_passes import (
    STANDARD_DOMAINS,
    OnnxNode,
    inline_calls,
    label_of,
    prune_and_sort,
)
from nnc.formats.onnx.patterns.matching import PatternMatcher
from nnc.formats.onnx.protos import AttributeProto, TensorProto
from nnc.formats.onnx.schemas import NEWEST_OPSET, Schema, find_schema
from nnc.formats.onnx.weight_aliases import WeightAliases
from nnc.ir.function import Function
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Origin


def import_model(
    file: ModelFile, weights: Mapping[str, object], inputs: InputValues | None = None
) -> Function:
    diagnostics = Diagnostics(file.path)
    with diagnostics.whole_model():
        return _Importer(file, diagnostics, inputs).run(weights)


class _Importer:
    def __init__(
        self, file: ModelFile, diagnostics: Diagnostics, inputs: InputValues | None
    ) -> None:
        self._file, self._diagnostics = file, diagnostics
        self._model = model = file.model
        self._source = source = model.graph
        outputs = [value.name for value in source.output]
        self._steps = prune_and_sort(inline_calls(model), outputs)
        needed = [step.node for step in self._steps]
        self._initializers = Initializers(model, needed)
        self._input_specs = InputSpecs(source.input)
        self._declared = {v.name: v for v in (*source.value_info, *source.output, *source.input)}
        self._builder = Builder({name for node in needed for name in node.output}, inputs)
        self._graph = self._builder.graph
        self._readers = Counter(name for node in needed for name in node.input) + Counter(outputs)
        self._matcher = PatternMatcher(self._builder, self._readers)
        self._symbols: dict[str, Symbol | None] = {}
        """The symbol for each name in the model, or None if its node could not be translated."""
        self._stored_as: dict[str, str] = {}
        """The name of the initializer that each variable starts from."""
        self._named: set[Symbol] = set()
        self._unreliable: set[str] = set()
        """The names downstream of an error, whose shapes and dtypes may be wrong."""

    def run(self, weights: Mapping[str, object]) -> Function:
        self._add_variables(weights)
        stored = [self._symbols[name] for name, source in self._stored_as.items() if name == source]
        digest = model_digest(self._model, filter(None, stored))
        for node, opset in self._initializers.rewire(self._steps):
            self._add_node(node, opset)
        for output in self._source.output:
            if output.name not in self._symbols:
                self._diagnostics.add("no node makes it", f"output {output.name!r}")
        self._diagnostics.raise_if_any()
        for output in self._source.output:
            self._graph.output(output.name, self._symbols[output.name])
        self._record_origins(digest)
        self._record_aliases()
        return remove_unused(self._graph.function())

    def _record_origins(self, digest: str) -> None:
        """Tags symbols with their names in the model, by which checkpoints identify them."""
        is_plain = has_stable_translation(self._model, len(self._steps))
        # Outputs come last and win, because every translation keeps their names.
        for name, symbol in (*self._graph.symbols.items(), *self._graph.outputs.items()):
            if name in self._symbols and symbol.kind is not Kind.INPUT:
                source = self._stored_as.get(symbol.name, name)
                symbol.origin = Origin(digest, source, is_plain)

    def _record_aliases(self) -> None:
        aliases = WeightAliases([step.node for step in self._steps])
        for name, source in self._stored_as.items():
            if (symbol := self._symbols[name]) and symbol.variable:
                symbol.variable.aliases = aliases.of(source, symbol.ndim)

    @contextlib.contextmanager
    def _reporting(self, role: str, name: str) -> Iterator[None]:
        """Records an error in the declaration of an input or an initializer, and carries on."""
        try:
            yield
        except FileError:
            raise
        except Error as error:
            self._diagnostics.add(error, f"{role} {name!r}")
            self._symbols[name] = None
            self._unreliable.add(name)

    def _add_variables(self, weights: Mapping[str, object]) -> None:
        stored = {tensor.name for tensor in self._source.initializer}
        for value in self._source.input:
            if value.name not in stored:
                with self._reporting("input", value.name):
                    spec = self._input_specs.spec_of(value)
                    self._symbols[value.name] = self._graph.input(value.name, *spec)
        for tensor in self._source.initializer:
            if tensor.name in self._readers:
                with self._reporting("initialiser", tensor.name):
                    self._add_initializer(tensor, weights)
        for sparse in self._source.sparse_initializer:
            if sparse.values.name in self._readers:
                with self._reporting("initialiser", sparse.values.name):
                    raise ParameterError("sparse tensors are not supported")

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
        if spec.dtype.is_float:
            variables = self._initializers.untie(tensor, exported)
        for name, is_trainable, is_constant in variables:
            own = replacement(name) if name in weights and name != tensor.name else value
            # One variable takes over what was read from a file. A user's own array may change.
            copy = name != tensor.name or (name in weights and not isinstance(weights, Archive))
            self._stored_as[name] = tensor.name
            self._symbols[name] = (
                self._graph.constant(name, own, copy=copy)
                if is_constant
                else self._graph.parameter(name, own, copy=copy, trainable=is_trainable)
            )

    def _add_node(self, node: OnnxNode, opset: int) -> None:
        is_unreliable = not self._unreliable.isdisjoint(node.input)
        report = functools.partial(self._diagnostics.add, place=f"node {label_of(node)!r}")
        results: Sequence[Symbol | None] | None = None
        try:
            schema = self._schema(node, opset)
            inputs = self._inputs(node, schema)
        except Error as error:
            report(error)
        else:
            try:
                results = None if inputs is None else self._translate(node, schema, inputs)
            except FileError:
                raise
            except Error as error:
                # Downstream of an error, a placeholder may have caused a shape or dtype mismatch.
                if not is_unreliable or isinstance(error, ParameterError):
                    report(error.within(node.op_type))
            except MemoryError:
                raise
            except Exception as error:  # report it, and go on to check the other nodes
                if not is_unreliable:
                    report(f"{node.op_type}: {describe_unexpected(error)}")
        if is_unreliable or results is None:
            self._unreliable.update(filter(None, node.output))
        for position, name in enumerate(node.output):
            if name in self._symbols:
                report(f"the name {name!r} is given twice")
            elif name:
                result = results[position] if results else self._placeholder(name, node)
                self._symbols[name] = result and self._adopt_name(result, name)

    def _schema(self, node: OnnxNode, opset: int) -> Schema:
        name = node.operator
        if node.domain not in STANDARD_DOMAINS:
            opset = 1  # ONNX Runtime changes its own operators without numbering their versions
        if name not in OPERATORS:
            raise ParameterError(f"operator {name} is not supported")
        if opset > NEWEST_OPSET:
            raise ParameterError(f"opset {opset} is newer than {NEWEST_OPSET}: upgrade nnc")
        if opset < OPERATORS[name].since or not (schema := find_schema(name, opset)):
            raise ParameterError(f"operator {name} is not supported at opset {opset}")
        _check_attributes(node, schema)
        return schema

    def _inputs(self, node: OnnxNode, schema: Schema) -> list[Symbol | None] | None:
        """Checks a node's arity and returns its inputs, or None if an earlier error lost one."""
        names, slots = node.input, schema.inputs
        if not slots.least <= len(names) <= slots.most:
            raise OperandError(f"{node.op_type}: cannot take {len(names)} inputs")
        if not schema.outputs.least <= len(node.output) <= schema.outputs.most:
            raise OperandError(f"{node.op_type}: cannot give {len(node.output)} outputs")
        for position, name in enumerate(names):
            if not name and slots.name(position) not in slots.optional:
                raise OperandError(f"{node.op_type}: input {slots.name(position)} is required")
            if name and name not in self._symbols:
                raise GraphError(f"{node.op_type}: nothing before it makes its input {name!r}")
        if any(name and self._symbols[name] is None for name in names):
            return None
        return [self._symbols.get(name) for name in names]

    def _translate(
        self, node: OnnxNode, schema: Schema, inputs: list[Symbol | None]
    ) -> list[Symbol | None]:
        op = Op(self._builder, node, schema, self._file)
        made = OPERATORS[node.operator].function(op, *inputs)
        results: list[Symbol | None] = [made] if isinstance(made, Symbol) else list(made)
        results += [None] * (len(node.output) - len(results))
        if op.unread:
            raise ParameterError(f"attribute {', '.join(sorted(op.unread))} is not supported")
        for position, (name, result) in enumerate(zip(node.output, results, strict=False)):
            if name and not result and name in self._readers:
                raise ParameterError(f"output {schema.outputs.name(position)} is not supported")
            if name and result:
                result = self._builder.fold(result, name)
                is_new = result not in self._named
                results[position] = patterns.fuse(self._matcher, result) if is_new else result
        return results

    def _adopt_name(self, symbol: Symbol, name: str) -> Symbol:
        """Renames a computed symbol to the first name that the model has for it."""
        if symbol.kind is Kind.COMPUTED and symbol not in self._named and name not in self._graph:
            self._graph.rename(symbol, name)
        self._named.add(symbol)
        return symbol

    def _placeholder(self, name: str, node: OnnxNode) -> Symbol | None:
        """Returns a substitute for the output of a failed node, so that its readers get checked."""
        inputs = list(filter(None, map(self._symbols.get, node.input)))
        if not any(map(self._builder.values.reads_data, inputs)):
            return None  # a placeholder input would wrongly make its readers depend on data
        with contextlib.suppress(Error, KeyError):
            return self._graph.input(name, *self._input_specs.spec_of(self._declared[name]))
        return inputs[0]


def _check_attributes(node: OnnxNode, schema: Schema) -> None:
    declared = schema.attributes
    given = {attribute.name: attribute for attribute in node.attribute}
    if unknown := sorted(given.keys() - declared.keys()):
        raise ParameterError(f"{node.op_type}: attribute {', '.join(unknown)} is not supported")
    for name, attribute in declared.items():
        if attribute.required and name not in given:
            raise ParameterError(f"{node.op_type}: attribute {name} is required")
        if name in given and given[name].type != getattr(AttributeProto, attribute.type):
            kind = attribute.type.lower()
            raise ParameterError(f"{node.op_type}: attribute {name} must be {kind}")
