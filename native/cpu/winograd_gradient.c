// The filter gradient of Winograd convolution. dy takes the place of the filters, so the product at
// each point is [channels, tiles] by [tiles, filters], and the output transform gives the taps.
#include "cpu/winograd.h"

// The taps of a vector of filters are gathered into at most this many rows, and then transposed.
enum { STAGED_TAPS = 256 };

// Each point of a panel's sums lies as [channel][plane][filters].
INLINE points sums_of(const nnc_winograd *plan, int64_t nth_panel) {
    int64_t panel_bytes = plan->block_channels * plan->planes.taps * PANEL_BYTES;
    return moved(workspace_for(plan).w, nth_panel * panel_bytes);
}

// Adds some tiles, whose inputs are transformed already, to the sums of one panel.
static void correlate_tiles(const job *work, points sums, range tiles, range channels,
                            range filters, bool accumulates, const prefetch_plan *next) {
    const nnc_winograd *plan = work->plan;
    int64_t planes = plan->planes.taps, row_bytes = packed_row_bytes(filters.count);
    workspace memory = workspace_for(plan);
    points x = memory.x, dy = memory.y;
    range slots = slots_of(plan, tiles);

    depth_run runs[NNC_MAX_BLOCK_TILES], *run = runs;
    *run = (depth_run){0};
    for (int64_t t = 0; t < tiles.count; t++, run->length++) {
        position at = position_of(work, tiles.first + t, plan->planes.outputs);
        patch cells = patch_at(work, Y, at, filters.first);
        transform_filter_patch(moved(dy, t * row_bytes), &cells, work->tile_rows,
                               work->tile_columns, filters.count);
        if (t > 0 && at.plane == 0 && planes > 1)
            *++run = (depth_run){.a_offset = (slot_of(plan, tiles.first + t) - slots.first) *
                                             slot_bytes(plan)};
    }
    int64_t row_count = channels.count * planes;
    row_pointers rows[NNC_MAX_BLOCK_TILES + TILE_ROWS];
    for (int64_t r = 0; r < row_count + TILE_ROWS; r++) {
        int64_t row = min64(r, row_count - 1);
        rows[r] = (row_pointers){.c = sums.data + row * row_bytes,
                                 .a = x.data + row % planes * slot_bytes(plan) +
                                      row / planes * REAL_BYTES};
    }
    register_tile tile = {
        .rows = rows,
        .row_count = row_count,
        .column_count = row_bytes / REAL_BYTES,
        .runs = runs,
        .runs_end = run + 1,
        .a_step = slot_bytes(plan),
        .b_step = row_bytes,
        .accumulates = accumulates,
    };
    multiply_points(work, tile, x, dy, sums, next);
}

INLINE void transform_taps(vec *to, points sums, int64_t rows, int64_t columns) {
    line values[SIDE];
    output_transform_2d(values, sums, rows, columns);
    UNROLLED
        for (int r = 0; r < SIDE - 1; r++) UNROLLED
                for (int c = 0; c < SIDE - 1; c++)
                    if (r < rows && c < columns) to[r * columns + c] = values[r][c];
}

// Writes `planes` planes of taps, for one vector of filters.
static void store_taps(const nnc_winograd *plan, strided_tile to, points sums, int64_t row_bytes,
                       int64_t planes, int64_t filters) {
    int64_t taps = plan->height.taps * plan->width.taps, step = STAGED_TAPS / taps;
    if (step > LANES) step = step / LANES * LANES; // so that transposes are whole squares
    vec staged[STAGED_TAPS];
    for (; planes > 0; planes -= step, to.data += step * taps * REAL_BYTES) {
        int64_t count = min64(step, planes);
        for (int64_t p = 0; p < count; p++, sums.data += row_bytes) {
            if (is_three_by_three(plan))
                transform_taps(staged + p * taps, sums, 3, 3);
            else
                transform_taps(staged + p * taps, sums, plan->height.taps, plan->width.taps);
        }
        store_tile(&to, (plain_tile){(char *)staged, VECTOR_BYTES}, count * taps, filters);
    }
}

static void store_panel(const job *work, points sums, range channels, range results) {
    const nnc_winograd *plan = work->plan;
    char *dw = work->operands[W] + channels.first * plan->w.channel;
    for (int64_t k = 0; k < results.count; k += LANES)
        store_taps(plan,
                   (strided_tile){dw + (results.first + k) * plan->w.filter, REAL_BYTES,
                                  plan->w.filter, REAL_DTYPE},
                   moved(sums, k * REAL_BYTES), packed_row_bytes(results.count),
                   channels.count * plan->planes.taps, min64(LANES, results.count - k));
}

static void filter_gradient_task(const void *argument, int64_t task) {
    const job *work = argument;
    const nnc_winograd *plan = work->plan;
    int64_t part = task / work->channel_blocks / work->filter_blocks;
    range channels = channels_of(plan, task % work->channel_blocks);
    range panels = split_evenly((range){0, work->panel_count}, work->filter_blocks,
                                task / work->channel_blocks % work->filter_blocks);
    range all_tiles = split_evenly((range){0, work->tile_count}, plan->part_count, part);
    for (int64_t i = 0, count = ceil_div(all_tiles.count, plan->block_tiles); i < count; i++) {
        range tiles = split_evenly(all_tiles, count, i);
        transform_inputs(work, workspace_for(plan).x, slots_of(plan, tiles), channels);
        for (int64_t p = 0; p < panels.count; p++) {
            range filters = filters_of(plan, panels.first + p);
            range results = {part * plan->filters + filters.first, filters.count};
            prefetch_plan next = {.filters = results, .channels = channels};
            if (i + 1 < count) {
                range later = split_evenly(all_tiles, count, i + 1);
                next = (prefetch_plan){.images = {{Y, later, filters}, {X, later, channels}},
                                       .image_count = plan->prefetches_images *
                                                      (p + 1 < panels.count ? 1 : 2)};
            }
            correlate_tiles(work, sums_of(plan, p), tiles, channels, filters, i > 0, &next);
            if (i + 1 == count) store_panel(work, sums_of(plan, p), channels, results);
        }
    }
}

// Reads dy as Y, and writes W as a dense [part][filter][channel][plane][row][column].
EXPORTED int VARIANT(winograd_gradient)(const nnc_winograd *plan, char *const *operands) {
    job work = job_of(plan, operands);
    nnc_parallel_for(plan->part_count * work.filter_blocks * work.channel_blocks,
                     filter_gradient_task, &work);
    return NNC_OK;
}
