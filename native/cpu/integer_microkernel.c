// The microkernels for products of codes. Each lane of a vector sums one column in int32, exactly.
//
// The build compiles this file for each instruction set, and again for each processor feature that
// adds an instruction to multiply bytes. Without one, x86 has vpmaddubsw, but that adds pairs of
// products in 16 bits and saturates. It is therefore used only for 4-bit codes, whose pairs stay
// within 2·15·128. Codes of 8 bits are multiplied as 16-bit integers.
#include "cpu/dot_microkernel.h"

#if VECTOR_BYTES > 16
#define X86_INTEGERS(name) JOIN(X86_PREFIX, name)
#else
#define X86_INTEGERS(name) _mm_##name
#endif
#if defined(__x86_64__)
#define VECTOR_REGISTER "+v"
#elif defined(__aarch64__)
#define VECTOR_REGISTER "+w"
#else
#define VECTOR_REGISTER "+m"
#endif
typedef long long x86_integers __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t shorts __attribute__((vector_size(VECTOR_BYTES)));

// `add_bytes` adds four products to each lane: of a signed byte of `a` and an unsigned one of `b`.
// gcc 12 moves the sums between registers around the intrinsics, which assembly avoids.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
enum { WIDEST_BYTE_CODES = 8, B_SHIFT = 0 };

