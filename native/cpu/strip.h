// The microkernel for thin products, such as the 1 by 1 convolutions of mobile networks. It
// multiplies a strip of evenly spaced rows of A by one packed panel of B.
//
// The microkernels of microkernel.c are called for each tile, with a pointer for each row. When the
// depth is small, that call takes as long as the arithmetic. And when the panel is narrow, their
// six rows give too few sums to hide the latency of a multiply-add. Here one call takes many tiles,
// and narrower tiles are taller. The sums are the same, bit for bit.
#pragma once
#include "cpu/microkernel.h"

// STRIP_ROWS is a multiple of the height of every tile.
enum { TALLEST = 12, STRIP_ROWS = 24 };

INLINE int tile_height(int vectors) {
    return TILE_ROWS * TILE_VECTORS / vectors < TALLEST ? TILE_ROWS * TILE_VECTORS / vectors
                                                        : TALLEST;
}

typedef struct {
    const char *data;
    int64_t row_stride; // 0 for a bias
} strip_addend;

typedef struct {
    int64_t row_count, column_count;
    const char *a, *b; // A is dense along each run
    int64_t a_stride;
    const depth_run *runs, *runs_end;
    strip_addend addends[2];
    int64_t addend_count;
    const nnc_activation *activation; // applied only if that is done in registers, or null

    char *c;
    int64_t c_stride, c_vector_stride;
    // If C is a padded image, its rows come in lines of `line_length`, with a gap after each.
    // Otherwise both are 0.
    int64_t line_length, line_gap;
    prefetcher prefetches; // advances once for each step of the depth in each tile
} strip;

#define multiply_strip VARIANT(multiply_strip)

// Returns how many tiles a strip has, by which its prefetches are paced. The last rows take short
// tiles of 4, 2 and 1.
INLINE int64_t tiles_of_strip(int64_t rows, int64_t columns) {
    int64_t height = tile_height(ceil_div(columns, LANES)), rest = rows % height;
    return rows / height + rest / 4 + rest % 4 / 2 + rest % 2;
}

// Advances the strip's prefetcher.
void multiply_strip(strip *whole);
