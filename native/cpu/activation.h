// The activation at the end of a product or a convolution. The piecewise linear ones take a few
// instructions, so kernels apply them while their sums are in registers. The others are bound by
// arithmetic, and lose nothing by running as a formula on results that are in the cache.
#pragma once
#include "cpu/arguments.h"
#include "cpu/tile.h"

// The bounds of a clamp, or a slope.
INLINE vec parameter(const nnc_activation *activation, int index) {
    return splat((real)activation->scalars[index].real);
}

INLINE vec leaky_relu(vec x, vec slope) { return choose(x > 0, x, slope * x); }

INLINE vec hard_swish(vec x) {
    return x * (at_most(at_least(x + 3, splat(0)), splat(6)) * (real)(1.0 / 6));
}

// Activates `value` in each round of the loop header `each`, unless that takes a formula. The
// results are those of shared/formulas.h, bit for bit.
#define ACTIVATE_IN_REGISTERS(activation, each, value)                                             \
    do {                                                                                           \
        if ((activation)->kind == NNC_CLAMP) {                                                     \
            vec low = parameter(activation, 0), high = parameter(activation, 1);                   \
            each value = at_most(at_least(value, low), high);                                      \
        } else if ((activation)->kind == NNC_HARD_SWISH) {                                         \
            each value = hard_swish(value);                                                        \
        } else if ((activation)->kind == NNC_LEAKY_RELU) {                                         \
            vec slope = parameter(activation, 0);                                                  \
            each value = leaky_relu(value, slope);                                                 \
        }                                                                                          \
    } while (0)

// Applies an activation of any kind but NNC_IDENTITY in place.
INLINE void apply_formula(const nnc_activation *activation, plain_tile values, int64_t rows,
                          int64_t columns) {
    if (values.row_stride == columns * REAL_BYTES) columns *= rows, rows = 1;
    ((formula *)activation->formula)((plain_tile[]){values, values}, rows, columns,
                                     activation->scalars);
}

// Does what ACTIVATE_IN_REGISTERS has left undone.
INLINE void activate_in_cache(const nnc_activation *activation, plain_tile values, int64_t rows,
                              int64_t columns) {
    if (activation->kind == NNC_BY_FORMULA) apply_formula(activation, values, rows, columns);
}
