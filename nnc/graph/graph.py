"""The graph builder. Everything is checked when it is added, and a refusal changes nothing."""

from __future__ import annotations

import fnmatch
import importlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence, Set
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from nnc.backends import ranks
from nnc.commands import rules
from nnc.commands.base import Command
from nnc.commands.parameters import checked, flag
from nnc.core import dims, shapes
from nnc.core.creation import TensorLike, as_tensor, tensor
from nnc.core.dims import Dim
from nnc.core.dtypes import DTypeLike, as_dtype
from nnc.core.errors import Error, GraphError, OperandError, ShapeError, brief, suggestion
from nnc.core.shapes import ShapeLike, Spec
from nnc.core.tensor import Tensor
from nnc.graph import autodiff, passes
from nnc.graph.plan import Options, Plan
from nnc.graph.store import Store, Variable
from nnc.graph.symbols import Kind, Node, Symbol
from nnc.graph.views import View
from nnc.schedules import Schedule

if TYPE_CHECKING:
    from nnc.commands.optimizers import Optimizer
    from nnc.graph.preprocessing import Preprocessing
    from nnc.graph.training import Trainer

References: TypeAlias = "Iterable[Symbol | str] | Symbol | str"
Operand: TypeAlias = "Symbol | str | TensorLike | None"
Out: TypeAlias = "str | Mapping[str, Any] | None"


