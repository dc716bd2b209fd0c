"""Walks a model's nodes, and goes on after a refusal so that one message can list them all."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from nnc.commands import rules
from nnc.core.creation import as_tensor
from nnc.core.dtypes import Array
from nnc.core.errors import Error, FileError, GraphError, OperandError, ParameterError
from nnc.core.shapes import Spec
from nnc.formats.files import attempt
from nnc.formats.onnx import idioms, operators, protos  # noqa: F401
from nnc.formats.onnx.builder import Builder
from nnc.formats.onnx.dimensions import Dimensions
from nnc.formats.onnx.idioms.matching import Matcher
from nnc.formats.onnx.operator import OPERATORS, Op
from nnc.formats.onnx.refusal import Problems
from nnc.graph.graph import Graph
from nnc.graph.symbols import Kind, Symbol

NEWEST_OPSET = 29
"""A later one may give an operator a meaning that its function does not know."""
_STANDARD = ("", "ai.onnx")
# PyTorch's exporter marks initialisers with this, and also stores its literals among them.
_ORIGIN = "pkg.torch.export.graph_signature.InputSpec.kind"
_HIDING = 6e4  # just short of the largest float16


def import_model(model: onnx.ModelProto, path: Path, weights: Mapping[str, object]) -> Graph:
    """`path` is for messages, and tells where external data lies."""
    with attempt("import it, as it seems damaged", path):
        return _Importer(model, path).run(weights)


class _Importer:
    def __init__(self, model: onnx.ModelProto, path: Path) -> None:
        self._source = source = model.graph
        self._path = path
        self._opset = next((o.version for o in model.opset_import if o.domain in _STANDARD), 0)
        self._problems = Problems(path)
        self._dimensions = Dimensions(source.input)
        self._declared = {v.name: v for v in (*source.value_info, *source.output, *source.input)}
        self._builder = Builder({name for node in source.node for name in node.output})
        self._graph = self._builder.graph
        readers = Counter(name for node in source.node for name in node.input)
        self._matcher = Matcher(self._builder, readers + Counter(v.name for v in source.output))
        self._symbols: dict[str, Symbol | None] = {}
        """By the model's names. None stands for what a refused node would have made."""
        self._named: set[Symbol] = set()
        self._guessed: set[str] = set()
        """What comes after a refusal, so that its shape may be wrong."""

    def run(self, weights: Mapping[str, object]) -> Graph:
        self._add_variables(weights)
        for node in self._source.node:
            self._add_node(node)
        for output in self._source.output:
            if output.name not in self._symbols:
                self._problems.add("no node makes it", f"output {output.name!r}")
        self._problems.refuse_if_any()
        for output in self._source.output:
            self._graph.output(output.name, self._symbols[output.name])
        self._graph.prune()
        return self._graph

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
        origins = {
            value.name: entry.value
            for value in self._source.value_info
            for entry in value.metadata_props
            if entry.key == _ORIGIN
        }
        for tensor in self._source.initializer:
            with self._defining("initialiser", tensor.name):
                may_be_literal = bool(origins) and origins.get(tensor.name) != "PARAMETER"
                self._symbols[tensor.name] = self._stored(tensor, weights, may_be_literal)
        for sparse in self._source.sparse_initializer:
            with self._defining("initialiser", sparse.values.name):
                raise ParameterError("sparse tensors are not supported")

    def _stored(
        self, tensor: onnx.TensorProto, weights: Mapping[str, object], may_be_literal: bool
    ) -> Symbol:
        spec = Spec(tuple(tensor.dims), protos.dtype_of(tensor.data_type))
        replaced = tensor.name in weights
        value = as_tensor(weights[tensor.name] if replaced else protos.array_of(tensor, self._path))
        rules.require_spec("its replacement", value.layout.spec, spec)
        is_trained = spec.dtype.is_float and not (may_be_literal and _is_literal(value.numpy()))
        return (self._graph.parameter if is_trained else self._graph.constant)(tensor.name, value)

    def _add_node(self, node: onnx.NodeProto) -> None:
        label = node.name or next(iter(node.output), "")
        is_guesswork = not self._guessed.isdisjoint(node.input)
        report = functools.partial(self._problems.add, place=f"node {label!r}")
        results: Sequence[Symbol | None] | None = None
        try:
            schema = self._schema(node)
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
        if is_guesswork or results is None:
            self._guessed.update(filter(None, node.output))
        for position, name in enumerate(node.output):
            if name in self._symbols:
                report(f"the name {name!r} is given twice")
            elif name:
                result = results[position] if results else self._stand_in(name, node)
                self._symbols[name] = result and self._under_name(result, name)

    def _schema(self, node: onnx.NodeProto) -> OpSchema:
        name = node.op_type
        if node.domain not in _STANDARD:
            raise ParameterError(f"operator {node.domain}.{name} is not supported")
        if name not in OPERATORS:
            raise ParameterError(f"operator {name} is not supported")
        if self._opset > (newest := min(NEWEST_OPSET, onnx.defs.onnx_opset_version())):
            package = "nnc" if newest == NEWEST_OPSET else "onnx"
            raise ParameterError(f"opset {self._opset} is newer than {newest}: upgrade {package}")
        if self._opset < OPERATORS[name].since or not onnx.defs.has(name, self._opset):
            raise ParameterError(f"operator {name} is not supported at opset {self._opset}")
        schema = onnx.defs.get_schema(name, self._opset)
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
            if name and not result:
                slot = schema.outputs[min(position, len(schema.outputs) - 1)]
                raise ParameterError(f"output {slot.name} is not supported")
            if name and result:
                result = self._builder.simplest(result, name)
                is_new = result not in self._named
                results[position] = idioms.recognised(self._matcher, result) if is_new else result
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


def _is_literal(array: Array) -> bool:
    """A single number, or a mask for attention."""
    return array.size == 1 or bool(np.any(array < -_HIDING))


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
