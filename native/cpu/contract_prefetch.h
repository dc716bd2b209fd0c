// What the GEMM driver in contract.c prefetches while its microkernels run. See prefetch.h for how.
#pragma once
#include "cpu/contract_block.h"

// Returns the block of B that is needed after `now`: by this task, or else probably by this
// thread's next task.
static block next_block(const partition *work, block now) {
    const nnc_contract *contract = work->contract;
    now.depth = range_after(now.depth, contract->depth.count);
    if (now.depth.count == 0) {
        now.depth = piece_of(contract->depth.count, contract->block_depth, 0);
        now.panels = now.next_panels;
    }
    return now;
}

// Queues prefetches for part `index` of `count` equal parts of a block of B, and of A if that is
// packed along with it.
static void prefetch_b(const partition *work, const block *next, int64_t count, int64_t index,
                       workspace *memory) {
    const nnc_contract *contract = work->contract;
    int64_t step = contract->depth.axes[0].strides[B], across = contract->columns.strides[B];
    if (HAS_CODES(contract)) {
        range depth = split_evenly(next->depth, count, index);
        for (int64_t panel = next->panels.first; panel < end_of(next->panels); panel++) {
            code_panel codes = codes_of(work, next, panel);
            int64_t bits = codes.matrix->bits * codes.row_bytes / WORD_BYTES;
            queue_lines(&memory->prefetches, (uintptr_t)codes.words + depth.first * bits / 8,
                        depth.count * bits / 8);
        }
        return;
    }
    if (contract->b_source == NNC_B_PACKED) {
        range depth = split_evenly((range){0, next->depth.count}, count, index);
        for (int64_t panel = next->panels.first; panel < end_of(next->panels); panel++) {
            int64_t bytes = prepacked_row_bytes(work, panel);
            queue_lines(&memory->prefetches,
                        (uintptr_t)prepacked_panel(work, next, panel) + depth.first * bytes,
                        depth.count * bytes);
        }
        return;
    }
    range depth = next->depth, columns = columns_in(work, next->panels);
    bool dense_rows = across == stored_bytes(contract->b_dtype);
    if (dense_rows)
        depth = split_evenly(depth, count, index);
    else
        columns = split_evenly(columns, count, index);
    depth_run *run = memory->next_runs;
    for (int64_t left = list_steps(work, next, depth, run); left > 0; left--, run++) {
        uintptr_t start = (uintptr_t)next->b + run->b_offset + columns.first * across;
        if (dense_rows)
            queue_rows(&memory->prefetches, start, step, run->length, columns.count * across);
        else
            queue_rows(&memory->prefetches, start, across, columns.count, run->length * step);
        if (contract->packs_a && dense_rows)
            queue_rows(&memory->prefetches, (uintptr_t)next->a + run->a_offset,
                       contract->depth.axes[0].strides[A], run->length,
                       next->row_count * REAL_BYTES);
    }
}

static void prefetch_next_product(const first_block *next, int64_t count, int64_t index,
                                  prefetch_list *list) {
    range lines = split_evenly((range){0, next->panel_bytes / CACHE_LINE}, count, index);
    queue_rows(list, next->start + lines.first * CACHE_LINE, next->panel_stride, next->panels,
               lines.count * CACHE_LINE);
}

// Sets up the prefetches of row tile `index` of `count`, for the microkernel for few rows. Only the
// first tile reads new data, but all take an equal share of the prefetches, so that memory is never
// idle. They start far enough ahead that the first tile does not catch up with them.
INLINE void prefetch_stream(register_tile *tile, const partition *work, const block *now,
                            int64_t count, int64_t index) {
    tile->ahead_step = ceil_div(PANEL_COLUMNS * stored_bytes(work->contract->b_dtype), count);
    tile->ahead = (uintptr_t)prepacked_panel(work, now, now->panels.first) + PREFETCH_BYTES +
                  (count - 1 + index) * tile->ahead_step * now->depth.count;
}

// Queues prefetches for what the microkernels will read and write in some rows.
static void prefetch_rows(prefetch_list *list, const register_tile *tile, const row_pointers *rows,
                          int64_t count, range columns) {
    int64_t apart = rows[1].a - rows[0].a;
    if (tile->a_step == REAL_BYTES)
        for (const depth_run *run = tile->runs; run < tile->runs_end; run++)
            queue_rows(list, (uintptr_t)rows->a + run->a_offset, apart, count,
                       run->length * REAL_BYTES);
    int64_t first = columns.first * REAL_BYTES, bytes = columns.count * REAL_BYTES;
    queue_rows(list, (uintptr_t)rows->c + first, rows[1].c - rows[0].c, count, bytes);
    int64_t last = tile->addend_count - 1;
    if (!tile->accumulates && last >= 0 && tile->addend_strides[last] &&
        rows->addends[last] != rows->c)
        queue_rows(list, (uintptr_t)rows->addends[last] + first,
                   rows[1].addends[last] - rows[0].addends[last], count, bytes);
}
