// Element-wise formulas, written once for every device, instruction set and compute type.
//
// The includer supplies `vec`, which may be a vector or a single number, and its helpers. Masks
// may be combined with & and |. See preprocessor.h for FORMULA.

FORMULA(fill, 0, vec value) { return value; }

FORMULA(add, 2, vec a, vec b, vec alpha, vec beta) { return alpha * a + beta * b; }

FORMULA(mul, 2, vec a, vec b, vec alpha) { return alpha * a * b; }

FORMULA(scale, 1, vec x, vec alpha) { return alpha * x; }

FORMULA(affine, 1, vec x, vec alpha, vec beta) { return alpha * x + beta; }

FORMULA(ewsum, 2, vec a, vec b) { return a + b; }

FORMULA(ewprod, 2, vec a, vec b) { return a * b; }

FORMULA(min, 2, vec a, vec b) { return minimum(a, b); }

FORMULA(max, 2, vec a, vec b) { return maximum(a, b); }

FORMULA(clamp, 1, vec x, vec low, vec high) {
    return choose(x < low, low, choose(x > high, high, x));
}

FORMULA(equals_scalar, 1, vec x, vec value) { return choose(x == value, splat(1), splat(0)); }

FORMULA(masked_fill, 2, vec x, vec selected, vec value) { return choose(selected == 0, x, value); }

FORMULA(next_row, 1, vec row, vec last) { return minimum(row + 1, last); }

#include "shared/arithmetic_formulas.h"
#include "shared/logic_formulas.h"

#ifndef NNC_REAL_I64

#include "shared/activation_formulas.h"
#include "shared/hyperbolic_formulas.h"
#include "shared/product_formulas.h"

FORMULA(divide, 2, vec a, vec b) { return a / b; }

FORMULA(divide_by, 1, vec x, vec divisor) { return x / divisor; }

FORMULA(reciprocal, 1, vec x) { return 1 / x; }

FORMULA(divisor_gradient, 3, vec dy, vec b, vec y) { return -dy * (y / b); }

// A `sign` of -1 conjugates b.
FORMULA_OF_MANY(complex_product, 2, 4, vec a_real, vec a_imaginary, vec b_real, vec b_imaginary,
                vec sign) {
    results[0] = a_real * b_real - a_imaginary * (sign * b_imaginary);
    results[1] = a_imaginary * b_real + a_real * (sign * b_imaginary);
}

// Rotates a pair of features. Each has its own table entries, since trained tables may differ.
FORMULA_OF_MANY(rotated_pair, 2, 6, vec a, vec b, vec cos_a, vec cos_b, vec sin_a, vec sin_b) {
    results[0] = a * cos_a - b * sin_a;
    results[1] = b * cos_b + a * sin_b;
}

FORMULA(ewexp, 1, vec x) { return exponential(x); }

FORMULA(ewexp_gradient, 2, vec dy, vec y) { return dy * y; }

FORMULA(ewsqrt, 1, vec x) { return square_root(x); }

FORMULA(ewsqrt_gradient, 2, vec dy, vec y) { return dy / (2 * y); }

FORMULA(ewlog, 1, vec x) { return logarithm(x); }

FORMULA(ewlog_gradient, 2, vec dy, vec x) { return dy / x; }

FORMULA(max_gradient, 3, vec dy, vec own, vec other) {
    return choose(own < other, splat(0), choose(own == other, dy / 2, dy));
}

FORMULA(clamp_gradient, 2, vec dy, vec x, vec low, vec high) {
    return choose((low <= x) & (x <= high), dy, splat(0));
}

FORMULA(blend, 3, vec a, vec b, vec fraction) { return (1 - fraction) * a + fraction * b; }

FORMULA(shifted_exp, 2, vec x, vec shift) { return exponential(x - shift); }

FORMULA(softmax_gradient, 3, vec dy, vec y, vec weighted) { return y * (dy - weighted); }

