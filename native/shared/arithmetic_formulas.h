// Signs, rounding, remainders, powers and trigonometry, and their gradients.

// Compilers warn of `x < 0` where x is unsigned.
INLINE mask is_negative(vec x) { return x < splat(0); }

FORMULA(sub, 2, vec a, vec b) { return a - b; }

FORMULA(neg, 1, vec x) { return -x; }

FORMULA(abs, 1, vec x) { return choose(x <= 0, 0 - x, x); }

FORMULA(sign, 1, vec x) {
    return choose(x > 0, splat(1), choose(is_negative(x), splat((real)-1), x));
}

FORMULA(prelu, 2, vec x, vec slope) { return choose(x > 0, x, slope * x); }

#ifdef NNC_REAL_I64

// The processor would trap on a divisor of 0, and on the lowest number over -1.
INLINE mask may_trap(vec b) { return (b == 0) | (is_negative(b) & (b + 1 == 0)); }

INLINE vec harmless_divisor(vec b) { return choose(may_trap(b), splat(1), b); }

INLINE vec truncated_remainder(vec a, vec b) { return a % harmless_divisor(b); }

FORMULA(trunc_div, 2, vec a, vec b) { return choose(may_trap(b), a * b, a / harmless_divisor(b)); }

FORMULA(offset_by_index, 2, vec index, vec offset, vec size, vec stride) {
    return offset + choose(is_negative(index), index + size, index) * stride;
}

FORMULA(pow, 2, vec a, vec b) {
    // A negative power is a fraction, which is cut to 0, unless a is 1 or -1.
    vec result = choose(is_negative(b) & (a != 1) & (a + 1 != 0), splat(0), splat(1));
    for (b = choose(is_negative(b), b & 1, b); any_lane(b != 0); b >>= 1, a *= a)
        result = choose((b & 1) != 0, result * a, result);
    return result;
}

FORMULA(bitwise_and, 2, vec a, vec b) { return a & b; }

FORMULA(bitwise_or, 2, vec a, vec b) { return a | b; }

FORMULA(bitwise_xor, 2, vec a, vec b) { return a ^ b; }

FORMULA(bitwise_not, 1, vec x) { return ~x; }

// C leaves a shift by less than 0 or more than 63 undefined. Here it moves all bits out.
FORMULA(left_shift, 2, vec a, vec b) { return choose(b >> 6 == 0, a << (b & 63), splat(0)); }

FORMULA(right_shift, 2, vec a, vec b) { return choose(b >> 6 == 0, a >> (b & 63), a >> 63 >> 1); }

#endif

FORMULA(mod, 2, vec a, vec b, vec truncates) {
    vec rest = truncated_remainder(a, b);
    vec floored =
        choose((is_negative(rest) & (b > 0)) | ((rest > 0) & is_negative(b)), rest + b, rest);
#ifndef NNC_REAL_I64
    floored = with_sign_of(floored, b);
#endif
    return choose(truncates != 0, rest, floored);
}

#ifndef NNC_REAL_I64

FORMULA(abs_gradient, 2, vec dy, vec x) { return dy * formula_sign(x); }

FORMULA(reciprocal_gradient, 2, vec dy, vec y) { return -dy * y * y; }

FORMULA(prelu_gradient, 3, vec dy, vec x, vec slope) { return choose(x > 0, dy, slope * dy); }

FORMULA(slope_gradient, 2, vec dy, vec x) { return choose(x > 0, splat(0), x * dy); }

// Rounds half to even. Floats as large as `whole` have no fraction, so adding it and subtracting it
// again rounds.
FORMULA(round, 1, vec x) {
    const real whole = REAL_BYTES == 4 ? 0x1p23 : 0x1p52;
    return choose(magnitude(x) < whole, with_sign_of(magnitude(x) + whole - whole, x), x);
}

FORMULA(floor, 1, vec x) {
    vec nearest = formula_round(x);
    return choose(nearest > x, nearest - 1, nearest);
}

FORMULA(ceil, 1, vec x) { return -formula_floor(-x); }

FORMULA(modulus_gradient, 3, vec dy, vec a, vec b, vec truncates) {
    return -dy * formula_round((a - formula_mod(a, b, truncates)) / b);
}

// Exporters write a square as a power.
FORMULA(pow, 2, vec a, vec b) {
    return any_lane(b != 2) ? choose(b == 2, a * a, power(a, b)) : a * a;
}

FORMULA(base_gradient, 3, vec dy, vec a, vec b) {
    return choose(b == 0, splat(0), dy * (b * power(a, b - 1)));
}

FORMULA(exponent_gradient, 3, vec dy, vec a, vec b) {
    return choose((a == 0) & (b >= 0), splat(0), dy * (power(a, b) * logarithm(a)));
}

FORMULA(erf, 1, vec x) { return error_function(x); }

FORMULA(erf_gradient, 2, vec dy, vec x) { return dy * ((real)M_2_SQRTPI * exponential(-x * x)); }

FORMULA(sin, 1, vec x) { return sine(x); }

FORMULA(sin_gradient, 2, vec dy, vec x) { return dy * cosine(x); }

FORMULA(cos, 1, vec x) { return cosine(x); }

FORMULA(cos_gradient, 2, vec dy, vec x) { return -dy * sine(x); }

FORMULA(tan, 1, vec x) { return tangent(x); }

FORMULA(tan_gradient, 2, vec dy, vec y) { return dy * (1 + y * y); }

FORMULA(atan, 1, vec x) { return arc_tangent(x); }

FORMULA(atan_gradient, 2, vec dy, vec x) { return dy / (1 + x * x); }

FORMULA(asin, 1, vec x) { return arc_sine(x); }

FORMULA(asin_gradient, 2, vec dy, vec x) { return dy / square_root((1 - x) * (1 + x)); }

FORMULA(acos, 1, vec x) { return arc_cosine(x); }

FORMULA(acos_gradient, 2, vec dy, vec x) { return -formula_asin_gradient(dy, x); }

FORMULA(atan2, 2, vec a, vec b) { return angle_of(a, b); }

// sign·dy·other/(own² + other²), in units of the larger operand so that no square overflows.
FORMULA(atan2_gradient, 3, vec dy, vec own, vec other, vec sign) {
    vec unit = maximum(magnitude(own), magnitude(other)), u = own / unit, v = other / unit;
    return choose(unit == 0, splat(0), sign * dy * (v / (u * u + v * v) / unit));
}

#endif
