// Powers, remainders and trigonometry. In float32, the common functions are computed in vectors of
// doubles and rounded once. The rare ones, and all of float64, call the C library for each lane.
#pragma once
#include "cpu/vector.h"

#ifndef NNC_REAL_I64
#include "cpu/transcendental.h"

INLINE vec with_sign_of(vec x, vec sign) {
    return (vec)((mask)magnitude(x) | ((mask)sign & (mask)splat(-0.0)));
}

static __attribute__((noinline)) vec by_lanes(double (*function)(double), vec x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = (real)function(x[lane]);
    return x;
}

static __attribute__((noinline)) vec by_pairs(double (*function)(double, double), vec a, vec b) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = (real)function(a[lane], b[lane]);
    return a;
}

INLINE vec tangent(vec x) { return by_lanes(tan, x); }

INLINE vec arc_tangent(vec x) { return by_lanes(atan, x); }

INLINE vec arc_sine(vec x) { return by_lanes(asin, x); }

INLINE vec arc_cosine(vec x) { return by_lanes(acos, x); }

INLINE vec angle_of(vec y, vec x) { return by_pairs(atan2, y, x); }

INLINE vec truncated_remainder(vec a, vec b) { return by_pairs(fmod, a, b); }

// e^x - 1 for x <= 1, within 2 units in the last place.
INLINE vec exponential_m1(vec x) {
    mask n;
    vec fraction = split_exponential(choose(x < -40, splat(-40), x), &n), scale = power_of_two(n);
    return multiply_add(scale, fraction, scale - 1);
}

#if REAL_BYTES == 4
// These types span two registers. Compilers split their arithmetic well, but not their comparisons
// or calls.
typedef double doubles __attribute__((vector_size(2 * VECTOR_BYTES)));
typedef int64_t double_bits __attribute__((vector_size(2 * VECTOR_BYTES)));
#define WIDENED(x) __builtin_convertvector(x, doubles)
#define NARROWED(x) __builtin_convertvector(x, vec)

static const double DOUBLE_SHIFTER = 0x1.8p52;
// Cody-Waite range reduction: π in two parts. The first has 30 bits, so its multiples are exact up
// to SINE_LIMIT.
static const double PI_HEAD = 0x1.921fb54p1, PI_TAIL = 1.9841871593610808831e-09;
static const float SINE_LIMIT = 0x1p23f;

// sin(x + phase·π), within 1 unit in the last place.
INLINE vec shifted_sine(vec x, double phase, double (*fallback)(double)) {
    doubles angle = WIDENED(x), shifted = angle * M_1_PI + phase + DOUBLE_SHIFTER;
    doubles turns = shifted - DOUBLE_SHIFTER - phase;
    doubles r = angle - turns * PI_HEAD - turns * PI_TAIL, square = r * r;
    // Taylor's series of degree 13 is within 7e-10 for |r| <= π/2.
    double coefficient = 1 / 6227020800.0;
    doubles series = square * coefficient;
    UNROLLED
        for (int k = 13; k > 3; k -= 2) {
            coefficient *= -k * (k - 1);
            series = (series + coefficient) * square;
        }
    vec near = NARROWED((doubles)((double_bits)(r * (1 + series)) ^ (double_bits)shifted << 63));
    mask is_far = magnitude(x) > SINE_LIMIT;
    return any_lane(is_far) ? choose(is_far, by_lanes(fallback, x), near) : near;
}

INLINE vec sine(vec x) { return choose(x == 0, x, shifted_sine(x, 0, sin)); }

INLINE vec cosine(vec x) { return shifted_sine(x, 0.5, cos); }

// |a|^b for a normal a, within 1 unit in the last place, and exact if a float can hold it.
INLINE vec power_of_magnitude(vec a, vec b) {
    // |a| = 2^n·m, with m between √½ and √2, and log m = 2·(s + s³/3 + ...) to a relative 2e-12.
    mask bits = (mask)magnitude(a), n = (bits - (mask)splat((real)M_SQRT1_2)) >> MANTISSA_BITS;
    doubles m = WIDENED((vec)(bits - (n << MANTISSA_BITS))), s = (m - 1) / (m + 1), square = s * s;
    doubles series = square * (2 * M_LOG2E / 13);
    UNROLLED
        for (int k = 11; k > 1; k -= 2) series = (series + 2 * M_LOG2E / k) * square;
    doubles exponent = WIDENED(b) * (WIDENED(n) + s * (series + 2 * M_LOG2E));

    // Taylor's series of degree 8 is within 3e-10 of e^r for |r| <= ln(2)/2.
    doubles shifted = exponent + DOUBLE_SHIFTER,
            r = (exponent - (shifted - DOUBLE_SHIFTER)) * M_LN2;
    double coefficient = 1 / 40320.0;
    series = r * coefficient;
    UNROLLED
        for (int k = 8; k > 1; k--) {
            coefficient *= k;
            series = (series + coefficient) * r;
        }
    vec result = NARROWED((doubles)((double_bits)(1 + series) + ((double_bits)shifted << 52)));
    vec size = NARROWED(exponent);
    return choose(size > 200, splat(INFINITY), choose(size < -200, splat(0), result));
}

// With the special cases of C's pow.
INLINE vec power(vec a, vec b) {
    mask has_digits = magnitude(b) < 0x1p24f;
    mask whole = __builtin_convertvector(choose(has_digits, b, splat(0)), mask);
    mask is_fraction = has_digits & (__builtin_convertvector(whole, vec) != b);
    vec at_zero = choose(b > 0, splat(0), choose(b < 0, splat(INFINITY), splat(1)));
    vec size = choose(a == 0, at_zero, power_of_magnitude(a, b));
    vec result = (vec)((mask)size | ((mask)a & ~is_fraction & whole << 31));
    result = choose((a < 0) & is_fraction, splat(NAN), result);
    mask is_normal = (magnitude(a) >= 0x1p-126f) & (magnitude(a) < INFINITY);
    mask is_rare = ~((is_normal | (a == 0)) & (magnitude(b) < INFINITY));
    return any_lane(is_rare) ? choose(is_rare, by_pairs(pow, a, b), result) : result;
}
#else
INLINE vec sine(vec x) { return by_lanes(sin, x); }

INLINE vec cosine(vec x) { return by_lanes(cos, x); }

INLINE vec power(vec a, vec b) { return by_pairs(pow, a, b); }
#endif
#endif
