"""Modules that only hold other modules, or parameters."""

from __future__ import annotations

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Generic, Self, TypeVar

from nnc.core.errors import BoundsError, GraphError, ParameterError, brief, suggestion
from nnc.nn.module import Module
from nnc.runtime.parameters import Parameter

Member = TypeVar("Member", Module, Parameter)


class _Container(Module, Generic[Member]):
    _kind: type = Module

    def __len__(self) -> int:
        return len(self._entries())

    def _entries(self) -> dict[str, Member]:
        return dict(self._members(self._kind))

    def _put(self, name: str, member: object) -> None:
        if member is None:
            raise ParameterError(f"{type(self).__name__} cannot hold None")
        if self._kind is Module:
            self.add_module(name, member)
        else:
            self._register(name, member if isinstance(member, Parameter) else Parameter(member))


class _List(_Container[Member]):
    def __iter__(self) -> Iterator[Member]:
        return iter(self._entries().values())

    def __getitem__(self, index: int | slice) -> Any:
        """A member, or for a slice a container whose members keep their names."""
        entries = self._entries()
        if not isinstance(index, slice):
            return entries[self._name_at(index)]
        plain = next(kind for kind in type(self).__mro__ if kind.__module__ == __name__)
        part = plain()
        vars(part).update(list(entries.items())[index], training=self.training)
        return part

    def __setitem__(self, index: int, member: object) -> None:
        self._put(self._name_at(index), member)

    def __delitem__(self, index: int) -> None:
        del vars(self)[self._name_at(index)]
        self._renumber(list(self))

    def append(self, member: object) -> Self:
        number = len(self)
        while str(number) in vars(self):
            number += 1
        self._put(str(number), member)
        return self

    def extend(self, members: Iterable[object]) -> Self:
        if not isinstance(members, Iterable):
            raise ParameterError(f"expected a list, found {brief(members)}")
        for member in list(members):
            self.append(member)
        return self

    def insert(self, index: int, member: object) -> Self:
        members = list(self.append(member))
        members.insert(index, members.pop())
        self._renumber(members)
        return self

    def _renumber(self, members: list[Member]) -> None:
        for name in self._entries():
            del vars(self)[name]
        self.extend(members)

    def _name_at(self, index: int) -> str:
        names = list(self._entries())
        if not hasattr(index, "__index__") or not -len(names) <= operator.index(index) < len(names):
            raise BoundsError(f"index {brief(index)} is none of the {len(names)} in this container")
        return names[index]


class _Dict(_Container[Member]):
    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __contains__(self, name: object) -> bool:
        return name in self._entries()

    def __getitem__(self, name: str) -> Member:
        if name not in (entries := self._entries()):
            raise GraphError(f"unknown key {brief(name)}{suggestion(name, entries)}")
        return entries[name]

    def __setitem__(self, name: str, member: object) -> None:
        self._put(name, member)

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str) -> Member:
        member = self[name]
        del vars(self)[name]
        return member

    def update(self, members: Mapping[str, object] | Iterable[tuple[str, object]]) -> None:
        for name, member in dict(members).items():
            self._put(name, member)

    def keys(self) -> KeysView[str]:
        return self._entries().keys()

    def values(self) -> ValuesView[Member]:
        return self._entries().values()

    def items(self) -> ItemsView[str, Member]:
        return self._entries().items()


class Sequential(_List[Module]):
    """Calls its modules in turn. They are numbered from 0, or come as one mapping by name."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self._put(name, module)
        else:
            self.extend(modules)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_List[Module]):
    """A list of modules, whose parameters belong to the module that holds it."""

    def __init__(self, modules: Iterable[object] | None = None) -> None:
        self.extend(() if modules is None else modules)


class ModuleDict(_Dict[Module]):
    """A dict of modules, whose parameters belong to the module that holds it."""

    def __init__(self, modules: Any = None) -> None:
        self.update(() if modules is None else modules)


class ParameterList(_List[Parameter]):
    """A list of parameters, which belong to the module that holds it."""

    _kind = Parameter

    def __init__(self, values: Iterable[object] | None = None) -> None:
        self.extend(() if values is None else values)


class ParameterDict(_Dict[Parameter]):
    """A dict of parameters, which belong to the module that holds it."""

    _kind = Parameter

    def __init__(self, parameters: Any = None) -> None:
        self.update(() if parameters is None else parameters)
