// Winograd's convolution and its filter gradient. Each of the 36 points is a small matrix product
// of tiles by channels by filters, which the GEMM's register tiles compute while all that a task
// transforms stays in its core's cache.
//
// Filters are transformed anew by every run: reading four times their bytes from memory would cost
// more. A tile is one plane of one stack of patches, and planes are counted first, so the taps of a
// 3-D filter find their transformed inputs in adjacent slots.
#include "cpu/microkernel.h"
#include "cpu/tile.h"
#include "cpu/toom_cook.h"
#include "cpu/walk.h"
#include "runtime/run.h"
#include "runtime/workers.h"

// W is packed in panels of [channel][plane][row][column][filters]. SHARED_W, if given, is room to
// transform it once for all tasks.
enum { Y, X, ADDENDS, W = ADDENDS + 2, SHARED_W };
enum { PANEL_BYTES = PANEL_COLUMNS * REAL_BYTES };

typedef struct {
    const nnc_winograd *plan;
    char *const *operands;
    int64_t tile_rows, tile_columns; // outputs of one tile
    int64_t tiles_down, tiles_across, tile_count;
    int64_t panel_count, channel_blocks, filter_blocks, tile_blocks;
} job;

typedef struct {
    int64_t first, count;
} range;

INLINE range piece_of(int64_t total, int64_t step, int64_t index) {
    return (range){index * step, lesser(step, total - index * step)};
}

INLINE range share_of(range whole, int64_t count, int64_t index) {
    int64_t first = share_start(whole.count, count, index);
    return (range){whole.first + first, share_start(whole.count, count, index + 1) - first};
}

