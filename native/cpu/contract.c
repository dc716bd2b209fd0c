// The one GEMM driver. Rows and depth may each span several strided axes, so convolutions and
// their gradients are products too, over overlapping views of their inputs.
//
// A is read in place. A block of B stays in the second-level cache while every row of a task
// passes over it. Each sum is formed in an order that the shape alone decides, so the work can be
// cut to suit the number of threads without changing a bit.
#include "cpu/microkernel.h"
#include "cpu/ranges.h"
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
    depth_run runs[NNC_MAX_BLOCK_DEPTH], next_runs[NNC_MAX_BLOCK_DEPTH];
    fetch_list fetches;
} workspace;

_Static_assert(sizeof(workspace) <= NNC_WORKSPACE_BYTES, "a block must fit a thread's workspace");

// A task's share of C, and the part of the depth that it has reached.
typedef struct {
    const char *b;
    range panels, depth;
    int64_t row_count, run_count;
} block;

INLINE int64_t columns_of(const division *work, int64_t panel) {
    return piece_of(work->contract->columns.size, work->panel_columns, panel).count;
}

INLINE range columns_in(const division *work, range panels) {
    int64_t first = panels.first * work->panel_columns;
    return (range){
        first, lesser(panels.count * work->panel_columns, work->contract->columns.size - first)};
}

// Whole vectors can be read in place, but not a ragged last one.
INLINE bool packs_panel(const division *work, int64_t panel) {
    const nnc_contract *contract = work->contract;
    if (contract->b_source != NNC_B_IN_PLACE) return contract->b_source == NNC_B_BLOCKS;
    bool reads_any = contract->product == NNC_INNER || contract->product == NNC_WIDE_ROW;
    return !reads_any && columns_of(work, panel) % LANES != 0;
}

INLINE char *packed_panel(const division *work, const block *block, int64_t panel,
                          workspace *memory) {
    int64_t slot = work->contract->b_source == NNC_B_BLOCKS ? panel - block->panels.first : 0;
    return memory->packed + slot * block->depth.count * PANEL_BYTES;
}

INLINE const char *prepacked_panel(const division *work, const block *block, int64_t panel) {
    return block->b + panel * work->contract->depth.count * PANEL_BYTES +
           block->depth.first * packed_row_bytes(columns_of(work, panel));
}

static void list_rows(const division *work, const cursor *batch, range chosen, row_pointers *rows) {
    cursor at;
    seek(&at, &work->contract->rows, OPERANDS, chosen.first);
    for (int64_t r = 0; r < chosen.count; r++, advance(&at, &work->contract->rows, OPERANDS)) {
        char *places[OPERANDS];
        for (int i = 0; i < OPERANDS; i++)
            places[i] = (char *)((uintptr_t)work->operands[i] + batch->offset[i] + at.offset[i]);
        rows[r] = (row_pointers){places[C], places[A], {places[ADDENDS], places[ADDENDS + 1]}};
    }
    for (int64_t r = 0; r < TILE_ROWS; r++) rows[chosen.count + r] = rows[chosen.count - 1];
}

static int64_t list_runs(const nnc_walk *depth, range chosen, depth_run *runs) {
    const nnc_axis *inner = &depth->axes[0];
    cursor at;
    seek(&at, depth, ADDENDS, chosen.first);
    int64_t count = 0;
    while (chosen.count > 0) {
        int64_t taken = lesser(chosen.count, inner->size - at.index[0]);
        runs[count++] = (depth_run){at.offset[A], at.offset[B], taken};
        chosen.count -= taken;
        at.index[0] += taken - 1;
        for (int i = A; i <= B; i++) at.offset[i] += (taken - 1) * inner->strides[i];
        advance(&at, depth, ADDENDS);
    }
    return count;
}

// Once B is packed, only A decides where a run ends.
static int64_t join_runs(depth_run *runs, int64_t count, int64_t a_step) {
    depth_run *last = runs;
    for (const depth_run *run = runs + 1; run < runs + count; run++) {
        if (run->a_offset == last->a_offset + last->length * a_step)
            last->length += run->length;
        else
            *++last = *run;
    }
    return last + 1 - runs;
}

