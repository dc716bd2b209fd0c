// Helpers shared by the forward and backward kernels of flash attention. Both work on a panel: up
// to PANEL_COLUMNS neighbouring queries of one head.
//
// Each lane of a vector is one query, and everything is computed transposed: scoresᵀ = k·qᵀ and yᵀ
// = vᵀ·exponentialsᵀ. So the products read k and v in place, the scores come out already
// packed for the second product, and the softmax never sums across lanes.
#pragma once
#include "cpu/attention.h"
#include "cpu/ranges.h"
#include "cpu/tile_epilogue.h"

// Only the gradient has the last two operands.
enum { DK = OPERANDS, DV, PANEL_OPERANDS };
// The scores of this many keys fit the first-level cache, beside the queries.
enum { KEY_BLOCK = 64 };

// One value for each query of a panel.
typedef vec panel_row[TILE_VECTORS];

typedef struct {
    panel_row mask[KEY_BLOCK];
    real untransposed[PANEL_COLUMNS * NNC_MAX_ATTENTION_FEATURES];
} staging;

// Neighbouring queries of one head.
typedef struct {
    const nnc_attention *attention;
    char *operands[PANEL_OPERANDS];
    int64_t first_query, queries, vectors;
    staging *memory;
} panel;

#define EACH_VECTOR_OF(panel) for (int64_t v = 0, width = (panel)->vectors; v < width; v++)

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
    if (to.dtype == REAL_DTYPE) {
        to = transposed(to);
        return store_tile(&to, (plain_tile){(char *)from, sizeof *from}, columns, panel->queries);
    }
    plain_tile rows = {(char *)panel->memory->untransposed, columns * REAL_BYTES};
    load_tile(rows, &(strided_tile){(char *)from, REAL_BYTES, sizeof *from, REAL_DTYPE},
              panel->queries, columns);
    store_tile(&to, rows, panel->queries, columns);
}

// Rows of an operand to prefetch.
typedef struct {
    uintptr_t start;
    int64_t stride, count, bytes;
} upcoming;

static inline upcoming upcoming_rows(const panel *panel, int operand, range rows,
                                     int64_t features) {
    strided_tile block = tile_at(panel, operand, rows.first, 0);
    bool has_dense_rows = panel->operands[operand] && block.column_stride == REAL_BYTES;
    return (upcoming){(uintptr_t)block.data, block.row_stride, has_dense_rows ? rows.count : 0,
                      features * REAL_BYTES};
}

static inline range queries_of(const panel *panel) {
    return (range){panel->first_query, panel->queries};
}

// The keys of the block from `first` on, among the first `end`. There may be none.
static inline range key_block(int64_t first, int64_t end) {
    return (range){first, min64(KEY_BLOCK, end - min64(first, end))};
}

static inline void prefetch_some(upcoming *rows, int64_t count) {
    for (; count > 0 && rows->count > 0; count--, rows->count--, rows->start += rows->stride)
        for (int64_t at = 0; at < rows->bytes; at += CACHE_LINE)
            __builtin_prefetch((const void *)(rows->start + at), 0, 2);
}

// The register tile of GEMM, for `count` rows of at most `rows`. These products are so shallow that
// the general microkernel's set-up and prefetching would cost a tenth of their time.
INLINE void multiply_tile(panel_row *c, strided_tile from, panel_row *b, int64_t depth,
                          bool accumulates, int64_t count, int rows, int vectors) {
    sums sum;
    const char *a[TILE_ROWS];
    EACH_ROW {
        a[r] = from.data + min64(r, count - 1) * from.row_stride;
        EACH_VECTOR sum[r][v] = splat(0);
    }
    if (depth < 1) __builtin_unreachable();
    int64_t k = 0;
    _Pragma("GCC unroll 2") for (panel_row *end = b + depth; b < end;
                                 b++, k += from.column_stride) {
        __asm__("" : "+r"(k)); // otherwise the compiler advances a pointer for each row
        panel_row b_row;
        EACH_VECTOR b_row[v] = (*b)[v];
        EACH_ROW {
            vec factor = splat(*(const real *)(a[r] + k));
            EACH_VECTOR sum[r][v] = multiply_add(factor, b_row[v], sum[r][v]);
        }
    }
    if (accumulates) {
        EACH_ROW
            if (r < count) EACH_VECTOR c[r][v] += sum[r][v];
    } else {
        EACH_ROW
            if (r < count) EACH_VECTOR c[r][v] = sum[r][v];
    }
}

INLINE void multiply_rows(panel_row *c, strided_tile a, panel_row *b, int64_t rows, int64_t depth,
                          bool accumulates, upcoming next, int vectors) {
    // Two short tiles keep the multipliers busier than a full one and a very short one.
    enum { SHORT_ROWS = 4 };
    int64_t share = ceil_div(next.count, ceil_div(rows, TILE_ROWS));
    for (int64_t count; rows > 0; rows -= count, c += count, a.data += count * a.row_stride) {
        prefetch_some(&next, share);
        count = rows == TILE_ROWS || rows > 2 * SHORT_ROWS ? TILE_ROWS : min64(rows, SHORT_ROWS);
        if (count == TILE_ROWS)
            multiply_tile(c, a, b, depth, accumulates, TILE_ROWS, TILE_ROWS, vectors);
        else
            multiply_tile(c, a, b, depth, accumulates, count, SHORT_ROWS, vectors);
    }
}

