"""Gives fresh dimensions to the axes whose sizes differ between branches, or between rounds.

An axis varies by itself if its size comes from a dimension that a body computes. Any other
difference is a mistake, unless the caller has asked for varying shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any, TypeAlias

from nnc.commands import creation
from nnc.commands.dimensions import dimension
from nnc.core import dims, shapes
from nnc.core.dims import Dim, Size
from nnc.core.errors import ShapeError
from nnc.core.shapes import Shape, Spec
from nnc.ir.builder import Builder
from nnc.ir.control import Case, ControlFlow, OpenBody
from nnc.ir.symbols import Symbol
from nnc.ir.values import Value

# False or True, or the shapes themselves, in which a name that the graph lacks is a fresh one.
Varying: TypeAlias = bool | Sequence[Shape]
# The number of a carried value or of a result, and one of its axes.
_Axis: TypeAlias = tuple[int, int]


class _TraceAgainError(Exception):
    """Takes back the trace of a loop's body, whose arguments have proved too narrow."""


def branch_results(
    graph: Builder, bodies: Sequence[OpenBody], outer: Set[str], varying: Varying
) -> dict[str, Any]:
    """The parameters `results` and `fresh` of a case. `outer` has the names from before it."""
    specs = [value.spec for value in bodies[-1].results]
    if not isinstance(varying, bool):
        specs, fresh = _declared(graph, specs, varying)
        return {"results": tuple(specs), "fresh": fresh}
    if any([x.ndim for x in body.results] != [x.rank for x in specs] for body in bodies):
        return {}  # the case itself says what is wrong
    groups = {}
    for position, axis in _axes(specs):
        sizes = tuple(body.results[position].shape[axis] for body in bodies)
        if dims.names(sizes) - outer or (varying and len(set(sizes)) > 1):
            groups[position, axis] = sizes
    specs, fresh = _widened(graph, specs, groups)
    return {"results": tuple(specs), "fresh": fresh} if fresh else {}


def trace_loop(
    graph: Builder,
    trace: Callable[[Sequence[Spec]], list[OpenBody]],
    initial: Sequence[Spec],
    varying: Varying,
) -> tuple[list[OpenBody], tuple[str, ...]]:
    """Traces a loop's bodies for carried values that fit every round. Also returns the new names.

    Axes share a name for as long as they start and grow alike, as those of a KV cache do. Each
    trace can only add axes or split such groups, so a few traces settle it.
    """
    if not isinstance(varying, bool):
        specs, fresh = _declared(graph, initial, varying)
        return trace(specs), fresh
    outer = set(graph.dimensions)
    groups: dict[_Axis, Hashable] = {}
    while True:
        try:
            with graph.all_or_nothing():
                specs, fresh = _widened(graph, initial, groups)
                bodies, found = trace(specs), {}
                for position, axis in _axes(specs):
                    results = bodies[0].results[position : position + 1]
                    if not results or results[0].ndim != specs[position].rank:
                        return bodies, fresh  # the loop itself says what is wrong
                    old, new = specs[position].shape[axis], results[0].shape[axis]
                    if dims.names((old, new)) - outer or (varying and old != new):
                        found[position, axis] = old, new
                if len(found) == len(groups) and len(set(found.values())) == len(fresh):
                    return bodies, fresh
                groups = dict(found)
                raise _TraceAgainError
        except _TraceAgainError:
            continue


def with_named_sizes(graph: Builder, row: Symbol, outer: Set[str]) -> Symbol:
    """Gives a name to each size of a stack's row that the body computes.

    Outside, such a size can only be read off the stack, which does not reveal its terms.
    """

    def named(size: Size) -> Size:
        if dims.names(size) <= outer or dims.is_name(str(size)):
            return size
        number = graph.add(creation.set(size), [], {"shape": (), "dtype": "int64"})
        graph.add(dimension(name := graph.unused_dimension("size")), [number])
        return graph.dimensions[name]

    shape = tuple(map(named, row.spec.shape))
    return row if shape == row.spec.shape else row.reshape(shape)


def with_new_names(graph: Builder, operation: ControlFlow) -> dict[str, Size]:
    """Names for the fresh dimensions of a node that is copied into `graph`."""
    return {name: graph.new_dimension(graph.unused_dimension(name)) for name in operation.fresh}


def renamed(operation: Any, sizes: Mapping[str, Size]) -> Any:
    """Does what `sized` does, and also renames the dimensions that `operation` defines."""
    if isinstance(operation, dimension):
        return dimension(str(sizes[operation.called]))
    if not isinstance(operation, ControlFlow):
        return operation.sized(sizes)

    def resized(spec: Spec) -> Spec:
        return Spec(dims.substitute(spec.shape, sizes), spec.dtype)

    bodies = (
        body.with_nodes(n._replace(operation=renamed(n.operation, sizes)) for n in body.nodes)
        for body in operation.bodies
    )
    changes = {name: dims.substitute(value, sizes) for name, value in operation.settings.items()}
    changes["fresh"] = tuple(str(sizes[name]) for name in operation.fresh)
    changes["bodies"] = tuple(
        body.clone(lambda v: Value(v.name, resized(v.spec), v.kind)) for body in bodies
    )
    if isinstance(operation, Case):
        changes["results"] = tuple(map(resized, operation.results))
    return operation.replace(**changes)


def _axes(specs: Sequence[Spec]) -> list[_Axis]:
    return [(position, axis) for position, spec in enumerate(specs) for axis in range(spec.rank)]


def _widened(
    graph: Builder, specs: Sequence[Spec], groups: Mapping[_Axis, Hashable]
) -> tuple[list[Spec], tuple[str, ...]]:
    """Gives each group of axes a new dimension."""
    names = {
        key: graph.new_dimension(graph.unused_dimension("varying"))
        for key in dict.fromkeys(groups.values())
    }
    wider = list(specs)
    for (position, axis), key in groups.items():
        shape, dtype = wider[position]
        wider[position] = Spec(shapes.with_size(shape, axis, names[key]), dtype)
    return wider, tuple(map(str, names.values()))


def _declared(
    graph: Builder, specs: Sequence[Spec], declared: Sequence[Shape]
) -> tuple[list[Spec], tuple[str, ...]]:
    if len(declared) != len(specs):
        raise ShapeError(f"expected {len(specs)} shapes, found {len(declared)}")
    named = (str(size) for shape in declared for size in shape if isinstance(size, Dim))
    fresh = [n for n in dict.fromkeys(named) if dims.is_name(n) and n not in graph.dimensions]
    for name in fresh:
        graph.new_dimension(name)
    known = dims.substitute(tuple(declared), graph.dimensions)
    return [Spec(shape, x.dtype) for shape, x in zip(known, specs, strict=True)], tuple(fresh)
