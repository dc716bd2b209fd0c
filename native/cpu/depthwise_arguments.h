// The argument block of the depthwise convolution and of its filter gradient.
#pragma once
#include "cpu/arguments.h"

// A cell is NNC_CELL_CHANNELS channels of one pixel, which in float32 fill a cache line. A task
// stages at most NNC_MAX_STAGED_CELLS cells of the input, and as many of the output.
enum { NNC_CELL_CHANNELS = 16, NNC_MAX_STAGED_CELLS = 4096, NNC_MAX_DEPTHWISE_TAPS = 1024 };

// At tap t, output o reads input (first + o·stride + t·dilation) / input_dilation, if that is a
// whole number. Inputs outside the image are zeros. A transposed convolution has a stride of 1
// here, and its own stride as `input_dilation`.
typedef struct {
    int64_t inputs, outputs, taps;
    int64_t first, stride, dilation, input_dilation;
    int64_t block;              // outputs of one task
    int64_t y_stride, x_stride; // in bytes
} nnc_depthwise_axis;

// A task with an expansion takes this many channels.
enum { NNC_EXPANDED_CHANNELS = 32 };

// A 1 by 1 convolution that computes the depthwise convolution's input, in float32. x is then the
// input of this one, and is channels-last. Two more operands follow all others: its filters, as
// panels of `panel_columns`, and its optional dense bias.
typedef struct {
    int64_t depth; // the channels of x, or 0 if there is no expansion
    int64_t panel_columns;
    nnc_activation activation;
} nnc_expansion;

// Operands: y, x, a dense w of [row][column][channel], and an optional dense bias. The gradient
// reads dy as y, and writes one such w for each block of each image.
//
// With a `group`, the channels come in groups of that size, and each output channel sums over its
// group. It must divide NNC_CELL_CHANNELS, and the window must be one of 3 taps in
// depthwise_rows.h. w is then [cell][row][channel of the group][column][channel of the cell], in
// whole cells.
//
// In the float32 convolution, any of y, x and w may be 8-bit codes. Three more pairs of operands
// then give their scales and zero points, which may be null. Those of w are float32 for each
// channel. The others are one float32 and one code.
typedef struct {
    nnc_axis images, channels;
    nnc_depthwise_axis height, width;
    nnc_dtype y_dtype, x_dtype, w_dtype;
    nnc_activation activation;
    bool clamps; // applies only to codes
    float low, high;
    nnc_expansion expansion;
    int64_t group;
} nnc_depthwise;