// The code of x. Adding and subtracting the shifter rounds to a whole number, with ties to even.
FORMULA(quantize, 3, vec x, vec scale, vec zero, vec low, vec high) {
    const real shifter = REAL_BYTES == 4 ? 0x1.8p23 : 0x1.8p52;
    vec code = x / scale + shifter - shifter + zero;
    return choose(code > high, high, choose(code >= low, code, choose(code < low, low, splat(0))));
}

FORMULA(finite_or_zero, 1, vec x) { return choose(magnitude(x) < (real)INFINITY, x, splat(0)); }

// A maximum contributes exp(0) = 1, which would swamp a small remainder. So maxima are left out of
// the sum and counted, and log1p restores them.
FORMULA(exp_below_max, 2, vec x, vec row_max) {
    return choose(x == row_max, splat(0), exponential(x - row_max));
}

FORMULA(log_of_exp_sum, 2, vec rest, vec max_count) { return logarithm_1p(rest + (max_count - 1)); }

// Both terms have the same sign, so even a result near 0 is as accurate as the exponentials. An
// infinite sum makes every result NaN, as it does in softmax.
FORMULA(log_probability, 3, vec x, vec shift, vec excess) {
    return x - shift - (excess + 0 * excess);
}

FORMULA(log_softmax_gradient, 3, vec dy, vec y, vec total) { return dy - exponential(y) * total; }

FORMULA(logsumexp_gradient, 4, vec dy, vec x, vec shift, vec excess) {
    return dy * exponential(x - shift - excess);
}

FORMULA(times_power, 2, vec x, vec base, vec exponent) { return x * power(base, exponent); }

FORMULA(extreme_gradient, 3, vec share, vec x, vec y) {
    return choose(is_tied(x, y), share, splat(0));
}

FORMULA(norm2_gradient, 3, vec dy, vec x, vec y) { return choose(y == 0, splat(0), dy * (x / y)); }

// `nonzero` is the product of the factors that are not 0, and `zeros` counts the others.
FORMULA(prod_gradient, 4, vec dy, vec x, vec nonzero, vec zeros) {
    vec beside_zero = choose((zeros == 1) & (x == 0), nonzero, 0 * nonzero);
    return dy * choose(zeros == 0, nonzero / x, beside_zero);
}

FORMULA(centred_product, 3, vec x, vec mean, vec factor) { return (x - mean) * factor; }

FORMULA(std_factor, 2, vec dy, vec y, vec divisor) {
    return choose(y == 0, splat(0), dy / (y * divisor));
}

// From the sums of `count` deviations from `centre`, and of their squares.
FORMULA_OF_MANY(mean_and_variance, 2, 3, vec centre, vec deviations, vec squares, vec count,
                vec freedom) {
    vec shift = deviations / count, spread = maximum(squares - shift * deviations, splat(0));
    mask overflows = (squares == (real)INFINITY) & (magnitude(shift) < (real)INFINITY);
    results[0] = centre + shift;
    results[1] = choose(overflows, squares, spread) / freedom;
}

// Converts Σ(x - centre)·y to Σ(x - mean of x)·y.
FORMULA(recentred_products, 3, vec products, vec deviations, vec weights, vec count) {
    return choose(count == 0, products, products - deviations / count * weights);
}

FORMULA(inverse_deviation, 1, vec variance, vec epsilon) {
    return 1 / square_root(variance + epsilon);
}

FORMULA(normalize, 4, vec x, vec mean, vec factor, vec bias) { return (x - mean) * factor + bias; }

FORMULA(normalize_and_scale, 5, vec x, vec mean, vec factor, vec scale, vec bias) {
    return (x - mean) * factor * scale + bias;
}

// `dy_mean` is the mean of dy, and `dy_slope` its regression slope against x - mean.
FORMULA(normalize_gradient, 6, vec dy, vec x, vec mean, vec factor, vec dy_mean, vec dy_slope) {
    return factor * (dy - dy_mean - (x - mean) * dy_slope);
}

#ifdef NNC_REAL_F64
#include "shared/factor_formulas.h"
#endif

#include "shared/attention_formulas.h"
#include "shared/optimizer_formulas.h"
#include "shared/random_formulas.h"
#include "shared/recurrence_formulas.h"

#endif

#include "shared/loss_formulas.h"
