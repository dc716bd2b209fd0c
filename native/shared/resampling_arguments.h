// The argument blocks of the kernels in resampling_items.h.
#pragma once
#include "shared/item_arguments.h"

// Output i of an axis reads at position (i · step + shift) / divisor: the input at or below it, or
// with a `radius` those nearer than that. Operands: a band and `taps` weights for each output, then
// for the transposed matrix a band for each input and as many weights.
typedef struct {
    nnc_items items;
    int64_t inputs, outputs, taps;
    double step, shift, divisor;
    double radius, squeeze, cubic_a;
    double offset; // added to a position that has been rounded to float32
    bool is_cubic, excludes_outside, in_float32, rounds_up;
} nnc_axis_sampling;

// Operands: a dense target [planes, rows, columns], a source like it with `source_rows`, a band
// for each row of the target, and the weights. An item is a patch of one plane.
typedef struct {
    nnc_items items;
    int64_t rows, source_rows, columns;
    int64_t patch_rows, patch_columns;
} nnc_resample;

// One axis of every roi. Operands: the bands [rois, cells] and double weights [rois, cells, size]
// to write, and the rois as doubles.
typedef struct {
    nnc_items items;
    int64_t size, cells, corner; // `corner` is the column of the rois' lower bound
    double scale, sampling_ratio;
    bool aligned;
} nnc_roi_axis;

// Operands: the image and the cells, both dense with channels last, the rois as doubles, then
// the bands and weights of the height, and those of the width.
typedef struct {
    nnc_items items;
    int64_t rois, height, width, cells_down, cells_across;
    int64_t channels, run; // an item takes a run of channels
} nnc_roi_align;