// c = a·b, or c += a·b, where `a` is `rows` by `depth`. Prefetches `next` meanwhile.
static __attribute__((noinline)) void multiply(const panel *panel, panel_row *c, strided_tile a,
                                               panel_row *b, int64_t rows, int64_t depth,
                                               bool accumulates, upcoming next) {
    UNROLLED
        for (int vectors = 1; vectors <= TILE_VECTORS; vectors++)
            if (vectors == panel->vectors)
                multiply_rows(c, a, b, rows, depth, accumulates, next, vectors);
}

// Stages a block of a mask, and returns it. A padding mask is the same for all queries, and mostly
// has no effect on a block. Then it returns null.
static inline panel_row *load_mask(const panel *panel, int operand, int64_t first_key,
                                   int64_t keys) {
    if (!panel->operands[operand]) return NULL;
    panel_row *staged = panel->memory->mask;
    strided_tile from = tile_at(panel, operand, panel->first_query, first_key);
    if (from.row_stride != 0) return load_panel(panel, staged, from, keys), staged;

    real *row = panel->memory->untransposed;
    load_tile((plain_tile){(char *)row, 0}, &from, 1, keys);
    int64_t zeros = 0;
    for (int64_t j = 0; j < keys; j++) zeros += row[j] == 0;
    if (zeros == (operand == KEEP ? 0 : keys)) return NULL;
    for (int64_t j = 0; j < keys; j++)
        for (int64_t v = 0; v < TILE_VECTORS; v++) staged[j][v] = splat(row[j]);
    return staged;
}

static inline void apply_keep_mask(const panel *panel, panel_row *scores, int64_t first_key,
                                   int64_t keys, real fill) {
    panel_row *keep = load_mask(panel, KEEP, first_key, keys);
    for (int64_t j = 0; keep && j < keys; j++) EACH_VECTOR_OF(panel)
    scores[j][v] = formula_kept_score(scores[j][v], keep[j][v], splat(fill));
}

static inline void add_bias(const panel *panel, panel_row *scores, int64_t first_key,
                            int64_t keys) {
    panel_row *bias = load_mask(panel, BIAS, first_key, keys);
    for (int64_t j = 0; bias && j < keys; j++)
        EACH_VECTOR_OF(panel) scores[j][v] = formula_biased_score(scores[j][v], bias[j][v]);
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

static inline void scale_panel(const panel *panel, panel_row *rows, int64_t count, real factor) {
    EACH_VECTOR_OF(panel)
    for (int64_t r = 0; r < count; r++) rows[r][v] *= factor;
}

static inline void load_queries(const panel *panel, panel_row *q) {
    const nnc_attention *attention = panel->attention;
    load_panel(panel, q, tile_at(panel, Q, panel->first_query, 0), attention->key_features);
    scale_panel(panel, q, attention->key_features, (real)attention->factor);
}

static inline int64_t visible_keys(const panel *panel) {
    const nnc_attention *attention = panel->attention;
    return min64(attention->keys, panel->first_query + panel->queries + attention->causal_offset);
}

// Computes the masked and biased scores of at most KEY_BLOCK keys.
static inline void score(const panel *panel, panel_row *scores, panel_row *q, int64_t first_key,
                         int64_t keys, upcoming next) {
    const nnc_attention *attention = panel->attention;
    multiply(panel, scores, tile_at(panel, K, first_key, 0), q, keys, attention->key_features,
             false, next);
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

// Returns panel number `index`, counted over all heads. Within a head the last queries come first:
// under a causal mask they see the most keys, and the shortest tasks should run last.
static inline panel panel_at(const kernel_call *call, int64_t index, staging *staging) {
    const nnc_attention *attention = call->arguments;
    int64_t per_head = ceil_div(attention->queries, PANEL_COLUMNS);
    iterator head;
    seek(&head, &attention->heads, PANEL_OPERANDS, index / per_head);
    panel panel = {.attention = attention, .memory = staging};
    for (int i = 0; i < PANEL_OPERANDS; i++)
        panel.operands[i] = call->operands[i] ? call->operands[i] + head.offset[i] : NULL;
    // Panels are of nearly equal width, since a very narrow one would leave the multipliers idle.
    range vectors = split_evenly((range){0, ceil_div(attention->queries, LANES)}, per_head,
                                 per_head - 1 - index % per_head);
    panel.first_query = vectors.first * LANES;
    panel.queries = min64(vectors.count * LANES, attention->queries - panel.first_query);
    panel.vectors = vectors.count;
    return panel;
}
