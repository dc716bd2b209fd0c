"""Element-wise commands."""

from __future__ import annotations

from collections.abc import Sequence

from nnc import cmd
from nnc.backends.lowering.backend import formula_of, lowerings
from nnc.backends.lowering.primitives import WIDE, Primitives, compute_dtype
from nnc.backends.region import Region
from nnc.commands.framework.base import Forward
from nnc.core.dtypes import DType

_MOST_TERMS_IN_A_ROW = 32
# Up to here it is cheapest to multiply all the other factors anew for each gradient.
_FEW_FACTORS = 8
_ROUTINE_UNARY = (
    *(cmd.ewexp, cmd.ewsqrt, cmd.ewlog),
    *(cmd.relu, cmd.leaky_relu, cmd.sigmoid, cmd.tanh, cmd.swish, cmd.gelu),
    *(cmd.hard_sigmoid, cmd.hard_swish, cmd.elu, cmd.softplus, cmd.mish),
    *(cmd.abs, cmd.reciprocal, cmd.erf, cmd.sin, cmd.cos, cmd.tan, cmd.atan),
)
_ROUTINE_FORWARD = (
    *(cmd.add, cmd.sub, cmd.mul, cmd.trunc_div, cmd.mod, cmd.pow, cmd.min, cmd.max, cmd.prelu),
    *(cmd.neg, cmd.sign, cmd.floor, cmd.ceil, cmd.round),
    *(cmd.isinf, cmd.equal, cmd.not_equal, cmd.less, cmd.less_equal, cmd.where),
)


@lowerings.forward(*_ROUTINE_FORWARD, *_ROUTINE_UNARY)
def _formula(builder: Primitives, command: Forward, y: Region, **inputs: Region) -> None:
    formula, scalars = formula_of(command)
    builder.map(formula, y, list(inputs.values()), *scalars)


@lowerings.backward(*_ROUTINE_UNARY)
def _formula_gradient(builder: Primitives, command: Forward, dx: Region, **inputs: Region) -> None:
    formula, scalars = formula_of(command)
    builder.map(f"{formula}_gradient", dx, list(inputs.values()), *scalars)


@lowerings.forward(cmd.scalar_mul)
def _scalar_mul(builder: Primitives, command: cmd.scalar_mul, x: Region, y: Region) -> None:
    builder.map("scale", y, [x], command.alpha)


@lowerings.backward(cmd.scalar_mul)
def _scalar_mul_backward(
    builder: Primitives, command: cmd.scalar_mul, dy: Region, dx: Region
) -> None:
    builder.map("scale", dx, [dy], command.alpha)


@lowerings.backward(cmd.add)
def _add_backward(
    builder: Primitives, command: cmd.add, dy: Region, da: Region | None, db: Region | None
) -> None:
    for gradient, factor in ((da, command.alpha), (db, command.beta)):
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


def unbroadcast(
    builder: Primitives,
    gradient: Region,
    dy: Region,
    factor: float = 1,
    other: Region | None = None,
) -> None:
    """`factor·dy·other`, summed over the axes along which `gradient`'s input was broadcast."""
    gradient = gradient.reshape((1,) * (dy.rank - gradient.rank) + gradient.shape)
    if gradient.shape == dy.shape:
        builder.map("mul" if other else "scale", gradient, [dy, other] if other else [dy], factor)
        return
    total = gradient if factor == 1 else builder.like(gradient, compute_dtype(dy.dtype))
    builder.reduce("products" if other else "sum", total, dy, y=other)
    if total is not gradient:
        builder.map("scale", gradient, [total], factor)


def map_unbroadcast(
    builder: Primitives,
    formula: str,
    gradient: Region | None,
    inputs: Sequence[Region],
    *scalars: float,
) -> None:
    """As `unbroadcast`, of a formula whose first input is `dy`, if the gradient is wanted."""
    dy = inputs[0]
    if gradient and gradient.shape == dy.shape:
        builder.map(formula, gradient, inputs, *scalars)
    elif gradient:
        with builder.scope():
            terms = builder.mapped(formula, compute_dtype(dy.dtype), inputs, *scalars)
            unbroadcast(builder, gradient, terms)


def _multiply_pairs(builder: Primitives, y: Region, a: Region, b: Region, sign: int) -> None:
    """`y = a·b`, where a `sign` of -1 conjugates `b`."""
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


def _folded(builder: Primitives, formula: str, model: Region, x: Sequence[Region]) -> Region:
    """The sum or product of `x`, unrounded. It broadcasts to the shape of `model`."""
    if formula == "ewsum" and len(x) > _MOST_TERMS_IN_A_ROW:
        # Pairwise summation, which does not drift.
        total = _folded(builder, formula, model, x[: len(x) // 2])
        with builder.scope():
            builder.map(formula, total, [total, _folded(builder, formula, model, x[len(x) // 2 :])])
        return total
    result, *rest = x
    total = builder.like(model, compute_dtype(model.dtype)) if rest else result
    for operand in rest:
        builder.map(formula, total, [result, operand])
        result = total
    return result


@lowerings.forward(cmd.ewsum, cmd.ewprod)
def _fold(builder: Primitives, command: Forward, x: list[Region], y: Region) -> None:
    if len(x) == 1:
        builder.copy(y, x[0])
    else:
        builder.map(command.name, y, [_folded(builder, command.name, y, x[:-1]), x[-1]])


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
        # The mantissa, the exponent and the two counts of shared/factor_formulas.h.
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
                product = _folded(builder, "ewprod", dy, others) if others else None
                unbroadcast(builder, gradient, dy, other=product)


@lowerings.forward(cmd.ewdiv)
def _ewdiv(builder: Primitives, command: Forward, a: Region | None, b: Region, y: Region) -> None:
    builder.map("divide" if a else "reciprocal", y, [a, b] if a else [b])


@lowerings.backward(cmd.ewdiv)
def _ewdiv_backward(
    builder: Primitives,
    command: Forward,
    dy: Region,
    b: Region,
    y: Region,
    da: Region | None,
    db: Region | None,
) -> None:
    map_unbroadcast(builder, "divide", da, [dy, b])
    map_unbroadcast(builder, "divisor_gradient", db, [dy, b, y])


@lowerings.backward(cmd.min, cmd.max)
def _extreme_backward(
    builder: Primitives,
    command: Forward,
    dy: Region,
    a: Region,
    b: Region,
    da: Region | None,
    db: Region | None,
) -> None:
    # One side is the least just where the other is the greatest.
    first, second = (a, b) if isinstance(command, cmd.max) else (b, a)
    map_unbroadcast(builder, "max_gradient", da, [dy, first, second])
    map_unbroadcast(builder, "max_gradient", db, [dy, second, first])


@lowerings.forward(cmd.clamp)
def _clamp(builder: Primitives, command: cmd.clamp, x: Region, y: Region) -> None:
    builder.map("clamp", y, [x], *command.bounds(x.dtype))


@lowerings.backward(cmd.clamp)
def _clamp_backward(
    builder: Primitives, command: cmd.clamp, dy: Region, x: Region, dx: Region
) -> None:
    builder.map("clamp_gradient", dx, [dy, x], *command.bounds(x.dtype))


def _selection(builder: Primitives, command: cmd.masked_fill, mask: Region, real: DType) -> Region:
    """What is nonzero where `masked_fill` fills, in a dtype that leaves the data in `real`."""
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
