// Determinants, and their gradients, which are the cofactors. An item is one matrix.
//
// Gaussian elimination with complete pivoting turns A into a diagonal D = L·A·R, by steps that keep
// the determinant. The cofactors are then the transpose of R·adj(D)·L. Unlike the usual formula
// with the inverse of A, this holds for a singular matrix too.

// Swaps two rows or columns and negates one, which keeps the determinant.
INLINE void exchange_lines(real *a, real *b, int64_t count, int64_t stride) {
    for (int64_t i = 0; a != b && i < count * stride; i += stride) {
        real kept = a[i];
        a[i] = b[i], b[i] = -kept;
    }
}

INLINE void add_multiple(real *to, const real *from, real factor, int64_t count) {
    for (int64_t i = 0; i < count; i++) to[i] += factor * from[i];
}

// The offset of the largest element from row and column k on, or of a NaN.
INLINE int64_t find_pivot(const real *a, int64_t n, int64_t k) {
    int64_t best = k * n + k;
    for (int64_t i = k; i < n; i++)
        for (int64_t at = i * n + k; at < (i + 1) * n; at++)
            if (fabs(a[at]) > fabs(a[best]) || is_not_a_number(a[at])) best = at;
    return best;
}

// Leaves D on the diagonal of `a`. `left` and `right` are null, or identities that become L and the
// transpose of R.
INLINE void diagonalize(real *a, real *left, real *right, int64_t n) {
    for (int64_t k = 0; k < n; k++) {
        int64_t best = find_pivot(a, n, k), row = best / n, column = best % n;
        if (a[best] == 0) return;
        exchange_lines(a + k * n + k, a + row * n + k, n - k, 1);
        exchange_lines(a + k * n + k, a + k * n + column, n - k, n);
        if (left) exchange_lines(left + k * n, left + row * n, n, 1);
        if (right) exchange_lines(right + k * n, right + column * n, n, 1);
        const real *top = a + k * n;
        for (int64_t i = k + 1; i < n; i++) {
            real factor = -a[i * n + k] / top[k];
            add_multiple(a + i * n + k + 1, top + k + 1, factor, n - k - 1);
            if (left) add_multiple(left + i * n, left + k * n, factor, n);
            if (right) add_multiple(right + i * n, right + k * n, -top[i] / top[k], n);
        }
    }
}

// The product of the diagonal without one element. Its exponent is kept apart, since the pivots
// come largest first, and could overflow before the small ones make up for them.
INLINE real diagonal_product(const real *a, int64_t n, int64_t omitted) {
    real mantissa = 1;
    int exponent = 0, carry;
    for (int64_t k = 0; k < n; k++) {
        if (k == omitted) continue;
        mantissa = frexp(mantissa * a[k * n + k], &carry);
        exponent += isfinite(mantissa) ? carry : 0;
    }
    return ldexp(mantissa, exponent) + 0; // adding 0 turns -0 into 0
}

ITEM_KERNEL(determinant, nnc_determinant) {
    int64_t n = arguments->size;
    real *a = (real *)operands[1] + item * n * n;
    diagonalize(a, NULL, NULL, n);
    ((real *)operands[0])[item] = diagonal_product(a, n, n);
}

ITEM_KERNEL(cofactors, nnc_determinant) {
    int64_t n = arguments->size;
    real *a = (real *)operands[1] + item * n * n;
    real *left = (real *)operands[0] + 2 * item * n * n, *right = left + n * n;
    for (int64_t i = 0; i < n * n; i++) left[i] = right[i] = i % (n + 1) == 0;
    diagonalize(a, left, right, n);
    for (int64_t k = 0; k < n; k++) {
        real others = diagonal_product(a, n, k);
        for (int64_t i = 0; i < n; i++) left[k * n + i] *= others;
    }
    for (int64_t i = 0; i < n * n; i++) a[i] = 0;
    for (int64_t i = 0; i < n; i++)
        for (int64_t k = 0; k < n; k++) add_multiple(a + i * n, right + k * n, left[k * n + i], n);
}
