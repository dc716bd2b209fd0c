// The argument block of the kernels in rows.h.
#pragma once
#include "shared/arguments.h"

// Operands, all of the compute type and with adjacent elements along a row: the result, the source,
// dy, scale, bias, and partial sums of dscale and dbias.
typedef struct {
    nnc_loop_nest rows;
    int64_t length;
    int64_t channels; // the runs in a row that each have one scale and bias
    // The rows of a part are worked on one after another, and add to the same partial sums.
    int64_t rows_per_part, part_stride;
    double epsilon;
    bool centres;
} nnc_rows;