static job job_of(const nnc_winograd *plan, char *const *operands) {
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

// A stack has a slot for each plane that it reads. This is the first that a tile reads.
INLINE int64_t slot_of(const nnc_winograd *plan, int64_t tile) {
    if (plan->planes.taps == 1) return tile;
    return tile + tile / plan->planes.outputs * (plan->planes.taps - 1);
}

INLINE range slots_of(const nnc_winograd *plan, range tiles) {
    int64_t first = slot_of(plan, tiles.first), last = slot_of(plan, tiles.first + tiles.count - 1);
    return (range){first, last + plan->planes.taps - first};
}

INLINE int64_t slot_bytes(const nnc_winograd *plan) { return plan->block_channels * REAL_BYTES; }

// Where a tile's first output lies.
typedef struct {
    int64_t image, plane, row, column;
} position;

INLINE position position_of(const job *work, int64_t index, int64_t stack_height) {
    int64_t stack = index / stack_height, band = stack / work->tiles_across;
    return (position){band / work->tiles_down, index % stack_height,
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

INLINE bool is_three_by_three(const nnc_winograd *plan) {
    return plan->height.taps == 3 && plan->width.taps == 3;
}

INLINE lanes lanes_at(int64_t first, int64_t total) {
    return (lanes){first, lesser(LANES, total - first), false};
}

static void spread_slots(const job *work, points to, range slots, range channels) {
    const nnc_winograd *plan = work->plan;
    for (int64_t s = 0; s < slots.count; s++, to.data += slot_bytes(plan)) {
        position at =
            position_of(work, slots.first + s, plan->planes.outputs + plan->planes.taps - 1);
        patch cells = patch_at(work, X, at, channels.first);
        int64_t c = 0;
        if (is_whole(&cells, SIDE, SIDE))
            for (; c + LANES <= channels.count; c += LANES)
                spread_lanes(moved(to, c * REAL_BYTES), &cells, (lanes){c, LANES, true});
        for (; c < channels.count; c += LANES)
            spread_lanes(moved(to, c * REAL_BYTES), &cells, lanes_at(c, channels.count));
    }
}

// The sizes of a 3×3 filter and of its tiles have code of their own, without branches.
static void evaluate_patch(points to, const patch *cells, int64_t rows, int64_t columns,
                           int64_t channels) {
    int64_t c = 0, side = rows == columns && is_whole(cells, rows, columns) ? rows : 0;
    for (; side == 3 && c + LANES <= channels; c += LANES)
        evaluate_lanes(moved(to, c * REAL_BYTES), cells, 3, 3, (lanes){c, LANES, true});
    for (; side == 4 && c + LANES <= channels; c += LANES)
        evaluate_lanes(moved(to, c * REAL_BYTES), cells, 4, 4, (lanes){c, LANES, true});
    for (; c < channels; c += LANES)
        evaluate_lanes(moved(to, c * REAL_BYTES), cells, rows, columns, lanes_at(c, channels));
}

// One plane of one channel, of the filters in a panel.
INLINE patch filter_patch(const job *work, int64_t panel, int64_t channel, int64_t plane) {
    const nnc_winograd *plan = work->plan;
    int64_t rows = plan->height.taps, columns = plan->width.taps, planes = plan->planes.taps;
    int64_t bytes = packed_row_bytes(piece_of(plan->filters, PANEL_COLUMNS, panel).count);
    int64_t offset =
        panel * plan->channels * planes * PANEL_BYTES + (channel * planes + plane) * bytes;
    return (patch){(uintptr_t)work->operands[W] + offset * rows * columns, columns * bytes, bytes,
                   .end_row = rows, .end_column = columns};
}

// Each point of `to` is [channel][plane][filters].
static void evaluate_filters(const job *work, points to, int64_t panel, range channels) {
    const nnc_winograd *plan = work->plan;
    patch cells = filter_patch(work, panel, channels.first, 0);
    for (int64_t left = channels.count * plan->planes.taps; left > 0; left--) {
        evaluate_patch(to, &cells, cells.end_row, cells.end_column,
                       cells.column_stride / REAL_BYTES);
        to.data += cells.column_stride;
        cells.origin += cells.end_row * cells.row_stride;
    }
}

INLINE points shared_filters(const job *work, int64_t panel, int64_t channel_block) {
    int64_t block = panel * work->channel_blocks + channel_block, spacing = work->plan->w_spacing;
    return (points){work->operands[SHARED_W] + block * NNC_POINTS * spacing, spacing};
}

static void share_filters_task(const void *argument, int64_t task) {
    const job *work = argument;
    const nnc_winograd *plan = work->plan;
    int64_t panel = task % work->panel_count;
    range channels = piece_of(plan->channels, LANES, task / work->panel_count);
    int64_t channel_bytes = plan->planes.taps * filter_patch(work, panel, 0, 0).column_stride;
    points to = shared_filters(work, panel, channels.first / plan->block_channels);
    evaluate_filters(work, moved(to, channels.first % plan->block_channels * channel_bytes), panel,
                     channels);
}

// The plain sum of products. A NaN or an infinity spoils a whole tile, not just the outputs whose
// windows hold it, so such tiles are computed again with this.
static vec convolve_directly(const job *work, position at, int64_t panel, int64_t lane) {
    vec sum = splat(0);
    for (int64_t plane = 0; plane < work->plan->planes.taps; plane++, at.plane++) {
        patch x = patch_at(work, X, at, 0);
        for (int64_t c = 0; c < work->plan->channels; c++) {
            patch w = filter_patch(work, panel, c, plane);
            for (int64_t r = 0; r < w.end_row; r++)
                for (int64_t s = 0; s < w.end_column; s++) {
                    real input = has_cell(&x, r, s) ? ((const real *)cell_of(&x, r, s))[c] : 0;
                    sum = add_multiple(sum, input, load(cell_of(&w, r, s) + lane * REAL_BYTES));
                }
        }
    }
    return sum;
}

typedef struct {
    position at;
    int64_t panel, addend_count;
    patch y, addends[2];
} destination;

INLINE void store_output(const job *work, const destination *to, int row, int column, lanes at,
                         vec value) {
    if (to->addend_count > 0) value += read_cell(&to->addends[0], row, column, at);
    if (to->addend_count > 1) value += read_cell(&to->addends[1], row, column, at);
    if (work->plan->rectifies) value = rectified(value);
    store_first(cell_of(&to->y, row, column) + at.first * REAL_BYTES, value, at.count);
}

static void redo_outputs(const job *work, const destination *to, lanes at) {
    for (int r = 0; r < lesser(work->tile_rows, to->y.end_row); r++)
        for (int c = 0; c < lesser(work->tile_columns, to->y.end_column); c++) {
            position output = {to->at.image, to->at.plane, to->at.row + r, to->at.column + c};
            store_output(work, to, r, c, at, convolve_directly(work, output, to->panel, at.first));
        }
}

INLINE void collect_outputs(const job *work, const destination *to, points sums, int64_t rows,
                            int64_t columns, lanes at) {
    line values[SIDE];
    collect_lanes(values, moved(sums, at.first * REAL_BYTES), rows, columns);
    vec total = splat(0);
    EACH_POINT(r) {
        vec row_total = splat(0);
        EACH_POINT(c)
        if (r < rows && c < columns && r < SIDE - 1 && c < SIDE - 1) row_total += values[r][c];
        total += row_total;
    }
    if (any_lane(is_nan(total - total) & first_lanes(at.count))) return redo_outputs(work, to, at);
    UNROLLED
        for (int r = 0; r < SIDE - 1; r++) UNROLLED
                for (int c = 0; c < SIDE - 1; c++)
                    if (r < rows && c < columns && (at.whole || has_cell(&to->y, r, c)))
                        store_output(work, to, r, c, at, values[r][c]);
}

static void finish_tile(const job *work, points sums, int64_t tile, int64_t panel) {
    const nnc_winograd *plan = work->plan;
    range filters = piece_of(plan->filters, PANEL_COLUMNS, panel);
    position at = position_of(work, tile, plan->planes.outputs);
    destination to = {at,
                      panel,
                      !!work->operands[ADDENDS] + !!work->operands[ADDENDS + 1],
                      patch_at(work, Y, at, filters.first),
                      {patch_at(work, ADDENDS, at, filters.first),
                       patch_at(work, ADDENDS + 1, at, filters.first)}};
    int64_t c = 0;
    if (is_three_by_three(plan) && is_whole(&to.y, 4, 4))
        for (; c + LANES <= filters.count; c += LANES)
            collect_outputs(work, &to, sums, 4, 4, (lanes){c, LANES, true});
    for (; c < filters.count; c += LANES)
        collect_outputs(work, &to, sums, work->tile_rows, work->tile_columns,
                        lanes_at(c, filters.count));
    for (int64_t r = 0; plan->activation && r < lesser(work->tile_rows, to.y.end_row); r++) {
        plain_tile row = {cell_of(&to.y, r, 0), to.y.column_stride};
        ((formula *)plan->activation)((plain_tile[]){row, row},
                                      lesser(work->tile_columns, to.y.end_column), filters.count,
                                      NULL);
    }
}

// The same product at every point. `tile` describes it at the first, for all of `row_count` rows.
// Meanwhile `ahead_bytes` are fetched for each point, from `ahead` on.
static void multiply_points(register_tile tile, int64_t a_spacing, points b, int64_t c_spacing,
                            points ahead, int64_t ahead_bytes) {
    const row_pointers *rows = tile.rows;
    int64_t turns = pieces(tile.row_count, TILE_ROWS), steps = 0;
    int64_t height = tile.row_count / turns, taller = tile.row_count % turns;
    for (const depth_run *run = tile.runs; run < tile.runs_end; run++) steps += run->length;
    tile.ahead_step = lesser(64, pieces(ahead_bytes, turns * steps));
    microkernel *kernels[] = {choose_microkernel(NNC_OUTER, height, tile.column_count),
                              choose_microkernel(NNC_OUTER, height + !!taller, tile.column_count)};
    for (int point = 0; point < NNC_POINTS; point++) {
        tile.rows = rows;
        tile.a_offset = point * a_spacing;
        tile.b = b.data + point * b.spacing;
        tile.first_column = point * c_spacing / REAL_BYTES;
        tile.ahead = ahead.data + point * ahead.spacing;
        for (int64_t turn = 0; turn < turns; turn++, tile.rows += tile.row_count) {
            tile.row_count = height + (turn < taller);
            kernels[turn < taller](&tile);
            tile.ahead += steps * tile.ahead_step;
        }
    }
}

// A task's workspace holds the three transforms in turn.
typedef struct {
    points x, y, w;
} workspace;

INLINE workspace workspace_for(const nnc_winograd *plan) {
    char *x = nnc_workspace(), *y = x + NNC_POINTS * plan->x_spacing;
    return (workspace){{x, plan->x_spacing},
                       {y, plan->y_spacing},
                       {y + NNC_POINTS * plan->y_spacing, plan->w_spacing}};
}

// Adds one block of channels to the sums of some tiles.
static void multiply_block(const job *work, workspace memory, range tiles, int64_t panel,
                           int64_t block) {
    const nnc_winograd *plan = work->plan;
    points x = memory.x, sums = memory.y, w = memory.w, ahead;
    range channels = piece_of(plan->channels, plan->block_channels, block);
    int64_t planes = plan->planes.taps,
            columns = piece_of(plan->filters, PANEL_COLUMNS, panel).count;
    int64_t row_bytes = packed_row_bytes(columns), first_slot = slot_of(plan, tiles.first);
    row_pointers rows[NNC_MAX_BLOCK_TILES + TILE_ROWS];
    for (int64_t t = 0; t < tiles.count + TILE_ROWS; t++) {
        int64_t row = lesser(t, tiles.count - 1),
                slot = slot_of(plan, tiles.first + row) - first_slot;
        rows[t] =
            (row_pointers){.c = sums.data + row * row_bytes, .a = x.data + slot * slot_bytes(plan)};
    }
    depth_run runs[NNC_MAX_PLANE_TAPS];
    for (int64_t plane = 0; plane < planes; plane++)
        runs[plane] = (depth_run){plane * slot_bytes(plan), plane * row_bytes, channels.count};

    int64_t ahead_bytes = channels.count * planes * row_bytes;
    if (work->operands[SHARED_W]) {
        w = shared_filters(work, panel, block);
        ahead = moved(w, w.spacing);
    } else {
        evaluate_filters(work, w, panel, channels);
        ahead_bytes = ahead_bytes * plan->height.taps * plan->width.taps / NNC_POINTS;
        patch next = filter_patch(work, panel, channels.first + channels.count, 0);
        ahead = (points){(char *)next.origin, ahead_bytes};
    }
    register_tile tile = {
        .rows = rows,
        .row_count = tiles.count,
        .column_count = row_bytes / REAL_BYTES,
        .runs = runs,
        .runs_end = runs + planes,
        .a_step = REAL_BYTES,
        .b_step = planes * row_bytes,
        .b_follows_runs = true,
        .accumulates = block > 0,
    };
    multiply_points(tile, x.spacing, w, sums.spacing, ahead, ahead_bytes);
}

static void convolve_task(const void *argument, int64_t task) {
    const job *work = argument;
    const nnc_winograd *plan = work->plan;
    range tiles =
        share_of((range){0, work->tile_count}, work->tile_blocks, task % work->tile_blocks);
    range panels =
        share_of((range){0, work->panel_count}, work->filter_blocks, task / work->tile_blocks);
    int64_t panel_bytes = tiles.count * PANEL_BYTES;
    for (int64_t block = 0; block < work->channel_blocks; block++) {
        workspace memory = workspace_for(plan);
        spread_slots(work, memory.x, slots_of(plan, tiles),
                     piece_of(plan->channels, plan->block_channels, block));
        for (int64_t p = panels.first; p < panels.first + panels.count; p++) {
            multiply_block(work, memory, tiles, p, block);
            int64_t row_bytes = packed_row_bytes(piece_of(plan->filters, PANEL_COLUMNS, p).count);
            for (int64_t t = 0; block == work->channel_blocks - 1 && t < tiles.count; t++)
                finish_tile(work, moved(memory.y, t * row_bytes), tiles.first + t, p);
            // Sums that are complete after one block need not be kept.
            if (work->channel_blocks > 1) memory.y.data += panel_bytes;
        }
    }
}

// No sum depends on how tiles and panels are grouped, so the threads can get equal numbers of
// tasks.
static void divide_for_threads(job *work) {
    int64_t threads = nnc_thread_count(),
            blocks = pieces(work->tile_count, work->plan->block_tiles);
    if (blocks * work->filter_blocks < threads)
        work->filter_blocks = lesser(pieces(threads, blocks), work->panel_count);
    int64_t tasks = pieces(blocks * work->filter_blocks, threads) * threads;
    work->tile_blocks = lesser(tasks / work->filter_blocks, pieces(work->tile_count, TILE_ROWS));
}

EXPORTED int VARIANT(winograd)(const nnc_winograd *plan, char *const *operands) {
    job work = job_of(plan, operands);
    if (operands[SHARED_W])
        nnc_parallel_for(pieces(plan->channels, LANES) * work.panel_count, share_filters_task,
                         &work);
    divide_for_threads(&work);
    nnc_parallel_for(work.tile_blocks * work.filter_blocks, convolve_task, &work);
    return NNC_OK;
}

// Adds some tiles to the sums of one block of channels, which lie as [channel][plane][filters].
static void correlate_tiles(const job *work, range tiles, range channels, range filters,
                            bool accumulates) {
    const nnc_winograd *plan = work->plan;
    int64_t planes = plan->planes.taps, row_bytes = packed_row_bytes(filters.count);
    workspace memory = workspace_for(plan);
    points x = memory.x, dy = memory.y, sums = memory.w;
    range slots = slots_of(plan, tiles);
    spread_slots(work, x, slots, channels);

    depth_run runs[NNC_MAX_BLOCK_TILES], *run = runs;
    *run = (depth_run){0};
    for (int64_t t = 0; t < tiles.count; t++, run->length++) {
        position at = position_of(work, tiles.first + t, plan->planes.outputs);
        patch cells = patch_at(work, Y, at, filters.first);
        evaluate_patch(moved(dy, t * row_bytes), &cells, work->tile_rows, work->tile_columns,
                       filters.count);
        if (t > 0 && at.plane == 0 && planes > 1)
            *++run = (depth_run){.a_offset = (slot_of(plan, tiles.first + t) - slots.first) *
                                             slot_bytes(plan)};
    }
    int64_t row_count = channels.count * planes;
    row_pointers rows[NNC_MAX_BLOCK_TILES + TILE_ROWS];
    for (int64_t r = 0; r < row_count + TILE_ROWS; r++) {
        int64_t row = lesser(r, row_count - 1);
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
    multiply_points(tile, x.spacing, dy, sums.spacing, moved(dy, dy.spacing),
                    tiles.count * row_bytes);
}

INLINE void collect_taps(real *to, int64_t tap_stride, points sums, int64_t rows, int64_t columns,
                         int64_t count) {
    line values[SIDE];
    collect_lanes(values, sums, rows, columns);
    UNROLLED
        for (int r = 0; r < SIDE - 1; r++) UNROLLED
                for (int c = 0; c < SIDE - 1; c++)
                    if (r < rows && c < columns)
                        store_first(to + (r * columns + c) * tap_stride, values[r][c], count);
}

static void correlate_task(const void *argument, int64_t task) {
    const job *work = argument;
    const nnc_winograd *plan = work->plan;
    int64_t block = task % work->channel_blocks,
            panel = task / work->channel_blocks % work->panel_count;
    int64_t part = task / work->channel_blocks / work->panel_count;
    range channels = piece_of(plan->channels, plan->block_channels, block);
    range filters = piece_of(plan->filters, PANEL_COLUMNS, panel);
    range tiles = share_of((range){0, work->tile_count}, plan->part_count, part);
    for (int64_t i = 0, count = pieces(tiles.count, plan->block_tiles); i < count; i++)
        correlate_tiles(work, share_of(tiles, count, i), channels, filters, i > 0);

    points sums = workspace_for(plan).w;
    int64_t rows = plan->height.taps, columns = plan->width.taps;
    int64_t plane_stride = rows * columns * plan->filters;
    real *dw = (real *)work->operands[W] + filters.first +
               (part * plan->channels + channels.first) * plan->planes.taps * plane_stride;
    for (int64_t left = channels.count * plan->planes.taps; left > 0; left--, dw += plane_stride)
        for (int64_t k = 0; k < filters.count; k += LANES, sums.data += VECTOR_BYTES) {
            int64_t count = lesser(LANES, filters.count - k);
            if (is_three_by_three(plan))
                collect_taps(dw + k, plan->filters, sums, 3, 3, count);
            else
                collect_taps(dw + k, plan->filters, sums, rows, columns, count);
        }
}

// Reads dy as Y, and writes W as [part][channel][plane][row][column][filter].
EXPORTED int VARIANT(winograd_gradient)(const nnc_winograd *plan, char *const *operands) {
    job work = job_of(plan, operands);
    nnc_parallel_for(plan->part_count * work.panel_count * work.channel_blocks, correlate_task,
                     &work);
    return NNC_OK;
}
