// The inner loops of reductions. They read a tile as several streams at once, far apart in memory,
// since the hardware prefetcher tracks each page separately. On a Xeon, that raised the memory
// bandwidth by a third.
#pragma once
#include "cpu/arguments.h"
#include "cpu/tile.h"
#include "shared/compensated_sum.h"

enum { MAX_RESULTS = 4, ROW_STREAMS = 4, COLUMN_STREAMS = 8 };
// A stream advances by one cache line of floats at a time, and prefetches this far ahead.
enum { STRIDE = 16, PREFETCH_BYTES = 768 };

typedef real per_output[NNC_TILE_CAPACITY + 5 * LANES]; // the padding avoids cache set conflicts

typedef struct {
    vec x, y, centre, position;
} term_inputs;

// A tile to reduce into `totals`: one total for each column if `across`, else one for each row.
typedef struct {
    plain_tile x, y;
    int64_t rows, columns, first_position;
    per_output *totals, *error; // of each result
    const real *centres;
    bool narrow, across;
} input_tile;

typedef struct {
    vec (*term)(int result, term_inputs);
    int results;
    vec (*combine)(vec, vec);
    real identity;
    int operand_count;
    bool narrow; // the operands are float32
} rule;

#define EACH_RESULT UNROLLED for (int k = 0; k < rule.results; k++)
#define EACH_STREAM UNROLLED for (int s = 0; s < streams; s++)

INLINE int element_bytes(rule rule) { return rule.narrow ? 4 : REAL_BYTES; }

INLINE const char *place(rule rule, plain_tile tile, int64_t row, int64_t column) {
    return tile.data + row * tile.row_stride + column * element_bytes(rule);
}

INLINE vec read_operand(rule rule, plain_tile tile, int64_t row, int64_t column, int64_t count) {
    const char *from = place(rule, tile, row, column);
#ifdef NNC_REAL_F64
    if (rule.narrow) return load_widened(from, count);
#endif
    return count == LANES ? load(from) : load_first(from, count);
}

INLINE term_inputs inputs_at(rule rule, const input_tile *tile, int64_t row, int64_t column,
                             int64_t count, vec centre, vec position) {
    vec x = read_operand(rule, tile->x, row, column, count);
    vec y = rule.operand_count > 1 ? read_operand(rule, tile->y, row, column, count) : x;
    return (term_inputs){x, y, centre, position};
}

// If the prefetch lies beyond the end of this row, `skip` is the gap between that end and the next
// row.
INLINE void prefetch_ahead(rule rule, const input_tile *tile, int64_t row, int64_t column,
                           int64_t skip) {
    UNROLLED
        for (int line = 0; line < STRIDE * element_bytes(rule); line += 64) {
            int64_t ahead = PREFETCH_BYTES + skip + line;
            __builtin_prefetch(place(rule, tile->x, row, column) + ahead);
            if (rule.operand_count > 1)
                __builtin_prefetch(place(rule, tile->y, row, column) + ahead);
        }
}

INLINE bool compensates(rule rule) {
    return REAL_DTYPE == NNC_FLOAT64 && rule.combine == plus && !rule.narrow;
}

// A second operand, or a compensated sum, doubles the registers that a stream needs.
INLINE int stream_count(rule rule, int most) {
    return rule.operand_count > 1 || compensates(rule) ? most / 2 : most;
}

INLINE compensated_sum accumulate(rule rule, compensated_sum so_far, vec term) {
    return compensates(rule) ? compensated_add(so_far, term)
                             : (compensated_sum){rule.combine(so_far.total, term), so_far.error};
}

INLINE void merge_lanes(rule rule, compensated_sum lanes, real *total, real *error) {
    real found =
        reduce_lanes(compensates(rule) ? compensated_value(lanes) : lanes.total, rule.combine);
    compensated_sum row =
        accumulate(rule, (compensated_sum){splat(*total), splat(*error)}, splat(found));
    *total = row.total[0];
    if (compensates(rule)) *error = row.error[0];
}

// One run of `length` elements along a row for each stream. Each starts `rows_apart` rows and
// `columns_apart` columns after the previous one.
typedef struct {
    int64_t row, column, length, rows_apart, columns_apart;
} runs;

INLINE term_inputs run_inputs(rule rule, const input_tile *tile, runs at, int stream, int64_t done,
                              int64_t count) {
    int64_t row = at.row + stream * at.rows_apart,
            column = at.column + stream * at.columns_apart + done;
    return inputs_at(rule, tile, row, column, count, splat(tile->centres[row]),
                     lane_numbers() + (real)(tile->first_position + column));
}

