// Hyperbolic functions, their inverses and their gradients. They are written in terms of expm1 and
// log1p, so that nothing cancels near 0. Each is within 5 units in the last place.

FORMULA(expm1, 1, vec x) {
    vec near = exponential_m1(minimum(x, splat(1)));
    return choose(x == 0, x, choose(x > 1, exponential(x) - 1, near));
}

FORMULA(expm1_gradient, 2, vec dy, vec x) { return dy * exponential(x); }

FORMULA(log1p, 1, vec x) { return logarithm_1p(x); }

FORMULA(log1p_gradient, 2, vec dy, vec x) { return dy / (1 + x); }

// Replaces the lanes of `near` in which e^size is about to overflow by e^size/2, which need not.
INLINE vec or_half_exponential(vec near, vec size) {
    mask is_far = size > (REAL_BYTES == 4 ? 88 : 709);
    if (!any_lane(is_far)) return near;
    vec root = exponential(size / 2);
    return choose(is_far, root / 2 * root, near);
}

FORMULA(sinh, 1, vec x) {
    vec size = magnitude(x), excess = formula_expm1(size);
    return with_sign_of(or_half_exponential((excess + excess / (excess + 1)) / 2, size), x);
}

FORMULA(cosh, 1, vec x) {
    vec size = magnitude(x), growth = exponential(size);
    return or_half_exponential((growth + 1 / growth) / 2, size);
}

FORMULA(sinh_gradient, 2, vec dy, vec x) { return dy * formula_cosh(x); }

FORMULA(cosh_gradient, 2, vec dy, vec x) { return dy * formula_sinh(x); }

// True where x² ± 1 rounds to x², which may then overflow.
INLINE mask dwarfs_one(vec x) { return x > (real)0x1p28; }

// log(1 + excess), or log(2·size) where `size` dwarfs 1.
INLINE vec area(vec excess, vec size) {
    mask is_far = dwarfs_one(size);
    return logarithm_1p(choose(is_far, size - 1, excess)) +
           choose(is_far, splat((real)M_LN2), splat(0));
}

FORMULA(asinh, 1, vec x) {
    vec size = magnitude(x), square = x * x;
    return with_sign_of(area(size + square / (1 + square_root(1 + square)), size), x);
}

FORMULA(asinh_gradient, 2, vec dy, vec x) {
    return dy / choose(dwarfs_one(magnitude(x)), magnitude(x), square_root(1 + x * x));
}

FORMULA(acosh, 1, vec x) {
    return choose(x < 1, splat(NAN), area(x - 1 + square_root((x - 1) * (x + 1)), x));
}

FORMULA(acosh_gradient, 2, vec dy, vec x) { return dy / (square_root(x - 1) * square_root(x + 1)); }

FORMULA(atanh, 1, vec x) {
    vec size = magnitude(x);
    return with_sign_of(logarithm_1p(2 * size / (1 - size)) / 2, x);
}

FORMULA(atanh_gradient, 2, vec dy, vec x) { return dy / ((1 - x) * (1 + x)); }
