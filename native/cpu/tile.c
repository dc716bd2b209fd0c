#include "cpu/tile.h"

#include "cpu/streaming.h"
#include "shared/elements.h"

INLINE void copy_rows(plain_tile to, plain_tile from, int64_t rows, int64_t columns) {
    for (; rows > 0; rows--, to.data += to.row_stride, from.data += from.row_stride) {
        int64_t c = 0;
        for (; c + LANES <= columns; c += LANES)
            store((real *)to.data + c, load((real *)from.data + c));
        if (c < columns)
            store_first((real *)to.data + c, load_first((real *)from.data + c, columns - c),
                        columns - c);
    }
}

INLINE void transpose_square(plain_tile to, plain_tile from, int64_t rows, int64_t columns) {
    vec square[LANES];
    UNROLLED
        for (int c = 0; c < LANES; c++)
            square[c] = c < columns ? load_first(from.data + c * from.row_stride, rows) : splat(0);
    // The stores go to more rows at once than the hardware can prefetch. Long rows continue in a
    // later square to the right, and short ones are followed by the square below.
    int64_t ahead = to.row_stride > 16 * CACHE_LINE ? 2 * CACHE_LINE : LANES * to.row_stride;
    UNROLLED
        for (int r = 0; r < LANES; r++) __builtin_prefetch(to.data + r * to.row_stride + ahead, 1);
    transpose(square);
    UNROLLED
        for (int r = 0; r < LANES; r++)
            if (r < rows) store_first(to.data + r * to.row_stride, square[r], columns);
}

// `to` has `rows` rows, and `from` has `columns` of them.
static void copy_transposed(plain_tile to, plain_tile from, int64_t rows, int64_t columns) {
    for (int64_t c = 0; c < columns; c += LANES) {
        for (int64_t r = 0; r < rows; r += LANES) {
            plain_tile target = {to.data + r * to.row_stride + c * REAL_BYTES, to.row_stride};
            plain_tile source = {from.data + c * from.row_stride + r * REAL_BYTES, from.row_stride};
            if (r + LANES <= rows && c + LANES <= columns)
                transpose_square(target, source, LANES, LANES);
            else
                transpose_square(target, source, min64(LANES, rows - r), min64(LANES, columns - c));
        }
    }
}

// A square that is mostly empty costs more than moving its elements one by one.
INLINE bool worth_transposing(int64_t rows, int64_t columns) {
    return 3 * min64(rows, LANES) * min64(columns, LANES) > LANES * LANES;
}

// With a constant stride and dtype, the compiler vectorises the inner loop.
INLINE void convert_rows(strided_tile strided, plain_tile plain, int64_t rows, int64_t columns,
                         int64_t column_stride, nnc_dtype dtype, bool loads) {
    for (int64_t r = 0; r < rows; r++) {
        char *restrict elements = strided.data + r * strided.row_stride;
        real *restrict values = (real *)(plain.data + r * plain.row_stride);
        for (int64_t c = 0; c < columns; c++) {
            if (loads)
                values[c] = read_element(elements + c * column_stride, dtype);
            else
                write_element(elements + c * column_stride, dtype, values[c]);
        }
    }
}

INLINE void convert_as(strided_tile strided, plain_tile plain, int64_t rows, int64_t columns,
                       nnc_dtype dtype, bool loads) {
    int64_t size = size_of_dtype(dtype), stride = strided.column_stride;
    if (stride == size)
        convert_rows(strided, plain, rows, columns, size, dtype, loads);
    else if (loads && stride == 0)
        convert_rows(strided, plain, rows, columns, 0, dtype, loads);
    else if (loads && dtype == REAL_DTYPE && stride == 2 * size)
        convert_rows(strided, plain, rows, columns, 2 * size, dtype, loads);
    else
        convert_rows(strided, plain, rows, columns, stride, dtype, loads);
}

INLINE void convert(strided_tile strided, plain_tile plain, int64_t rows, int64_t columns,
                    bool loads) {
    switch (strided.dtype) {
    case NNC_FLOAT16: convert_as(strided, plain, rows, columns, NNC_FLOAT16, loads); break;
    case NNC_BFLOAT16: convert_as(strided, plain, rows, columns, NNC_BFLOAT16, loads); break;
    case NNC_FLOAT32: convert_as(strided, plain, rows, columns, NNC_FLOAT32, loads); break;
    case NNC_FLOAT64: convert_as(strided, plain, rows, columns, NNC_FLOAT64, loads); break;
    case NNC_INT8: convert_as(strided, plain, rows, columns, NNC_INT8, loads); break;
    case NNC_UINT8: convert_as(strided, plain, rows, columns, NNC_UINT8, loads); break;
    case NNC_INT32: convert_as(strided, plain, rows, columns, NNC_INT32, loads); break;
    case NNC_INT64: convert_as(strided, plain, rows, columns, NNC_INT64, loads); break;
    case NNC_INT16: convert_as(strided, plain, rows, columns, NNC_INT16, loads); break;
    case NNC_UINT16: convert_as(strided, plain, rows, columns, NNC_UINT16, loads); break;
    case NNC_UINT32: convert_as(strided, plain, rows, columns, NNC_UINT32, loads); break;
    case NNC_UINT64: convert_as(strided, plain, rows, columns, NNC_UINT64, loads); break;
    case NNC_BOOL: convert_as(strided, plain, rows, columns, NNC_BOOL, loads); break;
    }
}

