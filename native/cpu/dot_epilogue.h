// The epilogue of a product by dot-product instructions. It takes a tile of totals from the
// first-level cache, and adds to it, activates it, requantises it and stores it in C.
#pragma once
#include "cpu/contract.h"
#include "cpu/dot_microkernel.h"

typedef struct {
    const nnc_quantized_contract *plan;
    int64_t first_addend, addend_count; // of those that hold floats and that no microkernel added
    bool adds_codes, rounds;
    coding addend, rounding, result;
    float rounding_inverse, result_inverse; // a division would take longer than all the rest
} dot_epilogue;

// Part of a row of C: several whole vectors, or one of `tail` lanes.
typedef struct {
    int64_t column, tail;
    int vectors;
} column_run;

INLINE void add_addends(vec *x, const dot_epilogue *how, const row_pointers *row, column_run run) {
    const int vectors = run.vectors;
    for (int64_t i = how->first_addend; i < how->addend_count; i++) {
        const char *from = row->addends[i] + run.column * REAL_BYTES;
        if (how->plan->product.columns.strides[ADDENDS + i] == 0) {
            EACH_VECTOR x[v] += *(const float *)row->addends[i];
        } else {
            EACH_VECTOR x[v] += load_stored(from, v * LANES, run.tail, NNC_FLOAT32);
        }
    }
    if (how->rounds) {
        EACH_VECTOR {
            vec steps = saturated(x[v] * how->rounding_inverse, how->rounding);
            x[v] = (steps + ROUNDING_SHIFTER - ROUNDING_SHIFTER) * how->rounding.scale;
        }
    }
    if (how->adds_codes) {
        EACH_VECTOR
            x[v] += load_decoded(row->addends[1] + run.column + v * LANES, run.tail, how->addend);
    }
}

INLINE void store_results(vec *x, const dot_epilogue *how, const row_pointers *row,
                          column_run run) {
    const int vectors = run.vectors;
    if (how->plan->clamps) {
        EACH_VECTOR x[v] = at_most(at_least(x[v], splat(how->plan->low)), splat(how->plan->high));
    }
    if (is_byte(how->result.dtype)) {
        char *to = row->c + run.column;
        EACH_VECTOR store_encoded(to + v * LANES, x[v] * how->result_inverse, run.tail, how->result);
    } else {
        char *to = row->c + run.column * REAL_BYTES;
        EACH_VECTOR store_first(to + v * VECTOR_BYTES, x[v], run.tail);
    }
}

INLINE void finish_run(const dot_epilogue *given, const row_pointers *rows, int64_t count,
                       vec *totals, column_run run) {
    // The compiler can keep copies in registers, since no store to C changes those.
    const dot_epilogue how = *given;
    const int vectors = run.vectors;
    const nnc_activation *activation = &how.plan->product.activation;
    bool activates = activation->kind != NNC_IDENTITY;
    vec x[TILE_VECTORS];
    if (activates) {
        for (int64_t r = 0; r < count; r++)
            add_addends(totals + r * TILE_VECTORS, &how, rows + r, run);
        plain_tile tile = {(char *)totals, PANEL_BYTES};
        apply_formula(activation, tile, count, vectors * LANES);
    }
    for (int64_t r = 0; r < count; r++) {
        EACH_VECTOR x[v] = totals[r * TILE_VECTORS + v];
        if (!activates) add_addends(x, &how, rows + r, run);
        store_results(x, &how, rows + r, run);
    }
}

static void finish_tile(const dot_epilogue *how, const row_pointers *rows, int64_t count,
                        vec *totals, range columns) {
    if (columns.count == PANEL_COLUMNS)
        return finish_run(how, rows, count, totals,
                          (column_run){columns.first, LANES, TILE_VECTORS});
    int64_t c = 0;
    if (TILE_VECTORS > 2 && columns.count >= 2 * LANES) {
        finish_run(how, rows, count, totals, (column_run){columns.first, LANES, 2});
        c = 2 * LANES;
    }
    for (; c < columns.count; c += LANES)
        finish_run(how, rows, count, totals + c / LANES,
                   (column_run){columns.first + c, min64(LANES, columns.count - c), 1});
}

static dot_epilogue epilogue_of(const partition *work, bool has_bias) {
    const nnc_quantized_contract *plan = quantized(work);
    char *const *operands = work->operands;
    dot_epilogue how = {
        .plan = plan,
        .first_addend = has_bias,
        .adds_codes = operands[NNC_ADDEND_SCALE] != NULL,
        .rounds = operands[NNC_ROUNDING_SCALE] != NULL,
        .addend =
            coding_at(operands[NNC_ADDEND_SCALE], operands[NNC_ADDEND_ZERO], plan->addend_dtype),
        .rounding = coding_at(operands[NNC_ROUNDING_SCALE], operands[NNC_ROUNDING_ZERO],
                              plan->rounding_dtype),
        .result = coding_at(operands[NNC_C_SCALE], operands[NNC_C_ZERO], plan->c_dtype),
    };
    how.addend_count = !!operands[ADDENDS] + (operands[ADDENDS + 1] && !how.adds_codes);
    how.rounding_inverse = 1 / how.rounding.scale, how.result_inverse = 1 / how.result.scale;
    return how;
}
