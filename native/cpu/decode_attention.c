// Decode attention: attention for one or a few queries, as when a language model generates a token
// against its KV cache. Flash attention gives each query a vector lane and would leave most lanes
// idle, so here vectors run along the features. Nearly all the time goes to reading k and v.
//
// To give every core work, the keys are cut into splits of NNC_KEYS_PER_SPLIT, as in
// flash-decoding. A task computes the softmax of one split of one head, relative to that split's
// own maximum. The planner then rescales the splits to their common maximum and adds them up. A
// task reads its keys as several streams at once, for the reason given in reduce_loops.h.
#include "cpu/attention_arguments.h"
#include "cpu/iterator.h"
#include "cpu/tile.h"
#include "cpu/transcendental.h"
#include "runtime/run.h"
#include "runtime/thread_pool.h"
#include "shared/compensated_sum.h"

#define EXPORT_FORMULA(name, outputs, tensors, arity)
#include "shared/attention_formulas.h"

enum { Y, Q, K, V, KEEP, BIAS, OPERANDS };
enum { STREAMS = 4, PREFETCH_BYTES = 1024 };

#define EACH_STREAM UNROLLED for (int s = 0; s < streams; s++)

typedef struct {
    real scores[NNC_KEYS_PER_SPLIT + LANES], mask[NNC_KEYS_PER_SPLIT + LANES];
    real q[NNC_MAX_ATTENTION_FEATURES + LANES], y[NNC_MAX_ATTENTION_FEATURES + LANES];
} workspace;

INLINE vec read_features(plain_tile rows, int64_t key, int64_t first, int64_t count) {
    const real *from = (const real *)(rows.data + key * rows.row_stride) + first;
    __builtin_prefetch((const char *)from + PREFETCH_BYTES);
    return count == LANES ? load(from) : load_first(from, count);
}

// `score` and `add_values` each handle `streams` keys, which start at `key` and are `apart` keys
// apart.
INLINE void score(workspace *memory, plain_tile k, int64_t features, int64_t key, int64_t apart,
                  int streams) {
    vec sums[STREAMS] = {0};
    for (int64_t f = 0; f < features; f += LANES) {
        vec q = load(memory->q + f);
        EACH_STREAM
            sums[s] = multiply_add(
                q, read_features(k, key + s * apart, f, min64(LANES, features - f)), sums[s]);
    }
    EACH_STREAM memory->scores[key + s * apart] = reduce_lanes(sums[s], plus);
}

INLINE void add_values(workspace *memory, plain_tile v, int64_t features, int64_t key,
                       int64_t apart, int streams) {
    vec exponentials[STREAMS];
    EACH_STREAM exponentials[s] = splat(memory->scores[key + s * apart]);
    for (int64_t f = 0; f < features; f += LANES) {
        vec sum = splat(0);
        EACH_STREAM
            sum =
                multiply_add(exponentials[s],
                             read_features(v, key + s * apart, f, min64(LANES, features - f)), sum);
        store(memory->y + f, load(memory->y + f) + sum);
    }
}

static void apply_keep_mask(workspace *memory, const strided_tile *keep, int64_t keys, real fill) {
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

// Replaces the scores by their exponentials, and finds their sum and the row maximum. The causal
// mask hides the keys from `seen` on.
static void exponentiate(real *scores, int64_t keys, int64_t seen, real *total, real *row_max) {
    for (int64_t j = seen < 0 ? 0 : min64(seen, keys); j < keys + LANES; j++)
        scores[j] = REAL_LOWEST;
    vec maxima = splat(REAL_LOWEST), totals = splat(0);
    for (int64_t j = 0; j < keys; j += LANES) maxima = fast_max(load(scores + j), maxima);
    *row_max = reduce_lanes(maxima, fast_max);
    for (int64_t j = 0; j < keys; j += LANES) {
        store(scores + j, formula_attention_exp(load(scores + j), splat(*row_max)));
        totals += load(scores + j);
    }
    *total = reduce_lanes(totals, plus);
}

static void split_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_attention *attention = call->arguments;
    workspace *memory = nnc_workspace();
    int64_t splits = ceil_div(attention->keys, NNC_KEYS_PER_SPLIT), split = task % splits;
    int64_t first = split * NNC_KEYS_PER_SPLIT,
            keys = min64(NNC_KEYS_PER_SPLIT, attention->keys - first);
    int64_t key_features = attention->key_features, value_features = attention->value_features;
    int64_t apart = keys / STREAMS;
    iterator head;
    seek(&head, &attention->heads, OPERANDS, task / splits);

    for (int64_t query = 0; query < attention->queries; query++) {
        const int64_t rows[OPERANDS] = {query, query, first, first, query, query};
        const int64_t columns[OPERANDS] = {
            [Y] = split * (value_features + 2), [KEEP] = first, [BIAS] = first};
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
        for (int64_t j = 0; j < apart; j++) score(memory, k, key_features, j, apart, STREAMS);
        for (int64_t j = STREAMS * apart; j < keys; j++) score(memory, k, key_features, j, 0, 1);

        if (call->operands[KEEP]) apply_keep_mask(memory, &at[KEEP], keys, (real)attention->fill);
        if (call->operands[BIAS]) add_bias(memory, &at[BIAS], keys);
        real *total = results + value_features, *row_max = total + 1;
        exponentiate(memory->scores, keys, query + attention->causal_offset + 1 - first, total,
                     row_max);
        if (attention->guard == NNC_GUARD_NAN && isnan(*total)) {
            // The total stays NaN, which zeroes the other splits' weights when they are combined.
            memset(memory->scores, 0, keys * REAL_BYTES);
            *row_max = 0;
        }

        memset(memory->y, 0, (value_features + LANES) * REAL_BYTES);
        for (int64_t j = 0; j < apart; j++)
            add_values(memory, v, value_features, j, apart, STREAMS);
        for (int64_t j = STREAMS * apart; j < keys; j++)
            add_values(memory, v, value_features, j, 0, 1);
        memcpy(results, memory->y, value_features * REAL_BYTES);
    }
}

// For each split, a row of y holds the sum of the values weighted by the exponentials, then the sum
// of the exponentials, then the row maximum.
EXPORTED int VARIANT(decode_attention)(const nnc_attention *attention, char *const *operands) {
    int64_t tasks = attention->heads.count * ceil_div(attention->keys, NNC_KEYS_PER_SPLIT);
    nnc_parallel_for(tasks, split_task, &(kernel_call){attention, operands});
    return NNC_OK;
}
