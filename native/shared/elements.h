// Reads and writes one element of any dtype as a `real`. Branch-free, so that loops vectorise.
#pragma once
#include <string.h>

#include "shared/arguments.h"

INLINE uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}
#ifndef NNC_CONVERTS_HALVES // which a device defines if it has instructions for these three
INLINE float float_of_half(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    uint32_t normal = (rest << 13) + (rest >= 0x7c00 ? 224u << 23 : 112u << 23);
    uint32_t subnormal = bits_of_float((float)(int32_t)rest * 0x1p-24f);
    return float_of_bits(sign | (rest < 0x400 ? subnormal : normal));
}

INLINE uint16_t half_of_float(float value) {
    uint32_t bits = bits_of_float(value), rest = bits & 0x7fffffff;
    // Adding 0.5 leaves a subnormal's digits, correctly rounded, in the lowest bits.
    uint32_t subnormal = bits_of_float(float_of_bits(rest) + 0.5f) - bits_of_float(0.5f);
    uint32_t normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    uint32_t beyond = rest > 0x7f800000 ? 0x7e00 : 0x7c00;
    uint32_t half = rest >= 143u << 23 ? beyond : rest < 113u << 23 ? subnormal : normal;
    return (uint16_t)((bits >> 16 & 0x8000) | half);
}

INLINE uint16_t bfloat_of_float(float value) {
    uint32_t bits = bits_of_float(value);
    return (uint16_t)(value != value ? bits >> 16 | 0x40
                                     : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
#endif
// Converts to float with round-to-odd, so that a second rounding to 16 bits gives the correctly
// rounded result.
INLINE float narrowed(real value) {
    float nearest = (float)value;
    if (sizeof(real) == sizeof(float)) return nearest;
    // Compared as `real`, since a double cannot hold every int64, nor an int64 hold 2^63.
    if (REAL_IS_INTEGER && nearest == (float)REAL_HIGHEST) return nearest;
    real rounded = (real)nearest;
    uint32_t grew = value > 0 ? rounded > value : rounded < value;
    uint32_t inexact = rounded > value || rounded < value;
    return float_of_bits((bits_of_float(nearest) - grew) | inexact);
}

INLINE int64_t size_of_dtype(nnc_dtype dtype) {
    if (dtype == NNC_FLOAT64 || dtype == NNC_INT64 || dtype == NNC_UINT64) return 8;
    if (dtype == NNC_FLOAT32 || dtype == NNC_INT32 || dtype == NNC_UINT32) return 4;
    return dtype == NNC_INT8 || dtype == NNC_UINT8 || dtype == NNC_BOOL ? 1 : 2;
}

INLINE real read_element(const char *from, nnc_dtype dtype) {
    switch (dtype) {
    case NNC_FLOAT16: return (real)float_of_half(*(const uint16_t *)from);
    case NNC_BFLOAT16: return (real)float_of_bits((uint32_t)*(const uint16_t *)from << 16);
    case NNC_FLOAT32: return (real) * (const float *)from;
    case NNC_FLOAT64: return (real) * (const double *)from;
    case NNC_INT8: return (real) * (const int8_t *)from;
    case NNC_UINT8: return (real) * (const uint8_t *)from;
    case NNC_INT16: return (real) * (const int16_t *)from;
    case NNC_UINT16: return (real) * (const uint16_t *)from;
    case NNC_UINT32: return (real) * (const uint32_t *)from;
    case NNC_UINT64: return (real) * (const uint64_t *)from;
    case NNC_INT32: return (real) * (const int32_t *)from;
    case NNC_INT64: return (real) * (const int64_t *)from;
    default: return (real)(*(const uint8_t *)from != 0);
    }
}

INLINE void write_element(char *to, nnc_dtype dtype, real value) {
    switch (dtype) {
    case NNC_FLOAT16: *(uint16_t *)to = half_of_float(narrowed(value)); break;
    case NNC_BFLOAT16: *(uint16_t *)to = bfloat_of_float(narrowed(value)); break;
    case NNC_FLOAT32: *(float *)to = (float)value; break;
    case NNC_FLOAT64: *(double *)to = (double)value; break;
    case NNC_INT8:
    case NNC_UINT8: *(uint8_t *)to = (uint8_t)(int32_t)value; break;
    case NNC_INT16:
    case NNC_UINT16: *(uint16_t *)to = (uint16_t)(int32_t)value; break;
    case NNC_UINT32: *(uint32_t *)to = (uint32_t)(int64_t)value; break;
    // A negative float goes through int64, so that it wraps around as it does in narrower dtypes.
    case NNC_UINT64:
        *(uint64_t *)to = value > 0 ? (uint64_t)value : (uint64_t)(int64_t)value;
        break;
    case NNC_INT32: *(int32_t *)to = (int32_t)value; break;
    case NNC_INT64: *(int64_t *)to = (int64_t)value; break;
    default: *(uint8_t *)to = value != 0;
    }
}
