// What only nvcc can compile. The emulator has counterparts of its own.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define NNC_CONVERTS_HALVES

INLINE float float_of_half(uint16_t half) { return __half2float(__ushort_as_half(half)); }

INLINE uint16_t half_of_float(float value) { return __half_as_ushort(__float2half_rn(value)); }

INLINE uint16_t bfloat_of_float(float value) {
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
}

// One instruction rounds two floats and packs them, with `low` in the low half.
INLINE uint32_t pair_of_floats(float low, float high, nnc_dtype dtype) {
    if (dtype == NNC_FLOAT16) {
        __half2_raw pair = __floats2half2_rn(low, high);
        return pair.x | (uint32_t)pair.y << 16;
    }
    __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
    return pair.x | (uint32_t)pair.y << 16;
}

// The shared memory whose size the launch has chosen.
INLINE char *dynamic_shared() {
    extern __shared__ uint4 shared_words[];
    return (char *)shared_words;
}
