// Attention in one pass over the keys, with a softmax that is rescaled as its peak rises.
#include "cpu/attention_panel.h"

typedef struct {
    staging staging;
    panel_row peaks, totals, scores[KEY_BLOCK];
    panel_row q[NNC_MAX_ATTENTION_FEATURES], y[NNC_MAX_ATTENTION_FEATURES];
} workspace;

_Static_assert(sizeof(workspace) <= NNC_WORKSPACE_BYTES, "a panel must fit a thread's workspace");

// Turns scores into powers, and brings the sums over earlier keys to the new peaks.
static void exponentiate(const panel *panel, workspace *memory, int64_t keys, bool follows_others) {
    panel_row *scores = memory->scores;
    for (int64_t v = 0; v < panel->vectors; v++) {
        vec peak = peak_of(scores, v, keys, memory->peaks[v]), total = splat(0);
        for (int64_t j = 0; j < keys; j++) {
            scores[j][v] = formula_attention_power(scores[j][v], peak);
            total += scores[j][v];
        }
        if (follows_others) {
            vec shrink = formula_attention_power(memory->peaks[v], peak);
            total = multiply_add(memory->totals[v], shrink, total);
            for (int64_t f = 0; f < panel->attention->value_features; f++)
                memory->y[f][v] *= shrink;
        }
        memory->peaks[v] = peak;
        memory->totals[v] = total;
    }
}

// Gives each query whose softmax is NaN the sum of the values under weights of zero.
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
        memory->peaks[v] = splat(REAL_LOWEST);
        memory->totals[v] = splat(0);
    }

    int64_t end = keys_in_reach(panel);
    for (int64_t first = 0; first < end; first += KEY_BLOCK) {
        int64_t keys = lesser(KEY_BLOCK, end - first);
        score(panel, memory->scores, memory->q, first, keys);
        exponentiate(panel, memory, keys, first > 0);
        multiply(panel, memory->y, transposed(tile_at(panel, V, first, 0)), memory->scores,
                 value_features, keys, first > 0, block_span(panel, K, first + keys, key_features));
    }

    if (attention->guard == NNC_GUARD_NAN && !is_finite(panel, &memory->totals, 1))
        zero_nan_weights(panel, memory, end);
    nnc_guard guard = attention->guard;
    for (int64_t f = 0; f < value_features; f++)
        for (int64_t v = 0; v < panel->vectors; v++)
            memory->y[f][v] = share_of(guard, memory->y[f][v], memory->totals[v]);
    store_panel(panel, tile_at(panel, Y, panel->first_query, 0), memory->y, value_features);
}

static void attention_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_attention *attention = call->arguments;
    workspace *memory = nnc_workspace();
    int64_t per_head = pieces(attention->queries, PANEL_COLUMNS);
    int64_t first = task * attention->panels_per_task;
    int64_t end = lesser(first + attention->panels_per_task, attention->heads.count * per_head);
    for (int64_t index = first; index < end; index++) {
        panel panel = panel_at(call, index, &memory->staging);
        attend(&panel, memory);
    }
}

EXPORTED int VARIANT(attention)(const nnc_attention *attention, char *const *operands) {
    int64_t panels = attention->heads.count * pieces(attention->queries, PANEL_COLUMNS);
    nnc_parallel_for(pieces(panels, attention->panels_per_task), attention_task,
                     &(kernel_call){attention, operands});
    return NNC_OK;
}
