// The argument blocks of the kernels in detection_items.h.
#pragma once
#include "shared/item_arguments.h"

// Boxes are settled in groups that one word has a bit for.
enum { NNC_NMS_GROUP = 64 };

// Operands, each dense with a row per list: the boxes in order of score, a word of rivals and a
// byte `dropped` for each, their original indices, the indices and the boxes kept so far, and the
// range of those that the latest group gave.
typedef struct {
    nnc_items items;
    int64_t length, first; // `first` is where the group at hand starts
    double threshold;
} nnc_suppression;
