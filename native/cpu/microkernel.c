#include "cpu/microkernel.h"

#include "shared/running.h"

#define EACH_ROW UNROLLED for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < vectors; v++)

typedef vec sums[TILE_ROWS][TILE_VECTORS];

// Only the last vector of a row can be partial.
INLINE vec load_part(const char *row, int v, int vectors, int64_t tail) {
    return v < vectors - 1 ? load(row + v * VECTOR_BYTES)
                           : load_first(row + v * VECTOR_BYTES, tail);
}

// The compiler must read the tile afresh, and not spill what it read before the loop.
INLINE const register_tile *reread(const register_tile *tile) {
    __asm__ volatile("" : "+r"(tile));
    return tile;
}

INLINE void finish(const register_tile *tile, sums sum, int rows, int vectors) {
    const row_pointers *row = tile->rows;
    int64_t offset = tile->first_column * REAL_BYTES,
            tail = tile->column_count - (vectors - 1) * LANES;
    if (tile->accumulates) {
        EACH_ROW
            EACH_VECTOR sum[r][v] += load_part(row[r].c + offset, v, vectors, tail);
    } else {
        for (int64_t i = 0; i < tile->addend_count; i++) {
            if (tile->addend_strides[i] == 0) {
                EACH_ROW
                    EACH_VECTOR sum[r][v] += *(const real *)row[r].addends[i];
            } else {
                EACH_ROW
                    EACH_VECTOR sum[r][v] += load_part(row[r].addends[i] + offset, v, vectors, tail);
            }
        }
    }
    if (tile->rectifies) {
        EACH_ROW
            EACH_VECTOR sum[r][v] = rectified(sum[r][v]);
    }
    int64_t stored = tile->row_count;
    EACH_ROW
        if (r < stored) {
            char *c = row[r].c + offset;
            EACH_VECTOR
                if (v < vectors - 1)
                    store(c + v * VECTOR_BYTES, sum[r][v]);
                else
                    store_first(c + v * VECTOR_BYTES, sum[r][v], tail);
        }
}

INLINE void fetch_lines(const char *start, int vectors) {
    UNROLLED
        for (int line = 0; line < vectors * VECTOR_BYTES; line += LINE_BYTES)
            __builtin_prefetch(start + line);
}

INLINE void fetch_outputs(const register_tile *tile, int rows, int vectors) {
    const row_pointers *row = tile->rows;
    int64_t offset = tile->first_column * REAL_BYTES, last = tile->addend_count - 1;
    EACH_ROW fetch_lines(row[r].c + offset, vectors);
    if (!tile->accumulates && last >= 0 && row[0].addends[last] != row[1].addends[last]) {
        EACH_ROW fetch_lines(row[r].addends[last] + offset, vectors);
    }
}

INLINE void multiply_step(sums sum, const char *const *a, int64_t *k, const char *b, int rows,
                          int vectors, bool lanewise, int64_t tail) {
    __asm__("" : "+r"(*k)); // or the compiler steps a pointer for each row
    vec b_row[TILE_VECTORS];
    EACH_VECTOR b_row[v] = load(b + v * VECTOR_BYTES);
    EACH_ROW
        EACH_VECTOR {
            vec factor = lanewise ? load_part(a[r] + *k, v, vectors, tail)
                                  : splat(*(const real *)(a[r] + *k));
            sum[r][v] = multiply_add(factor, b_row[v], sum[r][v]);
        }
}

// Vectors run along the columns, of B alone or, if `lanewise`, of A too.
INLINE void multiply_columns(const register_tile *tile, int rows, int vectors, bool lanewise) {
    fetch_outputs(reread(tile), rows, vectors);
    sums sum;
    const char *a[TILE_ROWS];
    EACH_ROW
        EACH_VECTOR sum[r][v] = splat(0);
    EACH_ROW a[r] = tile->rows[r].a + (lanewise ? tile->first_column * REAL_BYTES : 0);

    const char *b = tile->b;
    fetcher fetches = tile->fetches;
    int64_t a_step = tile->a_step, b_step = tile->b_step;
    int64_t tail = tile->column_count - (vectors - 1) * LANES;
    for (const depth_run *run = tile->runs; run < tile->runs_end; run++) {
        if (tile->b_follows_runs) b = tile->b + run->b_offset;
        int64_t k = tile->a_offset + run->a_offset, left = run->length;
        if (left < 1) __builtin_unreachable();
        for (; left >= STEPS_PER_FETCH; left -= STEPS_PER_FETCH) {
            fetch_next(&fetches);
            UNROLLED
                for (int step = 0; step < STEPS_PER_FETCH; step++, k += a_step, b += b_step)
                    multiply_step(sum, a, &k, b, rows, vectors, lanewise, tail);
        }
        for (; left > 0; left--, k += a_step, b += b_step)
            multiply_step(sum, a, &k, b, rows, vectors, lanewise, tail);
    }
    finish(reread(tile), sum, rows, vectors);
}

INLINE void add_rows(vec *totals, const vec *factors, const char *const *rows, int count,
                     int64_t whole, int64_t tail) {
    for (int64_t v = 0; v < whole; v++) {
        vec total = totals[v];
        UNROLLED
            for (int s = 0; s < count; s++)
                total = multiply_add(factors[s], load(rows[s] + v * VECTOR_BYTES), total);
        totals[v] = total;
    }
    for (int s = 0; tail && s < count; s++)
        totals[whole] = multiply_add(factors[s], load_first(rows[s] + whole * VECTOR_BYTES, tail),
                                     totals[whole]);
}

