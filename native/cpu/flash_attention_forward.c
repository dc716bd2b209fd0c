// Flash attention, forward: y = softmax(q·kᵀ)·v without ever storing the matrix of scores.
//
// A task takes a panel of queries (see flash_attention.h) and makes one pass over the keys,
// KEY_BLOCK at a time. A softmax subtracts each row's maximum so that exp cannot overflow, but that
// maximum is not known until the last key. The online softmax therefore keeps three things for each
// query: the maximum so far, the sum of exp(score - maximum), and the sum of the values weighted by
// those exponentials. When a block raises the maximum, both sums are multiplied by exp(old maximum
// - new maximum). At the end, the weighted sum is divided by the other. Blocks that the causal mask
// hides from the whole panel are skipped.
#include "cpu/flash_attention.h"

typedef struct {
    staging staging;
    panel_row row_maxima, totals, scores[KEY_BLOCK];
    panel_row q[NNC_MAX_ATTENTION_FEATURES], y[NNC_MAX_ATTENTION_FEATURES];
} workspace;

_Static_assert(sizeof(workspace) <= NNC_WORKSPACE_BYTES, "a panel must fit a thread's workspace");

// One step of the online softmax: replaces a block of scores by their exponentials, and rescales
// the sums over earlier keys to the new row maximum.
static void online_softmax(const panel *panel, workspace *memory, int64_t keys,
                           bool follows_others) {
    panel_row *scores = memory->scores;
    for (int64_t v = 0; v < panel->vectors; v++) {
        vec row_max = row_maximum(scores, v, keys, memory->row_maxima[v]), total = splat(0);
        for (int64_t j = 0; j < keys; j++) {
            scores[j][v] = formula_attention_exp(scores[j][v], row_max);
            total += scores[j][v];
        }
        if (follows_others) {
            vec rescale = formula_attention_exp(memory->row_maxima[v], row_max);
            total = multiply_add(memory->totals[v], rescale, total);
            for (int64_t f = 0; f < panel->attention->value_features; f++)
                memory->y[f][v] *= rescale;
        }
        memory->row_maxima[v] = row_max;
        memory->totals[v] = total;
    }
}

// For each query whose softmax is NaN, sets y to the sum of the values with weights of zero. That
// is 0, unless a value is not finite.
static void zero_nan_weights(const panel *panel, workspace *memory, int64_t keys) {
    for (int64_t f = 0; f < panel->attention->value_features; f++) {
        real sum = 0;
        for (int64_t j = 0; j < keys; j++) sum += 0 * element_at(panel, V, j, f);
        for (int64_t v = 0; v < panel->vectors; v++)
            memory->y[f][v] = choose(memory->totals[v] >= 0, memory->y[f][v], splat(sum));
    }
}

static void attend(const panel *panel, workspace *memory) {
    const nnc_attention *attention = panel->attention;
    int64_t key_features = attention->key_features, value_features = attention->value_features;
    load_queries(panel, memory->q);
    for (int64_t v = 0; v < panel->vectors; v++) {
        memory->row_maxima[v] = splat(REAL_LOWEST);
        memory->totals[v] = splat(0);
    }

    int64_t end = visible_keys(panel);
    for (int64_t first = 0; first < end; first += KEY_BLOCK) {
        int64_t keys = min64(KEY_BLOCK, end - first);
        score(panel, memory->scores, memory->q, first, keys);
        online_softmax(panel, memory, keys, first > 0);
        multiply(panel, memory->y, transposed(tile_at(panel, V, first, 0)), memory->scores,
                 value_features, keys, first > 0, block_span(panel, K, first + keys, key_features));
    }

    if (attention->guard == NNC_GUARD_NAN && !is_finite(panel, &memory->totals, 1))
        zero_nan_weights(panel, memory, end);
    nnc_guard guard = attention->guard;
    for (int64_t f = 0; f < value_features; f++)
        for (int64_t v = 0; v < panel->vectors; v++)
            memory->y[f][v] = normalize_weights(guard, memory->y[f][v], memory->totals[v]);
    store_panel(panel, tile_at(panel, Y, panel->first_query, 0), memory->y, value_features);
}

static void attention_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_attention *attention = call->arguments;
    workspace *memory = nnc_workspace();
    int64_t per_head = ceil_div(attention->queries, PANEL_COLUMNS);
    int64_t first = task * attention->panels_per_task;
    int64_t end = min64(first + attention->panels_per_task, attention->heads.count * per_head);
    for (int64_t index = first; index < end; index++) {
        panel panel = panel_at(call, index, &memory->staging);
        attend(&panel, memory);
    }
}

EXPORTED int VARIANT(flash_attention)(const nnc_attention *attention, char *const *operands) {
    int64_t panels = attention->heads.count * ceil_div(attention->queries, PANEL_COLUMNS);
    nnc_parallel_for(ceil_div(panels, attention->panels_per_task), attention_task,
                     &(kernel_call){attention, operands});
    return NNC_OK;
}
