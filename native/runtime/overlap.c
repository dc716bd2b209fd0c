// Sorts the outputs by address and searches them for each input, since there may be thousands.
#include "runtime/overlap.h"

#include <stdlib.h>

typedef struct {
    uintptr_t start, end;
} span;

static span span_of(const nnc_extent *extent, const uintptr_t *buffers) {
    uintptr_t address = buffers[extent->buffer];
    return (span){address + (uintptr_t)extent->low, address + (uintptr_t)extent->high};
}

static int by_start(const void *a, const void *b) {
    uintptr_t left = ((const span *)a)->start, right = ((const span *)b)->start;
    return (left > right) - (left < right);
}

// `outputs` are sorted and disjoint.
static bool overlaps_any(span input, const span *outputs, int64_t count) {
    int64_t low = 0, high = count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (outputs[middle].end <= input.start)
            low = middle + 1;
        else
            high = middle;
    }
    return low < count && outputs[low].start < input.end;
}

static bool any_overlap(const nnc_hazards *hazards, const uintptr_t *buffers, span *outputs) {
    int64_t count = hazards->output_count;
    for (int64_t i = 0; i < count; i++) outputs[i] = span_of(&hazards->outputs[i], buffers);
    if (count > 1) qsort(outputs, (size_t)count, sizeof *outputs, by_start);
    for (int64_t i = 1; i < count; i++)
        if (outputs[i].start < outputs[i - 1].end) return true;

    const int64_t *in_place = hazards->in_place;
    for (int64_t i = 0; i < hazards->input_count; i++) {
        const nnc_extent *input = &hazards->inputs[i];
        // An input that is exactly the same view as one output cannot overlap any other output.
        bool coincides = false;
        for (int64_t n = 0; n < input->in_place_count; n++, in_place++)
            coincides |= buffers[*in_place] == buffers[input->buffer];
        if (!coincides && overlaps_any(span_of(input, buffers), outputs, count)) return true;
    }
    return false;
}

bool nnc_may_overlap(const nnc_hazards *hazards, const uintptr_t *buffers) {
    span few[NNC_MAX_OPERANDS];
    if (hazards->output_count <= NNC_MAX_OPERANDS) return any_overlap(hazards, buffers, few);
    span *many = malloc((size_t)hazards->output_count * sizeof *many);
    bool found = !many || any_overlap(hazards, buffers, many);
    free(many);
    return found;
}
