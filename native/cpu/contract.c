// The one GEMM driver. Rows and depth may each span several strided axes, so convolutions and
// their gradients are products too, over overlapping views of their inputs.
//
// A is read in place. A block of B stays in the second-level cache while every row of a task
// passes over it. Each sum is formed in an order that the shape alone decides, so the work can be
// cut to suit the number of threads without changing a bit.
#include "cpu/microkernel.h"
#include "cpu/tile.h"
#include "cpu/walk.h"
#include "runtime/run.h"
#include "runtime/workers.h"

enum { C, A, B, ADDENDS, OPERANDS = ADDENDS + 2 };
// Below this many multiplications, a task costs less than handing it to another core.
enum { SMALLEST_TASK = 1 << 17 };

EXPORTED const nnc_registers VARIANT(registers) = {LANES, TILE_ROWS, TILE_VECTORS};

typedef struct {
    const nnc_contract *contract;
    char *const *operands;
    int64_t panel_columns, panel_count;
    int64_t row_blocks, column_blocks;
} division;

typedef struct {
    char packed[NNC_MAX_BLOCK_BYTES];
    row_pointers rows[NNC_MAX_BLOCK_ROWS + 2 * TILE_ROWS];
    depth_run runs[NNC_MAX_BLOCK_DEPTH];
} workspace;

_Static_assert(sizeof(workspace) <= NNC_WORKSPACE_BYTES, "a block must fit a thread's workspace");

// A task's share of C, and the part of the depth that it has reached.
typedef struct {
    const char *b;
    int64_t row_count, first_panel, end_panel;
    int64_t first_depth, depth, run_count;
} block;

INLINE int64_t columns_of(const division *work, int64_t panel) {
    return lesser(work->panel_columns, work->contract->columns.size - panel * work->panel_columns);
}

// Whole vectors can be read in place, but not a ragged last one.
INLINE bool packs_panel(const division *work, int64_t panel) {
    const nnc_contract *contract = work->contract;
    if (contract->b_source != NNC_B_IN_PLACE) return contract->b_source == NNC_B_BLOCKS;
    return contract->product != NNC_INNER && columns_of(work, panel) % LANES != 0;
}

INLINE char *packed_panel(const division *work, const block *block, int64_t panel,
                          workspace *memory) {
    int64_t slot = work->contract->b_source == NNC_B_BLOCKS ? panel - block->first_panel : 0;
    return memory->packed + slot * block->depth * PANEL_COLUMNS * REAL_BYTES;
}

static void list_rows(const division *work, const cursor *batch, int64_t first, int64_t count,
                      row_pointers *rows) {
    cursor at;
    seek(&at, &work->contract->rows, OPERANDS, first);
    for (int64_t r = 0; r < count; r++, advance(&at, &work->contract->rows, OPERANDS)) {
        char *places[OPERANDS];
        for (int i = 0; i < OPERANDS; i++)
            places[i] = (char *)((uintptr_t)work->operands[i] + batch->offset[i] + at.offset[i]);
        rows[r] = (row_pointers){places[C], places[A], {places[ADDENDS], places[ADDENDS + 1]}};
    }
    for (int64_t r = count; r < count + TILE_ROWS; r++) rows[r] = rows[count - 1];
}

static int64_t list_runs(const nnc_walk *depth, int64_t first, int64_t length, depth_run *runs) {
    const nnc_axis *inner = &depth->axes[0];
    cursor at;
    seek(&at, depth, ADDENDS, first);
    int64_t count = 0;
    while (length > 0) {
        int64_t taken = lesser(length, inner->size - at.index[0]);
        runs[count++] = (depth_run){at.offset[A], at.offset[B], taken};
        length -= taken;
        at.index[0] += taken - 1;
        for (int i = A; i <= B; i++) at.offset[i] += (taken - 1) * inner->strides[i];
        advance(&at, depth, ADDENDS);
    }
    return count;
}

