// Draws keys from the process's generator, on the host. backends/generator.py has the same rule.
#pragma once
#include <sys/random.h>
#include <unistd.h>

#include "shared/item_arguments.h"

// Writes a key of 16 bytes, and returns 0 on success. Without a seed the bytes come from the
// system, so that forked processes also draw different numbers.
static inline int next_key(nnc_generator *generator, uint64_t key[2]) {
    if (!generator->is_seeded) return getentropy(key, 2 * sizeof *key);
    key[0] = generator->seed;
    key[1] = __atomic_fetch_add(&generator->count, 1, __ATOMIC_RELAXED);
    return 0;
}
