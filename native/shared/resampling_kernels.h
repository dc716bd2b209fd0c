// Resizing and RoIAlign, as products with band matrices. Each sum is computed by one item, so its
// order is fixed.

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

enum { ROI_FIELDS = 5 };
enum { ROI_IMAGE, ROI_CELLS, ROI_LIST, ROI_DOWN, ROI_DOWN_WEIGHTS, ROI_ACROSS, ROI_ACROSS_WEIGHTS };

// Bilinear sampling on a grid is separable, so each axis gets its weights independently.
ITEM_KERNEL(weigh_roi_cells, nnc_roi_axis) {
    int64_t size = arguments->size;
    const double *roi = (double *)operands[2] + item / arguments->cells * ROI_FIELDS;
    double low = roi[arguments->corner] * arguments->scale;
    double length = roi[arguments->corner + 2] * arguments->scale - low;
    double extent = (arguments->aligned || length > 1 ? length : 1) / (double)arguments->cells;
    double start =
        low - (arguments->aligned ? 0.5 : 0) + (double)(item % arguments->cells) * extent;
    band *cell = (band *)operands[0] + item;
    cell->first = cell->count = cell->offset = 0;
    if (!isfinite(start + extent)) return;

    int64_t first = (int64_t)clamped_position(fmin(start, start + extent), size);
    int64_t last = (int64_t)ceil(clamped_position(fmax(start, start + extent), size));
    cell->first = first, cell->count = last - first + 1, cell->offset = item * size;
    double *weights = (double *)operands[1] + cell->offset;
    for (int64_t i = 0; i < cell->count; i++) weights[i] = 0;

    // Only the samples near the image are visited, since a roi may be of any size.
    double samples =
        arguments->sampling_ratio ? arguments->sampling_ratio : fmax(ceil(extent), 1.0);
    double step = extent / samples, entry = step > 0 ? -1 : (double)size;
    double skipped = step ? fmax(floor((entry - start) / step - 0.5), 0.0) : 0;
    double visited = fmin(samples - skipped, (double)(size + 1) / fabs(step) + 3);
    for (double s = 0; s < visited; s++) {
        double position = start + (skipped + s + 0.5) * step;
        if (position < -1 || position > (double)size) continue;
        position = clamped_position(position - (double)first, cell->count);
        double fraction = position - floor(position);
        weights[(int64_t)position] += (1 - fraction) / samples;
        if (fraction > 0) weights[(int64_t)position + 1] += fraction / samples;
    }
}

// An item is a run of channels of one cell.
ITEM_KERNEL(pool_rois, nnc_roi_align) {
    int64_t channels = arguments->channels, runs = ceil_div(channels, arguments->run);
    int64_t cell = item / runs, channel = item % runs * arguments->run;
    int64_t line = cell / arguments->cells_across, roi = line / arguments->cells_down;
    int64_t batch = (int64_t)((double *)operands[ROI_LIST])[roi * ROI_FIELDS];
    band down = ((band *)operands[ROI_DOWN])[line];
    band across =
        ((band *)
             operands[ROI_ACROSS])[roi * arguments->cells_across + cell % arguments->cells_across];
    real *to = (real *)operands[ROI_CELLS] + cell * channels + channel;
    int64_t length = min64(arguments->run, channels - channel);
    for (int64_t c = 0; c < length; c++) to[c] = 0;
    for (int64_t h = 0; h < down.count; h++) {
        double row_weight = ((double *)operands[ROI_DOWN_WEIGHTS])[down.offset + h];
        int64_t pixel = (batch * arguments->height + down.first + h) * arguments->width;
        const real *from =
            (real *)operands[ROI_IMAGE] + (pixel + across.first) * channels + channel;
        for (int64_t w = 0; row_weight && w < across.count; w++) {
            double weight = ((double *)operands[ROI_ACROSS_WEIGHTS])[across.offset + w];
            if (weight) add_scaled(to, from + w * channels, (real)(row_weight * weight), length);
        }
    }
}

// Adds the gradients of one line of a roi's cells to a row of the image.
INLINE void spread_cells(const nnc_roi_align *job, char *const *operands, int64_t line, real *row,
                         double row_weight, int64_t channel) {
    int64_t channels = job->channels, length = min64(job->run, channels - channel);
    const band *across = (band *)operands[ROI_ACROSS] + line / job->cells_down * job->cells_across;
    const real *from = (real *)operands[ROI_CELLS] + line * job->cells_across * channels + channel;
    for (int64_t cell = 0; cell < job->cells_across; cell++, across++, from += channels) {
        for (int64_t w = 0; w < across->count; w++) {
            double weight = ((double *)operands[ROI_ACROSS_WEIGHTS])[across->offset + w];
            real *to = row + (across->first + w) * channels + channel;
            if (weight) add_scaled(to, from, (real)(row_weight * weight), length);
        }
    }
}

// An item is a run of channels of one row of the image, which must start as zeros.
ITEM_KERNEL(spread_rois, nnc_roi_align) {
    int64_t runs = ceil_div(arguments->channels, arguments->run), row = item / runs;
    int64_t batch = row / arguments->height, h = row % arguments->height;
    real *to = (real *)operands[ROI_IMAGE] + row * arguments->width * arguments->channels;
    for (int64_t roi = 0; roi < arguments->rois; roi++) {
        if ((int64_t)((double *)operands[ROI_LIST])[roi * ROI_FIELDS] != batch) continue;
        int64_t end = (roi + 1) * arguments->cells_down;
        for (int64_t line = roi * arguments->cells_down; line < end; line++) {
            band down = ((band *)operands[ROI_DOWN])[line];
            if (h < down.first || h >= down.first + down.count) continue;
            double weight = ((double *)operands[ROI_DOWN_WEIGHTS])[down.offset + h - down.first];
            if (weight)
                spread_cells(arguments, operands, line, to, weight, item % runs * arguments->run);
        }
    }
}
