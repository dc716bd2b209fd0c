// Max and average pools over channels-last images, a vector of channels at a time.
#include "cpu/iterator.h"
#include "cpu/ranges.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"
#include "shared/compensated_sum.h"
#include "shared/windows.h"

enum { Y, X };
enum { DX, DY, SAVED_X, SAVED_Y };
// A task reads about TASK_CELLS cells. An average adds SUM_BLOCK cells plainly before it adds their
// sum to the total.
enum { TASK_CELLS = 1 << 15, SUM_BLOCK = 64, RUN_VECTORS = 4 };

typedef struct {
    window_span depth, height, width;
    int64_t input, output; // offsets of the image in x, and of this window's result in y
    range rows;            // of dx, which a task of the gradient owns
} window;

#define EACH_CELL(cell, pool, at)                                                                  \
    for (int64_t d = (at).depth.first; d < (at).depth.end; d += (pool)->depth.dilation)            \
        for (int64_t h = (at).height.first; h < (at).height.end; h += (pool)->height.dilation)     \
            for (int64_t w = (at).width.first,                                                     \
                         cell = (at).input + d * (pool)->depth.input_stride +                      \
                                h * (pool)->height.input_stride + w * (pool)->width.input_stride;  \
                 w < (at).width.end; w += (pool)->width.dilation,                                  \
                         cell += (pool)->width.dilation * (pool)->width.input_stride)

// The first window of a line of outputs. Lines are counted over batch, depth and height.
INLINE window line_start(const nnc_pool *pool, int64_t line) {
    int64_t h = line % pool->height.outputs, d = line / pool->height.outputs % pool->depth.outputs;
    int64_t n = line / pool->height.outputs / pool->depth.outputs;
    return (window){
        .depth = window_at(&pool->depth, d, pool->counts_padding),
        .height = window_at(&pool->height, h, pool->counts_padding),
        .input = n * pool->batch.input_stride,
        .output = n * pool->batch.output_stride + d * pool->depth.output_stride +
                  h * pool->height.output_stride,
    };
}

INLINE window moved_to(const nnc_pool *pool, window start, int64_t column) {
    start.width = window_at(&pool->width, column, pool->counts_padding);
    start.output += column * pool->width.output_stride;
    return start;
}

INLINE real divisor_of(window at) {
    return (real)at.depth.counted * (real)at.height.counted * (real)at.width.counted;
}

// Some adjacent channels, in several whole vectors or in one of `tail` lanes.
typedef struct {
    int64_t offset, tail;
    int vectors;
} channel_run;

#define EACH_VECTOR UNROLLED for (int v = 0; v < run.vectors; v++)

INLINE vec read_lanes(const char *cell, channel_run run, int v) {
    const char *from = cell + run.offset + v * VECTOR_BYTES;
    return run.tail == LANES ? load(from) : load_first(from, run.tail);
}

INLINE void write_lanes(char *cell, channel_run run, int v, vec value) {
    char *to = cell + run.offset + v * VECTOR_BYTES;
    run.tail == LANES ? store(to, value) : store_first(to, value, run.tail);
}

typedef void window_step(const nnc_pool *pool, window at, char *const *operands, channel_run run);

// Several vectors at once share the index arithmetic, and form independent dependency chains.
INLINE void each_run(window_step *step, const nnc_pool *pool, window at, char *const *operands) {
    int64_t c = 0;
    for (; c + RUN_VECTORS * LANES <= pool->channels; c += RUN_VECTORS * LANES)
        step(pool, at, operands, (channel_run){c * REAL_BYTES, LANES, RUN_VECTORS});
    for (; c < pool->channels; c += LANES)
        step(pool, at, operands,
             (channel_run){c * REAL_BYTES, min64(LANES, pool->channels - c), 1});
}

INLINE void find_maximum(const nnc_pool *pool, window at, char *const *operands, channel_run run) {
    vec found[RUN_VECTORS];
    EACH_VECTOR found[v] = splat(REAL_LOWEST);
    EACH_CELL (cell, pool, at) EACH_VECTOR found[v] = maximum(found[v], read_lanes(operands[X] + cell, run, v));
    EACH_VECTOR write_lanes(operands[Y] + at.output, run, v, found[v]);
}

// Compensated summation: the rounding error of adding one block's sum becomes the start of the next
// block's sum.
INLINE void join_total(vec *total, vec *recent) {
    compensated_sum sum = compensated_add((compensated_sum){*total, splat(0)}, *recent);
    *total = sum.total, *recent = choose(is_nan(sum.error), splat(0), sum.error);
}

