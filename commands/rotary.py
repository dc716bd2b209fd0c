"""Rotary position embeddings (RoPE)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from nnc.commands.framework import rules
from nnc.commands.framework.base import Forward, Specs
from nnc.commands.framework.parameters import Flag, Positive, integer, margin, optional, or_size
from nnc.commands.framework.registry import register
from nnc.core import shapes
from nnc.core.dims import Size
from nnc.core.dtypes import INDICES, DType
from nnc.core.errors import DTypeError, OperandError, ParameterError, ShapeError
from nnc.core.shapes import Shape, Spec, format_shape

__all__ = ["rotary_embedding"]


@register
class rotary_embedding(Forward):
    """Rotates pairs of features by angles that grow with their position (RoPE).

    `x` is `[B, H, L, D]`, or any `[..., L, D]`. Its first `R = rotary_dim` features, by default all
    `D`, form pairs: `i` with `i + R/2`, or `2i` with `2i + 1` if `interleaved`. The rest is copied.
    A pair `(a, b)` becomes `(a·cos - b·sin, b·cos + a·sin)`. The angles come from one of these:

    - By default, element `l` is at position `p = offset + l`, where pair `i` has the angle
      `p·base^(-2i/R)`, computed in float64. In a graph, `offset` may use named dimensions.
    - Integer `positions`, which broadcast to `[B, L]`, give each `p`.
    - The tables `cos` and `sin` broadcast to `[B, H, L, R/2]`, with an entry for each pair, or to
      `[B, H, L, R]`, with one for each feature. They may be float32 where `x` has 16 bits.
    """

    base: Positive = 10000
    offset: Annotated[Any, or_size(integer)] = 0
    interleaved: Flag = False
    rotary_dim: Annotated[int | None, optional(margin)] = None
    inputs = "x, positions?, cos?, sin?"
    backward_reads = "dy, x, positions?, cos?, sin?"
    no_gradient = "positions"
    in_place = "y=x, dx=dy"
    flops_per_element = 3

    def check_parameters(self) -> None:
        if (self.rotary_dim or 0) % 2:
            raise ParameterError(f"rotary_dim must be even, found {self.rotary_dim}", "rotary_dim")

    def infer(self, x: Spec, positions: Spec | None, cos: Spec | None, sin: Spec | None) -> Spec:
        rules.common_dtype(x=x)
        if x.rank < 2:
            raise ShapeError(f"x must be [..., length, depth], found {format_shape(x.shape)}")
        self._check_depth(x.shape[-1])
        if (cos is None) != (sin is None):
            raise OperandError("cos and sin must be given together")
        sources = {"offset": self.offset != 0, "positions": positions, "cos and sin": cos}
        if len(given := [name for name, source in sources.items() if source]) > 1:
            raise OperandError(f"give either {given[0]} or {given[1]}, not both")
        if positions:
            rules.common_dtype(INDICES, positions=positions)
            tokens = (*x.shape[:-2][:1], x.shape[-2])
            if not shapes.broadcasts_to(positions.shape, tokens):
                found = format_shape(positions.shape)
                raise ShapeError(
                    f"positions must broadcast to {format_shape(tokens)}, found {found}"
                )
        if cos and sin:
            self._check_tables(x, cos, sin)
        return x

    def _check_depth(self, depth: Size) -> None:
        if not isinstance(depth, int):
            return
        if self.rotary_dim is None and depth % 2:
            raise ShapeError(f"the depth of x must be even, found {depth}")
        if (self.rotary_dim or 0) > depth:
            raise ShapeError(f"rotary_dim {self.rotary_dim} exceeds the depth of x, {depth}")

    def _check_tables(self, x: Spec, cos: Spec, sin: Spec) -> None:
        if cos.dtype not in (x.dtype, table_dtype(x.dtype)):
            raise DTypeError(f"cos must be {x.dtype} like x, found {cos.dtype}")
        rules.require_spec("sin", sin, cos)
        width = self.width(x.shape[-1])
        fits = [(*x.shape[:-1], width // 2), (*x.shape[:-1], width)]
        if not cos.rank or not any(shapes.broadcasts_to(cos.shape, shape) for shape in fits):
            wanted = " or ".join(map(format_shape, fits))
            raise ShapeError(f"cos must broadcast to {wanted}, found {format_shape(cos.shape)}")

    def width(self, depth: Any) -> Any:
        """How many of `depth` features are rotated."""
        return depth if self.rotary_dim is None else self.rotary_dim

    def halves(self, width: int) -> tuple[slice, slice]:
        """Where the first and the second features of all pairs lie."""
        if self.interleaved:
            return slice(0, width, 2), slice(1, width, 2)
        return slice(0, width // 2), slice(width // 2, width)

    def table_shape(self, x: Shape, positions: Shape) -> Shape:
        """The shape of tables that have a row for each of `positions`, and broadcast to `x`."""
        heads = (1,) * (len(x) - 3) if len(positions) == 2 else ()
        return (*positions[:-1], *heads, *positions[-1:], self.width(x[-1]) // 2)


class rotary_tables(Forward):
    """The `cos` and `sin` that `rotary_embedding` computes, for all layers of a graph to share.

    The caller gives the outputs, with the shape of `rotary_embedding.table_shape`.
    """

    base: Positive
    inputs = "positions"
    outputs = "cos, sin"

    def infer(self, positions: Spec) -> Specs:
        return None, None

    def count_flops(self, known: Mapping[str, Any]) -> int:
        return int(3 * known["cos"].size)


def table_dtype(dtype: DType) -> DType:
    """16-bit sines would be less accurate than the arithmetic that uses them."""
    return DType.FLOAT64 if dtype is DType.FLOAT64 else DType.FLOAT32
