// Flash attention, forward: y = softmax(q·kᵀ)·v without ever storing the matrix of scores.
//
// Each panel of queries (see flash_attention.h) makes one pass over the keys,
// KEY_BLOCK at a time. A softmax subtracts each row's maximum so that exp cannot overflow, but that
// maximum is not known until the last key. The online softmax therefore keeps three things for each
// query: the maximum so far, the sum of exp(score - maximum), and the sum of the values weighted by
// those exponentials. When a block raises the maximum, both sums are multiplied by exp(old maximum
// - new maximum). At the end, the weighted sum is divided by the other. Blocks that the causal mask
// hides from the whole panel are skipped.
//
// A task takes a band of several panels of one head through each block of keys in turn, and
// meanwhile prefetches the next block. So keys and values that exceed the cache are read once for
// the band.
#include "cpu/flash_attention.h"

// A band's queries and results take at most this much of the L2 cache, unless it has one panel.
enum { BAND_BYTES = 131072, MAX_BAND_PANELS = 16 };

// A panel, with the state of its online softmax.
typedef struct {
    panel panel;
    panel_row row_maxima, totals;
    panel_row *q, *y;
} running_panel;

typedef struct {
    staging staging;
    panel_row scores[KEY_BLOCK];
    running_panel band[MAX_BAND_PANELS];
    panel_row features[2 * NNC_MAX_ATTENTION_FEATURES + BAND_BYTES / sizeof(panel_row)];
} workspace;

_Static_assert(sizeof(workspace) <= NNC_WORKSPACE_BYTES, "a band must fit a thread's workspace");

typedef struct {
    kernel_call call;
    int64_t panels_per_head, bands_per_head, bands_per_task;
} partition;

// The weight of a score that is `x` below the maximum. As formula_attention_exp, in two thirds of
// the steps: it works in base 2, and rounding the exponent costs only small weights some digits.
INLINE vec weight_of(vec x) {
    return exp2_nonpositive_above(x * (real)M_LOG2E, (real)(NEGLIGIBLE_SCORE * M_LOG2E));
}

// One step of the online softmax: replaces a block of scores by their exponentials, and rescales
// the sums over earlier keys to the new row maximum.
INLINE void online_softmax(running_panel *state, panel_row *scores, int64_t keys,
                           bool follows_others, int vectors) {
    panel_row row_max, shift, total;
    EACH_VECTOR row_max[v] = state->row_maxima[v], total[v] = splat(0);
    // A NaN never becomes the maximum, but still reaches the result through its own exponential.
    for (int64_t j = 0; j < keys; j++) EACH_VECTOR row_max[v] = fast_max(scores[j][v], row_max[v]);
    EACH_VECTOR shift[v] = choose(row_max[v] == REAL_LOWEST, splat(0), row_max[v]);
    for (int64_t j = 0; j < keys; j++) EACH_VECTOR total[v] += scores[j][v] = weight_of(scores[j][v] - shift[v]);
    EACH_VECTOR {
        if (follows_others) {
            vec rescale = formula_attention_exp(state->row_maxima[v], row_max[v]);
            total[v] = multiply_add(state->totals[v], rescale, total[v]);
            if (any_lane(rescale != 1))
                for (int64_t f = 0; f < state->panel.attention->value_features; f++)
                    state->y[f][v] *= rescale;
        }
        state->row_maxima[v] = row_max[v];
        state->totals[v] = total[v];
    }
}

// For each query whose softmax is NaN, sets y to the sum of the values with weights of zero. That
// is 0, unless a value is not finite.
static void zero_nan_weights(running_panel *state) {
    const panel *panel = &state->panel;
    for (int64_t f = 0; f < panel->attention->value_features; f++) {
        real sum = 0;
        for (int64_t j = 0; j < visible_keys(panel); j++) sum += 0 * element_at(panel, V, j, f);
        EACH_VECTOR_OF(panel)
        state->y[f][v] = choose(state->totals[v] >= 0, state->y[f][v], splat(sum));
    }
}

static void start(running_panel *state) {
    load_queries(&state->panel, state->q);
    EACH_VECTOR_OF(&state->panel) {
        state->row_maxima[v] = splat(REAL_LOWEST);
        state->totals[v] = splat(0);
    }
}

