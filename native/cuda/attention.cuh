// The masks and the guard of attention's softmax, for attention_rows.cu and decode.cu.
#pragma once
#include "cuda/formulas.cuh"
#include "shared/compensated_sum.h"

enum { KEEP, BIAS, OWN_OPERANDS };

// How many keys the query of a row sees, if it is causal, or else all of them.
INLINE int64_t visible_keys(const nnc_cuda_attention &attention, int64_t row) {
    int64_t query = next_digit(row, attention.rows.axes[0].size);
    int64_t count = min64(query + attention.causal_offset + 1, attention.keys);
    return count > 0 ? count : 0;
}

// Divides by the sum of a query's exponentials. That is 0 if it sees no key, and NaN if it has a
// score of NaN or +infinity.
INLINE vec normalised(vec part, vec total, nnc_cuda_guard guard) {
    if (guard == NNC_CUDA_GUARD_NAN) return formula_guarded_attention_normalize(part, total);
    return guard == NNC_CUDA_GUARD_HIDDEN ? formula_attention_normalize(part, total) : part / total;
}
