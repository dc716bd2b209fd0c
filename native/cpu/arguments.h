// The argument blocks of the CPU's kernels.
#pragma once
#include "shared/arguments.h"

// The vector width and register tile of one instruction set and compute type, for the planner.
typedef struct {
    int64_t lanes, tile_rows, tile_vectors;
} nnc_registers;

typedef enum {
    NNC_IDENTITY,
    NNC_CLAMP, // ReLU too
    NNC_LEAKY_RELU,
    NNC_HARD_SWISH,
    NNC_BY_FORMULA, // any other
} nnc_activation_kind;

// See activation.h. Every kind but the identity has a formula, which takes the scalars.
typedef struct {
    nnc_activation_kind kind;
    void *formula;
    nnc_scalar scalars[2];
} nnc_activation;

// The most elements of one operand that a tile may stage in a thread's workspace.
enum { NNC_TILE_CAPACITY = 4096 };

// An axis that is cut into pieces of `step`.
typedef struct {
    nnc_axis axis;
    int64_t step;
} nnc_cut;

// A loop nest over two-dimensional tiles. Its first two axes count the pieces of `columns` and
// `rows`.
typedef struct {
    nnc_cut columns, rows;
    nnc_loop_nest tiles;
    int64_t tiles_per_task;
} nnc_tiling;

// A map has one tile for each operand, followed by temporaries that never leave the cache.
enum { NNC_MAP_TILES = 48 };

typedef struct {
    void *formula; // if null, the step rounds tile 0 to `dtype`, using tile 1 as scratch
    nnc_dtype dtype;
    int64_t tile_count;
    uint8_t tiles[NNC_LOOP_OPERANDS]; // the formula's outputs, then its inputs
    nnc_scalar scalars[NNC_MAX_SCALARS];
} nnc_map_step;

// A fused element-wise pass. Each tile goes through all the steps, and with no steps the pass is a
// copy. Operands: the outputs, then the inputs.
typedef struct {
    nnc_tiling tiling;
    int64_t output_count, operand_count, tile_count, step_count;
    nnc_dtype dtypes[NNC_LOOP_OPERANDS];
    bool staged[NNC_LOOP_OPERANDS]; // passes through a dense buffer of the compute type
    bool flat;                      // the rows of a tile are adjacent in every operand or buffer
    bool nontemporal;               // the outputs are staged, then written with non-temporal stores
    nnc_map_step steps[];
} nnc_map;

// Operands: the output, the inputs x and y, and the centre. Only the first two are required. The
// first axis of each loop nest counts the pieces of the matching cut.
typedef struct {
    nnc_cut kept, reduced;
    nnc_loop_nest kept_tiles, reduced_tiles;
    // The reduced tiles may be split into parts, each of which writes a partial result of its own.
    int64_t part_count, tiles_per_part, part_stride;
    int64_t units_per_task; // a unit is one kept tile of one part
    int64_t result_stride;  // between the outputs of a reducer that has several
    void *reducer;
    void *load_operand; // the load_tile of float32 if `narrow`, else of the compute type
    bool narrow;
    bool across; // vectors run along the kept axis, not the reduced one
    nnc_dtype dtypes[4];
    bool staged[4];
    double divisor;
    bool takes_root;
} nnc_reduce;

// Operands: y, x and int64 indices. An index selects by `row_stride` in x.
typedef struct {
    nnc_tiling tiling;
    int64_t row_count, row_stride, element_bytes;
    bool nontemporal; // write y with non-temporal stores
} nnc_gather;

enum { NNC_MAX_BUCKET_ELEMENTS = 65536, NNC_HIT_ROW_BITS = 16 };

// Operands: dx, dy, dense int64 indices, optional float64 weights, and int64 scratch: one for each
// index, and `bucket_count` + 1 for each chunk. Index e adds row e % source_count of dy.
typedef struct {
    nnc_cut columns;
    nnc_loop_nest tiles;
    int64_t index_count, row_count, source_count;
    int64_t row_strides[2];             // of dx and dy
    int64_t bucket_shift, bucket_count; // a bucket is 2^shift neighbouring rows of dx
    int64_t chunk_length;               // a chunk is a run of indices
    // The chunks may be split into parts, each of which sums into its own copy of dx.
    int64_t part_count, chunks_per_part, part_stride;
    nnc_dtype dtype, dx_dtype;
    bool nontemporal; // write dx with non-temporal stores
} nnc_scatter;
