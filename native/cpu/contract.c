// The GEMM driver, which computes every matrix product and tensor contraction on the CPU:
//
//     C[batch, row, column] = activation(addends + sum over depth of A·B)
//
// Blocking follows Goto's algorithm, as in BLIS. A task owns a block of rows and columns of C, and
// goes through the depth (K) one block at a time. The block of B is cut into panels as wide as a
// register tile, and stays in the L2 cache while all of the task's rows pass over it. For each few
// rows of A and each panel, a microkernel (microkernel.c) sums a tile of C in registers.
//
// Packing copies a panel of B into the order in which the microkernel reads it. `nnc_b_source` says
// whether that happened before the call, happens block by block, or is not needed. A block with
// dense rows is packed by the microkernel of the first rows, and any other in contract_packing.c.
//
// Unlike in BLIS, A is packed only if it is transposed. The microkernel reads it through a pointer
// for each row and a list of evenly strided runs of the depth. Rows and depth may thus span several
// strided axes. A convolution, or its gradient, is then a product with an overlapping view of its
// input (implicit im2col), and needs no buffer. The same lists let a layer's gradients leave out
// the rows that are all zeros (nonzero_rows.h).
//
// A deep product with packed weights, as in a transformer, instead keeps a band of A's rows in the
// L2 cache, and takes one panel of B at a time (contract_partition.c).
//
// The epilogue is fused. Addends, such as a bias or a residual, are added with the first block of
// the depth, and the activation is applied with the last (activation.h).
//
// A thin product of many rows takes taller tiles, and many of them in one call (strip.h).
//
// A product of few rows is bound by reading B, so B is read once and in memory order. One row times
// a wide B that is not packed takes the GEMV microkernel. A packed B is taken a panel at a time
// through the whole depth (NNC_FEW_ROWS). Split-K is not done here: the planner
// (backends/cpu/contraction.py) turns part of a long depth into a batch axis, and adds up the
// partial results.
//
// B may be stored as 16-bit floats, packed or not. The microkernels that are bound by memory widen
// it in registers. For the others, each block is widened into the workspace, as if it were packed.
// A B of quantised codes is decoded at the same two places (decoding.c). If A is codes as well, or
// both are bfloat16, a task multiplies them as they are (dot_products.c).
//
// The order of each sum depends on the shapes alone, so the work can be partitioned to suit the
// number of threads without changing a bit of the result.
#include "cpu/contract_prefetch.h"
#include "runtime/run.h"

EXPORTED const nnc_registers VARIANT(registers) = {LANES, TILE_ROWS, TILE_VECTORS};

static _Thread_local successors weight_history;

INLINE range panels_of(const partition *work, int64_t column_block) {
    return split_evenly((range){0, work->panel_count}, work->column_blocks, column_block);
}

// Merges runs that continue each other in A, and returns how many are left. B's offsets no longer
// matter once it is packed.
static int64_t merge_runs(depth_run *runs, int64_t count, int64_t a_step) {
    depth_run *last = runs;
    for (const depth_run *run = runs + 1; run < runs + count; run++) {
        if (run->a_offset == last->a_offset + last->length * a_step)
            last->length += run->length;
        else
            *++last = *run;
    }
    return last + 1 - runs;
}

INLINE void select_panel(register_tile *tile, const partition *work, const block *block,
                         int64_t panel, bool is_first_tile, workspace *memory) {
    const nnc_contract *contract = work->contract;
    tile->first_column = panel * work->panel_columns;
    tile->column_count = columns_of(work, panel);
    tile->b_step = packed_row_bytes(tile->column_count);
    tile->b_follows_runs = false;
    bool packs_now = is_first_tile && is_packed_by_first_tile(work, panel);
    tile->packed = packs_now ? packed_panel(work, block, panel, memory) : NULL;
    if (packs_panel(work, panel) && !packs_now) {
        tile->b = packed_panel(work, block, panel, memory);
    } else if (contract->b_source == NNC_B_PACKED) {
        tile->b = prepacked_panel(work, block, panel);
    } else {
        tile->b = block->b + tile->first_column * contract->columns.strides[B];
        tile->b_step = contract->depth.axes[0].strides[B];
        tile->b_follows_runs = true;
    }
}

