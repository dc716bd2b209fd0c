"""Turns the annotated fields of a declaration into the parameters of its commands."""

from __future__ import annotations

import functools
import inspect
import sys
import typing
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, dataclass_transform

import numpy as np

from nnc.commands.framework import slots
from nnc.commands.framework.parameters import Converter, checked
from nnc.core.errors import Error, ParameterError, suggestion
from nnc.core.memo import memoized
from nnc.core.methods import Methods


class Parameter(NamedTuple):
    convert: Converter
    default: Any
    """`inspect.Parameter.empty` if a value must be given."""


@dataclass_transform(eq_default=False)
class Declaration(type):
    """Makes a class's annotated fields its parameters, and interns its instances."""

    @property
    def parameters(cls) -> Mapping[str, Parameter]:
        return _parameters(cls)

    @property
    def __signature__(cls) -> inspect.Signature:
        kind, hints = inspect.Parameter.POSITIONAL_OR_KEYWORD, typing.get_type_hints(cls)
        return inspect.Signature(
            [
                inspect.Parameter(name, kind, default=parameter.default, annotation=hints[name])
                for name, parameter in cls.parameters.items()
            ]
        )

    if not TYPE_CHECKING:  # type checkers must see the constructor that the fields imply

        def __call__(cls, /, *positional, **named):
            return _intern(cls, (positional, named)) if positional or named else _with_defaults(cls)


_instances: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


@memoized
def _intern(declaration: Any, arguments: tuple[Sequence[Any], dict[str, Any]]) -> Any:
    positional, named = arguments
    try:
        values = _bind(declaration.parameters, positional, named)
        # The key is text, so that 0.0 differs from -0.0 and NaN equals itself.
        key = (declaration, repr(values))
        if (known := _instances.get(key)) is not None:
            return known
        instance = object.__new__(declaration)
        vars(instance).update(values)
        instance.check_parameters()
    except Error as error:
        if declaration.inputs and any(map(_is_operand, (*positional, *named.values()))):
            error.args = (f"{error}{_how_to_call(declaration)}",)
        raise error.within(declaration.name) from None
    return _instances.setdefault(key, instance)


def _is_operand(value: object) -> bool:
    return isinstance(value, Methods | np.ndarray)


def _how_to_call(declaration: Any) -> str:
    required = (
        n for n, p in declaration.parameters.items() if p.default is inspect.Parameter.empty
    )
    operands = (slot.name for slot in slots.parse(declaration.inputs) if not slot.optional)
    name = ("cmd." if declaration.__module__.startswith("nnc.") else "") + declaration.__name__
    call = f"{name}({', '.join(required)})({', '.join(operands)})"
    return f"; a command takes its parameters first, and then its operands, as in {call}"


@functools.cache
def _with_defaults(declaration: Any) -> Any:
    """Passes and patterns compare with commands such as `cmd.add()` thousands of times."""
    return _intern(declaration, ((), {}))


@functools.cache
def _own_hints(owner: type) -> Mapping[str, Any]:
    """Evaluates a class's annotations once, and not again for each of its subclasses."""
    # As in `typing.get_type_hints`, a name of the module wins over a field of the same name.
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    return inspect.get_annotations(owner, globals={**vars(owner)}, locals=module, eval_str=True)


@functools.cache
def _parameters(declaration: type) -> Mapping[str, Parameter]:
    owners = reversed(declaration.__mro__)
    hints = {name: hint for owner in owners for name, hint in _own_hints(owner).items()}

    def default(name: str) -> object:
        """A field that is declared again without a default does not inherit one."""
        owner = next(c for c in declaration.__mro__ if name in inspect.get_annotations(c))
        return vars(owner).get(name, inspect.Parameter.empty)

    return {
        name: Parameter(hint.__metadata__[0], default(name))
        for name, hint in hints.items()
        if typing.get_origin(hint) is typing.Annotated
    }


def _bind(
    declared: Mapping[str, Parameter], positional: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    if len(positional) > len(declared):
        raise ParameterError(
            f"expected at most {len(declared)} parameters, found {len(positional)}"
        )
    given = dict(zip(declared, positional, strict=False))
    for name, value in named.items():
        if name not in declared:
            raise ParameterError(f"unknown parameter {name!r}{suggestion(name, declared)}", name)
        if name in given:
            raise ParameterError(f"parameter {name!r} is given twice", name)
        given[name] = value
    values = {}
    for name, parameter in declared.items():
        value = given.get(name, parameter.default)
        if value is inspect.Parameter.empty:
            raise ParameterError(f"parameter {name!r} is required")
        values[name] = checked(name, value, parameter.convert)
    return values
