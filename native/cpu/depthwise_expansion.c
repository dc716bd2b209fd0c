// The first half of an inverted residual block, as in MobileNet: a 1 by 1 convolution expands the
// channels severalfold, and a depthwise convolution follows. The expanded image is the largest in
// such a network. Here it is never written: each depthwise task computes the part that it needs,
// straight into the padded form in which it would otherwise have staged it.
#include "cpu/depthwise.h"

#include "cpu/strip.h"

// Returns the part of `inputs` that lies inside an image of `size`.
INLINE range inside(range inputs, int64_t size) {
    int64_t first = inputs.first > 0 ? inputs.first : 0, end = min64(end_of(inputs), size);
    return end > first ? (range){first, end - first} : (range){inputs.first, 0};
}

// Queues prefetches of the depthwise filters, and of the next task's 1 by 1 filters, which all come
// from memory. The block's outputs follow, as far as the list has room.
static void list_prefetches(prefetch_list *list, const job *work, const block *at) {
    const nnc_depthwise *plan = work->plan;
    int64_t bytes = at->channels.count * REAL_BYTES, depth = plan->expansion.depth;
    range next = range_after(at->channels, plan->channels.size), rows = at->down.outputs;
    clear_prefetches(list);
    queue_rows(list, (uintptr_t)work->operands[W] + at->channels.first * REAL_BYTES,
               plan->channels.size * REAL_BYTES, plan->height.taps * plan->width.taps, bytes);
    queue_lines(list, (uintptr_t)work->operands[EXPANSION_W] + next.first * depth * REAL_BYTES,
                next.count * depth * REAL_BYTES);
    for (int64_t r = rows.first; r < end_of(rows) && list->count < MAX_PREFETCHES; r++)
        queue_rows(list, (uintptr_t)image_tile(work, at, Y, r, at->across.outputs.first).data,
                   plan->width.y_stride, at->across.outputs.count, bytes);
}

// `to` is the cell of the first of `rows` and `columns`.
static void expand(const job *work, const block *at, range rows, range columns, cell *to) {
    const nnc_depthwise *plan = work->plan;
    const nnc_expansion *expansion = &plan->expansion;
    int64_t line = at->across.inputs.count, plane_bytes = staged_cells(at) * sizeof(cell);
    bool rows_adjoin = plan->height.x_stride == columns.count * plan->width.x_stride;
    depth_run run = {.length = expansion->depth};
    strip part = {
        .row_count = columns.count * (rows_adjoin ? rows.count : 1),
        .a_stride = plan->width.x_stride,
        .runs = &run,
        .runs_end = &run + 1,
        .addend_count = work->operands[EXPANSION_BIAS] != NULL,
        .activation = &expansion->activation,
        .c_stride = sizeof(cell),
        .c_vector_stride = CELL_VECTORS == 1 ? plane_bytes : VECTOR_BYTES,
        .line_length = columns.count,
        .line_gap = (line - columns.count) * sizeof(cell),
    };
    prefetch_list list;
    list_prefetches(&list, work, at);
    int64_t strips = rows_adjoin ? 1 : rows.count, tiles = 0;
    for (int64_t left = at->channels.count; left > 0; left -= expansion->panel_columns)
        tiles += strips * tiles_of_strip(part.row_count, min64(left, expansion->panel_columns));
    part.prefetches = paced_prefetcher(&list, tiles * expansion->depth);
    // x has no stride for the expanded channels.
    const char *x = image_tile(work, at, X, rows.first, columns.first).data;
    for (int64_t c = 0; c < at->channels.count; c += expansion->panel_columns) {
        int64_t offset = (at->channels.first + c) * REAL_BYTES;
        part.column_count = min64(expansion->panel_columns, at->channels.count - c);
        part.b = work->operands[EXPANSION_W] + offset * expansion->depth;
        if (part.addend_count) part.addends[0].data = work->operands[EXPANSION_BIAS] + offset;
        char *cells =
            (char *)to + c / NNC_CELL_CHANNELS * plane_bytes + c % NNC_CELL_CHANNELS * REAL_BYTES;
        for (int64_t r = 0; r < strips; r++) {
            part.a = x + r * plan->height.x_stride, part.c = cells + r * line * sizeof(cell);
            multiply_strip(&part);
        }
    }
}

void stage_expansion(const job *work, const block *at, cell *to) {
    const nnc_depthwise *plan = work->plan;
    range rows = inside(at->down.inputs, plan->height.inputs);
    range columns = inside(at->across.inputs, plan->width.inputs);
    int64_t line = at->across.inputs.count, plane = staged_cells(at);
    int64_t planes = ceil_div(at->channels.count, NNC_CELL_CHANNELS);
    if (!rows.count || !columns.count) return clear(to, planes * plane + ROW_SLACK);

    int64_t first = (rows.first - at->down.inputs.first) * line + columns.first -
                    at->across.inputs.first,
            end = first + (rows.count - 1) * line + columns.count;
    // Stale lanes could be subnormal, which would slow the arithmetic.
    if (at->channels.count % NNC_CELL_CHANNELS) clear(to + (planes - 1) * plane, plane);
    expand(work, at, rows, columns, to + first);
    for (cell *cells = to; cells < to + planes * plane; cells += plane) {
        activate_in_cache(&plan->expansion.activation,
                          (plain_tile){(char *)(cells + first), line * sizeof(cell)}, rows.count,
                          columns.count * NNC_CELL_CHANNELS);
        clear(cells, first);
        for (int64_t gap = first + columns.count; gap < end; gap += line)
            clear(cells + gap, line - columns.count);
        clear(cells + end, plane - end);
    }
    clear(to + planes * plane, ROW_SLACK);
}
