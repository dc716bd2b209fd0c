// The argument block of the kernels in fibre_items.h.
#pragma once
#include "shared/item_arguments.h"

// An item takes up to this many neighbouring fibres, which then share their cache lines.
enum { NNC_FIBRE_RUN = 16 };

typedef enum { NNC_REPLACE, NNC_ADD, NNC_MUL, NNC_MIN, NNC_MAX } nnc_update;

// Operands: the target and the source, both of `dtype`, then any int64 offsets into the target.
typedef struct {
    nnc_items items;
    nnc_axis along, across;
    int64_t run;
    nnc_walk starts; // of the items; its first axis counts the runs of `across`
    nnc_dtype dtype;
    nnc_update update;
    bool exclusive;
} nnc_fibres;
