// The cells that a pool's window covers.
#pragma once
#include "shared/arguments.h"

typedef struct {
    int64_t first, end; // inside the input, a dilation apart
    int64_t counted;    // what an average divides by
} window_span;

// Returns how many of a window's cells are less than `distance` from its start.
INLINE int64_t cells_within(const nnc_pool_axis *axis, int64_t distance) {
    if (distance <= 0) return 0;
    return min64(axis->kernel, axis->dilation == 1 ? distance : ceil_div(distance, axis->dilation));
}

INLINE window_span window_at(const nnc_pool_axis *axis, int64_t output, bool counts_padding) {
    int64_t start = output * axis->stride - axis->before;
    int64_t skipped = cells_within(axis, -start),
            reached = cells_within(axis, axis->inputs - start);
    window_span span = {start + skipped * axis->dilation, start + reached * axis->dilation,
                        counts_padding ? cells_within(axis, axis->inputs + axis->after - start)
                                       : reached - skipped};
    return span;
}
