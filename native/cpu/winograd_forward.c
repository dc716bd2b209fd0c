// Winograd convolution, forward. See winograd.h for the algorithm. Even constant filters are
// transformed again in every run, since transformed filters are four times as large, and reading
// them from memory would cost more.
#include <stdalign.h>

#include "cpu/winograd.h"

// Reads the filters of a panel one channel at a time, as patches with a filter in each lane.
typedef struct {
    range filters, held; // the channels in `transposed`
    int64_t row_bytes;
    alignas(64) char transposed[NNC_MAX_TAP_SPAN * PANEL_BYTES];
} filter_reader;

static void start_reading(filter_reader *reader, const nnc_winograd *plan, int64_t panel) {
    reader->filters = filters_of(plan, panel), reader->held = (range){0, 0};
    reader->row_bytes = packed_row_bytes(reader->filters.count);
    // Stale lanes could be subnormal, which would slow the arithmetic.
    if (!plan->w.is_packed && reader->filters.count % LANES)
        memset(reader->transposed, 0, sizeof reader->transposed);
}

// Packed filters are panels of [channel][plane][row][column][filters].
INLINE uintptr_t packed_filters(const job *work, int64_t panel, int64_t channel) {
    const nnc_winograd *plan = work->plan;
    int64_t row_bytes = packed_row_bytes(filters_of(plan, panel).count);
    return (uintptr_t)work->operands[W] +
           (panel * plan->channels * PANEL_BYTES + channel * row_bytes) * tap_count(plan);
}

static void transpose_filters(const job *work, filter_reader *reader, int64_t channel) {
    const nnc_filter_strides *w = &work->plan->w;
    int64_t spare = NNC_MAX_TAP_SPAN * REAL_BYTES - w->tap_span;
    reader->held = (range){channel, min64(1 + spare / w->channel, work->plan->channels - channel)};
    char *from = work->operands[W] + reader->filters.first * w->filter + channel * w->channel;
    load_tile((plain_tile){reader->transposed, reader->row_bytes},
              &(strided_tile){from + w->lowest_tap, REAL_BYTES, w->filter, REAL_DTYPE},
              ((reader->held.count - 1) * w->channel + w->tap_span) / REAL_BYTES,
              reader->filters.count);
}

// Channels must be asked for in rising order.
INLINE patch read_filters(const job *work, filter_reader *reader, int64_t channel, int64_t plane) {
    const nnc_winograd *plan = work->plan;
    const nnc_filter_strides *w = &plan->w;
    int64_t rows = plan->height.taps, columns = plan->width.taps, bytes = reader->row_bytes;
    if (w->is_packed) {
        uintptr_t origin = packed_filters(work, reader->filters.first / PANEL_COLUMNS, channel);
        return (patch){origin + plane * rows * columns * bytes, columns * bytes, bytes,
                       .end_row = rows, .end_column = columns};
    }
    if (channel >= end_of(reader->held)) transpose_filters(work, reader, channel);
    int64_t scale = bytes / REAL_BYTES;
    int64_t offset = (channel - reader->held.first) * w->channel + plane * w->plane - w->lowest_tap;
    return (patch){(uintptr_t)reader->transposed + offset * scale, w->row * scale,
                   w->column * scale, .end_row = rows, .end_column = columns};
}

// Transforms one panel of filters. Each point of `to` is laid out as [channel][plane][filters].
static void transform_filters(const job *work, points to, int64_t panel, range channels) {
    filter_reader reader;
    start_reading(&reader, work->plan, panel);
    for (int64_t c = channels.first; c < end_of(channels); c++)
        for (int64_t plane = 0; plane < work->plan->planes.taps; plane++) {
            patch cells = read_filters(work, &reader, c, plane);
            transform_filter_patch(to, &cells, cells.end_row, cells.end_column,
                                   reader.row_bytes / REAL_BYTES);
            to.data += reader.row_bytes;
        }
}

INLINE points shared_filters(const job *work, int64_t panel, int64_t channel_block) {
    int64_t block = panel * work->channel_blocks + channel_block, spacing = work->plan->w_spacing;
    return (points){work->operands[SHARED_W] + block * NNC_POINTS * spacing, spacing};
}