static void pack_block(const division *work, const block *block, workspace *memory) {
    int64_t last = block->end_panel - 1, last_columns = columns_of(work, last);
    if (!packs_panel(work, last)) return;
    // Stale lanes could be subnormal, which would slow the arithmetic.
    if (last_columns % LANES)
        memset(packed_panel(work, block, last, memory), 0,
               block->depth * packed_row_bytes(last_columns));

    int64_t step = work->contract->depth.axes[0].strides[B],
            across = work->contract->columns.strides[B];
    // Where B's rows are dense, a few at a time are read across all the panels.
    int64_t band = across == REAL_BYTES ? 8 : block->depth, done = 0;
    for (const depth_run *run = memory->runs; run < memory->runs + block->run_count; run++) {
        for (int64_t k = 0; k < run->length; k += band) {
            for (int64_t panel = block->first_panel; panel <= last; panel++) {
                if (!packs_panel(work, panel)) continue;
                int64_t columns = columns_of(work, panel), row_bytes = packed_row_bytes(columns);
                const char *from =
                    block->b + run->b_offset + k * step + panel * PANEL_COLUMNS * across;
                load_tile(
                    (plain_tile){packed_panel(work, block, panel, memory) + (done + k) * row_bytes,
                                 row_bytes},
                    &(strided_tile){(char *)from, step, across, REAL_DTYPE},
                    lesser(band, run->length - k), columns);
            }
        }
        done += run->length;
    }
}

// Points `tile` at one panel of B. Packed weights usually come from memory, so the row tiles share
// the work of fetching what this task, or this thread's next, will need after this block.
INLINE void aim_at_panel(register_tile *tile, const division *work, const block *block,
                         int64_t panel, int64_t turn, int64_t ahead_step, workspace *memory) {
    const nnc_contract *contract = work->contract;
    tile->first_column = panel * work->panel_columns;
    tile->column_count = columns_of(work, panel);
    tile->b_step = packed_row_bytes(tile->column_count);
    tile->b_follows_runs = false;
    tile->ahead = (const char *)tile;
    tile->ahead_step = 0;
    if (contract->b_source == NNC_B_PACKED) {
        int64_t panel_bytes = contract->depth.count * PANEL_COLUMNS * REAL_BYTES;
        tile->b = block->b + panel * panel_bytes + block->first_depth * tile->b_step;
        int64_t next_panel = panel + block->end_panel - block->first_panel;
        bool continues = block->first_depth + block->depth < contract->depth.count;
        if (turn * ahead_step < tile->b_step && (continues || next_panel < work->panel_count)) {
            tile->ahead = continues ? tile->b + block->depth * tile->b_step
                                    : block->b + next_panel * panel_bytes;
            tile->ahead += turn * ahead_step * block->depth;
            tile->ahead_step = ahead_step;
        }
    } else if (packs_panel(work, panel)) {
        tile->b = packed_panel(work, block, panel, memory);
    } else {
        tile->b = block->b + tile->first_column * contract->columns.strides[B];
        tile->b_step = contract->depth.axes[0].strides[B];
        tile->b_follows_runs = true;
    }
}

static void activate(const nnc_contract *contract, const register_tile *tile, int64_t first,
                     int64_t end) {
    for (int64_t r = 0; r < tile->row_count; r++) {
        plain_tile row = {tile->rows[r].c + first * REAL_BYTES, 0};
        ((formula *)contract->activation)((plain_tile[]){row, row}, 1, end - first, NULL);
    }
}

static void multiply_block(const division *work, const block *block, workspace *memory) {
    const nnc_contract *contract = work->contract;
    bool is_last = block->first_depth + block->depth == contract->depth.count;
    register_tile tile = {
        .rows = memory->rows,
        .runs = memory->runs,
        .runs_end = memory->runs + block->run_count,
        .a_step = contract->depth.axes[0].strides[A],
        .b_column_stride = contract->columns.strides[B],
        .accumulates = block->first_depth > 0,
        .rectifies = is_last && contract->rectifies,
        .addend_count = !!work->operands[ADDENDS] + !!work->operands[ADDENDS + 1],
        .addend_strides = {contract->columns.strides[ADDENDS],
                           contract->columns.strides[ADDENDS + 1]},
    };
    // Tiles of nearly equal height, since a very short one would leave the multipliers idle.
    int64_t turns = pieces(block->row_count, TILE_ROWS);
    int64_t height = block->row_count / turns, taller = block->row_count % turns;
    int64_t ahead_step = lesser(64, pieces(PANEL_COLUMNS * REAL_BYTES, turns));
    for (int64_t turn = 0; turn < turns; turn++, tile.rows += tile.row_count) {
        tile.row_count = height + (turn < taller);
        for (int64_t panel = block->first_panel; panel < block->end_panel; panel++) {
            aim_at_panel(&tile, work, block, panel, turn, ahead_step, memory);
            choose_microkernel(contract->product, tile.row_count, tile.column_count)(&tile);
        }
        if (is_last && contract->activation)
            activate(contract, &tile, block->first_panel * work->panel_columns,
                     tile.first_column + tile.column_count);
    }
}

