"""The base class of layers and models."""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from nnc.commands.framework.parameters import checked, flag
from nnc.core.devices import as_device
from nnc.core.dtypes import EVERY_DTYPE, DTypeLike, as_dtype
from nnc.core.errors import DTypeError, Error, GraphError, ParameterError, brief, suggestion
from nnc.core.tensor import Tensor
from nnc.expressions.dispatch import graph_within
from nnc.ir.builder import Builder
from nnc.ir.shared import current_trace, keeps_writes, traces, tracing
from nnc.ir.symbols import Symbol
from nnc.nn.loading import UnmatchedKeys, load_values
from nnc.runtime.parameters import Buffer, Parameter, move


def _joining_graphs(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method so that a call on symbols first gives their graph the module's parameters."""

    @functools.wraps(method)
    def call(self: Module, *arguments: Any, **options: Any) -> Any:
        if len(arguments) == 1 and type(arguments[0]) is Tensor and not (options or traces):
            return method(self, *arguments)
        trace = current_trace()
        graph = graph_within((arguments, options))
        if graph is None and trace is None:
            return method(self, *arguments, **options)
        if trace and (graph is None or graph is trace.graph):
            share(self, trace.graph)
            return method(self, *arguments, **options)
        share(self, graph)
        with tracing(graph):
            return method(self, *arguments, **options)

    return call


class Module:
    """Holds parameters, buffers and other modules as attributes, and computes in `forward`.

    On tensors, a module computes at once. On symbols it adds nodes to their graph, which then
    shares its parameters. That holds for every public method of a subclass.
    """

    training = True
    _unsaved: frozenset[str] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, member in list(vars(cls).items()):
            is_public = name == "__call__" or not name.startswith("_")
            if is_public and inspect.isfunction(member) and name not in _STRUCTURAL:
                setattr(cls, name, _joining_graphs(member))

    @_joining_graphs
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        try:
            return self.forward(*arguments, **options)
        except Error as error:
            if not self._members(Module):
                error.add_note(f"in the layer {self!r}")
            raise

    if TYPE_CHECKING:
        forward: Callable[..., Any]
    else:

        def forward(self, *arguments, **options):
            """Compute the module's result. A subclass defines this."""
            raise ParameterError(
                f"{type(self).__name__} has no forward method, so cannot be called"
            )

    def __setattr__(self, name: str, value: object) -> None:
        old = vars(self).get(name)
        if isinstance(old, Buffer) and value is not old and value is not None and keeps_writes():
            old[...] = value
            return
        if isinstance(value, Symbol) and isinstance(old, Parameter):
            raise GraphError(f"a graph has no assignments, so its module cannot set {name!r}")
        if isinstance(old, Parameter) and not (value is None or isinstance(value, Parameter)):
            if not isinstance(old, Buffer):
                raise ParameterError(
                    f"{name!r} is a parameter: assign nnc.nn.Parameter(value) to replace it, "
                    f"or write {name}[...] = value to change it"
                )
            value = Buffer(value)
            if (value.layout, value.device) == (old.layout, old.device):
                old[...] = value  # in place, for the graphs that share it
                return
        super().__setattr__(name, _as_member(value))

    def add_module(self, name: str, module: object) -> None:
        """Add a child under a name that need not be an identifier."""
        if not isinstance(module := _as_member(module), Module | None):
            raise ParameterError(f"expected a module, such as nn.ReLU(), found {brief(module)}")
        self._register(name, module)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter under a name that need not be an identifier."""
        if not isinstance(param, Parameter | None):
            raise ParameterError(f"expected an nn.Parameter or None, found {brief(param)}")
        self._register(name, param)

    def register_buffer(self, name: str, tensor: object, persistent: bool = True) -> None:
        """Add a copy of `tensor` that is not trained. If `persistent`, it is in `state_dict`."""
        self._register(name, tensor if isinstance(tensor, Buffer | None) else Buffer(tensor))
        self._unsaved = self._unsaved - {name} if persistent else self._unsaved | {name}

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly below this one, with their names."""
        return _first_names(self._members(Module))

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, under the name "", and all below it. Each comes once."""
        return _first_names((prefix[:-1], module) for prefix, module in self._walk())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """The parameters by dotted name, frozen ones too. A tied one comes under its first name."""
        return (pair for pair in _first_names(self._tensors()) if not isinstance(pair[1], Buffer))

    def named_buffers(self) -> Iterator[tuple[str, Parameter]]:
        """The buffers by dotted name."""
        return (pair for pair in _first_names(self._tensors()) if isinstance(pair[1], Buffer))

    def children(self) -> Iterator[Module]:
        """The modules directly below this one."""
        return (module for _, module in self.named_children())

    def modules(self) -> Iterator[Module]:
        """This module and all below it. Each comes once."""
        return (module for _, module in self.named_modules())

    def parameters(self) -> Iterator[Parameter]:
        """The parameters of this module and all below it, frozen ones too."""
        return (parameter for _, parameter in self.named_parameters())

    def buffers(self) -> Iterator[Parameter]:
        """The buffers of this module and all below it."""
        return (buffer for _, buffer in self.named_buffers())

    def get_submodule(self, target: str) -> Module:
        """The module with this dotted name."""
        found = {prefix[:-1]: module for prefix, module in self._walk()}
        if target not in found:
            raise ParameterError(f"unknown module {brief(target)}{suggestion(target, found)}")
        return found[target]

    def state_dict(self) -> dict[str, Parameter]:
        """The parameters and persistent buffers themselves, under every name that they have."""
        return dict(self._tensors(only_saved=True))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys:
        """Copy tensors or arrays into the parameters and buffers. An error changes nothing.

        Floats are converted to the module's dtype. With `strict`, the names must match.
        """
        return load_values(self.state_dict(), self._variables(), state_dict, strict)

    def train(self, mode: bool = True) -> Self:
        """Have dropout and batch norm, here and below, behave as in training."""
        self.training = checked("mode", mode, flag)
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Have dropout and batch norm, here and below, behave as in inference."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze all float parameters."""
        for parameter in self.parameters():
            if parameter.dtype.is_float:
                parameter.trainable = requires_grad
        return self

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def to(self, device: str | DTypeLike | None = None, dtype: DTypeLike | None = None) -> Self:
        """Move the parameters and buffers to a device, or convert their floats, in place.

        The one argument may be either. Graphs and optimisers of the old dtype then refuse to run.
        """
        if dtype is None and not (isinstance(device, str) and device not in EVERY_DTYPE):
            device, dtype = None, device
        kind = None if dtype is None else as_dtype(dtype)
        if kind and not kind.is_float:
            raise DTypeError(f"a module converts only to a float dtype, found {kind}")
        for name, module in self.named_modules():
            if kind and isinstance(module, GraphModule):
                floats = {p.dtype for p in module.state_dict().values() if p.dtype.is_float}
                if floats - {kind}:
                    raise DTypeError(f"{name or 'this module'} is a graph, whose dtypes are fixed")
        move(list(self._variables().values()), None if device is None else as_device(device), kind)
        return self

    def extra_repr(self) -> str:
        """What `repr` shows in brackets before the children."""
        return ""

    def __repr__(self) -> str:
        lines = self.extra_repr().splitlines()
        children = [f"({name}): {child!r}" for name, child in self._members(Module)]
        if not children and len(lines) < 2:
            return f"{type(self).__name__}({''.join(lines)})"
        body = textwrap.indent("\n".join(lines + children), "  ")
        return f"{type(self).__name__}(\n{body}\n)"

    def _register(self, name: str, member: object) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise ParameterError(f"a name must be text without a dot, found {brief(name)}", "name")
        if hasattr(type(self), name):
            raise ParameterError(f"{type(self).__name__} has an attribute {name!r} already", "name")
        vars(self)[name] = member

    def _variables(self) -> dict[str, Parameter]:
        """The parameters and all buffers, under the names that they have in a graph."""
        return dict(_first_names(self._tensors()))

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        return [(name, member) for name, member in vars(self).items() if isinstance(member, kind)]

    def _walk(self, prefix: str = "") -> Iterator[tuple[str, Module]]:
        """Yields the modules with the prefixes of their names, once for each path to them."""
        yield prefix, self
        for name, child in self._members(Module):
            yield from child._walk(f"{prefix}{name}.")  # noqa: SLF001

    def _tensors(self, only_saved: bool = False) -> Iterator[tuple[str, Parameter]]:
        for prefix, module in self._walk():
            for name, parameter in module._members(Parameter):  # noqa: SLF001
                if not (only_saved and name in module._unsaved):  # noqa: SLF001
                    yield prefix + name, parameter


# Overrides of these describe a module, and never compute on symbols.
_STRUCTURAL = frozenset(vars(Module)) - {"forward", "__call__"}


def share(module: Module, graph: Any) -> None:
    """Adds a module's parameters and buffers to a graph, unless it has them already."""
    found = module._variables().items()  # noqa: SLF001
    graph.share([parameter.as_value(name) for name, parameter in found], type(module).__name__)
    if hasattr(graph, "watch"):  # nnc.compile traces again when the module has changed
        graph.watch(module)


def mode_of(module: Module) -> bool | None:
    """`training` for a command. In a graph it is None, which leaves the choice to the plan."""
    trace = current_trace()
    return None if trace and not trace.follows_modes else module.training


def _first_names(pairs: Any) -> Iterator[tuple[str, Any]]:
    found: dict[int, tuple[str, Any]] = {}
    for name, member in pairs:
        found.setdefault(id(member), (name, member))
    return iter(found.values())


def _as_member(value: object) -> object:
    return GraphModule(value) if isinstance(value, Builder) else value


class GraphModule(Module):
    """A graph as a module, which shares its parameters. A graph that is made a child becomes one.

    The parameters are those that the graph has now. Its dtypes are fixed.
    """

    def __init__(self, graph: Builder) -> None:
        from nnc.graph.graph import Graph

        if not isinstance(graph, Graph):
            raise GraphError(f"expected a graph, found {brief(graph)}")
        self._graph, self._parameters = (graph,), graph.caller.parameters()

    @property
    def graph(self) -> Any:
        return self._graph[0]  # the tuple keeps it from becoming a child

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.graph.caller.call(inputs, named, mode_of(self))

    def extra_repr(self) -> str:
        return repr(self.graph)

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        return list(self._parameters.items()) if kind is Parameter else []
