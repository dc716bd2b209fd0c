"""Turns the annotated fields of a declaration into the parameters of its commands."""

from __future__ import annotations

import functools
import inspect
import typing
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, dataclass_transform

from nnc.commands.framework.parameters import Converter, checked
from nnc.core.errors import Error, ParameterError, suggestion


class Parameter(NamedTuple):
    convert: Converter
    default: Any
    """`inspect.Parameter.empty` if a value must be given."""


@dataclass_transform(eq_default=False)
class Declaration(type):
    """Makes a class's annotated fields its parameters, and interns its instances."""

    _instances: ClassVar[weakref.WeakValueDictionary[object, Any]] = weakref.WeakValueDictionary()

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
            try:
                values = _bind(cls.parameters, positional, named)
                # The key is text, so that 0.0 differs from -0.0 and NaN equals itself.
                key = (cls, repr(values))
                if (known := cls._instances.get(key)) is not None:
                    return known
                instance = object.__new__(cls)
                vars(instance).update(values)
                instance.check_parameters()
            except Error as error:
                raise error.within(cls.name) from None
            return cls._instances.setdefault(key, instance)


@functools.cache
def _parameters(declaration: type) -> Mapping[str, Parameter]:
    hints = typing.get_type_hints(declaration, include_extras=True)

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
