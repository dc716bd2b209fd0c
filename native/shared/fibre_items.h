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

INLINE char *fibre_element(const nnc_fibres *fibres, char *const *operands, const int64_t *starts,
                           int operand, int64_t step, int64_t fibre) {
    return operands[operand] + starts[operand] + step * fibres->along.strides[operand] +
           fibre * fibres->across.strides[operand];
}

ITEM_KERNEL(accumulate_fibres, nnc_fibres) {
    int64_t starts[FIBRE_OPERANDS], width = locate_fibres(arguments, item, starts);
    real totals[NNC_FIBRE_RUN] = {0};
    for (int64_t step = 0; step < arguments->along.size; step++) {
        for (int64_t f = 0; f < width; f++) {
            const char *from = fibre_element(arguments, operands, starts, FIBRE_SOURCE, step, f);
            real before = totals[f];
            totals[f] += read_element(from, arguments->dtype);
            write_element(fibre_element(arguments, operands, starts, FIBRE_TARGET, step, f),
                          arguments->dtype, arguments->exclusive ? before : totals[f]);
        }
    }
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

ITEM_KERNEL(update_fibres, nnc_fibres) {
    int64_t starts[FIBRE_OPERANDS], width = locate_fibres(arguments, item, starts);
    nnc_dtype dtype = arguments->dtype;
    for (int64_t step = 0; step < arguments->along.size; step++) {
        for (int64_t f = 0; f < width; f++) {
            const char *from = fibre_element(arguments, operands, starts, FIBRE_SOURCE, step, f);
            const char *offset = fibre_element(arguments, operands, starts, FIBRE_OFFSETS, step, f);
            char *to = fibre_element(arguments, operands, starts, FIBRE_TARGET, step, f) +
                       *(const int64_t *)offset * size_of_dtype(dtype);
            real old = read_element(to, dtype), value = read_element(from, dtype);
            write_element(to, dtype, updated(old, value, arguments->update));
        }
    }
}
