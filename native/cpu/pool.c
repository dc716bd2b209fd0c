// Max and average pools over channels-last images, a vector of channels at a time.
#include "cpu/walk.h"
#include "runtime/run.h"
#include "runtime/workers.h"
#include "shared/windows.h"

enum { Y, X };
enum { DX, DY, SAVED_X, SAVED_Y };
// Cells read by a task, and those added up before their sum joins the total.
enum { TASK_CELLS = 1 << 15, SUM_BLOCK = 64 };

typedef struct {
    window_span depth, height, width;
    int64_t input, output; // offsets of the image in x, and of this window's result in y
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

INLINE real divisor_of(window at) {
    return (real)at.depth.counted * (real)at.height.counted * (real)at.width.counted;
}

INLINE vec window_maximum(const nnc_pool *pool, window at, const char *x, int64_t count) {
    vec found = splat(REAL_LOWEST);
    EACH_CELL (cell, pool, at) found = maximum(found, load_first(x + cell, count));
    return found;
}

INLINE vec window_average(const nnc_pool *pool, window at, const char *x, int64_t count) {
    vec total = splat(0), recent = splat(0);
    unsigned cells = 0;
    EACH_CELL (cell, pool, at) {
        recent += load_first(x + cell, count);
        if (++cells % SUM_BLOCK == 0) total += recent, recent = splat(0);
    }
    return (total + recent) / divisor_of(at);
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
            left = lesser(windows_per_task(pool), window_count(pool) - first);
    for (int64_t line = first / pool->width.outputs, o = first % pool->width.outputs; left > 0;
         line++, o = 0) {
        window at = line_start(pool, line);
        for (; o < pool->width.outputs && left > 0; o++, left--) {
            at.width = window_at(&pool->width, o, pool->counts_padding);
            real *y = (real *)(call->operands[Y] + at.output + o * pool->width.output_stride);
            for (int64_t c = 0; c < pool->channels; c += LANES) {
                const char *x = call->operands[X] + c * REAL_BYTES;
                int64_t count = lesser(LANES, pool->channels - c);
                store_first(y + c,
                            pool->is_max ? window_maximum(pool, at, x, count)
                                         : window_average(pool, at, x, count),
                            count);
            }
        }
    }
}

EXPORTED int VARIANT(pool)(const nnc_pool *pool, char *const *operands) {
    nnc_parallel_for(pieces(window_count(pool), windows_per_task(pool)), forward_task,
                     &(kernel_call){pool, operands});
    return NNC_OK;
}

INLINE void spread_window(const nnc_pool *pool, window at, char *const *operands, int64_t channel,
                          int64_t count) {
    vec share = load_first(operands[DY] + at.output + channel, count);
    char *dx = operands[DX] + channel;
    if (!pool->is_max) {
        share /= divisor_of(at);
        EACH_CELL (cell, pool, at)
            store_first(dx + cell, load_first(dx + cell, count) + share, count);
        return;
    }
    vec y = load_first(operands[SAVED_Y] + at.output + channel, count);
    EACH_CELL (cell, pool, at) {
        mask wins = is_tied(load_first(operands[SAVED_X] + channel + cell, count), y);
        store_first(dx + cell, load_first(dx + cell, count) + choose(wins, share, splat(0)), count);
        share = choose(wins, splat(0), share); // only the first maximum gets it
    }
}

// Windows overlap, so a task owns some channels of a whole image: enough to fill a cache line.
enum { TASK_CHANNELS = 64 / REAL_BYTES };

static void backward_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_pool *pool = call->arguments;
    int64_t groups = pieces(pool->channels, TASK_CHANNELS), image = task / groups;
    int64_t first = task % groups * TASK_CHANNELS,
            end = lesser(first + TASK_CHANNELS, pool->channels);
    for (int64_t line = 0; line < image_lines(pool); line++) {
        window at = line_start(pool, image * image_lines(pool) + line);
        for (int64_t o = 0; o < pool->width.outputs; o++, at.output += pool->width.output_stride) {
            at.width = window_at(&pool->width, o, pool->counts_padding);
            for (int64_t c = first; c < end; c += LANES)
                spread_window(pool, at, call->operands, c * REAL_BYTES, lesser(LANES, end - c));
        }
    }
}

// Adds to dx.
EXPORTED int VARIANT(pool_gradient)(const nnc_pool *pool, char *const *operands) {
    int64_t tasks = pool->batch.outputs * pieces(pool->channels, TASK_CHANNELS);
    nnc_parallel_for(tasks, backward_task, &(kernel_call){pool, operands});
    return NNC_OK;
}
