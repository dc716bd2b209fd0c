// The argument block of the depthwise convolution and of its filter gradient.
#pragma once
#include "shared/arguments.h"

// A task takes so many channels, which fill a cache line of floats, over one block of outputs. It
// stages at most so many cells of the input, and as many of the output.
enum { NNC_CELL_CHANNELS = 16, NNC_MAX_STAGED_CELLS = 4096, NNC_MAX_DEPTHWISE_TAPS = 1024 };

// At tap t, output o meets input (first + o·stride + t·dilation) / spread, if that is whole. Inputs
// outside the image are zeros. A transposed convolution has a spread, and no stride.
typedef struct {
    int64_t inputs, outputs, taps;
    int64_t first, stride, dilation, spread;
    int64_t block;              // outputs of one task
    int64_t y_stride, x_stride; // in bytes
} nnc_depthwise_axis;

// Operands: y, x, a dense w of [row][column][channel], and an optional dense bias. The gradient
// reads dy as y, and writes one such w for each block of each image.
typedef struct {
    nnc_axis images, channels;
    nnc_depthwise_axis height, width;
    nnc_dtype y_dtype, x_dtype;
    void *activation; // a formula, or null
} nnc_depthwise;