static void contract_task(const void *job, int64_t task) {
    const division *work = job;
    const nnc_contract *contract = work->contract;
    workspace *memory = nnc_workspace();
    int64_t column_block = task % work->column_blocks,
            row_block = task / work->column_blocks % work->row_blocks;
    cursor batch;
    seek(&batch, &contract->batch, OPERANDS, task / work->column_blocks / work->row_blocks);

    int64_t rows = contract->rows.count, row_tiles = pieces(rows, TILE_ROWS);
    int64_t first_row = TILE_ROWS * share_start(row_tiles, work->row_blocks, row_block);
    int64_t end_row =
        lesser(rows, TILE_ROWS * share_start(row_tiles, work->row_blocks, row_block + 1));
    block block = {
        .b = work->operands[B] + batch.offset[B],
        .row_count = end_row - first_row,
        .first_panel = share_start(work->panel_count, work->column_blocks, column_block),
        .end_panel = share_start(work->panel_count, work->column_blocks, column_block + 1),
    };
    list_rows(work, &batch, first_row, block.row_count, memory->rows);
    for (; block.first_depth < contract->depth.count; block.first_depth += block.depth) {
        block.depth = lesser(contract->block_depth, contract->depth.count - block.first_depth);
        block.run_count = list_runs(&contract->depth, block.first_depth, block.depth, memory->runs);
        pack_block(work, &block, memory);
        multiply_block(work, &block, memory);
    }
}

// Cuts blocks further until every thread has a few, so that a slow core holds nobody up. Cutting
// rows makes more tasks fetch the same B, and cutting columns the same A, so blocks stay squarish.
static void divide_for_threads(division *work) {
    const nnc_contract *contract = work->contract;
    int64_t threads = nnc_thread_count(), row_tiles = pieces(contract->rows.count, TILE_ROWS);
    int64_t wanted = threads == 1 ? 1 : threads * (contract->b_source == NNC_B_BLOCKS ? 2 : 4);
    for (;;) {
        int64_t tasks = contract->batch.count * work->row_blocks * work->column_blocks;
        int64_t rows = contract->rows.count / work->row_blocks,
                columns = contract->columns.size / work->column_blocks;
        bool more_rows = work->row_blocks < row_tiles,
             more_columns = work->column_blocks < work->panel_count;
        if (tasks >= wanted || !(more_rows || more_columns)) return;
        if ((double)(rows + TILE_ROWS) * columns * contract->depth.count < 2 * SMALLEST_TASK)
            return;
        if (more_columns &&
            (!more_rows || columns * (contract->b_source == NNC_B_BLOCKS ? 4 : 1) > rows))
            work->column_blocks = lesser(2 * work->column_blocks, work->panel_count);
        else if (tasks >= threads && rows < 16 * TILE_ROWS && contract->b_source != NNC_B_IN_PLACE)
            return;
        else
            work->row_blocks = lesser(2 * work->row_blocks, row_tiles);
    }
}

EXPORTED int VARIANT(contract)(const nnc_contract *contract, char *const *operands) {
    division work = {.contract = contract, .operands = operands};
    work.panel_columns = contract->product == NNC_INNER ? INNER_COLUMNS : PANEL_COLUMNS;
    work.panel_count = pieces(contract->columns.size, work.panel_columns);
    work.row_blocks = pieces(contract->rows.count, contract->block_rows);
    work.column_blocks = pieces(work.panel_count, contract->block_columns / work.panel_columns);
    divide_for_threads(&work);
    nnc_parallel_for(contract->batch.count * work.row_blocks * work.column_blocks, contract_task,
                     &work);
    return NNC_OK;
}
