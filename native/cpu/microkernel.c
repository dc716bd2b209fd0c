// The GEMM microkernels. Each sums one tile of C in vector registers over a block of the depth,
// then applies the epilogue and stores the tile. One body is instantiated for each tile size, so
// that the loops over rows and vectors unroll completely.
#include "cpu/microkernel.h"

#include "cpu/halves.h"
#include "cpu/tile_epilogue.h"
#include "shared/compensated_sum.h"

// The hardware does not prefetch an A whose steps are far apart, as in a weight's gradient. So each
// step prefetches a later one into the L1 cache, if it lasts long enough to afford the instruction.
enum { STEPS_AHEAD = 8, MIN_VECTORS_TO_PREFETCH = 3 };

INLINE void start_tile(const register_tile *tile, sums sum, const char **a, int rows, int vectors) {
    prefetch_outputs(reread(tile), rows, vectors);
    EACH_ROW
        EACH_VECTOR sum[r][v] = splat(0);
    EACH_ROW a[r] = tile->rows[r].a;
}

INLINE void outer_product_step(sums sum, const char *const *a, int64_t *k, const char *b, int rows,
                               int vectors, bool lanewise, int64_t tail, nnc_dtype dtype) {
    __asm__("" : "+r"(*k)); // otherwise the compiler advances a pointer for each row
    vec b_row[TILE_VECTORS];
    EACH_VECTOR b_row[v] = load_stored(b, v * LANES, LANES, dtype);
    EACH_ROW
        EACH_VECTOR {
            vec factor = lanewise ? load_part(a[r] + *k, v, vectors, tail)
                                  : splat(*(const real *)(a[r] + *k));
            sum[r][v] = multiply_add(factor, b_row[v], sum[r][v]);
        }
}

// `outer_product` for a whole panel that is not packed yet, bit for bit. It stores each row of B as
// it reads it, so that the packing hides behind the arithmetic.
void packing_product(const register_tile *tile) {
    const int rows = TILE_ROWS, vectors = TILE_VECTORS;
    sums sum;
    const char *a[TILE_ROWS];
    start_tile(tile, sum, a, rows, vectors);

    char *packed = tile->packed;
    int64_t a_step = tile->a_step, b_step = tile->b_step;
    for (const depth_run *run = tile->runs; run < tile->runs_end; run++) {
        const char *b = tile->b + run->b_offset, *end = packed + run->length * PANEL_BYTES;
        for (int64_t k = run->a_offset; packed < end; k += a_step, packed += PANEL_BYTES) {
            __asm__("" : "+r"(k));
            prefetch_lines(b + STEPS_AHEAD * b_step + CACHE_LINE - 1, vectors);
            vec b_row[TILE_VECTORS];
            EACH_VECTOR b_row[v] = load(b + v * VECTOR_BYTES);
            EACH_VECTOR store(packed + v * VECTOR_BYTES, b_row[v]);
            EACH_ROW {
                vec factor = splat(*(const real *)(a[r] + k));
                EACH_VECTOR sum[r][v] = multiply_add(factor, b_row[v], sum[r][v]);
            }
            b += b_step;
        }
    }
    apply_epilogue(reread(tile), sum, rows, vectors);
}

