// Resizing, as products with band matrices. Each sum is computed by one item, so its order is
// fixed.

// A row of a matrix: columns `first` onwards have the `count` weights that start at `offset`.
typedef struct {
    int64_t first, count, offset;
} band;

INLINE double clamped_position(double position, int64_t size) {
    if (position < 0) return 0;
    return position > (double)(size - 1) ? (double)(size - 1) : position;
}

// A triangle, or Keys's cubic.
INLINE double filter_at(const nnc_axis_sampling *axis, double distance) {
    double d = fabs(distance) * axis->squeeze, a = axis->cubic_a;
    if (!axis->is_cubic) return 1 - d;
    return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : a * (d - 1) * (d - 2) * (d - 2);
}

// Returns the weight of one input. An input at the edge also takes the weights of the taps outside
// the image.
INLINE double weight_of(const nnc_axis_sampling *axis, double position, int64_t input, int64_t low,
                        int64_t high) {
    if (axis->excludes_outside || input > 0) low = input;
    if (axis->excludes_outside || input < axis->inputs - 1) high = input;
    double weight = 0;
    for (int64_t tap = low; tap <= high; tap++) weight += filter_at(axis, (double)tap - position);
    return weight;
}

// An input exactly at the radius has a weight of 0. It is left out, so that it cannot spread a NaN.
ITEM_KERNEL(bands_of_outputs, nnc_axis_sampling) {
    double position = ((double)item * arguments->step + arguments->shift) / arguments->divisor;
    if (arguments->in_float32) position = (double)(float)position + arguments->offset;
    if (arguments->rounds_up) position = ceil(position);
    int64_t low = (int64_t)floor(position - arguments->radius) + (arguments->radius > 0);
    int64_t high = arguments->radius > 0 ? (int64_t)ceil(position + arguments->radius) - 1 : low;
    int64_t first = (int64_t)clamped_position((double)low, arguments->inputs);
    int64_t last = (int64_t)clamped_position((double)high, arguments->inputs);
    band row = {first, last - first + 1, item * arguments->taps};
    ((band *)operands[0])[item] = row;
    real *weights = (real *)operands[1] + row.offset;
    weights[0] = 1;
    if (row.count == 1) return;
    double total = 0;
    for (int64_t i = first; i <= last; i++) total += weight_of(arguments, position, i, low, high);
    for (int64_t i = first; i <= last; i++)
        weights[i - first] = (real)(weight_of(arguments, position, i, low, high) / total);
}

// The transposed matrix. Inputs that are `taps` apart share no output, and so share a row of
// weights.
ITEM_KERNEL(bands_of_inputs, nnc_axis_sampling) {
    const band *readers = (band *)operands[0];
    int64_t first = 0, outputs = arguments->outputs;
    for (int64_t high = outputs; first < high;) {
        int64_t middle = (first + high) / 2;
        if (readers[middle].first + readers[middle].count > item)
            high = middle;
        else
            first = middle + 1;
    }
    band row = {first, 0, item % arguments->taps * outputs + first};
    for (; first + row.count < outputs && readers[first + row.count].first <= item; row.count++) {
        band reader = readers[first + row.count];
        ((real *)operands[3])[row.offset + row.count] =
            ((real *)operands[1])[reader.offset + item - reader.first];
    }
    ((band *)operands[2])[item] = row;
}

INLINE void add_scaled(real *__restrict__ to, const real *from, real weight, int64_t length) {
    for (int64_t c = 0; c < length; c++) to[c] += weight * from[c];
}

// The weighted sum of `count` runs that lie `stride` apart.
INLINE void blend_runs(real *__restrict__ to, const real *from, int64_t stride, const real *weights,
                       int64_t count, int64_t length) {
    if (count >= 2)
        for (int64_t c = 0; c < length; c++)
            to[c] = weights[0] * from[c] + weights[1] * from[stride + c];
    else if (count == 1)
        for (int64_t c = 0; c < length; c++) to[c] = weights[0] * from[c];
    else
        for (int64_t c = 0; c < length; c++) to[c] = 0;
    for (int64_t k = 2; k < count; k++) add_scaled(to, from + k * stride, weights[k], length);
}

INLINE void blend_rows(real *to, const real *from, const band *bands, const real *weights,
                       int64_t rows, int64_t columns, int64_t length) {
    for (int64_t r = 0; r < rows; r++)
        blend_runs(to + r * columns, from + bands[r].first * columns, columns,
                   weights + bands[r].offset, bands[r].count, length);
}

ITEM_KERNEL(resample, nnc_resample) {
    int64_t rows = arguments->rows, columns = arguments->columns;
    int64_t across = ceil_div(columns, arguments->patch_columns);
    int64_t down = ceil_div(rows, arguments->patch_rows), plane = item / across / down;
    int64_t row = item / across % down * arguments->patch_rows;
    int64_t column = item % across * arguments->patch_columns;
    real *to = (real *)operands[0] + (plane * rows + row) * columns + column;
    const real *from = (real *)operands[1] + plane * arguments->source_rows * columns + column;
    const band *bands = (band *)operands[2] + row;
    const real *weights = (real *)operands[3];
    int64_t height = min64(arguments->patch_rows, rows - row);
    if (columns == 1) // as constants, which makes the loops along a row vanish
        blend_rows(to, from, bands, weights, height, 1, 1);
    else
        blend_rows(to, from, bands, weights, height, columns,
                   min64(arguments->patch_columns, columns - column));
}