INLINE integers add_bytes(integers sum, integers a, integers b) {
#ifdef __AVXVNNI__
    __asm__("%{vex%} vpdpbusd %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
    __asm__("vpdpbusd %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
    return sum;
}
#elif defined(__ARM_FEATURE_DOTPROD)
// Both operands of sdot are signed, so 8-bit codes are shifted down.
enum { WIDEST_BYTE_CODES = 8, B_SHIFT = 128 };

INLINE integers add_bytes(integers sum, integers a, integers b) {
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(b), "w"(a));
    return sum;
}
#elif VECTOR_BYTES > 16
enum { WIDEST_BYTE_CODES = 4, B_SHIFT = 0 };

INLINE integers add_bytes(integers sum, integers a, integers b) {
    x86_integers pairs = X86_INTEGERS(maddubs_epi16)((x86_integers)b, (x86_integers)a);
    sum += (integers)X86_INTEGERS(madd_epi16)(pairs, X86_INTEGERS(set1_epi16)(1));
    __asm__("" : "+v"(sum)); // otherwise the compiler reorders the sums, and runs out of registers
    return sum;
}
#else
enum { WIDEST_BYTE_CODES = 0, B_SHIFT = 0 };

#define add_bytes add_shorts
#endif

// Adds two products of 16-bit integers to each lane.
INLINE integers add_shorts(integers sum, integers a, integers b) {
#if defined(__x86_64__)
    sum += (integers)X86_INTEGERS(madd_epi16)((x86_integers)a, (x86_integers)b);
    __asm__("" : "+v"(sum));
    return sum;
#elif defined(__aarch64__)
    // The rows of a tile share this shuffle, which puts each lane's first integer in the low half.
    int16x8_t apart = vshrn_high_n_s32(vmovn_s32(b), b, 16);
    sum = vmlal_laneq_s16(sum, vget_low_s16(apart), (int16x8_t)a, 0);
    return vmlal_high_laneq_s16(sum, apart, (int16x8_t)a, 1);
#else
    return sum + (a << 16 >> 16) * (b & 0xffff) + (a >> 16) * (b >> 16);
#endif
}

// A word is multiplied in parts: `nibble` picks the low or the high halves of bytes with 4-bit
// codes, and where A is widened, `odd` picks the even or the odd bytes.
INLINE integers part_of(words packed, int nibble, int odd, int bits) {
    if (bits == 4) packed = packed >> 4 * nibble & 0x0f0f0f0f;
    if (bits > WIDEST_BYTE_CODES)
        return (integers)(odd ? (shorts)packed >> 8 : (shorts)packed & 255);
    return (integers)(bits == 8 ? packed ^ B_SHIFT * 0x01010101u : packed);
}

typedef integers sums[TILE_ROWS][TILE_VECTORS];

INLINE void start_sums(sums sum, const dot_tile *tile, int64_t group, int rows, int vectors) {
    const column_group *columns = tile->columns + group;
    const row_group *row = tile->rows + group;
    int64_t groups = tile->groups;
    if (!tile->a_zeros_vary && !tile->b_zeros_vary) {
        EACH_ROW
            EACH_VECTOR sum[r][v] = columns->sums[v] - row[r * groups].sum * columns->zeros[0][0];
    } else if (!tile->a_zeros_vary) {
        EACH_ROW
            EACH_VECTOR sum[r][v] = columns->sums[v] - row[r * groups].sum * columns->zeros[v];
    } else {
        EACH_ROW
            EACH_VECTOR
                sum[r][v] = row[r * groups].zero * columns->sums[v] -
                            row[r * groups].sum * columns->zeros[v];
    }
}

INLINE void add_to_totals(sums sum, const dot_tile *tile, int64_t group, int rows, int vectors) {
    vec(*totals)[TILE_VECTORS] = tile->totals;
    if (tile->keeps_integers) {
        EACH_ROW
            EACH_VECTOR totals[r][v] = (vec)sum[r][v];
        return;
    }
    const column_group *columns = tile->columns + group;
    const row_group *row = tile->rows + group;
    int64_t groups = tile->groups;
    EACH_ROW {
        const vec *earlier = group ? totals[r] : tile->bias;
        float scale = row[r * groups].scale;
        EACH_VECTOR
            totals[r][v] =
                multiply_add(to_floats(sum[r][v]), scale * columns->scales[v], earlier[v]);
    }
    for (int r = 0; tile->has_minimum && r < rows; r++) EACH_VECTOR
            totals[r][v] =
                multiply_add(splat(row[r * groups].total), columns->minimums[v], totals[r][v]);
}

INLINE void integer_product(const dot_tile *tile, int rows, int vectors, int bits) {
    const bool widens = bits > WIDEST_BYTE_CODES;
    const int parts = 8 / bits * (1 + widens);
    const char *a[TILE_ROWS], *b = tile->b;
    EACH_ROW a[r] = staged_row(tile, r);
    uintptr_t ahead = tile->ahead;
    int64_t ahead_step = tile->ahead_step;
    for (int64_t group = 0, k = 0; group < tile->groups; group++) {
        sums sum;
        start_sums(sum, tile, group, rows, vectors);
        int64_t end = min64((group + 1) * tile->group_words, tile->words) * (WORD_BITS / bits);
        do {
            __asm__("" : "+r"(k)); // otherwise the compiler advances a pointer for each row
            prefetch_words(&ahead, ahead_step, rows, vectors);
            UNROLLED
                for (int part = 0; part < parts; part++) {
                    int nibble = part >> widens, odd = part & widens;
                    integers codes[TILE_VECTORS];
                    __asm__("" : "+r"(b)); // loading a word again takes fewer registers
                    EACH_VECTOR
                        codes[v] = part_of((words)load(b + v * VECTOR_BYTES), nibble, odd, bits);
                    EACH_ROW {
                        integers row =
                            load_word(a[r] + k + nibble * WORD_BYTES + odd * ODD_ELEMENTS);
                        EACH_VECTOR
                            sum[r][v] = (widens ? add_shorts : add_bytes)(sum[r][v], row, codes[v]);
                    }
                }
            b += vectors * VECTOR_BYTES, k += WORD_BITS / bits;
        } while (k < end);
        // Without this, gcc 12 keeps half of the sums on the stack during the loop above.
        EACH_ROW
            EACH_VECTOR __asm__ volatile("" : VECTOR_REGISTER(sum[r][v]));
        add_to_totals(sum, tile, group, rows, vectors);
    }
}

#ifndef NNC_FEATURE
#define NNC_FEATURE plain
#endif

DEFINE_DOT_MICROKERNELS(JOIN(int8_microkernels_, NNC_FEATURE), integer_product, 8,
                        WIDEST_BYTE_CODES < 8, B_SHIFT)
DEFINE_DOT_MICROKERNELS(JOIN(int4_microkernels_, NNC_FEATURE), integer_product, 4,
                        WIDEST_BYTE_CODES < 4, 0)
