// Flash attention, backward. The forward pass stores no softmax weights, so this kernel recomputes
// them, a panel of queries at a time. With P = softmax(q·kᵀ), and leaving out the scale factor:
//
//     dP = dy·vᵀ
//     dS = P ∘ (dP - delta), where delta is each row's sum of P ∘ dP
//     dq = dS·k,  dk = dSᵀ·q,  dv = Pᵀ·dy
//
// One panel's P and dP for all keys stay in the cache. So the softmax needs no online rescaling,
// and each of the five matrix products is computed once. A panel owns its rows of dq, but every
// panel adds to dk and dv. A task that has all of a key head's panels keeps those sums in its
// workspace, if they fit. Otherwise each task has partial sums in scratch memory, which the planner
// adds up afterwards.
#include "cpu/flash_attention.h"

enum { DQ = Y };
enum {
    MAX_KEYS = NNC_ATTENTION_WEIGHT_BYTES / sizeof(panel_row),
    MAX_FEATURES = NNC_MAX_GRADIENT_FEATURES
};

typedef struct {
    staging staging;
    panel_row weights[MAX_KEYS], dweights[MAX_KEYS];
    panel_row q[MAX_FEATURES], dy[MAX_FEATURES], dq[MAX_FEATURES];
    panel_row q_rows[MAX_FEATURES], dy_rows[MAX_FEATURES]; // as [run of features][query]
} workspace;

_Static_assert(sizeof(workspace) <= NNC_WORKSPACE_BYTES, "a panel must fit a thread's workspace");

// What a panel prefetches beside the keys and values: the results, and what the next panel reads
// first. With short sequences, waiting for those would take as long as the arithmetic.
typedef struct {
    upcoming dq, dk, dv, next_q, next_dy, next_k;
} prefetches;

INLINE upcoming taken(upcoming *rows) {
    upcoming all = *rows;
    return rows->count = 0, all;
}

// The gradient of a masked score is 0, and must stay 0 when multiplied by a key or query that is
// not finite. If such a key or query is not masked, the score's own gradient carries the NaN.
INLINE vec finite_or_zero(vec x) { return choose(magnitude(x) < REAL_HIGHEST, x, splat(0)); }

// Loads the panel's rows of q or dy as [run of PANEL_COLUMNS features][query].
static void load_rows(const panel *panel, panel_row *to, int operand, int64_t features) {
    for (int64_t first = 0; first < features; first += PANEL_COLUMNS, to += PANEL_COLUMNS) {
        int64_t count = min64(PANEL_COLUMNS, features - first);
        if (count % LANES)
            for (int64_t i = 0; i < panel->queries; i++) to[i][count / LANES] = splat(0);
        strided_tile run = tile_at(panel, operand, panel->first_query, first);
        load_tile((plain_tile){(char *)to, sizeof *to}, &run, panel->queries, count);
        real factor = (real)panel->attention->factor;
        for (int64_t i = 0; operand == Q && i < panel->queries; i++)
            for (int64_t v = 0; v * LANES < count; v++)
                to[i][v] = finite_or_zero(to[i][v] * factor);
    }
}

// sums += per_score·rows, for `keys` keys. The sums are [run of PANEL_COLUMNS features][key].
static void add_over_queries(panel panel, panel_row *sums, panel_row *per_score, panel_row *rows,
                             int64_t keys, int64_t features, upcoming *next) {
    strided_tile a = {(char *)per_score, sizeof *per_score, REAL_BYTES, REAL_DTYPE};
    for (int64_t first = 0; first < features;
         first += PANEL_COLUMNS, sums += panel.attention->keys) {
        panel.vectors = ceil_div(min64(PANEL_COLUMNS, features - first), LANES);
        multiply(&panel, sums, a, rows + first, keys, panel.queries, true, taken(next));
    }
}

// A NaN never becomes the maximum, but still reaches the result through its own exponential.
INLINE vec row_maximum(panel_row *scores, int64_t vector, int64_t keys) {
    vec from_first = splat(REAL_LOWEST), from_last = from_first;
    for (int64_t j = 0; 2 * j < keys; j++) {
        from_first = fast_max(scores[j][vector], from_first);
        from_last = fast_max(scores[keys - 1 - j][vector], from_last);
    }
    return fast_max(from_first, from_last);
}

