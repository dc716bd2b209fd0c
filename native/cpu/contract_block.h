// A task's current block of a product, and where the panels of B for it lie. See contract.c.
#pragma once
#include "cpu/contract.h"
#include "cpu/decoding.h"
#include "cpu/nonzero_rows.h"
#include "cpu/successors.h"
#include "runtime/thread_pool.h"

typedef struct {
    char packed[NNC_MAX_BLOCK_BYTES], packed_a[NNC_MAX_A_BYTES];
    row_pointers rows[NNC_MAX_BLOCK_ROWS + 2 * TILE_ROWS];
    depth_run runs[NNC_MAX_BLOCK_DEPTH], next_runs[NNC_MAX_BLOCK_DEPTH];
    prefetch_list prefetches;
} workspace;

_Static_assert(sizeof(workspace) <= NNC_WORKSPACE_BYTES, "a block must fit a thread's workspace");

// A task's part of C, and the block of the depth that it is working on.
typedef struct {
    int64_t matrix; // of the batch
    const char *a;  // the first row, before packing
    const char *b, *scales, *offsets;
    range panels, depth;
    int64_t row_count, run_count;
    int64_t steps;                   // of the depth, without those that are skipped
    range next_panels;               // of this thread's next task, if it has one in this matrix
    const first_block *next_product; // set in a thread's last task, if there is a prediction
    bool has_cold_rows;              // another core may have written them
} block;

// As list_runs, but without the steps that the product skips.
INLINE int64_t list_steps(const partition *work, const block *block, range chosen,
                          depth_run *runs) {
    if (work->contract->skips == NNC_ZERO_STEPS)
        return list_nonzero_runs(work, block->matrix, chosen, runs);
    return list_runs(&work->contract->depth, chosen, runs);
}

INLINE int64_t columns_of(const partition *work, int64_t panel) {
    return piece_of(work->contract->columns.size, work->panel_columns, panel).count;
}

INLINE range columns_in(const partition *work, range panels) {
    int64_t first = panels.first * work->panel_columns;
    return (range){first,
                   min64(panels.count * work->panel_columns, work->contract->columns.size - first)};
}

// Returns true if the task must pack this panel of B. Apart from whole blocks, that can be a last
// panel which is too narrow for the microkernel to read where it is.
INLINE bool packs_panel(const partition *work, int64_t panel) {
    const nnc_contract *contract = work->contract;
    if (packs_blocks(contract)) return true;
    if (contract->kind == NNC_FEW_ROWS)
        return is_narrow(contract) && columns_of(work, panel) < PANEL_COLUMNS;
    bool masks_loads = contract->kind == NNC_INNER || contract->kind == NNC_GEMV;
    return contract->b_source == NNC_B_IN_PLACE && !masks_loads &&
           columns_of(work, panel) % LANES != 0;
}

// Returns true if this panel is packed by the microkernel of the task's first rows.
INLINE bool is_packed_by_first_tile(const partition *work, int64_t panel) {
    const nnc_contract *contract = work->contract;
    return contract->b_source == NNC_B_BLOCKS && contract->kind == NNC_OUTER &&
           contract->b_dtype == REAL_DTYPE && contract->columns.strides[B] == REAL_BYTES &&
           columns_of(work, panel) == PANEL_COLUMNS;
}

INLINE char *packed_panel(const partition *work, const block *block, int64_t panel,
                          workspace *memory) {
    int64_t slot = packs_blocks(work->contract) ? panel - block->panels.first : 0;
    return memory->packed + slot * block->steps * PANEL_BYTES;
}

INLINE int64_t prepacked_row_bytes(const partition *work, int64_t panel) {
    return ceil_div(columns_of(work, panel), LANES) * LANES * stored_bytes(work->contract->b_dtype);
}

INLINE const char *prepacked_panel(const partition *work, const block *block, int64_t panel) {
    const nnc_contract *contract = work->contract;
    return block->b +
           panel * contract->depth.count * PANEL_COLUMNS * stored_bytes(contract->b_dtype) +
           block->depth.first * prepacked_row_bytes(work, panel);
}

INLINE code_panel codes_of(const partition *work, const block *block, int64_t panel) {
    return code_panel_at(&quantized(work)->b, block->b, block->scales, block->offsets, panel);
}

#define pack_block VARIANT(pack_block)

// Packs those of the block's panels that must be packed before the first microkernel runs.
void pack_block(const partition *work, const block *block, workspace *memory);

#define pack_a VARIANT(pack_a)

// Packs the block's part of a transposed A, and points the rows and the runs at the copy.
void pack_a(const partition *work, const block *block, workspace *memory);
