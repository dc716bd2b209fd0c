// Vectorised elementary functions.
#pragma once
#include "cpu/vector.h"

// A maximum in one instruction. Unlike `maximum`, it returns b if either operand is NaN.
INLINE vec fast_max(vec a, vec b) {
#if VECTOR_BYTES > 16
    return X86(max)(a, b);
#else
    return choose(a > b, a, b);
#endif
}

#if REAL_BYTES == 4
// Taylor's series of this degree is within 6e-9 of e^r for |r| <= ln(2)/2.
enum { MANTISSA_BITS = 23, EXPONENT_BIAS = 127, EXP_DEGREE = 7 };
static const real EXP_IS_ZERO_BELOW = -104, EXP_IS_INFINITE_ABOVE = 89;
// This many terms after the first bring the series of a logarithm within a relative 2e-9.
enum { LOG_TERMS = 4 };
// This many bring the series of erf within a relative 2e-8, below ERF_SERIES_BELOW.
enum { ERF_TERMS = 7 };
// The minimax polynomial of 2^f for |f| <= 1/2 that is exact at 0, within a relative 1.1e-7.
static const real POWER_POLYNOMIAL[] = {0.00132647273, 0.00967151299, 0.0555073358,
                                        0.240222424,   0.693147004,   1};
// See normal_tail. Interpolated at Chebyshev's nodes for 0 <= x <= 14.5, to within 6e-8.
static const real TAIL_PIVOT = 3,
                  TAIL_POLYNOMIAL[] = {-0.000291022107, -0.000931665,  0.00109480195,
                                       0.00694834415,   -0.0104846479, -0.0472621548,
                                       0.230019818,     -0.509331913,  0.729083659};
#else
// The same constants for float64. The series of e^r is within 5e-18.
enum { MANTISSA_BITS = 52, EXPONENT_BIAS = 1023, EXP_DEGREE = 13 };
static const real EXP_IS_ZERO_BELOW = -746, EXP_IS_INFINITE_ABOVE = 710;
// The series of a logarithm is within 7e-19.
enum { LOG_TERMS = 10 };
// The series of erf is within 5e-18.
enum { ERF_TERMS = 14 };
// Taylor's series of 2^f, within 5e-18 for |f| <= 1/2.
static const real POWER_POLYNOMIAL[] = {1.3691488853904128e-12, 2.5678435993488206e-11,
                                        4.4455382718708116e-10, 7.054911620801123e-09,
                                        1.01780860092397e-07,   1.321548679014431e-06,
                                        1.5252733804059841e-05, 0.0001540353039338161,
                                        0.0013333558146428443,  0.009618129107628477,
                                        0.05550410866482158,    0.24022650695910072,
                                        0.6931471805599453,     1};
// For 0 <= x <= 39, to within 2e-17.
static const real TAIL_PIVOT = 5,
                  TAIL_POLYNOMIAL[] = {
                      2.2249387677164431e-09,  7.6304104178731823e-09,  -1.0618274174239376e-08,
                      -6.6675293392275712e-08, 4.3758415982855749e-08,  4.3443907263764586e-07,
                      -3.3749652035246319e-07, -2.7703209441469523e-06, 3.9811827415325771e-06,
                      1.6681703609772681e-05,  -4.9762853165030135e-05, -5.9375866167360709e-05,
                      0.00054489906269585204,  -0.00079786937489119338, -0.0029933767690944729,
                      0.020795066797569855,    -0.069118638706479815,   0.1650203661705007,
                      -0.31353315667129711,    0.49530561596997413,     -0.66538250289005674,
                      0.76919304975006297};
#endif

static const real ERF_SERIES_BELOW = 0.75;
// Cody-Waite range reduction: ln 2 in two parts. The first is short enough for its multiples to be
// exact.
static const real LN2_HEAD = 0x1.62ep-1, LN2_TAIL = (real)3.194618494530941723e-05;
// Adding this rounds to a whole number, and leaves it in the low bits.
static const real SHIFTER = (real)(3ll << (MANTISSA_BITS - 1));

// The coefficient of the highest power comes first.
INLINE vec polynomial(const real *coefficients, int count, vec x) {
    vec sum = splat(coefficients[0]);
    _Pragma("GCC unroll 32") for (int k = 1; k < count; k++) sum =
        multiply_add(sum, x, splat(coefficients[k]));
    return sum;
}

// The whole number nearest to x/ln 2, plus SHIFTER.
INLINE vec shifted_exponent(vec x) { return multiply_add(x, splat((real)M_LOG2E), splat(SHIFTER)); }

