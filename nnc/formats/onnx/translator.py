"""Translates a model's nodes in order. It continues after an error, to report them all at once."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from nnc.core.errors import DTypeError, Error, FileError, GraphError, OperandError, ParameterError
from nnc.formats.onnx import operators, patterns  # noqa: F401
from nnc.formats.onnx.builder import Builder
from nnc.formats.onnx.converter import OPERATORS, Op
from nnc.formats.onnx.diagnostics import BodyError, Problem, describe_unexpected
from nnc.formats.onnx.model_file import ModelFile
from nnc.formats.onnx.node_passes import STANDARD_DOMAINS, OnnxNode, Step, Subgraph, label_of
from nnc.formats.onnx.patterns.matching import PatternMatcher
from nnc.formats.onnx.protos import AttributeProto
from nnc.formats.onnx.schemas import NEWEST_OPSET, Schema, Slots, find_schema
from nnc.formats.onnx.sequences import OnnxValue
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind


class Translator:
    def __init__(
        self,
        file: ModelFile,
        builder: Builder,
        readers: Counter[str],
        stand_in: Callable[[str], Symbol | None],
    ) -> None:
        """`stand_in` makes a symbol of the type that the model declares for a name, if it can."""
        self._file, self._builder, self._readers = file, builder, readers
        self._graph, self._stand_in = builder.graph, stand_in
        self._matcher = PatternMatcher(builder, readers)
        self.values: dict[str, OnnxValue | None] = {}
        """The value for each name in the model, or None if its node could not be translated."""
        self.deferred: dict[str, Problem] = {}
        """Problems with the initializers of sub-graphs, which count only once a node reads them."""
        self._named: set[Symbol] = set()
        self._unreliable: set[str] = set()
        """The names downstream of an error, whose shapes and dtypes may be wrong."""
        self._depth = 0

    def lose(self, name: str) -> None:
        """Notes that an input or an initializer could not be declared."""
        self.values[name] = None
        self._unreliable.add(name)

    def translate(self, steps: Iterable[Step]) -> list[Problem]:
        return [problem for node, opset in steps for problem in self._add_node(node, opset)]

    def _add_node(self, node: OnnxNode, opset: int) -> list[Problem]:
        is_unreliable = not self._unreliable.isdisjoint(node.input)
        place = f"node {label_of(node)!r}"
        problems = [self.deferred[name] for name in node.input if name in self.deferred]
        results: Sequence[OnnxValue | None] | None = None
        inputs = None
        try:
            schema = self._schema(node, opset)
            inputs = self._inputs(node, schema)
        except Error as error:
            problems.append(Problem(error, place))
        try:
            if inputs is not None:
                results = self._convert(node, schema, inputs, is_unreliable)
        except (FileError, MemoryError):
            raise
        except BodyError as error:
            problems += error.problems
        except Error as error:
            # Downstream of an error, a placeholder may have caused a shape or dtype mismatch.
            if self._unreliable.isdisjoint(node.reads) or isinstance(error, ParameterError):
                problems.append(Problem(error.within(node.op_type), place))
        except Exception as error:  # report it, and go on to check the other nodes
            if self._unreliable.isdisjoint(node.reads):
                problems.append(Problem(f"{node.op_type}: {describe_unexpected(error)}", place))
        if results is None and (inputs is None or problems):
            problems += self._unsupported_in(node)
        if results is None or not self._unreliable.isdisjoint(node.reads):
            self._unreliable.update(filter(None, node.output))
        for position, name in enumerate(node.output):
            if name in self.values:
                problems.append(Problem(f"the name {name!r} is given twice", place))
            elif name:
                result = results[position] if results else self._placeholder(name, node)
                self.values[name] = result
                if isinstance(result, Symbol):
                    self._adopt_name(result, name)
        return problems

    def _unsupported_in(self, node: OnnxNode) -> list[Problem]:
        """What can be said against the nodes of sub-graphs that were not, or not all, reached."""
        problems = []
        for inner, opset in (step for graph in node.graphs.values() for step in graph.steps):
            try:
                self._schema(inner, opset)
            except Error as error:
                problems.append(Problem(error, f"node {label_of(inner)!r}"))
            problems += self._unsupported_in(inner)
        return problems

    def _add_subgraph(
        self, graph: Subgraph, is_unreliable: bool, arguments: Sequence[OnnxValue]
    ) -> list[OnnxValue]:
        """Adds the nodes of a sub-graph where the builder stands. It may be added many times."""
        if len(arguments) != len(graph.inputs):
            raise OperandError(
                f"the sub-graph must take {len(arguments)} inputs, but takes {len(graph.inputs)}"
            )
        for name in graph.names:
            self.values.pop(name, None)
            self._unreliable.discard(name)
        self.values.update(zip(graph.inputs, arguments, strict=True))
        self._unreliable.update(graph.inputs if is_unreliable else ())
        # What exists already keeps its name, so that the builder can take a body back again.
        self._named.update(self._graph.symbols.values())
        self._depth += 1
        try:
            problems = self.translate(graph.steps)
        finally:
            self._depth -= 1
        for name in graph.outputs:
            if name in self.deferred:
                problems.append(self.deferred[name])
            elif name not in self.values:
                problems.append(Problem("no node makes it", f"output {name!r} of a sub-graph"))
        results = [value for name in graph.outputs if (value := self.values.get(name))]
        if problems or len(results) < len(graph.outputs):
            raise BodyError(problems)
        return results

    def _schema(self, node: OnnxNode, opset: int) -> Schema:
        name = node.operator
        if node.converter:
            sides = (Slots(len(names), len(names), names) for names in (node.input, node.output))
            return Schema(opset, next(sides), next(sides), {})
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

    def _inputs(self, node: OnnxNode, schema: Schema) -> list[OnnxValue | None] | None:
        """Checks a node's arity and returns its inputs, or None if an earlier error lost one."""
        names, slots = node.input, schema.inputs
        if not slots.least <= len(names) <= slots.most:
            raise OperandError(f"{node.op_type}: cannot take {len(names)} inputs")
        if not schema.outputs.least <= len(node.output) <= schema.outputs.most:
            raise OperandError(f"{node.op_type}: cannot give {len(node.output)} outputs")
        for position, name in enumerate(names):
            if not name and slots.name(position) not in slots.optional:
                raise OperandError(f"{node.op_type}: input {slots.name(position)} is required")
            if name and name not in self.values:
                raise GraphError(f"{node.op_type}: nothing before it makes its input {name!r}")
        if any(name and self.values[name] is None for name in names):
            return None
        return [self.values.get(name) for name in names]

    def _convert(
        self, node: OnnxNode, schema: Schema, inputs: list[OnnxValue | None], is_unreliable: bool
    ) -> list[OnnxValue | None]:
        converter = OPERATORS[node.operator]
        for name, value in zip(node.input, inputs, strict=True):
            if not (converter.takes_sequences or isinstance(value, Symbol | None)):
                raise DTypeError(f"input {name!r} must be a tensor, not a sequence or an optional")
        bodies = {
            name: functools.partial(self._add_subgraph, graph, is_unreliable)
            for name, graph in node.graphs.items()
        }
        op = Op(self._builder, node, schema, self._file, bodies)
        made = (node.converter or converter.function)(op, *inputs)
        results: list[OnnxValue | None] = list(made) if isinstance(made, Sequence) else [made]
        results += [None] * (len(node.output) - len(results))
        if op.unread:
            raise ParameterError(f"attribute {', '.join(sorted(op.unread))} is not supported")
        for position, (name, result) in enumerate(zip(node.output, results, strict=False)):
            if name and not result and name in self._readers:
                raise ParameterError(f"output {schema.outputs.name(position)} is not supported")
            if name and isinstance(result, Symbol):
                result = self._builder.fold(result, name)
                is_new = result not in self._named
                results[position] = patterns.fuse(self._matcher, result) if is_new else result
        return results

    def _adopt_name(self, symbol: Symbol, name: str) -> None:
        """Renames a computed symbol to the first name that the model has for it."""
        if symbol.kind is Kind.COMPUTED and symbol not in self._named and name not in self._graph:
            self._graph.rename(symbol, name)
        self._named.add(symbol)

    def _placeholder(self, name: str, node: OnnxNode) -> Symbol | None:
        """Returns a substitute for the output of a failed node, so that its readers get checked."""
        inputs = [x for x in map(self.values.get, node.input) if isinstance(x, Symbol)]
        if node.graphs or not any(map(self._builder.values.reads_data, inputs)):
            return None  # a placeholder input would wrongly make its readers depend on data
        return (None if self._depth else self._stand_in(name)) or inputs[0]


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
