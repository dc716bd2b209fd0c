#include "cpu/depthwise_rows.h"

enum { MOST_TAPS = 7, MOST_OUTPUTS = 8 };

#define EACH_OUTPUT UNROLLED for (int i = 0; i < outputs; i++)

INLINE void add_tap_row(vec *sums, const cell *x, const cell *w, int v, int taps, int stride,
                        int outputs) {
    vec weights[MOST_TAPS];
    UNROLLED
        for (int t = 0; t < taps; t++) weights[t] = w[t][v];
    _Pragma("GCC unroll 32") for (int j = 0; j < (outputs - 1) * stride + taps; j++) {
        vec input = x[j][v];
#ifdef __x86_64__
        __asm__("" : "+v"(input)); // otherwise each multiply-add loads it again
#endif
        EACH_OUTPUT
            if (j >= i * stride && j < i * stride + taps)
                sums[i] = multiply_add(input, weights[j - i * stride], sums[i]);
    }
}

INLINE void convolve_rows(const window_rows *given, int taps, int stride, int outputs) {
    const window_rows rows = *given; // which no store can change
    for (int64_t first = 0; first < rows.count; first += outputs)
        _Pragma("GCC unroll 1") for (int v = 0; v < CELL_VECTORS; v++) {
            vec sums[MOST_OUTPUTS];
            EACH_OUTPUT sums[i] = (*rows.bias)[v];
            const cell *x = rows.x + first * stride, *end = rows.w + rows.tap_rows * taps;
            for (const cell *w = rows.w; w < end; w += taps, x += rows.x_stride)
                add_tap_row(sums, x, w, v, taps, stride, outputs);
            EACH_OUTPUT rows.y[first + i][v] = sums[i];
        }
}

#define DEFINE_KERNEL(taps, stride, outputs)                                                       \
    static void window_##taps##_##stride##_##outputs(const window_rows *rows) {                    \
        convolve_rows(rows, taps, stride, outputs);                                                \
    }
#define DEFINE_KERNELS(taps, stride)                                                               \
    DEFINE_KERNEL(taps, stride, 8)                                                                 \
    DEFINE_KERNEL(taps, stride, 7)                                                                 \
    DEFINE_KERNEL(taps, stride, 5)                                                                 \
    static row_kernel *const window_##taps##_##stride[] = {                                        \
        window_##taps##_##stride##_8, window_##taps##_##stride##_7, window_##taps##_##stride##_5};

DEFINE_KERNELS(3, 1)
DEFINE_KERNELS(3, 2)
DEFINE_KERNELS(5, 1)
DEFINE_KERNELS(5, 2)
DEFINE_KERNELS(7, 1)
DEFINE_KERNELS(7, 2)

row_kernel *choose_row_kernel(const nnc_depthwise_axis *width, int64_t count) {
    static row_kernel *const *const kernels[][2] = {
        {window_3_1, window_3_2}, {window_5_1, window_5_2}, {window_7_1, window_7_2}};
    if (width->dilation != 1 || width->input_dilation != 1 || width->stride > 2) return NULL;
    if (width->taps != 3 && width->taps != 5 && width->taps != 7) return NULL;
    // Take the number of outputs that wastes the least at the end of a row. Five sums do not hide
    // the latency of a multiply-add, and take as long as six.
    int64_t costs[] = {ceil_div(count, 8) * 8, ceil_div(count, 7) * 7, ceil_div(count, 5) * 6};
    int best = costs[1] < costs[0];
    return kernels[width->taps / 2 - 1][width->stride - 1][costs[2] < costs[best] ? 2 : best];
}
