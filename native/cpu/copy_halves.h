// Copies a tile of 16-bit elements bit for bit. A detour through float32 would be slower, and would
// lose the payload of a NaN, so that a packed weight could not be turned back into the original.
#pragma once
#include "cpu/tile.h"

// Eight elements make a vector that every instruction set has.
enum { SQUARE_SIDE = 8 };
typedef uint16_t square_row __attribute__((vector_size(2 * SQUARE_SIDE), aligned(2)));

#ifdef __clang__
#define SHUFFLE_HALVES(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE_HALVES(a, b, ...) __builtin_shuffle(a, b, (square_row){__VA_ARGS__})
#endif

INLINE uint16_t *half_at(const strided_tile *tile, int64_t row, int64_t column) {
    return (uint16_t *)(tile->data + row * tile->row_stride + column * tile->column_stride);
}

// Transposes by three rounds of perfect shuffles.
INLINE void transpose_halves(square_row rows[SQUARE_SIDE]) {
    UNROLLED
        for (int round = 1; round < SQUARE_SIDE; round *= 2) {
            square_row next[SQUARE_SIDE];
            UNROLLED
                for (int i = 0; i < SQUARE_SIDE / 2; i++) {
                    square_row a = rows[i], b = rows[i + SQUARE_SIDE / 2];
                    next[2 * i] = SHUFFLE_HALVES(a, b, 0, 8, 1, 9, 2, 10, 3, 11);
                    next[2 * i + 1] = SHUFFLE_HALVES(a, b, 4, 12, 5, 13, 6, 14, 7, 15);
                }
            UNROLLED
                for (int i = 0; i < SQUARE_SIDE; i++) rows[i] = next[i];
        }
}

static inline void copy_halves(strided_tile to, strided_tile from, int64_t rows, int64_t columns) {
    bool is_dense = to.column_stride == 2 && from.column_stride == 2;
    bool transposes = !is_dense && to.column_stride == 2 && from.row_stride == 2;
    int64_t square_rows = transposes ? rows / SQUARE_SIDE * SQUARE_SIDE : 0;
    int64_t square_columns = columns / SQUARE_SIDE * SQUARE_SIDE;
    for (int64_t c = 0; c < square_columns; c += SQUARE_SIDE) {
        for (int64_t r = 0; r < square_rows; r += SQUARE_SIDE) {
            square_row square[SQUARE_SIDE];
            UNROLLED
                for (int i = 0; i < SQUARE_SIDE; i++)
                    square[i] = *(square_row *)half_at(&from, r, c + i);
            transpose_halves(square);
            UNROLLED
                for (int i = 0; i < SQUARE_SIDE; i++)
                    *(square_row *)half_at(&to, r + i, c) = square[i];
        }
    }
    for (int64_t r = 0; r < rows; r++) {
        int64_t c = r < square_rows ? square_columns : 0;
        for (; is_dense && c < square_columns; c += SQUARE_SIDE)
            *(square_row *)half_at(&to, r, c) = *(square_row *)half_at(&from, r, c);
        for (; c < columns; c++) *half_at(&to, r, c) = *half_at(&from, r, c);
    }
}
