// Softmax and the normalisations, as a few passes over a row. Only the first pass reads from
// memory, and the others find the row in the cache.
//
// The includer supplies ROW_KERNEL(name), whose body sees a row `r`; a `span` of a row, with
// `fetch`, `put`, `prefetch_ahead` and `prefetch_next_row`; the loops `sweep`, `sum_along`,
// `row_maximum` and `leading_sum`; and for their results, `put_sum` and `as_number`.

INLINE vec fetch_or(const real *data, span at, vec absent) {
    return data ? fetch(data, at) : absent;
}

INLINE void take_exponentials(const row *r, span at, vec *terms) {
    prefetch_next_row(r, SOURCE, at);
    prefetch_next_row(r, RESULT, at);
    terms[0] = exp_nonpositive(fetch(r->data[SOURCE], at) - r->centre);
    put(r->data[RESULT], at, terms[0]);
}

INLINE void scale_exponentials(const row *r, span at, vec *terms) {
    (void)terms;
    put(r->data[RESULT], at, fetch(r->data[RESULT], at) * r->factor);
}

ROW_KERNEL(softmax_rows) {
    vec total;
    r->centre = row_maximum(r);
    sum_along(r, take_exponentials, 1, &total);
    r->factor = 1 / total;
    sweep(r, scale_exponentials);
}

// A maximum contributes exp(0) = 1, which would swamp a small remainder, so maxima are counted
// separately.
INLINE void take_exponentials_below_max(const row *r, span at, vec *terms) {
    prefetch_next_row(r, SOURCE, at);
    vec x = fetch(r->data[SOURCE], at);
    terms[0] = choose(x == r->centre, splat(0), exponential(x - r->centre));
    terms[1] = choose(x == r->centre, splat(1), splat(0));
}

INLINE void put_log_probabilities(const row *r, span at, vec *terms) {
    (void)terms;
    prefetch_ahead(r, RESULT, at);
    put(r->data[RESULT], at, fetch(r->data[SOURCE], at) - r->centre - r->offset);
}

ROW_KERNEL(log_softmax_rows) {
    vec sums[2];
    r->centre = row_maximum(r);
    sum_along(r, take_exponentials_below_max, 2, sums);
    // An infinite maximum makes every result NaN, as it does in softmax.
    r->offset = logarithm_1p(sums[0] + (sums[1] - 1)) + 0 * r->centre;
    sweep(r, put_log_probabilities);
}

// The source of softmax's gradient is y.
INLINE void weigh_gradients(const row *r, span at, vec *terms) {
    prefetch_ahead(r, SOURCE, at);
    prefetch_ahead(r, DY, at);
    terms[0] = fetch(r->data[DY], at) * fetch(r->data[SOURCE], at);
}

INLINE void put_softmax_gradient(const row *r, span at, vec *terms) {
    (void)terms;
    prefetch_ahead(r, RESULT, at);
    put(r->data[RESULT], at, fetch(r->data[SOURCE], at) * (fetch(r->data[DY], at) - r->dy_mean));
}

ROW_KERNEL(softmax_gradient_rows) {
    vec weighted;
    sum_along(r, weigh_gradients, 1, &weighted);
    r->dy_mean = weighted;
    sweep(r, put_softmax_gradient);
}

enum { DEVIATIONS, SQUARES, GRADIENTS, PRODUCTS };

INLINE vec deviation(const row *r, span at) {
    return multiply_add(fetch(r->data[SOURCE], at), r->prescale, -r->centre);
}

INLINE void take_moments(const row *r, span at, vec *terms) {
    prefetch_ahead(r, SOURCE, at);
    terms[DEVIATIONS] = deviation(r, at);
    terms[SQUARES] = terms[DEVIATIONS] * terms[DEVIATIONS];
}

INLINE void take_moments_and_gradients(const row *r, span at, vec *terms) {
    take_moments(r, at, terms);
    prefetch_ahead(r, DY, at);
    terms[GRADIENTS] = fetch(r->data[DY], at) * fetch_or(r->data[SCALE], at, r->scale);
    terms[PRODUCTS] = terms[GRADIENTS] * terms[DEVIATIONS];
}

