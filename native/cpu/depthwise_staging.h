// Moves a depthwise convolution's pixels between the images and a task's cells. See depthwise.c.
#pragma once
#include "cpu/code_vectors.h"
#include "cpu/depthwise.h"

// Outputs are stored whenever there are about this many, while they are in the L1 cache.
enum { OUTPUTS_AT_ONCE = 64 };

INLINE bool has_adjacent_reals(strided_tile pixels) {
    return pixels.dtype == REAL_DTYPE && pixels.column_stride == REAL_BYTES;
}

// Returns how many lanes of a cell's vector hold channels.
INLINE int64_t lanes_of(range channels, int vector) {
    return channels.count > vector * LANES ? min64(channels.count - vector * LANES, LANES) : 0;
}

static void load_cells(cell *to, strided_tile from, int64_t count, range channels) {
    if (has_adjacent_reals(from)) {
        for (int64_t i = 0; i < count; i++, from.data += from.row_stride) EACH_VECTOR to[i][v] = load_first(from.data + v * VECTOR_BYTES, lanes_of(channels, v));
        return;
    }
    // Stale lanes could be subnormal, which would slow the arithmetic.
    if (channels.count < NNC_CELL_CHANNELS) clear(to, count);
    load_tile(as_tile(to), &from, count, channels.count);
}

INLINE bool holds_codes(nnc_dtype dtype) { return dtype == NNC_INT8 || dtype == NNC_UINT8; }

// Stages a row of pixels of x. Codes have adjacent channels.
static void load_inputs(const job *work, cell *to, strided_tile from, int64_t count,
                        range channels) {
#ifdef NNC_REAL_F32
    if (holds_codes(from.dtype)) {
        coding how = coding_at(work->operands[X_SCALE], work->operands[X_ZERO], from.dtype);
        if (channels.count < NNC_CELL_CHANNELS) clear(to, count);
        for (int64_t c = 0; c < channels.count; c += LANES) {
            const char *pixel = from.data + c;
            int64_t lanes = min64(LANES, channels.count - c);
            for (int64_t i = 0; i < count; i++, pixel += from.row_stride)
                to[i][c / LANES] = load_decoded(pixel, lanes, how);
        }
        return;
    }
#endif
    (void)work;
    load_cells(to, from, count, channels);
}

// With a constant `kind`, the loop has no branches.
INLINE void store_pixels(char *to, int64_t stride, const vec *from, int64_t count, int64_t lanes,
                         nnc_activation activation, nnc_activation_kind kind) {
    activation.kind = kind;
    for (; count > 0; count--, to += stride, from += CELL_VECTORS) {
        vec value = *from;
        ACTIVATE_IN_REGISTERS(&activation, , value);
        __builtin_prefetch(to + OUTPUTS_AT_ONCE * stride, 1, 2);
        store_first(to, value, lanes);
    }
}

// Activates and stores a row of pixels of y. Codes have adjacent channels.
static void store_outputs(const job *work, strided_tile to, cell *from, int64_t count,
                          range channels) {
    const nnc_activation activation = work->plan->activation; // which no store can change
    if (has_adjacent_reals(to)) {
        activate_in_cache(&activation, as_tile(from), count, NNC_CELL_CHANNELS);
        EACH_VECTOR {
            char *pixel = to.data + v * VECTOR_BYTES;
            int64_t lanes = lanes_of(channels, v);
            if (activation.kind == NNC_CLAMP)
                store_pixels(pixel, to.row_stride, &from[0][v], count, lanes, activation,
                             NNC_CLAMP);
            else if (activation.kind == NNC_HARD_SWISH)
                store_pixels(pixel, to.row_stride, &from[0][v], count, lanes, activation,
                             NNC_HARD_SWISH);
            else
                store_pixels(pixel, to.row_stride, &from[0][v], count, lanes, activation,
                             activation.kind);
        }
        return;
    }
    if (activation.kind) apply_formula(&activation, as_tile(from), count, NNC_CELL_CHANNELS);
#ifdef NNC_REAL_F32
    if (holds_codes(to.dtype)) {
        coding how = coding_at(work->operands[Y_SCALE], work->operands[Y_ZERO], to.dtype);
        vec low = splat(work->plan->low), high = splat(work->plan->high);
        float inverse = 1 / how.scale;
        bool clamps = work->plan->clamps;
        for (int64_t c = 0; c < channels.count; c += LANES) {
            char *pixel = to.data + c;
            int64_t lanes = min64(LANES, channels.count - c);
            for (int64_t i = 0; i < count; i++, pixel += to.row_stride) {
                vec value = from[i][c / LANES];
                if (clamps) value = at_most(at_least(value, low), high);
                store_encoded(pixel, value * inverse, lanes, how);
            }
        }
        return;
    }
#endif
    store_tile(&to, as_tile(from), count, channels.count);
}

static void stage_inputs(const job *work, const block *at, cell *to) {
    const nnc_depthwise *plan = work->plan;
    range rows = at->down.inputs, columns = at->across.inputs;
    int64_t before = min64(columns.first < 0 ? -columns.first : 0, columns.count);
    int64_t inside = min64(end_of(columns), plan->width.inputs) - (columns.first + before);
    for (int64_t r = rows.first; r < end_of(rows); r++, to += columns.count) {
        if (r < 0 || r >= plan->height.inputs || inside <= 0) {
            clear(to, columns.count);
            continue;
        }
        clear(to, before);
        load_inputs(work, to + before, image_tile(work, at, X, r, columns.first + before), inside,
                    at->channels);
        clear(to + before + inside, columns.count - before - inside);
    }
}

// Stores the block's outputs in the image or, unless `stores`, loads their gradients from it.
static void move_outputs(const job *work, const block *at, cell *cells, bool stores) {
    const nnc_depthwise *plan = work->plan;
    range rows = at->down.outputs, columns = at->across.outputs;
    if (plan->height.y_stride == columns.count * plan->width.y_stride)
        columns.count *= rows.count, rows.count = 1;
    for (int64_t r = rows.first; r < end_of(rows); r++, cells += columns.count) {
        strided_tile place = image_tile(work, at, Y, r, columns.first);
        if (stores)
            store_outputs(work, place, cells, columns.count, at->channels);
        else
            load_cells(cells, place, columns.count, at->channels);
    }
}
