"""Operators that rearrange a tensor. All but Concat are views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from nnc import cmd
from nnc.core import dims, shapes
from nnc.core.dims import Size
from nnc.core.dtypes import DType
from nnc.core.errors import ParameterError, ShapeError
from nnc.core.shapes import Shape, format_shape
from nnc.expressions.elementwise import equal, maximum, minimum, where
from nnc.formats.onnx.converter import Op, operator
from nnc.ir.dimensions import definitions
from nnc.ir.symbols import Symbol

# Exporters write "to the end" as the largest int32 or int64, or as a number close to one.
_TO_THE_END = 2**31 - 2


@operator("Identity", takes_sequences=True)
def _identity(op: Op, x: Symbol) -> Symbol:
    return x


@operator("Reshape", since=5)
def _reshape(op: Op, x: Symbol, shape: Symbol) -> Symbol:
    known, copies_zeros = op.known_sizes(shape, "the shape"), not op.attribute("allowzero")
    if None in known and -1 not in known:
        resolved = _resolved(op, x, shape.reshape(-1), copies_zeros)
        sizes = [op.size(resolved[i]) if size is None else size for i, size in enumerate(known)]
    else:
        sizes = op.sizes(shape, "the shape")
    if copies_zeros:
        if 0 in sizes[x.ndim :]:
            raise ShapeError(
                f"a 0 in {format_shape(sizes)} has no axis of {format_shape(x.shape)} to copy"
            )
        sizes = _copy_zero_sizes(sizes, x.shape)
    return reshaped(x, tuple(sizes))


def _resolved(op: Op, x: Symbol, shape: Symbol, copies_zeros: bool) -> Symbol:
    """Has each run replace the zeros and the -1 in a shape that depends on data."""
    if copies_zeros:
        originals = op.constant((*x.shape, *[0] * shape.spec.size)[: shape.spec.size], shape.dtype)
        shape = where(equal(shape, 0), originals, shape)
    count, others = op.constant(dims.product(x.shape), DType.INT64), -shape.prod()
    return where(equal(shape, -1), count // others.clip(1), shape)


def _copy_zero_sizes(sizes: list[Size], source: Shape) -> list[Size]:
    """Replaces each 0 with the source's size, including a symbolic size that is 0 at run time."""
    count = dims.product(source)

    def copied(size: Size, original: Size) -> Size:
        # A factor of the element count is 0 only if the source is empty. Leaving it alone keeps the
        # result's sizes simple, which the attention and norm patterns rely on.
        is_factor = isinstance(size, dims.Dim) and dims.divides(size, count)
        return size if is_factor else dims.nonzero_or(size, original)

    return [*map(copied, sizes, source), *sizes[len(source) :]]


def reshaped(x: Symbol, shape: Shape) -> Symbol:
    """Reshapes `x`, resolving a -1 now, because a run could not if another size were 0."""
    shape = shapes.reshaped(x.shape, shape)
    return x if shape == x.shape else x.reshape(shape)