// Replaces the scores by their exponentials. For each query, also finds the reciprocal of their
// sum, and delta.
static void exponentiate(const panel *panel, workspace *memory, int64_t keys,
                         panel_row inverse_sums, panel_row deltas, upcoming *next) {
    for (int64_t v = 0; v < panel->vectors; v++) {
        vec row_max = row_maximum(memory->weights, v, keys), total = splat(0), weighted = total;
        for (int64_t first = 0; first < keys; first += KEY_BLOCK) {
            vec block_total = splat(0), block_weighted = block_total;
            for (int64_t j = first; j < min64(first + KEY_BLOCK, keys); j++) {
                if (j % 2) prefetch_some(next, 1);
                vec exp_score = memory->weights[j][v] =
                    formula_attention_exp(memory->weights[j][v], row_max);
                block_total += exp_score;
                block_weighted = multiply_add(exp_score, memory->dweights[j][v], block_weighted);
            }
            total += block_total, weighted += block_weighted;
        }
        nnc_guard guard = panel->attention->guard;
        if (guard == NNC_GUARD_NAN && isnan(reduce_lanes(total, plus))) {
            for (int64_t j = 0; j < keys; j++)
                memory->weights[j][v] = choose(total > 0, memory->weights[j][v], splat(0));
            weighted = choose(total > 0, weighted, splat(0));
        }
        inverse_sums[v] = normalize_weights(guard, splat(1), total);
        deltas[v] = weighted * inverse_sums[v];
    }
}

// Recomputes dq with keys that are not finite taken as 0. This slow path runs when the product is
// not finite, which a masked key may have caused.
static void sum_finite_keys(const panel *panel, workspace *memory, int64_t keys) {
    int64_t features = panel->attention->key_features;
    memset(memory->dq, 0, features * sizeof(panel_row));
    for (int64_t first = 0; first < keys; first += KEY_BLOCK)
        for (int64_t f = 0; f < features; f++) {
            panel_row sums = {0};
            for (int64_t j = first; j < min64(first + KEY_BLOCK, keys); j++) {
                vec k = finite_or_zero(splat(element_at(panel, K, j, f)));
                for (int64_t v = 0; v < panel->vectors; v++)
                    sums[v] = multiply_add(k, memory->dweights[j][v], sums[v]);
            }
            for (int64_t v = 0; v < panel->vectors; v++) memory->dq[f][v] += sums[v];
        }
}

static void differentiate(const panel *panel, workspace *memory, panel_row *dk, panel_row *dv,
                          prefetches *ahead) {
    const nnc_attention *attention = panel->attention;
    int64_t key_features = attention->key_features, value_features = attention->value_features;
    load_queries(panel, memory->q);
    load_panel(panel, memory->dy, tile_at(panel, DY, panel->first_query, 0), value_features);
    load_rows(panel, memory->q_rows, Q, key_features);
    load_rows(panel, memory->dy_rows, DY, value_features);

    // A NaN in dy spreads even through a weight of 0. Such a panel visits every key that any query
    // sees, so that the result does not depend on where panels end.
    int64_t end = is_finite(panel, memory->dy, value_features)
                      ? visible_keys(panel)
                      : min64(attention->keys, attention->queries + attention->causal_offset);
    for (int64_t first = 0; first < end; first += KEY_BLOCK) {
        int64_t keys = min64(KEY_BLOCK, end - first);
        score(panel, memory->weights + first, memory->q, first, keys,
              upcoming_rows(panel, V, key_block(first, end), value_features));
        upcoming next = upcoming_rows(panel, K, key_block(first + keys, end), key_features);
        multiply(panel, memory->dweights + first, tile_at(panel, V, first, 0), memory->dy, keys,
                 value_features, false, next.count ? next : ahead->dq);
    }
    panel_row inverse_sums, deltas;
    exponentiate(panel, memory, end, inverse_sums, deltas, &ahead->next_q);
    // A masked score has no gradient. Usually its weight of 0 ensures that, which saves a pass.
    bool weights_mask = (real)attention->fill == REAL_LOWEST && is_finite(panel, &deltas, 1);

    memset(memory->dq, 0, key_features * sizeof(panel_row));
    for (int64_t first = 0; first < end; first += KEY_BLOCK) {
        int64_t keys = min64(KEY_BLOCK, end - first);
        panel_row *weights = memory->weights + first, *dscores = memory->dweights + first;
        for (int64_t j = 0; j < keys; j++) {
            prefetch_some(&ahead->next_dy, 1);
            for (int64_t v = 0; v < panel->vectors; v++) {
                weights[j][v] *= inverse_sums[v];
                dscores[j][v] = weights[j][v] * (dscores[j][v] - deltas[v]);
            }
        }
        if (!weights_mask) {
            apply_keep_mask(panel, dscores, first, keys, 0);
            apply_causal_mask(panel, dscores, first, keys, 0);
        }
        if (dv)
            add_over_queries(*panel, dv + first, weights, memory->dy_rows, keys, value_features,
                             &ahead->dv);
        if (dk)
            add_over_queries(*panel, dk + first, dscores, memory->q_rows, keys, key_features,
                             &ahead->dk);
        multiply(panel, memory->dq, transposed(tile_at(panel, K, first, 0)), dscores, key_features,
                 keys, true, taken(&ahead->next_k));
    }
    if (!panel->operands[DQ]) return;
    if (!is_finite(panel, memory->dq, key_features)) sum_finite_keys(panel, memory, end);
    scale_panel(panel, memory->dq, key_features, (real)attention->factor);
    store_panel(panel, tile_at(panel, DQ, panel->first_query, 0), memory->dq, key_features);
}

