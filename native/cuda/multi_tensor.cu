// Applies one formula to many tensors in one launch, as an optimiser needs for its parameters.
#include "cuda/fused_arguments.h"
#include "cuda/packets.cuh"

namespace VARIANT(multi_tensor) {

#include "cuda/formulas.cuh"

// A block takes a chunk of one tensor.
constexpr int WIDTH = 4, CHUNK = 4 * BLOCK * WIDTH;

struct tensor_list {
    nnc_cuda_tensor_map map;
    int32_t count;
    int32_t sizes[NNC_CUDA_TENSORS];
    int32_t chunk_ends[NNC_CUDA_TENSORS]; // the number of chunks up to each tensor's end
};
typedef job<tensor_list, NNC_CUDA_TENSOR_OPERANDS> list_job;

INLINE int tensor_of(const tensor_list &list, int chunk) {
    int low = 0, high = list.count - 1;
    while (low < high) {
        int middle = (low + high) / 2;
        if (list.chunk_ends[middle] <= chunk)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

template <class Formula> KERNEL multi_tensor_kernel(const __grid_constant__ list_job job) {
    constexpr int OUTPUTS = Formula::OUTPUTS, INPUTS = Formula::INPUTS, OPERANDS = OUTPUTS + INPUTS;
    const tensor_list &list = job.arguments;
    vec arguments[Formula::ARITY], results[OUTPUTS];
    UNROLLED
        for (int i = INPUTS; i < Formula::ARITY; i++) arguments[i] = list.map.scalars[i - INPUTS];
    EACH_BLOCK (chunk, list.chunk_ends[list.count - 1]) {
        int tensor = tensor_of(list, (int)chunk);
        int64_t start = (chunk - (tensor ? list.chunk_ends[tensor - 1] : 0)) * CHUNK;
        int64_t end = min64(start + CHUNK, list.sizes[tensor]);
        auto line_of = [&](int i) {
            return line{job.operands[tensor * OPERANDS + i], list.map.strides[i], end,
                        (nnc_dtype)list.map.dtypes[i]};
        };
        for (int64_t first = start + threadIdx.x * WIDTH; first < end; first += BLOCK * WIDTH) {
            packet<real, WIDTH> groups[OPERANDS];
            UNROLLED
                for (int i = OUTPUTS; i < OPERANDS; i++)
                    groups[i] = line_of(i).template load<WIDTH>(first);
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
                for (int i = 0; i < OUTPUTS; i++) line_of(i).store(first, groups[i]);
        }
    }
}

template <class Formula> static int join(const nnc_cuda_tensor_map &map, char *const *operands) {
    constexpr int OPERANDS = Formula::OUTPUTS + Formula::INPUTS;
    int tensor;
    list_job &job = joint_job<list_job>(map.is_last, tensor);
    tensor_list &list = job.arguments;
    list.map = map, list.count = tensor + 1, list.sizes[tensor] = map.size;
    list.chunk_ends[tensor] =
        (tensor ? list.chunk_ends[tensor - 1] : 0) + (int32_t)ceil_div(map.size, CHUNK);
    memcpy(job.operands + tensor * OPERANDS, operands, OPERANDS * sizeof *operands);
    if (!map.is_last) return NNC_OK;
    return launch_job(multi_tensor_kernel<Formula>, list.chunk_ends[tensor], job);
}

#define MULTI_TENSOR(name)                                                                         \
    EXPORTED int VARIANT(multi_tensor_##name)(const nnc_cuda_tensor_map *map,                      \
                                              char *const *operands) {                             \
        return join<name##_formula>(*map, operands);                                               \
    }

MULTI_TENSOR(copy)
MULTI_TENSOR(finite_or_zero)
MULTI_TENSOR(sgd)
MULTI_TENSOR(momentum_sgd)
MULTI_TENSOR(adam)
MULTI_TENSOR(amsgrad)
MULTI_TENSOR(rmsprop)

} // namespace
