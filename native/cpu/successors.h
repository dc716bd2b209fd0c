// Predicts which packed weights a thread will read first in its next product.
//
// A product prefetches each block of its weights during the block before. Its first block has none
// before it, and waiting for that one takes up to a tenth of a small layer's time. A kernel does
// not know the next step, but a model runs its steps in the same order each time. So each thread
// remembers where it began after each matrix of weights. A wrong guess costs only the prefetches.
#pragma once
#include "cpu/vector.h"

typedef struct {
    uintptr_t start;
    int64_t panels, panel_stride, panel_bytes;
} first_block;

typedef struct {
    const void *weights;
    first_block next;
} successor;

// Of two matrices that share an entry, the later one keeps it.
enum { SUCCESSOR_BITS = 9 };

typedef struct {
    const void *latest;
    successor entries[1 << SUCCESSOR_BITS];
} successors;

INLINE successor *entry_of(successors *table, const void *weights) {
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15; // Fibonacci hashing
    return &table->entries[(uintptr_t)weights * golden_ratio >> (64 - SUCCESSOR_BITS)];
}

// Notes that a task begins with `block` of `weights`. Returns true if the last task read others.
INLINE bool note_weights(successors *table, const void *weights, first_block block) {
    if (weights == table->latest) return false;
    *entry_of(table, table->latest) = (successor){table->latest, block};
    table->latest = weights;
    return true;
}

// Returns the block that followed the latest weights last time, or null.
INLINE const first_block *predicted_block(successors *table) {
    const successor *entry = entry_of(table, table->latest);
    return entry->weights == table->latest ? &entry->next : NULL;
}
