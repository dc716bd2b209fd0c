// Sampling at the points of a grid. The taps of each point, which are the pixels that it reads and
// their weights, are listed once and then serve all channels.

enum { MOST_TAPS_OF_AXIS = 4 };

INLINE double grid_position(const nnc_grid_axis *axis, double coordinate) {
    if (!axis->is_normalized) return coordinate;
    if (axis->taps > 1) {
        double size = (double)axis->size;
        return axis->align_corners ? (coordinate + 1) / 2 * (size - 1)
                                   : ((coordinate + 1) * size - 1) / 2;
    }
    // The nearest pixel is chosen in float32, so that all dtypes break a tie in the same way.
    float shifted = (float)coordinate + 1, size = (float)axis->size;
    return axis->align_corners ? (double)(shifted / 2 * (size - 1))
                               : ((double)(shifted * size) - 1) / 2;
}

// The length after which a mirrored image repeats.
INLINE int64_t mirror_period(const nnc_grid_axis *axis) {
    return axis->size > 1 ? 2 * (axis->size - axis->align_corners) : 2;
}

// Returns the pixel that stands at `index` of the padded axis, or -1 where that holds zeros.
INLINE int64_t padded_pixel(const nnc_grid_axis *axis, int64_t index) {
    if (index >= 0 && index < axis->size) return index;
    if (axis->padding == NNC_PAD_ZEROS) return -1;
    if (axis->padding == NNC_PAD_BORDER) return index < 0 ? 0 : axis->size - 1;
    int64_t period = mirror_period(axis), place = (index % period + period) % period;
    if (axis->size == 1) return 0;
    return place < axis->size ? place : period - place - !axis->align_corners;
}

// The weight of a tap, or its derivative, for a point that lies `fraction` beyond a pixel.
INLINE double tap_weight(const nnc_grid_axis *axis, int64_t tap, double fraction) {
    if (axis->taps == 1) return !axis->differentiates;
    bool is_before = tap < axis->taps / 2;
    double d = fabs((double)(tap + 1 - axis->taps / 2) - fraction), a = -0.75;
    bool is_near = tap == 1 || tap == 2;
    if (!axis->differentiates) {
        if (axis->taps == 2) return 1 - d;
        return is_near ? ((a + 2) * d - (a + 3)) * d * d + 1 : a * (d - 1) * (d - 2) * (d - 2);
    }
    double slope = axis->taps == 2 ? -1
                   : is_near       ? (3 * (a + 2) * d - 2 * (a + 3)) * d
                                   : a * (d - 2) * (3 * d - 4);
    double stretch = axis->is_normalized ? (double)(axis->size - axis->align_corners) / 2 : 1;
    return (is_before ? slope : -slope) * stretch;
}

// Multiplies the taps that a point has from the earlier axes by those of one more axis.
ITEM_KERNEL(extend_taps, nnc_grid_axis) {
    int64_t points = arguments->items.count, *pixels = (int64_t *)operands[0] + item;
    real *weights = (real *)operands[1] + item;
    double position = grid_position(arguments, ((real *)operands[2])[item * arguments->rank]);
    // Far points are brought near the image, where their indices fit an integer. A period is even,
    // so this does not change how a tie rounds.
    double reach = (double)(arguments->size + MOST_TAPS_OF_AXIS);
    if (arguments->padding == NNC_PAD_REFLECTION)
        position = fmod(position, (double)mirror_period(arguments));
    else if (fabs(position) > reach)
        position = copysign(reach, position);
    bool is_lost = isnan(position);
    double whole = is_lost ? 0 : arguments->taps == 1 ? rint(position) : floor(position);
    int64_t first = (int64_t)whole - (arguments->taps - 1) / 2, earlier = arguments->earlier_taps;
    for (int64_t tap = arguments->taps - 1; tap >= 0; tap--) { // tap 0 overwrites the earlier ones
        int64_t pixel = is_lost ? 0 : padded_pixel(arguments, first + tap);
        double weight = is_lost ? position : tap_weight(arguments, tap, position - whole);
        for (int64_t old = 0; old < earlier; old++) {
            int64_t outer = pixels[old * points], to = (tap * earlier + old) * points;
            pixels[to] = outer < 0 || pixel < 0 ? -1 : outer * arguments->size + pixel;
            weights[to] = weights[old * points] * (real)weight;
        }
    }
}

// An item is a run of points of one plane.
ITEM_KERNEL(gather_taps, nnc_grid_taps) {
    int64_t points = arguments->points, runs = ceil_div(points, arguments->run);
    int64_t plane = item / runs, first = item % runs * arguments->run;
    int64_t length = min64(arguments->run, points - first);
    const real *image = (real *)operands[0] + plane * arguments->pixels;
    real *__restrict__ to = (real *)operands[1] + plane * points + first;
    for (int64_t p = 0; p < length; p++) to[p] = 0;
    for (int64_t tap = 0; tap < arguments->taps; tap++) {
        int64_t start = (tap * arguments->batch + plane / arguments->channels) * points + first;
        const int64_t *pixels = (int64_t *)operands[2] + start;
        const real *weights = (real *)operands[3] + start;
        for (int64_t p = 0; p < length; p++)
            to[p] += pixels[p] < 0 ? 0 : weights[p] * image[pixels[p]];
    }
}

// An item is a plane of the image, which must start as zeros.
ITEM_KERNEL(spread_taps, nnc_grid_taps) {
    int64_t points = arguments->points;
    real *image = (real *)operands[0] + item * arguments->pixels;
    const real *from = (real *)operands[1] + item * points;
    for (int64_t tap = 0; tap < arguments->taps; tap++) {
        int64_t start = (tap * arguments->batch + item / arguments->channels) * points;
        const int64_t *pixels = (int64_t *)operands[2] + start;
        const real *weights = (real *)operands[3] + start;
        for (int64_t p = 0; p < points; p++)
            if (pixels[p] >= 0) image[pixels[p]] += weights[p] * from[p];
    }
}
