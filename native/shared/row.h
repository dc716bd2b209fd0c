// The state of one row in a kernel of rows.h: its operands, and its statistics so far.
#pragma once
#include "shared/row_arguments.h"

enum { RESULT, SOURCE, DY, SCALE, BIAS, DSCALE, DBIAS, ROW_OPERANDS };
enum { MAX_SUMS = 4 };
// A lane adds this many terms plainly, then adds their sum with compensation. That bounds the
// rounding error of a long row.
enum { PLAIN_TERMS = 16 };
// The mean of this many leading elements is the first estimate of the row's mean. No row is
// shorter.
enum { LEADING_ELEMENTS = 16 };

typedef struct {
    const nnc_rows *arguments;
    real *data[ROW_OPERANDS];
    int64_t length;
    bool opens_part;
    vec scale, bias; // stand in for operands that are absent
    vec prescale;    // a power of two that scales the source, and hence the statistics below
    vec centre, factor, offset, dy_mean, dy_slope;
} row;

// Processes one span of a row, and sets `terms` to that span's terms of any sums that the pass
// takes.
typedef void pass(const row *r, span at, vec *terms);

// Returns row `index` of a part. `offsets` come from the loop nest.
INLINE row row_at(const nnc_rows *arguments, char *const *operands, const int64_t *offsets,
                  int64_t part, int64_t index) {
    row r;
    r.arguments = arguments;
    r.opens_part = index == 0;
    r.length = arguments->length;
    r.scale = r.prescale = splat(1);
    r.bias = r.centre = r.factor = r.offset = r.dy_mean = r.dy_slope = splat(0);
    UNROLLED
        for (int i = 0; i < ROW_OPERANDS; i++) {
            int64_t offset = offsets[i] + (i < DSCALE ? 0 : part * arguments->part_stride);
            r.data[i] = operands[i] ? (real *)(operands[i] + offset) : 0;
        }
    return r;
}

// One channel of a row, as a row with a single scale and bias.
INLINE row channel_of(const row *r, int64_t channel) {
    row run = *r;
    run.length = r->length / r->arguments->channels;
    UNROLLED
        for (int i = 0; i < ROW_OPERANDS; i++)
            run.data[i] = i < SCALE && r->data[i] ? r->data[i] + channel * run.length : 0;
    if (r->data[SCALE]) run.scale = splat(r->data[SCALE][channel]);
    if (r->data[BIAS]) run.bias = splat(r->data[BIAS][channel]);
    return run;
}
