// The argument block of the GEMM driver in contract.c.
#pragma once
#include "cpu/arguments.h"

typedef enum {
    NNC_OUTER,    // outer product: an element of A times a vector of B's columns
    NNC_LANEWISE, // A has columns too, as in a depthwise convolution
    NNC_INNER,    // inner product: vectors run along the depth, for few columns
    NNC_GEMV,     // a single row of A, times a B that is read in place
    NNC_FEW_ROWS, // an outer product that streams a packed B from memory, a panel at a time
    NNC_STRIPS,   // an outer product that is thin, on evenly spaced rows and a packed B
    NNC_DOT,      // an outer product by dot-product instructions, of bytes or of bfloat16
} nnc_microkernel_kind;

typedef enum {
    NNC_B_PACKED,   // already laid out as [panel][depth][columns, padded to whole vectors]
    NNC_B_IN_PLACE, // read where it is, without packing
    NNC_B_BLOCKS,   // packed by each task, a block at a time
    NNC_B_CODES,    // packed codes; the argument block is then an nnc_quantized_contract
} nnc_b_source;

// What a product leaves out, unless an nnc_row_list names it. The list follows the addends.
typedef enum {
    NNC_NOTHING,
    NNC_ZERO_ROWS,  // rows of A and C, which lie along one axis; there is no addend
    NNC_ZERO_STEPS, // steps of the depth, which is one axis and runs on through the batch
} nnc_skipped;

enum { NNC_MAX_BLOCK_ROWS = 1536, NNC_MAX_BLOCK_DEPTH = 4096, NNC_MAX_BLOCK_BYTES = 1048576 };

// The padding keeps packed rows of A in different sets of the cache.
enum { NNC_MAX_A_BYTES = 524288, NNC_A_PADDING = 16 };

enum { NNC_MAX_GEMV_COLUMNS = 4096 };

// C[batch, row, column] = activation(addends + sum over depth of A·B). Operands: C, A, B, and
// two optional addends. Columns are adjacent in C, and adjacent or broadcast in the addends.
typedef struct {
    nnc_loop_nest batch, rows, depth;
    nnc_axis columns;
    nnc_microkernel_kind kind;
    nnc_b_source b_source;
    nnc_skipped skips;
    nnc_dtype b_dtype; // the compute type, or under float32 also a 16-bit float
    int64_t block_rows, block_columns, block_depth;
    // Tasks pack a transposed A, whose rows must be adjacent. A block's rows, with NNC_A_PADDING
    // elements after each, must fit NNC_MAX_A_BYTES.
    bool packs_a;
    bool prefetches_rows, prefetches_b; // set where the data is unlikely to be in the L2 cache
    nnc_activation activation;
} nnc_contract;

// See nonzero_rows.h.
typedef struct {
    int64_t count;
    int64_t zero_row; // the one row of zeros that is listed, if there are any
    int64_t rows[];   // in ascending order
} nnc_row_list;

// Operands: an nnc_row_list with room for all rows, dy, and an optional x. Their rows are dense.
typedef struct {
    int64_t row_count;
    int64_t lengths[2], row_strides[2]; // of dy and x; the strides are in bytes
} nnc_nonzero_rows;
