// Decode attention: attention for one or a few queries, as when a language model generates a token
// against its KV cache. Flash attention gives each query a vector lane and would leave most lanes
// idle, so here vectors run along the features. Nearly all the time goes to reading k and v.
//
// In grouped-query attention, several query heads share a key head. All queries of all those heads
// are the rows of one task, which passes them over each few keys while these are in the L1 cache.
//
// To give every core work, the keys are cut into splits, as in flash-decoding. A task computes the
// softmax of one split of one key head, relative to that split's own maximum. A second pass then
// rescales the splits to their common maximum and adds them up. The planner sizes the splits from
// the shapes alone, so the result does not depend on the number of threads.
#include "cpu/attention.h"
#include "cpu/ranges.h"

enum { PARTIALS = OPERANDS };
// A task with more rows than MAX_ROWS makes several passes over its split.
enum { MAX_ROWS = 32, VALUE_KEYS = 8, PREFETCH_BYTES = 4096 };
// Below this many partial sums, the second pass costs less than handing it to another core.
enum { MIN_TASK_SUMS = 1 << 13 };

#define EACH_KEY UNROLLED for (int j = 0; j < count; j++)

// One query of one query head. The padding also avoids cache set conflicts between rows.
typedef struct {
    real scores[NNC_MAX_SPLIT_KEYS + LANES];
    real q[NNC_MAX_ATTENTION_FEATURES + LANES], y[NNC_MAX_ATTENTION_FEATURES + LANES];
} row_state;

typedef struct {
    row_state rows[MAX_ROWS];
    real mask[NNC_MAX_SPLIT_KEYS + LANES];
} workspace;

_Static_assert(sizeof(workspace) <= NNC_WORKSPACE_BYTES, "the rows must fit a thread's workspace");

typedef struct {
    const nnc_attention *attention;
    char *const *operands;
    int64_t rows, splits; // of each key head
    int64_t heads_per_task;
    bool heads_are_interleaved;
} job;

// What a split contributes to a row.
typedef struct {
    real total, row_max; // the sum of the exponentials, and what they are relative to
    real sums[];         // of the values, weighted by the exponentials
} partial;

// The part of k or v that belongs to one split of one key head.
typedef struct {
    const char *data;
    int64_t stride, keys, features;
} split_rows;

INLINE partial *partial_at(const job *work, int64_t head, int64_t split, int64_t row) {
    int64_t index = (head * work->splits + split) * work->rows + row;
    return (partial *)((real *)work->operands[PARTIALS] +
                       index * (work->attention->value_features + 2));
}

// Returns a row of y, q or a mask, from `column` on.
INLINE strided_tile row_of(const job *work, const iterator *head, int operand, int64_t row,
                           int64_t column) {
    const nnc_head *layout = &work->attention->operands[operand];
    int64_t queries = work->attention->queries;
    char *data = work->operands[operand] + head->offset[operand] + column * layout->column_stride +
                 row / queries * layout->group_stride + row % queries * layout->row_stride;
    return (strided_tile){data, 0, layout->column_stride, layout->dtype};
}

// Prefetches a split in the order in which it is read, a constant number of keys ahead. At the end
// of one split_rows it goes on with the next.
typedef struct {
    const split_rows *now, *end;
    int64_t key;
} lookahead;

INLINE void prefetch_keys(lookahead *ahead, int64_t count) {
    for (; count > 0 && ahead->now < ahead->end; count--) {
        const split_rows *from = ahead->now;
        const char *start = from->data + ahead->key * from->stride;
        for (int64_t line = 0; line < from->features * REAL_BYTES; line += CACHE_LINE)
            __builtin_prefetch(start + line, 0, 2);
        if (++ahead->key == from->keys) ahead->now++, ahead->key = 0;
    }
}

