"""Commands by name: the built-in ones, those registered since, and those of installed packages."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, TypeVar

from nnc.commands.framework.base import Forward, is_built_in
from nnc.core import plugins
from nnc.core.errors import Error, ParameterError, brief, suggestion

D = TypeVar("D", bound=type[Forward])

ENTRY_POINTS = "nnc.commands"

# Programs and packages had these names before nnc did, so their own commands still take them.
_YIELDING = frozenset(
    """
    abs arange argmax_pool atan ceil concat cos cumsum elu equal erf flip floor gather_elements
    gather_nd greater greater_equal hard_sigmoid hard_swish isinf isnan less less_equal log_softmax
    logical_and logical_not logical_or logical_xor lrn mish mod neg not_equal one_hot permute pow
    prelu reciprocal reduce_logsumexp round scatter_elements scatter_nd sign sin softplus
    strided_sum sub tan tile top_k trilu trunc_div where
    """.split()  # noqa: SIM905
)

_declarations: dict[str, type[Forward]] = {}
registered: Mapping[str, type[Forward]] = MappingProxyType(_declarations)


def register(declaration: D) -> D:
    """Make a command known by its name, to `nnc.command` and to graph files."""
    if not is_built_in(declaration):  # the tests check ours, which spares every start-up
        from nnc.commands.framework.validation import check_declaration

        check_declaration(declaration)
        if _yields(declaration.name):
            _declarations[declaration.name] = declaration
    if _declarations.setdefault(declaration.name, declaration) is not declaration:
        raise ParameterError(f"a command named {declaration.name!r} is already registered")
    return declaration


def _yields(name: str) -> bool:
    return name in _YIELDING and is_built_in(registered[name])


def known_names() -> list[str]:
    """Also those that installed packages offer, which are not imported for this."""
    return sorted({*registered, *plugins.offered(ENTRY_POINTS)})


def declaration_of(name: object) -> type[Forward]:
    if not isinstance(name, str) or not (name in registered or _load(name)):
        raise ParameterError(f"unknown command {brief(name)}{suggestion(name, known_names())}")
    if _yields(name) and name in plugins.likely_offered(ENTRY_POINTS):
        _load(name)
    return registered[name]


def _load(name: str) -> bool:
    before = dict(registered)
    try:
        found = plugins.load(ENTRY_POINTS, name)
    except Error:
        for new in registered.keys() - before:  # the module may have stopped before their kernels
            del _declarations[new]
        _declarations.update(before)
        raise
    if found and name not in registered:
        raise ParameterError(f"the entry point {name!r} registers no command of that name")
    return found


def command(name: str, /, **params: Any) -> Forward:
    """The command called `name`, with these parameters."""
    return declaration_of(name)(**params)
