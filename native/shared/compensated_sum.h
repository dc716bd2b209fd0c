// Compensated summation. A sum of float64 has no wider type to accumulate in, so it carries its
// rounding error along with its total.
#pragma once

INLINE vec plus(vec a, vec b) { return a + b; }

INLINE vec times(vec a, vec b) { return a * b; }

typedef struct {
    vec total, error;
} compensated_sum;

// Knuth's two-sum, which finds the rounding error of an addition exactly.
INLINE compensated_sum compensated_add(compensated_sum so_far, vec term) {
    vec total = so_far.total + term, taken = total - so_far.total;
    compensated_sum result = {total,
                              so_far.error + ((so_far.total - (total - taken)) + (term - taken))};
    return result;
}

// Returns the total corrected by its error. The error of an infinite total is NaN, and is ignored.
INLINE vec compensated_value(compensated_sum sum) {
    return choose(is_nan(sum.error) | (sum.error == 0), sum.total, sum.total + sum.error);
}
