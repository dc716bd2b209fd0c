// The vector layer, for the instruction set that the build names in NNC_ISA. Kernels see `real`,
// `vec` and LANES. Operators work on vectors, and comparisons give a `mask`.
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
// Python finds what is exported by this name.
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

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real_bits mask __attribute__((vector_size(VECTOR_BYTES)));
typedef real unaligned_vec __attribute__((vector_size(VECTOR_BYTES), aligned(REAL_BYTES)));

#if LANES == 16
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif LANES == 8
#define LANE_NUMBERS 0, 1, 2, 3, 4, 5, 6, 7
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#elif LANES == 4
#define LANE_NUMBERS 0, 1, 2, 3
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#else
#define LANE_NUMBERS 0, 1
#define LOW_HALVES 0, 2
#define HIGH_HALVES 1, 3
#endif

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

INLINE int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t pieces(int64_t total, int64_t step) { return (total + step - 1) / step; }

INLINE vec splat(real value) { return value - (vec){0}; } // unlike adding 0, this keeps -0

INLINE vec lane_numbers(void) { return (vec){LANE_NUMBERS}; }

INLINE mask first_lanes(int64_t count) { return (mask){LANE_NUMBERS} < (real_bits)count; }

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

// The lanes of the lower halves of a and b in turn, and those of the upper halves.
INLINE vec zip_low(vec a, vec b) { return SHUFFLE(a, b, LOW_HALVES); }

INLINE vec zip_high(vec a, vec b) { return SHUFFLE(a, b, HIGH_HALVES); }

INLINE void transpose(vec rows[LANES]) {
    UNROLLED
        for (int round = 1; round < LANES; round *= 2) {
            vec zipped[LANES];
            UNROLLED
                for (int i = 0; i < LANES / 2; i++) {
                    zipped[2 * i] = zip_low(rows[i], rows[i + LANES / 2]);
                    zipped[2 * i + 1] = zip_high(rows[i], rows[i + LANES / 2]);
                }
            UNROLLED
                for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
        }
}

INLINE real fold_lanes(vec value, vec (*combine)(vec, vec)) {
    UNROLLED
        for (int round = 1; round < LANES; round *= 2)
            value = combine(zip_low(value, value), zip_high(value, value));
    return value[0];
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

// NaN wins in these two, and ties with NaN.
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

INLINE vec magnitude(vec x) { return (vec)((mask)x & ~(mask)splat(-0.0)); }

INLINE vec square_root(vec x) {
    for (int lane = 0; lane < LANES; lane++)
        x[lane] = REAL_BYTES == 4 ? sqrtf((float)x[lane]) : sqrt(x[lane]);
    return x;
}
#endif
