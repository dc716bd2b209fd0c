"""The graph into which `nnc.compile` traces a function.

The arguments are symbols, so whatever depends on them adds nodes in the ordinary way. This graph is
also the thread's recorder, and so sees what the function does with tensors alone:

- A tensor that the function has made from constants is computed at once, and becomes a constant.
- A tensor from outside is read afresh in each run, so commands on it become nodes too.
- A write to a tensor from outside becomes an output, which is copied there after each run.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from nnc.backends.streams import Stream
from nnc.commands.framework.base import Command
from nnc.core import dims, recording
from nnc.core.creation import TensorLike, as_tensor
from nnc.core.errors import GraphError, OperandError
from nnc.core.layout import Layout
from nnc.core.shapes import concrete
from nnc.core.storage import Immutable, Storage
from nnc.core.tensor import Tensor
from nnc.execute import cmd_exec
from nnc.graph.graph import Graph
from nnc.ir.nodes import Node
from nnc.ir.shared import SharedTensor, tracing
from nnc.ir.symbols import Symbol
from nnc.ir.values import Kind, Value, variable_of
from nnc.ir.variables import Variable
from nnc.ir.view_matching import views_between
from nnc.ir.views import Reshape, View
from nnc.runtime.parameters import Parameter
from nnc.transforms import regions
from nnc.transforms.guards import SizeGuards, StateGuards
from nnc.transforms.traced_symbols import TracedSymbol


class _Write(NamedTuple):
    """A write to a parameter or a buffer."""

    storage: Storage
    layout: Layout
    old: Symbol
    new: Symbol


class Trace(Graph):
    def __init__(self, sizes: Mapping[str, int], device: str) -> None:
        super().__init__()
        self.size_guards, self.state_guards = SizeGuards(sizes), StateGuards()
        self.device = device
        """The first GPU on which the function has a tensor, or else the CPU."""
        self._regions: regions.Regions[Symbol] = regions.Regions()
        self._own: weakref.WeakSet[Storage] = weakref.WeakSet()
        # The memory of these does not hold their value, since that depends on the arguments.
        self._uncomputed: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._bound: dict[tuple[int, Layout], Symbol] = {}
        self._shared: dict[Storage, Variable] = {}
        self._written: dict[Storage, Tensor] = {}
        self._history: list[_Write] = []
        self._undone: list[_Write] = []
        # Inside a branch or a loop, the function's own tensors from before it.
        self._before_body: weakref.WeakSet[Storage] | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = dims.observer.set(self.size_guards)
        try:
            with recording.using(self), tracing(self, follows_modes=True):
                yield
        finally:
            dims.observer.reset(token)

    def writes(self) -> list[tuple[Tensor, Symbol]]:
        """The tensors from outside that the function has written to, with their final values."""
        return [(target, self.capture(target)) for target in self._written.values()]

    # What the builder does with tensors.

    def add(self, command: Command | View, inputs: Sequence[Any] = (), out: Any = None) -> Any:
        if isinstance(inputs, list | tuple):
            inputs = [x if isinstance(x, Symbol | str | None) else self.capture(x) for x in inputs]
        if isinstance(command, Command):
            # `training=None` keeps the meaning that it has on tensors: dropout draws a mask.
            command = command.in_mode(command.forward.is_random)
        result = super().add(command, inputs, out)
        if command.is_view and isinstance(source := self._nodes[-1].inputs[0], TracedSymbol):
            result.base = source.base or source
        return result

    def symbol(self, reference: Symbol | str) -> Symbol:
        if isinstance(found := super().symbol(reference), TracedSymbol):
            found.require_current()
        return found

    def capture(self, value: TensorLike) -> Symbol:
        x = as_tensor(value)
        if isinstance(x, SharedTensor):
            self.share([x.as_value(x.name or "parameter")])
        if region := self._regions.find(x.storage):
            _, symbol, base = region
            for view in views_between(base, x.layout, x.offset):
                symbol = self.add(view, [symbol])
            return symbol
        if self._is_constant(x):
            with recording.using(None):
                return super().capture(x)
        self._note_device(x)
        if (key := (x.address, x.layout)) not in self._bound:
            bound = Value(self._names.fresh("tensor"), x.layout.spec, Kind.BOUND, Variable(x))
            self._bound[key] = self._register(TracedSymbol(self, bound))
        return self._bound[key]

    def share(self, values: Sequence[Value], owner: str = "") -> list[Symbol]:
        """Returns each variable's latest value, since the function may have written to it."""
        found = []
        for symbol in super().share(values, owner):
            if isinstance(x := variable_of(symbol).owner, Parameter):
                if x.storage not in self._shared:
                    self._shared[x.storage] = x.variable
                    self._regions.bind(x.storage, symbol, x.layout)
                    self.state_guards.watch_parameter(x)
                    self._note_device(x)
                symbol = self._whole_symbol(x)
            found.append(symbol)
        return found

    @contextlib.contextmanager
    def separate_nodes(self) -> Iterator[list[Node[Symbol]]]:
        """Also undoes a body's writes to parameters, which the branch or loop then returns."""
        before, start = self._before_body, len(self._history)
        self._before_body = weakref.WeakSet(self._own)
        try:
            with super().separate_nodes() as nodes:
                yield nodes
        finally:
            self._before_body = before
            last: dict[Storage, _Write] = {}
            while len(self._history) > start:
                write = self._history.pop()
                self._regions.bind(write.storage, write.old, write.layout)
                last[write.storage] = last.get(write.storage, write)._replace(old=write.old)
            self._undone += last.values()

    def writes_in(self, nodes: Sequence[Node]) -> dict[Symbol, Symbol]:
        inside = {value for node in nodes for value in node.results}
        return {old: new for _, _, old, new in self._undone if new in inside}

    def note_write(self, old: Symbol, new: Symbol) -> None:
        write = next(each for each in self._undone if each.old is old)._replace(new=new)
        self._regions.bind(write.storage, new, write.layout)
        self._history.append(write)

    def watch(self, module: object) -> None:
        self.state_guards.watch_module(module)

    def stand_in(self, symbol: Symbol) -> Tensor:
        """A tensor that stands for `symbol` as the source of a write. This fixes its sizes."""
        shape = tuple(
            n if isinstance(n, int) else self.size_guards.value_of(n) for n in symbol.shape
        )
        x = Tensor.allocate(Layout.dense(shape, symbol.dtype), self.device)
        fixed = self.symbol(symbol) if shape == symbol.shape else self.add(Reshape(shape), [symbol])
        self._regions.bind(x.storage, fixed, x.layout)
        self._uncomputed.add(x.storage)
        return x

    # The methods of a recorder.

    def execute(
        self,
        command: Command,
        inputs: list[Any],
        outputs: list[Any] | None,
        backend: str | None,
        stream: Stream | None,
    ) -> tuple[Any, ...]:
        operands = [x for x in inputs if x is not None]
        targets = [y for y in outputs or () if y is not None]
        for y in targets:
            self._require_repeatable_write(y.storage.root)
        is_local = all(y.storage in self._own for y in targets)
        if command.is_pure and is_local and all(map(self._is_constant, operands + targets)):
            return self._run(command, inputs, outputs, backend)
        if backend is not None or stream is not None:
            raise GraphError(
                f"{command.title}: a compiled function cannot choose backends or streams"
            )
        for y in targets:
            self._require_writable(command, y)

        out = None if outputs is None else [None if y is None else _declared(y) for y in outputs]
        self.add(command, inputs, out)
        symbols = self._nodes[-1].outputs
        if outputs is None:
            device = operands[0].device if operands else self.device
            layouts = (Layout.dense(concrete(y.shape), y.dtype) for y in filter(None, symbols))
            results = tuple(Tensor.allocate(layout, device) for layout in layouts)
            fresh = iter(results)
            outputs = [y and next(fresh) for y in symbols]
        else:
            results = tuple(outputs)
        pairs = [(y, s) for y, s in zip(outputs, symbols, strict=False) if y is not None and s]
        for y, symbol in pairs:
            self._assign(y, symbol)
        # A function may keep such a result, to compute it only once.
        if (
            command.is_pure
            and is_local
            and self._uncomputed.isdisjoint(x.storage for x in operands)
        ):
            self._run(command, inputs, outputs, None)
        else:
            self._uncomputed.update(y.storage for y, _ in pairs)
        return results

    def copy(self, tensor: Tensor, device: str) -> Tensor:
        with recording.using(None):
            result = Tensor.copy(tensor, device)
        self.allocated(result)
        if not self._is_constant(tensor):
            self._regions.bind(result.storage, self.capture(tensor), result.layout)
            if tensor.storage in self._uncomputed:
                self._uncomputed.add(result.storage)
        return result

    def allocated(self, tensor: Tensor) -> None:
        self._own.add(tensor.storage)

    def follows(self, tensor: Tensor) -> bool:
        return not self._is_constant(tensor)

    def before_read(self, tensor: Tensor) -> None:
        if self._regions.find(tensor.storage):
            raise GraphError(
                "this tensor is computed in each run of the compiled function, so Python cannot "
                "read it while that is traced: compute with nnc's functions, such as nnc.where"
            )
        if not self._is_constant(tensor):
            self.state_guards.watch_contents(tensor)

    def before_export(self, tensor: Tensor, receiver: str) -> None:
        self.before_read(tensor)

    def before_write(self, tensor: Tensor, writer: str) -> NoReturn:
        raise GraphError(
            f"{writer} would happen only once, while the function is traced: return the "
            "gradients or the new values from the compiled function, and apply them outside"
        )

    def before_run(self, tensors: object) -> NoReturn:
        raise GraphError(
            "a plan or an optimiser would run only once, while the function is traced: "
            "call a graph itself, as in graph(x), and take an optimiser's step outside"
        )

    def _run(
        self, command: Command, inputs: list[Any], outputs: list[Any] | None, backend: str | None
    ) -> tuple[Any, ...]:
        # Beside a symbol, an array stays on the CPU for the plan to move. So devices may mix here.
        places = (x.device for x in (*(outputs or ()), *inputs) if x is not None)
        device = next((place for place in places if outputs or place != "cpu"), "cpu")
        with recording.using(None):
            inputs = [None if x is None else x.to(device) for x in inputs]
            results = cmd_exec(command, inputs, outputs, backend=backend)
        self._own.update(y.storage for y in results if y is not None)
        return results

    def _symbol_type(self, operation: Command | View | None = None) -> type[Symbol]:
        return TracedSymbol

    def _is_constant(self, x: Tensor) -> bool:
        storage = x.storage
        is_own = storage in self._own and not isinstance(x, SharedTensor)
        return type(storage) is Immutable or (is_own and not self._regions.find(storage))

    def _require_repeatable_write(self, storage: Storage) -> None:
        if self._before_body is None or storage in self._shared:
            return
        if storage not in self._own or storage in self._before_body:
            raise GraphError(
                "a branch or a loop cannot write to a tensor from outside, unless that is a "
                "parameter or a buffer: return the new value"
            )

    def _require_writable(self, command: Command, y: Tensor) -> None:
        if not y.writable or y.layout.overlaps_itself():
            raise OperandError(f"{command.title}: an output is read-only, or overlaps itself")
        if y.storage.is_shared and y.storage not in self._shared:
            raise GraphError(
                f"{command.title}: a compiled function cannot write to memory that NumPy or "
                "another library can reach: return the new value"
            )

    def _assign(self, target: Tensor, symbol: Symbol) -> None:
        """Notes that `target` now holds `symbol`."""
        target = regions.in_root(target)
        storage, base = target.storage, regions.whole(target)
        if base is not target:
            old, new = self.capture(base), self.add(Reshape(target.size), [symbol])
            symbol = self.add(regions.OVERWRITE, [old, regions.positions(target), new])
        if storage in self._shared and (region := self._regions.find(storage)):
            self._history.append(_Write(storage, base.layout, region[1], symbol))
        self._regions.bind(storage, symbol, base.layout)
        if storage in self._shared:
            self._written[storage] = Parameter.of(self._shared[storage])
        elif storage not in self._own:
            self._written[storage] = base
            self._note_device(base)

    def _whole_symbol(self, x: Tensor) -> Symbol:
        region = self._regions.find(x.storage)
        assert region
        _, symbol, base = region
        result: Symbol = symbol if base == x.layout else self.add(Reshape(x.shape), [symbol])
        return result

    def _note_device(self, x: Tensor) -> None:
        self.device = x.device if self.device == "cpu" else self.device


def _declared(y: Tensor) -> dict[str, Any]:
    return {"shape": y.shape, "dtype": y.dtype}
