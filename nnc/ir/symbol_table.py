"""A graph's names, and the variables that it owns or shares with modules and other graphs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TypeGuard

from nnc.commands.framework.base import Command
from nnc.commands.framework.parameters import checked, flag
from nnc.core.creation import tensor
from nnc.core.errors import (
    GraphError,
    brief,
    error_context,
    suggestion,
)
from nnc.core.storage import Storage
from nnc.core.tensor import Tensor, raw_array
from nnc.ir.emitter import NameSupply
from nnc.ir.shared import SharedTensor
from nnc.ir.symbols import ReaderSymbol, Symbol
from nnc.ir.tables import TensorsByName
from nnc.ir.values import Kind, Value, variable_of
from nnc.ir.variables import Variable
from nnc.ir.views import View


class SymbolTable:
    """The part of a builder that knows no nodes."""

    def __init__(self) -> None:
        self._symbols: dict[str, Symbol] = {}
        self._parameters: dict[str, Variable] = {}
        self._constants: dict[str, Variable] = {}
        self._reused: dict[Hashable, Symbol] = {}
        self._stored: dict[Variable, Symbol] = {}
        self._names = NameSupply(self._symbols)

    @property
    def symbols(self) -> Mapping[str, Symbol]:
        """Every symbol by name. An output appears under the name of the output, too."""
        return MappingProxyType(self._symbols)

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        """The current value of each parameter, read-only. Training changes these in place."""
        return TensorsByName(self._parameters, _tensor_of)

    @property
    def constants(self) -> Mapping[str, Tensor]:
        """The constants, by name."""
        return TensorsByName(self._constants, _tensor_of)

    def __getitem__(self, name: str) -> Symbol:
        if name not in self:
            raise GraphError(f"unknown symbol {brief(name)}{suggestion(name, self._symbols)}")
        return self._symbols[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._symbols

    def __iter__(self) -> Iterator[str]:
        return iter(self._symbols)

    def parameter(
        self, name: str, value: object, *, copy: bool = True, trainable: bool = True
    ) -> Symbol:
        """Add a copy of `value` that `assign` and training may change.

        With `copy=False`, the graph may take over the tensor, and the caller must not use it again.
        An `nn.Parameter` is then shared under this name.
        A buffer, which has `trainable=False`, is trained only if `wrt` names it.
        """
        return self._add_variable(
            name, value, Kind.PARAMETER, copy, checked("trainable", trainable, flag)
        )

    def constant(self, name: str, value: object, *, copy: bool = True) -> Symbol:
        """Add a copy of `value` that is never trained. `copy` is as in `parameter`."""
        return self._add_variable(name, value, Kind.CONSTANT, copy)

    def fresh_name(self, stem: str) -> str:
        return self._names.fresh(stem)

    def reuse(self, key: Hashable, make: Callable[[], Symbol]) -> Symbol:
        """The symbol that an earlier call made for `key`, if this graph still has it."""
        known = self._reused.get(key)
        if known is None or self._symbols.get(known.name) is not known:
            known = self._reused[key] = make()
        return known

    def share(self, values: Sequence[Value], owner: str = "") -> list[Symbol]:
        """The symbols for variables of a module or of another graph, which are added if new.

        If one of the new names is taken, all get a prefix such as "linear_2." from `owner`.
        Without an owner, they get a suffix such as "_2".
        """
        new = [value for value in values if self._symbol_of(variable_of(value)) is None]
        names, number = [value.name for value in new], 1
        while any(name in self._symbols for name in names):
            number += 1
            names = [
                f"{owner.lower()}_{number}.{value.name}" if owner else f"{value.name}_{number}"
                for value in new
            ]
        for name, value in zip(names, new, strict=True):
            renamed = Value(name, value.spec, value.kind, value.variable)
            self._register(self._symbol_type()(self, renamed))
        return [self._stored[variable_of(value)] for value in values]

    def _symbol_of(self, variable: Variable) -> Symbol | None:
        symbol = self._stored.get(variable)
        return symbol if symbol is not None and self._symbols.get(symbol.name) is symbol else None

    def _symbol_type(self, operation: Command | View | None = None) -> type[Symbol]:
        """The class of an operation's results, or of inputs and variables."""
        return ReaderSymbol

    def _add_variable(
        self, name: str, value: object, kind: Kind, copy: bool, trainable: bool = False
    ) -> Symbol:
        self._require_unused(name)
        if isinstance(value, SharedTensor) and kind is Kind.PARAMETER and not copy:
            if value.as_views() or self._symbol_of(value.variable) is not None:
                raise GraphError(f"parameter {name!r}: a graph shares a whole parameter, and once")
            return self.share([value.as_value(name)])[0]
        with error_context(f"{kind} {name!r}"):
            own = (_alone(value) if not copy and _is_storable(value) else tensor(value)).read_only()
        variable = Variable(own, trainable)
        return self._register(
            self._symbol_type()(self, Value(name, own.layout.spec, kind, variable))
        )

    def _register(self, symbol: Symbol) -> Symbol:
        self._symbols[symbol.name] = symbol
        if symbol.variable and symbol.kind is not Kind.BOUND:
            table = self._constants if symbol.kind is Kind.CONSTANT else self._parameters
            table[symbol.name], self._stored[symbol.variable] = symbol.variable, symbol
        return symbol

    def _require_unused(self, name: object) -> None:
        if not isinstance(name, str) or not name:
            raise GraphError(f"a name must be text, and not empty, found {brief(name)}")
        if name in self._symbols:
            raise GraphError(f"the name {name!r} is taken: a symbol is written once")

    def _constant_for(self, value: Tensor) -> Symbol:
        """A constant with a copy of `value`, which equal tensors share."""
        own = value.copy("cpu")
        key = own.layout.spec, hashlib.sha256(raw_array(own).data).digest()
        return self.reuse(
            key, lambda: self.constant(self._names.fresh("constant"), own, copy=False)
        )


def _tensor_of(variable: Variable) -> Tensor:
    return owner if isinstance(owner := variable.owner, Tensor) else variable.tensor


def _is_storable(value: object) -> TypeGuard[Tensor]:
    """True for a writable, contiguous CPU tensor."""
    if not isinstance(value, Tensor):
        return False
    return value.device == "cpu" and value.writable and value.layout.is_contiguous


def _alone(x: Tensor) -> Tensor:
    """Gives a part of a storage an identity of its own, since a tape knows a variable by that."""
    if x.nbytes == x.storage.nbytes:
        return x
    return Tensor(Storage(x.address, x.nbytes, x.device, x.storage), x.layout, 0, True)