// Writes e^x as 2^n·(1 + result).
INLINE vec split_exponential(vec x, mask *n) {
    vec shifted = shifted_exponent(x), whole = shifted - SHIFTER;
    *n = (mask)shifted - (mask)splat(SHIFTER);
    vec r = multiply_add(whole, splat(-LN2_TAIL), multiply_add(whole, splat(-LN2_HEAD), x));

    double coefficient = 1;
    UNROLLED
        for (int k = 2; k <= EXP_DEGREE; k++) coefficient /= k;
    vec series = splat((real)coefficient);
    UNROLLED
        for (int k = EXP_DEGREE; k > 2; k--) {
            coefficient *= k;
            series = multiply_add(series, r, splat((real)coefficient));
        }
    return multiply_add(series, r * r, r);
}

INLINE vec power_of_two(mask n) { return (vec)((n + EXPONENT_BIAS) << MANTISSA_BITS); }

// Within 2 units in the last place.
INLINE vec exponential(vec x) {
#if VECTOR_BYTES == 64
    // The same steps as below. Masks and an instruction that scales by 2^n spare a third of them.
    mask n;
    __auto_type survives = JOIN(X86(cmp), _mask)(x, splat(EXP_IS_ZERO_BELOW), _CMP_NLT_UQ);
    x = X86(maskz_min)(survives, splat(EXP_IS_INFINITE_ABOVE), x);
    vec fraction = 1 + split_exponential(x, &n);
    return X86(maskz_scalef)(survives, fraction, shifted_exponent(x) - SHIFTER);
#else
    // Masked scores are common, and a product that underflows is slow on some processors.
    mask vanishes = x < EXP_IS_ZERO_BELOW, n;
    x = choose(x > EXP_IS_INFINITE_ABOVE, splat(EXP_IS_INFINITE_ABOVE), x);
    vec fraction = 1 + split_exponential(choose(vanishes, splat(0), x), &n);
    // In two steps, since 2^n alone may be out of range when the result is not.
    vec result = fraction * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
    return choose(vanishes, splat(0), result);
#endif
}

// As `exponential` for x <= 0, in fewer steps. Returns 0 where x is below `least`.
INLINE vec exp_nonpositive_above(vec x, real least) {
    mask n;
#if VECTOR_BYTES == 64
    __auto_type survives = JOIN(X86(cmp), _mask)(x, splat(least), _CMP_NLT_UQ);
    x = X86(maskz_mov)(survives, x);
    return X86(maskz_scalef)(survives, 1 + split_exponential(x, &n), shifted_exponent(x) - SHIFTER);
#else
    // 2^n alone may be subnormal.
    const int boost = least < -EXPONENT_BIAS / 2 ? MANTISSA_BITS + 8 : 0;
    mask vanishes = x < least;
    vec fraction = split_exponential((vec)((mask)x & ~vanishes), &n),
        scale = power_of_two(n + boost);
    return (vec)((mask)(multiply_add(fraction, scale, scale) * (1 / (real)(1ll << boost))) &
                 ~vanishes);
#endif
}

INLINE vec exp_nonpositive(vec x) { return exp_nonpositive_above(x, EXP_IS_ZERO_BELOW); }

// Within 4 units in the last place, near 0 too.
INLINE vec hyperbolic_tangent(vec x) {
    vec size = magnitude(x);
    mask n, sign = (mask)x ^ (mask)size;
    vec fraction = split_exponential(2 * choose(size > 20, splat(20), size), &n);
    vec scale = power_of_two(n), excess = multiply_add(scale, fraction, scale - 1);
    return (vec)((mask)(excess / (excess + 2)) | sign);
}

// Within 2 units in the last place.
INLINE vec logarithm(vec x) {
    const real subnormal_boost = (real)(1ll << MANTISSA_BITS);
    mask subnormal = (mask)x >> MANTISSA_BITS == 0;
    mask bits = (mask)choose(subnormal, x * subnormal_boost, x);
    // x = 2^n·(1 + f), with 1 + f between √½ and √2.
    mask n = (bits - (mask)splat((real)M_SQRT1_2)) >> MANTISSA_BITS;
    vec f = (vec)(bits - (n << MANTISSA_BITS)) - 1;
    vec whole = (vec)((mask)splat(SHIFTER) + n - (subnormal & MANTISSA_BITS)) - SHIFTER;

    // log(1 + f) = 2·(s + s³/3 + s⁵/5 + ...). Since 2s = f - s·f, the exact f can lead the sum.
    vec s = f / (2 + f), square = s * s, series = splat(0);
    UNROLLED
        for (int k = LOG_TERMS; k > 0; k--)
            series = multiply_add(series, square, splat((real)2 / (2 * k + 1)));
    vec rest = multiply_add(s, multiply_add(series, square, -f), whole * LN2_TAIL);
    vec result = multiply_add(whole, splat(LN2_HEAD), f + rest);

    vec special = choose(x == 0, splat(-INFINITY), choose(x < 0, splat(NAN), x));
    return choose((x > 0) & (x < (real)INFINITY), result, special);
}

