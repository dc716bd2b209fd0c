"""Element-wise arithmetic, as formulas of the `map` primitive."""

from __future__ import annotations

from collections.abc import Sequence

from nnc import cmd
from nnc.backends.lowering.common.maps import (
    gradient_formulas,
    map_formula,
    map_gradient_formula,
    map_unbroadcast,
    unbroadcast,
)
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.lowering.registry import lowerings, self_adjoint
from nnc.backends.region import Region
from nnc.commands.framework.base import Forward
from nnc.core.dtypes import DType

_MOST_TERMS_IN_A_ROW = 32
# With up to this many factors, it is cheapest to multiply the other factors again for each
# gradient.
_FEW_FACTORS = 8

_UNARY = (
    *(cmd.ewexp, cmd.ewsqrt, cmd.ewlog, cmd.abs, cmd.reciprocal, cmd.erf),
    *(cmd.expm1, cmd.log1p),
)
_ROUNDING = (cmd.sign, cmd.floor, cmd.ceil, cmd.round)
_BINARY = (cmd.add, cmd.sub, cmd.mul, cmd.trunc_div, cmd.mod, cmd.pow, cmd.min, cmd.max)

lowerings.forward(*_UNARY, *_ROUNDING, *_BINARY)(map_formula)
self_adjoint(cmd.neg)(map_formula)
lowerings.backward(*_UNARY)(map_gradient_formula)
lowerings.backward(cmd.pow)(
    gradient_formulas(da=("base_gradient", "a", "b"), db=("exponent_gradient", "a", "b"))
)
lowerings.backward(cmd.ewdiv)(
    gradient_formulas(da=("divide", "b"), db=("divisor_gradient", "b", "y"))
)
lowerings.backward(cmd.max)(
    gradient_formulas(da=("max_gradient", "a", "b"), db=("max_gradient", "b", "a"))
)
# One operand is the minimum exactly where the other is the maximum.
lowerings.backward(cmd.min)(
    gradient_formulas(da=("max_gradient", "b", "a"), db=("max_gradient", "a", "b"))
)


@self_adjoint(cmd.scalar_mul)
def _scalar_mul(builder: Primitives, command: cmd.scalar_mul, x: Region, y: Region) -> None:
    builder.map("scale", y, [x], command.alpha)


@lowerings.backward(cmd.add, cmd.sub)
def _add_backward(
    builder: Primitives, command: Forward, dy: Region, da: Region | None, db: Region | None
) -> None:
    factors = (command.alpha, command.beta) if isinstance(command, cmd.add) else (1, -1)
    for gradient, factor in zip((da, db), factors, strict=True):
        if gradient:
            unbroadcast(builder, gradient, dy, factor)


@lowerings.backward(cmd.mul)
def _mul_backward(
    builder: Primitives,
    command: cmd.mul,
    dy: Region,
    a: Region,
    b: Region,
    da: Region | None,
    db: Region | None,
) -> None:
    for gradient, other in ((da, b), (db, a)):
        if gradient:
            unbroadcast(builder, gradient, dy, command.alpha, other)


def _multiply_pairs(builder: Primitives, y: Region, a: Region, b: Region, sign: int) -> None:
    """Emits the complex product `y = a·b`. A `sign` of -1 conjugates `b`."""
    parts = [region[..., first::2] for region in (y, a, b) for first in (0, 1)]
    builder.map("complex_product", parts[:2], parts[2:], sign)


@lowerings.forward(cmd.cmul)
def _cmul(builder: Primitives, command: Forward, a: Region, b: Region, y: Region) -> None:
    _multiply_pairs(builder, y, a, b, 1)


@lowerings.backward(cmd.cmul)
def _cmul_backward(
    builder: Primitives,
    command: Forward,
    dy: Region,
    a: Region,
    b: Region,
    da: Region | None,
    db: Region | None,
) -> None:
    for gradient, other in ((da, b), (db, a)):
        if gradient and gradient.shape == dy.shape:
            _multiply_pairs(builder, gradient, dy, other, -1)
        elif gradient:
            with builder.scope():
                terms = builder.like(dy, compute_dtype(dy.dtype))
                _multiply_pairs(builder, terms, dy, other, -1)
                unbroadcast(builder, gradient, terms)


