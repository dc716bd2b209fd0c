"""The order in which the optimisation passes run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nnc.backends.base import Backend
from nnc.commands.fusion import (
    fused,
    fused_batch_norm,
    fused_elementwise,
    fused_horizontally,
    fused_mask,
    fused_norm,
    tied_embedding,
)
from nnc.commands.rotary import rotary_tables
from nnc.compiler.passes.batch_norm_folding import fold_batch_norm
from nnc.compiler.passes.bodies import (
    drop_dead_results,
    has_bodies,
    hoist_invariants,
    transform_bodies,
)
from nnc.compiler.passes.constant_folding import fold_constants
from nnc.compiler.passes.conversion_sinking import sink_conversions
from nnc.compiler.passes.cse import eliminate_common_subexpressions
from nnc.compiler.passes.dead_code import eliminate_dead_code
from nnc.compiler.passes.dequantize_fusion import fuse_dequantize
from nnc.compiler.passes.elementwise_fusion import fuse_elementwise
from nnc.compiler.passes.epilogue_fusion import fuse_epilogues
from nnc.compiler.passes.expansion_fusion import fuse_expansions
from nnc.compiler.passes.horizontal_fusion import fuse_horizontally
from nnc.compiler.passes.masks import simplify_masks
from nnc.compiler.passes.norm_fusion import fuse_batch_norms, fuse_norms
from nnc.compiler.passes.quantize_fusion import fuse_quantize
from nnc.compiler.passes.rotary_tables import hoist_rotary_tables
from nnc.compiler.passes.tied_embeddings import share_tied_embeddings
from nnc.ir.function import Function
from nnc.ir.nodes import Node
from nnc.ir.values import Value


class Optimised(NamedTuple):
    function: Function
    folded: Sequence[Node]
    """The nodes that depend on weights alone, to evaluate whenever those have changed."""
    replacements: Mapping[Value, Value]
    """Maps each value that CSE has removed to the one that took its place."""


def optimise(function: Function, backend: Backend) -> Optimised:
    if has_bodies(function):
        function = hoist_invariants(drop_dead_results(function))
    return _with_bodies_optimised(function, backend)


def _with_bodies_optimised(function: Function, backend: Backend) -> Optimised:
    inner: list[Node] = []

    def optimise_body(body: Function) -> Function:
        optimised = _with_bodies_optimised(body, backend)
        inner.extend(optimised.folded)
        return optimised.function

    if has_bodies(function):
        function = eliminate_dead_code(transform_bodies(function, optimise_body))
    outer = _apply_passes(function, backend)
    return outer._replace(folded=[*outer.folded, *inner])


def _apply_passes(function: Function, backend: Backend) -> Optimised:
    function, replacements = eliminate_common_subexpressions(function)
    if backend.supports(rotary_tables):
        function = hoist_rotary_tables(function)
    if backend.supports(fused_mask):
        function = simplify_masks(function)
    function = fold_batch_norm(function)
    if backend.supports(fused):
        function = sink_conversions(function, backend.multiplies_bfloat16)
    function = fuse_dequantize(function, backend)
    function, folded = fold_constants(function)
    function = fuse_quantize(function)
    if backend.supports(fused):
        function = fuse_expansions(fuse_epilogues(function))
    if backend.supports(fused_norm):
        function = fuse_norms(function)
    if backend.supports(fused_batch_norm):
        function = fuse_batch_norms(function)
    if backend.supports(tied_embedding):
        function = share_tied_embeddings(function)
    if backend.supports(fused_elementwise):
        function = fuse_elementwise(function)
    if backend.supports(fused_horizontally):
        function = fuse_horizontally(function)
    return Optimised(function, folded, replacements)


def in_mode(function: Function, training: bool) -> Function:
    """Puts the commands that have `training=None`, such as dropout, into the given mode."""
    return function.with_nodes(
        Node(operation.in_mode(training), inputs, outputs)
        for operation, inputs, outputs in function.nodes
    )
