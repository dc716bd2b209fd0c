// Plain kernels for every device, each written for one of many independent items.
//
// The includer supplies `real` and ITEM_KERNEL(name, type), whose body sees `arguments` of that
// type, `operands` and the number of its `item`. The type has a field `nnc_items items`.

// Writes 0, 1, 2 and so on.
ITEM_KERNEL(number_columns, nnc_bare_items) {
    (void)arguments;
    ((real *)operands[0])[item] = (real)item;
}

INLINE bool is_not_a_number(real x) {
    real same = x;
    return x != same;
}

#include "shared/ranking_items.h"

#ifndef NNC_REAL_F32
#include "shared/fibre_items.h"
#endif

#ifndef NNC_REAL_I64
#include "shared/compression_items.h"
#include "shared/detection_items.h"
#include "shared/histogram_items.h"
#include "shared/optimizer_items.h"
#include "shared/pooling_items.h"
#include "shared/random_items.h"
#include "shared/resampling_items.h"
#endif
