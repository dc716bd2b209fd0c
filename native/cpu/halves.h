// Vectors of the 16-bit floats, float16 and bfloat16. Kernels only store such numbers, and widen
// them to float32, which is exact, before any arithmetic.
#pragma once
#include "cpu/tile.h"
#include "shared/elements.h"

enum { HALF_BYTES = 2 };

// Only the float32 kernels read 16-bit floats in place. In the others this is a constant.
INLINE bool is_half(nnc_dtype dtype) {
    return REAL_DTYPE == NNC_FLOAT32 && (dtype == NNC_FLOAT16 || dtype == NNC_BFLOAT16);
}

// Returns the size of an element that is either a 16-bit float or a `real`.
INLINE int64_t stored_bytes(nnc_dtype dtype) { return is_half(dtype) ? HALF_BYTES : REAL_BYTES; }

#ifdef NNC_REAL_F32
typedef uint16_t halves __attribute__((vector_size(LANES * HALF_BYTES), aligned(HALF_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));

// Intrinsics are used because gcc 12 converts a generic vector one half at a time.
INLINE words zero_extend(halves x) {
#if VECTOR_BYTES == 64
    return (words)_mm512_cvtepu16_epi32((__m256i)x);
#elif VECTOR_BYTES == 32
    return (words)_mm256_cvtepu16_epi32((__m128i)x);
#elif defined(__x86_64__)
    return (words)_mm_unpacklo_epi16(_mm_cvtsi64_si128((int64_t)x), _mm_setzero_si128());
#elif defined(__aarch64__)
    return vmovl_u16(x);
#else
    return __builtin_convertvector(x, words);
#endif
}

INLINE vec widen(halves x, nnc_dtype dtype) {
    if (dtype == NNC_BFLOAT16) return (vec)(zero_extend(x) << 16);
#if VECTOR_BYTES == 64
    return _mm512_cvtph_ps((__m256i)x);
#elif VECTOR_BYTES == 32
    return _mm256_cvtph_ps((__m128i)x);
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u16(x));
#else
    // This is float_of_half, for a whole vector.
    words bits = zero_extend(x);
    mask rest = (mask)(bits & 0x7fff);
    mask normal = (rest << 13) + (112 << 23) + ((rest >= 0x7c00) & (112 << 23));
    vec value = choose(rest < 0x400, __builtin_convertvector(rest, vec) * 0x1p-24f, (vec)normal);
    return (vec)((words)value | (bits & 0x8000) << 16);
#endif
}

INLINE halves load_first_halves(const void *from, int64_t count) {
#if VECTOR_BYTES == 64
    return (halves)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
#else
    if (__builtin_expect(count == LANES, 1)) return *(const halves *)from;
    halves x = {0};
    UNROLLED
        for (int lane = 0; lane < LANES - 1; lane++)
            if (lane < count) x[lane] = ((const uint16_t *)from)[lane];
    return x;
#endif
}
#endif

// As `load` and `load_first`, from the elements of `row` that start at `first`. They are 16-bit
// floats or `real`s, as `dtype` says.
INLINE vec load_stored(const char *row, int64_t first, int64_t count, nnc_dtype dtype) {
    const char *from = row + first * stored_bytes(dtype);
    bool is_whole = __builtin_constant_p(count) && count == LANES;
#ifdef NNC_REAL_F32
    if (is_half(dtype))
        return widen(is_whole ? *(const halves *)from : load_first_halves(from, count), dtype);
#endif
    return is_whole ? load(from) : load_first(from, count);
}

// Calls `function` with a constant dtype as its last argument, so that it is compiled for each.
#define WITH_STORED_DTYPE(dtype, function, ...)                                                    \
    (!is_half(dtype)          ? function(__VA_ARGS__, REAL_DTYPE)                                  \
     : (dtype) == NNC_FLOAT16 ? function(__VA_ARGS__, NNC_FLOAT16)                                 \
                              : function(__VA_ARGS__, NNC_BFLOAT16))

// Widens rows of adjacent 16-bit floats. Each row of `to` is filled to whole vectors with zeros.
INLINE void widen_rows(plain_tile to, plain_tile from, int64_t rows, int64_t columns,
                       nnc_dtype dtype) {
    for (; rows > 0; rows--, to.data += to.row_stride, from.data += from.row_stride) {
        int64_t c = 0;
        for (; c + LANES <= columns; c += LANES)
            store((real *)to.data + c, load_stored(from.data, c, LANES, dtype));
        if (c < columns) store((real *)to.data + c, load_stored(from.data, c, columns - c, dtype));
    }
}
