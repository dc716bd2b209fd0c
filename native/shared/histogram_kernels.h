// Histograms. Each item counts its share of the values into cells of its own.

INLINE int64_t even_cell(const nnc_histogram *histogram, double x) {
    int64_t bins = histogram->cells - 3;
    if (x < histogram->min || x > histogram->max) return x < histogram->min ? 0 : bins + 1;
    double bin = (x - histogram->min) * (double)bins / (histogram->max - histogram->min);
    return bin < (double)bins ? 1 + (int64_t)bin : bins;
}

INLINE int64_t cell_between(const double *edges, int64_t count, double x) {
    const double *below = edges;
    for (int64_t left = count; left > 1; left -= left / 2)
        below += below[left / 2] <= x ? left / 2 : 0;
    return below - edges + (*below <= x) - (x == edges[count - 1]);
}

INLINE int64_t log_cell(const nnc_histogram *histogram, double x) {
    int64_t middle = histogram->cells / 2 - 1;
    double steps = ceil(log(fabs(x) / histogram->min) / histogram->log_rate);
    int64_t distance = steps < 0 ? 0 : steps < (double)middle ? (int64_t)steps : middle;
    return x < 0 ? middle - distance : middle + distance;
}

INLINE int64_t cell_of(const nnc_histogram *histogram, const double *edges, double x) {
    if (isnan(x)) return histogram->cells - 1;
    if (edges) return cell_between(edges, histogram->cells - 2, x);
    return histogram->log_rate ? log_cell(histogram, x) : even_cell(histogram, x);
}

ITEM_KERNEL(count_values, nnc_histogram) {
    int64_t *counts = (int64_t *)operands[0] + item * arguments->cells, run = arguments->run;
    const real *values = (real *)operands[1];
    for (int64_t cell = 0; cell < arguments->cells; cell++) counts[cell] = 0;
    for (int64_t first = item * run; first < arguments->size; first += arguments->items.count * run)
        for (int64_t i = first, end = min64(first + run, arguments->size); i < end; i++)
            counts[cell_of(arguments, (double *)operands[2], values[i])]++;
}

// Writes 1 where the next edge is greater, and otherwise the step to it.
ITEM_KERNEL(find_rises, nnc_bare_items) {
    (void)arguments;
    const real *edge = (real *)operands[1] + item;
    ((real *)operands[0])[item] = edge[1] > edge[0] ? 1 : edge[1] - edge[0];
}