// The two vectors that a round of `lane_sums` adds. Lanes whose number has the bit `distance` take
// their terms from the second source, and the others from the first.
#define OWN_TERM(i, distance) ((i) + ((i) & (distance) ? LANES : 0))
#define PARTNER_TERM(i, distance) (PARTNER(i, distance) + ((i) & (distance) ? LANES : 0))
#define FOLD(sums, distance)                                                                       \
    UNROLLED                                                                                       \
    for (int j = 0; j < (distance < LANES ? distance : 0); j++)                                    \
        sums[j] = SHUFFLE(sums[j], sums[j + distance], ALL_LANES(OWN_TERM, distance)) +            \
                  SHUFFLE(sums[j], sums[j + distance], ALL_LANES(PARTNER_TERM, distance));

// Returns a vector whose lane j is the sum of all lanes of sums[j]. This takes a third of the
// instructions that summing each vector alone would.
INLINE vec lane_sums(vec sums[LANES]) {
    FOLD(sums, 8) FOLD(sums, 4) FOLD(sums, 2) FOLD(sums, 1) return sums[0];
}

// Returns the scores of LANES keys, of which only `valid` exist.
INLINE vec score_keys(const real *q, const char *first, split_rows k, int64_t valid) {
    const int count = LANES;
    vec sums[LANES];
    EACH_KEY sums[j] = splat(0);
    for (int64_t f = 0; f < k.features; f += LANES) {
        const char *key = first + f * REAL_BYTES;
        int64_t left = k.features - f;
        vec factors = load(q + f);
        if (left >= LANES) {
            EACH_KEY {
                sums[j] = multiply_add(factors, load(key), sums[j]);
                key += j + 1 < valid ? k.stride : 0;
                __asm__("" : "+r"(key)); // otherwise the compiler keeps a pointer for each key
            }
        } else {
            EACH_KEY {
                sums[j] = multiply_add(factors, load_first(key, left), sums[j]);
                key += j + 1 < valid ? k.stride : 0;
                __asm__("" : "+r"(key));
            }
        }
    }
    return lane_sums(sums);
}

static void score(row_state *rows, int64_t row_count, split_rows k, lookahead *ahead) {
    int64_t pace = ceil_div(LANES, row_count);
    for (int64_t key = 0; key < k.keys; key += LANES) {
        const char *first = k.data + key * k.stride;
        for (int64_t r = 0; r < row_count; r++) {
            prefetch_keys(ahead, min64(pace, LANES - r * pace));
            store(rows[r].scores + key, key + LANES <= k.keys
                                            ? score_keys(rows[r].q, first, k, LANES)
                                            : score_keys(rows[r].q, first, k, k.keys - key));
        }
    }
}

INLINE void add_keys(row_state *row, split_rows v, int64_t key, int count) {
    vec weights[VALUE_KEYS];
    EACH_KEY weights[j] = splat(row->scores[key + j]);
    for (int64_t f = 0; f < v.features; f += LANES) {
        const char *first = v.data + key * v.stride + f * REAL_BYTES;
        int64_t left = v.features - f;
        vec sum = splat(0);
        if (left >= LANES) {
            EACH_KEY sum = multiply_add(weights[j], load(first + j * v.stride), sum);
        } else {
            EACH_KEY sum = multiply_add(weights[j], load_first(first + j * v.stride, left), sum);
        }
        store(row->y + f, load(row->y + f) + sum);
    }
}

static void add_values(row_state *rows, int64_t row_count, split_rows v, lookahead *ahead) {
    int64_t key = 0, pace = ceil_div(VALUE_KEYS, row_count);
    for (; key + VALUE_KEYS <= v.keys; key += VALUE_KEYS) {
        for (int64_t r = 0; r < row_count; r++) {
            prefetch_keys(ahead, min64(pace, VALUE_KEYS - r * pace));
            add_keys(&rows[r], v, key, VALUE_KEYS);
        }
    }
    for (; key < v.keys; key++)
        for (int64_t r = 0; r < row_count; r++) add_keys(&rows[r], v, key, 1);
}