static void share_filters_task(const void *argument, int64_t task) {
    const job *work = argument;
    const nnc_winograd *plan = work->plan;
    int64_t per_panel = ceil_div(plan->channels, LANES), panel = task / per_panel;
    range channels = piece_of(plan->channels, LANES, task % per_panel);
    int64_t channel_bytes = plan->planes.taps * packed_row_bytes(filters_of(plan, panel).count);
    points to = shared_filters(work, panel, channels.first / plan->block_channels);
    transform_filters(work, moved(to, channels.first % plan->block_channels * channel_bytes), panel,
                      channels);
}

typedef struct {
    position at;
    int64_t panel, addend_count;
    patch y, addends[2];
} destination;

#define EACH_OUTPUT                                                                                \
    UNROLLED for (int r = 0; r < SIDE - 1; r++)                                                    \
        UNROLLED for (int c = 0; c < SIDE - 1; c++) if (r < rows && c < columns)

// Applies the addends and the activation, and stores a tile. The `patch` structs are copied, since
// the compiler would otherwise reload them after every store.
INLINE void store_outputs(const job *work, const destination *to, line *values, int64_t rows,
                          int64_t columns, lanes at) {
    for (int64_t i = 0; i < to->addend_count; i++) {
        patch addend = to->addends[i];
        EACH_OUTPUT values[r][c] += read_cell(&addend, r, c, at);
    }
    ACTIVATE_IN_REGISTERS(&work->plan->activation, EACH_OUTPUT, values[r][c]);
    patch y = to->y;
    EACH_OUTPUT
        if (at.whole || has_cell(&y, r, c))
            store_first(cell_of(&y, r, c) + at.first * REAL_BYTES, values[r][c], at.count);
}

static mask lanes_with_tap(const job *work, range filters, int64_t channel, int64_t plane,
                           int64_t row, int64_t column) {
    const nnc_filter_strides *step = &work->plan->present;
    if (!work->operands[PRESENT]) return first_lanes(LANES);
    const char *flags = work->operands[PRESENT] + filters.first * step->filter +
                        channel * step->channel + plane * step->plane + row * step->row +
                        column * step->column;
    return (step->filter ? load_first(flags, filters.count) : splat(*(const real *)flags)) != 0;
}

static void add_tap(const job *work, line *sums, const patch *x, int64_t channel, int64_t row,
                    int64_t column, vec weights, mask present) {
    for (int64_t r = 0; r < work->tile_rows; r++)
        for (int64_t c = 0; c < work->tile_columns; c++) {
            bool is_inside = has_cell(x, row + r, column + c);
            real input = is_inside ? ((const real *)cell_of(x, row + r, column + c))[channel] : 0;
            sums[r][c] = choose(present, add_multiple(sums[r][c], input, weights), sums[r][c]);
        }
}

// Computes a tile by direct convolution. The transforms spread a NaN or an infinity over the whole
// tile, not just the outputs whose windows contain it, so such tiles are recomputed here.
static void convolve_directly(const job *work, const destination *to, lanes at) {
    line sums[SIDE] = {0};
    filter_reader reader;
    start_reading(&reader, work->plan, to->panel);
    range filters = {reader.filters.first + at.first, at.count};
    for (int64_t channel = 0; channel < work->plan->channels; channel++) {
        position from = to->at;
        for (int64_t plane = 0; plane < work->plan->planes.taps; plane++, from.plane++) {
            patch x = patch_at(work, X, from, 0), w = read_filters(work, &reader, channel, plane);
            for (int64_t r = 0; r < w.end_row; r++)
                for (int64_t c = 0; c < w.end_column; c++)
                    add_tap(work, sums, &x, channel, r, c,
                            load(cell_of(&w, r, c) + at.first * REAL_BYTES),
                            lanes_with_tap(work, filters, channel, plane, r, c));
        }
    }
    store_outputs(work, to, sums, work->tile_rows, work->tile_columns, at);
}

