// The basis of every file of kernels: the compute type, the strided iterator, and launching.
#pragma once
#include <math.h>
#include <string.h>

#include "cuda/queue.cuh"
#include "shared/preprocessor.h"
#include "shared/real.h"

#define INLINE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
// The exported name of this build of a kernel, by which Python looks it up.
#define VARIANT(name) JOIN(nnc_##name##_, REAL_NAME)

#ifdef __CUDACC__
#include "cuda/device.cuh"
#endif
#include "shared/elements.h"

constexpr int BLOCK = NNC_CUDA_BLOCK, WARP = 32;

// A kernel's one parameter. It stays in constant memory, however it is indexed.
template <class Arguments, int OPERANDS = NNC_MAX_OPERANDS> struct job {
    Arguments arguments;
    char *operands[OPERANDS];
};
#define KERNEL __global__ void __launch_bounds__(BLOCK)
// Left to itself, ptxas may spill a few registers to fit one more block on a multiprocessor. This
// asks for only so many blocks: three allow 80 registers, and two 128.
#define KERNEL_IN(blocks) __global__ void __launch_bounds__(BLOCK, blocks)
#define JOB(Arguments) const __grid_constant__ job<Arguments>

#define EACH_BLOCK(block, count)                                                                   \
    for (int64_t block = blockIdx.x; block < (count); block += gridDim.x)
#define EACH_THREAD(item, count)                                                                   \
    for (int64_t item = (int64_t)blockIdx.x * BLOCK + threadIdx.x; item < (count);                 \
         item += (int64_t)gridDim.x * BLOCK)

static __host__ __device__ inline int64_t ceil_div(int64_t total, int64_t step) {
    return (total + step - 1) / step;
}

static __host__ __device__ inline int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }

// Launches at most enough blocks to fill the card several times over. Kernels cover the rest with
// grid-stride loops.
template <class Job>
static int launch_job(void (*kernel)(Job), int64_t blocks, Job &parameter,
                      size_t shared_bytes = 0) {
    if (blocks == 0) return NNC_OK;
    const nnc_cuda_queue &queue = current_queue();
    void *parameters[] = {&parameter};
    dim3 grid((unsigned)min64(blocks, queue.multiprocessors * 128));
    return status_of(
        cudaLaunchKernel(kernel, grid, dim3(BLOCK), parameters, shared_bytes, queue.stream));
}

template <class Arguments>
static int launch(void (*kernel)(job<Arguments>), int64_t blocks, const Arguments &arguments,
                  char *const *operands, size_t shared_bytes = 0) {
    job<Arguments> parameter;
    parameter.arguments = arguments;
    memcpy(parameter.operands, operands, sizeof parameter.operands);
    return launch_job(kernel, blocks, parameter, shared_bytes);
}

// Returns the parameter of a launch that consecutive steps share, and the position of this step
// among them. The first step finds the parameter zeroed.
template <class Job> static Job &joint_job(bool is_last, int &position) {
    run_state &run = current_run();
    static_assert(sizeof(Job) <= sizeof run.joint_job, "a kernel's parameter is limited to 4 KiB");
    position = run.joined;
    run.joined = is_last ? 0 : position + 1;
    if (position == 0) memset(run.joint_job, 0, sizeof(Job));
    return *(Job *)run.joint_job;
}

// Divides `position` by `base`, and returns the remainder.
INLINE int64_t next_digit(int64_t &position, int64_t base) {
    // Unsigned, which lets the compiler use a 32-bit division whenever the values allow it.
    int64_t rest = (int64_t)((uint64_t)position / (uint64_t)base), digit = position - rest * base;
    position = rest;
    return digit;
}

// Adds each operand's offset at one position of a loop nest.
template <int OPERANDS>
INLINE void locate(const nnc_loop_nest &loops, int64_t position, int64_t (&offsets)[OPERANDS]) {
    for (int a = 0, rank = (int)loops.rank; a < rank; a++) {
        int64_t index = a == rank - 1 ? position : next_digit(position, loops.axes[a].size);
        UNROLLED
            for (int i = 0; i < OPERANDS; i++) offsets[i] += index * loops.axes[a].strides[i];
    }
}

template <nnc_dtype DTYPE, int COUNT>
INLINE void read_as(real (&values)[COUNT], const char *from, int64_t step, int count) {
    UNROLLED
        for (int i = 0; i < COUNT; i++)
            values[i] = i < count ? read_element(from + i * step, DTYPE) : 0;
}

// Reads the first `count` of several strided elements. Switching on the dtype only once lets the
// loads overlap.
template <int COUNT>
INLINE void read_several(real (&values)[COUNT], const char *from, int64_t step, int count,
                         nnc_dtype dtype) {
    switch (dtype) {
    case NNC_FLOAT16: return read_as<NNC_FLOAT16>(values, from, step, count);
    case NNC_BFLOAT16: return read_as<NNC_BFLOAT16>(values, from, step, count);
    case NNC_FLOAT32: return read_as<NNC_FLOAT32>(values, from, step, count);
    case NNC_FLOAT64: return read_as<NNC_FLOAT64>(values, from, step, count);
    case NNC_INT8: return read_as<NNC_INT8>(values, from, step, count);
    case NNC_UINT8: return read_as<NNC_UINT8>(values, from, step, count);
    case NNC_INT32: return read_as<NNC_INT32>(values, from, step, count);
    case NNC_INT64: return read_as<NNC_INT64>(values, from, step, count);
    case NNC_INT16: return read_as<NNC_INT16>(values, from, step, count);
    case NNC_UINT16: return read_as<NNC_UINT16>(values, from, step, count);
    case NNC_UINT32: return read_as<NNC_UINT32>(values, from, step, count);
    case NNC_UINT64: return read_as<NNC_UINT64>(values, from, step, count);
    default: return read_as<NNC_BOOL>(values, from, step, count);
    }
}
