// What the GEMM driver in contract.c shares with the tasks that other files run.
#pragma once
#include "cpu/halves.h"
#include "cpu/iterator.h"
#include "cpu/microkernel.h"
#include "cpu/quantized_arguments.h"
#include "cpu/ranges.h"

enum { C, A, B, ADDENDS, OPERANDS = ADDENDS + 2, BATCH_OPERANDS = NNC_A_ZERO + 1 };
// How far ahead a stream of packed weights is prefetched, which covers the latency of memory.
enum { PREFETCH_BYTES = 4096 };

typedef struct {
    const nnc_contract *contract;
    char *const *operands;
    int64_t panel_columns, panel_count;
    int64_t row_blocks, column_blocks;
} partition;

#define partition_product VARIANT(partition_product)

partition partition_product(const nnc_contract *contract, char *const *operands);

// Only the float32 driver reads codes. In the other this is a constant, so nothing refers to them.
#define HAS_CODES(contract) (REAL_DTYPE == NNC_FLOAT32 && (contract)->b_source == NNC_B_CODES)

INLINE bool is_narrow(const nnc_contract *contract) {
    return is_half(contract->b_dtype) || HAS_CODES(contract);
}

// Returns true if tasks copy all of B into their workspaces, a block at a time.
INLINE bool packs_blocks(const nnc_contract *contract) {
    bool reads_reals = contract->kind == NNC_OUTER || contract->kind == NNC_LANEWISE;
    return contract->b_source == NNC_B_BLOCKS || (reads_reals && is_narrow(contract));
}

// Returns true for the usual product of a layer: many rows, and packed weights that need no
// decoding.
INLINE bool streams_weights(const nnc_contract *contract) {
    return contract->kind == NNC_OUTER && contract->b_source == NNC_B_PACKED &&
           contract->b_dtype == REAL_DTYPE && contract->batch.count == 1;
}

INLINE const nnc_quantized_contract *quantized(const partition *work) {
    return (const nnc_quantized_contract *)work->contract;
}

// Returns where an operand starts in one matrix of the batch. An absent operand stays null.
INLINE char *operand_at(const partition *work, const iterator *batch, int operand) {
    return (char *)((uintptr_t)work->operands[operand] + batch->offset[operand]);
}

// Fills in the pointers of the chosen rows. The last row is repeated, so that a microkernel may
// read a whole tile's worth.
static inline void list_rows(const partition *work, const iterator *batch, range chosen,
                             row_pointers *rows) {
    const nnc_loop_nest *loops = &work->contract->rows;
    const int64_t *strides = loops->axes[0].strides;
    iterator at;
    seek(&at, loops, OPERANDS, chosen.first);
    for (int64_t r = 0; r < chosen.count; advance(&at, loops, OPERANDS)) {
        // A row's pointers advance together, as one vector.
        typedef uintptr_t pointers __attribute__((vector_size(sizeof(row_pointers)), aligned(8)));
        pointers places, steps;
        UNROLLED
            for (int i = 0; i < OPERANDS - 1; i++) {
                int operand = i < B ? i : i + 1;
                places[i] = (uintptr_t)operand_at(work, batch, operand) + at.offset[operand];
                steps[i] = strides[operand];
            }
        int64_t taken =
            loops->rank ? min64(chosen.count - r, loops->axes[0].size - at.index[0]) : 1;
        for (int64_t end = r + taken; r < end; r++, places += steps) *(pointers *)&rows[r] = places;
        if (loops->rank) at.index[0] += taken - 1;
        for (int i = 0; i < OPERANDS; i++) at.offset[i] += (taken - 1) * strides[i];
    }
    for (int64_t r = 0; r < TILE_ROWS; r++) rows[chosen.count + r] = rows[chosen.count - 1];
}

// Cuts the chosen part of the depth into runs along its innermost axis, and returns their number.
static inline int64_t list_runs(const nnc_loop_nest *depth, range chosen, depth_run *runs) {
    const nnc_axis *inner = &depth->axes[0];
    iterator at;
    seek(&at, depth, ADDENDS, chosen.first);
    int64_t count = 0;
    while (chosen.count > 0) {
        int64_t taken = min64(chosen.count, inner->size - at.index[0]);
        runs[count++] = (depth_run){at.offset[A], at.offset[B], taken};
        chosen.count -= taken;
        at.index[0] += taken - 1;
        for (int i = A; i <= B; i++) at.offset[i] += (taken - 1) * inner->strides[i];
        advance(&at, depth, ADDENDS);
    }
    return count;
}

#define multiply_by_dots VARIANT(multiply_by_dots)

// Computes a task's block of C, for the kind NNC_DOT.
void multiply_by_dots(const partition *work, const iterator *batch, range rows, range panels);

#define multiply_by_strips VARIANT(multiply_by_strips)

// The same for the kind NNC_STRIPS, whose depth is a single block.
void multiply_by_strips(const partition *work, const iterator *batch, range rows, range panels);
