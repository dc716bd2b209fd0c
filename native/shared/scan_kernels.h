// Scans: work that is serial along one axis, such as a cumulative sum or a scatter with a
// reduction. A line is all the elements along that axis at one index of the other axes. Each line
// belongs to one item, so its order is fixed.

enum { SCAN_TARGET, SCAN_SOURCE, SCAN_OFFSETS, SCAN_OPERANDS };

// Finds where the item's lines start, and returns how many it has.
INLINE int64_t locate_lines(const nnc_scan *scan, int64_t item, int64_t *starts) {
    int64_t first = item % scan->starts.axes[0].size * scan->run;
    for (int i = 0; i < SCAN_OPERANDS; i++) starts[i] = 0;
    for (int64_t a = 0; a < scan->starts.rank; a++) {
        const nnc_axis *axis = &scan->starts.axes[a];
        for (int i = 0; i < SCAN_OPERANDS; i++) starts[i] += item % axis->size * axis->strides[i];
        item /= axis->size;
    }
    return min64(scan->run, scan->across.size - first);
}

// The minimum and the maximum propagate NaN.
INLINE real updated(real old, real value, nnc_update update) {
    switch (update) {
    case NNC_ADD: return old + value;
    case NNC_MUL: return old * value;
    case NNC_MIN: return value < old || is_not_a_number(value) ? value : old;
    case NNC_MAX: return value > old || is_not_a_number(value) ? value : old;
    default: return value;
    }
}

// Steps along `width` lines together. With `totals` it writes cumulative sums. Without, it updates
// the target with the source at the offsets.
INLINE void scan_lines(const nnc_scan *scan, char *const *operands, const int64_t *starts,
                       int64_t width, nnc_dtype dtype, real *totals) {
    const int64_t *along = scan->along.strides, *across = scan->across.strides;
    char *const target = operands[SCAN_TARGET], *const source = operands[SCAN_SOURCE];
    const char *offsets = totals ? source : operands[SCAN_OFFSETS];
    for (int64_t step = 0; step < scan->along.size; step++) {
        for (int64_t f = 0; f < width; f++) {
            int64_t at[SCAN_OPERANDS];
            for (int i = 0; i < SCAN_OPERANDS; i++)
                at[i] = starts[i] + step * along[i] + f * across[i];
            char *to = target + at[SCAN_TARGET];
            real value = read_element(source + at[SCAN_SOURCE], dtype);
            if (totals) {
                write_element(to, dtype, scan->exclusive ? totals[f] : totals[f] + value);
                totals[f] += value;
            } else {
                to += *(const int64_t *)(offsets + at[SCAN_OFFSETS]) * size_of_dtype(dtype);
                write_element(to, dtype, updated(read_element(to, dtype), value, scan->update));
            }
        }
    }
}

// Passes the common dtypes and a width of 1 as constants, which removes their branches and a loop
// from each step.
INLINE void run_scan(const nnc_scan *scan, char *const *operands, int64_t item, real *totals) {
    int64_t starts[SCAN_OPERANDS], width = locate_lines(scan, item, starts);
    if (scan->dtype == REAL_DTYPE && width == 1)
        scan_lines(scan, operands, starts, 1, REAL_DTYPE, totals);
    else if (scan->dtype == NNC_FLOAT32 && width == 1)
        scan_lines(scan, operands, starts, 1, NNC_FLOAT32, totals);
    else if (scan->dtype == NNC_FLOAT32)
        scan_lines(scan, operands, starts, width, NNC_FLOAT32, totals);
    else
        scan_lines(scan, operands, starts, width, scan->dtype, totals);
}

ITEM_KERNEL(cumulative_sum, nnc_scan) {
    real totals[NNC_SCAN_LINES] = {0};
    run_scan(arguments, operands, item, totals);
}

// Where one index serves a whole row of adjacent elements, replacing that row is a plain copy.
INLINE void replace_rows(const nnc_scan *scan, char *const *operands, int64_t item, int64_t size) {
    int64_t at[SCAN_OPERANDS], width = locate_lines(scan, item, at);
    for (int64_t step = 0; step < scan->along.size; step++) {
        int64_t offset = *(const int64_t *)(operands[SCAN_OFFSETS] + at[SCAN_OFFSETS]);
        memcpy(operands[SCAN_TARGET] + at[SCAN_TARGET] + offset * size,
               operands[SCAN_SOURCE] + at[SCAN_SOURCE], width * size);
        for (int i = 0; i < SCAN_OPERANDS; i++) at[i] += scan->along.strides[i];
    }
}

ITEM_KERNEL(scatter_along_axis, nnc_scan) {
    const int64_t *across = arguments->across.strides, size = size_of_dtype(arguments->dtype);
    if (arguments->update == NNC_REPLACE && across[SCAN_OFFSETS] == 0 &&
        across[SCAN_TARGET] == size && across[SCAN_SOURCE] == size)
        replace_rows(arguments, operands, item, size);
    else
        run_scan(arguments, operands, item, NULL);
}

typedef real scan_step(real total, real value, real factor);

// Carries a total along each line, from `start`. The three operands have the compute type. The last
// gives each step a factor, and may repeat the source where the steps ignore that.
INLINE void accumulate(const nnc_scan *scan, char *const *operands, int64_t item, scan_step *step,
                       real start) {
    int64_t starts[SCAN_OPERANDS], width = locate_lines(scan, item, starts);
    real totals[NNC_SCAN_LINES];
    for (int64_t f = 0; f < width; f++) totals[f] = start;
    for (int64_t k = 0; k < scan->along.size; k++) {
        for (int64_t f = 0; f < width; f++) {
            real *at[SCAN_OPERANDS], before = totals[f];
            for (int i = 0; i < SCAN_OPERANDS; i++)
                at[i] = (real *)(operands[i] + starts[i] + k * scan->along.strides[i] +
                                 f * scan->across.strides[i]);
            totals[f] = step(before, *at[SCAN_SOURCE], *at[SCAN_OFFSETS]);
            *at[SCAN_TARGET] = scan->exclusive ? before : totals[f];
        }
    }
}

INLINE real product_step(real total, real value, real factor) {
    (void)factor;
    return total * value;
}

ITEM_KERNEL(cumulative_product, nnc_scan) {
    accumulate(arguments, operands, item, product_step, 1);
}

#ifndef NNC_REAL_I64

INLINE real logsumexp_step(real total, real value, real factor) {
    (void)factor;
    // Equal infinities have no difference.
    real gap = total == value ? 0 : fabs(total - value);
    return fmax(total, value) + log1p(exp(-gap));
}

ITEM_KERNEL(cumulative_logsumexp, nnc_scan) {
    accumulate(arguments, operands, item, logsumexp_step, -INFINITY);
}

INLINE real linear_step(real total, real value, real factor) { return factor * total + value; }

// The gradients of both scans above are such recurrences.
ITEM_KERNEL(linear_recurrence, nnc_scan) { accumulate(arguments, operands, item, linear_step, 0); }

#endif
