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
// whether that happened before the call, happens here block by block, or is not needed. Unlike in
// BLIS, A is never packed: the microkernel reads it in place, through a pointer for each row and a
// list of evenly strided runs of the depth. Rows and depth may thus span several strided axes. A
// convolution, or its gradient, is then a product with an overlapping view of its input (implicit
// im2col), and needs no buffer.
//
// A deep product with packed weights, as in a transformer, instead keeps a band of A's rows in the
// L2 cache, and takes one panel of B at a time (partition_into_bands).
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
#include "cpu/contract.h"

#include "cpu/decoding.h"
#include "cpu/halves.h"
#include "cpu/successors.h"
#include "cpu/tile.h"
#include "runtime/processor.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"

// Below this many multiplications, a task costs less than handing it to another core.
enum { MIN_TASK_WORK = 1 << 17 };

// Only the float32 driver reads codes. In the other this is a constant, so nothing refers to them.
#define HAS_CODES(contract) (REAL_DTYPE == NNC_FLOAT32 && (contract)->b_source == NNC_B_CODES)

EXPORTED const nnc_registers VARIANT(registers) = {LANES, TILE_ROWS, TILE_VECTORS};

typedef struct {
    char packed[NNC_MAX_BLOCK_BYTES];
    row_pointers rows[NNC_MAX_BLOCK_ROWS + 2 * TILE_ROWS];
    depth_run runs[NNC_MAX_BLOCK_DEPTH], next_runs[NNC_MAX_BLOCK_DEPTH];
    prefetch_list prefetches;
} workspace;

_Static_assert(sizeof(workspace) <= NNC_WORKSPACE_BYTES, "a block must fit a thread's workspace");

// A task's part of C, and the block of the depth that it is working on.
typedef struct {
    const char *b, *scales, *offsets;
    range panels, depth;
    int64_t row_count, run_count;
    range next_panels;               // of this thread's next task, if it has one in this matrix
    const first_block *next_product; // set in a thread's last task, if there is a prediction
    bool has_cold_rows;              // another core may have written them
} block;

static _Thread_local successors weight_history;

// Returns true for the usual product of a layer: many rows, and packed weights that need no
// decoding.
INLINE bool streams_weights(const nnc_contract *contract) {
    return contract->kind == NNC_OUTER && contract->b_source == NNC_B_PACKED &&
           contract->b_dtype == REAL_DTYPE && contract->batch.count == 1;
}

INLINE range panels_of(const partition *work, int64_t column_block) {
    return split_evenly((range){0, work->panel_count}, work->column_blocks, column_block);
}

INLINE int64_t columns_of(const partition *work, int64_t panel) {
    return piece_of(work->contract->columns.size, work->panel_columns, panel).count;
}

INLINE range columns_in(const partition *work, range panels) {
    int64_t first = panels.first * work->panel_columns;
    return (range){first,
                   min64(panels.count * work->panel_columns, work->contract->columns.size - first)};
}

INLINE bool is_narrow(const nnc_contract *contract) {
    return is_half(contract->b_dtype) || HAS_CODES(contract);
}

