"""Walks a model's nodes, and goes on after a refusal so that one message can list them all."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx.defs import OpSchema

from nnc.commands.framework import rules
from nnc.compiler.passes.dead_code import remove_unused
from nnc.core.creation import as_tensor
from nnc.core.dtypes import Array
from nnc.core.errors import Error, FileError, GraphError, OperandError, ParameterError
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.formats.onnx import nodes, operators, patterns, protos  # noqa: F401
from nnc.formats.onnx.builder import Builder
from nnc.formats.onnx.diagnostics import Problems, unforeseen
from nnc.formats.onnx.dimensions import Dimensions
from nnc.formats.onnx.fingerprint import Fingerprint, is_plain
from nnc.formats.onnx.initialisers import Holder, Initialisers
from nnc.formats.onnx.operator import OPERATORS, Op
from nnc.formats.onnx.patterns.matching import Matcher
from nnc.ir.function import Function
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Origin

NEWEST_OPSET = 29
"""A later one may give an operator a meaning that its function does not know."""


def import_model(model: onnx.ModelProto, path: Path, weights: Mapping[str, object]) -> Function:
    """`path` is for messages, and tells where external data lies."""
    problems = Problems(path)
    with problems.as_a_whole():
        steps = nodes.needed(nodes.inlined(model), (value.name for value in model.graph.output))
        return _Importer(model, steps, path, problems).run(weights)


class _Importer:
    def __init__(
        self, model: onnx.ModelProto, steps: Sequence[nodes.Step], path: Path, problems: Problems
    ) -> None:
        self._source = source = model.graph
        self._steps, self._path, self._problems = steps, path, problems
        needed = [step.node for step in steps]
        self._fingerprint, self._is_plain = Fingerprint(model), is_plain(model, needed)
        self._initialisers = Initialisers(model, needed)
        self._dimensions = Dimensions(source.input)
        self._declared = {v.name: v for v in (*source.value_info, *source.output, *source.input)}
        self._builder = Builder({name for node in needed for name in node.output})
        self._graph = self._builder.graph
        readers = Counter(name for node in needed for name in node.input)
        self._readers = readers + Counter(value.name for value in source.output)
        self._matcher = Matcher(self._builder, self._readers)
        self._symbols: dict[str, Symbol | None] = {}
        """By the model's names. None stands for what a refused node would have made."""
        self._stored_as: dict[str, str] = {}
        """For each variable, the initialiser that it starts from."""
        self._named: set[Symbol] = set()
        self._guessed: set[str] = set()
        """What comes after a refusal, so that its shape may be wrong."""

    def run(self, weights: Mapping[str, object]) -> Function:
        self._add_variables(weights)
        for node, opset in self._initialisers.rewire(self._steps):
            self._add_node(node, opset)
        for output in self._source.output:
            if output.name not in self._symbols:
                self._problems.add("no node makes it", f"output {output.name!r}")
        self._problems.refuse_if_any()
        for output in self._source.output:
            self._graph.output(output.name, self._symbols[output.name])
        self._record_origins()
        return remove_unused(self._graph.function())

    def _record_origins(self) -> None:
        model = str(self._fingerprint)
        # Outputs come last, since their names are sure to be kept however a model is translated.
        for name, symbol in (*self._graph.symbols.items(), *self._graph.outputs.items()):
            if name in self._symbols and symbol.kind is not Kind.INPUT:
                source = self._stored_as.get(symbol.name, name)
                symbol.origin = Origin(model, source, self._is_plain)

    @contextlib.contextmanager
    def _defining(self, role: str, name: str) -> Iterator[None]:
        try:
            yield
        except FileError:
            raise
        except Error as error:
            self._problems.add(error, f"{role} {name!r}")
            self._symbols[name] = None
            self._guessed.add(name)

    def _add_variables(self, weights: Mapping[str, object]) -> None:
        stored = {tensor.name for tensor in self._source.initializer}
        for value in self._source.input:
            if value.name not in stored:
                with self._defining("input", value.name):
                    spec = self._dimensions.spec_of(value)
                    self._symbols[value.name] = self._graph.input(value.name, *spec)
        for tensor in self._source.initializer:
            if tensor.name in self._readers:
                with self._defining("initialiser", tensor.name):
                    self._add_initialiser(tensor, weights)
        for sparse in self._source.sparse_initializer:
            if sparse.values.name in self._readers:
                with self._defining("initialiser", sparse.values.name):
                    raise ParameterError("sparse tensors are not supported")

    def _add_initialiser(self, tensor: onnx.TensorProto, weights: Mapping[str, object]) -> None:
        spec = Spec(tuple(tensor.dims), protos.dtype_of(tensor.data_type))
        stored = functools.cache(lambda: protos.array_of(tensor, self._path))

        def replacement(name: str) -> Tensor:
            value = as_tensor(weights[name])
            about = "its replacement" if name == tensor.name else f"the replacement of {name!r}"
            rules.require_spec(about, value.layout.spec, spec)
            return value

        def exported() -> Array:
            """Other weights must not change which variables there are, but may fill in."""
            with contextlib.suppress(FileError):
                return stored()
            return value.to("cpu").numpy()

        value = replacement(tensor.name) if tensor.name in weights else as_tensor(stored())
        self._fingerprint.add_initialiser(tensor.name, value)
        holders = [Holder(tensor.name, is_trainable=False, is_constant=True)]
        if spec.dtype.is_float:
            holders = self._initialisers.untie(tensor, exported)
        for name, is_trainable, is_constant in holders:
            own = replacement(name) if name in weights and name != tensor.name else value
            self._stored_as[name] = tensor.name
            self._symbols[name] = (
                self._graph.constant(name, own)
                if is_constant
                else self._graph.parameter(name, own, trainable=is_trainable)
            )

    def _add_node(self, node: onnx.NodeProto, opset: int) -> None:
        is_guesswork = not self._guessed.isdisjoint(node.input)
        report = functools.partial(self._problems.add, place=f"node {nodes.label_of(node)!r}")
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
                # After a refusal, a mismatch of shapes or dtypes may come from our own guesses.
                if not is_guesswork or isinstance(error, ParameterError):
                    report(error.within(node.op_type))
            except MemoryError:
                raise
            except Exception as error:  # the other nodes still deserve their report
                if not is_guesswork:
                    report(f"{node.op_type}: {unforeseen(error)}")
        if is_guesswork or results is None:
            self._guessed.update(filter(None, node.output))
        for position, name in enumerate(node.output):
            if name in self._symbols:
                report(f"the name {name!r} is given twice")
            elif name:
                result = results[position] if results else self._stand_in(name, node)
                self._symbols[name] = result and self._under_name(result, name)

    def _schema(self, node: onnx.NodeProto, opset: int) -> OpSchema:
        name = node.op_type
        if node.domain not in nodes.STANDARD_DOMAINS:
            raise ParameterError(f"operator {node.domain}.{name} is not supported")
        if name not in OPERATORS:
            raise ParameterError(f"operator {name} is not supported")
        if opset > (newest := min(NEWEST_OPSET, onnx.defs.onnx_opset_version())):
            package = "nnc" if newest == NEWEST_OPSET else "onnx"
            raise ParameterError(f"opset {opset} is newer than {newest}: upgrade {package}")
        if opset < OPERATORS[name].since or not onnx.defs.has(name, opset):
            raise ParameterError(f"operator {name} is not supported at opset {opset}")
        schema = onnx.defs.get_schema(name, opset)
        _check_attributes(node, schema)
        return schema

    def _inputs(self, node: onnx.NodeProto, schema: OpSchema) -> list[Symbol | None] | None:
        """None if one of them is lost to an earlier refusal."""
        if not schema.min_input <= len(node.input) <= schema.max_input:
            raise OperandError(f"{node.op_type}: cannot take {len(node.input)} inputs")
        if not schema.min_output <= len(node.output) <= schema.max_output:
            raise OperandError(f"{node.op_type}: cannot give {len(node.output)} outputs")
        for position, name in enumerate(node.input):
            slot = schema.inputs[min(position, len(schema.inputs) - 1)]
            if not name and slot.option != OpSchema.FormalParameterOption.Optional:
                raise OperandError(f"{node.op_type}: input {slot.name} is required")
            if name and name not in self._symbols:
                raise GraphError(f"{node.op_type}: nothing before it makes its input {name!r}")
        if any(name and self._symbols[name] is None for name in node.input):
            return None
        return [self._symbols.get(name) for name in node.input]

    def _translate(
        self, node: onnx.NodeProto, schema: OpSchema, inputs: list[Symbol | None]
    ) -> list[Symbol | None]:
        op = Op(self._builder, node, schema, self._path)
        made = OPERATORS[node.op_type].function(op, *inputs)
        results: list[Symbol | None] = [made] if isinstance(made, Symbol) else list(made)
        results += [None] * (len(node.output) - len(results))
        if op.unread:
            raise ParameterError(f"attribute {', '.join(sorted(op.unread))} is not supported")
        for position, (name, result) in enumerate(zip(node.output, results, strict=False)):
            if name and not result and name in self._readers:
                slot = schema.outputs[min(position, len(schema.outputs) - 1)]
                raise ParameterError(f"output {slot.name} is not supported")
            if name and result:
                result = self._builder.simplest(result, name)
                is_new = result not in self._named
                results[position] = patterns.recognised(self._matcher, result) if is_new else result
        return results

    def _under_name(self, symbol: Symbol, name: str) -> Symbol:
        """A symbol goes by the first name that the model has for it."""
        if symbol.kind is Kind.COMPUTED and symbol not in self._named and name not in self._graph:
            self._graph.rename(symbol, name)
        self._named.add(symbol)
        return symbol

    def _stand_in(self, name: str, node: onnx.NodeProto) -> Symbol | None:
        """Something for the nodes after a refused one to read, so that they are checked too."""
        inputs = list(filter(None, map(self._symbols.get, node.input)))
        if not any(map(self._builder.reads_data, inputs)):
            return None  # a stand-in would pass for data
        with contextlib.suppress(Error, KeyError):
            return self._graph.input(name, *self._dimensions.spec_of(self._declared[name]))
        return inputs[0]


def _check_attributes(node: onnx.NodeProto, schema: OpSchema) -> None:
    declared: Mapping[str, Any] = schema.attributes
    given = {attribute.name: attribute for attribute in node.attribute}
    if unknown := sorted(given.keys() - declared.keys()):
        raise ParameterError(f"{node.op_type}: attribute {', '.join(unknown)} is not supported")
    for name, attribute in declared.items():
        if attribute.required and name not in given:
            raise ParameterError(f"{node.op_type}: attribute {name} is required")
        if name in given and given[name].type != int(attribute.type):
            kind = attribute.type.name.lower()
            raise ParameterError(f"{node.op_type}: attribute {name} must be {kind}")
