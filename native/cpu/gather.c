// Gathers rows of any dtype by their indices.
#include <stdlib.h>

#include "cpu/iterator.h"
#include "cpu/streaming.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"

enum { Y, X, INDICES, GATHER_OPERANDS };
// Rows are scattered, so no hardware prefetcher sees the next ones coming.
enum { MAX_ROWS_AHEAD = 24, PREFETCH_BYTES = 4096, BATCH_BYTES = 2048 };
// A table up to this size soon sits in the L2 cache, where prefetching only adds cost.
enum { CACHED_TABLE_BYTES = 1 << 19 };

INLINE int64_t row_at(const char *index, int64_t row_count) {
    int64_t row = *(const int64_t *)index;
    return row < 0 ? row + row_count : row;
}

// Copies at least one vector's worth. The last vector overlaps the one before it, which avoids a
// tail of smaller and smaller copies.
INLINE void copy_bytes(char *to, const char *from, int64_t count) {
    for (int64_t done = 0; done + VECTOR_BYTES < count; done += VECTOR_BYTES)
        memcpy(to + done, from + done, VECTOR_BYTES);
    memcpy(to + count - VECTOR_BYTES, from + count - VECTOR_BYTES, VECTOR_BYTES);
}

INLINE void gather_elements(const nnc_gather *gather, char *const *row, int64_t columns,
                            int bytes) {
    const int64_t *strides = gather->tiling.columns.axis.strides;
    int64_t y = strides[Y], x = strides[X], index = strides[INDICES];
    int64_t row_count = gather->row_count, row_stride = gather->row_stride;
    for (int64_t c = 0; c < columns; c++)
        memcpy(row[Y] + c * y,
               row[X] + c * x + row_at(row[INDICES] + c * index, row_count) * row_stride, bytes);
}

// `count` rows of `bytes` adjacent bytes each. The axis has `rows_left` rows from here on, which
// limits prefetching.
typedef struct {
    char *to;
    const char *from, *indices;
    int64_t to_step, from_step, index_step, row_count, row_stride;
    int64_t count, rows_left, bytes;
} row_run;

INLINE const char *source_of(row_run run, int64_t r) {
    return run.from + r * run.from_step +
           row_at(run.indices + r * run.index_step, run.row_count) * run.row_stride;
}

// Copies each row as one or two overlapping pieces, since a loop would cost more than the copy.
INLINE void gather_short_rows(row_run run, int piece) {
    int64_t rest = run.bytes - piece;
    for (int64_t r = 0; r < run.count; r++, run.to += run.to_step) {
        if (r + MAX_ROWS_AHEAD < run.rows_left) {
            const char *later = source_of(run, r + MAX_ROWS_AHEAD);
            __builtin_prefetch(later), __builtin_prefetch(later + run.bytes - 1);
        }
        const char *row = source_of(run, r);
        memcpy(run.to, row, piece);
        if (rest) memcpy(run.to + rest, row + rest, piece);
    }
}

// Copies rows of a cache line or more. `bytes` is a separate argument so that it can be a constant.
INLINE void gather_long_rows(row_run run, int64_t bytes, bool nontemporal) {
    int64_t ahead = min64(ceil_div(PREFETCH_BYTES, bytes), MAX_ROWS_AHEAD);
    // Non-temporal stores are slow if a cache line is left half written until the next row, so such
    // rows are collected into a batch first.
    bool collects =
        nontemporal && run.to_step == bytes && bytes < BATCH_BYTES && bytes % CACHE_LINE;
    char *to = run.to, *batch = nnc_workspace();
    int64_t collected = 0;
    for (int64_t r = 0; r < run.count; r++, to += run.to_step) {
        if (r + ahead < run.rows_left)
            prefetch_bytes(source_of(run, r + ahead), min64(bytes, PREFETCH_BYTES));
        const char *row = source_of(run, r);
        if (!collects) {
            nontemporal ? stream_bytes(to, row, bytes) : copy_bytes(to, row, bytes);
            continue;
        }
        copy_bytes(batch + collected, row, bytes);
        if ((collected += bytes) < BATCH_BYTES && r < run.count - 1) continue;
        int64_t kept = r < run.count - 1 ? (uintptr_t)(to + bytes) % CACHE_LINE : 0;
        stream_bytes(to + bytes - collected, batch, collected - kept);
        memcpy(batch, batch + collected - kept, CACHE_LINE);
        collected = kept;
    }
}

static void gather_run(row_run run, bool nontemporal) {
    if (run.from_step == 0 && run.row_count * llabs(run.row_stride) <= CACHED_TABLE_BYTES)
        run.rows_left = 0;
    switch (run.bytes) {
    case 1: gather_short_rows(run, 1); break;
    case 2 ... 3: gather_short_rows(run, 2); break;
    case 4 ... 7: gather_short_rows(run, 4); break;
    case 8 ... 15: gather_short_rows(run, 8); break;
    case 16 ... 31: gather_short_rows(run, 16); break;
    case 32 ... CACHE_LINE - 1: gather_short_rows(run, 32); break;
    case CACHE_LINE: gather_long_rows(run, CACHE_LINE, nontemporal); break;
    default: gather_long_rows(run, run.bytes, nontemporal);
    }
}

static void gather_tile(const nnc_gather *gather, char *const *operands, const iterator *at) {
    const nnc_tiling *tiling = &gather->tiling;
    const int64_t *across = tiling->columns.axis.strides, *down = tiling->rows.axis.strides;
    int64_t columns = piece_length(&tiling->columns, at->index[0]),
            rows = piece_length(&tiling->rows, at->index[1]);
    int64_t bytes = gather->element_bytes;
    char *row[GATHER_OPERANDS];
    for (int i = 0; i < GATHER_OPERANDS; i++) row[i] = operands[i] + at->offset[i];

    if (across[INDICES] == 0 && across[Y] == bytes && across[X] == bytes) {
        row_run run = {
            .to = row[Y],
            .from = row[X],
            .indices = row[INDICES],
            .to_step = down[Y],
            .from_step = down[X],
            .index_step = down[INDICES],
            .row_count = gather->row_count,
            .row_stride = gather->row_stride,
            .count = rows,
            .rows_left = tiling->rows.axis.size - at->index[1] * tiling->rows.step,
            .bytes = columns * bytes,
        };
        gather_run(run, gather->nontemporal);
        return;
    }
    for (int64_t r = 0; r < rows; r++) {
        switch (bytes) {
        case 1: gather_elements(gather, row, columns, 1); break;
        case 2: gather_elements(gather, row, columns, 2); break;
        case 4: gather_elements(gather, row, columns, 4); break;
        default: gather_elements(gather, row, columns, 8);
        }
        for (int i = 0; i < GATHER_OPERANDS; i++) row[i] += down[i];
    }
}

static void gather_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_gather *gather = call->arguments;
    const nnc_tiling *tiling = &gather->tiling;
    int64_t first = task * tiling->tiles_per_task;
    iterator at;
    seek(&at, &tiling->tiles, GATHER_OPERANDS, first);
    for (int64_t left = min64(tiling->tiles_per_task, tiling->tiles.count - first); left > 0;
         left--) {
        gather_tile(gather, call->operands, &at);
        advance(&at, &tiling->tiles, GATHER_OPERANDS);
    }
    if (gather->nontemporal) finish_streaming();
}

EXPORTED int VARIANT(gather)(const nnc_gather *gather, char *const *operands) {
    int64_t tasks = ceil_div(gather->tiling.tiles.count, gather->tiling.tiles_per_task);
    nnc_parallel_for(tasks, gather_task, &(kernel_call){gather, operands});
    return NNC_OK;
}
