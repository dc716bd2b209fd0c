// The strided iterator, which tracks every operand's offset at one position of an `nnc_loop_nest`.
#pragma once
#include "cpu/arguments.h"
#include "cpu/vector.h"

typedef struct {
    int64_t index[NNC_MAX_AXES];
    int64_t offset[NNC_LOOP_OPERANDS]; // in bytes
} iterator;

INLINE void seek(iterator *at, const nnc_loop_nest *loops, int64_t operands, int64_t position) {
    for (int64_t i = 0; i < operands; i++) at->offset[i] = 0;
    for (int64_t a = 0; a < loops->rank; a++) {
        const nnc_axis *axis = &loops->axes[a];
        at->index[a] = 0;
        if (position == 0) continue; // saves the division in small calls
        at->index[a] = position % axis->size;
        position /= axis->size;
        for (int64_t i = 0; i < operands; i++) at->offset[i] += at->index[a] * axis->strides[i];
    }
}

INLINE void advance(iterator *at, const nnc_loop_nest *loops, int64_t operands) {
    for (int64_t a = 0; a < loops->rank; a++) {
        const nnc_axis *axis = &loops->axes[a];
        if (++at->index[a] < axis->size) {
            for (int64_t i = 0; i < operands; i++) at->offset[i] += axis->strides[i];
            return;
        }
        at->index[a] = 0;
        for (int64_t i = 0; i < operands; i++) at->offset[i] -= (axis->size - 1) * axis->strides[i];
    }
}

INLINE int64_t piece_length(const nnc_cut *cut, int64_t piece) {
    return min64(cut->step, cut->axis.size - piece * cut->step);
}

// The job that a kernel passes to its tasks.
typedef struct {
    const void *arguments;
    char *const *operands;
} kernel_call;
