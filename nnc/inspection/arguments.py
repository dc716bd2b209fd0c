"""Checks and completes the tools' arguments: a graph or plan, sizes of dimensions, and inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnc.commands.framework.parameters import between, checked, integer
from nnc.core import dims
from nnc.core.creation import full, tensor
from nnc.core.errors import BoundsError, GraphError, ParameterError, ShapeError, brief, suggestion
from nnc.core.shapes import MAX_ELEMENTS, Spec, concrete
from nnc.core.tensor import Tensor
from nnc.graph.graph import Graph
from nnc.graph.plan import Plan
from nnc.ir.dimensions import definitions
from nnc.runtime.states import initial_sizes

# The errors that a graph can raise when its dimensions get unsuitable sizes.
SIZE_ERRORS = (ShapeError, BoundsError, ParameterError)


def as_plan(subject: object, optimize: bool) -> Plan:
    if not isinstance(subject, Graph | Plan):
        raise GraphError(f"expected a graph or a plan, found {brief(subject)}")
    return subject.compile(optimize=optimize) if isinstance(subject, Graph) else subject


def known_sizes(
    plan: Plan, inputs: Mapping[str, Any] | None, sizes: Mapping[str, int] | None
) -> dict[str, int]:
    """Combines the stated `sizes` with those of `inputs`, which must agree."""
    known, names = {}, plan.dimensions
    for name, size in _mapping("sizes", sizes).items():
        if name not in names:
            owner = "input or state" if plan.executor.states else "input"
            raise ShapeError(f"no {owner} has a dimension {brief(name)}{suggestion(name, names)}")
        known[name] = checked(f"the size of {name!r}", size, between(0, MAX_ELEMENTS, integer))
    for name, value in _mapping("inputs", inputs).items():
        if name not in plan.inputs:
            raise GraphError(f"unknown input {brief(name)}{suggestion(name, plan.inputs)}")
        shape = value.shape if hasattr(value, "shape") else tensor(value).shape
        for declared, size in zip(plan.inputs[name].shape, shape, strict=False):
            if not isinstance(declared, int) and known.setdefault(str(declared), size) != size:
                raise ShapeError(
                    f"dimension {str(declared)!r} is {known[str(declared)]}, "
                    f"but {size} in input {name!r}"
                )
    return known


def with_default_sizes(plan: Plan, sizes: Mapping[str, int]) -> dict[str, int]:
    """Completes `sizes` with those of a new session's states, and with 1 for all others."""
    of_inputs = dims.names(tuple(symbol.shape for symbol in plan.inputs.values()))
    of_inputs = of_inputs.union(definitions(plan.graph.nodes))
    known = {**dict.fromkeys(of_inputs, 1), **initial_sizes(plan.executor.states), **sizes}
    return {name: known.get(name, 0) for name in plan.dimensions}


def format_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def with_sizes(spec: Spec, sizes: Mapping[str, dims.Size]) -> Spec:
    return Spec(tuple(dims.evaluate(size, sizes) for size in spec.shape), spec.dtype)


def dummy_input(spec: Spec) -> Tensor:
    """Returns values that most commands accept: floats between 0 and 1, and otherwise ones."""
    ones = full(concrete(spec.shape), 1, spec.dtype)
    if not spec.dtype.is_float:
        return ones
    return tensor(np.random.default_rng(0).random(ones.shape, np.float32), spec.dtype)


def _mapping(what: str, value: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise GraphError(f"{what} must be a mapping from names, found {brief(value)}")
    return value or {}
