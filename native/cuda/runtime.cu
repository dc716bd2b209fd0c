// Memory, queues and events.
#include <pthread.h>

#include <cstdarg>
#include <cstdio>
#include <new>

#include "cuda/queue.cuh"

static nnc_fault *(*last_fault)(void);
static int (*run_steps)(const nnc_program *, const uintptr_t *);
static nnc_cuda_contexts contexts;
static thread_local run_state *running;
static bool forked;

run_state &current_run() { return *running; }

nnc_cuda_queue &current_queue() { return *running->queue; }

int fail(nnc_status status, const char *format, ...) {
    nnc_fault *fault = last_fault();
    fault->step = -1;
    va_list values;
    va_start(values, format);
    vsnprintf(fault->message, sizeof fault->message, format, values);
    va_end(values);
    return status;
}

int status_of(cudaError_t error) {
    if (error == cudaSuccess) return NNC_OK;
    cudaGetLastError(); // clears the error, so that a later call is not blamed for it
    if (error == cudaErrorMemoryAllocation) return fail(NNC_NO_MEMORY, "the GPU is out of memory");
    const char *advice = "";
    if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion)
        advice = "; update the driver and nvcc, then run `nnc cuda build --force`";
    else if (error >= cudaErrorIllegalAddress && error <= cudaErrorLaunchFailure)
        advice = "; this process may not be able to use the GPU again";
    return fail(NNC_DEVICE_FAILED, "CUDA reports %s (%s)%s", cudaGetErrorName(error),
                cudaGetErrorString(error), advice);
}

// Runs `work` on a device, or on the current one if `device` is negative. Other libraries share the
// thread's current context, so it is restored afterwards. Restoring the earlier device instead
// would create a context there: on device 0, in every process.
template <class Work> static int on_device(int device, Work work) {
    if (forked)
        return fail(NNC_DEVICE_FAILED, "CUDA cannot be used after fork: start processes with "
                                       "multiprocessing's 'spawn' method");
    if (device < 0) return work();
    void *previous = nullptr;
    if (int error = contexts.get(&previous))
        return fail(NNC_DEVICE_FAILED, "the NVIDIA driver failed with error %d", error);
    int status = status_of(cudaSetDevice(device));
    if (!status) status = work();
    contexts.set(previous);
    return status;
}

// Finalisers run at any moment, and must not replace a fault that is about to be read.
template <class Work> static void quietly_on_device(int device, Work work) {
    nnc_fault kept = *last_fault();
    on_device(device, [&] { return status_of(work()); });
    *last_fault() = kept;
}