// Takes a panel through the block of keys from `first` on. Each of its two products prefetches.
static void attend(running_panel *state, panel_row *scores, int64_t first, const upcoming next[2]) {
    const panel *panel = &state->panel;
    int64_t keys = key_block(first, visible_keys(panel)).count;
    if (keys == 0) return;
    score(panel, scores, state->q, first, keys, next[0]);
    UNROLLED
        for (int vectors = 1; vectors <= TILE_VECTORS; vectors++)
            if (vectors == panel->vectors) online_softmax(state, scores, keys, first > 0, vectors);
    multiply(panel, state->y, transposed(tile_at(panel, V, first, 0)), scores,
             panel->attention->value_features, keys, first > 0, next[1]);
}

static void finish(running_panel *state) {
    const panel *panel = &state->panel;
    int64_t features = panel->attention->value_features;
    nnc_guard guard = panel->attention->guard;
    if (guard == NNC_GUARD_NAN && !is_finite(panel, &state->totals, 1)) zero_nan_weights(state);
    EACH_VECTOR_OF(panel) {
        vec total = state->totals[v], inverse = 1 / total;
        bool has_empty_query = any_lane(~(total > 0));
        for (int64_t f = 0; f < features; f++) {
            vec sum = state->y[f][v], mean = sum * inverse;
            if (has_empty_query)
                mean = choose(total > 0, mean, normalize_weights(guard, sum, total));
            state->y[f][v] = mean;
        }
    }
    store_panel(panel, tile_at(panel, Y, panel->first_query, 0), state->y, features);
}

static void attend_band(const kernel_call *call, range panels, workspace *memory) {
    const nnc_attention *attention = call->arguments;
    running_panel *band = memory->band;
    for (int64_t i = 0; i < panels.count; i++) {
        band[i].panel = panel_at(call, panels.first + i, &memory->staging);
        band[i].q = memory->features + i * (attention->key_features + attention->value_features);
        band[i].y = band[i].q + attention->key_features;
        start(&band[i]);
    }
    int64_t end = visible_keys(&band->panel); // the first panel sees the most
    for (int64_t first = 0; first < end; first += KEY_BLOCK) {
        range next = key_block(first + KEY_BLOCK, end);
        for (int64_t i = 0; i < panels.count; i++) {
            const panel *panel = &band[i].panel;
            range share = split_evenly(next, panels.count, i);
            upcoming rows[] = {upcoming_rows(panel, V, share, attention->value_features),
                               upcoming_rows(panel, K, share, attention->key_features)};
            // Nothing has prefetched the very first values. After the last keys, y is next.
            if (first == 0 && i == 0)
                rows[0] = upcoming_rows(panel, V, key_block(0, end), attention->value_features);
            if (next.count == 0)
                rows[1] = upcoming_rows(panel, Y, queries_of(panel), attention->value_features);
            attend(&band[i], memory->scores, first, rows);
        }
    }
    for (int64_t i = 0; i < panels.count; i++) finish(&band[i]);
}

static void attention_task(const void *job, int64_t task) {
    const partition *work = job;
    const nnc_attention *attention = work->call.arguments;
    range bands =
        piece_of(attention->heads.count * work->bands_per_head, work->bands_per_task, task);
    for (int64_t band = bands.first; band < end_of(bands); band++) {
        range head = {band / work->bands_per_head * work->panels_per_head, work->panels_per_head};
        attend_band(&work->call,
                    split_evenly(head, work->bands_per_head, band % work->bands_per_head),
                    nnc_workspace());
    }
}

// Panels do not affect each other, so the bands can suit the number of threads.
EXPORTED int VARIANT(flash_attention)(const nnc_attention *attention, char *const *operands) {
    enum { TASKS_PER_THREAD = 8 };
    int64_t heads = attention->heads.count, panels = ceil_div(attention->queries, PANEL_COLUMNS);
    int64_t bytes = (attention->key_features + attention->value_features) * sizeof(panel_row);
    int64_t most = min64(MAX_BAND_PANELS, BAND_BYTES / bytes);
    most = min64(most, heads * panels / (TASKS_PER_THREAD * nnc_thread_count()));
    partition work = {{attention, operands}, panels, ceil_div(panels, most + !most), 0};
    work.bands_per_task = ceil_div(attention->panels_per_task * work.bands_per_head, panels);
    nnc_parallel_for(ceil_div(heads * work.bands_per_head, work.bands_per_task), attention_task,
                     &work);
    return NNC_OK;
}
