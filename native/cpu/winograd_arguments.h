// The argument block of Winograd's convolution and of its filter gradient.
#pragma once
#include "cpu/arguments.h"

// A patch of NNC_SIDE² inputs is transformed into as many points.
enum { NNC_SIDE = 6, NNC_POINTS = 36, NNC_MAX_BLOCK_TILES = 192, NNC_MAX_PLANE_TAPS = 7 };

// Output o reads `taps` inputs from `first + o` on. Those outside the image are zeros.
typedef struct {
    int64_t inputs, outputs, taps, first;
    int64_t strides[4]; // of y, x and the two addends, in bytes
} nnc_window_axis;

// Filters that are not packed are transposed as they are read, at most this many floats of each
// filter at a time.
enum { NNC_MAX_TAP_SPAN = 64 };

// Strides in bytes. Those of filters and channels must be positive, but taps may run backwards.
typedef struct {
    int64_t filter, channel, plane, row, column;
    int64_t lowest_tap, tap_span; // the stretch of memory that one channel's taps lie in
    bool is_packed;
} nnc_filter_strides;

// Images are channels-last. Height and width are transformed, and the taps of the planes summed.
typedef struct {
    nnc_window_axis images, planes, height, width;
    int64_t channels, filters;
    nnc_filter_strides w, present; // in `present`, filters are adjacent or broadcast
    int64_t block_tiles, block_channels, block_panels;
    // Bytes from one point to the next, in the transforms of x, w and y.
    int64_t x_spacing, w_spacing, y_spacing;
    int64_t part_count;     // for the gradient's split-K: each part sums some of the tiles
    bool prefetches_images; // set where the images are unlikely to be in the L2 cache
    nnc_activation activation;
} nnc_winograd;
