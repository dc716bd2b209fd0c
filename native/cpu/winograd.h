// Winograd convolution: the parts that the forward kernel and the filter gradient share.
//
// Winograd's algorithm trades multiplications for additions. The image is cut into overlapping
// patches of 6 × 6 inputs, each of which gives a tile of outputs: 4 × 4 for a 3 × 3 filter, which
// is F(4 × 4, 3 × 3). Patches and filters are both transformed into 36 points
// (winograd_transforms.h), where convolving is just multiplying point by point. That takes 36
// multiplications for each channel and filter instead of 144. Summed over the channels, each point
// is a small matrix product, [tiles, channels] by [channels, filters], which the GEMM microkernels
// compute. The output transform then turns the 36 sums into the tile. A task does all of this for a
// block that fits its core's cache, so transformed images never travel to memory.
//
// A 3-D convolution transforms only height and width. The patches at one place in all planes form a
// stack, and each transformed patch is stored in a slot. Tiles are numbered with the plane
// innermost, so the taps of a filter along the planes read adjacent slots.
#pragma once
#include "cpu/microkernel.h"
#include "cpu/ranges.h"
#include "cpu/tile.h"
#include "cpu/winograd_transforms.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"

// SHARED_W is optional scratch, in which W is transformed once for all tasks. PRESENT is an
// optional mask that is 0 at the taps of W that are only padding.
enum { Y, X, ADDENDS, W = ADDENDS + 2, SHARED_W, PRESENT };

typedef struct {
    const nnc_winograd *plan;
    char *const *operands;
    int64_t tile_rows, tile_columns; // outputs of one tile
    int64_t tiles_down, tiles_across, tile_count;
    int64_t panel_count, channel_blocks, filter_blocks, tile_blocks;
} job;

INLINE job job_of(const nnc_winograd *plan, char *const *operands) {
    job work = {plan, operands, .tile_rows = SIDE + 1 - plan->height.taps,
                .tile_columns = SIDE + 1 - plan->width.taps};
    work.tiles_down = ceil_div(plan->height.outputs, work.tile_rows);
    work.tiles_across = ceil_div(plan->width.outputs, work.tile_columns);
    work.tile_count =
        plan->images.outputs * work.tiles_down * work.tiles_across * plan->planes.outputs;
    work.panel_count = ceil_div(plan->filters, PANEL_COLUMNS);
    work.channel_blocks = ceil_div(plan->channels, plan->block_channels);
    work.filter_blocks = ceil_div(work.panel_count, plan->block_panels);
    return work;
}

INLINE range channels_of(const nnc_winograd *plan, int64_t block) {
    return piece_of(plan->channels, plan->block_channels, block);
}

INLINE range filters_of(const nnc_winograd *plan, int64_t panel) {
    return piece_of(plan->filters, PANEL_COLUMNS, panel);
}

INLINE int64_t tap_count(const nnc_winograd *plan) {
    return plan->planes.taps * plan->height.taps * plan->width.taps;
}

INLINE bool is_three_by_three(const nnc_winograd *plan) {
    return plan->height.taps == 3 && plan->width.taps == 3;
}

// Returns the first slot that a tile reads. A stack has one slot for each input plane.
INLINE int64_t slot_of(const nnc_winograd *plan, int64_t tile) {
    if (plan->planes.taps == 1) return tile;
    return tile + tile / plan->planes.outputs * (plan->planes.taps - 1);
}

INLINE range slots_of(const nnc_winograd *plan, range tiles) {
    int64_t first = slot_of(plan, tiles.first), last = slot_of(plan, end_of(tiles) - 1);
    return (range){first, last + plan->planes.taps - first};
}

INLINE int64_t slot_bytes(const nnc_winograd *plan) { return plan->block_channels * REAL_BYTES; }

// The position of a tile's first output.
typedef struct {
    int64_t image, plane, row, column;
} position;

INLINE position position_of(const job *work, int64_t index, int64_t stack_height) {
    int64_t stack = stack_height == 1 ? index : index / stack_height;
    int64_t band = stack / work->tiles_across;
    return (position){band / work->tiles_down, index - stack * stack_height,
                      band % work->tiles_down * work->tile_rows,
                      stack % work->tiles_across * work->tile_columns};
}

INLINE patch patch_at(const job *work, int operand, position at, int64_t channel) {
    const nnc_winograd *plan = work->plan;
    int64_t rows = plan->height.outputs, columns = plan->width.outputs;
    if (operand == X) {
        at.plane += plan->planes.first, at.row += plan->height.first,
            at.column += plan->width.first;
        rows = at.plane >= 0 && at.plane < plan->planes.inputs ? plan->height.inputs : 0;
        columns = plan->width.inputs;
    }
    int64_t row_stride = plan->height.strides[operand],
            column_stride = plan->width.strides[operand];
    int64_t offset = at.image * plan->images.strides[operand] +
                     at.plane * plan->planes.strides[operand] + at.row * row_stride +
                     at.column * column_stride + channel * REAL_BYTES;
    return (patch){(uintptr_t)work->operands[operand] + offset,
                   row_stride,
                   column_stride,
                   -at.row,
                   rows - at.row,
                   -at.column,
                   columns - at.column};
}

INLINE lanes lanes_at(int64_t first, int64_t total) {
    return (lanes){first, min64(LANES, total - first), false};
}

// The transformed x, y and w, which lie one after the other in a task's workspace.
typedef struct {
    points x, y, w;
} workspace;

INLINE workspace workspace_for(const nnc_winograd *plan) {
    char *x = nnc_workspace(), *y = x + NNC_POINTS * plan->x_spacing;
    return (workspace){{x, plan->x_spacing},
                       {y, plan->y_spacing},
                       {y + NNC_POINTS * plan->y_spacing, plan->w_spacing}};
}

// Some channels of some tiles of an image, which a task will soon read or write.
typedef struct {
    int operand;
    range tiles, channels;
} image_part;

// The data that a task prefetches while it multiplies. Any part may be empty.
typedef struct {
    image_part images[3];
    int image_count;
    points w; // the product at each point prefetches `w_bytes` of that point
    int64_t w_bytes;
    range filters, channels; // of W, where it is not packed
} prefetch_plan;

#define transform_inputs VARIANT(transform_inputs)
#define transform_filter_patch VARIANT(transform_filter_patch)
#define multiply_points VARIANT(multiply_points)

// Transforms patches of x. Each point of `to` is laid out as [slot][channels].
void transform_inputs(const job *work, points to, range slots, range channels);
void transform_filter_patch(points to, const patch *cells, int64_t rows, int64_t columns,
                            int64_t channels);
// Runs the matrix product at each of the 36 points. `tile` describes the product at the first
// point, and may have more rows than one microkernel takes.
void multiply_points(const job *work, register_tile tile, points a, points b, points c,
                     const prefetch_plan *next);
