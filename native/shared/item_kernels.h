// Work-item kernels: scalar code for one of many independent items, as in OpenCL. The CPU runs them
// as a parallel loop, and a GPU gives each item a thread.
//
// The includer supplies `real` and ITEM_KERNEL(name, type), whose body sees `arguments` of that
// type, `operands` and the number of its `item`. The type has a field `nnc_items items`, and is
// declared in item_arguments.h.

// Writes 0, 1, 2 and so on.
ITEM_KERNEL(number_columns, nnc_bare_items) {
    (void)arguments;
    ((real *)operands[0])[item] = (real)item;
}

INLINE bool is_not_a_number(real x) {
    real same = x;
    return x != same;
}

#include "shared/sort_kernels.h"

#ifndef NNC_REAL_F32
#include "shared/scan_kernels.h"
#endif

#ifdef NNC_REAL_F64
#include "shared/determinant_kernels.h"
#endif

#ifndef NNC_REAL_I64
#include "shared/compression_kernels.h"
#include "shared/fourier_kernels.h"
#include "shared/grid_kernels.h"
#include "shared/histogram_kernels.h"
#include "shared/optimizer_kernels.h"
#include "shared/pooling_kernels.h"
#include "shared/random_kernels.h"
#include "shared/resampling_kernels.h"
#include "shared/roi_kernels.h"
#endif
