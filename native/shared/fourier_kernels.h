// The tables of the discrete Fourier transform, which is otherwise made of matrix products.

// Angles are reduced to a quadrant in integers. Multiples of a right angle thus give exact zeros,
// so the spectrum of a real signal has no imaginary part at its two ends.
ITEM_KERNEL(roots_of_unity, nnc_roots) {
    int64_t order = arguments->order, column = item % arguments->columns;
    int64_t factor = arguments->is_chirp ? column : item / arguments->columns;
    int64_t quarters = factor * column % order * 4, quadrant = quarters / order;
    double angle = 1.5707963267948966 * (double)(quarters % order) / (double)order;
    double along = cos(angle), across = sin(angle), half_turn = quadrant < 2 ? 1 : -1;
    double cosine = half_turn * (quadrant % 2 ? -across : along);
    double sine = half_turn * (quadrant % 2 ? along : across) * arguments->sign;
    real *planes = (real *)operands[0] + item;
    planes[0] = (real)-sine;
    planes[arguments->items.count] = (real)cosine;
    planes[2 * arguments->items.count] = (real)sine;
}
