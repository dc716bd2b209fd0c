// The argument block of a contraction.
#pragma once
#include "cpu/arguments.h"

typedef enum {
    NNC_OUTER,    // an element of A meets a vector of B's columns
    NNC_LANEWISE, // A has columns too, as in a depthwise convolution
    NNC_INNER,    // vectors run along the depth of both, for products with few columns
    NNC_WIDE_ROW, // as NNC_OUTER, for a single row and a B that is read in place
} nnc_product;

typedef enum {
    NNC_B_PACKED,   // already lies as [panel][depth][the panel's columns, in whole vectors]
    NNC_B_IN_PLACE, // is read where it lies
    NNC_B_BLOCKS,   // each task packs it, a block at a time
} nnc_b_source;

enum { NNC_MAX_BLOCK_ROWS = 1536, NNC_MAX_BLOCK_DEPTH = 4096, NNC_MAX_BLOCK_BYTES = 1048576 };

enum { NNC_MAX_WIDE_COLUMNS = 4096 };

// C[batch, row, column] = activation(addends + sum over depth of A·B). Operands: C, A, B, and
// two optional addends. Columns are adjacent in C, and adjacent or broadcast in the addends.
typedef struct {
    nnc_walk batch, rows, depth;
    nnc_axis columns;
    nnc_product product;
    nnc_b_source b_source;
    int64_t block_rows, block_columns, block_depth;
    bool fetches_rows, fetches_b; // whether they are likely to lie beyond the core's own cache
    bool rectifies;
    void *activation; // a formula, or null
} nnc_contract;