INLINE void transform_outputs(const job *work, const destination *to, points sums, int64_t rows,
                              int64_t columns, lanes at) {
    line values[SIDE], totals = {0};
    output_transform_2d(values, moved(sums, at.first * REAL_BYTES), rows, columns);
    EACH_OUTPUT totals[c] += values[r][c];
    vec total = totals[0] + totals[1] + (totals[2] + totals[3] + totals[4]);
    if (any_lane(is_nan(total - total) & first_lanes(at.count)))
        convolve_directly(work, to, at);
    else
        store_outputs(work, to, values, rows, columns, at);
}

INLINE int addend_count(const job *work) {
    return !!work->operands[ADDENDS] + !!work->operands[ADDENDS + 1];
}

static void finish_tile(const job *work, points sums, int64_t tile, int64_t panel) {
    const nnc_winograd *plan = work->plan;
    range filters = filters_of(plan, panel);
    position at = position_of(work, tile, plan->planes.outputs);
    destination to = {at,
                      panel,
                      addend_count(work),
                      patch_at(work, Y, at, filters.first),
                      {patch_at(work, ADDENDS, at, filters.first),
                       patch_at(work, ADDENDS + 1, at, filters.first)}};
    int64_t c = 0;
    // The common sizes get specialised code without branches.
    UNROLLED
        for (int side = 3; side < SIDE; side++)
            if (work->tile_rows == side && work->tile_columns == side &&
                is_whole(&to.y, side, side))
                for (; c + LANES <= filters.count; c += LANES)
                    transform_outputs(work, &to, sums, side, side, (lanes){c, LANES, true});
    for (; c < filters.count; c += LANES)
        transform_outputs(work, &to, sums, work->tile_rows, work->tile_columns,
                          lanes_at(c, filters.count));
    if (plan->activation.kind != NNC_BY_FORMULA) return;
    for (int64_t r = 0; r < min64(work->tile_rows, to.y.end_row); r++)
        apply_formula(&plan->activation, (plain_tile){cell_of(&to.y, r, 0), to.y.column_stride},
                      min64(work->tile_columns, to.y.end_column), filters.count);
}

// A task's tiles and panels, and the panel and block of channels that it has reached.
typedef struct {
    range tiles, panels;
    int64_t panel, block;
} progress;

// Returns the work that comes after `now`, for prefetching. At the end of a task, it guesses that
// this thread's next task has the next tiles or panels.
static progress next_progress(const job *work, progress now) {
    if (++now.panel < end_of(now.panels)) return now;
    if (++now.block == work->channel_blocks) {
        now.block = 0, now.tiles = range_after(now.tiles, work->tile_count);
        if (now.tiles.count == 0) {
            now.tiles = (range){0, work->tile_count / work->tile_blocks};
            now.panels = range_after(now.panels, work->panel_count);
        }
    }
    now.panel = now.panels.first;
    return now;
}

static prefetch_plan plan_prefetches(const job *work, progress now, int64_t point_bytes) {
    const nnc_winograd *plan = work->plan;
    progress next = next_progress(work, now);
    range channels = channels_of(plan, next.block), filters = filters_of(plan, next.panel);
    prefetch_plan list = {0};
    if (work->operands[SHARED_W]) {
        points w = shared_filters(work, now.panel, now.block);
        list.w = moved(w, w.spacing), list.w_bytes = point_bytes;
    } else if (plan->w.is_packed) {
        int64_t bytes = channels.count * tap_count(plan) * packed_row_bytes(filters.count);
        list.w_bytes = bytes / NNC_POINTS;
        list.w = (points){(char *)packed_filters(work, next.panel, channels.first), list.w_bytes};
    } else {
        list.filters = filters, list.channels = channels;
    }
    if (!plan->prefetches_images) return list;
    if (next.panel == next.panels.first)
        list.images[list.image_count++] = (image_part){X, next.tiles, channels};
    if (now.block == work->channel_blocks - 1) {
        int skip = ADDENDS + addend_count(work) - 1;
        image_part y = {Y, now.tiles, filters_of(plan, now.panel)};
        list.images[list.image_count++] = y;
        if (skip >= ADDENDS && plan->width.strides[skip] &&
            work->operands[skip] != work->operands[Y])
            list.images[list.image_count++] = (image_part){skip, y.tiles, y.channels};
    }
    return list;
}

