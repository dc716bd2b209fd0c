// What Winograd's convolution and its filter gradient share. Each of the 36 points is a small
// matrix product of tiles by channels by filters, which the GEMM's register tiles compute while all
// that a task transforms stays in its core's cache.
//
// A tile is one plane of one stack of patches, and planes are counted first, so the taps of a 3-D
// filter find their transformed inputs in adjacent slots.
#pragma once
#include "cpu/microkernel.h"
#include "cpu/ranges.h"
#include "cpu/tile.h"
#include "cpu/toom_cook.h"
#include "runtime/run.h"
#include "runtime/workers.h"

// SHARED_W, if given, is room to transform W once for all tasks. PRESENT, if given, is 0 at the
// taps that only fill W up.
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
    work.tiles_down = pieces(plan->height.outputs, work.tile_rows);
    work.tiles_across = pieces(plan->width.outputs, work.tile_columns);
    work.tile_count =
        plan->images.outputs * work.tiles_down * work.tiles_across * plan->planes.outputs;
    work.panel_count = pieces(plan->filters, PANEL_COLUMNS);
    work.channel_blocks = pieces(plan->channels, plan->block_channels);
    work.filter_blocks = pieces(work.panel_count, plan->block_panels);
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

// A stack has a slot for each plane that it reads. This is the first that a tile reads.
INLINE int64_t slot_of(const nnc_winograd *plan, int64_t tile) {
    if (plan->planes.taps == 1) return tile;
    return tile + tile / plan->planes.outputs * (plan->planes.taps - 1);
}

INLINE range slots_of(const nnc_winograd *plan, range tiles) {
    int64_t first = slot_of(plan, tiles.first), last = slot_of(plan, end_of(tiles) - 1);
    return (range){first, last + plan->planes.taps - first};
}

INLINE int64_t slot_bytes(const nnc_winograd *plan) { return plan->block_channels * REAL_BYTES; }

// Where a tile's first output lies.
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
    return (lanes){first, lesser(LANES, total - first), false};
}

// The three transforms, which lie one after the other in a task's workspace.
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

// All that a task fetches while it multiplies. Any of it may be empty.
typedef struct {
    image_part images[3];
    int image_count;
    points w; // each point fetches `w_bytes` from its own place
    int64_t w_bytes;
    range filters, channels; // of W, where it is not packed
} agenda;

#define spread_slots VARIANT(spread_slots)
#define evaluate_patch VARIANT(evaluate_patch)
#define multiply_points VARIANT(multiply_points)

// Each point of `to` becomes [slot][channels].
void spread_slots(const job *work, points to, range slots, range channels);
void evaluate_patch(points to, const patch *cells, int64_t rows, int64_t columns, int64_t channels);
// The same product at every point. `tile` describes it at the first, for all of `row_count` rows.
void multiply_points(const job *work, register_tile tile, points a, points b, points c,
                     const agenda *next);
