"""Checks another package's declaration for mistakes that would show only later, or never."""

from __future__ import annotations

import inspect
import keyword
import typing
from collections.abc import Collection

from nnc.commands.framework import slots
from nnc.commands.framework.base import Forward, is_built_in
from nnc.commands.framework.parameters import Expected, checked
from nnc.core.dtypes import EVERY_DTYPE
from nnc.core.errors import Error, ParameterError, brief, suggestion

# Reserved names: the keys of a node in a graph file, and the attributes of every command.
_TAKEN = {"cmd", "in", "out", "block", "name", "infer", "parameters", *dir(Forward)}


def check_declaration(declaration: object) -> None:
    if not (isinstance(declaration, type) and issubclass(declaration, Forward)):
        raise ParameterError(f"expected a subclass of Forward, found {brief(declaration)}")
    if not (isinstance(declaration.name, str) and declaration.name.isidentifier()):
        raise ParameterError(f"a command's name must be a word, found {brief(declaration.name)}")
    try:
        _check_bases(declaration)
        _check_parameters(declaration)
        _check_slots(declaration)
        _check_rule(declaration)
        checked("accepted_dtypes", declaration.accepted_dtypes, _dtype_names)
    except Error as error:
        raise error.within(f"the declaration of {declaration.name}") from None


def _check_bases(declaration: type[Forward]) -> None:
    """Refuses a subclass of a built-in command, which the compiler would rewrite as its parent."""
    for base in declaration.__mro__:
        if is_built_in(base) and not is_built_in(declaration) and base not in Forward.__mro__:
            raise ParameterError(f"it must derive from Forward, not the built-in {base.__name__}")


def _check_parameters(declaration: type[Forward]) -> None:
    try:
        hints = typing.get_type_hints(declaration)
    except NameError as error:
        raise ParameterError(f"its annotations cannot be read: {error}") from None
    for name, hint in hints.items():
        if name in declaration.parameters:
            if name in _TAKEN:
                raise ParameterError(f"{name!r} is reserved, and cannot name a parameter")
        elif name not in _TAKEN and typing.get_origin(hint) is not typing.ClassVar:
            raise ParameterError(f"{name} must have a parameter type, such as Number, or ClassVar")
    for name, (convert, default) in declaration.parameters.items():
        if not callable(convert):
            raise ParameterError(f"{name} must be annotated with a function that checks it")
        if default is not inspect.Parameter.empty:
            checked(name, default, convert)


def _check_slots(declaration: type[Forward]) -> None:
    inputs, outputs = (_names(declaration, field) for field in ("inputs", "outputs"))
    if not outputs and not is_built_in(declaration):  # it would never be run
        raise ParameterError("outputs must name a slot")
    for field in ("inputs", "outputs"):
        if any(slot.variadic for slot in slots.parse(getattr(declaration, field))[:-1]):
            raise ParameterError(f"only the last slot of {field} may be variadic")
    own = [*inputs, *outputs]
    dinputs, doutputs = ([f"d{name}" for name in names] for names in (inputs, outputs))
    every = own if declaration.backward_reads is None else [*own, *dinputs, *doutputs]
    for name in every:
        if every.count(name) > 1:
            raise ParameterError(f"two slots, or their gradients, are both called {name!r}")
    _require_among("no_gradient", _names(declaration, "no_gradient"), own)
    _require_among("auxiliary", _names(declaration, "auxiliary"), inputs)
    if declaration.backward_reads is not None:
        _require_among("backward_reads", _names(declaration, "backward_reads"), doutputs + own)
    for pair in filter(None, _text(declaration, "in_place").split(", ")):
        written, _, read = pair.partition("=")
        _require_among("in_place", [written], outputs + dinputs)
        _require_among("in_place", [read], doutputs + own)


def _check_rule(declaration: type[Forward]) -> None:
    names = _names(declaration, "inputs")
    try:
        inspect.signature(declaration.infer).bind(declaration, **dict.fromkeys(names))
    except (AttributeError, TypeError):
        raise ParameterError(f"it needs a method infer({', '.join(['self', *names])})") from None


def _dtype_names(value: object) -> None:
    if not (isinstance(value, list | tuple) and all(name in EVERY_DTYPE for name in value)):
        raise Expected("a list of dtypes, such as ['float32']")


def _text(declaration: type[Forward], field: str) -> str:
    if not isinstance(text := getattr(declaration, field), str):
        raise ParameterError(f'{field} must be text, such as "x, w", found {brief(text)}')
    return text


def _names(declaration: type[Forward], field: str) -> list[str]:
    names = [slot.name for slot in slots.parse(_text(declaration, field))]
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ParameterError(f"{field} must list Python names, found {name!r}")
    return names


def _require_among(field: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ParameterError(f"{field} cannot name {name!r}{suggestion(name, known)}")
