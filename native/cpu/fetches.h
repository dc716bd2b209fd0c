// Cache lines that later work will need. Register tiles ask for them at an even pace, one at most
// for each step: a burst would fill the core's miss buffers, and stall the arithmetic behind it.
#pragma once
#include "cpu/vector.h"

enum { LINE_BYTES = 64, MOST_FETCHES = 1024, LINES_AT_ONCE = VECTOR_BYTES / sizeof(uint64_t) };

typedef struct {
    int64_t count;
    uint64_t lines[MOST_FETCHES + LINES_AT_ONCE];
} fetch_list;

INLINE void clear_fetches(fetch_list *list) { list->count = 0, list->lines[0] = (uintptr_t)list; }

// Any address will do, since a prefetch never faults. What does not fit the list is dropped.
INLINE void fetch_later(fetch_list *list, uintptr_t start, int64_t bytes) {
    if (bytes <= 0) return;
    typedef uint64_t addresses __attribute__((vector_size(VECTOR_BYTES), aligned(8)));
    addresses next;
    UNROLLED
        for (int i = 0; i < LINES_AT_ONCE; i++) next[i] = i * LINE_BYTES;
    next += start;
    int64_t lines = (start % LINE_BYTES + bytes + LINE_BYTES - 1) / LINE_BYTES;
    int64_t end = lesser(list->count + lines, MOST_FETCHES);
    for (int64_t i = list->count; i < end; i += LINES_AT_ONCE, next += LINES_AT_ONCE * LINE_BYTES)
        *(addresses *)(list->lines + i) = next;
    list->count = end;
}

INLINE void fetch_rows_later(fetch_list *list, uintptr_t start, int64_t stride, int64_t rows,
                             int64_t bytes) {
    // Rows that overlap or touch are one stretch of memory.
    if (rows > 1 && stride >= 0 && stride <= bytes) bytes += (rows - 1) * stride, rows = 1;
    for (; rows > 0; rows--, start += stride) fetch_later(list, start, bytes);
}

// With 16 registers, a fetch in every step would make more instructions than a 4-wide core issues.
enum { STEPS_PER_FETCH = VECTOR_REGISTERS < 32 ? 2 : 1, PACE_BITS = 16 };

// A way through a list. Its numbers count lines, with PACE_BITS bits of fraction.
typedef struct {
    const uint64_t *lines;
    uint64_t place, pace;
} fetcher;

// Goes through as much of the list as it can in so many steps.
INLINE fetcher paced(const fetch_list *list, int64_t steps) {
    uint64_t lines = lesser(list->count, steps / STEPS_PER_FETCH);
    return (fetcher){list->lines, 0, lines ? (lines << PACE_BITS) / steps : 0};
}

INLINE void fetch_next(fetcher *fetches) {
    __builtin_prefetch((const void *)fetches->lines[fetches->place >> PACE_BITS], 0, 2);
    fetches->place += STEPS_PER_FETCH * fetches->pace;
}

// A register tile works on a copy, so its caller keeps count.
INLINE void skip_fetches(fetcher *fetches, int64_t steps) {
    fetches->place += steps * fetches->pace;
}
