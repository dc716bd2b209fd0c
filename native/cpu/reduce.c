// Reductions of any view. `real` is the type that they accumulate in.
#include "cpu/folding.h"
#include "cpu/walk.h"
#include "runtime/run.h"
#include "runtime/workers.h"

enum { OUTPUT, X, Y, CENTRE, OPERANDS };

typedef struct {
    void (*accumulate)(const fold *);
    real identity;
    int results;
} reducer;

// The body gives the term of one `result`.
#define REDUCER_OF_MANY(name, results, streams, combine, identity)                                 \
    INLINE vec terms_##name(int result, term_inputs at);                                           \
    static void fold_##name(const fold *tile) {                                                    \
        fold_tile((rule){terms_##name, results, combine, identity, streams, false}, *tile);        \
    }                                                                                              \
    EXPORTED const reducer VARIANT(reducer_##name) = {fold_##name, identity, results};             \
    INLINE vec terms_##name(int result, term_inputs at)

#define REDUCER(name, streams, combine, identity)                                                  \
    INLINE vec term_##name(term_inputs at);                                                        \
    REDUCER_OF_MANY(name, 1, streams, combine, identity) { return (void)result, term_##name(at); } \
    INLINE vec term_##name(term_inputs at)

#include "shared/reducers.h"

#ifdef NNC_REAL_F64
REDUCER_OF_MANY(deviations_squares, 2, 1, plus, 0) {
    return result == 0 ? term_deviations(at) : term_squares(at);
}

REDUCER_OF_MANY(deviations_squares_weights_products, 4, 2, plus, 0) {
    if (result < 2) return terms_deviations_squares(result, at);
    return result == 2 ? term_weights(at) : term_products(at);
}
#endif

typedef struct {
    per_output totals[MOST_RESULTS], lost[MOST_RESULTS], centres, streams[2];
} workspace;

static plain_tile readable(const nnc_reduce *reduce, int operand, char *data, const fold *tile,
                           real *buffer) {
    int64_t kept = reduce->kept.axis.strides[operand],
            reduced = reduce->reduced.axis.strides[operand];
    strided_tile place = {data, tile->across ? reduced : kept, tile->across ? kept : reduced,
                          reduce->dtypes[operand]};
    if (!reduce->staged[operand]) return (plain_tile){data, place.row_stride};
    plain_tile staged = {(char *)buffer, tile->columns * (tile->narrow ? 4 : REAL_BYTES)};
    ((tile_loader *)reduce->load_stream)(staged, &place, tile->rows, tile->columns);
    return staged;
}

static void finish(const nnc_reduce *reduce, real *totals, const real *lost, int64_t count) {
#ifdef NNC_REAL_F64
    for (int64_t i = 0; i < count && !reduce->narrow; i += LANES)
        store(totals + i, settled((running){load(totals + i), load(lost + i)}));
    if (reduce->divisor != 1)
        for (int64_t i = 0; i < count; i++) totals[i] /= reduce->divisor;
    if (reduce->takes_root)
        for (int64_t i = 0; i < count; i++) totals[i] = sqrt(totals[i]);
#else
    (void)reduce, (void)totals, (void)lost, (void)count;
#endif
}

static void reduce_unit(const nnc_reduce *reduce, char *const *operands, int64_t unit,
                        workspace *memory) {
    const reducer *reducer = reduce->reducer;
    int64_t part = unit / reduce->kept_tiles.count;
    cursor kept, reduced;
    seek(&kept, &reduce->kept_tiles, OPERANDS, unit % reduce->kept_tiles.count);
    int64_t outputs = piece_length(&reduce->kept, kept.index[0]);
    const int64_t *strides = reduce->kept.axis.strides;

    for (int64_t i = 0; i < outputs; i += LANES) {
        for (int k = 0; k < reducer->results; k++) {
            store(memory->totals[k] + i, splat(reducer->identity));
            if (!reduce->narrow) store(memory->lost[k] + i, splat(0));
        }
    }
    if (operands[CENTRE]) {
        strided_tile centres = {operands[CENTRE] + kept.offset[CENTRE], 0, strides[CENTRE],
                                reduce->dtypes[CENTRE]};
        load_tile((plain_tile){(char *)memory->centres, 0}, &centres, 1, outputs);
    }

    fold tile = {.totals = memory->totals,
                 .lost = memory->lost,
                 .centres = memory->centres,
                 .narrow = reduce->narrow,
                 .across = reduce->across};
    int64_t first = part * reduce->tiles_per_part;
    seek(&reduced, &reduce->reduced_tiles, CENTRE, first);
    for (int64_t left = lesser(reduce->tiles_per_part, reduce->reduced_tiles.count - first);
         left > 0; left--) {
        int64_t terms = piece_length(&reduce->reduced, reduced.index[0]);
        tile.rows = tile.across ? terms : outputs;
        tile.columns = tile.across ? outputs : terms;
        tile.first_position = reduced.index[0] * reduce->reduced.step;
        for (int i = X; i <= Y && operands[i]; i++) {
            char *data = operands[i] + kept.offset[i] + reduced.offset[i];
            *(i == X ? &tile.x : &tile.y) =
                readable(reduce, i, data, &tile, memory->streams[i - X]);
        }
        reducer->accumulate(&tile);
        advance(&reduced, &reduce->reduced_tiles, CENTRE);
    }

    char *output = operands[OUTPUT] + kept.offset[OUTPUT] + part * reduce->part_stride;
    for (int k = 0; k < reducer->results; k++, output += reduce->result_stride) {
        finish(reduce, memory->totals[k], memory->lost[k], outputs);
        store_tile(&(strided_tile){output, 0, strides[OUTPUT], reduce->dtypes[OUTPUT]},
                   (plain_tile){(char *)memory->totals[k], 0}, 1, outputs);
    }
}

static void reduce_task(const void *job, int64_t task) {
    const kernel_call *call = job;
    const nnc_reduce *reduce = call->arguments;
    int64_t first = task * reduce->units_per_task;
    int64_t end =
        lesser(first + reduce->units_per_task, reduce->kept_tiles.count * reduce->part_count);
    workspace *memory = nnc_workspace();
    memset(memory->centres, 0, (reduce->kept.step + LANES) * REAL_BYTES);
    for (int64_t unit = first; unit < end; unit++)
        reduce_unit(reduce, call->operands, unit, memory);
}

EXPORTED int VARIANT(reduce)(const nnc_reduce *reduce, char *const *operands) {
    int64_t units = reduce->kept_tiles.count * reduce->part_count;
    nnc_parallel_for(pieces(units, reduce->units_per_task), reduce_task,
                     &(kernel_call){reduce, operands});
    return NNC_OK;
}