INLINE int64_t features_of(const nnc_attention *attention, int gradient) {
    return gradient == DK ? attention->key_features : attention->value_features;
}

// Returns where a task sums dk or dv. In the workspace, that is after one panel's weights.
static panel_row *cleared_sums(const kernel_call *call, int gradient, int64_t task,
                               panel_row *weights) {
    const nnc_attention *attention = call->arguments;
    if (!call->operands[gradient]) return NULL;
    int64_t rows = ceil_div(features_of(attention, gradient), PANEL_COLUMNS) * attention->keys;
    panel_row *sums = attention->sums_in_scratch
                          ? (panel_row *)call->operands[gradient] + task * rows
                          : weights + attention->keys;
    return memset(sums, 0, rows * sizeof(panel_row));
}

static void store_sums(const panel *panel, int gradient, panel_row *sums) {
    int64_t keys = panel->attention->keys, features = features_of(panel->attention, gradient);
    for (int64_t first = 0; sums && first < features; first += PANEL_COLUMNS, sums += keys) {
        strided_tile run = tile_at(panel, gradient, 0, first);
        store_tile(&run, (plain_tile){(char *)sums, sizeof *sums}, keys,
                   min64(PANEL_COLUMNS, features - first));
    }
}

// A thread's next panel is usually the one that follows, even if that belongs to the next task.
static prefetches prefetches_of(const kernel_call *call, const panel *now, int64_t next_index,
                                bool stores_sums) {
    const nnc_attention *attention = call->arguments;
    int64_t key_features = attention->key_features, value_features = attention->value_features;
    range keys = key_block(0, attention->keys), stored = {0, stores_sums ? keys.count : 0};
    panel next = panel_at(call, next_index, NULL);
    return (prefetches){
        upcoming_rows(now, DQ, queries_of(now), key_features),
        upcoming_rows(now, DK, stored, key_features),
        upcoming_rows(now, DV, stored, value_features),
        upcoming_rows(&next, Q, queries_of(&next), key_features),
        upcoming_rows(&next, DY, queries_of(&next), value_features),
        upcoming_rows(&next, K, keys, key_features),
    };
}

// The tasks of a key head take its panels round-robin. That balances them under a causal mask,
// where later queries see more keys.
static void gradient_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_attention *attention = call->arguments;
    workspace *memory = nnc_workspace();
    panel_row *dk = cleared_sums(call, DK, task, memory->weights);
    panel_row *dv = cleared_sums(call, DV, task, memory->dweights);
    int64_t splits = attention->query_splits;
    int64_t panels = attention->group * ceil_div(attention->queries, PANEL_COLUMNS);
    int64_t first = task / splits * panels, end = first + panels;
    for (int64_t index = first + task % splits; index < end; index += splits) {
        panel panel = panel_at(call, index, &memory->staging);
        bool stores_sums = index + splits >= end && !attention->sums_in_scratch;
        prefetches ahead = prefetches_of(call, &panel, index + splits, stores_sums);
        differentiate(&panel, memory, dk, dv, &ahead);
        if (stores_sums) store_sums(&panel, DK, dk), store_sums(&panel, DV, dv);
    }
}

EXPORTED int VARIANT(flash_attention_gradient)(const nnc_attention *attention,
                                               char *const *operands) {
    int64_t tasks = attention->heads.count / attention->group * attention->query_splits;
    nnc_parallel_for(tasks, gradient_task, &(kernel_call){attention, operands});
    return NNC_OK;
}
