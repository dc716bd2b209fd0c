// The inner loops of a depthwise convolution with one of the usual windows: 3, 5 or 7 adjacent
// taps across, at a stride of 1 or 2. A list of taps costs a load for each multiply-add. Here a few
// neighbouring outputs are summed at once, and each input is loaded once for all that read it.
#pragma once
#include "cpu/depthwise_arguments.h"
#include "cpu/vector.h"

enum { CELL_VECTORS = NNC_CELL_CHANNELS / LANES };

// NNC_CELL_CHANNELS channels of one pixel.
typedef vec cell[CELL_VECTORS];

// The kernel may read and write up to ROW_SLACK cells beyond the ends of the rows.
enum { ROW_SLACK = 16 };

typedef struct {
    cell *y;
    const cell *x, *w, *bias;
    int64_t count;              // of outputs
    int64_t tap_rows, x_stride; // in cells, from one row of taps to the next
} window_rows;

typedef void row_kernel(const window_rows *rows);

#define choose_row_kernel VARIANT(choose_row_kernel)

// Returns null if there is none for this axis.
row_kernel *choose_row_kernel(const nnc_depthwise_axis *width, int64_t count);
