#include "cpu/depthwise_rows.h"

#include "cpu/activation.h"

enum { MOST_TAPS = 7, MOST_OUTPUTS = 8 };
// How many outputs ahead the results are prefetched.
enum { OUTPUTS_AHEAD = 32 };

// The constants of one kernel.
typedef struct {
    int taps, stride, outputs;
} window;

#define EACH_OUTPUT UNROLLED for (int i = 0; i < shape.outputs; i++)
#define EACH_INPUT                                                                                 \
    _Pragma("GCC unroll 32") for (int j = 0; j < (shape.outputs - 1) * shape.stride + shape.taps;  \
                                  j++)

INLINE void load_weights(vec *weights, const cell *w, int v, window shape) {
    UNROLLED
        for (int t = 0; t < shape.taps; t++) weights[t] = w[t][v];
}

// Adds input `j` of a row to the sums of all the outputs that read it.
INLINE void add_input(vec *sums, vec input, int j, const vec *weights, window shape) {
#ifdef __x86_64__
    __asm__("" : "+v"(input)); // otherwise each multiply-add loads it again
#endif
    EACH_OUTPUT
        if (j >= i * shape.stride && j < i * shape.stride + shape.taps)
            sums[i] = multiply_add(input, weights[j - i * shape.stride], sums[i]);
}

INLINE void add_staged(vec *sums, const window_rows *rows, int64_t first, int v, window shape) {
    const char *x = rows->x + first * shape.stride * sizeof(cell);
    const cell *end = rows->w + rows->tap_rows * shape.taps;
    for (const cell *w = rows->w; w < end; w += shape.taps, x += rows->x_stride) {
        vec weights[MOST_TAPS];
        load_weights(weights, w, v, shape);
        EACH_INPUT add_input(sums, ((const cell *)x)[j][v], j, weights, shape);
    }
}

INLINE void add_in_place(vec *sums, const window_rows *rows, int64_t first, int v, window shape) {
    static const vec zeros;
    int64_t skipped = first * shape.stride, column = rows->column + skipped, row = rows->row;
    uintptr_t x = (uintptr_t)rows->x + skipped * rows->x_step + v * VECTOR_BYTES;
    const cell *end = rows->w + rows->tap_rows * shape.taps;
    for (const cell *w = rows->w; w < end; w += shape.taps, x += rows->x_stride) {
        vec weights[MOST_TAPS];
        load_weights(weights, w, v, shape);
        uint64_t width = (uint64_t)row < (uint64_t)rows->height ? rows->width : 0;
        uintptr_t pixel = x;
        EACH_INPUT {
            uintptr_t from = (uint64_t)(column + j) < width ? pixel : (uintptr_t)&zeros;
            pixel += rows->x_step;
            __asm__("" : "+r"(from), "+r"(pixel)); // otherwise it branches, and spills addresses
            add_input(sums, load((const void *)from), j, weights, shape);
        }
        row += rows->dilation;
    }
    // The hardware does not prefetch pixels that are far apart. These are the next output row's.
    for (int r = 0; v == 0 && r < shape.stride; r++, x += rows->x_stride)
        _Pragma("GCC unroll 1") for (int j = 0; j < shape.outputs * shape.stride; j++)
            __builtin_prefetch((const void *)(x + j * rows->x_step));
}

// Returns a vector whose lane i is x[lanes[i]].
INLINE vec permuted(vec x, mask lanes) {
#if VECTOR_BYTES == 64 && REAL_BYTES == 4
    return _mm512_permutexvar_ps((__m512i)lanes, x);
#elif VECTOR_BYTES == 32 && REAL_BYTES == 4
    return _mm256_permutevar8x32_ps(x, (__m256i)lanes);
#else
    vec result;
    for (int lane = 0; lane < LANES; lane++) result[lane] = x[lanes[lane]];
    return result;
#endif
}

