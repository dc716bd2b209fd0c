// Stands in for NVIDIA's header, so that a host compiler can build the kernels and their launchers.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __host__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __noinline__
// One block runs at a time, and this section is poisoned before each.
#define __shared__ __attribute__((section("emulated_shared")))

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, gridDim;

void __syncthreads();

namespace emulator {

uint64_t shuffle_xor(unsigned mask, uint64_t bits, int distance);

// Translates a device address to the host memory behind it. Ends the process if the address does
// not belong to the current device. Device addresses fault on the host, so only kernels can use
// them.
char *resolve(const void *address, size_t bytes, const char *user);

// Memory of exactly the size that the launch has asked for. It is poisoned before each block.
extern char *dynamic_shared;

[[noreturn]] __attribute__((format(printf, 1, 2))) void die(const char *format, ...);

} // namespace

template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = emulator::shuffle_xor(mask, bits, distance);
    memcpy(&value, &bits, sizeof value);
    return value;
}

inline void __syncwarp() { emulator::shuffle_xor(0xffffffffu, 0, 1); }

inline char *dynamic_shared() { return emulator::dynamic_shared; }

enum cudaError_t {
    cudaSuccess = 0,
    cudaErrorMemoryAllocation = 2,
    cudaErrorInvalidConfiguration = 9,
    cudaErrorInvalidDevice = 101,
    cudaErrorNoKernelImageForDevice = 209,
    cudaErrorUnsupportedPtxVersion = 222,
    cudaErrorNotReady = 600,
    cudaErrorIllegalAddress = 700,
    cudaErrorLaunchFailure = 719,
};
enum cudaMemcpyKind { cudaMemcpyDeviceToHost = 2, cudaMemcpyDefault = 4 };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 16 };
enum { cudaEventDisableTiming = 2 };

typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
#define cudaStreamLegacy ((cudaStream_t)1)

cudaError_t cudaGetLastError();
const char *cudaGetErrorName(cudaError_t);
const char *cudaGetErrorString(cudaError_t);
cudaError_t cudaGetDevice(int *);
cudaError_t cudaSetDevice(int);
cudaError_t cudaDeviceGetAttribute(int *, cudaDeviceAttr, int device);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaMalloc(void **, size_t);
cudaError_t cudaFree(void *);
cudaError_t cudaMallocHost(void **, size_t);
cudaError_t cudaFreeHost(void *);
cudaError_t cudaMemcpyAsync(void *, const void *, size_t, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaStreamCreate(cudaStream_t *);
cudaError_t cudaStreamDestroy(cudaStream_t);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t);
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t cudaEventQuery(cudaEvent_t);
cudaError_t cudaEventSynchronize(cudaEvent_t);

namespace emulator {

// Work runs as late as CUDA's rules allow, so that a missing synchronisation causes a failure.
void enqueue(cudaStream_t stream, std::function<void()> work);

// Counts a kernel, a call of cuBLAS or a copy, for the tests of the budget.
void count_launch();

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> &thread);

} // namespace

// Every kernel of ours has one parameter, which holds its pointers in `operands`.
template <class Job>
cudaError_t cudaLaunchKernel(void (*kernel)(Job), dim3 grid, dim3 block, void **parameters,
                             size_t shared_bytes, cudaStream_t stream) {
    static_assert(sizeof(Job) <= 4096, "a kernel's parameters are limited to 4 KiB");
    if (grid.x < 1 || grid.x > INT32_MAX || block.x < 1 || block.x > 1024 ||
        shared_bytes > 47 << 10) // static variables need the rest of the 48 KiB
        return cudaErrorInvalidConfiguration;
    if (grid.y * grid.z * block.y * block.z != 1 || block.x % 32)
        emulator::die("only one-dimensional launches of whole warps are emulated");
    emulator::count_launch();
    emulator::enqueue(stream, [=, job = *(Job *)parameters[0]]() mutable {
        for (char *&operand : job.operands)
            if (operand) operand = emulator::resolve(operand, 1, "a kernel");
        emulator::run_grid(grid, block, shared_bytes, [&] { kernel(job); });
    });
    return cudaSuccess;
}
