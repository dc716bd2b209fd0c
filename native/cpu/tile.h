// Two-dimensional tiles. Loading one gathers, broadcasts, transposes and converts as needed, so
// that arithmetic only ever sees rows of adjacent `real`s.
#pragma once
#include "cpu/vector.h"

typedef struct {
    char *data;
    int64_t row_stride, column_stride; // in bytes
    nnc_dtype dtype;
} strided_tile;

typedef struct {
    char *data;
    int64_t row_stride; // in bytes
} plain_tile;

typedef void tile_loader(plain_tile to, const strided_tile *from, int64_t rows, int64_t columns);

// Operands are the outputs, then the inputs.
typedef void formula(const plain_tile *operands, int64_t rows, int64_t columns,
                     const nnc_scalar *scalars);

#define load_tile VARIANT(load_tile)
#define store_tile VARIANT(store_tile)
#define stream_tile VARIANT(stream_tile)

EXPORTED tile_loader load_tile;
void store_tile(const strided_tile *to, plain_tile from, int64_t rows, int64_t columns);
// As store_tile, but with non-temporal stores where possible. See streaming.h.
void stream_tile(const strided_tile *to, plain_tile from, int64_t rows, int64_t columns);
