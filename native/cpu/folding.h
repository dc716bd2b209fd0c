// The inner loops of reductions. They read a tile as several strands at once, far apart, since each
// page in use gets a prefetcher of its own: on a Xeon, that drew a third more from memory.
#pragma once
#include "cpu/arguments.h"
#include "cpu/tile.h"
#include "shared/running.h"

enum { MOST_RESULTS = 4, ROW_STRANDS = 4, COLUMN_STRANDS = 8 };
// A strand advances by a cache line of floats at a time, and fetches this far ahead.
enum { STRIDE = 16, STRAND_AHEAD_BYTES = 768 };

typedef real per_output[NNC_TILE_CAPACITY + 5 * LANES]; // the excess keeps cache sets apart

typedef struct {
    vec x, y, centre, position;
} term_inputs;

// A tile to fold into `totals`: one total for each column if `across`, else for each row.
typedef struct {
    plain_tile x, y;
    int64_t rows, columns, first_position;
    per_output *totals, *lost; // of each result
    const real *centres;
    bool narrow, across;
} fold;

typedef struct {
    vec (*term)(int result, term_inputs);
    int results;
    vec (*combine)(vec, vec);
    real identity;
    int streams;
    bool narrow; // the streams are floats
} rule;

#define EACH_RESULT UNROLLED for (int k = 0; k < rule.results; k++)
#define EACH_STRAND UNROLLED for (int s = 0; s < strands; s++)

INLINE int element_bytes(rule rule) { return rule.narrow ? 4 : REAL_BYTES; }

INLINE const char *place(rule rule, plain_tile tile, int64_t row, int64_t column) {
    return tile.data + row * tile.row_stride + column * element_bytes(rule);
}

INLINE vec read_stream(rule rule, plain_tile tile, int64_t row, int64_t column, int64_t count) {
    const char *from = place(rule, tile, row, column);
#ifdef NNC_REAL_F64
    if (rule.narrow) return load_widened(from, count);
#endif
    return count == LANES ? load(from) : load_first(from, count);
}

INLINE term_inputs inputs_at(rule rule, const fold *tile, int64_t row, int64_t column,
                             int64_t count, vec centre, vec position) {
    vec x = read_stream(rule, tile->x, row, column, count);
    vec y = rule.streams > 1 ? read_stream(rule, tile->y, row, column, count) : x;
    return (term_inputs){x, y, centre, position};
}

// `skip` is how far the next row starts after the end of this one, if the fetch lies beyond that.
INLINE void fetch_ahead(rule rule, const fold *tile, int64_t row, int64_t column, int64_t skip) {
    UNROLLED
        for (int line = 0; line < STRIDE * element_bytes(rule); line += 64) {
            int64_t ahead = STRAND_AHEAD_BYTES + skip + line;
            __builtin_prefetch(place(rule, tile->x, row, column) + ahead);
            if (rule.streams > 1) __builtin_prefetch(place(rule, tile->y, row, column) + ahead);
        }
}

INLINE bool compensates(rule rule) {
    return REAL_DTYPE == NNC_FLOAT64 && rule.combine == plus && !rule.narrow;
}

// A second stream, or a compensated total, takes the registers of another strand.
INLINE int strands_of(rule rule, int most) {
    return rule.streams > 1 || compensates(rule) ? most / 2 : most;
}

INLINE running join(rule rule, running so_far, vec term) {
    return compensates(rule) ? plus_exactly(so_far, term)
                             : (running){rule.combine(so_far.total, term), so_far.lost};
}

INLINE void join_lanes(rule rule, running lanes, real *total, real *lost) {
    real found = fold_lanes(compensates(rule) ? settled(lanes) : lanes.total, rule.combine);
    running row = join(rule, (running){splat(*total), splat(*lost)}, splat(found));
    *total = row.total[0];
    if (compensates(rule)) *lost = row.lost[0];
}

// Runs of `length` elements along rows. Each starts some rows and columns after the last.
typedef struct {
    int64_t row, column, length, rows_apart, columns_apart;
} runs;

INLINE term_inputs run_inputs(rule rule, const fold *tile, runs at, int strand, int64_t done,
                              int64_t count) {
    int64_t row = at.row + strand * at.rows_apart,
            column = at.column + strand * at.columns_apart + done;
    return inputs_at(rule, tile, row, column, count, splat(tile->centres[row]),
                     lane_numbers() + (real)(tile->first_position + column));
}

