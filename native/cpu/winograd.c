#include "cpu/winograd.h"

void transform_inputs(const job *work, points to, range slots, range channels) {
    const nnc_winograd *plan = work->plan;
    for (int64_t s = slots.first; s < end_of(slots); s++, to.data += slot_bytes(plan)) {
        position at = position_of(work, s, plan->planes.outputs + plan->planes.taps - 1);
        patch cells = patch_at(work, X, at, channels.first);
        int64_t c = 0;
        if (is_whole(&cells, SIDE, SIDE))
            for (; c + LANES <= channels.count; c += LANES)
                input_transform_2d(moved(to, c * REAL_BYTES), &cells, (lanes){c, LANES, true});
        for (; c < channels.count; c += LANES)
            input_transform_2d(moved(to, c * REAL_BYTES), &cells, lanes_at(c, channels.count));
    }
}

// Square patches with no missing cell get specialised code without branches.
void transform_filter_patch(points to, const patch *from, int64_t rows, int64_t columns,
                            int64_t channels) {
    const patch copy = *from, *cells = &copy; // which no store can change
    int64_t c = 0;
    UNROLLED
        for (int side = 2; side < SIDE; side++)
            if (rows == side && columns == side && is_whole(cells, side, side))
                for (; c + LANES <= channels; c += LANES)
                    filter_transform_2d(moved(to, c * REAL_BYTES), cells, side, side,
                                        (lanes){c, LANES, true});
    for (; c < channels; c += LANES)
        filter_transform_2d(moved(to, c * REAL_BYTES), cells, rows, columns, lanes_at(c, channels));
}

// Queues prefetches for one tile. For x, that is only the inputs that the patches above, to the
// left and in earlier planes have not already loaded.
static void prefetch_tile(prefetch_list *list, const job *work, const image_part *part,
                          int64_t tile) {
    const nnc_winograd *plan = work->plan;
    position at = position_of(work, tile, plan->planes.outputs);
    if (part->operand == X) {
        at.plane += plan->planes.taps - 1;
        at.row += plan->height.taps - 1, at.column += plan->width.taps - 1;
    }
    patch cells = patch_at(work, part->operand, at, part->channels.first);
    int64_t rows = min64(work->tile_rows, cells.end_row);
    int64_t columns = min64(work->tile_columns, cells.end_column);
    for (int64_t r = 0; r < rows; r++)
        queue_rows(list, (uintptr_t)cell_of(&cells, r, 0), cells.column_stride, columns,
                   part->channels.count * REAL_BYTES);
}

// Queues one point's part of the prefetches of unpacked filters. W is divided among the points
// along the filters or the channels, whichever have the larger stride.
static void prefetch_filters(prefetch_list *list, const job *work, const prefetch_plan *next,
                             int point) {
    const nnc_filter_strides *w = &work->plan->w;
    bool by_filters = w->filter > w->channel;
    range filters = by_filters ? split_evenly(next->filters, NNC_POINTS, point) : next->filters;
    range channels = by_filters ? next->channels : split_evenly(next->channels, NNC_POINTS, point);
    uintptr_t start =
        (uintptr_t)work->operands[W] + filters.first * w->filter + channels.first * w->channel;
    if (by_filters)
        queue_rows(list, start, w->filter, filters.count, channels.count * w->channel);
    else
        queue_rows(list, start, w->channel, channels.count, filters.count * w->filter);
}

static void list_prefetches(prefetch_list *list, const job *work, const prefetch_plan *next,
                            int point) {
    queue_lines(list, (uintptr_t)next->w.data + point * next->w.spacing, next->w_bytes);
    if (next->filters.count > 0) prefetch_filters(list, work, next, point);
    for (const image_part *part = next->images; part < next->images + next->image_count; part++) {
        int64_t first = part->tiles.count * point / NNC_POINTS;
        for (int64_t t = first; t < part->tiles.count * (point + 1) / NNC_POINTS; t++)
            prefetch_tile(list, work, part, part->tiles.first + t);
    }
}

void multiply_points(const job *work, register_tile tile, points a, points b, points c,
                     const prefetch_plan *next) {
    const row_pointers *rows = tile.rows;
    int64_t turns = ceil_div(tile.row_count, TILE_ROWS);
    int64_t height = tile.row_count / turns, taller = tile.row_count % turns;
    microkernel *kernels[] = {choose_microkernel(NNC_OUTER, height, tile.column_count),
                              choose_microkernel(NNC_OUTER, height + !!taller, tile.column_count)};
    int64_t depth = 0;
    for (const depth_run *run = tile.runs; run < tile.runs_end; run++) depth += run->length;
    prefetch_list prefetches;
    for (int point = 0; point < NNC_POINTS; point++) {
        clear_prefetches(&prefetches);
        list_prefetches(&prefetches, work, next, point);
        tile.prefetches = paced_prefetcher(&prefetches, turns * depth);
        tile.rows = rows;
        tile.a_offset = point * a.spacing;
        tile.b = b.data + point * b.spacing;
        tile.first_column = point * c.spacing / REAL_BYTES;
        for (int64_t turn = 0; turn < turns; turn++, tile.rows += tile.row_count) {
            tile.row_count = height + (turn < taller);
            kernels[turn < taller](&tile);
            advance_prefetcher(&tile.prefetches, depth);
        }
    }
}
