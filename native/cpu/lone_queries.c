// Attention for so few queries that reading k and v is all the cost. Vectors run along the
// features. A task takes one part of a head's keys, and reads it as strands, for the reason in
// folding.h.
#include "cpu/attention_arguments.h"
#include "cpu/tile.h"
#include "cpu/transcendental.h"
#include "cpu/walk.h"
#include "runtime/run.h"
#include "runtime/workers.h"
#include "shared/running.h"

#define EXPORT_FORMULA(name, outputs, tensors, arity)
#include "shared/attention_formulas.h"

enum { Y, Q, K, V, KEEP, BIAS, OPERANDS };
enum { STRANDS = 4, BYTES_AHEAD = 1024 };

#define EACH_STRAND UNROLLED for (int s = 0; s < strands; s++)

typedef struct {
    real scores[NNC_KEYS_PER_PART + LANES], mask[NNC_KEYS_PER_PART + LANES];
    real q[NNC_MAX_ATTENTION_FEATURES + LANES], y[NNC_MAX_ATTENTION_FEATURES + LANES];
} workspace;

INLINE vec read_features(plain_tile rows, int64_t key, int64_t first, int64_t count) {
    const real *from = (const real *)(rows.data + key * rows.row_stride) + first;
    __builtin_prefetch((const char *)from + BYTES_AHEAD);
    return count == LANES ? load(from) : load_first(from, count);
}

// These two take `key`, and the keys that follow it at distances of `apart`.
INLINE void score(workspace *memory, plain_tile k, int64_t features, int64_t key, int64_t apart,
                  int strands) {
    vec sums[STRANDS] = {0};
    for (int64_t f = 0; f < features; f += LANES) {
        vec q = load(memory->q + f);
        EACH_STRAND
            sums[s] = multiply_add(
                q, read_features(k, key + s * apart, f, lesser(LANES, features - f)), sums[s]);
    }
    EACH_STRAND memory->scores[key + s * apart] = fold_lanes(sums[s], plus);
}

INLINE void mix(workspace *memory, plain_tile v, int64_t features, int64_t key, int64_t apart,
                int strands) {
    vec powers[STRANDS];
    EACH_STRAND powers[s] = splat(memory->scores[key + s * apart]);
    for (int64_t f = 0; f < features; f += LANES) {
        vec sum = splat(0);
        EACH_STRAND
            sum = multiply_add(
                powers[s], read_features(v, key + s * apart, f, lesser(LANES, features - f)), sum);
        store(memory->y + f, load(memory->y + f) + sum);
    }
}

static void fill_unkept(workspace *memory, const strided_tile *keep, int64_t keys, real fill) {
    load_tile((plain_tile){(char *)memory->mask, 0}, keep, 1, keys);
    for (int64_t j = 0; j < keys; j += LANES)
        store(memory->scores + j,
              formula_kept_score(load(memory->scores + j), load(memory->mask + j), splat(fill)));
}

static void add_bias(workspace *memory, const strided_tile *bias, int64_t keys) {
    load_tile((plain_tile){(char *)memory->mask, 0}, bias, 1, keys);
    for (int64_t j = 0; j < keys; j += LANES)
        store(memory->scores + j,
              formula_biased_score(load(memory->scores + j), load(memory->mask + j)));
}

// Turns scores into powers. Those from `seen` on are out of reach.
static void exponentiate(real *scores, int64_t keys, int64_t seen, real *total, real *peak) {
    for (int64_t j = seen < 0 ? 0 : lesser(seen, keys); j < keys + LANES; j++)
        scores[j] = REAL_LOWEST;
    vec peaks = splat(REAL_LOWEST), totals = splat(0);
    for (int64_t j = 0; j < keys; j += LANES) peaks = greater(load(scores + j), peaks);
    *peak = fold_lanes(peaks, greater);
    for (int64_t j = 0; j < keys; j += LANES) {
        store(scores + j, formula_attention_power(load(scores + j), splat(*peak)));
        totals += load(scores + j);
    }
    *total = fold_lanes(totals, plus);
}

static void part_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_attention *attention = call->arguments;
    workspace *memory = nnc_workspace();
    int64_t parts = pieces(attention->keys, NNC_KEYS_PER_PART), part = task % parts;
    int64_t first = part * NNC_KEYS_PER_PART,
            keys = lesser(NNC_KEYS_PER_PART, attention->keys - first);
    int64_t key_features = attention->key_features, value_features = attention->value_features;
    int64_t apart = keys / STRANDS;
    cursor head;
    seek(&head, &attention->heads, OPERANDS, task / parts);

    for (int64_t query = 0; query < attention->queries; query++) {
        const int64_t rows[OPERANDS] = {query, query, first, first, query, query};
        const int64_t columns[OPERANDS] = {
            [Y] = part * (value_features + 2), [KEEP] = first, [BIAS] = first};
        strided_tile at[OPERANDS];
        for (int i = 0; i < OPERANDS; i++) {
            const nnc_head *operand = &attention->operands[i];
            int64_t offset = head.offset[i] + rows[i] * operand->row_stride +
                             columns[i] * operand->column_stride;
            at[i] = (strided_tile){(char *)((uintptr_t)call->operands[i] + offset),
                                   operand->row_stride, operand->column_stride, operand->dtype};
        }
        plain_tile k = {at[K].data, at[K].row_stride}, v = {at[V].data, at[V].row_stride};
        real *results = (real *)at[Y].data;

        load_tile((plain_tile){(char *)memory->q, 0}, &at[Q], 1, key_features);
        for (int64_t f = 0; f < key_features; f++) memory->q[f] *= (real)attention->factor;
        store(memory->q + key_features, splat(0));
        for (int64_t j = 0; j < apart; j++) score(memory, k, key_features, j, apart, STRANDS);
        for (int64_t j = STRANDS * apart; j < keys; j++) score(memory, k, key_features, j, 0, 1);

        if (call->operands[KEEP]) fill_unkept(memory, &at[KEEP], keys, (real)attention->fill);
        if (call->operands[BIAS]) add_bias(memory, &at[BIAS], keys);
        real *total = results + value_features, *peak = total + 1;
        exponentiate(memory->scores, keys, query + attention->reach + 1 - first, total, peak);
        if (attention->guard == NNC_GUARD_NAN && isnan(*total)) {
            // The total stays NaN, which tells the other parts that their weights are zeros too.
            memset(memory->scores, 0, keys * REAL_BYTES);
            *peak = 0;
        }

        memset(memory->y, 0, (value_features + LANES) * REAL_BYTES);
        for (int64_t j = 0; j < apart; j++) mix(memory, v, value_features, j, apart, STRANDS);
        for (int64_t j = STRANDS * apart; j < keys; j++) mix(memory, v, value_features, j, 0, 1);
        memcpy(results, memory->y, value_features * REAL_BYTES);
    }
}

// A row of y holds, for each part: the values' sum by their powers, the powers' total, and the
// peak.
EXPORTED int VARIANT(lone_queries)(const nnc_attention *attention, char *const *operands) {
    int64_t tasks = attention->heads.count * pieces(attention->keys, NNC_KEYS_PER_PART);
    nnc_parallel_for(tasks, part_task, &(kernel_call){attention, operands});
    return NNC_OK;
}
