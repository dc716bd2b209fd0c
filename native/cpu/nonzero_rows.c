#include "cpu/nonzero_rows.h"

#include "runtime/run.h"
#include "runtime/thread_pool.h"

enum { ROWS_PER_TASK = 64 };

// Returns true if any element times `factor` is not 0. A factor of 0 thus finds what is not finite.
INLINE bool has_nonzero(const char *row, int64_t length, real factor) {
    for (int64_t i = 0; i < length; i += LANES)
        if (any_lane(factor * load_first(row + i * REAL_BYTES, min64(LANES, length - i)) != 0))
            return true;
    return false;
}

// Leaves a flag in each row's place in the list. An ordinary row is settled by its first vector.
static void flag_rows(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_nonzero_rows *sizes = call->arguments;
    nnc_row_list *list = (nnc_row_list *)call->operands[0];
    const char *dy = call->operands[1], *x = call->operands[2];
    range rows = piece_of(sizes->row_count, ROWS_PER_TASK, task);
    for (int64_t r = rows.first; r < end_of(rows); r++)
        list->rows[r] = has_nonzero(dy + r * sizes->row_strides[0], sizes->lengths[0], 1) ||
                        (x && has_nonzero(x + r * sizes->row_strides[1], sizes->lengths[1], 0));
}

EXPORTED int VARIANT(nonzero_rows)(const nnc_nonzero_rows *sizes, char *const *operands) {
    nnc_parallel_for(ceil_div(sizes->row_count, ROWS_PER_TASK), flag_rows,
                     &(kernel_call){sizes, operands});
    nnc_row_list *list = (nnc_row_list *)operands[0];
    int64_t count = 0, zero_row = -1;
    for (int64_t r = 0; r < sizes->row_count; r++) {
        if (!list->rows[r] && zero_row < 0) zero_row = r;
        if (list->rows[r] || r == zero_row) list->rows[count++] = r;
    }
    list->count = count, list->zero_row = zero_row;
    return NNC_OK;
}

// Returns how many listed rows come before `row`.
static int64_t count_before(const nnc_row_list *list, int64_t row) {
    int64_t low = 0, high = list->count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (list->rows[middle] < row)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void list_nonzero_rows(const partition *work, const iterator *batch, range chosen,
                       row_pointers *rows) {
    const int64_t *listed = row_list_in(work->operands)->rows + chosen.first;
    const int64_t *strides = work->contract->rows.axes[0].strides;
    for (int64_t r = 0; r < chosen.count + TILE_ROWS; r++) {
        int64_t row = listed[min64(r, chosen.count - 1)];
        rows[r] = (row_pointers){.c = operand_at(work, batch, C) + row * strides[C],
                                 .a = operand_at(work, batch, A) + row * strides[A]};
    }
}

int64_t list_nonzero_runs(const partition *work, int64_t matrix, range chosen, depth_run *runs) {
    const nnc_row_list *list = row_list_in(work->operands);
    const int64_t *strides = work->contract->depth.axes[0].strides;
    int64_t origin = matrix * work->contract->depth.count, count = 0;
    int64_t first = count_before(list, origin + chosen.first),
            end = count_before(list, origin + end_of(chosen));
    for (int64_t i = first; i < end; i++) {
        int64_t step = list->rows[i] - origin;
        if (i == first || list->rows[i] != list->rows[i - 1] + 1)
            runs[count++] = (depth_run){step * strides[A], step * strides[B], 0};
        runs[count - 1].length++;
    }
    return count;
}

static void copy_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_contract *contract = call->arguments;
    const nnc_row_list *list = row_list_in(call->operands);
    int64_t stride = contract->rows.axes[0].strides[C];
    iterator batch;
    seek(&batch, &contract->batch, OPERANDS, task % contract->batch.count);
    char *c = call->operands[C] + batch.offset[C];
    range rows = piece_of(contract->rows.count, ROWS_PER_TASK, task / contract->batch.count);
    for (int64_t r = rows.first, next = count_before(list, r); r < end_of(rows); r++) {
        if (next < list->count && list->rows[next] == r)
            next++;
        else
            memcpy(c + r * stride, c + list->zero_row * stride,
                   contract->columns.size * REAL_BYTES);
    }
}

void copy_zero_rows(const nnc_contract *contract, char *const *operands) {
    if (row_list_in(operands)->count < contract->rows.count)
        nnc_parallel_for(contract->batch.count * ceil_div(contract->rows.count, ROWS_PER_TASK),
                         copy_task, &(kernel_call){contract, operands});
}
