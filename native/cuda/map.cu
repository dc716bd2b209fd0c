// Element-wise kernels. A thread takes a group of elements that is 16 bytes wide in the output.
#include "cuda/scalar.cuh"

namespace VARIANT(map) {

constexpr int GROUP = 16 / REAL_BYTES, NARROW_GROUP = 8;

struct planned_map {
    nnc_cuda_map map;
    int64_t groups;  // along the inner axis
    uint32_t packed; // a bit for each operand whose whole groups move in one access
};

template <class Lane, int COUNT>
struct alignas(sizeof(Lane) * COUNT < 16 ? sizeof(Lane) * COUNT : 16) packet {
    Lane lanes[COUNT];
};

static __host__ __device__ inline bool is_narrow_float(nnc_dtype dtype) {
    return REAL_DTYPE == NNC_FLOAT32 && (dtype == NNC_FLOAT16 || dtype == NNC_BFLOAT16);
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
    packet<real, WIDTH> group;
    if (dtype == REAL_DTYPE && packed) return *(const packet<real, WIDTH> *)from;
    if (dtype == REAL_DTYPE && stride == 0) {
        real value = *(const real *)from;
        UNROLLED
            for (int i = 0; i < WIDTH; i++) group.lanes[i] = value;
        return group;
    }
    if (!(REAL_DTYPE == NNC_FLOAT32 && packed))
        return load_strided<WIDTH>(from, stride, count, dtype);
    packet<uint32_t, WIDTH / 2> pairs = *(const packet<uint32_t, WIDTH / 2> *)from;
    UNROLLED
        for (int i = 0; i < WIDTH; i++) {
            uint16_t bits = (uint16_t)(pairs.lanes[i / 2] >> i % 2 * 16);
            group.lanes[i] = (real)(dtype == NNC_FLOAT16 ? float_of_half(bits)
                                                         : float_of_bits((uint32_t)bits << 16));
        }
    return group;
}

template <int WIDTH>
INLINE void store_group(char *to, int64_t stride, int count, nnc_dtype dtype, bool packed,
                        packet<real, WIDTH> group) {
    if (dtype == REAL_DTYPE && packed) {
        *(packet<real, WIDTH> *)to = group;
    } else if (REAL_DTYPE == NNC_FLOAT32 && packed) {
        packet<uint32_t, WIDTH / 2> pairs = {};
        UNROLLED
            for (int i = 0; i < WIDTH; i++) {
                float value = (float)group.lanes[i];
                pairs.lanes[i / 2] |=
                    (uint32_t)(dtype == NNC_FLOAT16 ? half_of_float(value) : bfloat_of_float(value))
                    << i % 2 * 16;
            }
        *(packet<uint32_t, WIDTH / 2> *)to = pairs;
    } else {
        store_strided<WIDTH>(to, stride, count, dtype, group);
    }
}

template <class Formula, int WIDTH>
KERNEL map_kernel(JOB(planned_map) job) {
    constexpr int OUTPUTS = Formula::OUTPUTS, INPUTS = Formula::INPUTS, OPERANDS = OUTPUTS + INPUTS;
    const nnc_cuda_map &map = job.arguments.map;
    vec arguments[Formula::ARITY], results[OUTPUTS];
    UNROLLED
        for (int i = INPUTS; i < Formula::ARITY; i++) {
            const nnc_scalar &scalar = map.scalars[i - INPUTS];
            arguments[i] = REAL_IS_INTEGER ? (real)scalar.integer : (real)scalar.real;
        }
    EACH_THREAD (item, job.arguments.groups * map.outer.count) {
        int64_t row = item, offsets[OPERANDS];
        int64_t first = WIDTH * (map.outer.rank ? next_digit(row, job.arguments.groups) : item);
        UNROLLED
            for (int i = 0; i < OPERANDS; i++) offsets[i] = first * map.inner.strides[i];
        locate(map.outer, row, offsets);
        int count = (int)min64(WIDTH, map.inner.size - first);
        uint32_t packed = count == WIDTH ? job.arguments.packed : 0;

        packet<real, WIDTH> groups[OPERANDS];
        UNROLLED
            for (int i = OUTPUTS; i < OPERANDS; i++)
                groups[i] = load_group<WIDTH>(job.operands[i] + offsets[i], map.inner.strides[i],
                                              count, map.dtypes[i], packed >> i & 1);
        UNROLLED
            for (int lane = 0; lane < WIDTH; lane++) {
                UNROLLED
                    for (int i = OUTPUTS; i < OPERANDS; i++)
                        arguments[i - OUTPUTS] = groups[i].lanes[lane];
                Formula::apply(results, arguments);
                UNROLLED
                    for (int i = 0; i < OUTPUTS; i++) groups[i].lanes[lane] = results[i];
            }
        UNROLLED
            for (int i = 0; i < OUTPUTS; i++)
                store_group<WIDTH>(job.operands[i] + offsets[i], map.inner.strides[i], count,
                                   map.dtypes[i], packed >> i & 1, groups[i]);
    }
}

// Finds the operands that allow vector loads and stores. That depends on the alignment of their
// addresses, so it is decided at launch.
static planned_map plan(const nnc_cuda_map &map, char *const *operands, int operand_count,
                        int width) {
    planned_map planned = {map, ceil_div(map.inner.size, width), 0};
    for (int i = 0; i < operand_count; i++) {
        if (map.dtypes[i] != REAL_DTYPE && !is_narrow_float(map.dtypes[i])) continue;
        int64_t size = map.dtypes[i] == REAL_DTYPE ? REAL_BYTES : 2;
        uint64_t places = (uintptr_t)operands[i];
        for (int a = 0; a < map.outer.rank; a++) places |= (uint64_t)map.outer.axes[a].strides[i];
        if (map.inner.strides[i] == size && places % (uint64_t)min64(16, size * width) == 0)
            planned.packed |= 1u << i;
    }
    return planned;
}

template <class Formula, int WIDTH = GROUP>
static int launch_map(const nnc_cuda_map &map, char *const *operands) {
    constexpr int OPERANDS = Formula::OUTPUTS + Formula::INPUTS;
    // With more operands than this, wider groups would cost more in registers than they gain.
    if constexpr (REAL_DTYPE == NNC_FLOAT32 && WIDTH == GROUP && OPERANDS <= 4)
        if (is_narrow_float(map.dtypes[0])) return launch_map<Formula, NARROW_GROUP>(map, operands);
    planned_map planned = plan(map, operands, OPERANDS, WIDTH);
    return launch(map_kernel<Formula, WIDTH>, ceil_div(planned.groups * map.outer.count, BLOCK),
                  planned, operands);
}

#define EXPORT_FORMULA(name, outputs, tensors, arity)                                              \
    struct name##_formula {                                                                        \
        static constexpr int OUTPUTS = outputs, INPUTS = tensors, ARITY = arity;                   \
        INLINE void apply(vec *results, const vec *arguments) {                                    \
            lanewise_##name(results, arguments);                                                   \
        }                                                                                          \
    };                                                                                             \
    EXPORTED int VARIANT(formula_##name)(const nnc_cuda_map *map, char *const *operands) {         \
        return launch_map<name##_formula>(*map, operands);                                         \
    }

FORMULA(copy, 1, vec x) { return x; }

#include "shared/formulas.h"

} // namespace