// Adds one block of channels to the sums of some tiles.
static void multiply_block(const job *work, workspace memory, progress now) {
    const nnc_winograd *plan = work->plan;
    range tiles = now.tiles, channels = channels_of(plan, now.block);
    int64_t planes = plan->planes.taps, first_slot = slot_of(plan, tiles.first);
    int64_t row_bytes = packed_row_bytes(filters_of(plan, now.panel).count);
    row_pointers rows[NNC_MAX_BLOCK_TILES + TILE_ROWS];
    for (int64_t t = 0; t < tiles.count + TILE_ROWS; t++) {
        int64_t row = min64(t, tiles.count - 1),
                slot = slot_of(plan, tiles.first + row) - first_slot;
        rows[t] = (row_pointers){.c = memory.y.data + row * row_bytes,
                                 .a = memory.x.data + slot * slot_bytes(plan)};
    }
    depth_run runs[NNC_MAX_PLANE_TAPS];
    for (int64_t plane = 0; plane < planes; plane++)
        runs[plane] = (depth_run){plane * slot_bytes(plan), plane * row_bytes, channels.count};

    if (work->operands[SHARED_W])
        memory.w = shared_filters(work, now.panel, now.block);
    else
        transform_filters(work, memory.w, now.panel, channels);
    register_tile tile = {
        .rows = rows,
        .row_count = tiles.count,
        .column_count = row_bytes / REAL_BYTES,
        .runs = runs,
        .runs_end = runs + planes,
        .a_step = REAL_BYTES,
        .b_step = planes * row_bytes,
        .b_follows_runs = true,
        .accumulates = now.block > 0,
    };
    prefetch_plan next = plan_prefetches(work, now, channels.count * planes * row_bytes);
    multiply_points(work, tile, memory.x, memory.w, memory.y, &next);
}

static void convolve_task(const void *argument, int64_t task) {
    const job *work = argument;
    const nnc_winograd *plan = work->plan;
    range tiles =
        split_evenly((range){0, work->tile_count}, work->tile_blocks, task % work->tile_blocks);
    range panels =
        split_evenly((range){0, work->panel_count}, work->filter_blocks, task / work->tile_blocks);
    for (int64_t block = 0; block < work->channel_blocks; block++) {
        workspace memory = workspace_for(plan);
        transform_inputs(work, memory.x, slots_of(plan, tiles), channels_of(plan, block));
        for (int64_t p = panels.first; p < end_of(panels); p++) {
            multiply_block(work, memory, (progress){tiles, panels, p, block});
            int64_t row_bytes = packed_row_bytes(filters_of(plan, p).count);
            for (int64_t t = 0; block == work->channel_blocks - 1 && t < tiles.count; t++)
                finish_tile(work, moved(memory.y, t * row_bytes), tiles.first + t, p);
            // Sums that are complete after one block need not be kept.
            if (work->channel_blocks > 1) memory.y.data += tiles.count * PANEL_BYTES;
        }
    }
}

// The order of the sums does not depend on how tiles and panels are grouped, so the grouping can
// give each thread the same number of tasks.
static void partition_for_threads(job *work) {
    int64_t threads = nnc_thread_count(),
            blocks = ceil_div(work->tile_count, work->plan->block_tiles);
    if (blocks * work->filter_blocks < threads)
        work->filter_blocks = min64(ceil_div(threads, blocks), work->panel_count);
    int64_t tasks = ceil_div(blocks * work->filter_blocks, threads) * threads;
    work->tile_blocks = min64(tasks / work->filter_blocks, ceil_div(work->tile_count, TILE_ROWS));
}

EXPORTED int VARIANT(winograd)(const nnc_winograd *plan, char *const *operands) {
    job work = job_of(plan, operands);
    if (operands[SHARED_W])
        nnc_parallel_for(ceil_div(plan->channels, LANES) * work.panel_count, share_filters_task,
                         &work);
    partition_for_threads(&work);
    nnc_parallel_for(work.tile_blocks * work.filter_blocks, convolve_task, &work);
    return NNC_OK;
}
