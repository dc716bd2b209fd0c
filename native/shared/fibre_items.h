// Work that is serial along one axis. Each fibre has one owner, and so a fixed order.
#include "shared/fibre_arguments.h"

enum { FIBRE_TARGET, FIBRE_SOURCE, FIBRE_OFFSETS, FIBRE_OPERANDS };

// Finds where the item's fibres start, and returns how many it has.
INLINE int64_t locate_fibres(const nnc_fibres *fibres, int64_t item, int64_t *starts) {
    int64_t first = item % fibres->starts.axes[0].size * fibres->run;
    for (int i = 0; i < FIBRE_OPERANDS; i++) starts[i] = 0;
    for (int64_t a = 0; a < fibres->starts.rank; a++) {
        const nnc_axis *axis = &fibres->starts.axes[a];
        for (int i = 0; i < FIBRE_OPERANDS; i++) starts[i] += item % axis->size * axis->strides[i];
        item /= axis->size;
    }
    return lesser(fibres->run, fibres->across.size - first);
}

// NaN wins an extreme.
INLINE real updated(real old, real value, nnc_update update) {
    switch (update) {
    case NNC_ADD: return old + value;
    case NNC_MUL: return old * value;
    case NNC_MIN: return value < old || is_not_a_number(value) ? value : old;
    case NNC_MAX: return value > old || is_not_a_number(value) ? value : old;
    default: return value;
    }
}

// Takes the steps along `width` fibres. `totals` keeps running sums, and without it the source
// updates the target at the offsets.
INLINE void follow_fibres(const nnc_fibres *fibres, char *const *operands, const int64_t *starts,
                          int64_t width, nnc_dtype dtype, real *totals) {
    const int64_t *along = fibres->along.strides, *across = fibres->across.strides;
    char *const target = operands[FIBRE_TARGET], *const source = operands[FIBRE_SOURCE];
    const char *offsets = totals ? source : operands[FIBRE_OFFSETS];
    for (int64_t step = 0; step < fibres->along.size; step++) {
        for (int64_t f = 0; f < width; f++) {
            int64_t at[FIBRE_OPERANDS];
            for (int i = 0; i < FIBRE_OPERANDS; i++)
                at[i] = starts[i] + step * along[i] + f * across[i];
            char *to = target + at[FIBRE_TARGET];
            real value = read_element(source + at[FIBRE_SOURCE], dtype);
            if (totals) {
                write_element(to, dtype, fibres->exclusive ? totals[f] : totals[f] + value);
                totals[f] += value;
            } else {
                to += *(const int64_t *)(offsets + at[FIBRE_OFFSETS]) * size_of_dtype(dtype);
                write_element(to, dtype, updated(read_element(to, dtype), value, fibres->update));
            }
        }
    }
}

// With the common cases as constants, which takes their branches and a loop out of each step.
INLINE void run_fibres(const nnc_fibres *fibres, char *const *operands, int64_t item,
                       real *totals) {
    int64_t starts[FIBRE_OPERANDS], width = locate_fibres(fibres, item, starts);
    if (fibres->dtype == REAL_DTYPE && width == 1)
        follow_fibres(fibres, operands, starts, 1, REAL_DTYPE, totals);
    else if (fibres->dtype == NNC_FLOAT32 && width == 1)
        follow_fibres(fibres, operands, starts, 1, NNC_FLOAT32, totals);
    else if (fibres->dtype == NNC_FLOAT32)
        follow_fibres(fibres, operands, starts, width, NNC_FLOAT32, totals);
    else
        follow_fibres(fibres, operands, starts, width, fibres->dtype, totals);
}

ITEM_KERNEL(accumulate_fibres, nnc_fibres) {
    real totals[NNC_FIBRE_RUN] = {0};
    run_fibres(arguments, operands, item, totals);
}

ITEM_KERNEL(update_fibres, nnc_fibres) { run_fibres(arguments, operands, item, NULL); }