INLINE void find_average(const nnc_pool *pool, window at, char *const *operands, channel_run run) {
    vec total[RUN_VECTORS] = {0}, recent[RUN_VECTORS] = {0};
    unsigned cells = 0;
    EACH_CELL (cell, pool, at) {
        EACH_VECTOR recent[v] += read_lanes(operands[X] + cell, run, v);
        if (++cells % SUM_BLOCK == 0) {
            EACH_VECTOR join_total(&total[v], &recent[v]);
        }
    }
    EACH_VECTOR write_lanes(operands[Y] + at.output, run, v, (total[v] + recent[v]) / divisor_of(at));
}

INLINE int64_t windows_per_task(const nnc_pool *pool) {
    double cells =
        (double)pool->channels * pool->depth.kernel * pool->height.kernel * pool->width.kernel;
    return 1 + (int64_t)(TASK_CELLS / cells);
}

INLINE int64_t image_lines(const nnc_pool *pool) {
    return pool->depth.outputs * pool->height.outputs;
}

INLINE int64_t window_count(const nnc_pool *pool) {
    return pool->batch.outputs * image_lines(pool) * pool->width.outputs;
}

static void forward_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_pool *pool = call->arguments;
    int64_t first = task * windows_per_task(pool),
            left = min64(windows_per_task(pool), window_count(pool) - first);
    for (int64_t line = first / pool->width.outputs, o = first % pool->width.outputs; left > 0;
         line++, o = 0) {
        window at = line_start(pool, line);
        for (; o < pool->width.outputs && left > 0; o++, left--) {
            window here = moved_to(pool, at, o);
            if (pool->is_max)
                each_run(find_maximum, pool, here, call->operands);
            else
                each_run(find_average, pool, here, call->operands);
        }
    }
}

EXPORTED int VARIANT(pool)(const nnc_pool *pool, char *const *operands) {
    nnc_parallel_for(ceil_div(window_count(pool), windows_per_task(pool)), forward_task,
                     &(kernel_call){pool, operands});
    return NNC_OK;
}

INLINE void add_share(window at, int64_t row, char *cell, channel_run run, int v, vec share) {
    if (row >= at.rows.first && row < end_of(at.rows))
        write_lanes(cell, run, v, read_lanes(cell, run, v) + share);
}

INLINE void average_gradient(const nnc_pool *pool, window at, char *const *operands,
                             channel_run run) {
    vec share[RUN_VECTORS];
    EACH_VECTOR share[v] = read_lanes(operands[DY] + at.output, run, v) / divisor_of(at);
    EACH_CELL (cell, pool, at) EACH_VECTOR add_share(at, h, operands[DX] + cell, run, v, share[v]);
}

INLINE void maximum_gradient(const nnc_pool *pool, window at, char *const *operands,
                             channel_run run) {
    vec share[RUN_VECTORS], y[RUN_VECTORS];
    EACH_VECTOR {
        share[v] = read_lanes(operands[DY] + at.output, run, v);
        y[v] = read_lanes(operands[SAVED_Y] + at.output, run, v);
    }
    EACH_CELL (cell, pool, at) EACH_VECTOR {
            mask wins = is_tied(read_lanes(operands[SAVED_X] + cell, run, v), y[v]);
            add_share(at, h, operands[DX] + cell, run, v, choose(wins, share[v], splat(0)));
            share[v] = choose(wins, splat(0), share[v]); // only the first maximum gets it
        }
}

// Windows overlap, so a task owns a band of the rows of an image, and visits every window that
// touches those. Bands are a few windows high, and only as many as keep the threads busy.
INLINE int64_t bands_per_image(const nnc_pool *pool) {
    int64_t most = ceil_div(pool->height.inputs, 2 * pool->height.kernel);
    return min64(most, ceil_div(4 * nnc_thread_count(), pool->batch.outputs));
}

typedef struct {
    const nnc_pool *pool;
    char *const *operands;
    int64_t bands;
} banded;

static void backward_task(const void *job, int64_t task) {
    const banded *work = job;
    const nnc_pool *pool = work->pool;
    range rows = split_evenly((range){0, pool->height.inputs}, work->bands, task % work->bands);
    for (int64_t line = 0; line < image_lines(pool); line++) {
        window at = line_start(pool, task / work->bands * image_lines(pool) + line);
        if (at.height.end <= rows.first || at.height.first >= end_of(rows)) continue;
        at.rows = rows;
        for (int64_t o = 0; o < pool->width.outputs; o++) {
            if (pool->is_max)
                each_run(maximum_gradient, pool, moved_to(pool, at, o), work->operands);
            else
                each_run(average_gradient, pool, moved_to(pool, at, o), work->operands);
        }
    }
}

// Adds to dx.
EXPORTED int VARIANT(pool_gradient)(const nnc_pool *pool, char *const *operands) {
    if (window_count(pool) == 0) return NNC_OK;
    banded work = {pool, operands, bands_per_image(pool)};
    nnc_parallel_for(pool->batch.outputs * work.bands, backward_task, &work);
    return NNC_OK;
}