// The outer-product microkernel, whose vectors run along the columns of B. If `lanewise`, A has
// columns too, and is loaded instead of broadcast.
INLINE void outer_product(const register_tile *tile, int rows, int vectors, bool lanewise) {
    sums sum;
    const char *a[TILE_ROWS];
    start_tile(tile, sum, a, rows, vectors);
    if (lanewise) EACH_ROW a[r] += tile->first_column * REAL_BYTES;

    const char *b = tile->b;
    prefetcher prefetches = tile->prefetches;
    int64_t a_step = tile->a_step, b_step = tile->b_step;
    int64_t tail = tile->column_count - (vectors - 1) * LANES;
    // x86 has no general registers left for these. Unless they are volatile, the compiler keeps
    // them in vector registers, and moving one from there delays a multiply-add in each step.
    const char *volatile a_ahead = a[rows - 1] + STEPS_AHEAD * a_step;
    volatile uint64_t pace = prefetches.pace;
    for (const depth_run *run = tile->runs; run < tile->runs_end; run++) {
        if (tile->b_follows_runs) b = tile->b + run->b_offset;
        int64_t k = tile->a_offset + run->a_offset, left = run->length;
        if (left < 1) __builtin_unreachable();
        for (; left >= STEPS_PER_PREFETCH; left -= STEPS_PER_PREFETCH) {
            prefetches.pace = pace;
            prefetch_next(&prefetches);
            if (vectors >= MIN_VECTORS_TO_PREFETCH) __builtin_prefetch(a_ahead + k);
            UNROLLED
                for (int step = 0; step < STEPS_PER_PREFETCH; step++, k += a_step, b += b_step)
                    outer_product_step(sum, a, &k, b, rows, vectors, lanewise, tail, REAL_DTYPE);
        }
        for (; left > 0; left--, k += a_step, b += b_step)
            outer_product_step(sum, a, &k, b, rows, vectors, lanewise, tail, REAL_DTYPE);
    }
    apply_epilogue(reread(tile), sum, rows, vectors);
}

// With constant strides, an unrolled loop needs few other instructions beside its multiply-adds.
enum { DENSE_STEPS = 4, DENSE_STEPS_PER_PREFETCH = 2 };

// Returns true for a dense row of A times a packed panel, with few lines to prefetch.
INLINE bool is_dense(const register_tile *tile, int vectors) {
    return tile->a_step == REAL_BYTES && tile->b_step == vectors * VECTOR_BYTES &&
           !tile->b_follows_runs && tile->runs + 1 == tile->runs_end &&
           tile->runs->length >= DENSE_STEPS &&
           tile->prefetches.pace * DENSE_STEPS_PER_PREFETCH <= 1 << PACE_BITS;
}

INLINE void dense_step(sums sum, const char *const *a, int64_t k, const char *b, int rows,
                       int vectors) {
    vec b_row[TILE_VECTORS];
    EACH_VECTOR b_row[v] = load(b + v * VECTOR_BYTES);
    EACH_ROW {
        vec factor = splat(*(const real *)(a[r] + k));
        EACH_VECTOR sum[r][v] = multiply_add(factor, b_row[v], sum[r][v]);
    }
}

// `outer_product` for a dense tile, bit for bit. A single row, as in a recurrent layer, is bound by
// its loads, and so prefetches nothing.
INLINE void dense_product(const register_tile *tile, int rows, int vectors) {
    const int b_step = vectors * VECTOR_BYTES;
    sums sum;
    const char *a[TILE_ROWS], *b = tile->b;
    start_tile(tile, sum, a, rows, vectors);

    prefetcher prefetches = tile->prefetches;
    prefetches.pace *= DENSE_STEPS_PER_PREFETCH / STEPS_PER_PREFETCH;
    int64_t k = tile->a_offset + tile->runs->a_offset, end = k + tile->runs->length * REAL_BYTES;
    _Pragma("GCC unroll 1") for (; (end - k) % (DENSE_STEPS * REAL_BYTES); k += REAL_BYTES) {
        __asm__("" : "+r"(k));
        dense_step(sum, a, k, b, rows, vectors), b += b_step;
    }
    do {
        __asm__("" : "+r"(k));
        UNROLLED
            for (int step = 0; step < DENSE_STEPS; step++, k += REAL_BYTES, b += b_step) {
                if (rows > 1 && step % DENSE_STEPS_PER_PREFETCH == 0) prefetch_next(&prefetches);
                dense_step(sum, a, k, b, rows, vectors);
            }
    } while (k < end);
    apply_epilogue(reread(tile), sum, rows, vectors);
}

// Full tiles have a dense version. In float32, so do nearly full ones and a recurrent layer's.
INLINE bool has_dense_version(int rows, int vectors) {
    if (vectors == TILE_VECTORS && rows >= 5) return true;
    if (REAL_DTYPE != NNC_FLOAT32 || vectors > TILE_VECTORS) return false;
    return rows >= 5 ? vectors > 1 : rows == 1 && vectors == TILE_VECTORS;
}

