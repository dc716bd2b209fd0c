"""Finds the ranges of activations, by running a function on sample inputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from nnc import cmd
from nnc.core.dtypes import DType
from nnc.core.errors import GraphError, ParameterError, brief, error_context
from nnc.graph.graph import Graph
from nnc.ir.emitter import Emitter, NameSupply
from nnc.ir.function import Function
from nnc.ir.values import Value


def find_ranges(
    function: Function, values: Collection[Value], feeds: Iterable[Mapping[str, Any]]
) -> dict[Value, tuple[float, float]]:
    """Returns the least and the greatest number in each value, and includes 0 in that range.

    Each feed runs as in a new session.
    """
    emitter, ends = Emitter(function.nodes, NameSupply(function.values)), {}
    for value in values:
        extremes = (emitter.apply(each(), value) for each in (cmd.reduce_min, cmd.reduce_max))
        ends[value] = [emitter.apply(cmd.datatype_conversion(DType.FLOAT32), x) for x in extremes]
    outputs = [end for pair in ends.values() for end in pair] or function.outputs.values()
    plan = Graph.from_function(function.with_nodes(emitter.nodes).returning(*outputs)).compile()
    ranges, is_empty = dict.fromkeys(values, (0.0, 0.0)), True
    for count, feed in enumerate(feeds, 1):
        with error_context(f"calibration feed {count}"):
            if not isinstance(feed, Mapping):
                raise ParameterError(
                    f"it must map the inputs' names to arrays, found {brief(feed)}"
                )
            if feed and all(0 in getattr(x, "shape", ()) for x in feed.values()):
                continue
            found, is_empty = plan.run(feed), False
            for value, pair in ends.items():
                low, high = (float(found[end.name].item()) for end in pair)
                if not (math.isfinite(low) and math.isfinite(high)):
                    raise GraphError(f"with it, {value.name!r} holds NaN or an infinity")
                ranges[value] = min(ranges[value][0], low), max(ranges[value][1], high)
    if is_empty:
        raise ParameterError("calibration is empty: give at least one sample", "calibration")
    return ranges
