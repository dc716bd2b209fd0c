// The argument block of the kernels in ranking_items.h.
#pragma once
#include "shared/item_arguments.h"

// Operands: the order to write, the dense lists of scores, and for a merge the order so far. An
// order has `length` indices for each list of `score_count` scores.
typedef struct {
    nnc_items items;
    int64_t length, score_count;
    int64_t run;   // the indices that an item keeps, or that are already sorted together
    int64_t piece; // the indices that an item merges: a power of 2, at most 2 · run
    bool ascending;
} nnc_ranking;