static void apply_masks(const job *work, const iterator *head, int64_t row, range keys,
                        real *scores, real *mask) {
    if (work->operands[KEEP]) {
        strided_tile keep = row_of(work, head, KEEP, row, keys.first);
        vec fill = splat((real)work->attention->fill);
        load_tile((plain_tile){(char *)mask, 0}, &keep, 1, keys.count);
        for (int64_t j = 0; j < keys.count; j += LANES)
            store(scores + j, formula_kept_score(load(scores + j), load(mask + j), fill));
    }
    if (work->operands[BIAS]) {
        strided_tile bias = row_of(work, head, BIAS, row, keys.first);
        load_tile((plain_tile){(char *)mask, 0}, &bias, 1, keys.count);
        for (int64_t j = 0; j < keys.count; j += LANES)
            store(scores + j, formula_biased_score(load(scores + j), load(mask + j)));
    }
    int64_t seen = row % work->attention->queries + work->attention->causal_offset + 1 - keys.first;
    for (int64_t j = seen < 0 ? 0 : min64(seen, keys.count); j < keys.count + LANES; j++)
        scores[j] = REAL_LOWEST;
}

// Replaces the scores by their exponentials, and finds their sum and the row maximum.
static void exponentiate(real *scores, int64_t keys, nnc_guard guard, partial *result) {
    vec maxima = splat(REAL_LOWEST), totals = splat(0);
    for (int64_t j = 0; j < keys; j += LANES) maxima = fast_max(load(scores + j), maxima);
    real row_max = reduce_lanes(maxima, fast_max);
    for (int64_t j = 0; j < keys; j += LANES) {
        store(scores + j, formula_attention_exp(load(scores + j), splat(row_max)));
        totals += load(scores + j);
    }
    *result = (partial){reduce_lanes(totals, plus), row_max};
    if (guard == NNC_GUARD_NAN && isnan(result->total)) {
        // The total stays NaN, which zeroes the other splits' weights when they are combined.
        memset(scores, 0, keys * REAL_BYTES);
        result->row_max = 0;
    }
}

typedef struct {
    int64_t head, split;
    iterator at;
    range keys;
} task_place;

// Tasks follow the order of memory. In a session's KV cache, the heads of each key lie together.
static void locate(task_place *place, const job *work, int64_t task) {
    const nnc_attention *attention = work->attention;
    int64_t inner = work->heads_are_interleaved ? attention->heads.axes[0].size : 1;
    place->head = task / (inner * work->splits) * inner + task % inner;
    place->split = task / inner % work->splits;
    place->keys = piece_of(attention->keys, attention->split_keys, place->split);
    seek(&place->at, &attention->heads, OPERANDS, place->head);
}

INLINE split_rows rows_at(const job *work, const task_place *place, int operand) {
    const nnc_attention *attention = work->attention;
    int64_t stride = attention->operands[operand].row_stride;
    return (split_rows){
        work->operands[operand] + place->at.offset[operand] + place->keys.first * stride, stride,
        place->keys.count, operand == K ? attention->key_features : attention->value_features};
}

