// Max and average pools. A thread owns one element of the result, so no two write the same place.
#include "cuda/scalar.cuh"

namespace VARIANT(pooling) {

#include "shared/compensated_sum.h"
#include "shared/windows.h"

enum { Y, X };
enum { DX, DY, SAVED_X, SAVED_Y };

struct place {
    int64_t channel, width, height, depth, image;
};

struct window {
    window_span depth, height, width;
};

#define EACH_CELL(cell, at, steps)                                                                 \
    for (cell.depth = at.depth.first; cell.depth < at.depth.end; cell.depth += steps.depth)        \
        for (cell.height = at.height.first; cell.height < at.height.end;                           \
             cell.height += steps.height)                                                          \
            for (cell.width = at.width.first; cell.width < at.width.end; cell.width += steps.width)

static __host__ __device__ inline int64_t size_of(const nnc_pool_axis &axis, bool input) {
    return input ? axis.inputs : axis.outputs;
}

static __host__ __device__ inline int64_t element_count(const nnc_pool &pool, bool input) {
    return pool.channels * size_of(pool.width, input) * size_of(pool.height, input) *
           size_of(pool.depth, input) * pool.batch.inputs;
}

INLINE place place_of(const nnc_pool &pool, int64_t item, bool input) {
    place at;
    at.channel = next_digit(item, pool.channels);
    at.width = next_digit(item, size_of(pool.width, input));
    at.height = next_digit(item, size_of(pool.height, input));
    at.depth = next_digit(item, size_of(pool.depth, input));
    at.image = item;
    return at;
}

INLINE real &input_at(char *x, const nnc_pool &pool, place at) {
    return ((real *)(x + at.image * pool.batch.input_stride + at.depth * pool.depth.input_stride +
                     at.height * pool.height.input_stride +
                     at.width * pool.width.input_stride))[at.channel];
}

INLINE real &output_at(char *y, const nnc_pool &pool, place at) {
    return ((real *)(y + at.image * pool.batch.output_stride + at.depth * pool.depth.output_stride +
                     at.height * pool.height.output_stride +
                     at.width * pool.width.output_stride))[at.channel];
}

INLINE window window_of(const nnc_pool &pool, place output) {
    return {window_at(&pool.depth, output.depth, pool.counts_padding),
            window_at(&pool.height, output.height, pool.counts_padding),
            window_at(&pool.width, output.width, pool.counts_padding)};
}

INLINE place dilations(const nnc_pool &pool) {
    return {1, pool.width.dilation, pool.height.dilation, pool.depth.dilation, 1};
}

INLINE double divisor_of(window at) {
    return (double)at.depth.counted * (double)at.height.counted * (double)at.width.counted;
}

// Limits the rounding error of a long sum: float32 accumulates in double, and float64 uses
// compensated summation.
#ifdef NNC_REAL_F64
struct long_sum {
    compensated_sum sum = {0, 0};
    __device__ void add(real term) { sum = compensated_add(sum, term); }
    __device__ double value() const { return compensated_value(sum); }
};
#else
struct long_sum {
    double sum = 0;
    __device__ void add(real term) { sum += term; }
    __device__ double value() const { return sum; }
};
#endif

KERNEL forward_kernel(JOB(nnc_pool) job) {
    const nnc_pool &pool = job.arguments;
    EACH_THREAD (item, element_count(pool, false)) {
        place output = place_of(pool, item, false), cell = output;
        window at = window_of(pool, output);
        real largest = REAL_LOWEST;
        long_sum total;
        EACH_CELL (cell, at, dilations(pool)) {
            real x = input_at(job.operands[X], pool, cell);
            if (pool.is_max)
                largest = maximum(largest, x);
            else
                total.add(x);
        }
        output_at(job.operands[Y], pool, output) =
            pool.is_max ? largest : (real)(total.value() / divisor_of(at));
    }
}

// Returns the outputs whose windows contain an input. They lie `reader_spacing` apart.
INLINE window_span readers_of(const nnc_pool_axis &axis, int64_t input) {
    int64_t reach = input + axis.before, end = min64(reach / axis.stride + 1, axis.outputs);
    if (axis.dilation == 1)
        return {reach < axis.kernel ? 0 : (reach - axis.kernel) / axis.stride + 1, end, 0};
    for (int64_t tap = min64(axis.kernel - 1, reach / axis.dilation); tap >= 0; tap--) {
        int64_t start = reach - tap * axis.dilation;
        if (start % axis.stride == 0) return {start / axis.stride, end, 0};
    }
    return {0, 0, 0};
}

// The dilation, over its greatest common divisor with the stride.
INLINE int64_t reader_spacing(const nnc_pool_axis &axis) {
    int64_t divisor = axis.dilation;
    for (int64_t rest = axis.stride % divisor; rest;) {
        int64_t next = divisor % rest;
        divisor = rest, rest = next;
    }
    return axis.dilation / divisor;
}

INLINE bool is_first_maximum(const job<nnc_pool> &job, place input, place output) {
    const nnc_pool &pool = job.arguments;
    real y = output_at(job.operands[SAVED_Y], pool, output);
    if (!is_tied(input_at(job.operands[SAVED_X], pool, input), y)) return false;
    window at = window_of(pool, output);
    place cell = input;
    EACH_CELL (cell, at, dilations(pool)) {
        if (is_tied(input_at(job.operands[SAVED_X], pool, cell), y))
            return cell.depth == input.depth && cell.height == input.height &&
                   cell.width == input.width;
    }
    return false;
}

KERNEL backward_kernel(JOB(nnc_pool) job) {
    const nnc_pool &pool = job.arguments;
    const place spacings = {1, reader_spacing(pool.width), reader_spacing(pool.height),
                            reader_spacing(pool.depth), 1};
    EACH_THREAD (item, element_count(pool, true)) {
        place input = place_of(pool, item, true), output = input;
        window readers = {readers_of(pool.depth, input.depth),
                          readers_of(pool.height, input.height),
                          readers_of(pool.width, input.width)};
        real total = 0;
        EACH_CELL (output, readers, spacings) {
            real dy = output_at(job.operands[DY], pool, output);
            if (!pool.is_max)
                total += dy / (real)divisor_of(window_of(pool, output));
            else if (is_first_maximum(job, input, output))
                total += dy;
        }
        input_at(job.operands[DX], pool, input) += total;
    }
}

EXPORTED int VARIANT(pool)(const nnc_pool *pool, char *const *operands) {
    return launch(forward_kernel, ceil_div(element_count(*pool, false), BLOCK), *pool, operands);
}

EXPORTED int VARIANT(pool_gradient)(const nnc_pool *pool, char *const *operands) {
    return launch(backward_kernel, ceil_div(element_count(*pool, true), BLOCK), *pool, operands);
}

} // namespace
