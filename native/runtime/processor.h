// What the processor offers.
#pragma once
#include <stdint.h>

// "avx512", "avx2" or "baseline".
const char *nnc_best_isa(void);

// The second-level cache of one core, or a cautious guess.
int64_t nnc_cache_bytes(void);

// A result of this size is best written past the caches.
int64_t nnc_streamed_bytes(void);
