// Comparisons and choices. Truth is 1 or 0.

INLINE vec truth(mask condition) { return choose(condition, splat(1), splat(0)); }

FORMULA(equal, 2, vec a, vec b) { return truth(a == b); }

FORMULA(not_equal, 2, vec a, vec b) { return truth(a != b); }

FORMULA(less, 2, vec a, vec b) { return truth(a < b); }

FORMULA(less_equal, 2, vec a, vec b) { return truth(a <= b); }

FORMULA(where, 3, vec condition, vec a, vec b) { return choose(condition != 0, a, b); }

#ifndef NNC_REAL_I64
FORMULA(isinf, 1, vec x, vec positive, vec negative) {
    return choose(x == (real)INFINITY, positive, choose(x == (real)-INFINITY, negative, splat(0)));
}
#endif
