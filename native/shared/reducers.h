// Reductions, written once for every device. They accumulate in double or in int64_t, except for
// the maximum and the minimum, which are exact in float.
//
// The includer supplies `vec`, its helpers, and REDUCER(name, operand_count, combine, identity),
// whose body gives one term from `at.x`, `at.y` (if there are two operands), the output's
// `at.centre`, and `at.position` along the reduced axis.

REDUCER(max, 1, maximum, REAL_LOWEST) { return at.x; }

REDUCER(min, 1, minimum, REAL_HIGHEST) { return at.x; }

#if REAL_BYTES == 8

REDUCER(sum, 1, plus, 0) { return at.x; }

REDUCER(prod, 1, times, 1) { return at.x; }

REDUCER(first_tie, 1, minimum, REAL_HIGHEST) {
    return choose(is_tied(at.x, at.centre), at.position, splat(REAL_HIGHEST));
}

#endif
#ifdef NNC_REAL_F64

REDUCER(ties, 1, plus, 0) { return choose(is_tied(at.x, at.centre), splat(1), splat(0)); }

REDUCER(any_nan, 1, maximum, 0) { return choose(is_nan(at.x), splat(1), splat(0)); }

REDUCER(magnitudes, 1, plus, 0) { return magnitude(at.x); }

// The largest magnitude, kept finite and above 0 so that any value can be divided by it.
REDUCER(unit, 1, maximum, 1e-300) { return minimum(magnitude(at.x), splat(1e300)); }

REDUCER(deviations, 1, plus, 0) { return at.x - at.centre; }

REDUCER(squares, 1, plus, 0) { return (at.x - at.centre) * (at.x - at.centre); }

REDUCER(squares_in_units, 1, plus, 0) { return (at.x / at.centre) * (at.x / at.centre); }

REDUCER(squared_errors, 2, plus, 0) { return (at.x - at.y) * (at.x - at.y); }

REDUCER(weights, 2, plus, 0) { return at.y; }

REDUCER(products, 2, plus, 0) { return (at.x - at.centre) * at.y; }

REDUCER(nonzero_prod, 1, times, 1) { return choose(at.x == 0, splat(1), at.x); }

#endif