static void activate(const nnc_contract *contract, const register_tile *tile, range columns) {
    const row_pointers *rows = tile->rows;
    for (int64_t first = 0, end; first < tile->row_count; first = end) {
        int64_t stride = rows[first + 1].c - rows[first].c;
        for (end = first + 1; end < tile->row_count && rows[end].c - rows[end - 1].c == stride;)
            end++;
        apply_formula(&contract->activation,
                      (plain_tile){rows[first].c + columns.first * REAL_BYTES, stride}, end - first,
                      columns.count);
    }
}

static void multiply_block(const partition *work, const block *now, workspace *memory) {
    const nnc_contract *contract = work->contract;
    bool is_last = end_of(now->depth) == contract->depth.count;
    register_tile tile = {
        .rows = memory->rows,
        .runs = memory->runs,
        .runs_end = memory->runs + now->run_count,
        .a_step = contract->packs_a ? REAL_BYTES : contract->depth.axes[0].strides[A],
        .b_column_stride = contract->columns.strides[B],
        .b_dtype = contract->b_dtype,
        .accumulates = now->depth.first > 0,
        .activation = is_last && contract->activation.kind ? &contract->activation : NULL,
        .addend_count = !!work->operands[ADDENDS] + !!work->operands[ADDENDS + 1],
        .addend_strides = {contract->columns.strides[ADDENDS],
                           contract->columns.strides[ADDENDS + 1]},
    };
    // Use tiles of nearly equal height, since a very short one would leave the multipliers idle.
    int64_t row_tiles = ceil_div(now->row_count, TILE_ROWS);
    int64_t height = now->row_count / row_tiles, taller = now->row_count % row_tiles;
    range columns = columns_in(work, now->panels);
    block next = next_block(work, *now);
    for (int64_t row_tile = 0; row_tile < row_tiles; row_tile++, tile.rows += tile.row_count) {
        tile.row_count = height + (row_tile < taller);
        clear_prefetches(&memory->prefetches);
        if ((contract->prefetches_rows || now->has_cold_rows) && row_tile + 1 < row_tiles)
            prefetch_rows(&memory->prefetches, &tile, tile.rows + tile.row_count,
                          height + (row_tile + 1 < taller), columns);
        if (is_last && now->next_product)
            prefetch_next_product(now->next_product, row_tiles, row_tile, &memory->prefetches);
        else if (contract->prefetches_b && next.panels.count > 0)
            prefetch_b(work, &next, row_tiles, row_tile, memory);
        if (contract->kind == NNC_FEW_ROWS) prefetch_stream(&tile, work, now, row_tiles, row_tile);
        tile.prefetches = paced_prefetcher(&memory->prefetches, now->panels.count * now->steps);
        for (int64_t panel = now->panels.first; panel < end_of(now->panels); panel++) {
            select_panel(&tile, work, now, panel, row_tile == 0, memory);
            if (tile.packed)
                packing_product(&tile);
            else if (HAS_CODES(contract) && !packs_panel(work, panel))
                multiply_by_codes(&tile, (code_panel[]){codes_of(work, now, panel)}, now->depth);
            else
                choose_microkernel(contract->kind, tile.row_count, tile.column_count)(&tile);
            advance_prefetcher(&tile.prefetches, now->steps);
        }
        if (is_last && contract->activation.kind == NNC_BY_FORMULA)
            activate(contract, &tile, columns);
        if (row_tile == 0 && packs_blocks(contract) && now->run_count > 1)
            tile.runs_end = tile.runs + merge_runs(memory->runs, now->run_count, tile.a_step);
    }
}

// Returns true if the thread pool's range for some thread ends with this task.
static bool ends_range(const partition *work, int64_t task) {
    int64_t tasks = work->row_blocks * work->column_blocks, threads = nnc_thread_count();
    int64_t least = tasks / threads, in_longer = tasks % threads * (least + 1);
    return task < in_longer ? (task + 1) % (least + 1) == 0 : (task + 1 - in_longer) % least == 0;
}