// Finds the row's mean and variance by the shifted-data algorithm, and the means of the `count`
// terms that `moments` takes about the centre. One pass is usually enough. It is repeated with
// scaled values if the squares overflow or underflow, and with a better centre if the first
// estimate was far off.
INLINE void find_statistics(row *r, pass *moments, int count, vec *means) {
    const real far = (real)(REAL_BYTES == 4 ? 0x1p90 : 0x1p700);
    bool centres = r->arguments->centres, has_moved = false;
    real share = 1 / (real)r->length, prescale = 1, epsilon = (real)r->arguments->epsilon;
    real centre = centres ? as_number(leading_sum(r)) / LEADING_ELEMENTS : 0, residue, variance;
    for (;;) {
        r->centre = splat(centre), r->prescale = splat(prescale);
        sum_along(r, moments, count, means);
        UNROLLED
            for (int i = 0; i < count; i++) means[i] *= share;
        real square = as_number(means[SQUARES]);
        residue = centres ? as_number(means[DEVIATIONS]) : 0;
        variance = square - residue * residue;
        bool overflows = !(square < (real)INFINITY), underflows = square + epsilon < 1 / far;
        if (prescale == 1 && (overflows || underflows)) {
            prescale = overflows ? 1 / far : far, has_moved = false;
            centre = centres ? r->data[SOURCE][0] * prescale : 0;
        } else if (!has_moved && 2 * residue * residue > variance) {
            centre += residue, has_moved = true;
        } else {
            break;
        }
    }
    // If the row was scaled down, epsilon·prescale² would underflow, so a variance of 0 takes the
    // root first.
    real spread = variance <= 0 ? (real)sqrt(epsilon) * prescale
                                : (real)sqrt(variance + epsilon * prescale * prescale);
    r->factor = splat(1 / spread);
    r->offset = -residue * r->factor;
}

INLINE vec normalised(const row *r, span at) {
    return multiply_add(deviation(r, at), r->factor, r->offset);
}

INLINE void put_normalised(const row *r, span at, vec *terms) {
    (void)terms;
    prefetch_ahead(r, RESULT, at);
    vec scale = fetch_or(r->data[SCALE], at, r->scale), bias = fetch_or(r->data[BIAS], at, r->bias);
    put(r->data[RESULT], at, multiply_add(normalised(r, at), scale, bias));
}

ROW_KERNEL(norm_rows) {
    vec means[MAX_SUMS];
    find_statistics(r, take_moments, 2, means);
    sweep(r, put_normalised);
}

INLINE void add_to_part(const row *r, int operand, span at, vec term) {
    real *sums = r->data[operand];
    if (sums) put(sums, at, r->opens_part ? term : fetch(sums, at) + term);
}

INLINE void put_norm_gradients(const row *r, span at, vec *terms) {
    (void)terms;
    vec dy = fetch(r->data[DY], at), unit = normalised(r, at);
    add_to_part(r, DSCALE, at, dy * unit);
    add_to_part(r, DBIAS, at, dy);
    if (!r->data[RESULT]) return;
    prefetch_ahead(r, RESULT, at);
    vec gradient = dy * fetch_or(r->data[SCALE], at, r->scale);
    put(r->data[RESULT], at,
        r->factor * r->prescale * (gradient - r->dy_mean - unit * r->dy_slope));
}

ROW_KERNEL(norm_gradient_rows) {
    vec means[MAX_SUMS];
    find_statistics(r, take_moments_and_gradients, 4, means);
    if (r->arguments->centres) r->dy_mean = means[GRADIENTS];
    r->dy_slope = means[PRODUCTS] * r->factor + r->dy_mean * r->offset;
    sweep(r, put_norm_gradients);
}

ROW_KERNEL(channel_norm_rows) {
    vec means[MAX_SUMS];
    find_statistics(r, take_moments, 2, means);
    for (int64_t channel = 0; channel < r->arguments->channels; channel++) {
        row run = channel_of(r, channel);
        sweep(&run, put_normalised);
    }
}

INLINE void take_affine_gradients(const row *r, span at, vec *terms) {
    prefetch_ahead(r, DY, at);
    terms[1] = fetch(r->data[DY], at);
    terms[0] = terms[1] * normalised(r, at);
}

// Every row has partial sums of its own, one for each channel.
ROW_KERNEL(channel_norm_gradient_rows) {
    vec sums[MAX_SUMS];
    find_statistics(r, take_moments, 2, sums);
    compensated_sum dy_mean = {splat(0), splat(0)}, dy_slope = dy_mean;
    for (int64_t channel = 0; channel < r->arguments->channels; channel++) {
        row run = channel_of(r, channel);
        sum_along(&run, take_affine_gradients, 2, sums);
        UNROLLED
            for (int i = 0; i < 2; i++)
                if (r->data[DSCALE + i]) put_sum(&run, r->data[DSCALE + i] + channel, sums[i]);
        dy_slope = compensated_add(dy_slope, run.scale * sums[0]);
        dy_mean = compensated_add(dy_mean, run.scale * sums[1]);
    }
    r->dy_mean = compensated_value(dy_mean) / (real)r->length;
    r->dy_slope = compensated_value(dy_slope) / (real)r->length;
    for (int64_t channel = 0; r->data[RESULT] && channel < r->arguments->channels; channel++) {
        row run = channel_of(r, channel);
        sweep(&run, put_norm_gradients);
    }
}
