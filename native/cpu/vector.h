// The portable SIMD layer, compiled for the instruction set that the build names in NNC_ISA.
// Kernels see `real`, `vec` and LANES. Operators work on vectors, and comparisons give a `mask`.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "shared/preprocessor.h"
#include "shared/real.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
// The exported name of this build of a kernel, by which Python looks it up.
#define VARIANT(name) JOIN(JOIN(nnc_##name##_, REAL_NAME), JOIN(_, NNC_ISA))
#define EXPORTED __attribute__((visibility("default")))

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
#define VECTOR_REGISTERS 32
#else
#define VECTOR_REGISTERS 16
#endif

#define LANES (VECTOR_BYTES / REAL_BYTES)

enum { CACHE_LINE = 64 };

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real_bits mask __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(REAL_BYTES)));

// The list of f(lane, x) for all lanes.
#define TWO_LANES(f, i, x) f(i, x), f(i + 1, x)
#define FOUR_LANES(f, i, x) TWO_LANES(f, i, x), TWO_LANES(f, i + 2, x)
#define EIGHT_LANES(f, i, x) FOUR_LANES(f, i, x), FOUR_LANES(f, i + 4, x)
#if LANES == 16
#define ALL_LANES(f, x) EIGHT_LANES(f, 0, x), EIGHT_LANES(f, 8, x)
#elif LANES == 8
#define ALL_LANES(f, x) EIGHT_LANES(f, 0, x)
#elif LANES == 4
#define ALL_LANES(f, x) FOUR_LANES(f, 0, x)
#else
#define ALL_LANES(f, x) TWO_LANES(f, 0, x)
#endif
// Lane i's partner in a butterfly shuffle, or i itself if the vector is too short for `distance`.
#define PARTNER(i, distance) ((i) ^ (distance) % LANES)

#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (mask){lanes})
#endif

// An x86 intrinsic, or its argument type, at this vector's width and element size.
#if VECTOR_BYTES == 64
#define X86_PREFIX _mm512_
#define X86_VECTOR __m512
#elif VECTOR_BYTES == 32
#define X86_PREFIX _mm256_
#define X86_VECTOR __m256
#endif
#if REAL_BYTES == 4
#define X86(name) JOIN(X86_PREFIX, name##_ps)
#define X86_VEC X86_VECTOR
#else
#define X86(name) JOIN(X86_PREFIX, name##_pd)
#define X86_VEC JOIN(X86_VECTOR, d)
#endif

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t ceil_div(int64_t total, int64_t step) { return (total + step - 1) / step; }

INLINE vec splat(real value) { return value - (vec){0}; } // unlike adding 0, this keeps -0

INLINE vec lane_numbers(void) { return (vec){ALL_LANES(PARTNER, 0)}; }

INLINE mask first_lanes(int64_t count) { return (mask){ALL_LANES(PARTNER, 0)} < (real_bits)count; }

INLINE vec choose(mask condition, vec yes, vec no) {
    return (vec)(((mask)yes & condition) | ((mask)no & ~condition));
}

INLINE vec load(const void *from) { return *(const unaligned_vec *)from; }

INLINE void store(void *to, vec value) { *(unaligned_vec *)to = value; }

// Touches only the first `count` elements, 0 to LANES. The other lanes are 0.
INLINE vec load_first(const void *from, int64_t count) {
#if VECTOR_BYTES == 64
    return (vec)X86(maskz_loadu)((1u << count) - 1, from);
#else
    if (__builtin_expect(count == LANES, 1)) return load(from);
#if VECTOR_BYTES == 32
    return (vec)X86(maskload)(from, (__m256i)first_lanes(count));
#else
    vec value = {0};
    UNROLLED
        for (int lane = 0; lane < LANES - 1; lane++)
            if (lane < count) value[lane] = ((const real *)from)[lane];
    return value;
#endif
#endif
}

INLINE void store_first(void *to, vec value, int64_t count) {
#if VECTOR_BYTES == 64
    X86(mask_storeu)(to, (1u << count) - 1, (X86_VEC)value);
#else
    if (__builtin_expect(count == LANES, 1)) {
        store(to, value);
        return;
    }
#if VECTOR_BYTES == 32
    X86(maskstore)(to, (__m256i)first_lanes(count), (X86_VEC)value);
#else
    UNROLLED
        for (int lane = 0; lane < LANES - 1; lane++)
            if (lane < count) ((real *)to)[lane] = value[lane];
#endif
#endif
}

#ifdef NNC_REAL_F64
// As load_first, from floats.
INLINE vec load_widened(const void *from, int64_t count) {
#if VECTOR_BYTES == 64
    return _mm512_cvtps_pd(count == LANES ? _mm256_loadu_ps(from)
                                          : _mm256_maskz_loadu_ps((1u << count) - 1, from));
#else
#if VECTOR_BYTES == 32
    if (count == LANES) return _mm256_cvtps_pd(_mm_loadu_ps(from));
#endif
    vec value = {0};
    UNROLLED
        for (int lane = 0; lane < LANES; lane++)
            if (lane < count) value[lane] = ((const float *)from)[lane];
    return value;
#endif
}
#endif