// For tiles of a few columns, where a loop along each row would be all overhead.
static void copy_by_columns(plain_tile to, strided_tile from, int64_t rows, int64_t columns) {
    for (int64_t c = 0; c < columns; c++)
        for (int64_t r = 0; r < rows; r++)
            ((real *)(to.data + r * to.row_stride))[c] =
                *(real *)(from.data + r * from.row_stride + c * from.column_stride);
}

// With a constant `few`, the compiler vectorises `interleave` and `deinterleave` with shuffles.
INLINE void interleave(real *restrict to, plain_tile from, int few, int64_t many) {
    for (int64_t i = 0; i < many; i++)
        for (int j = 0; j < few; j++)
            to[i * few + j] = ((real *)(from.data + j * from.row_stride))[i];
}

INLINE void deinterleave(plain_tile to, const real *restrict from, int few, int64_t many) {
#ifndef __clang__
#pragma GCC ivdep
#endif
    for (int64_t i = 0; i < many; i++)
        for (int j = 0; j < few; j++)
            ((real *)(to.data + j * to.row_stride))[i] = from[i * few + j];
}

// Does the work of copy_transposed if one side is dense and has rows of two to four elements.
// Otherwise returns false.
static bool shuffled(plain_tile to, plain_tile from, int64_t rows, int64_t columns) {
    UNROLLED
        for (int few = 2; few <= 4; few++) {
            if (columns == few && to.row_stride == few * REAL_BYTES)
                return interleave((real *)to.data, from, few, rows), true;
            if (rows == few && from.row_stride == few * REAL_BYTES)
                return deinterleave(to, (real *)from.data, few, columns), true;
        }
    return false;
}

void load_tile(plain_tile to, const strided_tile *from, int64_t rows, int64_t columns) {
    bool native = from->dtype == REAL_DTYPE;
    if (native && from->row_stride == REAL_BYTES &&
        shuffled(to, (plain_tile){from->data, from->column_stride}, rows, columns))
        return;
    if (native && from->column_stride == REAL_BYTES)
        copy_rows(to, (plain_tile){from->data, from->row_stride}, rows, columns);
    else if (native && from->row_stride == REAL_BYTES && from->column_stride != 0 &&
             worth_transposing(rows, columns))
        copy_transposed(to, (plain_tile){from->data, from->column_stride}, rows, columns);
    else if (native && columns < 8 && rows > columns)
        copy_by_columns(to, *from, rows, columns);
    else
        convert(*from, to, rows, columns, true);
}

void store_tile(const strided_tile *to, plain_tile from, int64_t rows, int64_t columns) {
    if (to->dtype == REAL_DTYPE && to->column_stride == REAL_BYTES)
        copy_rows((plain_tile){to->data, to->row_stride}, from, rows, columns);
    else if (to->dtype == REAL_DTYPE && to->row_stride == REAL_BYTES &&
             worth_transposing(rows, columns))
        copy_transposed((plain_tile){to->data, to->column_stride}, from, columns, rows);
    else
        convert(*to, from, rows, columns, false);
}

void stream_tile(const strided_tile *to, plain_tile from, int64_t rows, int64_t columns) {
    int64_t size = size_of_dtype(to->dtype);
    if (to->column_stride != size) return store_tile(to, from, rows, columns);
    if (to->row_stride == columns * size && from.row_stride == columns * REAL_BYTES)
        columns *= rows, rows = 1;
    for (int64_t r = 0; r < rows; r++) {
        char *target = to->data + r * to->row_stride, *source = from.data + r * from.row_stride;
        if (to->dtype == REAL_DTYPE) {
            stream_bytes(target, source, columns * size);
            continue;
        }
        enum { RUN = 128 };
        int64_t converted[RUN];
        for (int64_t c = 0; c < columns; c += RUN) {
            int64_t count = min64(RUN, columns - c);
            store_tile(&(strided_tile){(char *)converted, 0, size, to->dtype},
                       (plain_tile){source + c * REAL_BYTES, 0}, 1, count);
            stream_bytes(target + c * size, (char *)converted, count * size);
        }
    }
}