// The outer product of a few rows and a whole panel of a packed B, which is bound by memory. B is
// widened in registers. It is read in memory order, so prefetching needs only a pointer. The sums
// are those of `outer_product`, bit for bit.
INLINE void few_rows_product(const register_tile *tile, int rows, nnc_dtype dtype) {
    const int vectors = TILE_VECTORS, b_step = PANEL_COLUMNS * stored_bytes(dtype);
    sums sum;
    const char *a[TILE_ROWS];
    start_tile(tile, sum, a, rows, vectors);

    const char *b = tile->b;
    uintptr_t ahead = tile->ahead;
    int64_t a_step = tile->a_step, ahead_step = tile->ahead_step;
    for (const depth_run *run = tile->runs; run < tile->runs_end; run++) {
        int64_t k = run->a_offset;
        const char *end = b + run->length * b_step;
        for (; b < end; k += a_step, b += b_step, ahead += ahead_step) {
            UNROLLED
                for (int line = 0; line < b_step; line += CACHE_LINE)
                    __builtin_prefetch((const void *)(ahead + line));
            outer_product_step(sum, a, &k, b, rows, vectors, false, LANES, dtype);
        }
    }
    apply_epilogue(reread(tile), sum, rows, vectors);
}

INLINE void add_rows(vec *totals, const vec *factors, const char *const *rows, int count,
                     int64_t whole, int64_t tail, nnc_dtype dtype) {
    enum { BYTES_AHEAD = 512 };
    for (int64_t v = 0; v < whole; v++) {
        vec total = totals[v];
        UNROLLED
            for (int s = 0; s < count; s++) {
                __builtin_prefetch(rows[s] + v * LANES * stored_bytes(dtype) + BYTES_AHEAD);
                total =
                    multiply_add(factors[s], load_stored(rows[s], v * LANES, LANES, dtype), total);
            }
        totals[v] = total;
    }
    for (int s = 0; tail && s < count; s++)
        totals[whole] = multiply_add(factors[s], load_stored(rows[s], whole * LANES, tail, dtype),
                                     totals[whole]);
}

// GEMV: one row of A times a wide B. Each element of B is used once, so packing would not pay. B is
// read in memory order, a few whole rows at a time, while the sums stay in the L1 cache.
INLINE void gemv_product(const register_tile *tile, nnc_dtype dtype) {
    enum { STREAMS = 8 };
    vec totals[NNC_MAX_GEMV_COLUMNS / LANES + 1];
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
                add_rows(totals, factors, rows, STREAMS, whole, tail, dtype);
            else
                add_rows(totals, factors, rows, 1, whole, tail, dtype);
            k += count;
        }
    }
    register_tile part = *tile;
    for (int64_t v = 0; v * LANES < tile->column_count; v++, part.first_column += LANES) {
        part.column_count = min64(LANES, tile->column_count - v * LANES);
        apply_epilogue(&part, (sums){{totals[v]}}, 1, 1);
    }
}

INLINE void inner_product_step(sums sum, const char *const *a, const char *const *b, int rows,
                               int vectors, int64_t k, int64_t count, nnc_dtype dtype) {
    vec b_column[TILE_VECTORS];
    EACH_VECTOR b_column[v] = load_stored(b[v], k, count, dtype);
    EACH_ROW {
        vec a_row = load_stored(a[r], k, count, REAL_DTYPE);
        EACH_VECTOR sum[r][v] = multiply_add(a_row, b_column[v], sum[r][v]);
    }
}

