"""Functions that create a tensor, or a symbol where a size is named."""

# mypy: disable-error-code="no-any-return, overload-overlap"

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, cast, overload

from nnc import cmd
from nnc.commands.framework import rules
from nnc.commands.framework.base import Command
from nnc.commands.framework.parameters import checked, finite
from nnc.core import creation, dims, shapes
from nnc.core.creation import Order
from nnc.core.dims import Dim, Size
from nnc.core.dtypes import DType, DTypeLike, as_dtype
from nnc.core.errors import DTypeError, ParameterError, brief
from nnc.core.shapes import Spec
from nnc.core.tensor import Tensor
from nnc.expressions.dispatch import apply, graph_for
from nnc.expressions.promotion import result_type
from nnc.expressions.signatures import Input, R, operand, public
from nnc.ir.symbols import Symbol

Sizes: TypeAlias = int | Dim | Sequence[int | Dim]
P = ParamSpec("P")


class _Creator(Protocol[P]):
    """A function whose first argument may have named sizes, and so decides the result's type."""

    @overload
    def __call__(self, shape: int | Sequence[int], *args: P.args, **kwargs: P.kwargs) -> Tensor: ...
    @overload
    def __call__(self, shape: Sizes, *args: P.args, **kwargs: P.kwargs) -> Symbol: ...


def _creator(function: Callable[Concatenate[Sizes, P], Any]) -> _Creator[P]:
    return cast("_Creator[P]", public(function))


def generate(command: Command, spec: Spec, device: str, graph: Any) -> Any:
    """Applies a command that has no inputs: in `graph`, or if that is None on `device`."""
    if graph is not None:
        return graph.add(command, [], spec._asdict())
    return apply(
        command, out=spec, like=None if device == "cpu" else creation.empty((), device=device)
    )


def _refuse_size(dtype: object) -> None:
    if isinstance(dtype, int | Dim):
        raise DTypeError(f"unsupported dtype {brief(dtype)}: a shape is one tuple, such as (2, 3)")


def _filled(shape: Any, value: Any, dtype: DTypeLike, graph: Any) -> Any:
    return generate(cmd.set(value), Spec(shapes.as_shape(shape), as_dtype(dtype)), "cpu", graph)


@_creator
def full(
    shape: Sizes,
    value: float | Dim,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
    *,
    order: Order = "C",
) -> Any:
    """A tensor with `value` in every element."""
    _refuse_size(dtype)
    if (graph := graph_for((*shapes.listed(shape), value))) is not None:
        return _filled(shape, value, dtype, graph)
    return creation.full(cast("Any", shape), cast("float", value), dtype, device, order=order)


@_creator
def empty(
    shape: Sizes, dtype: DTypeLike = "float32", device: str = "cpu", *, order: Order = "C"
) -> Any:
    """An uninitialised tensor, row-major or, with `order="F"`, column-major."""
    _refuse_size(dtype)
    if (graph := graph_for(shapes.listed(shape))) is not None:
        return _filled(shape, 0, dtype, graph)
    return creation.empty(cast("Any", shape), dtype, device, order=order)


@_creator
def zeros(
    shape: Sizes, dtype: DTypeLike = "float32", device: str = "cpu", *, order: Order = "C"
) -> Any:
    """A tensor of zeros."""
    return full(shape, 0, dtype, device, order=order)


@_creator
def ones(
    shape: Sizes, dtype: DTypeLike = "float32", device: str = "cpu", *, order: Order = "C"
) -> Any:
    """A tensor of ones."""
    return full(shape, 1, dtype, device, order=order)


