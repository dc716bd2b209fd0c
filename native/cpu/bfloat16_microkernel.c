// The microkernels for products of two bfloat16 operands, which sum in float32. The build compiles
// this file only for the processor features that multiply pairs of bfloat16. Those instructions
// treat subnormal numbers as zeros.
#include "cpu/dot_microkernel.h"

// A test for a processor without the feature supplies its own.
#ifndef add_pairs
INLINE vec add_pairs(vec sum, integers a, integers b) {
#if defined(__x86_64__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    return vbfdotq_laneq_f32(sum, vreinterpretq_bf16_s32(b), vreinterpretq_bf16_s32(a), 0);
#endif
}
#endif

// Each group of the depth is summed on its own, which limits the rounding error.
INLINE void bfloat16_product(const dot_tile *tile, int rows, int vectors, int bits) {
    const char *a[TILE_ROWS], *b = tile->b;
    EACH_ROW a[r] = staged_row(tile, r);
    uintptr_t ahead = tile->ahead;
    int64_t ahead_step = tile->ahead_step, step = WORD_BITS / bits * HALF_BYTES;
    for (int64_t group = 0, k = 0; group < tile->groups; group++) {
        vec sum[TILE_ROWS][TILE_VECTORS] = {0};
        int64_t end = min64((group + 1) * tile->group_words, tile->words) * step;
        for (; k < end; k += step, b += vectors * VECTOR_BYTES) {
            __asm__("" : "+r"(k)); // otherwise the compiler advances a pointer for each row
            prefetch_words(&ahead, ahead_step, rows, vectors);
            integers pairs[TILE_VECTORS];
            EACH_VECTOR pairs[v] = (integers)load(b + v * VECTOR_BYTES);
            EACH_ROW
                EACH_VECTOR sum[r][v] = add_pairs(sum[r][v], load_word(a[r] + k), pairs[v]);
        }
        EACH_ROW
            EACH_VECTOR tile->totals[r][v] = sum[r][v] + (group ? tile->totals[r] : tile->bias)[v];
    }
}

DEFINE_DOT_MICROKERNELS(bfloat16_microkernels, bfloat16_product, 16, false, 0)
