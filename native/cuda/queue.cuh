// The host side that every launcher shares.
#pragma once
#include <cuda_runtime.h>

#include <mutex>

#include "cuda/interface.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

struct nnc_cuda_queue {
    int device, multiprocessors;
    cudaStream_t stream;
    // The cuBLAS handle is created on first use. Calls that share a handle share its workspace, so
    // a mutex serialises them. `destroy_blas` is copied here, since at exit Python may free its
    // table of cuBLAS's functions before it closes a stream.
    blas_status (*destroy_blas)(blas_handle);
    blas_handle blas;
    std::mutex blas_turn;
};

// The queue that this thread is running a program on.
nnc_cuda_queue &current_queue();

// Leaves a message in the thread's fault, and returns `status`.
__attribute__((format(printf, 2, 3))) int fail(nnc_status status, const char *format, ...);

int status_of(cudaError_t error);
