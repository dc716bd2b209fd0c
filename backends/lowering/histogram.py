"""Histograms, as partial counts that a reduction adds up."""

from __future__ import annotations

import math

from nnc import cmd
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings
from nnc.backends.region import Region
from nnc.core.dtypes import DType

# Each part clears and adds up cells of its own. It needs this many values for each cell, so that
# counting outweighs that overhead.
_VALUES_PER_CELL = 8
_FEWEST_VALUES = 1024


def _require_increasing(builder: Primitives, edges: Region) -> None:
    rises = builder.scratch((edges.size - 1,), WIDE)
    builder.for_each("find_rises", WIDE, "nnc_bare_items", {}, rises.size, 1, rises, edges)
    builder.require_range("edges", rises, 1, 2, "increase by steps above 0")


@lowerings.forward(cmd.histogram)
def _histogram(
    builder: Primitives,
    command: cmd.histogram,
    x: Region,
    edges: Region | None,
    counts: Region,
    stats: Region | None,
) -> None:
    if edges:
        edges = builder.dense_input(edges, WIDE)
        _require_increasing(builder, edges)
    real, cells = compute_dtype(x.dtype), counts.size
    values = builder.dense_input(x, real, x.layout.order)
    share = max(_VALUES_PER_CELL * cells, _FEWEST_VALUES)
    parts = max(x.size // share, 1)
    partial = builder.scratch((parts, cells), DType.INT64)
    fields = {
        "size": x.size,
        "run": builder.run_length,
        "cells": cells,
        **dict(zip(("min", "max"), command.bounds, strict=True)),
        "log_rate": math.log(command.rate) if command.mode == "log" else 0,
    }
    builder.for_each(
        "count_values", real, "nnc_histogram", fields, parts, share, partial, values, edges
    )
    builder.reduce("sum", counts[None], partial)
    if stats:
        for index, reducer in enumerate(("min", "max", "sum", "squares")):
            builder.reduce(reducer, stats[(index, *[None] * x.rank)], values)
