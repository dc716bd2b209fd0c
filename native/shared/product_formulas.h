// The epilogue of a matrix product in one pass. `floor` is 0 for ReLU, or else -infinity.

FORMULA(floored_sum_2, 2, vec x, vec a, vec floor) { return maximum(floor, x + a); }

FORMULA(floored_sum_3, 3, vec x, vec a, vec b, vec floor) { return maximum(floor, x + a + b); }
