// The processor's instruction sets and caches.
#pragma once
#include <stdint.h>

// "avx512", "avx2" or "baseline".
const char *nnc_best_isa(void);

// The second-level cache of one core, or a cautious guess.
int64_t nnc_cache_bytes(void);

// The size from which a result is best written with non-temporal stores.
int64_t nnc_streamed_bytes(void);
