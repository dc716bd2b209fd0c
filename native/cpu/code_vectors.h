// Converts between vectors of float32 and rows of 8-bit codes. The other compute types only get the
// declarations that their files need to compile.
#pragma once
#include "cpu/vector.h"
#include "shared/elements.h"

typedef int32_t integers __attribute__((vector_size(VECTOR_BYTES)));

// What the codes of a whole tensor stand for: (code - zero)·scale.
typedef struct {
    float scale, zero;
    nnc_dtype dtype;
} coding;

// Reads a float32 scale and a zero point of `dtype`, either of which may be null.
INLINE coding coding_at(const char *scale, const char *zero, nnc_dtype dtype) {
    float point = !zero ? 0 : dtype == NNC_INT8 ? *(const int8_t *)zero : *(const uint8_t *)zero;
    return (coding){scale ? *(const float *)scale : 1, point, dtype};
}

#ifdef NNC_REAL_F32
typedef uint8_t lane_bytes __attribute__((vector_size(LANES), aligned(1)));

INLINE vec to_floats(integers x) { return __builtin_convertvector(x, vec); }

// Reads `count` codes of int8 or uint8. Intrinsics are used because gcc 12 converts a generic
// vector one lane at a time.
INLINE integers load_codes(const char *from, int64_t count, nnc_dtype dtype) {
#if VECTOR_BYTES == 64
    __m128i bytes = count == LANES ? _mm_loadu_si128((const __m128i *)from)
                                   : _mm_maskz_loadu_epi8((1u << count) - 1, from);
    return (integers)(dtype == NNC_INT8 ? _mm512_cvtepi8_epi32(bytes)
                                        : _mm512_cvtepu8_epi32(bytes));
#else
#if VECTOR_BYTES == 32
    if (count == LANES) {
        __m128i bytes = _mm_loadl_epi64((const __m128i *)from);
        return (integers)(dtype == NNC_INT8 ? _mm256_cvtepi8_epi32(bytes)
                                            : _mm256_cvtepu8_epi32(bytes));
    }
#endif
    integers codes = {0};
    for (int lane = 0; lane < count; lane++)
        codes[lane] =
            dtype == NNC_INT8 ? ((const int8_t *)from)[lane] : ((const uint8_t *)from)[lane];
    return codes;
#endif
}

// Writes the low bytes of the first `count` lanes.
INLINE void store_codes(char *to, integers codes, int64_t count) {
#if VECTOR_BYTES == 64
    __m128i bytes = _mm512_cvtepi32_epi8((__m512i)codes);
    if (count == LANES) return _mm_storeu_si128((__m128i *)to, bytes);
    _mm_mask_storeu_epi8(to, (1u << count) - 1, bytes);
#else
#if VECTOR_BYTES == 32
    if (count == LANES) {
        __m256i halves = _mm256_shuffle_epi8((__m256i)codes, _mm256_set1_epi32(0x0c080400));
        __m128i bytes =
            _mm_blend_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1), 2);
        return _mm_storel_epi64((__m128i *)to, bytes);
    }
#else
    if (count == LANES)
        return (void)(*(lane_bytes *)to = __builtin_convertvector(codes, lane_bytes));
#endif
    for (int lane = 0; lane < count; lane++) to[lane] = (char)codes[lane];
#endif
}

INLINE vec load_decoded(const char *from, int64_t count, coding how) {
    return (to_floats(load_codes(from, count, how.dtype)) - how.zero) * how.scale;
}

// Adding this to a number below 2^22 rounds it, ties to even, and leaves it in the low bits.
static const float ROUNDING_SHIFTER = 0x1.8p23f;

// Saturates a number that was divided by its scale, so that adding the zero point gives a code. NaN
// becomes the code 0.
INLINE vec saturated(vec steps, coding how) {
    float lowest = (how.dtype == NNC_INT8 ? -128 : 0) - how.zero;
#if VECTOR_BYTES == 64
    steps = _mm512_mask_mov_ps(steps, _mm512_cmpunord_ps_mask(steps, steps), splat(-how.zero));
#else
    steps = choose(is_nan(steps), splat(-how.zero), steps);
#endif
    return at_most(at_least(steps, splat(lowest)), splat(lowest + 255));
}

// Writes the codes of numbers that were divided by their scale.
INLINE void store_encoded(char *to, vec steps, int64_t count, coding how) {
    store_codes(to, (integers)(saturated(steps, how) + ROUNDING_SHIFTER) + (int32_t)how.zero,
                count);
}
#endif
