// Software prefetching for the microkernels. A caller lists the cache lines that later work will
// need, and the microkernel prefetches them at an even pace, at most one for each step of the
// depth. A burst would fill the core's line fill buffers and stall the arithmetic behind it.
#pragma once
#include "cpu/vector.h"

enum { MAX_PREFETCHES = 1024, LINES_AT_ONCE = VECTOR_BYTES / sizeof(uint64_t) };

typedef struct {
    int64_t count;
    uint64_t lines[MAX_PREFETCHES + LINES_AT_ONCE];
} prefetch_list;

INLINE void clear_prefetches(prefetch_list *list) {
    list->count = 0, list->lines[0] = (uintptr_t)list;
}

// Adds `count` evenly spaced addresses to the list. Any address is safe, since a prefetch never
// faults. Those that do not fit the list are dropped.
INLINE void queue_strided(prefetch_list *list, uintptr_t start, int64_t stride, int64_t count) {
    typedef uint64_t addresses __attribute__((vector_size(VECTOR_BYTES), aligned(8)));
    addresses next;
    UNROLLED
        for (int i = 0; i < LINES_AT_ONCE; i++) next[i] = i * stride;
    next += start;
    int64_t end = min64(list->count + count, MAX_PREFETCHES);
    for (int64_t i = list->count; i < end; i += LINES_AT_ONCE, next += LINES_AT_ONCE * stride)
        *(addresses *)(list->lines + i) = next;
    list->count = end;
}

INLINE int64_t lines_in(uintptr_t start, int64_t bytes) {
    return bytes > 0 ? (start % CACHE_LINE + bytes + CACHE_LINE - 1) / CACHE_LINE : 0;
}

INLINE void queue_lines(prefetch_list *list, uintptr_t start, int64_t bytes) {
    queue_strided(list, start, CACHE_LINE, lines_in(start, bytes));
}

INLINE void queue_rows(prefetch_list *list, uintptr_t start, int64_t stride, int64_t rows,
                       int64_t bytes) {
    // Rows that overlap or touch are one stretch of memory.
    if (rows > 1 && stride >= 0 && stride <= bytes) bytes += (rows - 1) * stride, rows = 1;
    // Short rows are listed a column of lines at a time, which takes far fewer instructions.
    if (lines_in(start, bytes) < min64(rows, LINES_AT_ONCE + 1)) {
        for (int64_t line = 0; line < lines_in(start, bytes); line++)
            queue_strided(list, start + line * CACHE_LINE, stride, rows);
        return;
    }
    for (; rows > 0; rows--, start += stride) queue_lines(list, start, bytes);
}

// With 16 registers, a prefetch in every step would make more instructions than a 4-wide core can
// issue.
enum { STEPS_PER_PREFETCH = VECTOR_REGISTERS < 32 ? 2 : 1, PACE_BITS = 16 };

// A position in a list, and how far it advances in each step. Both count lines, in fixed point with
// PACE_BITS bits of fraction.
typedef struct {
    const uint64_t *lines;
    uint64_t place, pace;
} prefetcher;

// Returns a prefetcher that covers as much of the list as it can in `steps` steps.
INLINE prefetcher paced_prefetcher(const prefetch_list *list, int64_t steps) {
    uint64_t lines = min64(list->count, steps / STEPS_PER_PREFETCH);
    return (prefetcher){list->lines, 0, lines ? (lines << PACE_BITS) / steps : 0};
}

INLINE void prefetch_next(prefetcher *prefetches) {
    __builtin_prefetch((const void *)prefetches->lines[prefetches->place >> PACE_BITS], 0, 2);
    prefetches->place += STEPS_PER_PREFETCH * prefetches->pace;
}

// A microkernel advances a copy of the prefetcher, so its caller must advance the original.
INLINE void advance_prefetcher(prefetcher *prefetches, int64_t steps) {
    prefetches->place += steps * prefetches->pace;
}