def _fold(builder: Primitives, formula: str, model: Region, x: Sequence[Region]) -> Region:
    """Returns the sum or product of `x` in the compute dtype. It broadcasts to `model`."""
    if formula == "ewsum" and len(x) > _MOST_TERMS_IN_A_ROW:
        # Pairwise summation keeps the rounding error small.
        total = _fold(builder, formula, model, x[: len(x) // 2])
        with builder.scope():
            builder.map(formula, total, [total, _fold(builder, formula, model, x[len(x) // 2 :])])
        return total
    result, *rest = x
    total = builder.like(model, compute_dtype(model.dtype)) if rest else result
    for operand in rest:
        builder.map(formula, total, [result, operand])
        result = total
    return result


@lowerings.forward(cmd.ewsum, cmd.ewprod)
def sum_or_product(builder: Primitives, command: Forward, x: list[Region], y: Region) -> None:
    if len(x) == 1:
        builder.copy(y, x[0])
    else:
        builder.map(command.name, y, [_fold(builder, command.name, y, x[:-1]), x[-1]])


@lowerings.backward(cmd.ewsum)
def _ewsum_backward(
    builder: Primitives, command: Forward, dy: Region, dx: list[Region | None]
) -> None:
    for gradient in filter(None, dx):
        unbroadcast(builder, gradient, dy)


@lowerings.backward(cmd.ewprod)
def _ewprod_backward(
    builder: Primitives, command: Forward, dy: Region, x: list[Region], dx: list[Region | None]
) -> None:
    if len(x) > _FEW_FACTORS:
        # The product of all factors is kept as a mantissa, an exponent and two counts (see
        # shared/factor_formulas.h). Each gradient then divides its own factor out.
        whole = [builder.like(dy, WIDE) for _ in range(4)]
        one, zero = (builder.filled((), WIDE, value) for value in (1, 0))
        builder.map("with_factor", whole, [one, zero, zero, zero, dy])
        for factor in x:
            builder.map("with_factor", whole, [*whole, factor])
        for factor, gradient in zip(x, dx, strict=True):
            map_unbroadcast(builder, "without_factor", gradient, [*whole, factor])
        return
    for index, gradient in enumerate(dx):
        if gradient:
            with builder.scope():
                others = x[:index] + x[index + 1 :]
                product = _fold(builder, "ewprod", dy, others) if others else None
                unbroadcast(builder, gradient, dy, other=product)


@lowerings.forward(cmd.ewdiv)
def _ewdiv(builder: Primitives, command: Forward, a: Region | None, b: Region, y: Region) -> None:
    builder.map("divide" if a else "reciprocal", y, [a, b] if a else [b])


@lowerings.forward(cmd.clamp)
def _clamp(builder: Primitives, command: cmd.clamp, x: Region, y: Region) -> None:
    builder.map("clamp", y, [x], *command.bounds(x.dtype))


@lowerings.backward(cmd.clamp)
def _clamp_backward(
    builder: Primitives, command: cmd.clamp, dy: Region, x: Region, dx: Region
) -> None:
    builder.map("clamp_gradient", dx, [dy, x], *command.bounds(x.dtype))


def _selection(builder: Primitives, command: cmd.masked_fill, mask: Region, real: DType) -> Region:
    """Returns a mask of the elements to fill, in a dtype that keeps the computation in `real`."""
    if command.equals is None:
        fits = compute_dtype(real, mask.dtype) is real
        return mask if fits else builder.converted(mask, DType.BOOL)
    if (sought := command.sought(mask.dtype)) is None:
        return builder.filled((), DType.BOOL, False)
    return builder.mapped("equals_scalar", DType.BOOL, [mask], sought)


@lowerings.forward(cmd.masked_fill)
def _masked_fill(
    builder: Primitives, command: cmd.masked_fill, x: Region, mask: Region, y: Region
) -> None:
    selection = _selection(builder, command, mask, compute_dtype(x.dtype))
    value = bool(command.value) if x.dtype is DType.BOOL else command.value
    builder.map("masked_fill", y, [x, selection], value)


@lowerings.backward(cmd.masked_fill)
def _masked_fill_backward(
    builder: Primitives, command: cmd.masked_fill, dy: Region, mask: Region, dx: Region, dmask: None
) -> None:
    _masked_fill(builder, command.replace(value=0), dy, mask, dx)


@lowerings.backward(*_ROUNDING)
def _step_backward(builder: Primitives, command: Forward, dy: Region, dx: Region) -> None:
    builder.fill(dx, 0)


@lowerings.backward(cmd.mod)
def _mod_backward(
    builder: Primitives,
    command: cmd.mod,
    dy: Region,
    a: Region,
    b: Region,
    da: Region | None,
    db: Region | None,
) -> None:
    if da:
        unbroadcast(builder, da, dy)
    map_unbroadcast(builder, "modulus_gradient", db, [dy, a, b], command.fmod)
