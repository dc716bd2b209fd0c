// The interface between the GEMM microkernels and their callers: the GEMM driver, Winograd
// convolution and flash attention.
#pragma once
#include "cpu/activation.h"
#include "cpu/contract_arguments.h"
#include "cpu/prefetch.h"
#include "cpu/vector.h"

// The register tile, MR by NR in BLIS's terms. Its accumulators, a row of B and an element of A
// just fit the registers.
enum { TILE_ROWS = 6, TILE_VECTORS = VECTOR_REGISTERS / 8, PANEL_COLUMNS = TILE_VECTORS * LANES };
enum { PANEL_BYTES = PANEL_COLUMNS * REAL_BYTES };
// The inner-product microkernel uses a whole vector of accumulators for each column.
enum { INNER_COLUMNS = TILE_VECTORS < LANES ? TILE_VECTORS : LANES };

typedef struct {
    char *c;
    const char *a, *addends[2];
} row_pointers;

// A part of the depth in which A and B each have a constant stride.
typedef struct {
    int64_t a_offset, b_offset, length;
} depth_run;

typedef struct {
    const row_pointers *rows; // TILE_ROWS valid entries, of which only `row_count` are stored
    int64_t row_count, first_column, column_count;

    const depth_run *runs, *runs_end;
    int64_t a_offset;       // from the rows' pointers
    int64_t a_step, b_step; // in bytes, along a run
    const char *b;
    char *packed;            // where packing_product leaves a packed copy of B
    bool b_follows_runs;     // if false, B is packed and the runs lie end to end in it
    int64_t b_column_stride; // of an inner product
    nnc_dtype b_dtype;       // the outer-product microkernel ignores this, and reads only `real`s
    prefetcher prefetches;
    // The microkernel for few rows prefetches from this address on, and advances it in each step.
    uintptr_t ahead;
    int64_t ahead_step;

    bool accumulates;                 // add to C; if false, add the addends instead
    const nnc_activation *activation; // applied only if that is done in registers, or null
    int64_t addend_count, addend_strides[2];
} register_tile;

INLINE int64_t packed_row_bytes(int64_t columns) { return ceil_div(columns, LANES) * VECTOR_BYTES; }

typedef void microkernel(const register_tile *tile);

#define choose_microkernel VARIANT(choose_microkernel)

microkernel *choose_microkernel(nnc_microkernel_kind kind, int64_t rows, int64_t columns);

#define packing_product VARIANT(packing_product)

microkernel packing_product;
