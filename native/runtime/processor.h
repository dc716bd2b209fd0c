// The processor's instruction sets and caches.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// "avx512", "avx2" or "baseline".
const char *nnc_best_isa(void);

// Whether the processor has a feature that sources.py lists. Features add instructions to one
// instruction set, and are independent of each other.
bool nnc_has_feature(const char *name);

// The second-level cache of one core, or a cautious guess.
int64_t nnc_cache_bytes(void);

// The size from which a result is best written with non-temporal stores.
int64_t nnc_streamed_bytes(void);