static void pack_block(const division *work, block *block, workspace *memory) {
    const nnc_contract *contract = work->contract;
    int64_t last = end_of(block->panels) - 1, last_columns = columns_of(work, last);
    if (!packs_panel(work, last)) return;
    // Stale lanes could be subnormal, which would slow the arithmetic.
    if (last_columns % LANES)
        memset(packed_panel(work, block, last, memory), 0,
               block->depth.count * packed_row_bytes(last_columns));

    int64_t step = contract->depth.axes[0].strides[B], across = contract->columns.strides[B];
    // Where B's rows are dense, a few at a time are read across all the panels.
    int64_t band = across == REAL_BYTES ? 8 : block->depth.count, done = 0;
    for (const depth_run *run = memory->runs; run < memory->runs + block->run_count; run++) {
        for (int64_t k = 0; k < run->length; k += band) {
            for (int64_t panel = block->panels.first; panel <= last; panel++) {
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
    if (contract->b_source == NNC_B_BLOCKS)
        block->run_count =
            join_runs(memory->runs, block->run_count, contract->depth.axes[0].strides[A]);
}

INLINE void aim_at_panel(register_tile *tile, const division *work, const block *block,
                         int64_t panel, workspace *memory) {
    const nnc_contract *contract = work->contract;
    tile->first_column = panel * work->panel_columns;
    tile->column_count = columns_of(work, panel);
    tile->b_step = packed_row_bytes(tile->column_count);
    tile->b_follows_runs = false;
    if (contract->b_source == NNC_B_PACKED) {
        tile->b = prepacked_panel(work, block, panel);
    } else if (packs_panel(work, panel)) {
        tile->b = packed_panel(work, block, panel, memory);
    } else {
        tile->b = block->b + tile->first_column * contract->columns.strides[B];
        tile->b_step = contract->depth.axes[0].strides[B];
        tile->b_follows_runs = true;
    }
}

// The block of B that this task, or most likely this thread's next, will need after `now`.
static block following(const division *work, block now) {
    const nnc_contract *contract = work->contract;
    now.depth = range_after(now.depth, contract->depth.count);
    if (now.depth.count == 0) {
        now.depth = piece_of(contract->depth.count, contract->block_depth, 0);
        now.panels = range_after(now.panels, work->panel_count);
    }
    return now;
}

// Lists one of `count` shares of a block of B.
static void fetch_b(const division *work, const block *next, int64_t count, int64_t index,
                    workspace *memory) {
    const nnc_contract *contract = work->contract;
    int64_t step = contract->depth.axes[0].strides[B], across = contract->columns.strides[B];
    if (contract->b_source == NNC_B_PACKED) {
        range depth = share_of((range){0, next->depth.count}, count, index);
        for (int64_t panel = next->panels.first; panel < end_of(next->panels); panel++) {
            int64_t bytes = packed_row_bytes(columns_of(work, panel));
            fetch_later(&memory->fetches,
                        (uintptr_t)prepacked_panel(work, next, panel) + depth.first * bytes,
                        depth.count * bytes);
        }
        return;
    }
    range depth = next->depth, columns = columns_in(work, next->panels);
    if (across == REAL_BYTES)
        depth = share_of(depth, count, index);
    else
        columns = share_of(columns, count, index);
    depth_run *run = memory->next_runs;
    for (int64_t left = list_runs(&contract->depth, depth, run); left > 0; left--, run++) {
        uintptr_t start = (uintptr_t)next->b + run->b_offset + columns.first * across;
        if (across == REAL_BYTES)
            fetch_rows_later(&memory->fetches, start, step, run->length, columns.count * across);
        else
            fetch_rows_later(&memory->fetches, start, across, columns.count, run->length * step);
    }
}

// Lists what the register tiles of some rows will read and write.
static void fetch_rows(fetch_list *list, const register_tile *tile, const row_pointers *rows,
                       int64_t count, range columns) {
    int64_t apart = rows[1].a - rows[0].a;
    if (tile->a_step == REAL_BYTES)
        for (const depth_run *run = tile->runs; run < tile->runs_end; run++)
            fetch_rows_later(list, (uintptr_t)rows->a + run->a_offset, apart, count,
                             run->length * REAL_BYTES);
    int64_t first = columns.first * REAL_BYTES, bytes = columns.count * REAL_BYTES;
    fetch_rows_later(list, (uintptr_t)rows->c + first, rows[1].c - rows[0].c, count, bytes);
    int64_t last = tile->addend_count - 1;
    if (!tile->accumulates && last >= 0 && tile->addend_strides[last] &&
        rows->addends[last] != rows->c)
        fetch_rows_later(list, (uintptr_t)rows->addends[last] + first,
                         rows[1].addends[last] - rows[0].addends[last], count, bytes);
}

static void activate(const nnc_contract *contract, const register_tile *tile, range columns) {
    for (int64_t r = 0; r < tile->row_count; r++) {
        plain_tile row = {tile->rows[r].c + columns.first * REAL_BYTES, 0};
        ((formula *)contract->activation)((plain_tile[]){row, row}, 1, columns.count, NULL);
    }
}

static void multiply_block(const division *work, const block *now, workspace *memory) {
    const nnc_contract *contract = work->contract;
    bool is_last = end_of(now->depth) == contract->depth.count;
    register_tile tile = {
        .rows = memory->rows,
        .runs = memory->runs,
        .runs_end = memory->runs + now->run_count,
        .a_step = contract->depth.axes[0].strides[A],
        .b_column_stride = contract->columns.strides[B],
        .accumulates = now->depth.first > 0,
        .rectifies = is_last && contract->rectifies,
        .addend_count = !!work->operands[ADDENDS] + !!work->operands[ADDENDS + 1],
        .addend_strides = {contract->columns.strides[ADDENDS],
                           contract->columns.strides[ADDENDS + 1]},
    };
    // Tiles of nearly equal height, since a very short one would leave the multipliers idle.
    int64_t turns = pieces(now->row_count, TILE_ROWS);
    int64_t height = now->row_count / turns, taller = now->row_count % turns;
    range columns = columns_in(work, now->panels);
    block next = following(work, *now);
    for (int64_t turn = 0; turn < turns; turn++, tile.rows += tile.row_count) {
        tile.row_count = height + (turn < taller);
        clear_fetches(&memory->fetches);
        if (contract->fetches_rows && turn + 1 < turns)
            fetch_rows(&memory->fetches, &tile, tile.rows + tile.row_count,
                       height + (turn + 1 < taller), columns);
        if (contract->fetches_b && next.panels.count > 0) fetch_b(work, &next, turns, turn, memory);
        tile.fetches = paced(&memory->fetches, now->panels.count * now->depth.count);
        for (int64_t panel = now->panels.first; panel < end_of(now->panels); panel++) {
            aim_at_panel(&tile, work, now, panel, memory);
            choose_microkernel(contract->product, tile.row_count, tile.column_count)(&tile);
            skip_fetches(&tile.fetches, now->depth.count);
        }
        if (is_last && contract->activation) activate(contract, &tile, columns);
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

    range tiles =
        share_of((range){0, pieces(contract->rows.count, TILE_ROWS)}, work->row_blocks, row_block);
    range rows = {tiles.first * TILE_ROWS, 0};
    rows.count = lesser(tiles.count * TILE_ROWS, contract->rows.count - rows.first);
    block now = {
        .b = work->operands[B] + batch.offset[B],
        .panels = share_of((range){0, work->panel_count}, work->column_blocks, column_block),
        .depth = piece_of(contract->depth.count, contract->block_depth, 0),
        .row_count = rows.count,
    };
    list_rows(work, &batch, rows, memory->rows);
    for (; now.depth.count > 0; now.depth = range_after(now.depth, contract->depth.count)) {
        now.run_count = list_runs(&contract->depth, now.depth, memory->runs);
        pack_block(work, &now, memory);
        multiply_block(work, &now, memory);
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

static int64_t panel_width(const nnc_contract *contract) {
    if (contract->product == NNC_INNER) return INNER_COLUMNS;
    if (contract->product != NNC_WIDE_ROW) return PANEL_COLUMNS;
    // The longer the runs of B, the better, so each thread gets as few panels as can be.
    int64_t columns = contract->columns.size, threads = nnc_thread_count();
    double work = (double)columns * contract->depth.count;
    int64_t panels = lesser(pieces(threads, contract->batch.count), 1 + work / SMALLEST_TASK);
    panels *= pieces(columns, panels * contract->block_columns);
    return pieces(columns, panels * PANEL_COLUMNS) * PANEL_COLUMNS;
}

EXPORTED int VARIANT(contract)(const nnc_contract *contract, char *const *operands) {
    division work = {.contract = contract, .operands = operands};
    work.panel_columns = panel_width(contract);
    work.panel_count = pieces(contract->columns.size, work.panel_columns);
    work.row_blocks = pieces(contract->rows.count, contract->block_rows);
    work.column_blocks = pieces(work.panel_count, contract->block_columns / work.panel_columns);
    divide_for_threads(&work);
    nnc_parallel_for(contract->batch.count * work.row_blocks * work.column_blocks, contract_task,
                     &work);
    return NNC_OK;
}