// log(1 + x), within 2 units in the last place, near 0 too.
INLINE vec logarithm_1p(vec x) {
    // `lost` corrects, to first order, for the rounding error of the sum. It is NaN at -1 and at
    // infinity.
    vec sum = 1 + x, lost = (x - (sum - 1)) / sum;
    return choose(sum == 1, x, logarithm(sum) + choose(is_nan(lost), splat(0), lost));
}

// 2^x for x <= 0, in fewer steps than `exp_nonpositive_above`. Returns 0 where x is below `least`,
// which must be above the exponent of the subnormal numbers.
INLINE vec exp2_nonpositive_above(vec x, real least) {
#if VECTOR_BYTES == 64
    // One instruction finds the fraction, and an infinity has none.
    vec fraction = X86(reduce)(x, _MM_FROUND_NO_EXC);
#else
    const real shifter = SHIFTER + EXPONENT_BIAS;
    mask vanishes = x < least;
    vec kept = (vec)((mask)x & ~vanishes), shifted = kept + shifter;
    vec fraction = kept - (shifted - shifter);
#endif
    vec series = polynomial(POWER_POLYNOMIAL, sizeof POWER_POLYNOMIAL / sizeof(real), fraction);
#if VECTOR_BYTES == 64
    __auto_type survives = JOIN(X86(cmp), _mask)(x, splat(least), _CMP_NLT_UQ);
    return X86(maskz_scalef)(survives, series, x - fraction);
#else
    return series * (vec)((mask)shifted << MANTISSA_BITS & ~vanishes);
#endif
}

// e^(-x²/2). Rounding the exponent costs x² units in the last place, so it needs no more care.
// Far below 0, GELU is 2^-1.33 times this. It is 0 where GELU would be subnormal, since such a
// factor slows the next matrix product: to a third of its speed in Whisper's encoder.
INLINE vec gaussian(vec x) {
    const real least = (real)(1 - EXPONENT_BIAS + 1.34);
    return exp2_nonpositive_above(x * x * (real)(-M_LOG2E / 2), least);
}

// The probability that a standard normal variable exceeds |x|. It is computed as e^(-x²/2)·t·P(u),
// where t = 1/(|x| + TAIL_PIVOT) and u = (|x| - TAIL_PIVOT)·t lies in [-1, 1].
INLINE vec normal_tail(vec x) {
    vec t = 1 / (magnitude(x) + TAIL_PIVOT), u = multiply_add(t, splat(-2 * TAIL_PIVOT), splat(1));
    vec series = polynomial(TAIL_POLYNOMIAL, sizeof TAIL_POLYNOMIAL / sizeof(real), u);
    return gaussian(x) * (t * series);
}

// Φ(x), within 6 units in the last place, and x² more below 0.
INLINE vec normal_distribution(vec x) {
    vec tail = normal_tail(x);
    return choose(x < 0, tail, 1 - tail);
}

// Within 3 units in the last place, near 0 too.
INLINE vec error_function(vec x) {
    vec size = magnitude(x), square = x * x, series = splat(0);
    // erf(x) = 2/√π·(x - x³/3 + x⁵/10 - ...), whose k-th term is over k!·(2k + 1).
    double coefficient = M_2_SQRTPI;
    UNROLLED
        for (int k = 1; k <= ERF_TERMS; k++) coefficient /= -k;
    UNROLLED
        for (int k = ERF_TERMS; k > 0; k--) {
            series = multiply_add(series, square, splat((real)(coefficient / (2 * k + 1))));
            coefficient *= -k;
        }
    vec near =
        multiply_add(size, multiply_add(series, square, splat((real)(M_2_SQRTPI - 1))), size);
    vec far = 1 - 2 * normal_tail(x * (real)M_SQRT2);
    return (vec)((mask)choose(size < ERF_SERIES_BELOW, near, far) | ((mask)x ^ (mask)size));
}
