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

INLINE void fetch_outputs(const register_tile *tile, int rows, int vectors) {
    int64_t offset = tile->first_column * REAL_BYTES;
    int64_t last = tile->addend_count - 1;
    bool adds = !tile->accumulates && last >= 0;
    EACH_ROW
        UNROLLED
            for (int line = 0; line < vectors * VECTOR_BYTES; line += 64) {
                __builtin_prefetch(tile->rows[r].c + offset + line, 1, 3);
                if (adds) __builtin_prefetch(tile->rows[r].addends[last] + offset + line, 0, 3);
            }
}

// Vectors run along the columns, of B alone or, if `lanewise`, of A too.
INLINE void multiply_columns(const register_tile *tile, int rows, int vectors, bool lanewise) {
    sums sum;
    const char *a[TILE_ROWS];
    EACH_ROW
        EACH_VECTOR sum[r][v] = splat(0);
    EACH_ROW a[r] = tile->rows[r].a + (lanewise ? tile->first_column * REAL_BYTES : 0);
    fetch_outputs(tile, rows, vectors);

    const char *b = tile->b, *ahead = tile->ahead;
    int64_t a_step = tile->a_step, b_step = tile->b_step, ahead_step = tile->ahead_step;
    int64_t tail = tile->column_count - (vectors - 1) * LANES;
    for (const depth_run *run = tile->runs; run < tile->runs_end; run++) {
        if (tile->b_follows_runs) b = tile->b + run->b_offset;
        int64_t k = tile->a_offset + run->a_offset, left = run->length;
        do {
            vec b_row[TILE_VECTORS];
            EACH_VECTOR b_row[v] = load(b + v * VECTOR_BYTES);
            __builtin_prefetch(ahead, 0, 2);
            EACH_ROW
                EACH_VECTOR {
                    vec factor = lanewise ? load_part(a[r] + k, v, vectors, tail)
                                          : splat(*(const real *)(a[r] + k));
                    sum[r][v] = multiply_add(factor, b_row[v], sum[r][v]);
                }
            k += a_step, b += b_step, ahead += ahead_step;
            __asm__("" : "+r"(k)); // or the compiler steps a pointer for each row
        } while (--left);
    }
    finish(tile, sum, rows, vectors);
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
    case NNC_LANEWISE: return rows <= 3 ? lanewise_3[width] : lanewise_6[width];
    default: return rows == 1 ? inner_one_row : columns == 1 ? inner_one_column : inner_full;
    }
}
