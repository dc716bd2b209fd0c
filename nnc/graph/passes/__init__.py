"""Graph-to-graph passes. Each takes nodes in order and returns new ones, in linear time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nnc.backends.base import Backend
from nnc.commands.fusion import chained, fused
from nnc.graph.passes.chains import chain
from nnc.graph.passes.epilogues import fuse
from nnc.graph.passes.folding import fixed_symbols, fold_batch_norm, fold_constants
from nnc.graph.passes.selection import in_mode, prune
from nnc.graph.passes.sharing import share_values
from nnc.graph.symbols import Node, Symbol

__all__ = ["fixed_symbols", "in_mode", "optimise", "prune"]


class Optimised(NamedTuple):
    folded: list[Node]
    """To evaluate ahead of all runs."""
    nodes: list[Node]
    replacements: dict[Symbol, Symbol]
    """For each symbol that is gone since another has its value, that one."""


def optimise(nodes: Sequence[Node], results: Sequence[Symbol], backend: Backend) -> Optimised:
    nodes, replacements = share_values(nodes)
    results = [replacements.get(symbol, symbol) for symbol in results]
    folded, nodes = fold_constants(fold_batch_norm(nodes, results), results)
    if backend.supports(fused):
        nodes = fuse(nodes, results)
    if backend.supports(chained):
        nodes = chain(nodes, results)
    return Optimised(folded, nodes, replacements)
