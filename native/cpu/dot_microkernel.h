// The interface between dot_products.c and the microkernels that use dot-product instructions.
#pragma once
#include "cpu/codes.h"

// A staged row of A holds signed bytes or bfloat16. For a processor that multiplies only 16-bit
// integers, it is widened: its even elements stay in place, and the odd ones lie this much further
// on. The extra lines keep the two halves apart in the first-level cache.
enum { ODD_ELEMENTS = NNC_MAX_STAGED_BYTES + 33 * CACHE_LINE };

// Over one group of the depth, Σ(a - a_zero)(b - b_zero) = Σab - b_zero·Σ(a - a_zero) - a_zero·Σb.
// A microkernel starts its sums from the last two terms, for which it gets these two structs.
typedef struct {
    int32_t sum, zero; // Σ(a - a_zero), and a_zero
    float scale;
    float total; // scale·sum, which multiplies B's minimum
} row_group;

typedef struct {
    integers zeros[TILE_VECTORS];
    integers sums[TILE_VECTORS]; // -Σb, times a_zero unless that varies
    vec scales[TILE_VECTORS], minimums[TILE_VECTORS];
} column_group;

typedef struct {
    const char *a, *b;
    int64_t a_stride;
    int64_t words, group_words, groups; // of B's depth
    const row_group *rows;              // [row][group]
    const column_group *columns;        // [group]
    bool a_zeros_vary, b_zeros_vary, has_minimum;
    bool keeps_integers;         // write the int32 sums of the only group, and ignore the scales
    const vec *bias;             // what the totals of each row start from
    vec (*totals)[TILE_VECTORS]; // the result
    uintptr_t ahead;             // what to prefetch, which advances with each word
    int64_t ahead_step;
} dot_tile;

typedef void dot_microkernel(const dot_tile *tile);

// The microkernels for one kind of element of B, by rows (1, 3 or TILE_ROWS) and vectors.
typedef struct {
    bool widens_a;
    int32_t b_shift; // what the microkernels subtract from each code of B
    dot_microkernel *tiles[3][4];
} dot_microkernels;

INLINE dot_microkernel *choose_dot_microkernel(const dot_microkernels *table, int64_t rows,
                                               int64_t vectors) {
    return table->tiles[rows == 1 ? 0 : rows <= 3 ? 1 : 2][vectors - 1];
}

#define EXPANDED_VARIANT(name) VARIANT(name)

// Defines the table `name`, whose microkernels call `body(tile, rows, vectors, bits)`. Tiles too
// wide for the registers are never chosen, and compile to empty functions.
#define DEFINE_DOT_TILE(body, bits, rows, vectors)                                                 \
    static void body##_##bits##_##rows##x##vectors(const dot_tile *tile) {                         \
        if (vectors <= TILE_VECTORS) body(tile, rows, vectors, bits);                              \
    }
#define DEFINE_DOT_TILES(body, bits, rows)                                                         \
    DEFINE_DOT_TILE(body, bits, rows, 1)                                                           \
    DEFINE_DOT_TILE(body, bits, rows, 2)                                                           \
    DEFINE_DOT_TILE(body, bits, rows, 3)                                                           \
    DEFINE_DOT_TILE(body, bits, rows, 4)
#define DOT_TILES(name) {name##x1, name##x2, name##x3, name##x4}
#define DEFINE_DOT_MICROKERNELS(name, body, bits, widens_a, b_shift)                               \
    DEFINE_DOT_TILES(body, bits, 1)                                                                \
    DEFINE_DOT_TILES(body, bits, 3)                                                                \
    DEFINE_DOT_TILES(body, bits, 6)                                                                \
    EXPORTED const dot_microkernels EXPANDED_VARIANT(name) = {widens_a,                            \
                                                              b_shift,                             \
                                                              {DOT_TILES(body##_##bits##_1),       \
                                                               DOT_TILES(body##_##bits##_3),       \
                                                               DOT_TILES(body##_##bits##_6)}};

#define EACH_ROW UNROLLED for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)

// A whole tile shares its panel's prefetches with other tiles, and so issues fewer.
INLINE void prefetch_words(uintptr_t *ahead, int64_t step, int rows, int vectors) {
    const int bytes = rows == TILE_ROWS ? 1 : vectors * VECTOR_BYTES;
    UNROLLED
        for (int line = 0; line < bytes; line += CACHE_LINE)
            __builtin_prefetch((const void *)(*ahead + line), 0, 2);
    *ahead += step;
}

INLINE const char *staged_row(const dot_tile *tile, int r) {
    const char *row = tile->a + r * tile->a_stride;
    __asm__("" : "+r"(row)); // otherwise it is recomputed for each word
    return row;
}

// Loads a word of A for every lane to multiply by. NEON's instructions multiply by one lane of a
// register, so there the word fills only the first, which saves a broadcast for each row.
INLINE integers load_word(const char *from) {
#ifdef __aarch64__
    integers word;
    __asm__("ldr %s0, %1" : "=w"(word) : "m"(*(const int32_t *)from));
    return word;
#else
    return (integers){0} + *(const int32_t *)from;
#endif
}