@operator("Flatten")
def _flatten(op: Op, x: Symbol) -> Symbol:
    axis = op.attribute("axis")
    axis = axis if axis == x.ndim else shapes.axis_of(axis, x.ndim)
    return reshaped(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator("Squeeze")
def _squeeze(op: Op, x: Symbol, axes: Symbol | None = None) -> Symbol:
    chosen = op.integers_of("axes", axes)
    shape = _fixed_shape(op, x) if chosen is None else x.shape
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    dropped = shapes.axes_of(ones if chosen is None else chosen, x.ndim)
    return reshaped(x, tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


def _fixed_shape(op: Op, x: Symbol) -> Shape:
    """A computed dimension has a value on import if the caller has given the inputs behind it."""
    if not (names := dims.names(x.shape)):
        return x.shape
    nodes = {n: each for n, each in definitions(op.graph.nodes).items() if n in names}
    if len(nodes) < len(names) or any(
        not isinstance(node.operation, cmd.dimension) for node in nodes.values()
    ):
        raise ShapeError(
            f"leaving out the axes is not supported for a shape like {format_shape(x.shape)}"
        )
    what = "without axes, the input's shape"
    sizes = {name: op.number(node.operands[0], what) for name, node in nodes.items()}
    return tuple(dims.evaluate(size, sizes) for size in x.shape)


@operator("Unsqueeze")
def _unsqueeze(op: Op, x: Symbol, axes: Symbol | None = None) -> Symbol:
    chosen = op.integers_of("axes", axes) or []
    rank, sizes = x.ndim + len(chosen), iter(x.shape)
    added = shapes.axes_of(chosen, rank)
    return reshaped(x, tuple(1 if axis in added else next(sizes) for axis in range(rank)))


@operator("Transpose")
def _transpose(op: Op, x: Symbol) -> Symbol:
    return x.permute(op.attribute("perm", range(x.ndim)[::-1]))


@operator("Expand")
def _expand(op: Op, x: Symbol, shape: Symbol) -> Symbol:
    sizes = tuple(op.sizes(shape, "the shape"))
    return x if sizes == x.shape else x.expand(sizes)


@operator("Slice")
def _slice(
    op: Op,
    x: Symbol,
    starts: Symbol | None = None,
    ends: Symbol | None = None,
    axes: Symbol | None = None,
    steps: Symbol | None = None,
) -> Symbol:
    firsts = op.known_sizes(starts, "starts") if starts else op.attribute("starts")
    lasts = op.known_sizes(ends, "ends") if ends else op.attribute("ends")
    chosen = op.integers_of("axes", axes)
    chosen = list(range(len(firsts))) if chosen is None else chosen
    strides = op.known_sizes(steps, "steps") if steps else [1] * len(firsts)
    if not len(firsts) == len(lasts) == len(chosen) == len(strides):
        raise ShapeError("starts, ends, axes and steps must be equally long")
    index = [slice(None)] * x.ndim
    for entry, axis in enumerate(shapes.axes_of(chosen, x.ndim)):
        size, first, last, step = x.shape[axis], firsts[entry], lasts[entry], strides[entry]
        if isinstance(step, int) and first is not None and last is not None:
            index[axis] = _python_slice(size, first, last, step)
            continue
        assert starts, "attributes are always known"
        assert ends
        width = op.builder.computed.window(starts, ends, entry, size) if step == 1 else None
        if width is not None:
            # Its shape is the same in every round, so the loop needs no help from the host.
            offsets = op.make(cmd.arange(), (width,), starts.dtype)
            x = op.apply(cmd.index_select(axis), x, starts.reshape(-1)[entry] + offsets)
            continue
        start, stop = (_from_front(op, each.reshape(-1)[entry], size) for each in (starts, ends))
        if isinstance(step, int) and step >= 0:
            first = op.size(maximum(start, 0)) if first is None else first
            last = op.size(maximum(stop, 0)) if last is None else last
            index[axis] = _python_slice(size, first, last, step)
        else:  # a view's step is fixed
            assert steps
            stride = op.cast(steps.reshape(-1)[entry], DType.INT64)
            x = op.apply(cmd.index_select(axis), x, _positions(op, start, stop, stride, size))
    return x if index.count(slice(None)) == x.ndim else x[tuple(index)]


def _from_front(op: Op, bound: Symbol, size: Size) -> Symbol:
    wide = op.cast(bound, DType.INT64)
    return where(wide < 0, wide + op.constant(size, DType.INT64), wide)


def _positions(op: Op, start: Symbol, stop: Symbol, step: Symbol, size: Size) -> Symbol:
    """The positions that a slice visits, from ends that count from the front."""
    lowest = -op.cast(step < 0, DType.INT64)
    highest = op.constant(size, DType.INT64) + lowest
    start, stop = minimum(start.clip(0), highest), minimum(maximum(stop, lowest), highest)
    count = op.size((-((start - stop) // step)).clip(0))
    return start + op.make(cmd.arange(), (count,), DType.INT64) * step


def _python_slice(size: Size, start: Size, stop: Size, step: int) -> slice:
    if step >= 0:
        is_open = dims.at_most(size, stop) or (isinstance(size, dims.Dim) and stop >= _TO_THE_END)
        return slice(start or None, None if is_open else stop, None if step == 1 else step)
    # A reversed slice that starts before the axis has one element in ONNX, and none in Python.
    if start != -1 and not dims.at_most(0, start):
        start = dims.larger(start + size * dims.below(start, 0), 0)
    return slice(start, None if stop <= -_TO_THE_END else stop, step)


def sliced(x: Symbol, axis: int, part: slice | int) -> Symbol:
    return x[(*[slice(None)] * axis, part)]


@operator("Split", since=2)
def _split(op: Op, x: Symbol, split: Symbol | None = None) -> Sequence[Symbol]:
    axis, count = shapes.axis_of(op.attribute("axis"), x.ndim), len(op.outputs)
    size = x.shape[axis]
    lengths = op.sizes(split, "the lengths") if split else op.attribute("split")
    if op.attribute("num_outputs", count) != count:
        raise ParameterError(f"num_outputs must be the number of outputs, {count}")
    if lengths is None:
        share = (size + count - 1) // count
        ends = [dims.smaller(share * part, size) for part in range(count)] + [size]
    else:
        ends = list(itertools.accumulate(lengths, initial=0))
        if len(lengths) != count or dims.differ(ends[-1], size) or any(n < 0 for n in lengths):
            raise ShapeError(f"cannot split {size} into {count} parts of {format_shape(lengths)}")
        if split and op.if_known(split) is None:  # a run must check that the lengths add up
            x = reshaped(x, shapes.with_size(x.shape, axis, size := ends[-1]))
    return [sliced(x, axis, _python_slice(size, a, b, 1)) for a, b in itertools.pairwise(ends)]


@operator("Concat", since=4)
def _concat(op: Op, *parts: Symbol) -> Symbol:
    axis = op.attribute("axis")
    return parts[0] if len(parts) == 1 else op.apply(cmd.concat(axis), *parts)


@operator("DepthToSpace")
def _depth_to_space(op: Op, x: Symbol) -> Symbol:
    block, is_depth_first, (batch, channels, height, width) = _blocks(op, x)
    if dims.differ(channels, channels // block**2 * block**2):
        raise ShapeError(f"cannot take blocks of {block} by {block} from {channels} channels")
    channels //= block * block
    depth = (block, block, channels) if is_depth_first else (channels, block, block)
    order = (0, 3, 4, 1, 5, 2) if is_depth_first else (0, 1, 4, 2, 5, 3)
    blocks = reshaped(x, (batch, *depth, height, width)).permute(order)
    return reshaped(blocks, (batch, channels, height * block, width * block))


@operator("SpaceToDepth")
def _space_to_depth(op: Op, x: Symbol) -> Symbol:
    block, is_depth_first, (batch, channels, height, width) = _blocks(op, x)
    rows, columns = height // block, width // block
    order = (0, 3, 5, 1, 2, 4) if is_depth_first else (0, 1, 3, 5, 2, 4)
    blocks = reshaped(x, (batch, channels, rows, block, columns, block)).permute(order)
    return reshaped(blocks, (batch, channels * block * block, rows, columns))


def _blocks(op: Op, x: Symbol) -> tuple[int, bool, Shape]:
    if (block := op.attribute("blocksize")) < 1 or x.ndim != 4:
        raise ShapeError(f"cannot take blocks of {block} by {block} in {x.spec}")
    return block, op.choice("mode", "DCR", "CRD", default="DCR") == "DCR", x.shape
