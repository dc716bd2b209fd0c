// The three transforms of Winograd convolution, on a vector of channels at a time. They come from
// Toom-Cook multiplication at the six points 0, ±NEAR, ±FAR and infinity. Correlating six inputs
// with r taps gives 7 - r outputs, as
//
//     output_transform(filter_transform(taps) · input_transform(inputs))
//
// which is usually written Aᵀ[(G·g) ∘ (Bᵀ·d)]. The gradient of the taps is the same formula, with
// the gradient of the outputs in place of the taps. In two dimensions, each transform is applied
// along one axis and then along the other.
#pragma once
#include "cpu/vector.h"
#include "cpu/winograd_arguments.h"

// Points on both sides of 1 keep the transforms well conditioned, and these have exact powers.
#define NEAR 0.625f
#define FAR 1.5f

enum { SIDE = NNC_SIDE };

#define EACH_POINT(i) UNROLLED for (int i = 0; i < SIDE; i++)

typedef vec line[SIDE];

INLINE vec add_multiple(vec base, real factor, vec x) {
    return multiply_add(splat(factor), x, base);
}

INLINE void plus_and_minus(vec *pair, vec even, real point, vec odd) {
    pair[0] = add_multiple(even, point, odd);
    pair[1] = add_multiple(even, -point, odd);
}

// Row i holds the coefficients of the polynomial that vanishes at every finite point but the ith.
INLINE void input_transform(line to, const line d) {
    const real near2 = NEAR * NEAR, far2 = FAR * FAR;
    to[0] = add_multiple(add_multiple(d[4], -(near2 + far2), d[2]), near2 * far2, d[0]);
    plus_and_minus(to + 1, add_multiple(d[4], -far2, d[2]), NEAR, add_multiple(d[3], -far2, d[1]));
    plus_and_minus(to + 3, add_multiple(d[4], -near2, d[2]), FAR, add_multiple(d[3], -near2, d[1]));
    to[5] = add_multiple(add_multiple(d[5], -(near2 + far2), d[3]), near2 * far2, d[1]);
}

// Returns the factor that scales polynomial i to 1 at its own point.
INLINE double normaliser(int i) {
    const double near2 = NEAR * NEAR, far2 = FAR * FAR;
    if (i == 0) return 1 / (near2 * far2);
    if (i == SIDE - 1) return 1;
    return i < 3 ? 0.5 / near2 / (near2 - far2) : 0.5 / far2 / (far2 - near2);
}

INLINE void evaluate_pair(vec *pair, const line g, int64_t count, real point) {
    const real square = point * point;
    vec even = g[0], odd = g[1];
    if (count > 2) even = add_multiple(even, square, g[2]);
    if (count > 3) odd = add_multiple(odd, square, g[3]);
    if (count > 4) even = add_multiple(even, square * square, g[4]);
    plus_and_minus(pair, even, point, odd);
}

// Evaluates a polynomial with 2 to 5 coefficients at the six points.
INLINE void filter_transform(line to, const line g, int64_t count) {
    to[0] = g[0];
    evaluate_pair(to + 1, g, count, NEAR);
    evaluate_pair(to + 3, g, count, FAR);
    to[5] = count == 2 ? g[1] : count == 3 ? g[2] : count == 4 ? g[3] : g[4];
}

// The transpose of `filter_transform`.
INLINE void output_transform(line to, const line m, int64_t count) {
    const vec near[] = {m[1] + m[2], m[1] - m[2]}, far[] = {m[3] + m[4], m[3] - m[4]};
    to[0] = m[0] + near[0] + far[0];
    real near_power = 1, far_power = 1;
    UNROLLED
        for (int i = 1; i < SIDE - 1; i++) {
            near_power *= NEAR, far_power *= FAR;
            vec rest = near_power * near[i % 2];
            if (i == count - 1) rest = add_multiple(m[5], near_power, near[i % 2]);
            to[i] = add_multiple(rest, far_power, far[i % 2]);
        }
}

// Cells of an image or a filter. Those outside the two ranges are zeros, and are never touched.
typedef struct {
    uintptr_t origin;
    int64_t row_stride, column_stride;
    int64_t first_row, end_row, first_column, end_column;
} patch;

INLINE char *cell_of(const patch *cells, int64_t row, int64_t column) {
    return (char *)(cells->origin + row * cells->row_stride + column * cells->column_stride);
}

INLINE bool has_cell(const patch *cells, int64_t row, int64_t column) {
    return row >= cells->first_row && row < cells->end_row && column >= cells->first_column &&
           column < cells->end_column;
}

INLINE bool is_whole(const patch *cells, int64_t rows, int64_t columns) {
    return has_cell(cells, 0, 0) && has_cell(cells, rows - 1, columns - 1);
}

// Some adjacent channels of a patch. If `whole`, they fill a vector and no cell is missing.
typedef struct {
    int64_t first, count;
    bool whole;
} lanes;

INLINE vec read_cell(const patch *cells, int row, int column, lanes at) {
    const char *from = cell_of(cells, row, column) + at.first * REAL_BYTES;
    if (at.whole) return load(from);
    return has_cell(cells, row, column) ? load_first(from, at.count) : splat(0);
}

// A vector for each of the SIDE² points.
typedef struct {
    char *data;
    int64_t spacing;
} points;

INLINE points moved(points from, int64_t bytes) {
    return (points){from.data + bytes, from.spacing};
}

// Cache misses of stores are served one after another, whereas those of prefetches overlap.
INLINE void store_point(points *to, vec value) {
    __builtin_prefetch(to->data + 128, 1, 3);
    store(to->data, value);
    to->data += to->spacing;
}

INLINE void input_transform_2d(points to, const patch *cells, lanes at) {
    line halfway[SIDE], values, results;
    EACH_POINT(r) {
        EACH_POINT(c) values[c] = read_cell(cells, r, c, at);
        input_transform(halfway[r], values);
    }
    EACH_POINT(c) {
        EACH_POINT(r) values[r] = halfway[r][c];
        input_transform(results, values);
        EACH_POINT(r) store_point(&to, results[r] * (real)(normaliser(r) * normaliser(c)));
    }
}

INLINE void filter_transform_2d(points to, const patch *cells, int64_t rows, int64_t columns,
                                lanes at) {
    line halfway[SIDE], values, results;
    EACH_POINT(r) {
        EACH_POINT(c) values[c] = r < rows && c < columns ? read_cell(cells, r, c, at) : splat(0);
        filter_transform(halfway[r], values, columns);
    }
    EACH_POINT(c) {
        EACH_POINT(r) values[r] = halfway[r][c];
        filter_transform(results, values, rows);
        EACH_POINT(r) store_point(&to, results[r]);
    }
}

INLINE void output_transform_2d(line *to, points from, int64_t rows, int64_t columns) {
    line halfway[SIDE], values;
    EACH_POINT(c) {
        EACH_POINT(r) {
            values[r] = load(from.data);
            from.data += from.spacing;
        }
        output_transform(halfway[c], values, rows);
    }
    UNROLLED
        for (int r = 0; r < SIDE - 1; r++) {
            EACH_POINT(c) values[c] = halfway[c][r];
            output_transform(to[r], values, columns);
        }
}
