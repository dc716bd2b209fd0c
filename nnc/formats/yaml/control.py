"""Reads branches and loops, whose bodies are blocks.

Each of a node's blocks gets the node's `in` as its inputs. In a loop, the body's outputs become the
first of those in the next round, as they do with `repeat`, and its `collect` is stacked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnc.core import shapes
from nnc.core.errors import Error, OperandError
from nnc.formats.yaml.blocks import BlockCall, ControlCall, listed, output_count
from nnc.formats.yaml.document import Entry, Map
from nnc.formats.yaml.syntax import computed
from nnc.ir import bodies
from nnc.ir.builder import Builder
from nnc.ir.symbols import Symbol
from nnc.ir.varying_shapes import Varying


class Context(NamedTuple):
    """What the reader offers at the place of a node."""

    graph: Builder
    symbol: Callable[[Entry], Symbol]
    build: Callable[[BlockCall, list[Symbol]], tuple[list[Symbol], list[Symbol]]]
    """Adds the nodes of a block, and returns its outputs and what it collects."""


def add_control(
    call: ControlCall, inputs: list[Symbol], out: Sequence[Any] | None, context: Context
) -> list[Symbol]:
    add = _add_branches if call.kind in ("cond", "case") else _add_loop
    try:
        return add(call, inputs, out, context)
    except Error as error:
        is_located = str(error).startswith(f"{call.node.mark.name}:")
        raise (error if is_located else error.within(call.node.place)) from None


def _add_branches(
    call: ControlCall, inputs: list[Symbol], out: Sequence[Any] | None, context: Context
) -> list[Symbol]:
    def branch(block: BlockCall) -> bodies.Build:
        return lambda _: _without_collect(block, inputs, context)

    node, index = call.node, context.symbol(call.node[call.kind])
    first, *others = call.blocks["then" if call.kind == "cond" else "branches"]
    # Where no block is given, the inputs pass through, as they do for a block that is skipped.
    passed = inputs[: output_count(first.bodies[0])]
    if call.kind == "cond":
        otherwise = branch(call.blocks["else"][0]) if "else" in call.blocks else lambda _: passed
        return bodies.add_cond(context.graph, index, branch(first), otherwise, out, _shapes(node))
    default: Any = None if "negative" in node else passed
    if "negative" in call.blocks:
        default = branch(call.blocks["negative"][0])
    return bodies.add_case(
        context.graph, index, list(map(branch, (first, *others))), default, out, _shapes(node)
    )


def _add_loop(
    call: ControlCall, inputs: list[Symbol], out: Sequence[Any] | None, context: Context
) -> list[Symbol]:
    node, is_while = call.node, call.kind == "while"
    (block,) = call.blocks["do" if is_while else "scan"]
    if (count := output_count(block.bodies[0])) > len(inputs):
        message = f"the body has {count} outputs to carry, but the node has {len(inputs)} inputs"
        raise node.error(message, OperandError)
    fixed = inputs[count:]

    def body(arguments: list[Symbol]) -> list[Symbol]:
        outputs, rows = context.build(block, [*arguments[:count], *fixed, *arguments[count:]])
        return [*outputs, *rows]

    def test(arguments: list[Symbol]) -> list[Symbol]:
        return _without_collect(call.blocks["while"][0], [*arguments, *fixed], context)

    length = None
    if not (entry := node.get("max_rounds" if is_while else "length")).is_null:
        with entry.locate_errors():
            (length,) = shapes.as_shape([computed(entry.value)])
    return bodies.add_loop(
        context.graph,
        body,
        inputs[:count],
        [context.symbol(each) for each in listed(node.get("over"))],
        test=test if is_while else None,
        limit=context.symbol(node["limit"]) if "limit" in node else None,
        length=length,
        is_reversed=node.get("reverse", "false").flag(),
        out=out,
        varying=_shapes(node),
        rounds=node["rounds"].name() if "rounds" in node else None,
    )


def _shapes(node: Map) -> Varying:
    if "shapes" not in node:
        return False
    with node["shapes"].locate_errors():
        return [
            shapes.as_shape([computed(size.value) for size in shape.as_list()])
            for shape in node["shapes"].as_list()
        ]


def _without_collect(block: BlockCall, inputs: list[Symbol], context: Context) -> list[Symbol]:
    outputs, collected = context.build(block, inputs)
    if collected:
        raise block.bodies[0].sections["collect"].error("only the body of a loop can collect")
    return outputs
