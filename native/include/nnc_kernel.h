// What a C function needs to be the kernel of an nnc command. There is no library to link with.
// Later releases only add fields to the end of nnc_kernel_call, so built kernels keep working.
#pragma once
#include <stdint.h>

typedef enum {
    NNC_ARRAY_FLOAT32,
    NNC_ARRAY_FLOAT64,
    NNC_ARRAY_INT8,
    NNC_ARRAY_UINT8,
    NNC_ARRAY_INT32,
    NNC_ARRAY_INT64,
    NNC_ARRAY_BOOL,
    NNC_ARRAY_INT16,
    NNC_ARRAY_UINT16,
    NNC_ARRAY_UINT32,
    NNC_ARRAY_UINT64,
} nnc_array_dtype;

// Row-major and without gaps. An empty slot has null data and a size of 0.
typedef struct {
    void *data;
    int64_t size; // in elements
    int32_t dtype;
    int32_t rank;
    int64_t shape[8];
} nnc_array;

typedef struct {
    const nnc_array *inputs;  // as `inputs` lists them, or for a backward `backward_reads`
    const nnc_array *outputs; // as `outputs` lists them, or for a backward a gradient per input
    const double *parameters;
    int64_t input_count, output_count, parameter_count;
    // Runs task(job, 0) to task(job, count - 1) on nnc's threads, and waits for them.
    void (*parallel_for)(int64_t count, void (*task)(const void *job, int64_t index),
                         const void *job);
} nnc_kernel_call;

// Returns null, or a message that outlives the call and is raised as an nnc.Error. It runs without
// the GIL, and perhaps on several threads at once.
typedef const char *nnc_kernel_function(const nnc_kernel_call *call);
