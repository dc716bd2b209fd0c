// The helpers that the shared formulas call, for a `vec` that is a single number.
#pragma once
#include "cuda/kernel.cuh"

typedef real vec;
typedef bool mask;

INLINE vec splat(real value) { return value; }

INLINE vec choose(mask condition, vec yes, vec no) { return condition ? yes : no; }

INLINE mask is_nan(vec x) {
    vec same = x;
    return x != same;
}

// `maximum` and `minimum` propagate NaN, so `is_tied` counts a NaN as equal to the extreme.
INLINE vec maximum(vec a, vec b) { return is_nan(b) || b > a ? b : a; }

INLINE vec minimum(vec a, vec b) { return is_nan(b) || b < a ? b : a; }

INLINE mask is_tied(vec x, vec extreme) { return x == extreme || is_nan(x); }

INLINE bool any_lane(mask condition) { return condition; }

#ifndef NNC_REAL_I64
INLINE vec multiply_add(vec a, vec b, vec c) { return fma(a, b, c); }

INLINE vec magnitude(vec x) { return fabs(x); }

INLINE vec square_root(vec x) { return sqrt(x); }

INLINE vec exponential(vec x) { return exp(x); }

INLINE vec exponential_m1(vec x) { return expm1(x); }

INLINE vec exp_nonpositive(vec x) { return exp(x); }

INLINE vec exp_nonpositive_above(vec x, real least) { return x < least ? 0 : exp(x); }

INLINE vec logarithm(vec x) { return log(x); }

INLINE vec logarithm_1p(vec x) { return log1p(x); }

INLINE vec hyperbolic_tangent(vec x) { return tanh(x); }

INLINE vec error_function(vec x) { return erf(x); }

INLINE vec with_sign_of(vec x, vec sign) { return copysign(x, sign); }

INLINE vec truncated_remainder(vec a, vec b) { return fmod(a, b); }

INLINE vec power(vec a, vec b) { return pow(a, b); }

INLINE vec sine(vec x) { return sin(x); }

INLINE vec cosine(vec x) { return cos(x); }

INLINE vec tangent(vec x) { return tan(x); }

INLINE vec arc_tangent(vec x) { return atan(x); }

INLINE vec arc_sine(vec x) { return asin(x); }

INLINE vec arc_cosine(vec x) { return acos(x); }

INLINE vec angle_of(vec y, vec x) { return atan2(y, x); }

INLINE vec gaussian(vec x) { return exp(x * x / -2); }

INLINE vec normal_distribution(vec x) {
    const real root = (real)-M_SQRT1_2;
    vec z = x * root, tail = erfc(z) / 2;
    // Correct for the rounding error of z, which the tail magnifies: it falls by a relative 2z for
    // each unit of z.
    return z > 1 && z < 30 ? tail * (1 - 2 * z * fma(x, root, -z)) : tail;
}
#endif
