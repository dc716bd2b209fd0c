#include "runtime/foreign.h"

#include <stdio.h>

#include "runtime/thread_pool.h"

int nnc_call_foreign(const void *arguments, char *const *operands) {
    const nnc_foreign *job = arguments;
    nnc_array arrays[NNC_MAX_OPERANDS];
    for (int64_t i = 0; i < job->input_count + job->output_count; i++) {
        arrays[i] = job->arrays[i];
        arrays[i].data = operands[i];
    }
    const char *failure = job->function(&(nnc_kernel_call){
        .inputs = arrays,
        .outputs = arrays + job->input_count,
        .parameters = job->parameters,
        .input_count = job->input_count,
        .output_count = job->output_count,
        .parameter_count = job->parameter_count,
        .parallel_for = nnc_parallel_for,
    });
    if (!failure) return NNC_OK;
    nnc_fault *fault = nnc_last_fault();
    snprintf(fault->message, sizeof fault->message, "%s", failure);
    return NNC_DEVICE_FAILED;
}
