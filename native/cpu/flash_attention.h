// Helpers shared by the forward and backward kernels of flash attention. Both work on a panel: up
// to PANEL_COLUMNS neighbouring queries of one head.
//
// Each lane of a vector is one query, and everything is computed transposed: scoresᵀ = k·qᵀ and yᵀ
// = vᵀ·exponentialsᵀ. So the GEMM microkernel reads k and v in place, the scores come out already
// packed for the second product, and the softmax never sums across lanes.
#pragma once
#include "cpu/attention.h"
#include "cpu/microkernel.h"

// The scores of this many keys fit the first-level cache.
enum { KEY_BLOCK = 128 };

// One value for each query of a panel.
typedef vec panel_row[TILE_VECTORS];

typedef struct {
    panel_row mask[KEY_BLOCK];
    real untransposed[PANEL_COLUMNS * NNC_MAX_ATTENTION_FEATURES];
} staging;

// Neighbouring queries of one head.
typedef struct {
    const nnc_attention *attention;
    char *operands[OPERANDS];
    int64_t first_query, queries, vectors;
    staging *memory;
} panel;

static inline strided_tile tile_at(const panel *panel, int operand, int64_t row, int64_t column) {
    const nnc_head *head = &panel->attention->operands[operand];
    char *data = panel->operands[operand] + row * head->row_stride + column * head->column_stride;
    return (strided_tile){data, head->row_stride, head->column_stride, head->dtype};
}

static inline strided_tile transposed(strided_tile tile) {
    return (strided_tile){tile.data, tile.column_stride, tile.row_stride, tile.dtype};
}

// `from` has a row for each query. Lanes that have no query become 0.
static inline void load_panel(const panel *panel, panel_row *to, strided_tile from,
                              int64_t columns) {
    if (from.dtype != REAL_DTYPE && from.row_stride != 0) {
        // Converting and transposing are each vectorised, but not both at once.
        plain_tile converted = {(char *)panel->memory->untransposed, columns * REAL_BYTES};
        load_tile(converted, &from, panel->queries, columns);
        from = (strided_tile){converted.data, converted.row_stride, REAL_BYTES, REAL_DTYPE};
    }
    if (panel->queries % LANES)
        for (int64_t c = 0; c < columns; c++) to[c][panel->vectors - 1] = splat(0);
    from = transposed(from);
    load_tile((plain_tile){(char *)to, sizeof *to}, &from, columns, panel->queries);
}

static inline void store_panel(const panel *panel, strided_tile to, panel_row *from,
                               int64_t columns) {
    plain_tile rows = {(char *)panel->memory->untransposed, columns * REAL_BYTES};
    load_tile(rows, &(strided_tile){(char *)from, REAL_BYTES, sizeof *from, REAL_DTYPE},
              panel->queries, columns);
    store_tile(&to, rows, panel->queries, columns);
}

typedef struct {
    const char *start;
    int64_t bytes;
} span;

// Returns the memory of a block of k or v, for prefetching. The span is empty unless the block is
// contiguous.
static inline span block_span(const panel *panel, int operand, int64_t first_key,
                              int64_t features) {
    strided_tile block = tile_at(panel, operand, first_key, 0);
    bool is_dense = block.column_stride == REAL_BYTES && block.row_stride == features * REAL_BYTES;
    int64_t keys = is_dense ? min64(KEY_BLOCK, panel->attention->keys - first_key) : 0;
    return (span){block.data, keys * block.row_stride};
}

// c = a·b, or c += a·b, where `a` is `rows` by `depth`. Prefetches `next` meanwhile.
static inline void multiply(const panel *panel, panel_row *c, strided_tile a, panel_row *b,
                            int64_t rows, int64_t depth, bool accumulates, span next) {
    row_pointers pointers[TILE_ROWS] = {0};
    depth_run run = {.length = depth};
    register_tile tile = {
        .rows = pointers,
        .column_count = panel->vectors * LANES,
        .runs = &run,
        .runs_end = &run + 1,
        .a_step = a.column_stride,
        .b = (const char *)b,
        .b_step = sizeof *b,
        .accumulates = accumulates,
    };
    prefetch_list prefetches;
    clear_prefetches(&prefetches);
    queue_lines(&prefetches, (uintptr_t)next.start, next.bytes);
    tile.prefetches = paced_prefetcher(&prefetches, ceil_div(rows, TILE_ROWS) * depth);
    for (int64_t first = 0; first < rows; first += tile.row_count) {
        // End with two medium tiles, which keep the multipliers busier than a full one and a very
        // short one.
        int64_t left = rows - first;
        tile.row_count =
            left >= 2 * TILE_ROWS ? TILE_ROWS : ceil_div(left, ceil_div(left, TILE_ROWS));
        for (int64_t r = 0; r < TILE_ROWS; r++) {
            int64_t row = first + min64(r, tile.row_count - 1);
            pointers[r].c = (char *)c[row];
            pointers[r].a = a.data + row * a.row_stride;
        }
        choose_microkernel(NNC_OUTER, tile.row_count, tile.column_count)(&tile);
        advance_prefetcher(&tile.prefetches, depth);
    }
}

