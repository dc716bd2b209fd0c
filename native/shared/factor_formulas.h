// The gradient of a product of many factors: each factor is divided out of the whole product.
//
// So that this works for every value, the product is kept as `mantissa`·SCALE_STEP^`exponent`,
// which cannot overflow or underflow, and zeros and infinities are counted instead of multiplied
// in. A NaN counts as one of each, since their product is NaN.

#define SCALE_STEP 0x1p700

// The power of SCALE_STEP that lies nearest to `x`: -1, 0 or 1.
INLINE vec scale_of(vec x) {
    return choose(magnitude(x) > 0x1p350, splat(1),
                  choose(magnitude(x) < 0x1p-350, splat(-1), splat(0)));
}

// `x` times SCALE_STEP, once, in the direction of `exponent`.
INLINE vec rescaled(vec x, vec exponent) {
    return x * choose(exponent > 0, splat(SCALE_STEP),
                      choose(exponent < 0, splat(1 / SCALE_STEP), splat(1)));
}

INLINE vec counts_as_zero(vec x) { return choose((x == 0) | is_nan(x), splat(1), splat(0)); }

INLINE vec counts_as_infinity(vec x) {
    return choose(magnitude(x) < splat(INFINITY), splat(0), splat(1));
}

// Replaces a zero, an infinity or a NaN, which is counted separately, by 1 with its sign.
INLINE vec finite_part(vec x) {
    return choose(counts_as_zero(x) + counts_as_infinity(x) > 0, with_sign_of(splat(1), x), x);
}

FORMULA_OF_MANY(with_factor, 4, 5, vec mantissa, vec exponent, vec zeros, vec infinities, vec x) {
    vec factor = finite_part(x), product = mantissa * rescaled(factor, -scale_of(factor));
    results[0] = rescaled(product, -scale_of(product));
    results[1] = exponent + scale_of(factor) + scale_of(product);
    results[2] = zeros + counts_as_zero(x);
    results[3] = infinities + counts_as_infinity(x);
}

FORMULA(without_factor, 5, vec mantissa, vec exponent, vec zeros, vec infinities, vec x) {
    vec factor = finite_part(x), rest = mantissa / rescaled(factor, -scale_of(factor));
    vec steps = exponent - scale_of(factor);
    // Three steps take any mantissa out of the range of a double.
    for (int step = 0; step < 3; step++)
        rest = rescaled(rest, choose(magnitude(steps) > (real)step, steps, splat(0)));
    mask has_zero = zeros > counts_as_zero(x), has_infinity = infinities > counts_as_infinity(x);
    vec counted = choose(has_zero, choose(has_infinity, splat(NAN), splat(0)), splat(INFINITY));
    return choose(has_zero | has_infinity, with_sign_of(counted, rest), rest);
}
