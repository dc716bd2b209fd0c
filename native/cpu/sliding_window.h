// A 3 by 3 depthwise convolution from codes to codes, with a stride of 1 or 2. Staging would take
// longer than the arithmetic, so the window slides along a row in registers instead. Each column of
// inputs is converted once, and joins the sums of all the outputs that read it.
#pragma once
#include "cpu/code_vectors.h"

enum { WINDOW = 3 };

// One vector of channels along one row of outputs. All scales are folded into these numbers, so the
// sums count steps of the result.
typedef struct {
    vec weights[WINDOW][WINDOW], start;
    const char *inputs[WINDOW]; // the first pixel of each of the window's rows
    char *outputs;
    int64_t first, width, count; // the first window's column, and the numbers of inputs and outputs
    int64_t x_stride, y_stride;
    float padding, low, high;
    int32_t zero;
} window_row;

INLINE void load_column(vec *column, const window_row *row, int64_t index, nnc_dtype dtype) {
    bool is_inside = __builtin_expect((uint64_t)index < (uint64_t)row->width, 1);
    UNROLLED
        for (int r = 0; r < WINDOW; r++)
            column[r] =
                is_inside
                    ? to_floats(load_codes(row->inputs[r] + index * row->x_stride, LANES, dtype))
                    : splat(row->padding);
}

INLINE vec add_column(vec sum, const vec *column, const window_row *row, int tap) {
    UNROLLED
        for (int r = 0; r < WINDOW; r++) sum = multiply_add(column[r], row->weights[r][tap], sum);
    return sum;
}

// The row is passed by value, so that no store can change it and it stays in registers.
INLINE void slide_by(window_row row, int stride, nnc_dtype dtype) {
    vec column[WINDOW];
    int64_t index = row.first;
    load_column(column, &row, index++, dtype);
    vec one_tap = add_column(row.start, column, &row, 0), two_taps = one_tap;
    for (int64_t i = 0; i < row.count; i++, row.outputs += row.y_stride) {
        if (stride == 2 || i == 0) {
            load_column(column, &row, index++, dtype);
            two_taps = add_column(one_tap, column, &row, 1);
            if (stride == 1) one_tap = add_column(row.start, column, &row, 0);
        }
        load_column(column, &row, index++, dtype);
        vec steps = add_column(two_taps, column, &row, 2);
        if (stride == 1) two_taps = add_column(one_tap, column, &row, 1);
        one_tap = add_column(row.start, column, &row, 0);
        steps = at_most(at_least(steps, splat(row.low)), splat(row.high));
        store_codes(row.outputs, (integers)(steps + ROUNDING_SHIFTER) + row.zero, LANES);
    }
}

INLINE void slide_window(const window_row *row, int64_t stride, nnc_dtype dtype) {
    if (dtype == NNC_INT8)
        stride == 1 ? slide_by(*row, 1, NNC_INT8) : slide_by(*row, 2, NNC_INT8);
    else
        stride == 1 ? slide_by(*row, 1, NNC_UINT8) : slide_by(*row, 2, NNC_UINT8);
}