static inline void apply_keep_mask(const panel *panel, panel_row *scores, int64_t first_key,
                                   int64_t keys, real fill) {
    if (!panel->operands[KEEP]) return;
    panel_row *keep = panel->memory->mask;
    load_panel(panel, keep, tile_at(panel, KEEP, panel->first_query, first_key), keys);
    for (int64_t j = 0; j < keys; j++)
        for (int64_t v = 0; v < panel->vectors; v++)
            scores[j][v] = formula_kept_score(scores[j][v], keep[j][v], splat(fill));
}

static inline void add_bias(const panel *panel, panel_row *scores, int64_t first_key,
                            int64_t keys) {
    if (!panel->operands[BIAS]) return;
    panel_row *bias = panel->memory->mask;
    load_panel(panel, bias, tile_at(panel, BIAS, panel->first_query, first_key), keys);
    for (int64_t j = 0; j < keys; j++)
        for (int64_t v = 0; v < panel->vectors; v++)
            scores[j][v] = formula_biased_score(scores[j][v], bias[j][v]);
}

static inline void apply_causal_mask(const panel *panel, panel_row *scores, int64_t first_key,
                                     int64_t keys, real fill) {
    int64_t causal_offset = panel->first_query + panel->attention->causal_offset - first_key;
    for (int64_t j = causal_offset < 0 ? 0 : causal_offset + 1; j < keys; j++)
        for (int64_t v = 0; v < panel->vectors; v++)
            scores[j][v] =
                formula_causal_score(scores[j][v], lane_numbers() + (real)(v * LANES),
                                     splat((real)j), splat((real)causal_offset), splat(fill));
}

static inline void load_queries(const panel *panel, panel_row *q) {
    const nnc_attention *attention = panel->attention;
    load_panel(panel, q, tile_at(panel, Q, panel->first_query, 0), attention->key_features);
    for (int64_t f = 0; f < attention->key_features; f++)
        for (int64_t v = 0; v < panel->vectors; v++) q[f][v] *= (real)attention->factor;
}

static inline int64_t visible_keys(const panel *panel) {
    const nnc_attention *attention = panel->attention;
    return min64(attention->keys, panel->first_query + panel->queries + attention->causal_offset);
}

// Computes the masked and biased scores of at most KEY_BLOCK keys, and prefetches their values.
static inline void score(const panel *panel, panel_row *scores, panel_row *q, int64_t first_key,
                         int64_t keys) {
    const nnc_attention *attention = panel->attention;
    multiply(panel, scores, tile_at(panel, K, first_key, 0), q, keys, attention->key_features,
             false, block_span(panel, V, first_key, attention->value_features));
    apply_keep_mask(panel, scores, first_key, keys, (real)attention->fill);
    add_bias(panel, scores, first_key, keys);
    apply_causal_mask(panel, scores, first_key, keys, REAL_LOWEST);
}

// Returns true if every lane of `count` rows is finite.
static inline bool is_finite(const panel *panel, panel_row *rows, int64_t count) {
    vec zeros = splat(0);
    for (int64_t r = 0; r < count; r++)
        for (int64_t v = 0; v < panel->vectors; v++) zeros += 0 * rows[r][v];
    return reduce_lanes(zeros, plus) == 0;
}

static inline real element_at(const panel *panel, int operand, int64_t key, int64_t feature) {
    return *(const real *)tile_at(panel, operand, key, feature).data;
}

// A NaN never becomes the maximum, but still reaches the result through its own exponential.
INLINE vec row_maximum(panel_row *scores, int64_t vector, int64_t keys, vec so_far) {
    vec from_first = so_far, from_last = so_far;
    for (int64_t j = 0; 2 * j < keys; j++) {
        from_first = fast_max(scores[j][vector], from_first);
        from_last = fast_max(scores[keys - 1 - j][vector], from_last);
    }
    return fast_max(from_first, from_last);
}

// Returns panel number `index`, counted over all heads. Within a head the last queries come first:
// under a causal mask they see the most keys, and the shortest tasks should run last.
static inline panel panel_at(const kernel_call *call, int64_t index, staging *staging) {
    const nnc_attention *attention = call->arguments;
    int64_t per_head = ceil_div(attention->queries, PANEL_COLUMNS);
    iterator head;
    seek(&head, &attention->heads, OPERANDS, index / per_head);
    panel panel = {.attention = attention, .memory = staging};
    for (int i = 0; i < OPERANDS; i++)
        panel.operands[i] = call->operands[i] ? call->operands[i] + head.offset[i] : NULL;
    panel.first_query = (per_head - 1 - index % per_head) * PANEL_COLUMNS;
    panel.queries = min64(PANEL_COLUMNS, attention->queries - panel.first_query);
    panel.vectors = ceil_div(panel.queries, LANES);
    return panel;
}
