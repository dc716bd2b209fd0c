"""The straight-through estimator: a gradient passes a quantise and dequantise pair unchanged.

Rounding has a derivative of 0 nearly everywhere, which would stop all learning before it. Only
where a code saturates is the gradient 0, as it is for a clamp. That matters, since quantisers fold
a ReLU into the range of the codes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from nnc import cmd
from nnc.core.dtypes import DType
from nnc.core.tensor import Tensor
from nnc.ir.nodes import Node
from nnc.ir.values import Value
from nnc.ir.views import IDENTITY

T = TypeVar("T", Value, Tensor)
ENCODERS = (cmd.quantize, cmd.dynamic_quantize)


def bypassed(nodes: Sequence[Node]) -> list[Node]:
    """The nodes as gradients see them: a pair's `dequantize` is a view of what was quantised."""
    sources = {node.outputs[0]: node.inputs[0] for node in nodes if type(node[0]) in ENCODERS}

    def seen(node: Node) -> Node:
        x = sources.get(node.inputs[0]) if type(node.operation) is cmd.dequantize else None
        return Node(IDENTITY, (x,), node.outputs) if x and x.spec == node.results[0].spec else node

    return list(map(seen, nodes) if sources else nodes)


def unsaturated(apply: Callable[..., T], decoder: cmd.dequantize, x: T, y: T, scale: T) -> T:
    """Returns 1 where `y`, the rounded `x`, is within half a step of it, and else 0.

    `apply(command, *operands)` runs a command or adds its node.
    """
    ones = apply(cmd.datatype_conversion(DType.INT8), apply(cmd.equal(), y, y))
    step = apply(decoder.replace(bits=8, length=None), ones, scale)
    # The margin covers the rounding of `y` itself, which at 16 bits can come to half a step.
    reach = apply(cmd.scalar_mul(0.505 if y.dtype.itemsize > 2 else 1), apply(cmd.abs(), step))
    is_near = apply(cmd.less_equal(), apply(cmd.abs(), apply(cmd.sub(), x, y)), reach)
    return apply(cmd.datatype_conversion(y.dtype), is_near)
