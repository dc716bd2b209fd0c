// What the flash attention and decode attention kernels have in common.
#pragma once
#include "cpu/attention_arguments.h"
#include "cpu/iterator.h"
#include "cpu/tile.h"
#include "cpu/transcendental.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"
#include "shared/compensated_sum.h"

#define EXPORT_FORMULA(name, outputs, tensors, arity)
#include "shared/attention_formulas.h"

enum { Y, Q, K, V, KEEP, BIAS, DY, OPERANDS };

INLINE vec normalize_weights(nnc_guard guard, vec part, vec total) {
    if (guard == NNC_GUARD_NONE) return part / total;
    return guard == NNC_GUARD_NAN ? formula_guarded_attention_normalize(part, total)
                                  : formula_attention_normalize(part, total);
}
