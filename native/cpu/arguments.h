// The argument blocks of the CPU's kernels.
#pragma once
#include "shared/arguments.h"

// What the planner needs to know of one instruction set and compute type.
typedef struct {
    int64_t lanes, tile_rows, tile_vectors;
} nnc_registers;

// The most elements of one operand that a tile may stage in a thread's workspace.
enum { NNC_TILE_CAPACITY = 4096 };

// An axis that is cut into pieces of `step`.
typedef struct {
    nnc_axis axis;
    int64_t step;
} nnc_cut;

// A walk in two-dimensional tiles. Its first two axes count the pieces of `columns` and `rows`.
typedef struct {
    nnc_cut columns, rows;
    nnc_walk tiles;
    int64_t tiles_per_task;
} nnc_tiling;

// A map's tiles are one for each operand, and then temporaries, which never leave the cache.
enum { NNC_MAP_TILES = 48 };

typedef struct {
    void *formula; // null rounds the first tile to `dtype`, by way of the second
    nnc_dtype dtype;
    int64_t tile_count;
    uint8_t tiles[NNC_WALK_OPERANDS]; // the formula's outputs, then its inputs
    nnc_scalar scalars[NNC_MAX_SCALARS];
} nnc_map_step;

// Takes each tile through all steps; with none, it copies. Operands: the outputs, then the inputs.
typedef struct {
    nnc_tiling tiling;
    int64_t output_count, operand_count, tile_count, step_count;
    nnc_dtype dtypes[NNC_WALK_OPERANDS];
    bool staged[NNC_WALK_OPERANDS]; // passes through a dense buffer of the compute type
    bool flat;                      // the rows of a tile are adjacent in every operand or buffer
    bool streams;                   // the outputs are staged, and go past the caches
    nnc_map_step steps[];
} nnc_map;

// Operands: the output, the streams x and y, and the centre. Only the first two are required.
// The first axis of each walk counts the pieces of its cut.
typedef struct {
    nnc_cut kept, reduced;
    nnc_walk kept_tiles, reduced_tiles;
    // The reduced tiles may be dealt into parts, each with an output of its own.
    int64_t part_count, tiles_per_part, part_stride;
    int64_t units_per_task; // a unit is one kept tile of one part
    int64_t result_stride;  // between the outputs of a reducer that has several
    void *reducer;
    void *load_stream; // the load_tile of float32 if `narrow`, else of the compute type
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
    bool streams; // y goes past the caches
} nnc_gather;

enum { NNC_MAX_BUCKET_ELEMENTS = 65536, NNC_HIT_ROW_BITS = 16 };

// Operands: dx, dy, dense int64 indices, optional float64 weights, and int64 scratch: one for each
// index, and `bucket_count` + 1 for each chunk. Index e adds row e % source_count of dy.
typedef struct {
    nnc_cut columns;
    nnc_walk tiles;
    int64_t index_count, row_count, source_count;
    int64_t row_strides[2];             // of dx and dy
    int64_t bucket_shift, bucket_count; // a bucket is 2^shift neighbouring rows of dx
    int64_t chunk_length;               // a chunk is a run of indices
    // The chunks may be dealt into parts, each with a dx of its own.
    int64_t part_count, chunks_per_part, part_stride;
    nnc_dtype dtype, dx_dtype;
    bool streams; // dx goes past the caches
} nnc_scatter;