static void connect(nnc_fault *(*fault)(void), int (*run)(const nnc_program *, const uintptr_t *),
                    const nnc_cuda_contexts *found) {
    contexts = *found;
    last_fault = fault;
    run_steps = run;
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

static int allocate(int device, int64_t bytes, uintptr_t *address) {
    return on_device(device, [&] {
        void *block = nullptr;
        int status = status_of(cudaMalloc(&block, (size_t)bytes));
        *address = (uintptr_t)block;
        return status;
    });
}

static void release(int device, uintptr_t address) {
    quietly_on_device(device, [&] { return cudaFree((void *)address); });
}

static int copy(int device, uintptr_t target, uintptr_t source, int64_t bytes) {
    return on_device(device, [&] {
        // A step of a run copies for the host, which must not see what followed from a bad index.
        if (int status = device < 0 && running ? settle_checks(*running) : NNC_OK) return status;
        cudaError_t error = cudaMemcpyAsync((void *)target, (void *)source, (size_t)bytes,
                                            cudaMemcpyDefault, cudaStreamLegacy);
        return status_of(error ? error : cudaStreamSynchronize(cudaStreamLegacy));
    });
}

static int upload(int device, uintptr_t target, uintptr_t source, int64_t bytes) {
    return on_device(device, [&] {
        // CUDA has read pageable memory by the time it returns, but the source might be pinned.
        std::vector<char> pageable((char *)source, (char *)source + bytes);
        return status_of(cudaMemcpyAsync((void *)target, pageable.data(), (size_t)bytes,
                                         cudaMemcpyDefault, cudaStreamLegacy));
    });
}

static int synchronize(int device) {
    return on_device(device, [] { return status_of(cudaDeviceSynchronize()); });
}

static int open_queue(int device, bool own, nnc_cuda_queue **opened) {
    return on_device(device, [&] {
        int multiprocessors = 0;
        cudaStream_t stream = cudaStreamLegacy;
        cudaError_t error =
            cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
        // A blocking stream overlaps with other blocking streams, but is ordered with the legacy
        // stream.
        if (own && !error) error = cudaStreamCreate(&stream);
        if (error) return status_of(error);
        *opened = new (std::nothrow)
            nnc_cuda_queue{device, multiprocessors, stream, nullptr, nullptr, {}, {}, {}};
        return *opened ? NNC_OK : fail(NNC_NO_MEMORY, "cannot allocate a stream");
    });
}

static void close_queue(nnc_cuda_queue *queue) {
    quietly_on_device(queue->device, [&] {
        cudaError_t error = cudaStreamSynchronize(queue->stream);
        if (queue->blas) queue->destroy_blas(queue->blas);
        for (double *ends : queue->spare_ends) cudaFreeHost(ends);
        if (queue->stream != cudaStreamLegacy) cudaStreamDestroy(queue->stream);
        delete queue;
        return error;
    });
}

template <bool ALLOWS_LATE_CHECKS>
static int run(nnc_cuda_queue *queue, const nnc_program *program, const uintptr_t *buffers) {
    return on_device(queue->device, [&] {
        run_state state, *interrupted = running; // a signal handler may run a program of its own
        state.queue = queue, state.allows_late_checks = ALLOWS_LATE_CHECKS;
        state.check_count = state.checks_passed = state.joined = 0;
        state.ends = nullptr, state.check_failed = false;
        running = &state;
        int status = run_steps(program, buffers);
        running = interrupted;
        // Wait even after a failure, since the caller is about to free what the earlier steps use.
        if (queue->stream == cudaStreamLegacy || state.check_count) {
            cudaError_t error = cudaStreamSynchronize(queue->stream);
            if (!status) status = error ? status_of(error) : judge_checks(state);
        }
        if (ALLOWS_LATE_CHECKS && state.check_failed)
            last_fault()->step = step_of_failed_check(state, *program);
        return_ends(state);
        return status;
    });
}

static int record(nnc_cuda_queue *queue, void **recorded) {
    return on_device(queue->device, [&] {
        cudaEvent_t event;
        if (int status = status_of(cudaEventCreateWithFlags(&event, cudaEventDisableTiming)))
            return status;
        int status = status_of(cudaEventRecord(event, queue->stream));
        if (status) cudaEventDestroy(event);
        *recorded = event;
        return status;
    });
}

static int wait_for(nnc_cuda_queue *queue, void *event) {
    return on_device(queue->device, [&] {
        return status_of(cudaStreamWaitEvent(queue->stream, (cudaEvent_t)event, 0));
    });
}

static int check_event(int device, void *event, bool blocks, bool *passed) {
    return on_device(device, [&] {
        cudaError_t error =
            blocks ? cudaEventSynchronize((cudaEvent_t)event) : cudaEventQuery((cudaEvent_t)event);
        *passed = error == cudaSuccess;
        return error == cudaErrorNotReady ? NNC_OK : status_of(error);
    });
}

static void drop_event(int device, void *event) {
    quietly_on_device(device, [&] { return cudaEventDestroy((cudaEvent_t)event); });
}

EXPORTED const nnc_cuda_runtime nnc_cuda = {
    connect,     allocate,   release,   copy,   upload,   synchronize, open_queue,
    close_queue, run<false>, run<true>, record, wait_for, check_event, drop_event,
};