// Returns true if tasks copy all of B into their workspaces, a block at a time.
INLINE bool packs_blocks(const nnc_contract *contract) {
    bool reads_reals = contract->kind == NNC_OUTER || contract->kind == NNC_LANEWISE;
    return contract->b_source == NNC_B_BLOCKS || (reads_reals && is_narrow(contract));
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

INLINE char *packed_panel(const partition *work, const block *block, int64_t panel,
                          workspace *memory) {
    int64_t slot = packs_blocks(work->contract) ? panel - block->panels.first : 0;
    return memory->packed + slot * block->depth.count * PANEL_BYTES;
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

// 16-bit floats come in rows of adjacent elements.
static void pack_rows(plain_tile to, strided_tile from, int64_t rows, int64_t columns) {
    if (!is_half(from.dtype)) return load_tile(to, &from, rows, columns);
    WITH_STORED_DTYPE(from.dtype, widen_rows, to, (plain_tile){from.data, from.row_stride}, rows,
                      columns);
}

static void widen_prepacked(const partition *work, const block *block, workspace *memory) {
    for (int64_t panel = block->panels.first; panel < end_of(block->panels); panel++) {
        int64_t elements = block->depth.count * prepacked_row_bytes(work, panel) / HALF_BYTES;
        strided_tile from = {(char *)prepacked_panel(work, block, panel), 0, HALF_BYTES,
                             work->contract->b_dtype};
        pack_rows((plain_tile){packed_panel(work, block, panel, memory), 0}, from, 1, elements);
    }
}

static void decode_block(const partition *work, const block *block, workspace *memory) {
    for (int64_t panel = block->panels.first; panel < end_of(block->panels); panel++) {
        code_panel codes = codes_of(work, block, panel);
        plain_tile to = {packed_panel(work, block, panel, memory), codes.row_bytes};
        decode_panel(to, &codes, block->depth);
    }
}

static void pack_block(const partition *work, block *block, workspace *memory) {
    const nnc_contract *contract = work->contract;
    int64_t last = end_of(block->panels) - 1, last_columns = columns_of(work, last);
    if (!packs_panel(work, last)) return;
    if (HAS_CODES(contract)) return decode_block(work, block, memory);
    if (contract->b_source == NNC_B_PACKED) return widen_prepacked(work, block, memory);
    // Stale lanes could be subnormal, which would slow the arithmetic.
    if (last_columns % LANES)
        memset(packed_panel(work, block, last, memory), 0,
               block->depth.count * packed_row_bytes(last_columns));

    int64_t step = contract->depth.axes[0].strides[B], across = contract->columns.strides[B];
    // Where B's rows are dense, a few at a time are read across all the panels.
    int64_t band = across == stored_bytes(contract->b_dtype) ? 8 : block->depth.count, done = 0;
    for (const depth_run *run = memory->runs; run < memory->runs + block->run_count; run++) {
        for (int64_t k = 0; k < run->length; k += band) {
            for (int64_t panel = block->panels.first; panel <= last; panel++) {
                if (!packs_panel(work, panel)) continue;
                int64_t columns = columns_of(work, panel), row_bytes = packed_row_bytes(columns);
                const char *from =
                    block->b + run->b_offset + k * step + panel * PANEL_COLUMNS * across;
                pack_rows(
                    (plain_tile){packed_panel(work, block, panel, memory) + (done + k) * row_bytes,
                                 row_bytes},
                    (strided_tile){(char *)from, step, across, contract->b_dtype},
                    min64(band, run->length - k), columns);
            }
        }
        done += run->length;
    }
    if (packs_blocks(contract))
        block->run_count =
            merge_runs(memory->runs, block->run_count, contract->depth.axes[0].strides[A]);
}

INLINE void select_panel(register_tile *tile, const partition *work, const block *block,
                         int64_t panel, workspace *memory) {
    const nnc_contract *contract = work->contract;
    tile->first_column = panel * work->panel_columns;
    tile->column_count = columns_of(work, panel);
    tile->b_step = packed_row_bytes(tile->column_count);
    tile->b_follows_runs = false;
    if (packs_panel(work, panel)) {
        tile->b = packed_panel(work, block, panel, memory);
    } else if (contract->b_source == NNC_B_PACKED) {
        tile->b = prepacked_panel(work, block, panel);
    } else {
        tile->b = block->b + tile->first_column * contract->columns.strides[B];
        tile->b_step = contract->depth.axes[0].strides[B];
        tile->b_follows_runs = true;
    }
}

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

// Queues prefetches for part `index` of `count` equal parts of a block of B.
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
    for (int64_t left = list_runs(&contract->depth, depth, run); left > 0; left--, run++) {
        uintptr_t start = (uintptr_t)next->b + run->b_offset + columns.first * across;
        if (dense_rows)
            queue_rows(&memory->prefetches, start, step, run->length, columns.count * across);
        else
            queue_rows(&memory->prefetches, start, across, columns.count, run->length * step);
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
        .a_step = contract->depth.axes[0].strides[A],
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
        tile.prefetches =
            paced_prefetcher(&memory->prefetches, now->panels.count * now->depth.count);
        for (int64_t panel = now->panels.first; panel < end_of(now->panels); panel++) {
            select_panel(&tile, work, now, panel, memory);
            if (HAS_CODES(contract) && !packs_panel(work, panel))
                multiply_by_codes(&tile, (code_panel[]){codes_of(work, now, panel)}, now->depth);
            else
                choose_microkernel(contract->kind, tile.row_count, tile.column_count)(&tile);
            advance_prefetcher(&tile.prefetches, now->depth.count);
        }
        if (is_last && contract->activation.kind == NNC_BY_FORMULA)
            activate(contract, &tile, columns);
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
    seek(&batch, &contract->batch, BATCH_OPERANDS, task / work->column_blocks / work->row_blocks);

    range tiles = split_evenly((range){0, ceil_div(contract->rows.count, TILE_ROWS)},
                               work->row_blocks, row_block);
    range rows = {tiles.first * TILE_ROWS, 0};
    rows.count = min64(tiles.count * TILE_ROWS, contract->rows.count - rows.first);
    range panels = panels_of(work, column_block);
    if (HAS_CODES(contract) && contract->kind == NNC_DOT)
        return multiply_by_dots(work, &batch, rows, panels);
    if (REAL_DTYPE == NNC_FLOAT32 && contract->kind == NNC_STRIPS)
        return multiply_by_strips(work, &batch, rows, panels);
    list_rows(work, &batch, rows, memory->rows);
    block now = {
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
            now.run_count = list_runs(&contract->depth, now.depth, memory->runs);
            pack_block(work, &now, memory);
            multiply_block(work, &now, memory);
        }
    }
}

// Cuts a deep product with packed weights into bands of rows that fit the L2 cache, and each band
// into a task for each panel. A thread then keeps the same rows from layer to layer, while the
// weights stream past them. Reading rows that another core has just written is slower than reading
// weights, which are prefetched. Returns false if the product does not suit that.
static bool partition_into_bands(partition *work) {
    // With fewer rows to a band, memory cannot supply the weights at the rate of the arithmetic.
    // A band of half as many is still better than an idle core.
    enum { BAND_ROWS = 48, MIN_DEPTH = 256, TASKS_PER_THREAD = 4 };
    const nnc_contract *contract = work->contract;
    int64_t rows = contract->rows.count, most = rows / BAND_ROWS, threads = nnc_thread_count();
    if (!streams_weights(contract) || contract->depth.count < MIN_DEPTH || most < 2) return false;
    int64_t bytes = rows * contract->depth.count * REAL_BYTES, cache = nnc_cache_bytes();
    int64_t bands = ceil_div(bytes, cache / 2);
    if (bands < work->row_blocks) bands = work->row_blocks;
    bands = min64(ceil_div(bands, threads) * threads, most);
    if (bands > threads) bands -= bands % threads;
    if (bytes / bands > cache * 3 / 4) return false;
    for (; bands < 2 * most; bands++) {
        int64_t tasks = bands * work->panel_count;
        if (tasks % threads == 0 || tasks >= TASKS_PER_THREAD * threads) break;
    }
    if (ceil_div(rows, bands) > NNC_MAX_BLOCK_ROWS - TILE_ROWS) return false;
    work->row_blocks = bands, work->column_blocks = work->panel_count;
    return true;
}

// Estimates the cycles until the last task of a product that packs its blocks of B has ended.
static double finishing_time(const partition *work, int64_t row_blocks, int64_t column_blocks) {
    // Packing a panel takes as long as multiplying it by PACKING_TILES tiles of rows. Reading rows
    // adds READING_PANELS of a panel's time. A slow core delays the end by LATENESS of a task.
    const double PACKING_TILES = 2, READING_PANELS = 0.1, LATENESS = 0.25, TASK_CYCLES = 2000;
    const nnc_contract *contract = work->contract;
    int64_t tasks = contract->batch.count * row_blocks * column_blocks;
    double tiles = ceil_div(contract->rows.count, row_blocks * TILE_ROWS) + PACKING_TILES;
    double panels = ceil_div(work->panel_count, column_blocks) + READING_PANELS;
    double task = tiles * panels * contract->depth.count * TILE_ROWS * TILE_VECTORS / 2;
    return tasks == 1 ? task
                      : (ceil_div(tasks, nnc_thread_count()) + LATENESS) * (task + TASK_CYCLES);
}

// Cuts a product whose tasks pack their own blocks of B. Cutting its rows repeats the packing, so
// it gets few tasks, which must then divide evenly among the threads.
static void partition_evenly(partition *work) {
    enum { MOST_TASKS_PER_THREAD = 4 };
    const nnc_contract *contract = work->contract;
    int64_t threads = nnc_thread_count(), row_tiles = ceil_div(contract->rows.count, TILE_ROWS);
    int64_t fewest_rows = work->row_blocks, fewest_columns = work->column_blocks;
    int64_t most_columns = min64(work->panel_count, fewest_columns + 2 * threads);
    double least = finishing_time(work, fewest_rows, fewest_columns);
    for (int64_t columns = fewest_columns; threads > 1 && columns <= most_columns; columns++) {
        for (int64_t each = 1; each <= MOST_TASKS_PER_THREAD; each++) {
            int64_t rows = min64(each * threads / (contract->batch.count * columns), row_tiles);
            if (rows < fewest_rows) rows = fewest_rows;
            double time = finishing_time(work, rows, columns);
            if (time < least) least = time, work->row_blocks = rows, work->column_blocks = columns;
        }
    }
}

// Halves the blocks until every thread has a few tasks, so that one slow core does not delay the
// rest. Cutting rows makes more tasks read the same B, and cutting columns the same A, so blocks
// are kept roughly square. A product of few rows has small tasks, which cost it no extra reads.
static void partition_for_threads(partition *work) {
    const nnc_contract *contract = work->contract;
    int64_t threads = nnc_thread_count(), row_tiles = ceil_div(contract->rows.count, TILE_ROWS);
    bool has_few_rows = contract->kind == NNC_FEW_ROWS;
    int64_t tasks_per_thread = has_few_rows ? 32 : 4;
    // Every task of dot products stages its rows of A, which cutting the columns repeats.
    bool stages_rows = contract->kind == NNC_DOT;
    int64_t wanted = threads == 1 ? 1 : threads * tasks_per_thread;
    for (;;) {
        int64_t tasks = contract->batch.count * work->row_blocks * work->column_blocks;
        int64_t rows = contract->rows.count / work->row_blocks,
                columns = contract->columns.size / work->column_blocks;
        bool more_rows = work->row_blocks < row_tiles,
             more_columns = work->column_blocks < work->panel_count;
        if (tasks >= wanted || !(more_rows || more_columns)) return;
        if ((double)(rows + TILE_ROWS) * columns * contract->depth.count < 2 * MIN_TASK_WORK)
            return;
        if (stages_rows && more_rows && rows >= 16 * TILE_ROWS && 4 * rows > columns)
            work->row_blocks = min64(2 * work->row_blocks, row_tiles);
        else if (stages_rows && tasks % threads == 0 && columns < 8 * PANEL_COLUMNS)
            return;
        else if (more_columns && (!more_rows || stages_rows || has_few_rows ||
                                  columns * (packs_blocks(contract) ? 4 : 1) > rows))
            work->column_blocks = min64(2 * work->column_blocks, work->panel_count);
        else if (tasks >= threads && rows < 16 * TILE_ROWS && contract->b_source != NNC_B_IN_PLACE)
            return;
        else
            work->row_blocks = min64(2 * work->row_blocks, row_tiles);
    }
}

static int64_t panel_width(const nnc_contract *contract) {
    if (contract->kind == NNC_INNER) return INNER_COLUMNS;
    if (contract->kind != NNC_GEMV) return PANEL_COLUMNS;
    // GEMV is fastest on long contiguous reads of B, so each thread gets as few panels as possible.
    int64_t columns = contract->columns.size, threads = nnc_thread_count();
    double work = (double)columns * contract->depth.count;
    int64_t panels = min64(ceil_div(threads, contract->batch.count), 1 + work / MIN_TASK_WORK);
    panels *= ceil_div(columns, panels * contract->block_columns);
    return ceil_div(columns, panels * PANEL_COLUMNS) * PANEL_COLUMNS;
}

EXPORTED int VARIANT(contract)(const nnc_contract *contract, char *const *operands) {
    partition work = {.contract = contract, .operands = operands};
    work.panel_columns = panel_width(contract);
    work.panel_count = ceil_div(contract->columns.size, work.panel_columns);
    work.row_blocks = ceil_div(contract->rows.count, contract->block_rows);
    work.column_blocks = ceil_div(work.panel_count, contract->block_columns / work.panel_columns);
    if (contract->b_source == NNC_B_BLOCKS)
        partition_evenly(&work);
    else if (!partition_into_bands(&work))
        partition_for_threads(&work);
    nnc_parallel_for(contract->batch.count * work.row_blocks * work.column_blocks, contract_task,
                     &work);
    return NNC_OK;
}