// One shuffle instruction either moves lanes within groups of 16 bytes or moves whole groups, but
// cannot do both.
enum { GROUP = 16 / REAL_BYTES, GROUPS = LANES / GROUP };

// Interleaves the low or the high halves of a and b, within each group.
#define ZIPPED(i, half) ((i) / GROUP * GROUP + half * GROUP / 2 + (i) % GROUP / 2 + (i) % 2 * LANES)
// Takes every other group of a, and then every other group of b.
#define DEALT(i, first) (((i) / GROUP * 2 + first) * GROUP + (i) % GROUP)

// Transposes a LANES by LANES matrix: first each GROUP by GROUP square within itself, then the grid
// of squares.
INLINE void transpose(vec rows[LANES]) {
    vec next[LANES];
    UNROLLED
        for (int round = 1; round < GROUP; round *= 2) {
            UNROLLED
                for (int i = 0; i < LANES; i += 2) {
                    const vec *a = rows + i / GROUP * GROUP + i % GROUP / 2, *b = a + GROUP / 2;
                    next[i] = SHUFFLE(*a, *b, ALL_LANES(ZIPPED, 0));
                    next[i + 1] = SHUFFLE(*a, *b, ALL_LANES(ZIPPED, 1));
                }
            UNROLLED
                for (int i = 0; i < LANES; i++) rows[i] = next[i];
        }
    UNROLLED
        for (int round = 1; round < GROUPS; round *= 2) {
            UNROLLED
                for (int i = 0; i < LANES / 2; i++) {
                    const vec *a = rows + DEALT(i, 0), *b = rows + DEALT(i, 1);
                    next[i] = SHUFFLE(*a, *b, ALL_LANES(DEALT, 0));
                    next[i + LANES / 2] = SHUFFLE(*a, *b, ALL_LANES(DEALT, 1));
                }
            UNROLLED
                for (int i = 0; i < LANES; i++) rows[i] = next[i];
        }
}

INLINE real reduce_lanes(vec value, vec (*combine)(vec, vec)) {
    if (LANES > 8) value = combine(value, SHUFFLE(value, value, ALL_LANES(PARTNER, 8)));
    if (LANES > 4) value = combine(value, SHUFFLE(value, value, ALL_LANES(PARTNER, 4)));
    if (LANES > 2) value = combine(value, SHUFFLE(value, value, ALL_LANES(PARTNER, 2)));
    return combine(value, SHUFFLE(value, value, ALL_LANES(PARTNER, 1)))[0];
}

INLINE bool any_lane(mask condition) {
#if VECTOR_BYTES == 64
    return _mm512_test_epi32_mask((__m512i)condition, (__m512i)condition);
#elif VECTOR_BYTES == 32
    return _mm256_movemask_epi8((__m256i)condition);
#else
    uint64_t halves[2];
    memcpy(halves, &condition, sizeof(halves));
    return halves[0] | halves[1];
#endif
}

INLINE mask is_nan(vec x) {
    vec same = x;
    return x != same;
}

// `maximum` and `minimum` propagate NaN, so `is_tied` counts a NaN as equal to the extreme.
INLINE vec maximum(vec a, vec b) { return choose(is_nan(b), b, choose(b > a, b, a)); }

INLINE vec minimum(vec a, vec b) { return choose(is_nan(b), b, choose(b < a, b, a)); }

INLINE mask is_tied(vec x, vec extreme) { return (x == extreme) | is_nan(x); }

#ifndef NNC_REAL_I64
// a·b + c, rounded once where the processor can.
INLINE vec multiply_add(vec a, vec b, vec c) {
#if defined(__FMA__) && VECTOR_BYTES > 16
    return X86(fmadd)(a, b, c);
#elif defined(__aarch64__) && REAL_BYTES == 4
    return vfmaq_f32(c, a, b);
#elif defined(__aarch64__)
    return vfmaq_f64(c, a, b);
#else
    return a * b + c;
#endif
}

// These return `x` where either is NaN. That is one instruction on x86, unlike `maximum`.
INLINE vec at_least(vec x, vec low) {
#if VECTOR_BYTES > 16
    return X86(max)(low, x);
#else
    return choose(x < low, low, x);
#endif
}

INLINE vec at_most(vec x, vec high) {
#if VECTOR_BYTES > 16
    return X86(min)(high, x);
#else
    return choose(x > high, high, x);
#endif
}

INLINE vec magnitude(vec x) { return (vec)((mask)x & ~(mask)splat(-0.0)); }

INLINE vec square_root(vec x) {
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = REAL_BYTES == 4 ? sqrtf((float)x[lane]) : sqrt(x[lane]);
    return x;
}
#endif
