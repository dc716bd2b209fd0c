// The argument block of the fused attention kernels.
#pragma once
#include "shared/arguments.h"

// The most features of a query or a value that fit a thread's workspace.
enum { NNC_MAX_ATTENTION_FEATURES = 1024 };
// The same limit for the gradients, and the most bytes that one panel's weights for all keys may
// take in the workspace.
enum { NNC_MAX_GRADIENT_FEATURES = 256, NNC_ATTENTION_WEIGHT_BYTES = 655360 };
// The most keys that one task of decode_attention.c handles.
enum { NNC_MAX_SPLIT_KEYS = 1024 };

// Which queries get weights of zero where the softmax is NaN: the command's `guard`.
typedef enum { NNC_GUARD_HIDDEN, NNC_GUARD_NAN, NNC_GUARD_NONE } nnc_guard;

// One operand of one head. Strides are in bytes.
typedef struct {
    int64_t row_stride, column_stride;
    nnc_dtype dtype;
    int64_t group_stride; // for the decode kernel: to the next query head of the group
} nnc_head;

// Operands: y, q, k, v, and an optional keep and bias. k and v have the compute type. The gradient
// kernel takes an optional dq in place of y, and three more operands: dy, and an optional dk and
// dv. The decode kernel takes a null dy, and then scratch memory.
typedef struct {
    nnc_loop_nest heads; // query heads, or for the decode kernel key heads
    nnc_head operands[9];
    int64_t queries, keys, key_features, value_features;
    int64_t causal_offset; // query i sees no key beyond i + causal_offset
    int64_t panels_per_task;
    int64_t group;        // the query heads that share a key head
    int64_t query_splits; // for the gradients: tasks per key head
    bool sums_in_scratch; // for the gradients: dk and dv are each task's partial sums
    int64_t split_keys;   // for the decode kernel: keys per task
    double factor;
    double fill; // replaces the scores that are not kept
    nnc_guard guard;
} nnc_attention;
