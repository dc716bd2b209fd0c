// Cuts a product into tasks for the GEMM driver in contract.c. No choice here changes a sum.
#include "cpu/contract.h"
#include "runtime/processor.h"
#include "runtime/thread_pool.h"

// Below this many multiplications, a task costs less than handing it to another core.
enum { MIN_TASK_WORK = 1 << 17 };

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
    const nnc_contract *contract = work->contract;
    const double PACKING_TILES = contract->columns.strides[B] == REAL_BYTES ? 1 : 2;
    const double READING_PANELS = contract->packs_a ? 0.4 : 0.1;
    const double LATENESS = 0.25, TASK_CYCLES = 2000;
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
    int64_t most_columns = min64(work->panel_count, 2 * (fewest_columns + threads));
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

// A few panels seldom divide evenly among the threads, least of all if the last one is narrow. If
// there are rows enough to pay for reading the weights twice, the threads share each panel.
static void even_out_panels(partition *work) {
    enum { FEW_TASKS_PER_THREAD = 4, LEAST_ROWS = 4 * TILE_ROWS };
    const nnc_contract *contract = work->contract;
    int64_t threads = nnc_thread_count(), columns = contract->columns.size;
    int64_t tasks = contract->batch.count * work->column_blocks;
    bool is_even = tasks % threads == 0 && columns % (work->column_blocks * PANEL_COLUMNS) == 0;
    if (threads > 1 && work->row_blocks == 1 && tasks < FEW_TASKS_PER_THREAD * threads &&
        tasks > 1 && !is_even && contract->b_source == NNC_B_PACKED &&
        contract->rows.count >= LEAST_ROWS)
        work->row_blocks = 2;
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

partition partition_product(const nnc_contract *contract, char *const *operands) {
    partition work = {.contract = contract, .operands = operands};
    work.panel_columns = panel_width(contract);
    work.panel_count = ceil_div(contract->columns.size, work.panel_columns);
    work.row_blocks = ceil_div(contract->rows.count, contract->block_rows);
    work.column_blocks = ceil_div(work.panel_count, contract->block_columns / work.panel_columns);
    if (contract->b_source == NNC_B_BLOCKS)
        partition_evenly(&work);
    else if (!partition_into_bands(&work))
        partition_for_threads(&work), even_out_panels(&work);
    return work;
}
