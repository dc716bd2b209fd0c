// The host side that every launcher shares.
#pragma once
#include <cuda_runtime.h>

#include <mutex>
#include <vector>

#include "cuda/interface.h"
#include "shared/messages.h"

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
    // Pinned host memory for the checks of a run, each of which borrows one block.
    std::vector<double *> spare_ends;
    std::mutex ends_turn;
};

constexpr int MOST_LATE_CHECKS = 64;

// The state of one run of a program.
struct run_state {
    nnc_cuda_queue *queue;
    bool allows_late_checks;
    // The checks whose answers are on their way. `ends` gets each one's least and greatest index.
    const nnc_range_check *checks[MOST_LATE_CHECKS];
    int check_count, checks_passed;
    double *ends;
    bool check_failed;
    // The parameter of a launch that several steps fill in, and how many have done so.
    alignas(16) char joint_job[4096];
    int joined;
};

// The run that this thread is in, and its queue.
run_state &current_run();
nnc_cuda_queue &current_queue();

// Judges the checks of a run, whose stream the caller has waited for.
int judge_checks(run_state &run);

// Waits for the stream and judges the checks, if there are any.
int settle_checks(run_state &run);

// The index of the step whose check has failed.
int64_t step_of_failed_check(const run_state &run, const nnc_program &program);

void return_ends(run_state &run);

// Leaves a message in the thread's fault, and returns `status`.
__attribute__((format(printf, 2, 3))) int fail(nnc_status status, const char *format, ...);

int status_of(cudaError_t error);
