// Ways to cut a count into runs of consecutive indices.
#pragma once
#include "cpu/vector.h"

typedef struct {
    int64_t first, count;
} range;

INLINE int64_t end_of(range whole) { return whole.first + whole.count; }

// Every piece but the last has `step` indices.
INLINE range piece_of(int64_t total, int64_t step, int64_t index) {
    return (range){index * step, min64(step, total - index * step)};
}

// Returns part `index` of `count` parts, whose lengths differ by one at most.
INLINE range split_evenly(range whole, int64_t count, int64_t index) {
    int64_t least = whole.count / count, longer = whole.count % count;
    return (range){whole.first + index * least + min64(index, longer), least + (index < longer)};
}

// Returns the next range of the same length, cut short at `total`.
INLINE range range_after(range last, int64_t total) {
    return (range){end_of(last), min64(last.count, total - end_of(last))};
}
