// The register tiles of a contraction.
#pragma once
#include "cpu/contract_arguments.h"
#include "cpu/fetches.h"
#include "cpu/vector.h"

// The sums, a row of B and an element of A just fit the registers.
enum { TILE_ROWS = 6, TILE_VECTORS = VECTOR_REGISTERS / 8, PANEL_COLUMNS = TILE_VECTORS * LANES };
enum { PANEL_BYTES = PANEL_COLUMNS * REAL_BYTES };
// An inner product spends a whole vector on each column.
enum { INNER_COLUMNS = TILE_VECTORS < LANES ? TILE_VECTORS : LANES };

typedef struct {
    char *c;
    const char *a, *addends[2];
} row_pointers;

// A stretch of the depth along which A and B advance evenly.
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
    bool b_follows_runs;     // else it is packed, and one run continues where the last ended
    int64_t b_column_stride; // of an inner product
    fetcher fetches;

    bool accumulates; // the first block of the depth adds the addends, and later ones C
    bool rectifies;
    int64_t addend_count, addend_strides[2];
} register_tile;

INLINE int64_t packed_row_bytes(int64_t columns) { return pieces(columns, LANES) * VECTOR_BYTES; }

// NaN stays NaN.
INLINE vec rectified(vec x) { return choose(x < 0, splat(0), x); }

typedef void microkernel(const register_tile *tile);

#define choose_microkernel VARIANT(choose_microkernel)

microkernel *choose_microkernel(nnc_product product, int64_t rows, int64_t columns);