// Arranges the prefetches at the two ends of a thread's share of a product.
static void bridge_products(const partition *work, int64_t task, block *now) {
    const nnc_contract *contract = work->contract;
    first_block first = {(uintptr_t)prepacked_panel(work, now, now->panels.first),
                         now->panels.count, contract->depth.count * PANEL_BYTES,
                         min64(contract->block_depth, contract->depth.count) * PANEL_BYTES};
    bool is_first = note_weights(&weight_history, now->b, first);
    // Several panels give the rows enough arithmetic to hide the wait.
    now->has_cold_rows = now->panels.count == 1 && (is_first || now->panels.first == 0);
    if (ends_range(work, task)) now->next_product = predicted_block(&weight_history);
}

static void contract_task(const void *job, int64_t task) {
    const partition *work = job;
    const nnc_contract *contract = work->contract;
    workspace *memory = nnc_workspace();
    int64_t column_block = task % work->column_blocks,
            row_block = task / work->column_blocks % work->row_blocks;
    iterator batch;
    int64_t matrix = task / work->column_blocks / work->row_blocks;
    seek(&batch, &contract->batch, BATCH_OPERANDS, matrix);

    range tiles = split_evenly((range){0, ceil_div(contract->rows.count, TILE_ROWS)},
                               work->row_blocks, row_block);
    range rows = {tiles.first * TILE_ROWS, 0};
    rows.count = min64(tiles.count * TILE_ROWS, contract->rows.count - rows.first);
    range panels = panels_of(work, column_block);
    if (HAS_CODES(contract) && contract->kind == NNC_DOT)
        return multiply_by_dots(work, &batch, rows, panels);
    if (REAL_DTYPE == NNC_FLOAT32 && contract->kind == NNC_STRIPS)
        return multiply_by_strips(work, &batch, rows, panels);
    if (contract->skips == NNC_ZERO_ROWS)
        list_nonzero_rows(work, &batch, rows, memory->rows);
    else
        list_rows(work, &batch, rows, memory->rows);
    block now = {
        .matrix = matrix,
        .a = memory->rows->a,
        .b = operand_at(work, &batch, B),
        .scales = operand_at(work, &batch, NNC_B_SCALE),
        .offsets = operand_at(work, &batch, NNC_B_OFFSET),
        .panels = {panels.first, contract->kind == NNC_FEW_ROWS ? 1 : panels.count},
        .row_count = rows.count,
    };
    if (column_block + 1 < work->column_blocks || row_block + 1 < work->row_blocks)
        now.next_panels = panels_of(work, (column_block + 1) % work->column_blocks);
    if (streams_weights(contract)) bridge_products(work, task, &now);
    for (; now.panels.count > 0; now.panels = range_after(now.panels, end_of(panels))) {
        now.depth = piece_of(contract->depth.count, contract->block_depth, 0);
        for (; now.depth.count > 0; now.depth = range_after(now.depth, contract->depth.count)) {
            now.run_count = list_steps(work, &now, now.depth, memory->runs), now.steps = 0;
            for (int64_t i = 0; i < now.run_count; i++) now.steps += memory->runs[i].length;
            pack_block(work, &now, memory);
            if (contract->packs_a) pack_a(work, &now, memory);
            multiply_block(work, &now, memory);
        }
    }
}

static void multiply(const nnc_contract *contract, char *const *operands) {
    partition work = partition_product(contract, operands);
    nnc_parallel_for(contract->batch.count * work.row_blocks * work.column_blocks, contract_task,
                     &work);
}

EXPORTED int VARIANT(contract)(const nnc_contract *contract, char *const *operands) {
    if (contract->skips != NNC_ZERO_ROWS) return multiply(contract, operands), NNC_OK;
    nnc_contract shorter = *contract;
    shorter.rows.count = row_list_in(operands)->count;
    multiply(&shorter, operands);
    copy_zero_rows(contract, operands);
    return NNC_OK;
}