// The weights are [row of taps][channel of the group][tap]. In each round, every lane gets the same
// channel of its own group. That is a broadcast, unless a vector holds several groups.
INLINE void add_grouped(vec *sums, const window_rows *rows, int64_t first, int v, window shape) {
    const char *x = rows->x + first * shape.stride * sizeof(cell);
    const cell *w = rows->w;
    uintptr_t ahead = rows->ahead;
    for (int64_t r = 0; r < rows->tap_rows; r++, x += rows->x_stride) {
        const cell *end = w + rows->group * shape.taps;
        vec weights[MOST_TAPS];
        if (rows->group >= LANES) {
            const real *channel = (const real *)x + (v * LANES & -rows->group);
            for (; w < end; w += shape.taps, channel++, ahead += CACHE_LINE) {
                __builtin_prefetch((const void *)ahead, 0, 2);
                load_weights(weights, w, v, shape);
                EACH_INPUT add_input(sums, splat(channel[j * NNC_CELL_CHANNELS]), j, weights,
                                     shape);
            }
            continue;
        }
        mask lanes = (mask){ALL_LANES(PARTNER, 0)} & (real_bits)-rows->group;
        for (; w < end; w += shape.taps, lanes += 1) {
            load_weights(weights, w, v, shape);
            __asm__("" : "+r"(x)); // otherwise it keeps every input, and spills the sums
            EACH_INPUT add_input(sums, permuted(((const cell *)x)[j][v], lanes), j, weights, shape);
        }
    }
}

INLINE void convolve_rows(const window_rows *given, window shape, row_source source) {
    const window_rows rows = *given; // which no store can change
    for (int64_t first = 0; first < rows.count; first += shape.outputs)
        _Pragma("GCC unroll 1") for (int v = 0; v < CELL_VECTORS; v++) {
            vec sums[MOST_OUTPUTS];
            EACH_OUTPUT sums[i] = (*rows.bias)[v];
            if (source == STAGED) add_staged(sums, &rows, first, v, shape);
            if (source == IN_PLACE) add_in_place(sums, &rows, first, v, shape);
            if (source == GROUPED) add_grouped(sums, &rows, first, v, shape);
            if (rows.activation) ACTIVATE_IN_REGISTERS(rows.activation, EACH_OUTPUT, sums[i]);
            char *y = rows.y + first * rows.y_step + v * VECTOR_BYTES;
            int64_t left = rows.count - first, ahead = OUTPUTS_AHEAD * rows.y_step;
            EACH_OUTPUT {
                if (i == left) break;
                __builtin_prefetch(y + ahead, 1, 2);
                store(y, sums[i]);
                y += rows.y_step;
                __asm__("" : "+r"(y));
            }
        }
}

#define DEFINE_KERNEL(source, taps, stride, outputs)                                               \
    static void source##_##taps##_##stride##_##outputs(const window_rows *rows) {                  \
        convolve_rows(rows, (window){taps, stride, outputs}, source);                              \
    }
#define DEFINE_STRIDE(source, taps, stride)                                                        \
    DEFINE_KERNEL(source, taps, stride, 8)                                                         \
    DEFINE_KERNEL(source, taps, stride, 7)                                                         \
    DEFINE_KERNEL(source, taps, stride, 5)
#define DEFINE_KERNELS(source, taps)                                                               \
    DEFINE_STRIDE(source, taps, 1)                                                                 \
    DEFINE_STRIDE(source, taps, 2)                                                                 \
    static row_kernel *const source##_##taps[2][3] = {                                             \
        {source##_##taps##_1_8, source##_##taps##_1_7, source##_##taps##_1_5},                     \
        {source##_##taps##_2_8, source##_##taps##_2_7, source##_##taps##_2_5}};

// Wider windows have the arithmetic to outweigh their staging.
DEFINE_KERNELS(STAGED, 3)
DEFINE_KERNELS(STAGED, 5)
DEFINE_KERNELS(STAGED, 7)
DEFINE_KERNELS(IN_PLACE, 3)
DEFINE_KERNELS(GROUPED, 3)

row_kernel *choose_row_kernel(const nnc_depthwise_axis *width, int64_t count, row_source source) {
    static row_kernel *const(*const kernels[][3])[3] = {[STAGED] = {STAGED_3, STAGED_5, STAGED_7},
                                                        [IN_PLACE] = {IN_PLACE_3},
                                                        [GROUPED] = {GROUPED_3}};
    if (width->dilation != 1 || width->input_dilation != 1 || width->stride > 2) return NULL;
    if (width->taps != 3 && width->taps != 5 && width->taps != 7) return NULL;
    row_kernel *const(*by_stride)[3] = kernels[source][width->taps / 2 - 1];
    // Take the number of outputs that wastes the least at the end of a row. Five sums do not hide
    // the latency of a multiply-add, and take as long as six.
    int64_t costs[] = {ceil_div(count, 8) * 8, ceil_div(count, 7) * 7, ceil_div(count, 5) * 6};
    int best = costs[1] < costs[0];
    return by_stride ? by_stride[width->stride - 1][costs[2] < costs[best] ? 2 : best] : NULL;
}
