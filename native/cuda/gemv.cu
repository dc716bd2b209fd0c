// Products of a few rows with a weight matrix (GEMV), as in generating a token. Their time goes to
// reading the weights, so those stay in their stored format and are decoded in registers.
//
// A warp computes one column. Each lane takes groups of eight weights, and asks for several groups
// before it uses the first.
#include "cuda/fused_arguments.h"
#include "cuda/packets.cuh"
#include "cuda/teams.cuh"

namespace VARIANT(gemv) {

#include "cuda/formulas.cuh"
#include "cuda/opcodes.cuh"
#include "shared/compensated_sum.h"

enum { Y, X, W, SCALE, OFFSET, FIRST, SECOND, OPERANDS };
constexpr int ROWS = NNC_CUDA_GEMV_ROWS, WIDTH = NNC_CUDA_GEMV_GROUP, TURNS = 4;
typedef packet<real, WIDTH> group;

struct product_list {
    nnc_cuda_gemv products[NNC_CUDA_GEMVS];
    int32_t block_ends[NNC_CUDA_GEMVS];
    int32_t count;
};
typedef job<product_list, NNC_CUDA_GEMVS * OPERANDS> list_job;

// A group of weights as it is stored: BITS bits for each.
template <int BITS> using stored = packet<uint32_t, WIDTH * BITS / 32>;

template <int BITS> static __device__ __noinline__ stored<BITS> load_unaligned(const char *from) {
    stored<BITS> words = {};
    UNROLLED
        for (int i = 0; i < (int)sizeof words; i++)
            words.lanes[i / 4] |= (uint32_t)(uint8_t)from[i] << i % 4 * 8;
    return words;
}

INLINE real read_float(const char *from, nnc_dtype dtype) {
    if (dtype == NNC_FLOAT32) return *(const float *)from;
    uint16_t bits = *(const uint16_t *)from;
    return dtype == NNC_FLOAT16 ? float_of_half(bits) : float_of_bits((uint32_t)bits << 16);
}

// Gives the values that `dequantize` gives. A code becomes a float by taking the place of the low
// bits of 2^23, which is several times as fast as the conversion instruction.
template <int BITS>
INLINE group dequantized(stored<BITS> codes, const nnc_cuda_gemv &gemv, char *const *operands,
                         int column, int first) {
    auto entry = [&, index = first / gemv.group](int i) {
        return operands[i] + column * gemv.column_strides[i] + index * gemv.row_strides[i];
    };
    constexpr uint32_t MASK = (1u << BITS) - 1, SIGN = 1u << (BITS - 1);
    uint32_t flip = gemv.dtypes[W] == NNC_INT8 ? SIGN : 0;
    real scale = read_float(entry(SCALE), gemv.dtypes[SCALE]), zero = 0x1p23f + (real)flip,
         least = 0;
    if (operands[OFFSET] && gemv.dtypes[OFFSET] == gemv.dtypes[W])
        zero +=
            flip ? (real) * (const int8_t *)entry(OFFSET) : (real) * (const uint8_t *)entry(OFFSET);
    else if (operands[OFFSET])
        least = read_float(entry(OFFSET), gemv.dtypes[OFFSET]);
    group weights;
    UNROLLED
        for (int i = 0; i < WIDTH; i++) {
            uint32_t code = (codes.lanes[i * BITS / 32] >> i * BITS % 32 & MASK) ^ flip;
            weights.lanes[i] =
                (float_of_bits(bits_of_float(0x1p23f) | code) - zero) * scale + least;
        }
    return weights;
}

template <int BITS>
INLINE group decoded(stored<BITS> words, const nnc_cuda_gemv &gemv, char *const *operands,
                     int column, int first) {
    if constexpr (BITS == 32) {
        group weights;
        UNROLLED
            for (int i = 0; i < WIDTH; i++) weights.lanes[i] = float_of_bits(words.lanes[i]);
        return weights;
    } else if constexpr (BITS == 16) {
        return widened(words, gemv.dtypes[W]);
    } else {
        return dequantized<BITS>(words, gemv, operands, column, first);
    }
}

static __device__ __noinline__ real activated(real value, nnc_cuda_opcode activation) {
    with_formula(activation, [&](auto formula) {
        if constexpr (decltype(formula)::ARITY == 1) decltype(formula)::apply(&value, &value);
    });
    return value;
}

INLINE void finish(const nnc_cuda_gemv &gemv, char *const *operands, int row, int column,
                   real sum) {
    auto place = [&](int i) {
        return operands[i] + row * gemv.row_strides[i] + column * gemv.column_strides[i];
    };
    UNROLLED
        for (int i = FIRST; i <= SECOND; i++)
            if (operands[i]) sum += read_float(place(i), gemv.dtypes[i]);
    write_element(place(Y), gemv.dtypes[Y], activated(sum, gemv.activation));
}

template <int BITS>
INLINE void compute_column(const nnc_cuda_gemv &gemv, char *const *operands, int column) {
    int lane = (int)threadIdx.x % WARP, groups = gemv.depth / WIDTH;
    const char *weights = operands[W] + column * gemv.column_strides[W];
    bool is_aligned = (uintptr_t)weights % alignof(stored<BITS>) == 0;
    real sums[ROWS] = {};
    for (int base = lane; base < groups; base += TURNS * WARP) {
        stored<BITS> words[TURNS] = {};
        UNROLLED
            for (int turn = 0; turn < TURNS; turn++) {
                const char *from = weights + (int64_t)(base + turn * WARP) * sizeof(stored<BITS>);
                if (base + turn * WARP < groups)
                    words[turn] =
                        is_aligned ? *(const stored<BITS> *)from : load_unaligned<BITS>(from);
            }
        UNROLLED
            for (int turn = 0; turn < TURNS; turn++) {
                int first = (base + turn * WARP) * WIDTH;
                if (first >= gemv.depth) break;
                group w = decoded<BITS>(words[turn], gemv, operands, column, first);
                UNROLLED
                    for (int row = 0; row < ROWS; row++) {
                        if (row >= gemv.rows) break;
                        char *start = operands[X] + row * gemv.row_strides[X];
                        group x = float_line(start, gemv.depth, gemv.dtypes[X]).load<WIDTH>(first);
                        UNROLLED
                            for (int i = 0; i < WIDTH; i++)
                                sums[row] = multiply_add(x.lanes[i], w.lanes[i], sums[row]);
                    }
            }
    }
    real own = 0;
    UNROLLED
        for (int row = 0; row < ROWS; row++) {
            if (row >= gemv.rows) break;
            real total = combine_members(sums[row], WARP, plus);
            if (row == lane) own = total;
        }
    if (lane < gemv.rows) finish(gemv, operands, lane, column, own);
}

template <int BITS> KERNEL gemv_kernel(const __grid_constant__ list_job job) {
    const product_list &list = job.arguments;
    EACH_BLOCK (block, list.block_ends[list.count - 1]) {
        int index = 0;
        while (list.block_ends[index] <= block) index++;
        int own_block = (int)block - (index ? list.block_ends[index - 1] : 0);
        int column = own_block * (BLOCK / WARP) + (int)threadIdx.x / WARP;
        if (column < list.products[index].columns)
            compute_column<BITS>(list.products[index], job.operands + index * OPERANDS, column);
    }
}

template <int BITS> static int join(const nnc_cuda_gemv &gemv, char *const *operands) {
    int index;
    list_job &job = joint_job<list_job>(gemv.is_last, index);
    product_list &list = job.arguments;
    list.products[index] = gemv, list.count = index + 1;
    list.block_ends[index] =
        (index ? list.block_ends[index - 1] : 0) + (int32_t)ceil_div(gemv.columns, BLOCK / WARP);
    memcpy(job.operands + index * OPERANDS, operands, OPERANDS * sizeof *operands);
    return gemv.is_last ? launch_job(gemv_kernel<BITS>, list.block_ends[index], job) : NNC_OK;
}

#define GEMV(bits)                                                                                 \
    EXPORTED int VARIANT(gemv_##bits)(const nnc_cuda_gemv *gemv, char *const *operands) {          \
        return join<bits>(*gemv, operands);                                                        \
    }

GEMV(32)
GEMV(16)
GEMV(8)
GEMV(4)

} // namespace
