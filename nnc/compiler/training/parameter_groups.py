"""Chooses parameters by pattern, and assigns each to an optimiser."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

from nnc.commands.optimizers import Optimizer
from nnc.core.errors import GraphError, ParameterError, brief, suggestion
from nnc.ir.values import Value

Groups: TypeAlias = Mapping[str, Optimizer | None]
"""An optimiser for each pattern. None freezes what its pattern matches."""
Optimizers: TypeAlias = Optimizer | Groups
Names: TypeAlias = Mapping[Value, Collection[str]]
"""The names by which patterns may choose each value."""


def matches(pattern: str, names: Iterable[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)


def with_aliases(values: Iterable[Value]) -> dict[Value, tuple[str, ...]]:
    return {v: (v.name, *(v.variable.aliases if v.variable else ())) for v in values}


def matching(pattern: object, candidates: Names, kind: str = "parameter") -> list[Value]:
    """Returns the candidates that `pattern` matches. To match none is an error."""
    if not isinstance(pattern, str):
        raise GraphError(f"a pattern must be text, found {brief(pattern)}")
    if not (found := [value for value, names in candidates.items() if matches(pattern, names)]):
        known = [name for names in candidates.values() for name in names]
        raise GraphError(f"no {kind} matches {pattern!r}{suggestion(pattern, known)}")
    return found


def checked_optimizers(given: object) -> Optimizers:
    """Returns one optimiser as it is, and a copy of a mapping."""
    if isinstance(given, Optimizer):
        return given
    entries = list(given.values()) if isinstance(given, Mapping) else [given]
    wrong = [each for each in entries if not isinstance(each, Optimizer | None)]
    if not isinstance(given, Mapping) or wrong or not any(entries):
        raise ParameterError(
            "expected an optimiser, such as cmd.adamw(), or a mapping from patterns to optimisers, "
            f"found {brief(wrong[0] if wrong else given)}",
            "optimizer",
        )
    return dict(given)


def first_optimizer(optimizers: Optimizers) -> Optimizer:
    """The optimiser whose learning rate is reported."""
    if isinstance(optimizers, Optimizer):
        return optimizers
    return next(filter(None, optimizers.values()))


def assigned(optimizers: Optimizers, parameters: Iterable[Value]) -> dict[Value, Optimizer | None]:
    """Maps each parameter that some pattern matches to the entry of the first such pattern."""
    if isinstance(optimizers, Optimizer):
        return dict.fromkeys(parameters, optimizers)
    candidates = with_aliases(parameters)
    found: dict[Value, Optimizer | None] = {}
    for pattern, optimizer in optimizers.items():
        for parameter in matching(pattern, candidates):
            found.setdefault(parameter, optimizer)
    return found
