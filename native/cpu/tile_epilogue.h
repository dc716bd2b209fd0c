// The end of each microkernel that sums floats: it adds to its tile of sums, and stores it in C.
#pragma once
#include "cpu/microkernel.h"

#define EACH_ROW UNROLLED for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)

typedef vec sums[TILE_ROWS][TILE_VECTORS];

// Only the last vector of a row can be partial.
INLINE vec load_part(const char *row, int v, int vectors, int64_t tail) {
    return v < vectors - 1 ? load(row + v * VECTOR_BYTES)
                           : load_first(row + v * VECTOR_BYTES, tail);
}

// Hides the pointer from the compiler, which then reloads the tile's fields instead of keeping them
// on the stack during the main loop.
INLINE const register_tile *reread(const register_tile *tile) {
    __asm__ volatile("" : "+r"(tile));
    return tile;
}

INLINE void apply_epilogue(const register_tile *tile, sums sum, int rows, int vectors) {
    const row_pointers *row = tile->rows;
    int64_t offset = tile->first_column * REAL_BYTES,
            tail = tile->column_count - (vectors - 1) * LANES;
    if (tile->accumulates) {
        EACH_ROW
            EACH_VECTOR sum[r][v] += load_part(row[r].c + offset, v, vectors, tail);
    } else {
        for (int64_t i = 0; i < tile->addend_count; i++) {
            if (tile->addend_strides[i] == 0) {
                EACH_ROW
                    EACH_VECTOR sum[r][v] += *(const real *)row[r].addends[i];
            } else {
                EACH_ROW
                    EACH_VECTOR sum[r][v] += load_part(row[r].addends[i] + offset, v, vectors, tail);
            }
        }
    }
    if (tile->activation) ACTIVATE_IN_REGISTERS(tile->activation, EACH_ROW EACH_VECTOR, sum[r][v]);
    int64_t stored = tile->row_count;
    EACH_ROW
        if (r < stored) {
            char *c = row[r].c + offset;
            EACH_VECTOR
                if (v < vectors - 1)
                    store(c + v * VECTOR_BYTES, sum[r][v]);
                else
                    store_first(c + v * VECTOR_BYTES, sum[r][v], tail);
        }
}

INLINE void prefetch_lines(const char *start, int vectors) {
    UNROLLED
        for (int line = 0; line < vectors * VECTOR_BYTES; line += CACHE_LINE)
            __builtin_prefetch(start + line);
}

INLINE void prefetch_outputs(const register_tile *tile, int rows, int vectors) {
    const row_pointers *row = tile->rows;
    int64_t offset = tile->first_column * REAL_BYTES, last = tile->addend_count - 1;
    EACH_ROW prefetch_lines(row[r].c + offset, vectors);
    if (!tile->accumulates && last >= 0 && row[0].addends[last] != row[1].addends[last]) {
        EACH_ROW prefetch_lines(row[r].addends[last] + offset, vectors);
    }
}
