// The GEMM driver's task for thin products. See strip.h.
#include "cpu/contract.h"
#include "cpu/strip.h"
#include "runtime/thread_pool.h"

typedef struct {
    prefetch_list prefetches;
    depth_run runs[NNC_MAX_BLOCK_DEPTH];
} workspace;

// Queues prefetches of what the next `row_count` rows after `places` read.
static void prefetch_rows(prefetch_list *list, const strip *part, const uintptr_t *places,
                          const int64_t *strides, range columns) {
    int64_t rows = part->row_count, last = ADDENDS + part->addend_count - 1;
    for (const depth_run *run = part->runs; run < part->runs_end; run++)
        queue_rows(list, places[A] + rows * strides[A] + run->a_offset, strides[A], rows,
                   run->length * REAL_BYTES);
    if (last >= ADDENDS && strides[last])
        queue_rows(list, places[last] + rows * strides[last] + columns.first * REAL_BYTES,
                   strides[last], rows, columns.count * REAL_BYTES);
}

// Takes a few rows, which stay in the L1 cache, through all of a task's columns.
static void multiply_rows(const nnc_contract *contract, strip *part, const uintptr_t *places,
                          range columns, prefetch_list *list) {
    const int64_t *strides = contract->rows.axes[0].strides;
    int64_t tiles = columns.count / PANEL_COLUMNS * tiles_of_strip(part->row_count, PANEL_COLUMNS);
    if (columns.count % PANEL_COLUMNS)
        tiles += tiles_of_strip(part->row_count, columns.count % PANEL_COLUMNS);
    clear_prefetches(list);
    prefetch_rows(list, part, places, strides, columns);
    part->prefetches = paced_prefetcher(list, tiles * contract->depth.count);
    part->a = (const char *)places[A];
    for (int64_t column = columns.first; column < end_of(columns); column += PANEL_COLUMNS) {
        int64_t offset = column * REAL_BYTES;
        part->column_count = min64(PANEL_COLUMNS, end_of(columns) - column);
        part->b = (const char *)places[B] + offset * contract->depth.count;
        part->c = (char *)places[C] + offset;
        for (int64_t i = 0; i < part->addend_count; i++)
            part->addends[i] =
                (strip_addend){(const char *)places[ADDENDS + i] + offset, strides[ADDENDS + i]};
        multiply_strip(part);
    }
    plain_tile results = {(char *)places[C] + columns.first * REAL_BYTES, strides[C]};
    activate_in_cache(&contract->activation, results, part->row_count, columns.count);
}

void multiply_by_strips(const partition *work, const iterator *batch, range rows, range panels) {
    const nnc_contract *contract = work->contract;
    const nnc_axis *inner = &contract->rows.axes[0];
    workspace *memory = nnc_workspace();
    int64_t runs = list_runs(&contract->depth, (range){0, contract->depth.count}, memory->runs);
    strip part = {
        .a_stride = inner->strides[A],
        .runs = memory->runs,
        .runs_end = memory->runs + runs,
        .addend_count = !!work->operands[ADDENDS] + !!work->operands[ADDENDS + 1],
        .activation = &contract->activation,
        .c_stride = inner->strides[C],
        .c_vector_stride = VECTOR_BYTES,
    };
    range columns = {panels.first * PANEL_COLUMNS, 0};
    columns.count = min64(panels.count * PANEL_COLUMNS, contract->columns.size - columns.first);
    // The thinner the product, the more rows it takes to outweigh the cost of a call.
    int64_t most = STRIP_ROWS * (contract->depth.count * columns.count < 2048 ? 4 : 1);
    for (int64_t row = rows.first; row < end_of(rows);) {
        iterator at;
        seek(&at, &contract->rows, OPERANDS, row);
        uintptr_t places[OPERANDS];
        for (int i = 0; i < OPERANDS; i++)
            places[i] = (uintptr_t)operand_at(work, batch, i) + at.offset[i];
        int64_t left = min64(end_of(rows) - row, inner->size - at.index[0]);
        for (row += left; left > 0; left -= part.row_count) {
            part.row_count = min64(most, left);
            multiply_rows(contract, &part, places, columns, &memory->prefetches);
            for (int i = 0; i < OPERANDS; i++) places[i] += part.row_count * inner->strides[i];
        }
    }
}
