// Flash attention, backward. The forward pass stores no softmax weights, so this kernel recomputes
// them, a panel of queries at a time. With P = softmax(q·kᵀ), and leaving out the scale factor:
//
//     dP = dy·vᵀ
//     dS = P ∘ (dP - delta), where delta is each row's sum of P ∘ dP
//     dq = dS·k,  dk = dSᵀ·q,  dv = Pᵀ·dy
//
// One panel's P and dP for all keys stay in the cache. So the softmax needs no online rescaling,
// and each of the five matrix products is computed once. A panel owns its rows of dq, but every
// panel adds to dk and dv. Each task therefore has partial sums of its own, which the planner adds
// up afterwards.
#include "cpu/flash_attention.h"

// A task's partial sums of dk and dv are laid out as [run of PANEL_COLUMNS features][key].
enum { DQ = Y, DK = OPERANDS, DV };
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

static const upcoming NOTHING;

// The gradient of a masked score is 0, and must stay 0 when multiplied by a key or query that is
// not finite. If such a key or query is not masked, the score's own gradient carries the NaN.
INLINE vec finite_or_zero(vec x) { return choose(magnitude(x) < REAL_HIGHEST, x, splat(0)); }

static void untranspose(const panel *panel, panel_row *to, panel_row *from, int64_t features) {
    for (int64_t first = 0; first < features; first += PANEL_COLUMNS) {
        int64_t count = min64(PANEL_COLUMNS, features - first);
        if (count % LANES)
            for (int64_t i = 0; i < panel->queries; i++) to[first + i][count / LANES] = splat(0);
        strided_tile run = {(char *)(from + first), REAL_BYTES, sizeof *from, REAL_DTYPE};
        load_tile((plain_tile){(char *)(to + first), sizeof *to}, &run, panel->queries, count);
    }
}

// sums += per_score·rows, for `keys` keys.
static void add_over_queries(panel panel, panel_row *sums, panel_row *per_score, panel_row *rows,
                             int64_t keys, int64_t features) {
    strided_tile a = {(char *)per_score, sizeof *per_score, REAL_BYTES, REAL_DTYPE};
    for (int64_t first = 0; first < features;
         first += PANEL_COLUMNS, sums += panel.attention->keys) {
        panel.vectors = ceil_div(min64(PANEL_COLUMNS, features - first), LANES);
        multiply(&panel, sums, a, rows + first, keys, panel.queries, true, NOTHING);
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
                         panel_row inverse_sums, panel_row deltas) {
    for (int64_t v = 0; v < panel->vectors; v++) {
        vec row_max = row_maximum(memory->weights, v, keys), total = splat(0), weighted = total;
        for (int64_t first = 0; first < keys; first += KEY_BLOCK) {
            vec block_total = splat(0), block_weighted = block_total;
            for (int64_t j = first; j < min64(first + KEY_BLOCK, keys); j++) {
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

static void differentiate(const panel *panel, workspace *memory, panel_row *dk, panel_row *dv) {
    const nnc_attention *attention = panel->attention;
    int64_t key_features = attention->key_features, value_features = attention->value_features;
    load_queries(panel, memory->q);
    load_panel(panel, memory->dy, tile_at(panel, DY, panel->first_query, 0), value_features);
    panel_row *finite_q = memory->dq; // which is not in use yet
    for (int64_t f = 0; f < key_features; f++)
        for (int64_t v = 0; v < panel->vectors; v++)
            finite_q[f][v] = finite_or_zero(memory->q[f][v]);
    untranspose(panel, memory->q_rows, finite_q, key_features);
    untranspose(panel, memory->dy_rows, memory->dy, value_features);

    // A NaN in dy spreads even through a weight of 0. Such a panel visits every key that any query
    // sees, so that the result does not depend on where panels end.
    int64_t end = is_finite(panel, memory->dy, value_features)
                      ? visible_keys(panel)
                      : min64(attention->keys, attention->queries + attention->causal_offset);
    for (int64_t first = 0; first < end; first += KEY_BLOCK) {
        int64_t keys = min64(KEY_BLOCK, end - first);
        score(panel, memory->weights + first, memory->q, first, keys,
              upcoming_rows(panel, V, key_block(first, end)));
        multiply(panel, memory->dweights + first, tile_at(panel, V, first, 0), memory->dy, keys,
                 value_features, false, upcoming_rows(panel, K, key_block(first + keys, end)));
    }
    panel_row inverse_sums, deltas;
    exponentiate(panel, memory, end, inverse_sums, deltas);
    // A masked score has no gradient. Usually its weight of 0 ensures that, which saves a pass.
    bool weights_mask = (real)attention->fill == REAL_LOWEST && is_finite(panel, &deltas, 1);

    memset(memory->dq, 0, key_features * sizeof(panel_row));
    for (int64_t first = 0; first < end; first += KEY_BLOCK) {
        int64_t keys = min64(KEY_BLOCK, end - first);
        panel_row *weights = memory->weights + first, *dscores = memory->dweights + first;
        for (int64_t j = 0; j < keys; j++)
            for (int64_t v = 0; v < panel->vectors; v++) {
                weights[j][v] *= inverse_sums[v];
                dscores[j][v] = weights[j][v] * (dscores[j][v] - deltas[v]);
            }
        if (!weights_mask) {
            apply_keep_mask(panel, dscores, first, keys, 0);
            apply_causal_mask(panel, dscores, first, keys, 0);
        }
        if (dv)
            add_over_queries(*panel, dv + first, weights, memory->dy_rows, keys, value_features);
        if (dk) add_over_queries(*panel, dk + first, dscores, memory->q_rows, keys, key_features);
        multiply(panel, memory->dq, transposed(tile_at(panel, K, first, 0)), dscores, key_features,
                 keys, true, NOTHING);
    }
    if (!panel->operands[DQ]) return;
    if (!is_finite(panel, memory->dq, key_features)) sum_finite_keys(panel, memory, end);
    scale_panel(panel, memory->dq, key_features, (real)attention->factor);
    store_panel(panel, tile_at(panel, DQ, panel->first_query, 0), memory->dq, key_features);
}

static panel_row *cleared_sums(char *all, int64_t task, int64_t keys, int64_t features) {
    int64_t bytes = ceil_div(features, PANEL_COLUMNS) * keys * sizeof(panel_row);
    return all ? memset(all + task * bytes, 0, bytes) : NULL;
}

// The tasks of a key head take its panels round-robin. That balances them under a causal mask,
// where later queries see more keys.
static void gradient_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_attention *attention = call->arguments;
    workspace *memory = nnc_workspace();
    panel_row *dk =
        cleared_sums(call->operands[DK], task, attention->keys, attention->key_features);
    panel_row *dv =
        cleared_sums(call->operands[DV], task, attention->keys, attention->value_features);
    int64_t panels = attention->group * ceil_div(attention->queries, PANEL_COLUMNS);
    for (int64_t index = task % attention->query_splits; index < panels;
         index += attention->query_splits) {
        panel panel =
            panel_at(call, task / attention->query_splits * panels + index, &memory->staging);
        differentiate(&panel, memory, dk, dv);
    }
}

EXPORTED int VARIANT(flash_attention_gradient)(const nnc_attention *attention,
                                               char *const *operands) {
    int64_t tasks = attention->heads.count / attention->group * attention->query_splits;
    nnc_parallel_for(tasks, gradient_task, &(kernel_call){attention, operands});
    return NNC_OK;
}
