// The inner loops of a depthwise convolution with one of the usual windows: 3, 5 or 7 adjacent
// taps across, at a stride of 1 or 2. A list of taps costs a load for each multiply-add. Here a few
// neighbouring outputs are summed at once, and each input is loaded once for all that read it.
#pragma once
#include "cpu/depthwise_arguments.h"
#include "cpu/vector.h"

enum { CELL_VECTORS = NNC_CELL_CHANNELS / LANES };

// NNC_CELL_CHANNELS channels of one pixel.
typedef vec cell[CELL_VECTORS];

// A kernel may read up to ROW_SLACK cells beyond the end of a staged row.
enum { ROW_SLACK = 16 };

typedef enum {
    STAGED,   // x is padded, and its cells are adjacent
    IN_PLACE, // x is the image, outside which the kernel supplies zeros
    GROUPED,  // as STAGED, but each channel sums over all the channels of its group
} row_source;

// One row of outputs, for one cell of channels. Strides are in bytes.
typedef struct {
    char *y;
    const char *x; // where the first output's window starts
    const cell *w, *bias;
    const nnc_activation *activation; // applied only if that is done in registers, or null
    int64_t count, y_step;            // of the outputs
    int64_t tap_rows, x_stride;       // from one row of taps to the next
    // IN_PLACE: the stride of x's pixels, the position of `x` in the image, the image's size, and
    // the distance in rows between two rows of taps.
    int64_t x_step, row, column, height, width, dilation;
    // GROUPED: the channels of a group, and weights to prefetch.
    int64_t group;
    uintptr_t ahead;
} window_rows;

typedef void row_kernel(const window_rows *rows);

#define choose_row_kernel VARIANT(choose_row_kernel)

// Returns null if there is none for this axis and source.
row_kernel *choose_row_kernel(const nnc_depthwise_axis *width, int64_t count, row_source source);