static void split_task(const void *context, int64_t task) {
    const job *work = context;
    const nnc_attention *attention = work->attention;
    workspace *memory = nnc_workspace();
    int64_t key_features = attention->key_features, value_features = attention->value_features;
    task_place place, next;
    locate(&place, work, task);
    locate(&next, work, min64(task + 1, attention->heads.count * work->splits - 1));
    split_rows reads[] = {rows_at(work, &place, K), rows_at(work, &place, V),
                          rows_at(work, &next, K)};
    lookahead ahead = {reads, reads + 3, 0};
    prefetch_keys(&ahead, LANES + PREFETCH_BYTES / (key_features * REAL_BYTES));

    range rows = piece_of(work->rows, MAX_ROWS, 0);
    for (; rows.count > 0; rows = range_after(rows, work->rows)) {
        for (int64_t r = 0; r < rows.count; r++) {
            row_state *row = &memory->rows[r];
            strided_tile q = row_of(work, &place.at, Q, rows.first + r, 0);
            load_tile((plain_tile){(char *)row->q, 0}, &q, 1, key_features);
            for (int64_t f = 0; f < key_features; f++) row->q[f] *= (real)attention->factor;
            store(row->q + key_features, splat(0));
            for (int64_t f = 0; f < value_features; f += LANES) store(row->y + f, splat(0));
        }
        score(memory->rows, rows.count, reads[0], &ahead);
        for (int64_t r = 0; r < rows.count; r++) {
            real *scores = memory->rows[r].scores;
            apply_masks(work, &place.at, rows.first + r, place.keys, scores, memory->mask);
            exponentiate(scores, place.keys.count, attention->guard,
                         partial_at(work, place.head, place.split, rows.first + r));
        }
        add_values(memory->rows, rows.count, reads[1], &ahead);
        for (int64_t r = 0; r < rows.count; r++)
            memcpy(partial_at(work, place.head, place.split, rows.first + r)->sums,
                   memory->rows[r].y, value_features * REAL_BYTES);
    }
}

// Adds up the splits of one row, and writes their normalised sum to `y`.
static void combine_row(const job *work, int64_t head, int64_t row, real *y) {
    int64_t features = work->attention->value_features;
    vec row_max = splat(REAL_LOWEST), total = splat(0);
    for (int64_t split = 0; split < work->splits; split++)
        row_max = maximum(row_max, splat(partial_at(work, head, split, row)->row_max));
    for (int64_t split = 0; split < work->splits; split++) {
        const partial *part = partial_at(work, head, split, row);
        vec rescale =
            work->splits == 1 ? splat(1) : formula_attention_exp(splat(part->row_max), row_max);
        total = multiply_add(rescale, splat(part->total), total);
        for (int64_t f = 0; f < features; f += LANES) {
            vec sums = load_first(part->sums + f, min64(LANES, features - f));
            store(y + f, multiply_add(rescale, sums, split ? load(y + f) : splat(0)));
        }
    }
    for (int64_t f = 0; f < features; f += LANES)
        store(y + f, normalize_weights(work->attention->guard, load(y + f), total));
}

static void combine_task(const void *context, int64_t task) {
    const job *work = context;
    const nnc_attention *attention = work->attention;
    real *sums = ((workspace *)nnc_workspace())->rows->y;
    range heads = piece_of(attention->heads.count, work->heads_per_task, task);
    for (int64_t head = heads.first; head < end_of(heads); head++) {
        iterator at;
        seek(&at, &attention->heads, OPERANDS, head);
        for (int64_t row = 0; row < work->rows; row++) {
            combine_row(work, head, row, sums);
            strided_tile y = row_of(work, &at, Y, row, 0);
            store_tile(&y, (plain_tile){(char *)sums, 0}, 1, attention->value_features);
        }
    }
}

// The scratch memory holds a `partial` for each split of each row.
EXPORTED int VARIANT(decode_attention)(const nnc_attention *attention, char *const *operands) {
    const nnc_loop_nest *heads = &attention->heads;
    job work = {
        .attention = attention,
        .operands = operands,
        .rows = attention->group * attention->queries,
        .splits = ceil_div(attention->keys, attention->split_keys),
        .heads_are_interleaved =
            heads->rank > 0 && heads->axes[0].strides[K] < attention->operands[K].row_stride,
    };
    work.heads_per_task =
        ceil_div(MIN_TASK_SUMS, work.rows * work.splits * attention->value_features);
    nnc_parallel_for(heads->count * work.splits, split_task, &work);
    nnc_parallel_for(ceil_div(heads->count, work.heads_per_task), combine_task, &work);
    return NNC_OK;
}