INLINE void reduce_runs(rule rule, const input_tile *tile, runs at, int streams) {
    vec identity = splat(rule.identity);
    compensated_sum lanes[ROW_STREAMS][MAX_RESULTS];
    EACH_STREAM
        EACH_RESULT lanes[s][k] = (compensated_sum){identity, splat(0)};
    int64_t done = 0;
    for (; streams > 1 && done + STRIDE <= at.length; done += STRIDE) {
        EACH_STREAM {
            prefetch_ahead(rule, tile, at.row + s * at.rows_apart,
                           at.column + s * at.columns_apart + done, 0);
            vec group[MAX_RESULTS];
            UNROLLED
                for (int i = 0; i < STRIDE; i += LANES) {
                    term_inputs inputs = run_inputs(rule, tile, at, s, done + i, LANES);
                    EACH_RESULT
                        group[k] =
                            i ? rule.combine(group[k], rule.term(k, inputs)) : rule.term(k, inputs);
                }
            EACH_RESULT lanes[s][k] = accumulate(rule, lanes[s][k], group[k]);
        }
    }
    for (; done < at.length; done += LANES) {
        int64_t count = min64(LANES, at.length - done);
        EACH_STREAM {
            term_inputs inputs = run_inputs(rule, tile, at, s, done, count);
            EACH_RESULT
                lanes[s][k] = accumulate(
                    rule, lanes[s][k], choose(first_lanes(count), rule.term(k, inputs), identity));
        }
    }
    EACH_STREAM {
        int64_t row = at.row + s * at.rows_apart;
        EACH_RESULT merge_lanes(rule, lanes[s][k], tile->totals[k] + row, tile->error[k] + row);
    }
}

// Reduces each row to one total. The streams are different rows. A row that is left over is cut
// into pieces, which then serve as the streams.
INLINE void reduce_each_row(rule rule, const input_tile *tile) {
    int streams = stream_count(rule, ROW_STREAMS);
    int64_t columns = tile->columns, apart = tile->rows / streams;
    int64_t piece = columns / (streams * STRIDE) * STRIDE;
    for (int64_t r = 0; r < tile->rows; r = r + 1 == apart ? streams * apart : r + 1) {
        bool is_alone = r >= apart;
        reduce_runs(rule, tile,
                    is_alone ? (runs){r, 0, piece, 0, piece} : (runs){r, 0, columns, apart, 0},
                    streams);
        if (is_alone)
            reduce_runs(rule, tile, (runs){r, streams * piece, columns - streams * piece, 0, 0}, 1);
    }
}

INLINE void reduce_band_at(rule rule, const input_tile *tile, int64_t row, int64_t apart,
                           int streams, int64_t column, int64_t count) {
    vec centre = load(tile->centres + column), group[MAX_RESULTS];
    EACH_STREAM {
        vec position = splat((real)(tile->first_position + row + s * apart));
        term_inputs inputs =
            inputs_at(rule, tile, row + s * apart, column, count, centre, position);
        EACH_RESULT group[k] = s ? rule.combine(group[k], rule.term(k, inputs)) : rule.term(k, inputs);
    }
    EACH_RESULT {
        real *totals = tile->totals[k] + column, *error = tile->error[k] + column;
        compensated_sum columns =
            accumulate(rule, (compensated_sum){load(totals), load(error)}, group[k]);
        store(totals, columns.total);
        if (compensates(rule)) store(error, columns.error);
    }
}

INLINE void reduce_band(rule rule, const input_tile *tile, int64_t row, int64_t apart,
                        int streams) {
    int64_t columns = tile->columns, c = 0;
    int64_t gap = tile->x.row_stride - columns * element_bytes(rule);
    for (; c + STRIDE <= columns; c += STRIDE) {
        bool nears_end = (columns - c) * element_bytes(rule) <= PREFETCH_BYTES;
        EACH_STREAM prefetch_ahead(rule, tile, row + s * apart, c, nears_end ? gap : 0);
#pragma GCC unroll 1
        for (int i = 0; i < STRIDE; i += LANES)
            reduce_band_at(rule, tile, row, apart, streams, c + i, LANES);
    }
    for (; c < columns; c += LANES)
        reduce_band_at(rule, tile, row, apart, streams, c, min64(LANES, columns - c));
}

// Reduces each column to one total. The streams are a band of rows, which share each load and store
// of the totals.
INLINE void reduce_each_column(rule rule, const input_tile *tile) {
    int streams = stream_count(rule, COLUMN_STREAMS);
    int64_t apart = tile->rows / streams;
    for (int64_t r = 0; r < apart; r++) reduce_band(rule, tile, r, apart, streams);
    for (int64_t r = streams * apart; r < tile->rows; r++) reduce_band(rule, tile, r, 0, 1);
}

INLINE void reduce_tile(rule rule, input_tile tile) {
    if (REAL_DTYPE == NNC_FLOAT64 && tile.narrow) {
        rule.narrow = true;
        tile.across ? reduce_each_column(rule, &tile) : reduce_each_row(rule, &tile);
    } else {
        tile.across ? reduce_each_column(rule, &tile) : reduce_each_row(rule, &tile);
    }
}