// The inner-product microkernel, whose vectors run along the depth. Each of a row's `vectors`
// accumulators belongs to one column, and is summed across its lanes at the end.
INLINE void inner_product(const register_tile *tile, int rows, int vectors, nnc_dtype dtype) {
    sums sum;
    EACH_ROW
        EACH_VECTOR sum[r][v] = splat(0);
    // A single row is bound by reading B, whose columns are streams too short for the hardware to
    // prefetch. So each load prefetches the same place in the next tile.
    int64_t ahead = vectors * tile->b_column_stride;
    for (const depth_run *run = tile->runs; run < tile->runs_end; run++) {
        const char *a[TILE_ROWS], *b[TILE_VECTORS];
        EACH_ROW a[r] = tile->rows[r].a + run->a_offset;
        EACH_VECTOR
            b[v] =
                tile->b + run->b_offset + min64(v, tile->column_count - 1) * tile->b_column_stride;
        int64_t k = 0;
        for (; k + LANES <= run->length; k += LANES) {
            if (rows == 1) EACH_VECTOR __builtin_prefetch(b[v] + k * stored_bytes(dtype) + ahead);
            inner_product_step(sum, a, b, rows, vectors, k, LANES, dtype);
        }
        if (k < run->length)
            inner_product_step(sum, a, b, rows, vectors, k, run->length - k, dtype);
    }
    EACH_ROW {
        vec columns = splat(0);
        EACH_VECTOR columns[v] = reduce_lanes(sum[r][v], plus);
        sum[r][0] = columns;
    }
    apply_epilogue(tile, sum, rows, 1);
}

// Tiles too wide for the registers are never chosen. They compile to empty functions that fill the
// tables.
#define DEFINE_TILE(name, rows, vectors, lanewise)                                                 \
    static __attribute__((noinline)) void dense_##name##_##rows##x##vectors(                       \
        const register_tile *tile) {                                                               \
        if (has_dense_version(rows, vectors)) dense_product(tile, rows, vectors);                  \
    }                                                                                              \
    static void name##_##rows##x##vectors(const register_tile *tile) {                             \
        if (!lanewise && has_dense_version(rows, vectors) && is_dense(tile, vectors))              \
            dense_##name##_##rows##x##vectors(tile);                                               \
        else if (vectors <= TILE_VECTORS)                                                          \
            outer_product(tile, rows, vectors, lanewise);                                          \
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

// These microkernels read B in the dtype in which it is stored.
#define DEFINE_WIDENING(name, body, ...)                                                           \
    static void name(const register_tile *tile) {                                                  \
        WITH_STORED_DTYPE(tile->b_dtype, body, tile, ##__VA_ARGS__);                               \
    }

DEFINE_WIDENING(few_rows_1, few_rows_product, 1)
DEFINE_WIDENING(few_rows_2, few_rows_product, 2)
DEFINE_WIDENING(few_rows_3, few_rows_product, 3)
DEFINE_WIDENING(few_rows_4, few_rows_product, 4)
DEFINE_WIDENING(few_rows_5, few_rows_product, 5)
DEFINE_WIDENING(few_rows_6, few_rows_product, 6)
DEFINE_WIDENING(gemv, gemv_product)
DEFINE_WIDENING(inner_one_row, inner_product, 1, INNER_COLUMNS)
DEFINE_WIDENING(inner_one_column, inner_product, TILE_ROWS, 1)
DEFINE_WIDENING(inner_full, inner_product, TILE_ROWS, INNER_COLUMNS)

microkernel *choose_microkernel(nnc_microkernel_kind kind, int64_t rows, int64_t columns) {
    static microkernel *const *const outer[] = {outer_1, outer_2, outer_4,
                                                outer_4, outer_5, outer_6};
    static microkernel *const few_rows[] = {few_rows_1, few_rows_2, few_rows_3,
                                            few_rows_4, few_rows_5, few_rows_6};
    int64_t width = (columns - 1) / LANES;
    switch (kind) {
    case NNC_OUTER: return outer[rows - 1][width];
    case NNC_FEW_ROWS:
        return columns == PANEL_COLUMNS ? few_rows[rows - 1] : outer[rows - 1][width];
    case NNC_GEMV: return gemv;
    case NNC_LANEWISE: return rows <= 3 ? lanewise_3[width] : lanewise_6[width];
    default: return rows == 1 ? inner_one_row : columns == 1 ? inner_one_column : inner_full;
    }
}