class Graph:
    """Inputs, parameters and nodes, which `compile` turns into a plan that runs."""

    def __init__(self) -> None:
        self._symbols: dict[str, Symbol] = {}
        self._inputs: dict[str, Symbol] = {}
        self._preprocessing: dict[str, Preprocessing] = {}
        self._outputs: dict[str, Symbol] = {}
        self._dimensions: dict[str, Dim] = {}
        self._variables: dict[Kind, dict[str, Variable]] = {kind: {} for kind in Kind}
        self._nodes: list[Node] = []
        self._store = Store()
        self._unnamed = 0

    @property
    def inputs(self) -> Mapping[str, Symbol]:
        return MappingProxyType(self._inputs)

    @property
    def dimensions(self) -> Mapping[str, Dim]:
        """The sizes to which the inputs give names."""
        return MappingProxyType(self._dimensions)

    @property
    def preprocessing(self) -> Mapping[str, Preprocessing]:
        """The `image` and `columns` of each input for which `preprocess` has stated them."""
        return MappingProxyType(self._preprocessing)

    @property
    def outputs(self) -> Mapping[str, Symbol]:
        return MappingProxyType(self._outputs)

    @property
    def symbols(self) -> Mapping[str, Symbol]:
        """Every symbol by name. An output's name is a further name of its symbol."""
        return MappingProxyType(self._symbols)

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self._nodes)

    def producer(self, symbol: Symbol) -> Node | None:
        """The node that computes `symbol`. The search starts from the latest."""
        nodes = reversed(self._nodes) if symbol.kind is Kind.COMPUTED else ()
        return next((node for node in nodes if symbol in node.outputs), None)

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        """The current value of each parameter, read-only. Training changes these in place."""
        return _Values(self._variables[Kind.PARAMETER])

    @property
    def constants(self) -> Mapping[str, Tensor]:
        return _Values(self._variables[Kind.CONSTANT])

    def __getitem__(self, name: str) -> Symbol:
        if name not in self:
            raise GraphError(f"unknown symbol {brief(name)}{suggestion(name, self._symbols)}")
        return self._symbols[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._symbols

    def __iter__(self) -> Iterator[str]:
        return iter(self._symbols)

    def input(self, name: str, shape: ShapeLike, dtype: DTypeLike = "float32") -> Symbol:
        """Declare an input. A size may be a name, which takes its value when the plan runs."""
        self._require_unused(name)
        try:
            spec = Spec(shapes.as_shape(shape), as_dtype(dtype))
            named = {str(size): size for size in spec.shape if isinstance(size, Dim)}
            for text in itertools.filterfalse(dims.is_name, named):
                raise ShapeError(f"a size must be a whole number or a name, found {text!r}")
        except Error as error:
            raise error.within(f"input {name!r}") from None
        self._dimensions.update(named)
        self._inputs[name] = self._enter(Symbol(self, name, spec, Kind.INPUT))
        return self._inputs[name]

    def preprocess(
        self,
        name: str,
        *,
        image: Mapping[str, Any] | None = None,
        columns: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """State how pictures, or a table's columns, become an input. Plans take arrays as they are.

        `nnc.read_input` and the command line follow this, and `save` keeps it.
        """
        from nnc.graph.preprocessing import Preprocessing

        if name not in self or name not in self._inputs:
            raise GraphError(f"unknown input {brief(name)}{suggestion(name, self._inputs)}")
        try:
            self._preprocessing[name] = Preprocessing.of(self._inputs[name].spec, image, columns)
        except Error as error:
            raise error.within(f"input {name!r}") from None

    def parameter(
        self, name: str, value: object, *, copy: bool = True, trainable: bool = True
    ) -> Symbol:
        """Add a copy of `value` that `assign` and training may change.

        Without `copy`, the graph may take a tensor's memory over, which nothing else may use again.
        A parameter that is not `trainable`, a buffer, is trained only if `wrt` names it.
        """
        return self._stored(
            name, value, Kind.PARAMETER, copy, checked("trainable", trainable, flag)
        )

    def constant(self, name: str, value: object, *, copy: bool = True) -> Symbol:
        """Add a copy of `value` that is never trained. `copy` is as in `parameter`."""
        return self._stored(name, value, Kind.CONSTANT, copy)

    def assign(self, name: str, value: object) -> None:
        """Give a parameter a copy of `value`. Every plan sees it from its next run on."""
        symbol = self.symbol(name)
        if symbol.name not in self.parameters or symbol.variable is None:
            raise GraphError(f"{symbol.name!r} is no parameter, but of kind {symbol.kind.value!r}")
        copy = tensor(value, None if hasattr(value, "dtype") else symbol.dtype)
        rules.require_spec(f"parameter {symbol.name!r}", copy.layout.spec, symbol.spec)
        self._store.replace({symbol.variable: copy})

    def select_parameters(
        self, *patterns: str, exclude: Sequence[str] | str = (), buffers: bool = False
    ) -> list[Symbol]:
        """The parameters that match a pattern such as "fc.*", and none in `exclude`.

        Without patterns, all are candidates. A pattern that matches nothing is an error. Unless
        `buffers` is set, a pattern that matches trainable parameters passes over the others.
        """
        names = list(self.parameters)

        def matching(patterns: Sequence[object], buffers: bool) -> set[str]:
            found: set[str] = set()
            for pattern in patterns:
                if not isinstance(pattern, str):
                    raise GraphError(f"a pattern must be text, found {brief(pattern)}")
                matches = {n for n in names if n == pattern or fnmatch.fnmatchcase(n, pattern)}
                if not matches:
                    raise GraphError(
                        f"no parameter matches {pattern!r}{suggestion(pattern, names)}"
                    )
                trainable = {n for n in matches if self._symbols[n].trainable or n == pattern}
                found |= matches if buffers else trainable or matches
            return found

        chosen = matching(patterns or ["*"] * bool(names), buffers)
        chosen -= matching(shapes.listed(exclude), buffers=True)
        return [self._symbols[name] for name in names if name in chosen]

    def add(
        self,
        command: Command | View,
        inputs: Sequence[Operand] = (),
        out: Out | Sequence[Out] = None,
    ) -> Any:
        """Add a node. Returns its symbol, or a tuple if it has several.

        An input is a symbol, its name, None, or a concrete tensor that every run reads afresh.
        `out` names the outputs, with None for one to leave out. Where a shape cannot be inferred,
        give a mapping of `name` with `shape` and `dtype`, or with `like`.
        """
        entries = None if out is None else shapes.listed(out)
        try:
            node = self._node(command, inputs, entries)
        except Error as error:
            names = (e.get("name") if isinstance(e, Mapping) else e for e in entries or ())
            name = next((name for name in names if isinstance(name, str)), None)
            raise error.within(f"node {name!r}" if name else f"node {len(self._nodes)}") from None
        for symbol in (*node.inputs, *node.outputs):
            if symbol and symbol.name not in self._symbols:
                self._enter(symbol)
        self._nodes.append(node)
        made = tuple(filter(None, node.outputs)) if entries is None else node.outputs
        made = made if entries is None else (*made, *[None] * len(entries))[: len(entries)]
        return made[0] if len(made) == 1 else made

    def output(self, name: str, symbol: Symbol | str | None = None) -> Symbol:
        """Have plans return `symbol` under `name`. Without `symbol`, it is the one of that name."""
        found = self.symbol(name if symbol is None else symbol)
        if name not in self or self._symbols[name] is not found:
            self._require_unused(name)
        self._symbols[name] = self._outputs[name] = found
        return found

    def rename(self, symbol: Symbol | str, name: str) -> None:
        """Give a computed symbol another name."""
        found = self.symbol(symbol)
        if found.kind is not Kind.COMPUTED or found.name in self._outputs:
            raise GraphError(f"{found.name!r} is an input, output or variable, and keeps its name")
        self._require_unused(name)
        self._symbols[name] = self._symbols.pop(found.name)
        found.name = name

    def prune(self) -> None:
        """Forget the nodes, parameters and constants that no output depends on."""
        self._nodes = passes.prune(self._nodes, self._outputs.values())
        kept = {s for node in self._nodes for s in (*node.inputs, *node.outputs)}
        kept.update(self._inputs.values(), self._outputs.values())
        for name in [name for name, symbol in self._symbols.items() if symbol not in kept]:
            self._variables[self._symbols.pop(name).kind].pop(name, None)

    def symbol(self, reference: Symbol | str) -> Symbol:
        """A symbol of this graph, given itself or its name."""
        if not isinstance(reference, Symbol):
            return self[reference]
        if self._symbols.get(reference.name) is not reference:
            raise GraphError(f"symbol {reference.name!r} belongs to another graph")
        return reference

    def backward(self, loss: Symbol | str, wrt: References) -> tuple[Symbol, ...]:
        """Add the nodes that compute the gradient of `loss` for each of `wrt`, and return those.

        A loss of several elements counts as their sum. What it does not depend on gets zeros.
        """
        targets = self._referenced(wrt)
        nodes, gradients = autodiff.differentiate(
            self._nodes, self.symbol(loss), targets, self._fresh_name
        )
        self._symbols.update({s.name: s for node in nodes for s in node.outputs if s})
        self._nodes = nodes
        return tuple(gradients)

    def minimize(
        self,
        loss: Symbol | str,
        optimizer: Optimizer,
        wrt: References | None = None,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        seed: int = 0,
        data_parallel: bool = False,
    ) -> Trainer:
        """A graph whose every run takes a step of `optimizer` on this one's parameters.

        Of `wrt`, or else of all parameters, those that have a gradient are trained. `schedule`
        gives a factor on the rate for each step, counted from 1, and `clip_norm` limits the norm
        of all gradients together. `seed` decides what random nodes draw. With `data_parallel`,
        the ranks of an MPI job take each step together, as one process would on all their samples.
        """
        from nnc.graph.training import Trainer

        kind: type[Trainer] = Trainer
        if data_parallel and ranks.launched() > 1:
            from nnc.graph.replicas import ReplicaTrainer

            kind = ReplicaTrainer
        try:
            return kind(self, loss, optimizer, wrt, schedule, clip_norm, seed)
        except Error as error:
            raise error.within("minimize") from None

    def compile(
        self,
        device: str = "cpu",
        outputs: References | None = None,
        optimize: bool = True,
        *,
        backend: str | None = None,
    ) -> Plan:
        """A plan that computes the graph's outputs, or any other symbols, as the graph is now."""
        chosen = dict(self._outputs)
        if outputs is not None:
            references = _listed(outputs)
            chosen = {
                getattr(r, "name", r): s
                for r, s in zip(references, map(self.symbol, references), strict=True)
            }
        return self._plan(chosen, Options(device, backend, optimize))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this graph as YAML, with its weights in a safetensors file beside it."""
        self._store.hold(lambda: Graph.writer(self, path))

    @staticmethod
    def writer(graph: Graph, path: str | os.PathLike[str]) -> None:
        """Finds the file formats by name, since their layer lies above this one."""
        importlib.import_module("nnc.formats").save(graph, path)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {symbol.spec}" for name, symbol in self._inputs.items())
        outputs = ", ".join(f"{name}: {symbol.spec}" for name, symbol in self._outputs.items())
        return f"<graph of {len(self._nodes)} nodes: ({inputs}) -> ({outputs})>"

    def _referenced(self, references: References) -> list[Symbol]:
        return list(map(self.symbol, _listed(references)))

    def _plan(self, outputs: dict[str, Symbol], options: Options) -> Plan:
        if not outputs:
            raise GraphError("there is nothing to compute: name an output with Graph.output")
        return Plan(self, outputs, options)

    def _node(self, operation: object, inputs: object, entries: Sequence[Any] | None) -> Node:
        if not isinstance(inputs, list | tuple):
            raise OperandError(f"inputs must be a list of operands, found {type(inputs).__name__}")
        declared = [self._declared(entry) for entry in entries or ()]
        names = [name for name, _ in declared if name is not None]
        if len(set(names)) < len(names):
            raise GraphError(f"a symbol is written once, but out is {brief(names)}")
        sources = [self._operand(operand, names) for operand in inputs]
        wanted = None if entries is None else [spec for _, spec in declared]
        specs: Sequence[Spec | None]
        if isinstance(operation, View):
            specs = [self._view_spec(operation, sources, wanted)]
        elif isinstance(operation, Command):
            operation.sized(self._dimensions)  # refuses a name that no input has
            call = operation.resolve([symbol and symbol.spec for symbol in sources], wanted)
            sources = [sources[index] if spec else None for index, spec in enumerate(call.inputs)]
            specs = call.outputs
        else:
            raise OperandError(f"expected a command, such as cmd.relu(), found {brief(operation)}")
        given = itertools.chain((name for name, _ in declared), itertools.repeat(None))
        outputs = (
            spec and Symbol(self, name or self._fresh_name(operation.name, names), spec)
            for spec, name in zip(specs, given, strict=False)
        )
        return Node(operation, tuple(sources), tuple(outputs))

    def _view_spec(
        self, view: View, sources: list[Symbol | None], wanted: list[Spec | bool | None] | None
    ) -> Spec:
        if len(sources) != 1 or sources[0] is None or (wanted is not None and wanted != [True]):
            raise OperandError(f"{view.name} takes one input and the name of one output")
        return Spec(view.shape_of(sources[0].spec, self._dimensions), sources[0].dtype)

    def _operand(self, operand: object, reserved: Sequence[str]) -> Symbol | None:
        if operand is None or isinstance(operand, Symbol | str):
            return None if operand is None else self.symbol(operand)
        bound = as_tensor(operand)
        name = self._fresh_name("tensor", reserved)
        return Symbol(self, name, bound.layout.spec, Kind.BOUND, Variable(bound))

    def _declared(self, entry: object) -> tuple[str | None, Spec | bool | None]:
        """The name in an entry of `out`, and what it says of the output."""
        if entry is None:
            return None, None
        fields: Mapping[str, Any] = entry if isinstance(entry, Mapping) else {"name": entry}
        keys = ("name", "shape", "dtype", "like")
        for key in fields.keys() - keys:
            raise GraphError(f"unknown key {brief(key)} in out{suggestion(key, keys)}")
        if "name" in fields:
            self._require_unused(fields["name"])
        if "like" in fields:
            model = self._operand(fields["like"], ())
            shape, dtype = model.spec if model else ((), "float32")
        elif "shape" in fields:
            shape, dtype = (), "float32"
        elif "dtype" in fields:
            raise GraphError("a dtype in out needs a shape or like beside it")
        else:
            return fields.get("name"), True
        sizes = shapes.as_shape(fields.get("shape", shape))
        sizes = tuple(dims.evaluate(size, self._dimensions) for size in sizes)
        return fields.get("name"), Spec(sizes, as_dtype(fields.get("dtype", dtype)))

    def _stored(
        self, name: str, value: object, kind: Kind, copy: bool, trainable: bool = False
    ) -> Symbol:
        self._require_unused(name)
        try:
            own = (value if not copy and _is_storable(value) else tensor(value)).read_only()
        except Error as error:
            raise error.within(f"{kind} {name!r}") from None
        return self._enter(Symbol(self, name, own.layout.spec, kind, Variable(own, trainable)))

    def _enter(self, symbol: Symbol) -> Symbol:
        self._symbols[symbol.name] = symbol
        if symbol.variable:
            self._variables[symbol.kind][symbol.name] = symbol.variable
        return symbol

    def _require_unused(self, name: object) -> None:
        if not isinstance(name, str) or not name:
            raise GraphError(f"a name must be text, and not empty, found {brief(name)}")
        if name in self._symbols:
            raise GraphError(f"the name {name!r} is taken: a symbol is written once")

    def _fresh_name(self, stem: str, reserved: Sequence[str] = ()) -> str:
        while True:
            self._unnamed += 1
            name = f"{stem}#{self._unnamed}"
            if name not in self._symbols and name not in reserved:
                return name


def _listed(references: Any) -> list[Any]:
    """Any collection of names or symbols, such as a mapping's keys, or a lone one."""
    several = isinstance(references, Mapping | MappingView | Set | Iterator)
    return list(references if several else shapes.listed(references))


class _Values(Mapping[str, Tensor]):
    """A live, read-only mapping from names to the tensors of variables."""

    def __init__(self, variables: Mapping[str, Variable]) -> None:
        self._variables = variables

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._variables:
            raise _UnknownNameError(
                f"unknown name {brief(name)}{suggestion(name, self._variables)}"
            )
        return self._variables[name].tensor

    def __contains__(self, name: object) -> bool:
        return name in self._variables

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)


class _UnknownNameError(GraphError, KeyError):
    __str__ = GraphError.__str__


def _is_storable(value: object) -> TypeGuard[Tensor]:
    """Whether `value` lies as a variable does."""
    if not isinstance(value, Tensor):
        return False
    return value.device == "cpu" and value.writable and value.layout.is_contiguous