@public
def full_like(
    x: Input[R],
    /,
    fill_value: float | Dim,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> R:
    """`fill_value` in the shape of `x`, and by default with its dtype and device."""
    model = operand(x)
    kind = model.dtype if dtype is None else dtype
    if isinstance(model, Symbol):
        return _filled(model.shape, fill_value, kind, model.graph)
    return cast(
        "Any", full(model.shape, fill_value, kind, model.device if device is None else device)
    )


@public
def empty_like(x: Input[R], /, dtype: DTypeLike | None = None, device: str | None = None) -> R:
    """Unspecified values in the shape of `x`, and by default with its dtype and device."""
    return full_like(x, 0, dtype, device)


@public
def zeros_like(x: Input[R], /, dtype: DTypeLike | None = None, device: str | None = None) -> R:
    """Zeros in the shape of `x`, and by default with its dtype and device."""
    return full_like(x, 0, dtype, device)


@public
def ones_like(x: Input[R], /, dtype: DTypeLike | None = None, device: str | None = None) -> R:
    """Ones in the shape of `x`, and by default with its dtype and device."""
    return full_like(x, 1, dtype, device)


@overload
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    device: str = "cpu",
) -> Tensor: ...
@overload
def arange(
    start: float | Dim | Symbol,
    /,
    stop: float | Dim | Symbol | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    device: str = "cpu",
) -> Symbol: ...
@public
def arange(
    start: Any,
    /,
    stop: Any = None,
    step: Any = 1,
    dtype: DTypeLike | None = None,
    device: str = "cpu",
) -> Any:
    """The numbers from `start` up to `stop`, or from 0 up to `start`: int64, or else float32."""
    given = {"start": 0, "stop": start} if stop is None else {"start": start, "stop": stop}
    start, stop = (_number(name, value) for name, value in given.items())
    if not (step := checked("step", step, finite)):
        raise ParameterError("step must not be 0", "step")
    natural, graph = result_type(start, stop, step), graph_for((*given.values(), start, stop))
    kind = natural if dtype is None else as_dtype(dtype)
    if not natural.is_float:
        count = dims.larger(
            -((start - stop) // step) if step > 0 else -((stop - start) // -step), 0
        )
    elif graph is None:
        count = max(math.ceil(min((stop - start) / step, 2**63)), 0)
    else:
        raise ParameterError("beside a named size, start, stop and step must be whole numbers")
    if graph is None and count:
        for name, end in (("start", start), ("the last value", start + (count - 1) * step)):
            rules.require_representable(kind, name, end)
    return generate(cmd.arange(start, step), Spec(shapes.as_shape(count), kind), device, graph)


def _number(name: str, value: object) -> Any:
    if isinstance(value, Symbol):
        return value.as_size(True)
    if isinstance(value, Tensor) and not value.ndim:
        value = value.item()
    return value if isinstance(value, Dim) else checked(name, value, finite)


@overload
def linspace(
    start: float,
    stop: float,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
) -> Tensor: ...
@overload
def linspace(
    start: float,
    stop: float,
    /,
    num: Size,
    endpoint: bool = True,
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
) -> Symbol: ...
@public
def linspace(
    start: float,
    stop: float,
    /,
    num: Size = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`, which only `endpoint` includes."""
    first, last = float(checked("start", start, finite)), float(checked("stop", stop, finite))
    (count,), kind = shapes.as_shape([num]), as_dtype(dtype)
    positions: Any = arange(count, dtype=DType.FLOAT64, device=device)
    steps = dims.larger(count - 1 if endpoint else count, 1)
    width = full_like(positions, last - first) / steps
    # The last number is set, since rounding could make it miss `stop`.
    values = apply(cmd.masked_fill(last), positions * width + first, positions >= steps)
    return (values if kind.is_float else apply(cmd.floor(), values)).astype(kind, copy=False)


@overload
def eye(
    rows: int,
    columns: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
) -> Tensor: ...
@overload
def eye(
    rows: Size,
    columns: Size | None = None,
    /,
    k: Size = 0,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
) -> Symbol: ...
@public
def eye(
    rows: Size,
    columns: Size | None = None,
    /,
    k: Size = 0,
    dtype: DTypeLike = "float32",
    device: str = "cpu",
) -> Any:
    """A matrix with ones on diagonal `k` and zeros elsewhere. It is square unless told."""
    height, width = shapes.as_shape([rows, rows if columns is None else columns])
    offset = shapes.as_size(k, "k")
    diagonal = arange(offset, offset + height, device=device)[:, None]
    return apply(cmd.equal(), diagonal, arange(width, device=device)).astype(dtype, copy=False)
