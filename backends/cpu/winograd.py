"""Plans Winograd convolution, which native/cpu/winograd.h explains, where it is the faster one.

A task keeps a block of transformed inputs, filters and sums in its core's cache. Smaller blocks
mean that the same inputs or filters are transformed again by more tasks. The cost model therefore
adds the cycles of the 36 matrix products to those of each transform, times the number of passes
that a blocking makes over its operand. The cheapest blocking is then compared with direct
convolution, taken to run at 85% of two vector multiply-adds a cycle.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from nnc.backends.axes import ceil_div, even_step
from nnc.backends.cpu.activations import activation_fields
from nnc.backends.cpu.blocking import exceed_cache
from nnc.backends.cpu.panels import packed_panels
from nnc.backends.cpu.primitives import CpuPrimitives
from nnc.backends.lowering.primitives import NO_EPILOGUE, Epilogue, UnitStrideConv
from nnc.backends.region import Region
from nnc.commands.geometry.windows import channels_last
from nnc.core.dtypes import DType
from nnc.core.layout import Layout
from nnc.core.traced import cached_unless_traced
from nnc.native import lib

# Winograd loses a little accuracy, so there are no kernels for float64.
REAL = DType.FLOAT32
POINTS, LINE_BYTES = lib.NNC_POINTS, 64
# With fewer channels, the sums are too short to average out the transforms' rounding errors.
MIN_CHANNELS = 12
# With fewer filters, direct inner products are faster, since they leave no lanes empty.
MIN_FILTERS = 6
# Transforming the filters once and sharing them between cores costs as much as this many passes.
SHARING_PASSES = 2.5
# Split-K for the gradient: each split has at least SPLIT_TILES tiles, and the aim is WANTED_TASKS.
SPLIT_TILES, WANTED_TASKS = 192, 32
# The gradient's tasks take about as many filters as channels, which minimises repeated transforms.
GRADIENT_FILTERS = 64
# Winograd's results are less exact, so it must win clearly.
MARGIN = 1.1


class _Shape(NamedTuple):
    channels: int
    filters: int
    planes: int
    plane_taps: int
    tiles: int
    lanes: int
    panel: int
    """The filters of one register tile, in whole vectors."""
    budget: int
    """The elements that a task may keep for each point."""
    reads_in_place: bool
    """True if the filters are read unpacked."""
    transform_cycles: int
    """Cycles to transform one patch for a vector of channels. Fewer registers spill more."""

    @staticmethod
    def of(builder: CpuPrimitives, job: UnitStrideConv) -> _Shape:
        (images, filters, planes, *sides), (_, channels, plane_taps, *taps) = (
            _volume(region).shape for region in (job.y, job.w)
        )
        per_plane = (ceil_div(n, lib.NNC_SIDE + 1 - r) for n, r in zip(sides, taps, strict=True))
        registers = builder.library.registers(REAL)
        lanes = registers.lanes
        # Assume at least 1.25 MiB, since a smaller L2 cache has a fast L3 cache behind it.
        cache = min(max(builder.library.cache_bytes, 5 << 18), lib.NNC_WORKSPACE_BYTES * 7 // 8)
        return _Shape(
            channels,
            filters,
            planes,
            plane_taps,
            images * planes * math.prod(per_plane),
            lanes,
            min(ceil_div(filters, lanes), registers.tile_vectors) * lanes,
            cache // (POINTS * REAL.itemsize),
            not builder.is_constant(job.w) and _is_readable(job.w),
            200 if registers.tile_vectors > 2 else 320,
        )

    def whole_vectors(self, count: int) -> int:
        return ceil_div(count, self.lanes) * self.lanes

    def slots(self, tiles: int) -> int:
        """The most transformed patches that a run of `tiles` consecutive tiles reads."""
        stacks = min(ceil_div(tiles - 1, self.planes) + 1, self.tiles // self.planes)
        return tiles + stacks * (self.plane_taps - 1)

    def channel_block(self, most: int) -> int:
        most = max(most // self.lanes, 1) * self.lanes
        return self.whole_vectors(even_step(self.channels, most, self.lanes))

    def tile_block(self, room: int, per_tile: int, per_slot: int) -> int:
        """How many tiles fit into `room` elements, or 0."""
        fitting = (
            tiles
            for tiles in range(min(lib.NNC_MAX_BLOCK_TILES, room // per_tile) // 6 * 6, 0, -6)
            if tiles * per_tile + self.slots(tiles) * per_slot <= room
        )
        return next(fitting, 0)


class _Blocks(NamedTuple):
    cycles: float
    tiles: int
    channels: int
    panels: int = 1
    shares_filters: bool = False


def is_faster(
    builder: CpuPrimitives, job: UnitStrideConv, gradient: bool, worth: float = 1
) -> bool:
    """Return True if Winograd can run the job, and beats `worth` times direct convolution."""
    taps = job.w.shape[2:]
    if (
        DType.FLOAT64 in (job.x.dtype, job.y.dtype)
        or len(taps) < 2
        or not all(2 <= count < lib.NNC_SIDE for count in taps[-2:])
        or not 1 <= taps[0] <= lib.NNC_MAX_PLANE_TAPS
        or job.w.shape[0] < MIN_FILTERS
        or job.w.shape[1] < MIN_CHANNELS
    ):
        return False
    shape, w = _Shape.of(builder, job), job.w
    cycles = (_gradient_blocks if gradient else _forward_blocks)(shape).cycles
    vectors = job.y.size // shape.filters * ceil_div(shape.filters, shape.lanes)
    # A tile of one vector needs a broadcast for each multiply-add, which halves its rate.
    efficiency = 0.85 if shape.filters > shape.lanes else 0.45
    direct = vectors * shape.channels * math.prod(w.shape[2:]) / 2 / efficiency
    if not builder.is_constant(w):
        # Both algorithms must transpose the filters, but Winograd does so within the cache.
        cycles += 0.5 * w.size
        direct += 1.5 * w.size
    return cycles / (worth * direct) * MARGIN < 1


def _is_readable(w: Region) -> bool:
    span = _filter_strides(w)["tap_span"] // REAL.itemsize
    return w.dtype is REAL and span <= min(lib.NNC_MAX_TAP_SPAN, *w.strides[:2])


def _filter_strides(w: Region) -> dict[str, int]:
    """The fields of an `nnc_filter_strides`."""
    w = _volume(w)
    spans = [(size - 1) * step for size, step in zip(w.shape[2:], w.strides[2:], strict=True)]
    elements = dict(zip(("filter", "channel", "plane", "row", "column"), w.strides, strict=True))
    elements["lowest_tap"] = sum(min(span, 0) for span in spans)
    elements["tap_span"] = 1 + sum(map(abs, spans))
    return {name: count * REAL.itemsize for name, count in elements.items()}


def _cycles(
    shape: _Shape, x_passes: float, w_passes: float, y_passes: float, gradient: bool = False
) -> float:
    """Estimate the time. Each pass transforms one whole operand, and is bound by the L2 cache."""
    channels, filters = (ceil_div(n, shape.lanes) for n in (shape.channels, shape.filters))
    filter_vectors = shape.channels * shape.plane_taps * filters
    transformed = (
        1.3 * shape.slots(shape.tiles) * channels * x_passes
        + 0.8 * filter_vectors * w_passes
        + 1.2 * shape.tiles * filters * y_passes
    )
    # With few accumulators in flight, a product is bound by the latency of multiply-adds.
    in_flight = min(shape.tiles, 6) * shape.panel // shape.lanes
    # Starting and storing a tile takes so long that very short sums save nothing.
    tiles, taps, lanes = shape.tiles, shape.channels * shape.plane_taps, shape.lanes
    terms = max(tiles, lanes) * taps if gradient else tiles * max(taps, lanes * 3 // 2)
    products = POINTS * terms * filters * max(0.55, 4.4 / in_flight)
    return float(products + transformed * shape.transform_cycles)


@cached_unless_traced(256)
def _forward_blocks(shape: _Shape) -> _Blocks:
    all_panels = ceil_div(shape.filters, shape.panel)
    choices = [_Blocks(math.inf, 0, 0)]
    for channels, filter_blocks, shares in itertools.product(
        set(map(shape.channel_block, (32, 64, 128))),
        (1 << power for power in range(all_panels.bit_length() + 1)),
        (False, True),
    ):
        panels, blocks = ceil_div(all_panels, filter_blocks), ceil_div(shape.channels, channels)
        filters = channels * shape.plane_taps * shape.panel
        room = shape.budget - (min(filters, shape.budget // 2) if shares else filters)
        if tiles := shape.tile_block(room, shape.panel * (panels if blocks > 1 else 1), channels):
            passes: float = ceil_div(shape.tiles, tiles)
            passes = SHARING_PASSES + passes / 5 if shares else passes
            # Each further block of channels loads and stores the sums.
            cycles = _cycles(shape, ceil_div(all_panels, panels), passes, (1 + blocks) / 2)
            choices.append(_Blocks(cycles, tiles, channels, panels, shares))
    return min(choices)


def _gradient_blocks(shape: _Shape) -> _Blocks:
    all_panels = ceil_div(shape.filters, shape.panel)
    panels = even_step(all_panels, GRADIENT_FILTERS // shape.panel)
    sums = panels * shape.panel
    most = min(shape.budget // 2 // sums, lib.NNC_MAX_BLOCK_TILES) // shape.plane_taps
    channels = shape.channel_block(most)
    room = shape.budget - channels * shape.plane_taps * sums
    tiles = shape.tile_block(room, shape.panel, channels)
    passes = ceil_div(all_panels, panels), 1.5, ceil_div(shape.channels, channels)
    return _Blocks(_cycles(shape, *passes, True) if tiles else math.inf, tiles, channels, panels)


def emit(builder: CpuPrimitives, job: UnitStrideConv, epilogue: Epilogue) -> None:
    y = job.y
    if not all(x.dtype is REAL and x.strides[1] == 1 for x in (y, *epilogue.addends)):
        product = builder.scratch(y.shape, REAL, channels_last(job.y.rank))
        emit(builder, job._replace(y=product), NO_EPILOGUE)
        builder.apply_epilogue(y, product, epilogue)
        return
    shape = _Shape.of(builder, job)
    blocks = _forward_blocks(shape)
    kept_panels = blocks.panels if blocks.channels < shape.channels else 1
    fields = _fields(builder, job, shape, blocks, epilogue.addends, y_panels=kept_panels)
    shared = None
    if blocks.shares_filters:
        count = ceil_div(shape.channels, blocks.channels) * ceil_div(shape.filters, shape.panel)
        shared = builder.scratch((count, POINTS, fields["w_spacing"]), DType.UINT8)
    w = job.w
    if shape.reads_in_place:
        fields["w"] = _filter_strides(w)
    else:
        w = packed_panels(builder, w.permute((*range(1, y.rank), 0)), 0, REAL)
        fields["w"] = {"is_packed": True}
    operands = y, job.x, *[*epilogue.addends, None, None][:2], w, shared, job.present
    if job.present:
        fields["present"] = _filter_strides(job.present)
    fields["activation"] = activation_fields(builder, epilogue.activation, REAL)
    builder.launch("winograd", REAL, "nnc_winograd", fields, *operands)


def emit_gradient(builder: CpuPrimitives, job: UnitStrideConv, accumulates: bool) -> None:
    shape = _Shape.of(builder, job)
    blocks = _gradient_blocks(shape)
    filter_blocks = ceil_div(shape.filters, blocks.panels * shape.panel)
    tasks = ceil_div(shape.channels, blocks.channels) * filter_blocks
    splits = max(min(WANTED_TASKS // tasks, shape.tiles // SPLIT_TILES), 1)
    # A power of two of tasks keeps most numbers of cores equally busy.
    splits = max(1 << splits.bit_length() - 1, min(2 // tasks, shape.tiles))
    dy = job.y
    if dy.dtype is not REAL or dy.strides[1] != 1:
        dy = builder.copied(dy, REAL, channels_last(job.y.rank))
    dw = job.w
    direct = splits == 1 and not accumulates and dw.layout.same_places(Layout.dense(dw.shape, REAL))
    partial = dw[None] if direct else builder.scratch((splits, *dw.shape), REAL)
    fields = _fields(builder, job._replace(y=dy), shape, blocks, (), w_panels=blocks.panels)
    fields |= {"part_count": splits, "w": _filter_strides(partial[0])}
    operands = dy, job.x, None, None, partial
    builder.launch("winograd_gradient", REAL, "nnc_winograd", fields, *operands)
    if not direct:
        total = builder.reduced("sum", (1, *dw.shape), REAL, partial) if splits > 1 else partial
        builder.apply_epilogue(dw, total[0], NO_EPILOGUE.plus(dw if accumulates else None))


def _fields(
    builder: CpuPrimitives,
    job: UnitStrideConv,
    shape: _Shape,
    blocks: _Blocks,
    addends: tuple[Region, ...],
    w_panels: int = 1,
    y_panels: int = 1,
) -> dict[str, Any]:
    """Return the fields of an `nnc_winograd`. A task keeps `w_panels` of w and `y_panels` of y."""
    _, tiles, channels, panels, _ = blocks
    y, x, w = _volume(job.y), _volume(job.x), _volume(job.w)
    images = [y, x, *map(_volume, addends)]
    taps, firsts = (1, *w.shape[2:]), (0, 0, *job.firsts)[-4:]
    axes = [
        (x.shape[axis], y.shape[axis], *window, [r.strides[axis] * REAL.itemsize for r in images])
        for axis, *window in zip((0, 2, 3, 4), taps, firsts, strict=True)
    ]
    return dict(zip(("images", "planes", "height", "width"), axes, strict=True)) | {
        "channels": shape.channels,
        "filters": shape.filters,
        "prefetches_images": exceed_cache(builder, x, y),
        "block_tiles": tiles,
        "block_channels": channels,
        "block_panels": panels,
        "x_spacing": _spacing(shape.slots(tiles) * channels),
        "w_spacing": _spacing(channels * shape.plane_taps * w_panels * shape.panel),
        "y_spacing": _spacing(tiles * y_panels * shape.panel),
    }


def _spacing(elements: int) -> int:
    """Round up to an odd number of cache lines, so that a patch's points use different sets."""
    return (ceil_div(elements * REAL.itemsize, LINE_BYTES) | 1) * LINE_BYTES


def _volume(region: Region) -> Region:
    return region if region.rank == 5 else region[:, :, None]