INLINE void fold_runs(rule rule, const fold *tile, runs at, int strands) {
    vec nothing = splat(rule.identity);
    running lanes[ROW_STRANDS][MOST_RESULTS];
    EACH_STRAND
        EACH_RESULT lanes[s][k] = (running){nothing, splat(0)};
    int64_t done = 0;
    for (; strands > 1 && done + STRIDE <= at.length; done += STRIDE) {
        EACH_STRAND {
            fetch_ahead(rule, tile, at.row + s * at.rows_apart,
                        at.column + s * at.columns_apart + done, 0);
            vec group[MOST_RESULTS];
            UNROLLED
                for (int i = 0; i < STRIDE; i += LANES) {
                    term_inputs inputs = run_inputs(rule, tile, at, s, done + i, LANES);
                    EACH_RESULT
                        group[k] =
                            i ? rule.combine(group[k], rule.term(k, inputs)) : rule.term(k, inputs);
                }
            EACH_RESULT lanes[s][k] = join(rule, lanes[s][k], group[k]);
        }
    }
    for (; done < at.length; done += LANES) {
        int64_t count = lesser(LANES, at.length - done);
        EACH_STRAND {
            term_inputs inputs = run_inputs(rule, tile, at, s, done, count);
            EACH_RESULT
                lanes[s][k] = join(rule, lanes[s][k],
                                   choose(first_lanes(count), rule.term(k, inputs), nothing));
        }
    }
    EACH_STRAND {
        int64_t row = at.row + s * at.rows_apart;
        EACH_RESULT join_lanes(rule, lanes[s][k], tile->totals[k] + row, tile->lost[k] + row);
    }
}

// The strands are rows, and then pieces of each row that is left over.
INLINE void fold_each_row(rule rule, const fold *tile) {
    int strands = strands_of(rule, ROW_STRANDS);
    int64_t columns = tile->columns, apart = tile->rows / strands;
    int64_t piece = columns / (strands * STRIDE) * STRIDE;
    for (int64_t r = 0; r < tile->rows; r = r + 1 == apart ? strands * apart : r + 1) {
        bool is_alone = r >= apart;
        fold_runs(rule, tile,
                  is_alone ? (runs){r, 0, piece, 0, piece} : (runs){r, 0, columns, apart, 0},
                  strands);
        if (is_alone)
            fold_runs(rule, tile, (runs){r, strands * piece, columns - strands * piece, 0, 0}, 1);
    }
}

INLINE void fold_band_at(rule rule, const fold *tile, int64_t row, int64_t apart, int strands,
                         int64_t column, int64_t count) {
    vec centre = load(tile->centres + column), group[MOST_RESULTS];
    EACH_STRAND {
        vec position = splat((real)(tile->first_position + row + s * apart));
        term_inputs inputs =
            inputs_at(rule, tile, row + s * apart, column, count, centre, position);
        EACH_RESULT group[k] = s ? rule.combine(group[k], rule.term(k, inputs)) : rule.term(k, inputs);
    }
    EACH_RESULT {
        real *totals = tile->totals[k] + column, *lost = tile->lost[k] + column;
        running columns = join(rule, (running){load(totals), load(lost)}, group[k]);
        store(totals, columns.total);
        if (compensates(rule)) store(lost, columns.lost);
    }
}

INLINE void fold_band(rule rule, const fold *tile, int64_t row, int64_t apart, int strands) {
    int64_t columns = tile->columns, c = 0;
    int64_t gap = tile->x.row_stride - columns * element_bytes(rule);
    for (; c + STRIDE <= columns; c += STRIDE) {
        bool nears_end = (columns - c) * element_bytes(rule) <= STRAND_AHEAD_BYTES;
        EACH_STRAND fetch_ahead(rule, tile, row + s * apart, c, nears_end ? gap : 0);
#pragma GCC unroll 1
        for (int i = 0; i < STRIDE; i += LANES)
            fold_band_at(rule, tile, row, apart, strands, c + i, LANES);
    }
    for (; c < columns; c += LANES)
        fold_band_at(rule, tile, row, apart, strands, c, lesser(LANES, columns - c));
}

// The strands of a band of rows also share each load and store of the totals.
INLINE void fold_each_column(rule rule, const fold *tile) {
    int strands = strands_of(rule, COLUMN_STRANDS);
    int64_t apart = tile->rows / strands;
    for (int64_t r = 0; r < apart; r++) fold_band(rule, tile, r, apart, strands);
    for (int64_t r = strands * apart; r < tile->rows; r++) fold_band(rule, tile, r, 0, 1);
}

INLINE void fold_tile(rule rule, fold tile) {
    if (REAL_DTYPE == NNC_FLOAT64 && tile.narrow) {
        rule.narrow = true;
        tile.across ? fold_each_column(rule, &tile) : fold_each_row(rule, &tile);
    } else {
        tile.across ? fold_each_column(rule, &tile) : fold_each_row(rule, &tile);
    }
}
