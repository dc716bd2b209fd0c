// The argument block of the kernel in pooling_items.h.
#pragma once
#include "shared/item_arguments.h"

// Operands: the int64 positions to write, and x, laid out as for the pool.
typedef struct {
    nnc_items items;
    nnc_pool pool;
} nnc_pool_positions;