// One row times many panels. B is read just once, so it is read as it lies: a few rows at a time,
// from end to end, while the sums wait in the first-level cache.
static void multiply_wide_row(const register_tile *tile) {
    enum { STREAMS = 8 };
    vec totals[NNC_MAX_WIDE_COLUMNS / LANES + 1];
    int64_t whole = tile->column_count / LANES, tail = tile->column_count % LANES;
    memset(totals, 0, (whole + 1) * VECTOR_BYTES);
    for (const depth_run *run = tile->runs; run < tile->runs_end; run++) {
        const char *a = tile->rows->a + run->a_offset, *b = tile->b + run->b_offset;
        for (int64_t k = 0; k < run->length;) {
            vec factors[STREAMS];
            const char *rows[STREAMS];
            int64_t count = run->length - k < STREAMS ? 1 : STREAMS;
            UNROLLED
                for (int s = 0; s < STREAMS; s++) {
                    int64_t row = count == 1 ? k : k + s;
                    factors[s] = splat(*(const real *)(a + row * tile->a_step));
                    rows[s] = b + row * tile->b_step;
                }
            if (count == STREAMS)
                add_rows(totals, factors, rows, STREAMS, whole, tail);
            else
                add_rows(totals, factors, rows, 1, whole, tail);
            k += count;
        }
    }
    register_tile part = *tile;
    for (int64_t v = 0; v * LANES < tile->column_count; v++, part.first_column += LANES) {
        part.column_count = lesser(LANES, tile->column_count - v * LANES);
        finish(&part, (sums){{totals[v]}}, 1, 1);
    }
}

INLINE void multiply_depth_at(sums sum, const char *const *a, const char *const *b, int rows,
                              int vectors, int64_t k, int64_t count) {
    vec b_column[TILE_VECTORS];
    EACH_VECTOR
        b_column[v] = count == LANES ? load((const real *)b[v] + k)
                                     : load_first((const real *)b[v] + k, count);
    EACH_ROW {
        vec a_row = count == LANES ? load((const real *)a[r] + k)
                                   : load_first((const real *)a[r] + k, count);
        EACH_VECTOR sum[r][v] = multiply_add(a_row, b_column[v], sum[r][v]);
    }
}

// Vectors run along the depth, and each of `vectors` sums in a row belongs to one column.
INLINE void multiply_depth(const register_tile *tile, int rows, int vectors) {
    sums sum;
    EACH_ROW
        EACH_VECTOR sum[r][v] = splat(0);
    for (const depth_run *run = tile->runs; run < tile->runs_end; run++) {
        const char *a[TILE_ROWS], *b[TILE_VECTORS];
        EACH_ROW a[r] = tile->rows[r].a + run->a_offset;
        EACH_VECTOR
            b[v] =
                tile->b + run->b_offset + lesser(v, tile->column_count - 1) * tile->b_column_stride;
        int64_t k = 0;
        for (; k + LANES <= run->length; k += LANES)
            multiply_depth_at(sum, a, b, rows, vectors, k, LANES);
        if (k < run->length) multiply_depth_at(sum, a, b, rows, vectors, k, run->length - k);
    }
    EACH_ROW {
        vec columns = splat(0);
        EACH_VECTOR
            columns =
                choose(lane_numbers() == (real)v, splat(fold_lanes(sum[r][v], plus)), columns);
        sum[r][0] = columns;
    }
    finish(tile, sum, rows, 1);
}

// Sizes above the registers' are never chosen, and only fill the tables.
#define DEFINE_TILE(name, rows, vectors, lanewise)                                                 \
    static void name##_##rows##x##vectors(const register_tile *tile) {                             \
        if (vectors <= TILE_VECTORS) multiply_columns(tile, rows, vectors, lanewise);              \
    }
#define DEFINE_TILES(name, rows, lanewise)                                                         \
    DEFINE_TILE(name, rows, 1, lanewise)                                                           \
    DEFINE_TILE(name, rows, 2, lanewise)                                                           \
    DEFINE_TILE(name, rows, 3, lanewise)                                                           \
    DEFINE_TILE(name, rows, 4, lanewise)                                                           \
    static microkernel *const name##_##rows[] = {name##_##rows##x1, name##_##rows##x2,             \
                                                 name##_##rows##x3, name##_##rows##x4};

DEFINE_TILES(outer, 1, false)
DEFINE_TILES(outer, 2, false)
DEFINE_TILES(outer, 4, false)
DEFINE_TILES(outer, 5, false)
DEFINE_TILES(outer, 6, false)
DEFINE_TILES(lanewise, 3, true)
DEFINE_TILES(lanewise, 6, true)

static void inner_one_row(const register_tile *tile) { multiply_depth(tile, 1, INNER_COLUMNS); }

static void inner_one_column(const register_tile *tile) { multiply_depth(tile, TILE_ROWS, 1); }

static void inner_full(const register_tile *tile) {
    multiply_depth(tile, TILE_ROWS, INNER_COLUMNS);
}

microkernel *choose_microkernel(nnc_product product, int64_t rows, int64_t columns) {
    static microkernel *const *const outer[] = {outer_1, outer_2, outer_4,
                                                outer_4, outer_5, outer_6};
    int64_t width = (columns - 1) / LANES;
    switch (product) {
    case NNC_OUTER: return outer[rows - 1][width];
    case NNC_WIDE_ROW: return multiply_wide_row;
    case NNC_LANEWISE: return rows <= 3 ? lanewise_3[width] : lanewise_6[width];
    default: return rows == 1 ? inner_one_row : columns == 1 ? inner_one_column : inner_full;
    }
}
