// Pools and pads images of 8-bit codes, so that a quantised network stays in 8 bits between layers.
#include "cpu/code_vectors.h"
#include "cpu/iterator.h"
#include "cpu/quantized_arguments.h"
#include "cpu/ranges.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"
#include "shared/windows.h"

enum { Y, X, X_SCALE, X_ZERO, Y_SCALE, Y_ZERO };
enum { PADDING_ZERO = X + 1 };
enum { TASK_BYTES = 1 << 15, RUN_VECTORS = 4 };

typedef struct {
    const void *plan;
    char *const *operands;
    int64_t line_count, lines_per_task;
} job;

// A line of outputs. Lines are counted over batch, depth and height.
typedef struct {
    int64_t depth, height;
    const char *image;
    char *outputs;
} line;

INLINE line line_at(const job *work, const nnc_pool *pool, int64_t index) {
    int64_t h = index % pool->height.outputs,
            d = index / pool->height.outputs % pool->depth.outputs;
    int64_t n = index / pool->height.outputs / pool->depth.outputs;
    return (line){d, h, work->operands[X] + n * pool->batch.input_stride,
                  work->operands[Y] + n * pool->batch.output_stride +
                      d * pool->depth.output_stride + h * pool->height.output_stride};
}

static int run(const void *plan, const nnc_pool *pool, char *const *operands, int64_t window,
               nnc_task task) {
    job work = {plan, operands, pool->batch.outputs * pool->depth.outputs * pool->height.outputs,
                ceil_div(TASK_BYTES, pool->width.outputs * pool->channels * window)};
    nnc_parallel_for(ceil_div(work.line_count, work.lines_per_task), task, &work);
    return NNC_OK;
}

#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)

// Pools `vectors` vectors of channels, each of `lanes` lanes, over one window.
INLINE void pool_window(const nnc_pool *pool, const window_span *spans, const char *x, char *y,
                        coding source, coding result, int vectors, int64_t lanes) {
    vec found[RUN_VECTORS];
    EACH_VECTOR found[v] = splat(pool->is_max ? -INFINITY : 0);
    // Under a negative scale, the lowest code stands for the greatest number.
    coding centring = {copysignf(1, source.scale), source.zero, source.dtype};
    for (int64_t d = spans[0].first; d < spans[0].end; d += pool->depth.dilation)
        for (int64_t h = spans[1].first; h < spans[1].end; h += pool->height.dilation)
            for (int64_t w = spans[2].first; w < spans[2].end; w += pool->width.dilation) {
                const char *cell = x + d * pool->depth.input_stride +
                                   h * pool->height.input_stride + w * pool->width.input_stride;
                EACH_VECTOR {
                    vec steps = load_decoded(cell + v * LANES, lanes, centring);
                    found[v] = pool->is_max ? at_least(found[v], steps) : found[v] + steps;
                }
            }
    float divisor = (float)spans[0].counted * (float)spans[1].counted * (float)spans[2].counted;
    EACH_VECTOR {
        vec value = found[v] * fabsf(source.scale);
        if (!pool->is_max) value /= divisor;
        if (result.dtype == NNC_FLOAT32)
            store_first(y + v * VECTOR_BYTES, value, lanes);
        else
            store_encoded(y + v * LANES, value / result.scale, lanes, result);
    }
}

static void pool_task(const void *argument, int64_t task) {
    const job *work = argument;
    const nnc_code_pool *plan = work->plan;
    const nnc_pool *pool = &plan->pool;
    coding source = coding_at(work->operands[X_SCALE], work->operands[X_ZERO], plan->x_dtype);
    coding result = coding_at(work->operands[Y_SCALE], work->operands[Y_ZERO], plan->y_dtype);
    int64_t size = size_of_dtype(plan->y_dtype);
    range lines = piece_of(work->line_count, work->lines_per_task, task);
    for (int64_t index = lines.first; index < end_of(lines); index++) {
        line at = line_at(work, pool, index);
        window_span spans[3] = {window_at(&pool->depth, at.depth, pool->counts_padding),
                                window_at(&pool->height, at.height, pool->counts_padding)};
        for (int64_t w = 0; w < pool->width.outputs; w++) {
            spans[2] = window_at(&pool->width, w, pool->counts_padding);
            char *y = at.outputs + w * pool->width.output_stride;
            int64_t c = 0;
            for (; c + RUN_VECTORS * LANES <= pool->channels; c += RUN_VECTORS * LANES)
                pool_window(pool, spans, at.image + c, y + c * size, source, result, RUN_VECTORS,
                            LANES);
            for (; c < pool->channels; c += LANES)
                pool_window(pool, spans, at.image + c, y + c * size, source, result, 1,
                            min64(LANES, pool->channels - c));
        }
    }
}

EXPORTED int VARIANT(pool_codes)(const nnc_code_pool *plan, char *const *operands) {
    const nnc_pool *pool = &plan->pool;
    int64_t window = pool->depth.kernel * pool->height.kernel * pool->width.kernel;
    return run(plan, pool, operands, window, pool_task);
}

static void pad_task(const void *argument, int64_t task) {
    const job *work = argument;
    const nnc_code_padding *plan = work->plan;
    const nnc_pool *shape = &plan->geometry;
    int64_t channels = shape->channels, width = shape->width.outputs;
    int64_t pixel_stride = shape->width.input_stride, channel_stride = plan->channel_stride;
    int64_t before = min64(shape->width.before, width),
            inside = min64(shape->width.inputs, width - before);
    int zero = work->operands[PADDING_ZERO] ? *work->operands[PADDING_ZERO] : 0;
    range lines = piece_of(work->line_count, work->lines_per_task, task);
    for (int64_t index = lines.first; index < end_of(lines); index++) {
        line at = line_at(work, shape, index);
        int64_t d = at.depth - shape->depth.before, h = at.height - shape->height.before;
        if (d < 0 || d >= shape->depth.inputs || h < 0 || h >= shape->height.inputs) {
            memset(at.outputs, zero, width * channels);
            continue;
        }
        const char *from =
            at.image + d * shape->depth.input_stride + h * shape->height.input_stride;
        char *to = at.outputs + before * channels;
        memset(at.outputs, zero, before * channels);
        memset(to + inside * channels, zero, (width - before - inside) * channels);
        if (channel_stride == 1 && pixel_stride == channels)
            memcpy(to, from, inside * channels);
        else
            for (int64_t c = 0; c < channels; c++)
                for (int64_t w = 0; w < inside; w++)
                    to[w * channels + c] = from[w * pixel_stride + c * channel_stride];
    }
}

EXPORTED int VARIANT(pad_codes)(const nnc_code_padding *plan, char *const *operands) {
    return run(plan, &plan->geometry, operands, 1, pad_task);
}
