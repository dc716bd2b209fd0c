// One row of a kernel in rows.h, and what is known of it so far.
#pragma once
#include "shared/row_arguments.h"

enum { RESULT, SOURCE, DY, SCALE, BIAS, DSCALE, DBIAS, ROW_OPERANDS };
enum { MOST_SUMS = 4 };
// A lane adds up this many terms plainly. Adding such sums exactly keeps a long row from drifting.
enum { PLAIN_TERMS = 16 };
// The mean of this many first elements is a guess at the row's. No row is shorter.
enum { OPENING = 16 };

typedef struct {
    const nnc_rows *arguments;
    real *data[ROW_OPERANDS];
    int64_t length;
    bool opens_part;
    vec scale, bias; // stand in for operands that are absent
    vec zoom;        // a power of two that multiplies the source, and so is in the statistics below
    vec centre, factor, offset, drift, tilt;
} row;

// Does a pass's work at one place, and there sets the terms of the sums that the pass takes.
typedef void pass(const row *r, span at, vec *terms);

// Row `index` of a part. `offsets` are those of the walk.
INLINE row row_at(const nnc_rows *arguments, char *const *operands, const int64_t *offsets,
                  int64_t part, int64_t index) {
    row r;
    r.arguments = arguments;
    r.opens_part = index == 0;
    r.length = arguments->length;
    r.scale = r.zoom = splat(1);
    r.bias = r.centre = r.factor = r.offset = r.drift = r.tilt = splat(0);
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
