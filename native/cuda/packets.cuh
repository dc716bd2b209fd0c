// Loads and stores groups of elements, with one wide access where their dtype and address allow.
#pragma once
#include "cuda/scalar.cuh"

template <class Lane, int COUNT>
struct alignas(sizeof(Lane) * COUNT < 16 ? sizeof(Lane) * COUNT : 16) packet {
    Lane lanes[COUNT];
};

static __host__ __device__ inline bool is_narrow_float(nnc_dtype dtype) {
    return REAL_DTYPE == NNC_FLOAT32 && (dtype == NNC_FLOAT16 || dtype == NNC_BFLOAT16);
}

#ifndef NNC_CONVERTS_HALVES
INLINE uint32_t pair_of_floats(float low, float high, nnc_dtype dtype) {
    return dtype == NNC_FLOAT16 ? half_of_float(low) | (uint32_t)half_of_float(high) << 16
                                : bfloat_of_float(low) | (uint32_t)bfloat_of_float(high) << 16;
}
#endif

template <nnc_dtype DTYPE, int PAIRS>
INLINE packet<real, 2 * PAIRS> widened(packet<uint32_t, PAIRS> pairs) {
    packet<real, 2 * PAIRS> group;
    UNROLLED
        for (int i = 0; i < 2 * PAIRS; i++) {
            uint16_t bits = (uint16_t)(pairs.lanes[i / 2] >> i % 2 * 16);
            group.lanes[i] = (real)(DTYPE == NNC_FLOAT16 ? float_of_half(bits)
                                                         : float_of_bits((uint32_t)bits << 16));
        }
    return group;
}

template <int PAIRS>
INLINE packet<real, 2 * PAIRS> widened(packet<uint32_t, PAIRS> pairs, nnc_dtype dtype) {
    return dtype == NNC_FLOAT16 ? widened<NNC_FLOAT16>(pairs) : widened<NNC_BFLOAT16>(pairs);
}

template <nnc_dtype DTYPE, int WIDTH>
INLINE packet<uint32_t, WIDTH / 2> in_pairs(packet<real, WIDTH> group) {
    packet<uint32_t, WIDTH / 2> pairs;
    UNROLLED
        for (int i = 0; i < WIDTH / 2; i++)
            pairs.lanes[i] =
                pair_of_floats((float)group.lanes[2 * i], (float)group.lanes[2 * i + 1], DTYPE);
    return pairs;
}

template <int WIDTH>
INLINE packet<uint32_t, WIDTH / 2> in_pairs(packet<real, WIDTH> group, nnc_dtype dtype) {
    return dtype == NNC_FLOAT16 ? in_pairs<NNC_FLOAT16>(group) : in_pairs<NNC_BFLOAT16>(group);
}

// Loads a group of any dtype and stride. It is not inlined, since every formula would repeat it
// many times.
template <int WIDTH>
static __device__ __noinline__ packet<real, WIDTH> load_strided(const char *from, int64_t stride,
                                                                int count, nnc_dtype dtype) {
    packet<real, WIDTH> group;
    read_several(group.lanes, from, stride, count, dtype);
    return group;
}

template <int WIDTH>
static __device__ __noinline__ void store_strided(char *to, int64_t stride, int count,
                                                  nnc_dtype dtype, packet<real, WIDTH> group) {
    UNROLLED
        for (int i = 0; i < WIDTH; i++)
            if (i < count) write_element(to + i * stride, dtype, group.lanes[i]);
}

template <int WIDTH>
INLINE packet<real, WIDTH> load_group(const char *from, int64_t stride, int count, nnc_dtype dtype,
                                      bool packed) {
    if (dtype == REAL_DTYPE && packed) return *(const packet<real, WIDTH> *)from;
    if (REAL_DTYPE == NNC_FLOAT32 && packed)
        return widened(*(const packet<uint32_t, WIDTH / 2> *)from, dtype);
    if (dtype != REAL_DTYPE || stride != 0) return load_strided<WIDTH>(from, stride, count, dtype);
    packet<real, WIDTH> group;
    real value = *(const real *)from;
    UNROLLED
        for (int i = 0; i < WIDTH; i++) group.lanes[i] = value;
    return group;
}

template <int WIDTH>
INLINE void store_group(char *to, int64_t stride, int count, nnc_dtype dtype, bool packed,
                        packet<real, WIDTH> group) {
    if (dtype == REAL_DTYPE && packed)
        *(packet<real, WIDTH> *)to = group;
    else if (REAL_DTYPE == NNC_FLOAT32 && packed)
        *(packet<uint32_t, WIDTH / 2> *)to = in_pairs(group, dtype);
    else
        store_strided<WIDTH>(to, stride, count, dtype, group);
}

// Whether groups of `width` move in one access. `places` has the bits of all their addresses.
static __host__ __device__ inline bool is_packed(uint64_t places, int64_t stride, nnc_dtype dtype,
                                                 int width) {
    int size = dtype == REAL_DTYPE ? REAL_BYTES : 2;
    return (dtype == REAL_DTYPE || is_narrow_float(dtype)) && stride == size &&
           (places & (uint64_t)(min64(16, size * width) - 1)) == 0;
}

// Returns a bit for each operand of a loop nest whose groups are all packed. That depends on the
// alignment of their addresses, so it is decided at launch.
static inline uint32_t packed_operands(const nnc_axis &inner, const nnc_loop_nest &outer,
                                       const nnc_dtype *dtypes, char *const *operands, int count,
                                       int width) {
    uint32_t packed = 0;
    for (int i = 0; i < count; i++) {
        uint64_t places = (uintptr_t)operands[i];
        for (int a = 0; a < outer.rank; a++) places |= (uint64_t)outer.axes[a].strides[i];
        packed |= (uint32_t)is_packed(places, inner.strides[i], dtypes[i], width) << i;
    }
    return packed;
}

#ifdef NNC_REAL_F32
// A line of elements in a kernel, which decides for each group whether it is packed. Elements past
// the end are read as anything, and are not written.
struct line {
    char *start;
    int64_t stride, length;
    nnc_dtype dtype;

    template <int WIDTH> __device__ __forceinline__ packet<real, WIDTH> load(int64_t first) const {
        const char *from = start + first * stride;
        int count = (int)min64(WIDTH, length - first);
        bool packed = count == WIDTH && is_packed((uintptr_t)from, stride, dtype, WIDTH);
        return load_group<WIDTH>(from, stride, count, dtype, packed);
    }

    template <int WIDTH>
    __device__ __forceinline__ void store(int64_t first, packet<real, WIDTH> group) const {
        char *to = start + first * stride;
        int count = (int)min64(WIDTH, length - first);
        bool packed = count == WIDTH && is_packed((uintptr_t)to, stride, dtype, WIDTH);
        store_group<WIDTH>(to, stride, count, dtype, packed, group);
    }
};

// A line of adjacent floats of 32 or 16 bits.
INLINE line float_line(char *start, int64_t length, nnc_dtype dtype) {
    return {start, dtype == NNC_FLOAT32 ? 4 : 2, length, dtype};
}
#endif
