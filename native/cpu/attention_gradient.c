// The gradients of attention, a panel of queries at a time. A panel's weights for all keys stay in
// the cache, so each of the five products is taken once.
#include "cpu/attention_panel.h"

// A task sums its panels' shares of these, as [run of PANEL_COLUMNS features][key].
enum { DQ = Y, DK = OPERANDS, DV };
enum {
    MOST_KEYS = NNC_ATTENTION_WEIGHT_BYTES / sizeof(panel_row),
    MOST_FEATURES = NNC_MAX_GRADIENT_FEATURES
};

typedef struct {
    staging staging;
    panel_row weights[MOST_KEYS], dweights[MOST_KEYS];
    panel_row q[MOST_FEATURES], dy[MOST_FEATURES], dq[MOST_FEATURES];
    panel_row q_rows[MOST_FEATURES], dy_rows[MOST_FEATURES]; // as [run of features][query]
} workspace;

_Static_assert(sizeof(workspace) <= NNC_WORKSPACE_BYTES, "a panel must fit a thread's workspace");

static const span NOTHING;

// The gradient of a hidden score is 0, and must stay so when it multiplies a key or a query that is
// not finite. Where such a key or query is seen, the score's own gradient carries the NaN.
INLINE vec finite_or_zero(vec x) { return choose(magnitude(x) < REAL_HIGHEST, x, splat(0)); }

static void untranspose(const panel *panel, panel_row *to, panel_row *from, int64_t features) {
    for (int64_t first = 0; first < features; first += PANEL_COLUMNS) {
        int64_t count = lesser(PANEL_COLUMNS, features - first);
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
        panel.vectors = pieces(lesser(PANEL_COLUMNS, features - first), LANES);
        multiply(&panel, sums, a, rows + first, keys, panel.queries, true, NOTHING);
    }
}

// Turns scores into powers, and finds each query's share for a power of 1, and its mean dweight.
static void exponentiate(const panel *panel, workspace *memory, int64_t keys, panel_row shares,
                         panel_row drifts) {
    for (int64_t v = 0; v < panel->vectors; v++) {
        vec peak = peak_of(memory->weights, v, keys, splat(REAL_LOWEST)), total = splat(0),
            weighted = total;
        for (int64_t first = 0; first < keys; first += KEY_BLOCK) {
            vec block_total = splat(0), block_weighted = block_total;
            for (int64_t j = first; j < lesser(first + KEY_BLOCK, keys); j++) {
                vec power = memory->weights[j][v] =
                    formula_attention_power(memory->weights[j][v], peak);
                block_total += power;
                block_weighted = multiply_add(power, memory->dweights[j][v], block_weighted);
            }
            total += block_total, weighted += block_weighted;
        }
        nnc_guard guard = panel->attention->guard;
        if (guard == NNC_GUARD_NAN && isnan(fold_lanes(total, plus))) {
            for (int64_t j = 0; j < keys; j++)
                memory->weights[j][v] = choose(total > 0, memory->weights[j][v], splat(0));
            weighted = choose(total > 0, weighted, splat(0));
        }
        shares[v] = share_of(guard, splat(1), total);
        drifts[v] = weighted * shares[v];
    }
}

// The slow way to dq, for when the product has met a key that may be hidden and not finite.
static void sum_finite_keys(const panel *panel, workspace *memory, int64_t keys) {
    int64_t features = panel->attention->key_features;
    memset(memory->dq, 0, features * sizeof(panel_row));
    for (int64_t first = 0; first < keys; first += KEY_BLOCK)
        for (int64_t f = 0; f < features; f++) {
            panel_row sums = {0};
            for (int64_t j = first; j < lesser(first + KEY_BLOCK, keys); j++) {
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

    // A weight of 0 does not stop a NaN in dy, wherever the panels happen to end.
    int64_t end = is_finite(panel, memory->dy, value_features)
                      ? keys_in_reach(panel)
                      : lesser(attention->keys, attention->queries + attention->reach);
    for (int64_t first = 0; first < end; first += KEY_BLOCK) {
        int64_t keys = lesser(KEY_BLOCK, end - first);
        score(panel, memory->weights + first, memory->q, first, keys);
        multiply(panel, memory->dweights + first, tile_at(panel, V, first, 0), memory->dy, keys,
                 value_features, false, block_span(panel, K, first + keys, key_features));
    }
    panel_row shares, drifts;
    exponentiate(panel, memory, end, shares, drifts);
    // A replaced score has no gradient. Mostly its weight of 0 sees to that, and saves a pass.
    bool weights_hide = (real)attention->fill == REAL_LOWEST && is_finite(panel, &drifts, 1);

    memset(memory->dq, 0, key_features * sizeof(panel_row));
    for (int64_t first = 0; first < end; first += KEY_BLOCK) {
        int64_t keys = lesser(KEY_BLOCK, end - first);
        panel_row *weights = memory->weights + first, *dscores = memory->dweights + first;
        for (int64_t j = 0; j < keys; j++)
            for (int64_t v = 0; v < panel->vectors; v++) {
                weights[j][v] *= shares[v];
                dscores[j][v] = weights[j][v] * (dscores[j][v] - drifts[v]);
            }
        if (!weights_hide) {
            fill_unkept(panel, dscores, first, keys, 0);
            fill_beyond_reach(panel, dscores, first, keys, 0);
        }
        if (dv)
            add_over_queries(*panel, dv + first, weights, memory->dy_rows, keys, value_features);
        if (dk) add_over_queries(*panel, dk + first, dscores, memory->q_rows, keys, key_features);
        multiply(panel, memory->dq, transposed(tile_at(panel, K, first, 0)), dscores, key_features,
                 keys, true, NOTHING);
    }
    if (!panel->operands[DQ]) return;
    if (!is_finite(panel, memory->dq, key_features)) sum_finite_keys(panel, memory, end);
    for (int64_t f = 0; f < key_features; f++)
        for (int64_t v = 0; v < panel->vectors; v++) memory->dq[f][v] *= (real)attention->factor;
    store_panel(panel, tile_at(panel, DQ, panel->first_query, 0), memory->dq, key_features);
}

static panel_row *cleared_sums(char *all, int64_t task, int64_t keys, int64_t features) {
    int64_t bytes = pieces(features, PANEL_COLUMNS) * keys * sizeof(panel_row);
    return all ? memset(all + task * bytes, 0, bytes) : NULL;
}

// The parts of a key head take its panels in turns, since later ones may see more keys.
static void gradient_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_attention *attention = call->arguments;
    workspace *memory = nnc_workspace();
    panel_row *dk =
        cleared_sums(call->operands[DK], task, attention->keys, attention->key_features);
    panel_row *dv =
        cleared_sums(call->operands[DV], task, attention->keys, attention->value_features);
    int64_t panels = attention->group * pieces(attention->queries, PANEL_COLUMNS);
    for (int64_t index = task % attention->parts; index < panels; index += attention->parts) {
        panel panel = panel_at(call, task / attention->parts * panels + index, &memory->staging);
        differentiate(&panel, memory, dk, dv);
    }
}

EXPORTED int VARIANT(attention_gradient)(const nnc_attention *attention, char *const *operands) {
    int64_t tasks = attention->heads.count / attention->group * attention->parts;
    nnc_parallel_for(tasks, gradient_task, &(kernel_call){attention, operands});
    return NNC_OK;
}
