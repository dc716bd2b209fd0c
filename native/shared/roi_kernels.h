// Pooling over regions of interest. RoIAlign uses the band matrices of resampling_kernels.h.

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

// The sums of this many channels stay in registers while a cell's pixels are added to them.
enum { ROI_BLOCK = 64 };

INLINE void pool_cell(const nnc_roi_align *job, char *const *operands, real *to, const real *corner,
                      band down, band across, int64_t length) {
    real sums[ROI_BLOCK];
    for (int64_t c = 0; c < length; c++) sums[c] = 0;
    for (int64_t h = 0; h < down.count; h++) {
        double row_weight = ((double *)operands[ROI_DOWN_WEIGHTS])[down.offset + h];
        const real *from = corner + h * job->width * job->channels;
        for (int64_t w = 0; row_weight && w < across.count; w++, from += job->channels) {
            double weight = ((double *)operands[ROI_ACROSS_WEIGHTS])[across.offset + w];
            if (weight) add_scaled(sums, from, (real)(row_weight * weight), length);
        }
    }
    for (int64_t c = 0; c < length; c++) to[c] = sums[c];
}

// An item is a run of channels of one cell.
ITEM_KERNEL(pool_rois, nnc_roi_align) {
    int64_t channels = arguments->channels, runs = ceil_div(channels, arguments->run);
    int64_t cell = item / runs, channel = item % runs * arguments->run;
    int64_t line = cell / arguments->cells_across, roi = line / arguments->cells_down;
    int64_t batch = (int64_t)((double *)operands[ROI_LIST])[roi * ROI_FIELDS];
    int64_t column = roi * arguments->cells_across + cell % arguments->cells_across;
    band down = ((band *)operands[ROI_DOWN])[line], across = ((band *)operands[ROI_ACROSS])[column];
    int64_t pixel = (batch * arguments->height + down.first) * arguments->width + across.first;
    const real *from = (real *)operands[ROI_IMAGE] + pixel * channels;
    real *to = (real *)operands[ROI_CELLS] + cell * channels;
    int64_t end = min64(channel + arguments->run, channels);
    for (; channel + ROI_BLOCK <= end; channel += ROI_BLOCK)
        pool_cell(arguments, operands, to + channel, from + channel, down, across, ROI_BLOCK);
    if (channel < end)
        pool_cell(arguments, operands, to + channel, from + channel, down, across, end - channel);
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

// What a cell of `roi_pool` reads on one axis: `count` whole pixels from `start` on, or else two
// taps for each of the samples at `start + i · step`.
typedef struct {
    double start, step;
    int64_t count, size;
} cell_span;

INLINE cell_span span_of_cell(const nnc_roi_pool *job, const double *bounds, int64_t cell,
                              int64_t cells, int64_t size) {
    cell_span span = {0, 0, 0, size};
    double low = bounds[0] * job->scale, high = bounds[2] * job->scale;
    if (!job->interpolates) {
        // Other libraries find these bounds in float32, which decides the pixels at a cell's edge.
        float first = roundf((float)low), length = roundf((float)high) - first + 1;
        float extent = fmaxf(length, 1) / (float)cells;
        double end = fmin((double)(first + ceilf((float)(cell + 1) * extent)), (double)size);
        span.start = fmax((double)(first + floorf((float)cell * extent)), 0.0);
        if (isfinite(length) && end > span.start) span.count = (int64_t)(end - span.start);
        return span;
    }
    double extent = (job->aligned || high - low > 1 ? high - low : 1) / (double)cells;
    double samples = job->sampling_ratio ? job->sampling_ratio : fmax(ceil(extent), 1.0);
    span.step = extent / samples;
    span.start = low - (job->aligned ? 0.5 : 0) + (double)cell * extent + span.step / 2;
    if (!isfinite(span.start)) return span;
    if (!job->sampling_ratio && samples > 1) {
        // A roi may be of any size, and one sample outside the image stands for all the others.
        double skipped = fmin(fmax(floor((-1 - span.start) / span.step) - 1, 0.0), samples - 1);
        span.start += skipped * span.step;
        samples = fmin(samples - skipped, (double)(2 * size + 8));
    }
    span.count = 2 * (int64_t)samples;
    return span;
}

// Returns the pixel of one tap, or -1 if its sample lies outside the image.
INLINE int64_t tap_of_cell(const nnc_roi_pool *job, cell_span span, int64_t tap, double *weight) {
    *weight = 1;
    if (!job->interpolates) return (int64_t)span.start + tap;
    double position = span.start + (double)(tap / 2) * span.step;
    if (position < -1 || position > (double)span.size) return -1;
    position = clamped_position(position, span.size);
    double fraction = position - floor(position);
    *weight = tap % 2 ? fraction : 1 - fraction;
    return min64((int64_t)position + tap % 2, span.size - 1);
}

// An item is one output. The first of equal maxima wins, and NaN wins over any number.
ITEM_KERNEL(pick_roi_maxima, nnc_roi_pool) {
    int64_t height = arguments->height, width = arguments->width;
    int64_t line = item / arguments->cells_across, plane = line / arguments->cells_down;
    const double *roi = (double *)operands[ROI_LIST] + plane / arguments->channels * ROI_FIELDS;
    int64_t source = (int64_t)roi[0] * arguments->channels + plane % arguments->channels;
    cell_span down = span_of_cell(arguments, roi + 2, line % arguments->cells_down,
                                  arguments->cells_down, height);
    cell_span across = span_of_cell(arguments, roi + 1, item % arguments->cells_across,
                                    arguments->cells_across, width);
    int64_t winner = -1;
    double greatest = 0, its_weight = 0, row_weight, column_weight;
    for (int64_t h = 0; h < down.count; h++) {
        int64_t row = tap_of_cell(arguments, down, h, &row_weight);
        for (int64_t w = 0; w < across.count; w++) {
            int64_t column = tap_of_cell(arguments, across, w, &column_weight);
            double weight = row < 0 || column < 0 ? 0 : row_weight * column_weight;
            int64_t place = weight ? (source * height + row) * width + column : -1;
            double value = weight ? weight * ((real *)operands[ROI_IMAGE])[place] : 0;
            if (h + w == 0 || (!(value <= greatest) && !isnan(greatest)))
                greatest = value, winner = place, its_weight = weight;
        }
    }
    if (arguments->lists_winners) {
        ((int64_t *)operands[ROI_CELLS])[item] = winner + 1;
        ((double *)operands[ROI_LIST + 1])[item] = its_weight;
    } else {
        ((real *)operands[ROI_CELLS])[item] = (real)greatest;
    }
}
