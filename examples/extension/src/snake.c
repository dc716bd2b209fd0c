// The float32 kernels of `snake`. The command's `infer` has already checked the shapes.
#include <math.h>
#include <stddef.h>

#include <nnc_kernel.h>

nnc_kernel_function snake_forward, snake_backward;

const char *snake_forward(const nnc_kernel_call *call) {
    const float *x = call->inputs[0].data, *alpha = call->inputs[1].data;
    float *y = call->outputs[0].data;
    int64_t size = call->inputs[0].size, channels = call->inputs[1].size;
    double gain = call->parameters[0];
    for (int64_t i = 0; i < size; i++) {
        double wave = sin((double)alpha[i % channels] * x[i]);
        y[i] = x[i] + gain * wave * wave;
    }
    return NULL;
}

// One task sums a whole channel, so the result is the same for any number of threads.
static void backward_channel(const void *job, int64_t channel) {
    const nnc_kernel_call *call = job;
    const float *dy = call->inputs[0].data, *x = call->inputs[1].data;
    const float *alpha = call->inputs[2].data;
    float *dx = call->outputs[0].data, *dalpha = call->outputs[1].data; // null if not requested
    int64_t size = call->inputs[1].size, channels = call->inputs[2].size;
    double gain = call->parameters[0], sum = 0;
    for (int64_t i = channel; i < size; i += channels) {
        double slope = dy[i] * gain * sin(2.0 * alpha[channel] * x[i]);
        if (dx) dx[i] = dy[i] + slope * alpha[channel];
        sum += slope * x[i];
    }
    if (dalpha) dalpha[channel] = sum;
}

const char *snake_backward(const nnc_kernel_call *call) {
    call->parallel_for(call->inputs[2].size, backward_channel, call);
    return NULL;
}
