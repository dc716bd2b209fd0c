#include "cpu/strip.h"

#include "cpu/tile_epilogue.h"

// An x86 address reaches three rows from one pointer, so twelve rows take four.
enum { ROWS_PER_POINTER = 3, POINTERS = TALLEST / ROWS_PER_POINTER };

#define EACH_POINTER UNROLLED for (int p = 0; p * ROWS_PER_POINTER < rows; p++)

typedef vec tall_sums[TALLEST][TILE_VECTORS];

// How far a strip has got.
typedef struct {
    int64_t row, left_in_line;
    char *c;
    prefetcher prefetches;
} cursor;

INLINE void add_step(tall_sums sum, const char *const *a, int64_t stride, const char *b, int rows,
                     int vectors) {
    vec b_row[TILE_VECTORS];
    EACH_VECTOR b_row[v] = load(b + v * VECTOR_BYTES);
    EACH_ROW {
        const char *row = a[r / ROWS_PER_POINTER] + r % ROWS_PER_POINTER * stride;
        vec factor = splat(*(const real *)row);
        EACH_VECTOR sum[r][v] = multiply_add(factor, b_row[v], sum[r][v]);
    }
}

INLINE void advance_rows(const char **a, int rows) {
    EACH_POINTER {
        a[p] += REAL_BYTES;
        __asm__("" : "+r"(a[p])); // otherwise the compiler keeps a pointer for each row
    }
}

// Unlike `prefetch_next`, this is called in every step, whatever the number of registers.
INLINE void prefetch_one(prefetcher *prefetches) {
    __builtin_prefetch((const void *)prefetches->lines[prefetches->place >> PACE_BITS], 0, 2);
    prefetches->place += prefetches->pace;
}

INLINE void sum_tile(tall_sums sum, const strip *whole, int64_t row, prefetcher *prefetches,
                     int rows, int vectors) {
    EACH_ROW
        EACH_VECTOR sum[r][v] = splat(0);
    const char *b = whole->b;
    int64_t stride = whole->a_stride;
    for (const depth_run *run = whole->runs; run < whole->runs_end; run++) {
        const char *a[POINTERS];
        EACH_POINTER a[p] = whole->a + run->a_offset + (row + p * ROWS_PER_POINTER) * stride;
        const char *end = b + run->length * vectors * VECTOR_BYTES;
        _Pragma("GCC unroll 1") for (; b < end; b += vectors * VECTOR_BYTES) {
            prefetch_one(prefetches);
            add_step(sum, a, stride, b, rows, vectors);
            advance_rows(a, rows);
        }
    }
}

INLINE void add_addend(tall_sums sum, strip_addend addend, int64_t row, int rows, int vectors,
                       int64_t tail) {
    if (addend.row_stride == 0) {
        EACH_VECTOR {
            vec bias = load_part(addend.data, v, vectors, tail);
            EACH_ROW sum[r][v] += bias;
        }
        return;
    }
    const char *from = addend.data + row * addend.row_stride;
    EACH_ROW {
        EACH_VECTOR sum[r][v] += load_part(from, v, vectors, tail);
        from += addend.row_stride;
        __asm__("" : "+r"(from));
    }
}

INLINE void multiply_tile(const strip *whole, cursor *at, int rows, int vectors) {
    tall_sums sum;
    sum_tile(sum, whole, at->row, &at->prefetches, rows, vectors);
    __asm__ volatile("" : "+r"(whole)); // as `reread` does
    int64_t tail = whole->column_count - (vectors - 1) * LANES;
    for (int64_t i = 0; i < whole->addend_count; i++)
        add_addend(sum, whole->addends[i], at->row, rows, vectors, tail);
    if (whole->activation) ACTIVATE_IN_REGISTERS(whole->activation, EACH_ROW EACH_VECTOR, sum[r][v]);

    int64_t stride = whole->c_stride, across = whole->c_vector_stride;
    int64_t length = whole->line_length, gap = whole->line_gap, ahead = 2 * rows * stride;
    char *c = at->c;
    EACH_ROW {
        EACH_VECTOR {
            __builtin_prefetch(c + ahead + v * across, 1, 3);
            store_first(c + v * across, sum[r][v], v < vectors - 1 ? LANES : tail);
        }
        c += stride;
        if (__builtin_expect(--at->left_in_line == 0, 0)) at->left_in_line = length, c += gap;
        __asm__("" : "+r"(c));
    }
    at->c = c, at->row += rows;
}

INLINE void multiply_tiles(strip *whole, int vectors) {
    const int rows = tile_height(vectors);
    cursor at = {0, whole->line_length, whole->c, whole->prefetches};
    while (whole->row_count - at.row >= rows) multiply_tile(whole, &at, rows, vectors);
    while (whole->row_count - at.row >= 4) multiply_tile(whole, &at, 4, vectors);
    if (whole->row_count - at.row >= 2) multiply_tile(whole, &at, 2, vectors);
    if (whole->row_count - at.row >= 1) multiply_tile(whole, &at, 1, vectors);
    whole->prefetches = at.prefetches;
}

// Each width is a function of its own, which gives the compiler's register allocator less to do.
#define DEFINE_WIDTH(vectors)                                                                      \
    static void strip_of_##vectors(strip *whole) {                                                 \
        if (vectors <= TILE_VECTORS) multiply_tiles(whole, vectors);                               \
    }

DEFINE_WIDTH(1)
DEFINE_WIDTH(2)
DEFINE_WIDTH(3)
DEFINE_WIDTH(4)

void multiply_strip(strip *whole) {
    static void (*const widths[])(strip *) = {strip_of_1, strip_of_2, strip_of_3, strip_of_4};
    widths[(whole->column_count - 1) / LANES](whole);
}
